"""The affine map of a dense layer."""

from __future__ import annotations

import string

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ShapeError
from ..neural.options import float_inputs, given, require_shape
from ..operands import Operand, require_dtype
from .contraction import contract


@register
class Linear(CompositeOp):
    """`x @ weight.T + bias`."""

    type = "linear"
    is_product = True

    def decompose(self, x: Variable, weight: Variable, bias: Variable | None) -> Variable:
        what = f"linear cannot apply {weight}, which is [out, in], to {x}"
        if not x.ndim or weight.ndim not in (1, 2):
            raise ShapeError(what)
        require_dtype(self.type, "if", *given(x, weight, bias))
        self.require_equal(x.shape[-1], weight.shape[-1], what)
        batch, out = string.ascii_uppercase[: x.ndim - 1], "o" * (weight.ndim - 1)
        product = contract(f"{batch}i,{out}i->{batch}{out}", x, weight)
        if bias is None:
            return product
        if bias.ndim:
            require_shape(self, bias, weight.shape[:-1], "a bias")
        return product + bias


@op_function
def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Variable:
    """`x @ weight.T + bias`, for `x` [..., in], `weight` [out, in] and `bias` [out]."""
    return Linear()(*float_inputs(x, weight, bias, required=2))
