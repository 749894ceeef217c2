"""One framework's process. It reads a request a line, as JSON, and answers each in a line."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from workloads import WORKLOADS

GEMM_SIDE = 2048


def times_of(call: Callable[[], object], seconds: float) -> list[float]:
    """The time of each call in about `seconds`, after a first that wakes threads and caches."""
    marks = [time.perf_counter()]
    while len(marks) < 3 or marks[-1] - marks[1] < seconds:
        call()
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks[1:])]


def settle() -> None:
    """Return once no thread spins, so that none takes anything from whoever is timed next."""
    for _ in range(500):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.001:
            return
    raise RuntimeError("the process still uses the CPU after 10 idle seconds")


def in_turns(
    calls: Sequence[Callable[[], object]], rounds: int = 7, seconds: float = 0.4
) -> list[float]:
    """The seconds of each call in one process: the median of its turns' medians."""

    def turn(call: Callable[[], object]) -> float:
        settle()
        return float(np.median(times_of(call, seconds)))

    return np.median([[*map(turn, calls)] for _ in range(rounds)], 0).tolist()


def peak_memory() -> int:
    """In bytes. `getrusage` would give the parent's peak, if that is higher."""
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("VmHWM:") + 1]) * 1024


def forget_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


class Session:
    """The requests that a process answers."""

    def __init__(self, module: str, options: dict[str, bool]) -> None:
        self.framework: Any = importlib.import_module(module)
        self.options = options

    def version(self) -> str:
        return self.framework.VERSION

    def _build(self, name: str) -> None:
        self.workload = WORKLOADS[name]
        self.step = self.framework.training_step(self.workload, **self.options)
        self.first_batch = self.framework.prepare(self.workload.batch(0))
        forget_peak_memory()  # Handing over the weights held some twice, in some frameworks.

    def first_step(self, name: str) -> float:
        self._build(name)
        return self.step(self.first_batch)

    def next_steps(self) -> list[float]:
        """The losses of three more steps. Two repeat the first batch, where updates show most."""
        others = map(self.workload.batch, range(1, self.workload.batches))
        batches = [self.first_batch, *map(self.framework.prepare, others)]
        self.batches = itertools.cycle(batches)
        return [self.step(batches[index]) for index in (0, 0, 1)]

    def time_steps(self, seconds: float) -> float:
        """The median step of one round."""
        return float(np.median(times_of(lambda: self.step(next(self.batches)), seconds)))

    def peak_memory(self) -> int:
        return peak_memory()

    def batch_sizes(self, name: str, sizes: list[int]) -> dict[str, float]:
        """A step at each size. The time includes all compiling, that for the first size too."""
        self._build(name)
        seconds, peaks = 0.0, []
        for size in sizes:
            batch = self.framework.prepare(self.workload.batch(size, size))
            start = time.perf_counter()
            self.step(batch)
            seconds += time.perf_counter() - start
            peaks.append(peak_memory())
        return {
            "count": len(sizes),
            "seconds": seconds,
            "first_memory": peaks[0],
            "last_memory": peaks[-1],
        }

    def gemm_gflops(self, seconds: float, numpy: bool = False) -> float:
        """The best rate of a large float32 product, in the framework or in NumPy."""
        a, b = np.random.default_rng(0).random((2, GEMM_SIDE, GEMM_SIDE), np.float32)
        out = np.empty_like(a)
        call = (lambda: np.matmul(a, b, out)) if numpy else self.framework.matrix_product(a, b)
        return 2 * GEMM_SIDE**3 / min(times_of(call, seconds)) / 1e9

    def settle(self) -> None:
        settle()


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a framework prints must not mix with the answers.
    session = Session(*json.loads(sys.argv[1]))
    with contextlib.suppress(KeyboardInterrupt):
        for line in sys.stdin:
            request, *arguments = json.loads(line)
            print(json.dumps(getattr(session, request)(*arguments)), file=answers)


if __name__ == "__main__":
    main()
