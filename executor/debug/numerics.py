"""Finding the op at which a NaN or an infinity in a run's results began."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...framework import OperatorWithKernel, Program, Variable
from ...framework.context import Role
from ...framework.errors import ArgumentError, RunError
from ...framework.hints.calls import checked
from ...framework.program import require_original
from ...framework.runtime.scope import Scope
from ...framework.types.dtypes import Array
from ..distributed.ranks import RunOnRanks
from ..feeds import as_feed
from ..plan import Plan

_FAULTS = {"a NaN": np.isnan, "an infinity": np.isinf}
_PARTS = {Role.FORWARD: "", Role.BACKWARD: " in a gradient", Role.UPDATE: " in an update"}


class NotFiniteError(RunError):
    """A NaN or an infinity in a run's results."""

    origin: Variable  # the first value that held it


@dataclass(frozen=True)
class _Watched(RunOnRanks):
    """A run that notes where each fault began. A loop, a branch or a composite counts as one op."""

    origins: dict[tuple[Variable, str], Variable] = field(default_factory=dict)
    operands: dict[Variable, str] = field(default_factory=dict)  # what each origin was made of

    def note(self, x: Variable, array: Array) -> None:
        for fault, test in _FAULTS.items():
            if test(array).any():
                inputs = x.op.inputs if x.op else ()
                earlier = (self.origins[y, fault] for y in inputs if (y, fault) in self.origins)
                self.origins[x, fault] = next(earlier, x)

    def apply(self, op: OperatorWithKernel, arrays: Sequence[Array]) -> list[Array]:
        results = super().apply(op, arrays)
        for x, array in zip(op.outputs, results, strict=True):
            if x.block is x.program.global_block():
                self.note(x, array)
                if any(self.origins.get((x, fault)) is x for fault in _FAULTS):
                    self.operands[x] = "".join(map(_range, op.inputs, arrays))
        return results

    def error(self, origin: Variable, fault: str, result: str) -> NotFiniteError:
        if op := origin.op:
            made = f"first made by {op.type}{_PARTS[op.role]}{self.operands.get(origin, '')}"
            op.blame(error := NotFiniteError(f"{fault} that reaches {result} is {made}"))
        else:
            error = NotFiniteError(
                f"{origin} holds {fault} before the run, and it reaches {result}"
            )
        error.origin = origin
        return error


@checked
def check_numerics(
    program: Program,
    feed: Mapping[Any, Any] | None = None,
    fetch_list: Sequence[Variable | str] | None = None,
    scope: Scope | None = None,
) -> None:
    """Try the next run op by op, and change nothing.

    If a fetch or an update would hold a NaN, or else an infinity, a `RunError` names the op that
    made it. Those that reach neither, such as a mask's, are no fault.
    """
    if not isinstance(program, Program) or not isinstance(scope, Scope | None):
        raise ArgumentError("check_numerics takes the arguments of Executor.run")
    require_original(program, "check_numerics")
    scope = program.scope if scope is None else scope
    plan = Plan.for_run(program, feed := as_feed(feed), fetch_list)
    values, sizes = plan.check(feed)
    values.update((state, scope.storage(state)) for state in plan.states)
    run = _Watched(plan.key(scope), sizes)
    for x, array in values.items():
        run.note(x, array)
    run.evaluate(plan.ops, values, plan.fetches)
    results = [(x.name, x) for x in plan.fetches]
    for op in plan.ops:
        if op.writes_state:
            results += [(f"the new {op.inputs[0].name}", x) for x in op.inputs[1:]]
    for fault in _FAULTS:
        for name, x in results:
            if (x, fault) in run.origins:
                raise run.error(run.origins[x, fault], fault, name)


def _range(x: Variable, array: Array) -> str:
    if not array.size:
        return ""
    low, high = float(array.min()), float(array.max())
    return f"\n  {x.name} is {low:g}" + ("" if low == high else f" to {high:g}")
