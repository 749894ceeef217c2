"""Arithmetic in which the second operand lines up with the first from a given axis on."""

from __future__ import annotations

from ...framework.composite import CompositeOp
from ...framework.errors import ShapeError
from ...framework.op_functions import op_function
from ...framework.registry import register
from ...framework.types.shapes import as_int
from ...framework.variable import Variable
from ..operands import Operand, promoted
from ..tensor.views import in_shape

__all__ = ["elementwise_add", "elementwise_div", "elementwise_mul", "elementwise_sub"]


class AlignedOp(CompositeOp):
    axis: int = -1

    def aligned(self, x: Variable, y: Variable) -> Variable:
        """`y` in the shape in which broadcasting puts its first dim at `axis` of `x`."""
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
        return in_shape(y, shape)


@register
class ElementwiseAdd(AlignedOp):
    """The sum, with the dims of `y` lined up from `axis`."""

    type = "elementwise_add"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return x + self.aligned(x, y)


@register
class ElementwiseSub(AlignedOp):
    """The difference, with the dims of `y` lined up from `axis`."""

    type = "elementwise_sub"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return x - self.aligned(x, y)


@register
class ElementwiseMul(AlignedOp):
    """The product, with the dims of `y` lined up from `axis`."""

    type = "elementwise_mul"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return x * self.aligned(x, y)


@register
class ElementwiseDiv(AlignedOp):
    """The true quotient, with the dims of `y` lined up from `axis`."""

    type = "elementwise_div"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return x / self.aligned(x, y)


@op_function
def elementwise_add(x: Operand, y: Operand, axis: int = -1) -> Variable:
    """`x + y`, with the dims lined up as in `elementwise_mul`."""
    return ElementwiseAdd(axis=axis)(*promoted(x, y))


@op_function
def elementwise_sub(x: Operand, y: Operand, axis: int = -1) -> Variable:
    """`x - y`, with the dims lined up as in `elementwise_mul`."""
    return ElementwiseSub(axis=axis)(*promoted(x, y))


@op_function
def elementwise_mul(x: Operand, y: Operand, axis: int = -1) -> Variable:
    """`x * y`, where the dims of `y` line up with those of `x` from `axis` on.

    With -1 they line up at the end. Trailing 1s of `y` are ignored. So `axis=0` and a `y` of
    shape [N] scale each row of `x`.
    """
    return ElementwiseMul(axis=axis)(*promoted(x, y))


@op_function
def elementwise_div(x: Operand, y: Operand, axis: int = -1) -> Variable:
    """`x / y`, with the dims lined up as in `elementwise_mul`."""
    return ElementwiseDiv(axis=axis)(*promoted(x, y, floating=True))
