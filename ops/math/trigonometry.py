"""Trigonometric and hyperbolic functions. Angles are in radians."""

from __future__ import annotations

from ...framework.operator import Gradients
from ...framework.registry import register
from ...framework.types.dtypes import Array, ArrayModule
from ...framework.variable import Variable
from ..operands import Operand, as_float, promoted
from .elementwise import BinaryOp, UnaryOp, where
from .powers import rsqrt
from .weak import math_function

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "sin",
    "sinh",
    "tan",
    "tanh",
]


@register
class Sin(UnaryOp):
    """The sine."""

    type = "sin"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.sin(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * cos(x)


@register
class Cos(UnaryOp):
    """The cosine."""

    type = "cos"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.cos(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * -sin(x)


@register
class Tan(UnaryOp):
    """The tangent."""

    type = "tan"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.tan(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * (1 + out * out)


@register
class Asin(UnaryOp):
    """The inverse sine."""

    type = "asin"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arcsin(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * rsqrt(1 - x * x)


@register
class Acos(UnaryOp):
    """The inverse cosine."""

    type = "acos"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arccos(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * -rsqrt(1 - x * x)


@register
class Atan(UnaryOp):
    """The inverse tangent."""

    type = "atan"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arctan(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / (1 + x * x)


@register
class Sinh(UnaryOp):
    """The hyperbolic sine."""

    type = "sinh"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.sinh(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * cosh(x)


@register
class Cosh(UnaryOp):
    """The hyperbolic cosine."""

    type = "cosh"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.cosh(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * sinh(x)


@register
class Tanh(UnaryOp):
    """The hyperbolic tangent."""

    type = "tanh"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.tanh(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * (1 - out * out)


@register
class Asinh(UnaryOp):
    """The inverse hyperbolic sine."""

    type = "asinh"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arcsinh(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * rsqrt(x * x + 1)


@register
class Acosh(UnaryOp):
    """The inverse hyperbolic cosine."""

    type = "acosh"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arccosh(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * rsqrt(x * x - 1)


@register
class Atanh(UnaryOp):
    """The inverse hyperbolic tangent."""

    type = "atanh"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arctanh(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / (1 - x * x)


@register
class Atan2(BinaryOp):
    """The angle of the point (x, y). At the origin the gradient is 0."""

    type = "atan2"
    kinds = "f"

    def kernel(self, xp: ArrayModule, y: Array, x: Array) -> Array:
        return xp.arctan2(y, x)

    def grad(self, g: Variable, out: Variable, y: Variable, x: Variable) -> Gradients:
        squared = x * x + y * y
        scale = where(squared == 0, 0, 1 / squared)
        return g * x * scale, g * -y * scale


@math_function
def sin(x: Operand) -> Variable:
    """The sine."""
    return Sin()(as_float(x))


@math_function
def cos(x: Operand) -> Variable:
    """The cosine."""
    return Cos()(as_float(x))


@math_function
def tan(x: Operand) -> Variable:
    """The tangent."""
    return Tan()(as_float(x))


@math_function
def asin(x: Operand) -> Variable:
    """The inverse sine."""
    return Asin()(as_float(x))


@math_function
def acos(x: Operand) -> Variable:
    """The inverse cosine."""
    return Acos()(as_float(x))


@math_function
def atan(x: Operand) -> Variable:
    """The inverse tangent."""
    return Atan()(as_float(x))


@math_function
def sinh(x: Operand) -> Variable:
    """The hyperbolic sine."""
    return Sinh()(as_float(x))


@math_function
def cosh(x: Operand) -> Variable:
    """The hyperbolic cosine."""
    return Cosh()(as_float(x))


@math_function
def tanh(x: Operand) -> Variable:
    """The hyperbolic tangent."""
    return Tanh()(as_float(x))


@math_function
def asinh(x: Operand) -> Variable:
    """The inverse hyperbolic sine."""
    return Asinh()(as_float(x))


@math_function
def acosh(x: Operand) -> Variable:
    """The inverse hyperbolic cosine."""
    return Acosh()(as_float(x))


@math_function
def atanh(x: Operand) -> Variable:
    """The inverse hyperbolic tangent."""
    return Atanh()(as_float(x))


@math_function
def atan2(input: Operand, other: Operand) -> Variable:
    """The angle of the point (`other`, `input`), from -pi to pi."""
    return Atan2()(*promoted(input, other, floating=True))
