"""Times each kernel of a compiled plan, and says what it computes."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...compiler.ir.expr import Apply, Fold, walk
from ...compiler.ir.index import count_of
from ...compiler.ir.loops import Contraction, HostCall, Kernel, Kind, RowKernel, Sort, Store
from ...compiler.ir.text import format_origins
from ...framework.program import Program
from ...framework.types import dims
from ...framework.types.dims import Size
from ...framework.variable import Variable
from ..cpu.host import host_machine, usable_cores
from ..cpu.plan import NativePlan


@dataclass(frozen=True)
class KernelProfile:
    """One kernel's share of one run. In a loop, that is all its calls together."""

    number: int
    kind: str
    ops: str
    calls: int
    seconds: float  # the median over the runs
    operations: int  # on floats; a function such as exp counts as one
    bytes: int  # of the buffers that it reads and writes, or of its accesses if those are fewer


@dataclass(frozen=True)
class Profile:
    kernels: list[KernelProfile]
    events: list[tuple[int, float, float]]  # of the last run: a kernel's number, start and end
    arena_bytes: int


def profile(
    program: Program,
    feed: Mapping[Any, Any],
    fetches: Sequence[Variable],
    runs: int,
    threads: int | None = None,
) -> Profile:
    """Run the program, updates included: once to warm up, and then `runs` times."""
    plan = NativePlan(program, fetches, host_machine(), threads or usable_cores())
    steps = plan.assembly.steps
    events: list[tuple[int, float, float]] = []
    seconds: dict[int, list[float]] = defaultdict(lambda: [0.0] * (runs + 1))
    plan.observer = lambda *event: events.append(event) if event[0] in steps else None
    for run in range(runs + 1):
        events.clear()
        plan.run(feed, program.scope)
        for number, start, end in events:
            seconds[number][run] += end - start
    workspace = plan.last_workspace()
    calls = Counter(number for number, _, _ in events)

    def total(size: Size, number: int) -> int:
        return dims.evaluate(size, workspace.sizes) * calls[number]

    kernels = [
        KernelProfile(
            number,
            _kind(steps[number], workspace.sizes),
            _ops(steps[number]),
            calls[number],
            statistics.median(seconds[number][1:]),
            total(_operations(steps[number]), number),
            total(_traffic(steps[number]), number),
        )
        for number in calls
    ]
    return Profile(kernels, events, workspace.layout.arena_bytes if workspace.layout else 0)


def _kind(step: Kernel | HostCall, sizes: Mapping[str, int]) -> str:
    if isinstance(step, Contraction):
        loops = [step.batch] * (step.batch.extent != 1) + [step.row, step.column, step.inner]
        return "product " + "x".join(str(dims.evaluate(var.extent, sizes)) for var in loops)
    if isinstance(step, HostCall) and step.op.communicates:
        return "collective"
    return {RowKernel: "rows", Sort: "sort", HostCall: "reference kernel"}[type(step)]


def _ops(step: Kernel | HostCall) -> str:
    return format_origins((step.op,) if isinstance(step, HostCall) else step.origins)


def _sweeps(step: Kernel | HostCall) -> list[tuple[Size, Sequence[Store]]]:
    """Each group of stores, with how often it runs."""
    if isinstance(step, Contraction):
        return [(count_of([step.part, step.batch, step.row, step.column]), step.epilogue)]
    if isinstance(step, RowKernel):
        return [(count_of({step.row, *s.variables}), s.stores) for s in step.sweeps]
    return []


def _weighted_nodes(step: Kernel | HostCall) -> list[tuple[Size, object]]:
    """The stores and expressions of a kernel, each with how often it is evaluated."""
    found: list[tuple[Size, object]] = []
    for count, stores in _sweeps(step):
        nodes = list(walk(root for store in stores for root in store.roots))
        folds = {x.var for x in nodes if isinstance(x, Fold)}
        found += [(count * count_of(folds & x.variables), x) for x in nodes]
        found += [(count, store) for store in stores]
    return found


def _operations(step: Kernel | HostCall) -> Size:
    total: Size = 0
    if isinstance(step, Contraction):
        total = 2 * count_of([step.batch, step.row, step.column, step.inner])
    for count, x in _weighted_nodes(step):
        computes = isinstance(x, (Apply, Fold)) and x.dtype.kind == "f"
        if computes or (isinstance(x, Store) and x.combiner):
            total += count
    return total


def _traffic(step: Kernel | HostCall) -> Size:
    accesses: dict[object, Size] = defaultdict(int)
    for count, x in _weighted_nodes(step):
        accesses[getattr(x, "source", None) or getattr(x, "buffer", None)] += count
    if isinstance(step, Contraction):
        accesses[step.a.source] += count_of([step.batch, step.row, step.inner])
        accesses[step.b] += count_of([step.batch, step.column, step.inner])
    return sum(
        dims.minimum(buffer.size, accesses.get(buffer, buffer.size)) * buffer.dtype.itemsize
        for buffer in set(step.buffers())
        if buffer.kind is not Kind.SCRATCH
    )
