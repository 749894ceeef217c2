"""Times each kernel of a compiled plan, and says what it computes."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...compiler.ir.expr import Apply, Read, Reduction, walk
from ...compiler.ir.index import count_of
from ...compiler.ir.loops import (
    Buffer,
    ClaimedKernel,
    Contraction,
    HostCall,
    Kernel,
    Kind,
    RowKernel,
    Store,
)
from ...compiler.ir.sizes import typical
from ...compiler.ir.text import format_origins, kind_of
from ...framework import Program, Variable
from ...framework.types import dims
from ...framework.types.dims import Size
from ..compiled import CompiledPlan
from ..execution import Execution
from ..executor import Executor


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
    executor: Executor | None = None,
) -> Profile:
    """Run the program, updates included: once to warm up, and then `runs` times.

    The steps are taken one at a time, and each is waited for. So on a GPU none overlap, and each
    time includes a launch.
    """
    plan = (
        (executor or Executor())
        ._new_plan(program, fetches, frozenset(), reuses=False)
        .variant_for(feed)
    )
    assert isinstance(plan, CompiledPlan)
    events: list[tuple[int, float, float]] = []
    calls: dict[int, list[tuple[Kernel | HostCall, dict[str, int]]]] = defaultdict(list)
    seconds: dict[int, list[float]] = defaultdict(lambda: [0.0] * (runs + 1))
    arena_bytes = 0

    def observe(execution: Execution, number: int, began: float, ended: float) -> None:
        nonlocal arena_bytes
        arena_bytes, step = execution.arena_bytes, execution.schedule.steps[number]
        assert isinstance(step, Kernel | HostCall)
        events.append((number, began, ended))
        calls[number].append((step, dict(execution.sizes)))  # A loop may bind a dim on each trip.

    plan.observer = observe
    for run in range(runs + 1):
        events.clear()
        calls.clear()
        plan.run(plan.with_defaults(feed), program.scope)
        for number, began, ended in events:
            seconds[number][run] += ended - began
    kernels = []
    for number, found in calls.items():
        step, last_sizes = found[-1]
        words = kind_of(step, last_sizes), format_origins(step.origins)
        counts = work_of(step)[:2]
        totals = (sum(dims.evaluate(count, sizes) for _, sizes in found) for count in counts)
        median = statistics.median(seconds[number][1:])
        kernels.append(KernelProfile(number, *words, len(found), median, *totals))
    return Profile(kernels, events, arena_bytes)


def work_of(step: Kernel | HostCall) -> tuple[Size, Size, Size]:
    """For one call: its operations, its bytes, and the elements of its largest buffer."""
    operations: Size = 0
    accesses: dict[Buffer, Size] = defaultdict(int)
    groups: list[tuple[Size, Sequence[Store]]] = []  # of stores, each with how often it runs
    if isinstance(step, RowKernel):
        groups = [(count_of({step.row, *s.variables}), s.stores) for s in step.sweeps]
    if isinstance(step, Contraction):
        groups = [(count_of([step.part, step.batch, step.row, step.column]), step.epilogue)]
        operations = 2 * count_of([step.batch, step.row, step.column]) * step.length
        accesses[step.a.source] += count_of([step.batch, step.row]) * step.length
        accesses[step.b] += count_of([step.batch, step.column, step.inner]) * step.microkernel.words
    if isinstance(step, ClaimedKernel):
        operations = step.template.operations
    for count, stores in groups:
        for store in stores:
            operations += count if store.combiner else 0
            accesses[store.buffer] += count
        nodes = list(walk(root for store in stores for root in store.roots))
        reduced = {x.var for x in nodes if isinstance(x, Reduction)}
        for x in nodes:
            if isinstance(x, Read):
                accesses[x.source] += count * count_of(reduced & x.variables)
            elif isinstance(x, (Apply, Reduction)) and x.dtype.kind == "f":
                operations += count * count_of(reduced & x.variables)
    used = {
        buffer: dims.minimum(buffer.size, accesses.get(buffer, buffer.size))
        for buffer in step.buffers()
        if buffer.kind is not Kind.SCRATCH
    }
    moved = sum(count * buffer.dtype.itemsize for buffer, count in used.items())
    return operations, moved, max(used.values(), key=typical, default=0)
