"""Arithmetic, element by element."""

from __future__ import annotations

from ...framework import Gradients, Variable, register
from ...framework.errors import ArgumentError, DTypeError
from ...framework.types.dtypes import FLOAT32, Number, is_float, is_half
from ..operands import Operand, as_variable, common_dtype, promoted
from ..tensor.creation import cast
from .elementwise import BinaryOp, UnaryOp, where
from .rounding import TruncDivide, floor_divide
from .weak import math_function


@register
class Add(BinaryOp):
    """The sum."""

    type = "add"
    is_cheap = True
    linear_inputs = ((0, 1),)

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return g, g


def _combined(
    op: BinaryOp, x: Operand, y: Operand, alpha: Number = 1, floating: bool = False
) -> Variable:
    """`op(x, alpha * y)`. Beside a half, a number keeps the digits and range that float32 has."""
    dtype = common_dtype(x, y)
    if isinstance(alpha, float) and not is_float(dtype):
        raise DTypeError(f"alpha must be an integer for {dtype} operands, not {alpha}")
    if is_half(dtype) and any(getattr(v, "dtype", None) != dtype for v in (x, y)):
        return cast(_combined(op, cast(x, FLOAT32), cast(y, FLOAT32), alpha), dtype)
    x, y = promoted(x, y, floating=floating)
    return op(x, y if isinstance(alpha, (int, float)) and alpha == 1 else y * alpha)


@math_function
def add(x: Operand, y: Operand, *, alpha: Number = 1) -> Variable:
    """`x + alpha * y`."""
    return _combined(Add(), x, y, alpha)


@register
class Subtract(BinaryOp):
    """The difference."""

    type = "subtract"
    is_cheap = True
    linear_inputs = ((0, 1),)
    kinds = "if"

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return g, -g


@math_function
def subtract(x: Operand, y: Operand, *, alpha: Number = 1) -> Variable:
    """`x - alpha * y`."""
    return _combined(Subtract(), x, y, alpha)


@register
class Multiply(BinaryOp):
    type = "multiply"
    is_cheap = True
    linear_inputs = ((0,), (1,))

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return g * y, g * x


@math_function
def multiply(x: Operand, y: Operand) -> Variable:
    """The product."""
    return _combined(Multiply(), x, y)


@register
class Divide(BinaryOp):
    """The true quotient. Integers give the default dtype."""

    type = "divide"
    is_cheap = True
    linear_inputs = ((0,),)
    kinds = "f"

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return g / y, -g * (out / y)


@math_function
def divide(x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Variable:
    """The true quotient, a float for integers too, or one rounded by "floor" or "trunc"."""
    if rounding_mode is None:
        return _combined(Divide(), x, y, floating=True)
    if rounding_mode not in ("floor", "trunc"):
        raise ArgumentError(f'the rounding_mode is None, "floor" or "trunc", not {rounding_mode!r}')
    return floor_divide(x, y) if rounding_mode == "floor" else TruncDivide()(*promoted(x, y))


@register
class Negative(UnaryOp):
    type = "negative"
    is_cheap = True
    linear_inputs = ((0,),)
    kinds = "if"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return -g


@math_function
def negative(x: Operand) -> Variable:
    """The value with the other sign."""
    return Negative()(as_variable(x))


@register
class Maximum(BinaryOp):
    type = "maximum"
    is_cheap = True

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        share = where(x == y, g / 2, g)
        return where(x < y, 0, share), where(x > y, 0, share)


@math_function
def maximum(x: Operand, y: Operand) -> Variable:
    """The larger of two values. NaN wins; at a tie each side gets half the gradient."""
    return Maximum()(*promoted(x, y))


@register
class Minimum(BinaryOp):
    type = "minimum"
    is_cheap = True

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        share = where(x == y, g / 2, g)
        return where(x > y, 0, share), where(x < y, 0, share)


@math_function
def minimum(x: Operand, y: Operand) -> Variable:
    """The smaller of two values. NaN wins; at a tie each side gets half the gradient."""
    return Minimum()(*promoted(x, y))
