"""Finding the first value on which two executors disagree."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ...framework import OperatorWithKernel, Program, State, Variable
from ...framework.errors import ArgumentError
from ...framework.hints.calls import checked
from ...framework.io.text import format_op, printable
from ...framework.runtime.interpreter import Run
from ...framework.runtime.scope import Scope
from ...framework.types.dtypes import Array, is_float
from ..distributed.ranks import RunOnRanks
from ..executor import Executor
from ..feeds import as_feed
from ..plan import Plan

_CAUSES = {
    "op": "its op gives another result for the same inputs",
    "rounding": "its op only magnifies the rounding of its inputs",
    "fusion": "only in the whole step: with every value fetched, no op differs",
}
_SHAKES = 3
Values = dict[Variable, Array]


@dataclass(frozen=True, eq=False)
class Divergence:
    """Where two runs part ways. A `variable` that is state stands for its new value.

    `index` is the element that differs most, and `first` and `second` are the executors' values
    there. If the shapes differ, it is None, and they are the shapes.
    """

    variable: Variable
    index: tuple[int, ...] | None
    first: Any
    second: Any
    cause: Literal["op", "rounding", "fusion"] = "op"

    def __str__(self) -> str:
        x = self.variable
        op = x.op or x.block.writes.get(x)
        where = "in shape" if self.index is None else f"at {list(self.index)}"
        name = f"the new {x}" if isinstance(x, State) else str(x)
        lines = [f"{printable(name)} differs {where}: {self.first} against {self.second}"]
        return "\n  ".join([*lines, _CAUSES[self.cause], *([format_op(op)] if op else [])])


@checked
def compare_executors(
    first: Executor,
    second: Executor,
    program: Program,
    feed: Mapping[Any, Any] | None = None,
    fetch_list: Sequence[Variable | str] | None = None,
    scope: Scope | None = None,
    rtol: float = 1e-3,
    atol: float = 1e-6,
) -> Divergence | None:
    """Try the next run on both executors, and change nothing. None if fetches and updates agree.

    Floats agree within `atol` plus `rtol` times the largest finite magnitude in their tensor.
    """
    if not isinstance(first, Executor) or not isinstance(second, Executor):
        raise ArgumentError("compare_executors takes two executors first")
    if not isinstance(program, Program) or not isinstance(scope, Scope | None):
        raise ArgumentError("after the executors come the arguments of Executor.run")
    if not (rtol >= 0 and atol >= 0):
        raise ArgumentError(f"rtol and atol must be at least 0, not {rtol} and {atol}")
    plan = Plan.for_run(program, feed := as_feed(feed), fetch_list)
    trial = _Trial(plan, feed, program.scope if scope is None else scope, rtol, atol)
    results = [trial.run(executor, plan.fetches) for executor in (first, second)]
    if (final := trial.first_difference(*results)) is None:
        return None
    inner = [x for op in plan.ops for x in op.outputs]
    traces = [trial.run(executor, inner) for executor in (first, second)]
    if found := trial.first_fault(*traces):
        return found
    # Fetching changes what is fused, and so the rounding: only a difference that it cures counts.
    traced = (x for x in results[0] if x in traces[0])
    cured = [x for x in traced if not trial.difference(x, traces[0][x], traces[1][x])]
    if found := trial.first_difference({x: results[0][x] for x in cured}, results[1]):
        return replace(found, cause="fusion")
    found = trial.first_difference(*traces) or final
    return replace(found, cause="rounding") if found.variable.op else found


class _Trial:
    """One run, to be repeated from the same state with the same random draws."""

    def __init__(
        self, plan: Plan, feed: Mapping[Any, Any], scope: Scope, rtol: float, atol: float
    ) -> None:
        self.plan, self.rtol, self.atol = plan, rtol, atol
        self.feed, self.sizes = plan.check(feed)
        self.state: Values = {x: scope.storage(x) for x in plan.states}
        self.step, self.key = scope.step, plan.key(scope)

    def run(self, executor: Executor, fetches: Sequence[Variable]) -> Values:
        """The fetches, and then the new state."""
        program, scope = self.plan.program, Scope()
        scope.update(self.state)
        scope.step, runs = self.step, program.runs
        executor = copy.copy(executor)
        executor.return_numpy = True
        try:
            results = executor.run(program, self.feed, fetches, scope)
        finally:
            program.runs = runs
        values = dict(zip(fetches, results, strict=True))
        return values | {x: scope[x] for x in program.global_block().writes if x in self.state}

    def first_difference(self, first: Values, second: Values) -> Divergence | None:
        found = (self.difference(x, first[x], second[x]) for x in first if x in second)
        return next(filter(None, found), None)

    def first_fault(self, first: Values, second: Values) -> Divergence | None:
        """The first difference that the differences between the op's inputs do not explain."""
        sides = [(values, RunOnRanks(self.key, dict(self.sizes))) for values in (first, second)]
        for op in self.plan.ops:
            found = self.first_difference({x: first[x] for x in op.outputs}, second)
            if found or op.binds:  # An op that binds a dim runs in any case, for those after it.
                verdicts = [self._is_right(op, *side) for side in sides]
                if found and not all(verdicts):
                    return found
        return None

    def _is_right(self, op: OperatorWithKernel, values: Values, run: Run) -> bool:
        """Whether the reference kernel makes the op's outputs of its inputs."""
        known = values | self.feed | self.state
        inputs = [known[x] for x in op.inputs]
        expected = run.apply(op, inputs)
        results = zip(op.outputs, expected, self._leeway(op, inputs, expected, run), strict=True)
        return not any(self.difference(x, y, values[x], leeway) for x, y, leeway in results)

    def _leeway(
        self, op: OperatorWithKernel, inputs: list[Array], expected: list[Array], run: Run
    ) -> list[float]:
        """How far each output typically moves when the inputs move by `rtol`.

        Where the terms of a sum cancel, that is far more than `rtol` of the result.
        """
        generator, moves = np.random.default_rng(0), [0.0] * len(expected)
        for _ in range(0 if op.can_fail else _SHAKES):
            shaken = [
                (x * generator.normal(1, self.rtol, x.shape)).astype(x.dtype)
                if is_float(x.dtype)
                else x
                for x in inputs
            ]
            for at, (moved, still) in enumerate(zip(run.apply(op, shaken), expected, strict=True)):
                with np.errstate(all="ignore"):
                    gaps = np.abs(moved.astype(np.float64) - still.astype(np.float64))
                if (finite := gaps[np.isfinite(gaps)]).size:
                    moves[at] = max(moves[at], float(np.median(finite)))
        return moves

    def difference(
        self, x: Variable, first: Array, second: Array, leeway: float = 0
    ) -> Divergence | None:
        if first.shape != second.shape:
            return Divergence(x, None, list(first.shape), list(second.shape))
        errors, allowed = first != second, 0.0
        if is_float(x.dtype):
            a, b = first.astype(np.float64), second.astype(np.float64)
            with np.errstate(all="ignore"):
                gaps = np.nan_to_num(np.abs(a - b), nan=math.inf, posinf=math.inf)
            errors = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gaps)
            allowed = leeway + self.atol + self.rtol * np.abs(a[np.isfinite(a)]).max(initial=0)
        if not np.any(errors > allowed):
            return None
        index = tuple(map(int, np.unravel_index(np.argmax(errors), first.shape)))
        return Divergence(x, index, first[index].item(), second[index].item())
