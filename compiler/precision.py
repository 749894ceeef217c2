"""Mixed precision: the pass that runs a program's products on halves.

Only products change. Their operands are rounded and their results widened again, so every variable
keeps its name and dtype. The casts fuse into their neighbours, and what is stored around a product
is half.

For float16, the scale goes onto a gradient just before it is rounded and comes off just after it is
widened. That equals scaling the loss, and leaves no float32 gradient scaled.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..framework.block import Block
from ..framework.calls import checked
from ..framework.clone import (
    Values,
    copy_objectives,
    derive_again,
    empty_clone,
    inner_ops,
    join_family,
)
from ..framework.context import Role, building_with, current_block
from ..framework.dtypes import FLOAT16, FLOAT32, DType, DTypeLike, as_dtype, is_float, is_half
from ..framework.errors import ArgumentError, DTypeError, ProgramError
from ..framework.operator import OperatorWithKernel
from ..framework.program import Program, require_program
from ..framework.shapes import as_int
from ..framework.variable import Variable
from ..ops.control import ControlFlowOp
from ..ops.creation import Cast, Identity, cast, identity
from ..ops.elementwise import ElementwiseOp
from ..ops.indexed import Scatter
from ..ops.scaling import ScaleGradient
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
        _Mixer(half, scale).copy(program.global_block(), values)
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


class _Mixer:
    """Fills the current block. `scale` is a variable of that block, or None for no scaling."""

    def __init__(self, half: DType, scale: Variable | None) -> None:
        self._half, self._scale = half, scale

    def copy(self, source: Block, values: Values) -> None:
        """Copy the ops, deriving each gradient again where it stood."""
        requests = {request.results[0]: request for request in source.requests}
        inner = inner_ops(source)
        for op in source.ops:
            if op.outputs and (request := requests.get(op.outputs[0])):
                derive_again(request, values)
                _match_inner_values(request.results, values)
            elif op not in inner:
                if lost := [x for x in op.inputs if x not in values]:
                    raise ProgramError(
                        f"{op.type} uses {lost[0]}, an inner value of a gradient, which amp "
                        "derives again; apply amp first",
                        op.location,
                    )
                outputs = self._op(op, [values[x] for x in op.inputs])
                values.update(zip(op.outputs, outputs, strict=True))

    def _op(self, op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable]:
        block = current_block()
        if not _is_lowered(op) and not _holds_products(op):
            return op.copy_to(block, inputs).outputs
        with building_with(location=op.location, role=op.role, name_scope=op.name_scope):
            outputs = self._product(op, inputs) if op.is_product else self._control(op, inputs)
        for new, old in zip(outputs, op.outputs, strict=True):
            block.relabel(new, old.name)
            new.stop_gradient = old.stop_gradient
        return outputs

    def _product(self, op: OperatorWithKernel, inputs: list[Variable]) -> list[Variable]:
        operands = [
            cast(self._border(x, inverse=True), self._half) if is_float(x.dtype) else x
            for x in inputs
        ]
        product = op.with_attributes()  # It keeps its id, and so its draws.
        product.attach(current_block(), op.arguments(operands))
        return [
            self._border(cast(x, FLOAT32), inverse=False) if is_half(x.dtype) else identity(x)
            for x in product.outputs
        ]

    def _border(self, x: Variable, inverse: bool) -> Variable:
        return x if self._scale is None else ScaleGradient(inverse=inverse)(x, self._scale)

    def _control(self, op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable]:
        """Its blocks capture the scale as one more input."""
        mixed = op.with_blocks(self._block)
        mixed.attach(current_block(), inputs if self._scale is None else [*inputs, self._scale])
        return mixed.outputs

    def _block(self, source: Block) -> Block:
        outer = current_block()
        block = Block(outer.program, outer.ids)
        block.counters = dict(source.counters)
        values = {x: block.add_input(x.name, x.type) for x in source.inputs}
        scale = None if self._scale is None else block.add_input(SCALE, self._scale.type)
        with building_with(block=block):
            _Mixer(self._half, scale).copy(source, values)
        block.outputs = [values[x] for x in source.outputs]
        return block


def _match_inner_values(gradients: Sequence[Variable], values: Values) -> None:
    """Pair the terms that old and new gradients are sums of. A sparse update reads those."""
    pending = list(gradients)
    while pending:
        x = pending.pop()
        old, new = x.op, values[x].op
        if (
            isinstance(old, (Identity, ElementwiseOp, Cast, Scatter))
            and new
            and new.type == old.type
        ):
            for before, after in zip(old.inputs, new.inputs, strict=True):
                if before not in values and before.type == after.type:
                    values[before] = after
                    pending.append(before)
