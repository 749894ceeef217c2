"""What the benchmark measures, and in which order."""

from __future__ import annotations

import contextlib
import itertools
import random
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from processes import OPGRAPH, Framework, Process, ProcessFailed
from workloads import WORKLOADS, on_gpu

# Relative. Rounding differences grow over the steps; a missing update moves a loss by far more.
LOSS_TOLERANCE = 5e-4
BFLOAT16_LOSS_TOLERANCE = 1e-2


@dataclass
class Figures:
    """One framework on one workload, in seconds and bytes."""

    losses: list[float] = field(default_factory=list)
    rounds: list[float] = field(default_factory=list)  # the median step of each
    starts: list[float] = field(default_factory=list)  # from a new process to its first loss
    warm_starts: list[float] = field(default_factory=list)  # the same, with opgraph's cache filled
    memory: int = 0

    @property
    def step(self) -> float:
        return statistics.median(self.rounds)


@dataclass
class Comparison:
    """All frameworks on one workload. One that failed has a message in place of figures."""

    figures: dict[str, Figures] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    tolerance: float = LOSS_TOLERANCE

    @contextlib.contextmanager
    def noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except ProcessFailed as error:
            self.figures.pop(name, None)
            self.failures[name] = str(error)

    def disagreements(self) -> list[str]:
        """A message for each framework whose losses are not those of the first."""
        if not self.figures:
            return []
        (first, expected), *others = ((name, x.losses) for name, x in self.figures.items())
        return [
            f"the losses of {name} are {losses}, but those of {first} are {expected}"
            for name, losses in others
            if not all(
                abs(a - b) <= self.tolerance * abs(b) for a, b in zip(losses, expected, strict=True)
            )
        ]


def _first_step(process: Process, workload: str) -> tuple[float, float]:
    """The first loss, and the time to it."""
    return process.ask("first_step", workload), process.answered - process.started


def _time_start(framework: Framework, workload: str, kernels: str | None = None) -> float:
    with Process(framework, kernels) as process:
        return _first_step(process, workload)[1]


def _begin(process: Process, framework: Framework, workload: str, starts: int) -> Figures:
    loss, seconds = _first_step(process, workload)
    figures = Figures([loss, *process.ask("next_steps")], starts=[seconds])
    if on_gpu():  # There, the targets are for the step alone.
        return figures
    if framework.package in ("opgraph", "jax"):  # The targets for starting compare these two.
        figures.starts += [_time_start(framework, workload) for _ in range(starts - 1)]
    if framework.package == "opgraph":
        figures.warm_starts = [
            _time_start(framework, workload, process.kernels) for _ in range(starts)
        ]
    return figures


def compare(
    workloads: Sequence[str],
    frameworks: Sequence[Framework],
    rounds: int,
    seconds: float,
    starts: int,
) -> dict[str, Comparison]:
    """Start a process for each pair, then let a workload's take turns while all others sleep.

    On a GPU they start side by side, since compiling takes far longer than what is timed.
    """
    found = {
        name: Comparison(
            tolerance=BFLOAT16_LOSS_TOLERANCE if WORKLOADS[name].bfloat16 else LOSS_TOLERANCE
        )
        for name in workloads
    }
    pairs, processes = list(itertools.product(workloads, frameworks)), {}

    def begin(workload: str, framework: Framework) -> Figures:
        process = processes[workload, framework.name] = stack.enter_context(Process(framework))
        return _begin(process, framework, workload, starts)

    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(pairs) if on_gpu() else 1) as pool:
            begun = [pool.submit(begin, *pair) for pair in pairs]
        for (workload, framework), future in zip(pairs, begun, strict=True):
            with found[workload].noting_failure(framework.name):
                found[workload].figures[framework.name] = future.result()
        for (workload, own), index in itertools.product(found.items(), range(rounds)):
            for name in list(own.figures)[:: -1 if index % 2 else 1]:
                with own.noting_failure(name):
                    process = processes[workload, name]
                    own.figures[name].rounds.append(process.ask("time_steps", seconds))
                    own.figures[name].memory = process.ask("peak_memory")
    return found


def survey(
    frameworks: Sequence[Framework], seconds: float
) -> tuple[dict[str, str], dict[str, float]]:
    """Versions, and GEMM rates in GFLOP/s. It also byte-compiles each package and reads it in."""
    versions, rates = {}, {}
    for framework in frameworks:
        with Process(framework) as process:
            versions[framework.package] = process.ask("version")
            process.ask("first_step", "tiny")
            if framework.package != "paddle" and framework.package not in rates:
                rates[framework.package] = process.ask("gemm_gflops", seconds)
            if framework is OPGRAPH:
                rates["numpy"] = process.ask("gemm_gflops", seconds, True)
    return versions, rates


def changing_batch_sizes() -> dict[str, float]:
    """One step of mlp at each of 50 batch sizes, in no order, on an empty cache."""
    with Process(OPGRAPH) as process:
        return process.ask("batch_sizes", "mlp", random.Random(0).sample(range(1, 257), 50))
