"""Arithmetic in which the second operand lines up with the first from a given axis on."""

from __future__ import annotations

import operator
from typing import Any, ClassVar

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ShapeError
from ...framework.types.shapes import as_int
from ..operands import Operand, promoted
from ..tensor.views import in_shape


class AlignedOp(CompositeOp):
    """Reshapes `y` so that broadcasting puts its first dim at `axis` of `x`, and combines them."""

    combine: ClassVar[Any]  # a function of Python's `operator`
    axis: int = -1

    def decompose(self, x: Variable, y: Variable) -> Variable:
        what = f"{self.type} cannot line up {y} with {x} from axis {self.axis}"
        if not -1 <= as_int(self.axis, "the axis") <= x.ndim:
            raise ShapeError(f"{what}: the axis is -1, or counts from the front of {x.name}")
        room, shape = x.ndim - max(self.axis, 0), y.shape
        while len(shape) > room and shape[-1] == 1:
            shape = shape[:-1]
        if self.axis != -1:
            if len(shape) > room:
                raise ShapeError(f"{what}: {y.name} has too many dims")
            shape += (1,) * (room - len(shape))
        for ours, theirs in zip(reversed(x.shape), reversed(shape), strict=False):
            if 1 not in (ours, theirs):
                self.require_equal(theirs, ours, what)
        return self.combine(x, in_shape(y, shape))


@register
class ElementwiseAdd(AlignedOp):
    """The sum, with the dims of `y` lined up from `axis`."""

    type = "elementwise_add"
    combine = operator.add


@op_function
def elementwise_add(x: Operand, y: Operand, axis: int = -1) -> Variable:
    """`x + y`, with the dims lined up as in `elementwise_mul`."""
    return ElementwiseAdd(axis=axis)(*promoted(x, y))


@register
class ElementwiseSub(AlignedOp):
    """The difference, with the dims of `y` lined up from `axis`."""

    type = "elementwise_sub"
    combine = operator.sub


@op_function
def elementwise_sub(x: Operand, y: Operand, axis: int = -1) -> Variable:
    """`x - y`, with the dims lined up as in `elementwise_mul`."""
    return ElementwiseSub(axis=axis)(*promoted(x, y))


@register
class ElementwiseMul(AlignedOp):
    """The product, with the dims of `y` lined up from `axis`."""

    type = "elementwise_mul"
    combine = operator.mul


@op_function
def elementwise_mul(x: Operand, y: Operand, axis: int = -1) -> Variable:
    """`x * y`, where the dims of `y` line up with those of `x` from `axis` on.

    With -1 they line up at the end. Trailing 1s of `y` are ignored. So `axis=0` and a `y` of
    shape [N] scale each row of `x`.
    """
    return ElementwiseMul(axis=axis)(*promoted(x, y))


@register
class ElementwiseDiv(AlignedOp):
    """The true quotient, with the dims of `y` lined up from `axis`."""

    type = "elementwise_div"
    combine = operator.truediv


@op_function
def elementwise_div(x: Operand, y: Operand, axis: int = -1) -> Variable:
    """`x / y`, with the dims lined up as in `elementwise_mul`."""
    return ElementwiseDiv(axis=axis)(*promoted(x, y, floating=True))
