"""Mixed precision: the pass that runs a program's products on halves.

Only products change. Their operands are rounded and their results widened again, so every variable
keeps its name and dtype. The casts fuse into their neighbours, and what is stored around a product
is half.

For float16, the scale goes onto a loss's gradient just before it is rounded and comes off just
after it is widened. That equals scaling the loss, and leaves no float32 gradient scaled.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ...framework import OperatorWithKernel, Program, Variable
from ...framework.clone import copy_objectives, empty_clone, join_family
from ...framework.context import Role, building_with
from ...framework.errors import ArgumentError, DTypeError, ProgramError
from ...framework.hints.calls import checked
from ...framework.liveness import all_ops
from ...framework.program import require_program
from ...framework.rewrite import rebuild_op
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
from ...ops.math.scaling import ScaleGradient
from ...ops.tensor.creation import Cast, cast, identity
from .layers import rewrite_layers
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

    It shares the program's state, and all else stays float32. For float16 a loss's gradients are
    scaled, at first by `loss_scale` (65536). A step in which they overflow changes nothing but
    halves the scale, and `growth_interval` (2000) good steps in a row double it.
    """
    half = as_dtype(dtype)
    _check(program, half, loss_scale, growth_interval)
    mixed, values = empty_clone(program)
    block = mixed.global_block()
    with building_with(block=block, role=Role.FORWARD, name_scope=""):
        scale = [declare_scale(loss_scale, growth_interval)] if half == FLOAT16 else []
        rule = functools.partial(_in_halves, half=half)
        rewrite_layers(program.global_block(), values, _is_lowered, rule, scale)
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


def halves_in(ops: Iterable[OperatorWithKernel]) -> set[DType]:
    """The dtypes to which these ops, or those inside them, round float32 just to multiply it."""
    operands = (op.inputs[:2] for op in all_ops(ops) if op.is_product)
    return {
        pair[0].dtype
        for pair in operands
        if all(
            is_half(x.dtype) and isinstance(x.op, Cast) and x.op.inputs[0].dtype == FLOAT32
            for x in pair
        )
    }


def _is_lowered(op: OperatorWithKernel) -> bool:
    floats = {x.dtype for x in op.inputs if is_float(x.dtype)}
    return op.is_product and op.role is Role.FORWARD and floats == {FLOAT32}


def _in_halves(
    op: OperatorWithKernel, inputs: list[Variable], scale: Sequence[Variable], half: DType
) -> list[Variable]:
    """`scale` has one variable, or none for no scaling."""

    def border(x: Variable, inverse: bool) -> Variable:
        return ScaleGradient(inverse=inverse)(x, *scale) if scale else x

    halves = [cast(border(x, True), half) if is_float(x.dtype) else x for x in inputs]
    return [
        border(cast(x, FLOAT32), False) if is_half(x.dtype) else identity(x)
        for x in rebuild_op(op, halves)
    ]
