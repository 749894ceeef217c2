"""Trigonometric and hyperbolic functions. Angles are in radians."""

from __future__ import annotations

from ...framework import Gradients, Variable, register
from ..operands import Operand, as_float, promoted
from .elementwise import BinaryOp, UnaryOp, where
from .powers import rsqrt
from .weak import math_function


@register
class Sin(UnaryOp):
    type = "sin"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * cos(x)


@math_function
def sin(x: Operand) -> Variable:
    """The sine."""
    return Sin()(as_float(x))


@register
class Cos(UnaryOp):
    type = "cos"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * -sin(x)


@math_function
def cos(x: Operand) -> Variable:
    """The cosine."""
    return Cos()(as_float(x))


@register
class Tan(UnaryOp):
    type = "tan"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * (1 + out * out)


@math_function
def tan(x: Operand) -> Variable:
    """The tangent."""
    return Tan()(as_float(x))


@register
class Asin(UnaryOp):
    type = "asin"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * rsqrt(1 - x * x)


@math_function
def asin(x: Operand) -> Variable:
    """The inverse sine."""
    return Asin()(as_float(x))


@register
class Acos(UnaryOp):
    type = "acos"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * -rsqrt(1 - x * x)


@math_function
def acos(x: Operand) -> Variable:
    """The inverse cosine."""
    return Acos()(as_float(x))


@register
class Atan(UnaryOp):
    type = "atan"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / (1 + x * x)


@math_function
def atan(x: Operand) -> Variable:
    """The inverse tangent."""
    return Atan()(as_float(x))


@register
class Sinh(UnaryOp):
    type = "sinh"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * cosh(x)


@math_function
def sinh(x: Operand) -> Variable:
    """The hyperbolic sine."""
    return Sinh()(as_float(x))


@register
class Cosh(UnaryOp):
    type = "cosh"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * sinh(x)


@math_function
def cosh(x: Operand) -> Variable:
    """The hyperbolic cosine."""
    return Cosh()(as_float(x))


@register
class Tanh(UnaryOp):
    type = "tanh"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * (1 - out * out)


@math_function
def tanh(x: Operand) -> Variable:
    """The hyperbolic tangent."""
    return Tanh()(as_float(x))


@register
class Asinh(UnaryOp):
    type = "asinh"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * rsqrt(x * x + 1)


@math_function
def asinh(x: Operand) -> Variable:
    """The inverse hyperbolic sine."""
    return Asinh()(as_float(x))


@register
class Acosh(UnaryOp):
    type = "acosh"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * rsqrt(x * x - 1)


@math_function
def acosh(x: Operand) -> Variable:
    """The inverse hyperbolic cosine."""
    return Acosh()(as_float(x))


@register
class Atanh(UnaryOp):
    type = "atanh"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / (1 - x * x)


@math_function
def atanh(x: Operand) -> Variable:
    """The inverse hyperbolic tangent."""
    return Atanh()(as_float(x))


@register
class Atan2(BinaryOp):
    """The angle of the point (x, y). At the origin the gradient is 0."""

    type = "atan2"
    kinds = "f"

    def grad(self, g: Variable, out: Variable, y: Variable, x: Variable) -> Gradients:
        squared = x * x + y * y
        scale = where(squared == 0, 0, 1 / squared)
        return g * x * scale, g * -y * scale


@math_function
def atan2(input: Operand, other: Operand) -> Variable:
    """The angle of the point (`other`, `input`), from -pi to pi."""
    return Atan2()(*promoted(input, other, floating=True))
