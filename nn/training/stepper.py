"""One training step.

It is usually a single run. If a callback wants the gradients, it is two: the first half fetches
them, and the second is fed them, changed or not, and applies the updates.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ... import ops
from ...executor.distributed.parallel import rows_of
from ...executor.distributed.ranks import ranks
from ...executor.executor import Executor
from ...framework import Block, OperatorWithKernel, Parameter, Program, Variable
from ...framework.block import Derivative, Objective
from ...framework.context import name_scope
from ...framework.declare import data
from ...framework.errors import GradientError, Location, ProgramError, RunError
from ...framework.liveness import dependents, needed_ops
from ...framework.program import program_guard
from ...framework.rewrite import rebuild_op, rewrite_ops
from ...framework.runtime.job import current_job
from ...framework.types.dtypes import Array, cast_without_loss
from ...framework.types.shapes import TensorType
from ...ops.tensor.checks import Check
from .batches import share_of
from .metrics import mean_of

Feed: TypeAlias = Mapping[Any, Any]
Gradients: TypeAlias = dict[str, Array]

_NOT_FINITE = "the loss is {value}, so the step was not applied; og.check_numerics finds the cause"


class _NotFiniteError(RunError):
    """A loss that is NaN or infinite."""

    def blame(self, name: str, operands: str, location: Location | None) -> None:
        """The user built no such check, so it names no op and no line."""


def objectives_of(program: Program) -> list[Objective]:
    """What `minimize` recorded, or else the gradients that lead to `apply_gradients`."""
    if program.objectives:
        return program.objectives
    block, found = program.global_block(), []
    for request in (x for x in block.requests if x.kind is Derivative.GRAD):
        pairs = zip(request.inputs, request.results, strict=True)
        applied = tuple((x, g) for x, g in pairs if isinstance(x, Parameter) and x in block.writes)
        if applied and len(request.targets) == 1:
            found.append(Objective(request.targets[0], applied))
    if not found:
        raise ProgramError("the program trains nothing; call an optimizer's minimize on its loss")
    return found


@contextmanager
def _editing_clone(program: Program) -> Iterator[Program]:
    """Build into a clone, without using up the program's own numbers for names."""
    clone = program.clone()
    block = clone.global_block()
    block.counters = dict(block.counters)
    with program_guard(clone), name_scope("trainer"):
        yield clone


@dataclass(frozen=True)
class _Inlet:
    """Where the second half is fed one parameter's gradient."""

    parameter: Parameter
    values: str
    ids: str | None = None  # A sparse update is fed some rows, and which they are.
    looked_up: str | None = None  # the ids of the batch, which the first half fetches

    def feed(self, given: Any, looked_up: Mapping[str, Array]) -> dict[str, Array]:
        array = np.asarray(given)
        gradient = cast_without_loss(array, self.parameter.dtype)
        if gradient is None or array.shape != self.parameter.shape:
            found = TensorType(array.shape, array.dtype)
            raise GradientError(f"a callback left {found} as the gradient of {self.parameter}")
        if current_job().size > 1:  # The ranks must not drift apart, whatever their hooks drew.
            gradient = ranks().from_first(gradient)
        if self.ids is None or self.looked_up is None:
            return {self.values: gradient}
        touched = np.any(gradient != 0, axis=tuple(range(1, gradient.ndim)), keepdims=True).ravel()
        touched[looked_up[self.looked_up]] = True
        return {self.ids: np.flatnonzero(touched), self.values: gradient[touched]}


