"""Writing state."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..framework.context import Role, building_with, current_block, op_function
from ..framework.dtypes import Array, cast_without_loss
from ..framework.errors import DTypeError, ProgramError, ShapeError
from ..framework.interpreter import Run
from ..framework.operator import OperatorWithKernel
from ..framework.registry import register
from ..framework.shapes import TensorType
from ..framework.variable import State, Variable
from .creation import constant
from .operands import Operand
from .views import expand

__all__ = ["assign"]


@register
class Assign(OperatorWithKernel):
    """Gives state its value for the next run. Every read in this run still sees the old one."""

    type = "assign"
    writes_state = True
    chained = False  # made by `chain_assign`: in a branch, it goes on from an assign outside

    def infer(self, state: Variable, value: Variable) -> tuple[TensorType, ...]:
        if not isinstance(state.block.origin(state), State):
            raise ProgramError(
                f"assign cannot write {state}: only parameters and global variables are state, "
                "and an op's decomposition has none"
            )
        what = f"assign cannot store {value} in {state}"
        if value.dtype != state.dtype:
            raise DTypeError(f"{what}; cast it first")
        if value.ndim != state.ndim:
            raise ShapeError(f"{what}: their ranks differ")
        for size, wanted in zip(value.shape, state.shape, strict=True):
            self.require_equal(size, wanted, what)
        return ()

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        run.writes[self.inputs[0]] = arrays[1].copy()  # It may be a view of other state.
        return ()


@op_function
def assign(state: Variable, value: Operand) -> Variable:
    """Give `state` a new value once the run has succeeded, and return that value."""
    if not isinstance(state, Variable):
        raise ProgramError(f"assign writes a parameter or a global variable, not {state!r}")
    if not isinstance(value, Variable):
        array = cast_without_loss(np.asarray(value), state.dtype)
        if array is None:
            raise DTypeError(f"assign cannot store {value!r} in {state} without changing it")
        value = constant(array)
    if not value.ndim:
        value = expand(value, state.shape)
    with building_with(role=Role.UPDATE):
        Assign()(state, value)
    return value


def pending_value(state: Variable) -> Variable:
    """What `state` is already given, in this block or one around it, or else `state` itself."""
    block, state = current_block(), state.block.origin(state)
    while block is not None:
        if earlier := block.writes.get(block.resolve(state)):
            return earlier.inputs[1]
        block = block.parent
    return state


def chain_assign(state: Variable, update: Callable[[Variable], Variable]) -> Variable:
    """Assign `update(value)`, where `value` is what the state is already given, or else itself."""
    block = current_block()
    earlier = block.writes.get(block.resolve(state))
    with building_with(role=Role.UPDATE):
        value = update(pending_value(state))
    if earlier:
        block.remove([earlier])
    value = assign(state, value)
    write = block.writes[block.resolve(state)]
    assert isinstance(write, Assign)
    write.chained = earlier is None or (isinstance(earlier, Assign) and earlier.chained)
    return value
