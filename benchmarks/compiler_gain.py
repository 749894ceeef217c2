"""What compiling gains: a small training step against PyTorch, and GLU against the interpreter."""

from __future__ import annotations

import functools
import statistics
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent))  # `python -P` leaves this folder out.

import measure
from processes import OPGRAPH, PEERS
from worker import times_of
from workloads import WORKLOADS

import opgraph as og

ROUNDS, SECONDS = 5, 0.3


def small_step() -> tuple[float, float]:
    """The seconds of a step of the 64-128-10 MLP, in opgraph and in PyTorch."""
    found = measure.compare(["tiny"], [OPGRAPH, PEERS["torch"]], ROUNDS, SECONDS, 1)["tiny"]
    if problems := [*found.failures.values(), *found.disagreements()]:
        sys.exit("\n".join(problems))
    return found.figures["opgraph"].step, found.figures["torch"].step


def glu() -> tuple[float, float]:
    """The seconds to fetch GLU's value and gradient on 4096 x 2048, compiled and uncompiled."""
    (values,), (other,) = (WORKLOADS["gates"].batch(index) for index in range(2))
    feed = {"x": values, "upstream": other[:, : other.shape[1] // 2].copy()}
    program = og.Program()
    with og.program_guard(program):
        x, upstream = (og.data(name, array.shape) for name, array in feed.items())
        gated = og.glu(x)
        fetches = [gated, *og.gradients([gated], [x], [upstream])]
    runs = [
        functools.partial(og.Executor(compile=compile).run, program, feed, fetches)
        for compile in (True, False)
    ]
    for actual, expected in zip(*(run() for run in runs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    rounds = [[statistics.median(times_of(run, SECONDS)) for run in runs] for _ in range(ROUNDS)]
    compiled, uncompiled = map(statistics.median, zip(*rounds, strict=True))
    return compiled, uncompiled


def show(title: str, other: str, must: float, ours: float, theirs: float) -> None:
    ratio = theirs / ours
    print(
        f"{title}: compiled {1e3 * ours:.3f} ms, {other} {1e3 * theirs:.3f} ms, "
        f"{ratio:.1f}x (must be {must}x: {'met' if ratio > must else 'MISSED'})"
    )


if __name__ == "__main__":
    show("A step of a 64-128-10 MLP, batch 32, Adam", "PyTorch", 1, *small_step())
    show("GLU forward and backward, 4096 x 2048", "uncompiled", 3, *glu())