class Stepper:
    """Runs steps of a program. Each gives every loss, and then the variables `metrics`.

    `spread` makes a program parallel, or in a plain process leaves it as it is.
    """

    def __init__(
        self,
        program: Program,
        executor: Executor,
        metrics: Sequence[str],
        spread: Callable[[Program], Program],
    ) -> None:
        self._program, self._executor, self._metrics = program, executor, list(metrics)
        self._spread = spread
        objectives = objectives_of(program)
        self.losses = list(dict.fromkeys(objective.loss.name for objective in objectives))
        self._pairs = [pair for objective in objectives for pair in objective.gradients]
        self.revision = program.global_block().revision
        # A run that fails writes nothing, so a check keeps a bad loss from the weights.
        finite = Check(message=_NOT_FINITE).with_attributes(error=_NotFiniteError)
        with _editing_clone(program) as guarded:
            losses = [guarded.var(name) for name in self.losses]
            checked = [finite(x, ops.isfinite(x)).name for x in losses]
        self.guarded, self._fetches = spread(guarded), [*checked, *metrics]

    def run(self, feed: Feed) -> list[Array]:
        return self._executor.run(self.guarded, feed, self._fetches)

    def run_watched(self, feed: Feed, hook: Callable[[Gradients], None]) -> list[Array]:
        """Only the second half writes, so a hook that raises leaves all state as it was."""
        first, (second, inlets) = self._first_half, self._second_half
        id_names = [inlet.looked_up for inlet in inlets if inlet.looked_up]
        measured = [*self.losses, *self._metrics]
        first.runs = self._program.scope.step  # It has no updates, but must draw as the step does.
        fetches = [*measured, *id_names, *(gradient.name for _, gradient in self._pairs)]
        results = iter(self._executor.run(first, feed, fetches))
        values = [next(results) for _ in measured]
        looked_up = {name: next(results) for name in id_names}
        gradients = {inlet.parameter.name: next(results) for inlet in inlets}
        hook(gradients)
        for loss in map(mean_of, values[: len(self.losses)]):
            if not math.isfinite(loss):
                raise _NotFiniteError(_NOT_FINITE.format(value=loss))
        if odd := gradients.keys() ^ {inlet.parameter.name for inlet in inlets}:
            raise GradientError(
                f"a callback added or removed the gradient {min(odd, key=str)!r}; "
                "it may only change values, to zeros for one"
            )
        fed = dict(feed)
        for inlet in inlets:
            given = inlet.feed(gradients[inlet.parameter.name], looked_up)
            fed.update(share_of(given, rows_of(second)))
        self._executor.run(second, fed, [])
        return values

    @cached_property
    def _first_half(self) -> Program:
        with _editing_clone(self._program) as clone:
            block = clone.global_block()
            block.remove(list(block.writes.values()))
        return self._spread(clone)

    @cached_property
    def _second_half(self) -> tuple[Program, list[_Inlet]]:
        """The updates, on fed gradients. What else they read, it computes again."""
        fed: dict[Variable, Variable] = {}
        with _editing_clone(self._program) as clone:
            inlets = [_open_inlet(clone.global_block(), x, g.name, fed) for x, g in self._pairs]
            read = _redirect_updates(clone.global_block(), fed)
        for inlet in inlets:
            if inlet.values not in read:
                raise ProgramError(
                    f"the update of {inlet.parameter} does not read its gradient by a name that a "
                    "callback could change; do not rename the gradient of a sparse update"
                )
        return self._spread(clone), inlets


def _open_inlet(
    block: Block, parameter: Parameter, name: str, fed: dict[Variable, Variable]
) -> _Inlet:
    """Declare inputs for the gradient `name`, and note in `fed` what they stand for."""
    gradient, ids = block.vars[name], block.vars.get(f"{name}.ids")
    shape = gradient.shape if ids is None else (f"{name}.count", *gradient.shape[1:])
    values = data(block.free_name(f"{name}.fed"), shape, gradient.dtype)
    inlet = _Inlet(parameter, values.name)
    if ids is None:
        fed[gradient] = values
        return inlet
    fed[ids] = data(block.free_name(f"{name}.fed_ids"), shape[:1], ids.dtype)
    for part in ("rows", "sums", "totals"):  # With distinct ids, these are all the same.
        if (x := block.vars.get(f"{name}.{part}")) is not None:
            fed[x] = values
    return replace(inlet, ids=fed[ids].name, looked_up=ids.name)


def _redirect_updates(block: Block, fed: Mapping[Variable, Variable]) -> set[str]:
    """Make the updates read the values of `fed` for its keys. Gives the names of those read."""
    needed = needed_ops(block.ops, [], fed)
    changed = dependents(needed, fed)
    ops = [op for op in needed if op.writes_state or not changed.isdisjoint(op.inputs)]
    read = {x for op in ops for x in op.inputs}
    block.remove(list(block.writes.values()))
    rewrite_ops(block, ops, {x: x for x in read - changed} | dict(fed), _on_fed_rows)
    return {fed[x].name for x in read.intersection(fed)}


def _on_fed_rows(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
    """A sparse update is fed another number of rows than the batch looked up."""
    is_same = all(new.type == old.type for new, old in zip(inputs, op.inputs, strict=True))
    return None if is_same else rebuild_op(op, inputs)
