"""Arithmetic, element by element."""

from __future__ import annotations

from ..framework.context import op_function
from ..framework.dtypes import Array, ArrayModule, Number, is_float
from ..framework.errors import ArgumentError, DTypeError
from ..framework.operator import Gradients
from ..framework.registry import register
from ..framework.variable import Variable
from .elementwise import BinaryOp, UnaryOp, where
from .operands import Operand, as_variable, promoted
from .rounding import TruncDivide, floor_divide

__all__ = ["add", "divide", "maximum", "minimum", "multiply", "negative", "subtract"]


@register
class Add(BinaryOp):
    """The sum."""

    type = "add"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x + y

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return g, g


@register
class Subtract(BinaryOp):
    """The difference."""

    type = "subtract"
    kinds = "if"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x - y

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return g, -g


@register
class Multiply(BinaryOp):
    """The product."""

    type = "multiply"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x * y

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return g * y, g * x


@register
class Divide(BinaryOp):
    """The true quotient. Integers give float32."""

    type = "divide"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x / y

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return g / y, -g * (out / y)


@register
class Negative(UnaryOp):
    """The value with the other sign."""

    type = "negative"
    kinds = "if"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return -x

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return -g


@register
class Maximum(BinaryOp):
    """The larger of two values. NaN wins; at a tie each side gets half the gradient."""

    type = "maximum"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return xp.maximum(x, y)

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        share = where(x == y, g / 2, g)
        return where(x < y, 0, share), where(x > y, 0, share)


@register
class Minimum(BinaryOp):
    """The smaller of two values. NaN wins; at a tie each side gets half the gradient."""

    type = "minimum"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return xp.minimum(x, y)

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        share = where(x == y, g / 2, g)
        return where(x > y, 0, share), where(x < y, 0, share)


def _terms(x: Operand, y: Operand, alpha: Number) -> tuple[Variable, Variable]:
    x, y = promoted(x, y)
    if isinstance(alpha, float) and not is_float(y.dtype):
        raise DTypeError(f"alpha must be an integer for {y.dtype} operands, not {alpha}")
    return x, y if isinstance(alpha, (int, float)) and alpha == 1 else y * alpha


@op_function
def add(x: Operand, y: Operand, *, alpha: Number = 1) -> Variable:
    """`x + alpha * y`."""
    return Add()(*_terms(x, y, alpha))


@op_function
def subtract(x: Operand, y: Operand, *, alpha: Number = 1) -> Variable:
    """`x - alpha * y`."""
    return Subtract()(*_terms(x, y, alpha))


@op_function
def multiply(x: Operand, y: Operand) -> Variable:
    """The product."""
    return Multiply()(*promoted(x, y))


@op_function
def divide(x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Variable:
    """The true quotient, for which integers give float32, or one rounded by "floor" or "trunc"."""
    if rounding_mode is None:
        return Divide()(*promoted(x, y, floating=True))
    if rounding_mode not in ("floor", "trunc"):
        raise ArgumentError(f'the rounding_mode is None, "floor" or "trunc", not {rounding_mode!r}')
    return floor_divide(x, y) if rounding_mode == "floor" else TruncDivide()(*promoted(x, y))


@op_function
def negative(x: Operand) -> Variable:
    """The value with the other sign."""
    return Negative()(as_variable(x))


@op_function
def maximum(x: Operand, y: Operand) -> Variable:
    """The larger of two values. NaN wins; at a tie each side gets half the gradient."""
    return Maximum()(*promoted(x, y))


@op_function
def minimum(x: Operand, y: Operand) -> Variable:
    """The smaller of two values. NaN wins; at a tie each side gets half the gradient."""
    return Minimum()(*promoted(x, y))
