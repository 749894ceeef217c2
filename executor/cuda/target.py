"""What the compiler may count on in any NVIDIA GPU. Knowing it needs no GPU."""

from __future__ import annotations

from ...compiler.target import Target, claims_on
from .claims.attention import CudnnAttention

MULTIPROCESSORS = 132  # of an H100


def cuda_target(capability: int = 90) -> Target:
    usable = (x for x in claims_on("cuda") if capability >= 80 or not isinstance(x, CudnnAttention))
    return Target(
        place="cuda",
        triple="nvptx64-nvidia-cuda",
        processor="sm_90",  # for listings: a run compiles the same source for the GPU that it has
        shared_memory=48 << 10,
        shares_rows=True,
        fewest_rows=2 * MULTIPROCESSORS,
        chunk_work=2048,
        most_chunks=8 * MULTIPROCESSORS,
        summed_rows=1024,
        recomputed_cost=64,
        product_library="cuBLAS",
        undoes=True,
        claims=tuple(usable),
    )
