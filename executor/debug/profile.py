"""Times each kernel of a compiled plan, and says what it computes."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...compiler.ir.loops import HostCall, Kernel, Origins
from ...compiler.ir.text import format_origins, kind_of
from ...compiler.ir.work import work_of
from ...framework import OperatorWithKernel, Program, Variable
from ...framework.context import Role
from ...framework.types import dims
from ..compiled import CompiledPlan
from ..execution import Execution
from ..executor import Executor


@dataclass(frozen=True)
class KernelProfile:
    """One kernel's share of one run. In a loop, that is all its calls together."""

    number: int
    kind: str
    ops: str
    layer: str  # the scope of its costliest op, such as `layer1.0.conv1`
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
        words = kind_of(step, last_sizes), format_origins(step.origins), _layer_of(step.origins)
        counts = work_of(step)[:2]
        totals = (sum(dims.evaluate(count, sizes) for _, sizes in found) for count in counts)
        median = statistics.median(seconds[number][1:])
        kernels.append(KernelProfile(number, *words, len(found), median, *totals))
    return Profile(kernels, events, arena_bytes)


def _layer_of(origins: Origins) -> str:
    """A kernel may hold ops of several layers. A product or a sum costs more than the others."""

    def rank(op: OperatorWithKernel) -> tuple[bool, bool]:
        return op.is_elementwise or op.is_cheap or op.is_view, op.role is Role.UPDATE

    first = min(origins, key=rank, default=None)
    return first.name_scope.removesuffix(".") if first else ""
