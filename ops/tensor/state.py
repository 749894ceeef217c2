"""Writing state."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...framework import (
    CompositeOp,
    OperatorWithKernel,
    Parameter,
    State,
    Variable,
    op_function,
    register,
)
from ...framework.context import Role, building_with, current_block
from ...framework.errors import DTypeError, ProgramError
from ...framework.runtime.interpreter import Run
from ...framework.types.dtypes import Array, cast_without_loss, is_float
from ...framework.types.shapes import TensorType
from ..families import require_same_shape
from ..operands import Operand
from .creation import cast, constant, identity
from .views import expand


@register
class Assign(OperatorWithKernel):
    """Gives state its value for the next run. Every read in this run still sees the old one."""

    type = "assign"
    writes_state = has_effect = True
    chained = False  # made by `chain_assign`, so in a branch it may build on an assign outside

    def infer(self, state: Variable, value: Variable) -> tuple[TensorType, ...]:
        if not isinstance(state.block.origin(state), State):
            raise ProgramError(
                f"assign cannot write {state}: only parameters and global variables are state, "
                "and an op's decomposition has none"
            )
        what = f"assign cannot store {value} in {state}"
        if value.dtype != state.dtype:
            raise DTypeError(f"{what}; cast it first")
        require_same_shape(self, value.shape, state.shape, what)
        return ()

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        run.writes[self.inputs[0]] = arrays[1].copy()  # It may be a view of other state.
        return ()


@op_function
def assign(state: Variable, value: Operand) -> Variable:
    """Give `state` a new value once the run has succeeded, and return that value.

    State has one `assign`. A later one replaces it if it is computed from `next_value(state)`.
    """
    if not isinstance(state, Variable):
        raise ProgramError(f"assign writes a parameter or a global variable, not {state!r}")
    if not isinstance(value, Variable):
        array = cast_without_loss(np.asarray(value), state.dtype)
        if array is None:
            raise DTypeError(f"assign cannot store {value!r} in {state} without changing it")
        value = constant(array)
    elif value.exact is not None and is_float(state.dtype):
        value = cast(value, state.dtype)
    if not value.ndim:
        value = expand(value, state.shape)
    if _builds_on_update(value, state):
        return chain_assign(state, lambda _, value=value: value)
    return _write(state, value)


@register
class NextValue(CompositeOp):
    """Marks the value that state is about to get, so that what follows is known to build on it."""

    type = "next_value"
    reads_update = True

    def decompose(self, value: Variable) -> Variable:
        return identity(value)


@op_function
def next_value(state: Variable) -> Variable:
    """The value that `state` gets from the updates built so far, such as those of `minimize`.

    Use it to constrain a weight, as `assign(w, clip(next_value(w), -1, 1))` does, or to average it.
    """
    if not isinstance(state, Variable) or not isinstance(state.block.origin(state), State):
        raise ProgramError(f"next_value takes a parameter or a global variable, not {state!r}")
    origin = state.block.origin(state)
    if isinstance(origin, Parameter) and origin.trainable and _earlier_write(state) is None:
        raise ProgramError(f"{state} has no update yet; call next_value after minimize")
    return NextValue()(pending_value(state))


def _write(state: Variable, value: Variable) -> Variable:
    with building_with(role=Role.UPDATE):
        Assign()(state, value)
    return value


def _earlier_write(state: Variable) -> OperatorWithKernel | None:
    """The assign of `state` in the current block, or else in the nearest one around it."""
    block, state = current_block(), state.block.origin(state)
    while block is not None:
        if earlier := block.writes.get(block.resolve(state)):
            return earlier
        block = block.parent
    return None


def pending_value(state: Variable) -> Variable:
    """What `state` is already given, or else `state` itself."""
    earlier = _earlier_write(state)
    return earlier.inputs[1] if earlier else state.block.origin(state)


def _builds_on_update(value: Variable, state: Variable) -> bool:
    """Whether `value` is computed from the `next_value` that `state` has at this point."""
    if (earlier := _earlier_write(state)) is None:
        return False
    pending = earlier.inputs[1].block.origin(earlier.inputs[1])

    def reads_it(op: OperatorWithKernel) -> bool:
        if isinstance(op, NextValue):
            return op.inputs[0].block.origin(op.inputs[0]) is pending
        return any(reads_it(x) for block in op.blocks() for x in block.ops)

    unvisited, seen = [current_block().resolve(value)], set[OperatorWithKernel]()
    while unvisited:
        x = unvisited.pop()
        op = x.block.origin(x).op
        if op and op not in seen and op.outputs[0].serial > pending.serial:
            if reads_it(op):
                return True
            seen.add(op)
            unvisited.extend(op.inputs)
    return False


def chain_assign(state: Variable, update: Callable[[Variable], Variable]) -> Variable:
    """Assign `update(value)`, where `value` is what the state is already given, or else itself."""
    block = current_block()
    earlier = block.writes.get(block.resolve(state))
    with building_with(role=Role.UPDATE):
        value = update(pending_value(state))
    if earlier:
        Assign().infer(state, value)  # A value that is refused leaves the earlier assign in place.
        block.remove([earlier])
    value = _write(state, value)
    write = block.writes[block.resolve(state)]
    assert isinstance(write, Assign)
    write.chained = earlier is None or (isinstance(earlier, Assign) and earlier.chained)
    return value


def carry_assign(state: State, update: Callable[[Variable], Variable]) -> Variable:
    """A `chain_assign` that may also stand in a loop, where each trip builds on the last."""
    state.carried = True
    if current_block().parent is not None and _earlier_write(state) is None:
        # A loop replaces what the state is already given, but must leave plain reads alone.
        with building_with(block=state.block):
            chain_assign(state, identity)
    return chain_assign(state, update)
