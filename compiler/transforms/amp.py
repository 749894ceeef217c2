"""Mixed precision: the pass that runs a program's products on halves.

Only products change. Their operands are rounded and their results widened again, so every variable
keeps its name and dtype. The casts fuse into their neighbours, and what is stored around a product
is half.

For float16, the scale goes onto a gradient just before it is rounded and comes off just after it is
widened. That equals scaling the loss, and leaves no float32 gradient scaled.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ...framework import Block, OperatorWithKernel, Program, Variable
from ...framework.clone import copy_objectives, empty_clone, join_family, rewrite_and_derive
from ...framework.context import Role, building_with, current_block
from ...framework.errors import ArgumentError, DTypeError, ProgramError
from ...framework.hints.calls import checked
from ...framework.program import require_program
from ...framework.rewrite import Values, empty_like, rebuild_op
from ...framework.types.dtypes import (
    FLOAT16,
    FLOAT32,
    DType,
    DTypeLike,
    as_dtype,
    is_float,
    is_half,
)
from ...framework.types.shapes import as_int
from ...ops.control.blocks import ControlFlowOp
from ...ops.math.scaling import ScaleGradient
from ...ops.tensor.creation import cast, identity
from .loss_scale import HIGHEST, LOWEST, SCALE, declare_scale, skip_overflows


@checked
def amp(
    program: Program,
    dtype: DTypeLike = "bfloat16",
    *,
    loss_scale: float | None = None,
    growth_interval: int | None = None,
) -> Program:
    """A clone of `program` whose products and convolutions run in bfloat16 or float16.

    It shares the program's state, and all else stays float32. For float16 the gradients are scaled,
    at first by `loss_scale` (65536). A step in which they overflow changes nothing but halves the
    scale, and `growth_interval` (2000) good steps in a row double it.
    """
    half = as_dtype(dtype)
    _check(program, half, loss_scale, growth_interval)
    mixed, values = empty_clone(program)
    block = mixed.global_block()
    with building_with(block=block, role=Role.FORWARD, name_scope=""):
        scale = declare_scale(loss_scale, growth_interval) if half == FLOAT16 else None
        _mix(program.global_block(), values, half, scale)
    copy_objectives(program, mixed, values)
    skip_overflows(block)
    join_family(program, mixed)
    return mixed


def _check(program: Program, half: DType, scale: float | None, interval: int | None) -> None:
    require_program(program, "amp")
    if not is_half(half):
        raise DTypeError(f"amp multiplies in bfloat16 or float16, not in {half}")
    if SCALE in program.global_block().vars:
        raise ProgramError("the program is in mixed precision already; give amp the float32 one")
    if half != FLOAT16 and (scale is not None or interval is not None):
        raise ArgumentError("bfloat16 has float32's range, so it takes no loss scaling")
    if scale is not None:
        is_number = isinstance(scale, (int, float, np.integer, np.floating))
        # Any but a power of 2 would round the gradients.
        if not (is_number and LOWEST <= scale <= HIGHEST and math.frexp(scale)[0] == 0.5):
            raise ArgumentError(f"loss_scale is a power of 2 from 2**-24 to 2**64, not {scale!r}")
    if interval is not None and not 0 < as_int(interval, "growth_interval") < 2**63:
        raise ArgumentError(f"growth_interval must be a count of at least 1, not {interval}")


def _is_lowered(op: OperatorWithKernel) -> bool:
    floats = {x.dtype for x in op.inputs if is_float(x.dtype)}
    return op.is_product and op.role is Role.FORWARD and floats == {FLOAT32}


def _holds_products(op: OperatorWithKernel) -> bool:
    return isinstance(op, ControlFlowOp) and any(
        _is_lowered(inner) or _holds_products(inner) for block in op.blocks() for inner in block.ops
    )


def _mix(source: Block, values: Values, half: DType, scale: Variable | None) -> None:
    """Fill the current block. `scale` is a variable of that block, or None for no scaling."""

    def border(x: Variable, inverse: bool) -> Variable:
        return x if scale is None else ScaleGradient(inverse=inverse)(x, scale)

    def nested(inner: Block) -> Block:
        block, values = empty_like(inner, ids=current_block().ids)
        own_scale = None if scale is None else block.add_input(SCALE, scale.type)
        with building_with(block=block):
            _mix(inner, values, half, own_scale)
        block.outputs = [values[x] for x in inner.outputs]
        return block

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if _holds_products(op):  # Its blocks capture the scale as one more input.
            return rebuild_op(op.with_blocks(nested), inputs if scale is None else [*inputs, scale])
        if not _is_lowered(op):
            return None
        halves = [cast(border(x, True), half) if is_float(x.dtype) else x for x in inputs]
        return [
            border(cast(x, FLOAT32), False) if is_half(x.dtype) else identity(x)
            for x in rebuild_op(op, halves)
        ]

    match = functools.partial(_match_inner_values, values=values)
    rewrite_and_derive(source, source.ops, values, rule, after_deriving=match)


def _match_inner_values(gradients: Sequence[Variable], values: Values) -> None:
    """Pair the terms that old and new gradients are sums of. A sparse update reads those."""
    pending = list(gradients)
    while pending:
        x = pending.pop()
        old, new = x.op, values[x].op
        if old and old.linear_inputs and new and new.type == old.type:
            for before, after in zip(old.inputs, new.inputs, strict=True):
                if before not in values and before.type == after.type:
                    values[before] = after
                    pending.append(before)
