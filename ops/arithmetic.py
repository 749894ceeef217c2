"""Arithmetic, element by element."""

from __future__ import annotations

from ..framework.context import op_function
from ..framework.dtypes import Array, ArrayModule
from ..framework.operator import Gradients
from ..framework.registry import register
from ..framework.variable import Variable
from .elementwise import BinaryOp, UnaryOp, where
from .operands import Operand, as_variable, promoted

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


@op_function
def add(x: Operand, y: Operand) -> Variable:
    """The sum."""
    return Add()(*promoted(x, y))


@op_function
def subtract(x: Operand, y: Operand) -> Variable:
    """The difference."""
    return Subtract()(*promoted(x, y))


@op_function
def multiply(x: Operand, y: Operand) -> Variable:
    """The product."""
    return Multiply()(*promoted(x, y))


@op_function
def divide(x: Operand, y: Operand) -> Variable:
    """The true quotient. Integers give float32."""
    return Divide()(*promoted(x, y, floating=True))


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
