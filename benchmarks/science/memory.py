"""Weigh and time gradients that recompute: a long scan beside JAX, and a transformer in a limit.

Each scan runs in a process of its own, whose memory counts from just after its imports.
"""

from __future__ import annotations

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # `python -P` leaves that folder out.

import workloads
from processes import environment_for
from with_opgraph import training_program
from worker import forget_peak_memory, in_turns, peak_memory

import opgraph as og
from opgraph.executor.debug.profile import profile

STEPS, SIDE = 4096, 256


def advance(m: Any, u: Any, rate: Any) -> Any:
    """A step of reaction and diffusion on a torus."""
    around = m.roll(u, 1, 0) + m.roll(u, -1, 0) + m.roll(u, 1, 1) + m.roll(u, -1, 1)
    return u + rate * (around - 4 * u) + 0.001 * u * (1 - u * u)


def with_opgraph(recompute: bool) -> Callable[..., Any]:
    @og.function
    def gradients(first: Any, rate: Any) -> Any:
        def step(u: Any, _: None) -> tuple[Any, None]:
            return advance(og, u, rate), None

        last, _ = og.scan(step, first, length=STEPS, recompute=recompute)
        return og.gradients(og.mean(last * last), [first, rate])

    return gradients


def with_jax(recompute: bool) -> Callable[..., Any]:
    import jax

    def loss(first: Any, rate: Any) -> Any:
        def repeated(step: Callable[[Any], Any], count: int) -> Callable[[Any], Any]:
            step = jax.checkpoint(step, prevent_cse=False)
            return lambda u: jax.lax.scan(lambda u, _: (step(u), None), u, length=count)[0]

        step, root = partial(advance, jax.numpy, rate=rate), math.isqrt(STEPS)
        last = (repeated(repeated(step, root), root) if recompute else repeated(step, STEPS))(first)
        return (last * last).mean()

    gradients = jax.jit(jax.grad(loss, (0, 1)))
    return lambda *arrays: jax.block_until_ready(gradients(*arrays))


def weigh_scan(package: str, recompute: bool) -> None:
    gradients = {"opgraph": with_opgraph, "JAX": with_jax}[package](recompute)
    first = np.random.default_rng(0).normal(size=(SIDE, SIDE)).astype("float32")
    forget_peak_memory()
    idle, call = peak_memory(), partial(gradients, first, np.float32(0.1))
    (seconds,) = in_turns([call], 3)
    print(json.dumps([seconds, (peak_memory() - idle) / 2**20, float(call()[1])]))


def scans() -> None:
    print(
        f"| a scan of {STEPS:,} steps | keeping all | with recompute | ratio |\n|---|--:|--:|--:|"
    )
    slopes = []
    for package in ("opgraph", "JAX"):
        commands = ([sys.executable, "-P", __file__, package, flag] for flag in ("", "recompute"))
        with tempfile.TemporaryDirectory() as cache:  # Compiling takes memory too.
            environment = environment_for(cache)
            found = [json.loads(subprocess.check_output(x, env=environment)) for x in commands]
        cells = " | ".join(f"{seconds:.2f} s, {size:.0f} MiB" for seconds, size, _ in found)
        print(f"| {package} | {cells} | {found[1][0] / found[0][0]:.2f} |", flush=True)
        slopes += [slope for _, _, slope in found]
    np.testing.assert_allclose(slopes, slopes[0], 1e-3)


def transformer() -> None:
    model = workloads.Transformer(256, 4, 128, depth=12)
    workload = workloads.Workload(model, 8, workloads.Adam())
    feed = dict(zip("xy", workload.batch(0), strict=True))
    print("\n| 12 layers, memory_limit | arena, MiB | a step, ms | ratio |\n|---|--:|--:|--:|")
    arenas, steps, shares = [], [], {"none": None, "a half": 2, "a quarter": 4}
    for share in shares.values():
        program, loss = training_program(workload)
        executor = og.Executor(memory_limit=share and arenas[0] // share)
        arenas.append(profile(program, feed, [loss], 1, executor).arena_bytes)
        steps.append(partial(executor.run, program, feed, [loss]))
    assert len({step()[0].tobytes() for step in steps}) == 1, "the losses differ"
    times = in_turns(steps, seconds=1)
    for name, arena, seconds in zip(shares, arenas, times, strict=True):
        print(f"| {name} | {arena / 2**20:.0f} | {1e3 * seconds:.0f} | {seconds / times[0]:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        weigh_scan(sys.argv[1], bool(sys.argv[2]))
    else:
        scans()
        transformer()
