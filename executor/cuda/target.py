"""What the compiler may count on in any NVIDIA GPU. Knowing it needs no GPU."""

from __future__ import annotations

from ...compiler.target import Target, claims_on


def cuda_target() -> Target:
    return Target(
        place="cuda",
        triple="nvptx64-nvidia-cuda",
        processor="sm_90",  # for listings: a run compiles the same source for the GPU that it has
        dot_products=("int8", "bfloat16", "float16"),
        shared_memory=48 << 10,
        shares_rows=True,
        fewest_rows=128,
        chunk_work=4096,
        most_chunks=1024,
        summed_rows=128,
        product_library="cuBLAS",
        claims=claims_on("cuda"),
    )
