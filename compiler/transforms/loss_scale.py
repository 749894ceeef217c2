"""Dynamic loss scaling: its state, and the ops that skip a step whose gradients overflowed."""

from __future__ import annotations

import copy
import functools
import operator

from ... import ops
from ...framework import Block, Variable
from ...framework.clone import stays_in_test
from ...framework.context import Role, building_with, current_block
from ...framework.declare import create_global_var
from ...framework.liveness import needed_ops
from ...framework.rewrite import copy_op
from ...framework.types.dtypes import FLOAT32, INT64, DType, is_float
from ...ops.tensor.indexed import Gather, Scatter

SCALE, INTERVAL, GOOD_STEPS = "amp.loss_scale", "amp.growth_interval", "amp.good_steps"
FINITE = "amp.finite"
FIRST_SCALE, FIRST_INTERVAL = 2.0**16, 2000
LOWEST, HIGHEST = 2.0**-24, 2.0**64  # From 0 or infinity a scale would never come back.


def declare_scale(scale: float | None, interval: int | None) -> Variable:
    """Add the state to the current program, and give the scale for its ops to read."""
    state = _shared_state(SCALE, FLOAT32, FIRST_SCALE, scale)
    _shared_state(INTERVAL, INT64, FIRST_INTERVAL, interval)
    _shared_state(GOOD_STEPS, INT64, 0, None)
    with building_with(role=Role.UPDATE):  # Files then know that no prediction depends on it.
        return ops.identity(state)


def _shared_state(name: str, dtype: DType, default: float, given: float | None) -> Variable:
    """New state, or that which a clone has under this name."""
    block = current_block()
    for relative in block.program.family:
        if found := [x for x in relative.states() if x.name == name]:
            state = copy.copy(found[0])
            state.block = block
            block.declare(state)
            if given is not None:
                block.program.scope[name] = given
            return state
    return create_global_var([], default if given is None else given, dtype, name)


def skip_overflows(block: Block) -> None:
    """If the program scales its loss, make all its updates so far depend on finite gradients."""
    if SCALE not in block.vars or not (gradients := _applied_gradients(block)):
        return
    scale, interval, good = (block.vars[name] for name in (SCALE, INTERVAL, GOOD_STEPS))
    writes = [op for state, op in block.writes.items() if not stays_in_test(state)]
    block.remove(writes)
    if FINITE in block.vars:  # of an earlier `minimize`
        block.relabel(block.vars[FINITE], block.unique_name(FINITE))
    with building_with(block=block, role=Role.UPDATE, name_scope="amp."):
        tests = [ops.all(ops.isfinite(gradient)) for gradient in gradients]
        finite = functools.reduce(operator.and_, tests)
        block.relabel(finite, FINITE)
        for write in writes:
            state, value = write.inputs
            if state is not scale and state is not good:
                copy_op(write, [state, _only_if(finite, value, state)])
        grows = finite & (good + 1 >= interval)
        factor = ops.where(grows, 2.0, ops.where(finite, 1.0, 0.5))
        ops.assign(scale, ops.clip(scale * factor, LOWEST, HIGHEST))
        ops.assign(good, ops.where(finite & ~grows, good + 1, 0))


def _applied_gradients(block: Block) -> list[Variable]:
    """What the updates take from the backward pass. Of a sparse gradient, that is only its rows."""
    readers = (op for op in needed_ops(block.ops, []) if op.role is not Role.BACKWARD)
    read = dict.fromkeys(x for op in readers for x in op.inputs)
    return [x for x in read if x.op and x.op.role is Role.BACKWARD and is_float(x.dtype)]


def _only_if(finite: Variable, value: Variable, state: Variable) -> Variable:
    """`value` or `state`. An update of some rows stays one, so that it still runs in place."""
    op = value.op
    if isinstance(op, Scatter) and op.inputs[0] is state and op.mode in ("add", "replace"):
        _, ids, rows = op.inputs
        # Adding a negative zero changes no bit, not even of a zero.
        idle = -0.0 if op.mode == "add" else Gather(axis=op.axis, whole=op.whole)(state, ids)
        if is_float(state.dtype):
            return op(state, ids, ops.where(finite, rows, idle))
    return ops.where(finite, value, state)
