"""What an optimizer's rule works with: the step it is part of, and one parameter's state."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from ... import ops
from ...compiler.transforms.loss_scale import FINITE
from ...framework import Block, Parameter, Variable
from ...framework.context import Role
from ...framework.declare import create_global_var
from ...framework.types.dtypes import INT64, computing_dtype, is_half
from ...ops.tensor.indexed import Scatter


def widened(x: Variable) -> Variable:
    """A half parameter's step is computed in float32, and its moments are kept so."""
    return ops.cast(x, computing_dtype(x.dtype))


class Step:
    """One optimizer's part of a run. Its counter exists only if something asks for it."""

    def __init__(self, prefix: str, runs_per_step: int) -> None:
        self.prefix = prefix
        self.runs_per_step = runs_per_step

    @cached_property
    def _runs(self) -> Variable:
        runs = create_global_var([], 0, INT64, f"{self.prefix}step")
        ops.assign(runs, runs + 1)
        return runs

    @cached_property
    def done(self) -> Variable:
        """How many updates came before this one."""
        return self._runs if self.runs_per_step == 1 else self._runs // self.runs_per_step

    @cached_property
    def is_due(self) -> Variable | None:
        """Whether this run updates, or None if every run does."""
        if self.runs_per_step == 1:
            return None
        return self._runs % self.runs_per_step == self.runs_per_step - 1

    def accumulated(self, parameter: Parameter, gradient: Variable) -> Variable:
        """In a run that updates, the mean of the gradients since the last such run."""
        if self.is_due is None:
            return gradient
        state = self.new_state(parameter, "accumulated", 0)
        total = state + widened(gradient)
        ops.assign(state, ops.where(self.is_due, 0, total))
        return total * (1 / self.runs_per_step)

    def new_state(self, parameter: Parameter, name: str, value: float) -> Variable:
        name = f"{self.prefix}{parameter.name}.{name}"
        return create_global_var(parameter.shape, value, computing_dtype(parameter.dtype), name)


class Update:
    """A parameter and the optimizer's state for it: all of each, or only the rows `ids`.

    So one rule serves dense and sparse gradients. An id that repeats gets the same value each time.
    """

    def __init__(self, step: Step, parameter: Parameter, ids: Variable | None = None) -> None:
        self._step = step
        self._parameter = parameter
        self._ids = ids
        self._states: dict[str, Variable] = {}
        self.weight = self._read(parameter)

    def get(self, name: str, first_value: float = 0) -> Variable:
        """The state of that name, which this call creates."""
        self._states[name] = self._step.new_state(self._parameter, name, first_value)
        return self._read(self._states[name])

    def set(self, name: str, value: Variable) -> Variable:
        """Give that state its next value, and return the value."""
        self._write(self._states[name], value)
        return value

    def finish(self, weight: Variable) -> None:
        self._write(self._parameter, weight)

    def _read(self, state: Variable) -> Variable:
        return widened(state if self._ids is None else ops.index_select(state, 0, self._ids))

    def _write(self, state: Variable, value: Variable) -> None:
        if is_half(state.dtype):
            value = ops.cast(value, state.dtype)
        if self._ids is not None:
            value = Scatter(axis=0, whole=True, mode="replace")(state, self._ids, value)
        if self._step.is_due is not None:
            value = ops.where(self._step.is_due, value, state)
        ops.assign(state, value)


def conditions_of_updates(block: Block) -> dict[Variable, list[Variable]]:
    """For each state, what must hold in a run for its optimizer to move it, as `is_due` must.

    They are read from the ops, so that those of a loaded program are found too. That of loss
    scaling is left out, since `skip_overflows` gives it to every update.
    """
    found: dict[Variable, list[Variable]] = defaultdict(list)
    for op in block.ops:
        if op.role is Role.UPDATE and op.type == "where" and op.inputs[2] in block.writes:
            condition, _, state = op.inputs
            found[state] += [] if condition.name.startswith(FINITE) else [condition]
    return found
