"""Exponentials, logarithms, the square root and the error function."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..framework.context import op_function
from ..framework.dtypes import FLOAT64, Array, ArrayModule
from ..framework.operator import Gradients
from ..framework.registry import register
from ..framework.variable import Variable
from .elementwise import UnaryOp
from .operands import Operand, as_float

__all__ = ["erf", "erfc", "exp", "expm1", "log", "log1p", "sqrt"]


@register
class Exp(UnaryOp):
    """e to the power of `x`."""

    type = "exp"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.exp(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * out


@register
class Log(UnaryOp):
    """The natural logarithm."""

    type = "log"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.log(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / x


@register
class Sqrt(UnaryOp):
    """The square root."""

    type = "sqrt"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.sqrt(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / (2 * out)


@register
class Expm1(UnaryOp):
    """`exp(x) - 1`, accurate near 0."""

    type = "expm1"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.expm1(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * (out + 1)


@register
class Log1p(UnaryOp):
    """`log(1 + x)`, accurate near 0."""

    type = "log1p"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.log1p(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / (x + 1)


@register
class Erf(UnaryOp):
    """The error function."""

    type = "erf"
    needs_numpy = True
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return _each(xp, math.erf, x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * _erf_slope(x)


@register
class Erfc(UnaryOp):
    """`1 - erf(x)`, accurate for large `x`."""

    type = "erfc"
    needs_numpy = True
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return _each(xp, math.erfc, x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * -_erf_slope(x)


def _each(xp: ArrayModule, function: Callable[[float], float], x: Array) -> Array:
    """Applies a function of the C library that NumPy lacks."""
    values = xp.fromiter(map(function, x.ravel().tolist()), FLOAT64, x.size)
    return values.reshape(x.shape).astype(x.dtype)


def _erf_slope(x: Variable) -> Variable:
    return 2 / math.sqrt(math.pi) * exp(-(x * x))


@op_function
def exp(x: Operand) -> Variable:
    """e to the power of `x`."""
    return Exp()(as_float(x))


@op_function
def log(x: Operand) -> Variable:
    """The natural logarithm."""
    return Log()(as_float(x))


@op_function
def sqrt(x: Operand) -> Variable:
    """The square root."""
    return Sqrt()(as_float(x))


@op_function
def expm1(x: Operand) -> Variable:
    """`exp(x) - 1`, accurate near 0."""
    return Expm1()(as_float(x))


@op_function
def log1p(x: Operand) -> Variable:
    """`log(1 + x)`, accurate near 0."""
    return Log1p()(as_float(x))


@op_function
def erf(x: Operand) -> Variable:
    """The error function."""
    return Erf()(as_float(x))


@op_function
def erfc(x: Operand) -> Variable:
    """`1 - erf(x)`, accurate for large `x`."""
    return Erfc()(as_float(x))
