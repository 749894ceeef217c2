"""An estimate of a 7B model's step on 64 GPUs, from the bytes that `opgraph show --mesh` counts.

Nothing is run. The speeds are assumptions, and nothing is taken to overlap.
"""

from __future__ import annotations

import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # `python -P` leaves this folder out.

import gpt

import opgraph as og
from opgraph.compiler.spmd.scheme import Scheme
from opgraph.executor.debug.traffic import mesh_report

SIZES, ROWS = gpt.Sizes(layers=32, width=4096, heads=32, words=32_000, length=2048), 256
GPUS_PER_HOST, FLOPS = 8, 500e12  # half of what an H100 is rated at in bfloat16
WITHIN_HOST, BETWEEN_HOSTS = 450e9, 50e9  # bytes a second from each GPU: NVLink, and InfiniBand
SCHEMES = (  # the mesh, its microbatches, and whether weights are sharded
    ({"data": 64}, 1, True),
    ({"data": 8, "model": 8}, 1, False),
    ({"pipeline": 2, "data": 8, "model": 4}, 8, False),
)


def main() -> None:
    program = og.amp(gpt.training_program(SIZES), "bfloat16")
    weights = sum(math.prod(x.shape) for x in program.parameters())
    per_token = 6 * weights + 12 * SIZES.layers * SIZES.width * SIZES.length
    print(f"{weights:,} parameters, {ROWS * SIZES.length:,} tokens\n")
    sent = "GB sent in a host | between hosts"
    print(f"| mesh | state, GB | {sent} | computing, s | sending, s | step, s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for sizes, microbatches, shards in SCHEMES:
        scheme = Scheme.of(program, sizes, microbatches, shards)
        mesh, stages = scheme.mesh, scheme.mesh.size("pipeline")
        report = mesh_report(program, [program.var("loss")], scheme, {"batch": ROWS})
        own = [x for x in report.traffic if x.stage == 0]
        near = sum(x.bytes for x in own if max(mesh.group(0, x.along)) < GPUS_PER_HOST)
        far = sum(x.bytes for x in own) - near
        with_bubble = (microbatches + stages - 1) / microbatches
        computing = per_token * ROWS * SIZES.length / mesh.ranks / FLOPS * with_bubble
        sending = near / WITHIN_HOST + far / BETWEEN_HOSTS
        options = ", sharded weights" * shards + f", {microbatches} microbatches" * (stages > 1)
        counts = (f"{x / 1e9:.1f}" for x in (max(report.state_bytes), near, far))
        times = (f"{x:.2f}" for x in (computing, sending, computing + sending))
        print(f"| `{mesh}`{options} | {' | '.join([*counts, *times])} |")


if __name__ == "__main__":
    main()
