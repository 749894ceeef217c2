"""Powers, and logarithms to other bases."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import ClassVar

import numpy as np

from ...framework import CompositeOp, Gradients, Variable, register
from ...framework.errors import ArgumentError
from ...framework.registry import op_function_named
from ...framework.types.dtypes import FLOAT64, INT64, Array, ArrayModule, is_float
from ..operands import Operand, as_float, common_dtype, promoted, require_dtype
from ..tensor.creation import cast, constant, ones_like, zeros_like
from ..tensor.indexed import index_select
from .arithmetic import maximum
from .elementwise import BinaryOp, where
from .exponential import exp, log, log1p, sqrt
from .piecewise import abs, clip, isinf
from .rounding import round
from .weak import math_function


@register
class Pow(BinaryOp):
    """`x` to the power of `y`. An integer to a negative power is truncated towards 0."""

    type = "pow"
    kinds = "if"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        if is_float(x.dtype):
            # NumPy takes a square root for a lone 0.5, which differs at minus infinity.
            return xp.where((x == -math.inf) & (y == 0.5), -x, xp.power(x, y))
        whole = xp.power(x, xp.where(y < 0, y & 1, y))
        return xp.where((y < 0) & (xp.abs(x) != 1), xp.zeros_like(whole), whole)

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        for_base = where(y == 0, 0, g * (y * pow(x, y - 1)))
        return for_base, g * where((x == 0) & (y >= 0), 0, out * log(x))


@register
class FixedPow(CompositeOp):
    """`x` to a fixed power. The common ones are products, quotients and square roots."""

    type = "fixed_pow"
    exponent: int | float

    def decompose(self, x: Variable) -> Variable:
        require_dtype("pow", "if", x)
        if not is_float(x.dtype) and not (isinstance(self.exponent, int) and self.exponent >= 0):
            raise ArgumentError(
                f"pow cannot raise the integers {x} to the power {self.exponent}; cast them first"
            )
        match self.exponent:
            case 0:
                return ones_like(x)
            case 1:
                return x
            case 2:
                return x * x
            case 3:
                return x * x * x
            case 4:
                return square(x * x)
            case 0.5:
                return sqrt(x)
            case -0.5 | -1 | -2:
                return 1 / pow(x, -self.exponent)
        return Pow()(*promoted(x, self.exponent))

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        match self.exponent:
            case 0:
                return zeros_like(x)
            case 1:
                return g
            case 2:
                return g * (2 * x)
            case -0.5:  # x ** -1.5, which is positive at -0 and 0 at minus infinity
                return g * (-0.5 * where(x == -math.inf, 0, abs(out) ** 3))
        return g * (self.exponent * pow(x, self.exponent - 1))


@math_function
def pow(x: Operand, exponent: Operand) -> Variable:
    """`x` to the power of `exponent`. Small literal powers cost only a few multiplications."""
    if isinstance(exponent, np.generic):
        exponent = exponent.item()
    if isinstance(exponent, (int, float)):
        return FixedPow(exponent=exponent)(cast(x, common_dtype(x, exponent)))
    return Pow()(*promoted(x, exponent))


@math_function
def square(x: Operand) -> Variable:
    """`x * x`."""
    return pow(x, 2)


@register
class Rsqrt(CompositeOp):
    type = "rsqrt"

    def decompose(self, x: Variable) -> Variable:
        return 1 / sqrt(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return -0.5 * g * (out * out * out)


@math_function
def rsqrt(x: Operand) -> Variable:
    """One over the square root."""
    return Rsqrt()(as_float(x))


@register
class Reciprocal(CompositeOp):
    type = "reciprocal"

    def decompose(self, x: Variable) -> Variable:
        return 1 / x

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return -g * (out * out)


@math_function
def reciprocal(x: Operand) -> Variable:
    """One over `x`."""
    return Reciprocal()(as_float(x))


@register
class Exp2(CompositeOp):
    type = "exp2"

    def decompose(self, x: Variable) -> Variable:
        return pow(2.0, x)


@math_function
def exp2(x: Operand) -> Variable:
    """2 to the power of `x`."""
    return Exp2()(as_float(x))


@functools.cache
def _powers_of(base: int) -> tuple[int, Array]:
    """The lowest exponent whose power is a float64, and all such powers from there up."""
    lowest, highest = (int(math.log(x, base)) for x in (math.ulp(0), 2.0**1023 * 1.5))
    return lowest, np.array([float(Fraction(base) ** n) for n in range(lowest, highest + 1)])


class LogarithmOp(CompositeOp):
    """A logarithm that is exact at the powers of its base, as a quotient of two logs is not."""

    base: ClassVar[int]

    def decompose(self, x: Variable) -> Variable:
        dtype = require_dtype(self.type, "f", x)
        if dtype != FLOAT64:
            return cast(log(cast(x, FLOAT64)) * (1 / math.log(self.base)), dtype)
        quotient = log(x) / math.log(self.base)
        nearest, (lowest, powers) = round(quotient), _powers_of(self.base)
        place = clip(cast(nearest, INT64) - lowest, 0, len(powers) - 1)
        return where(index_select(constant(powers), 0, place) == x, nearest, quotient)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / (x * math.log(self.base))


@register
class Log2(LogarithmOp):
    type = "log2"
    base = 2


@math_function
def log2(x: Operand) -> Variable:
    """The logarithm to base 2."""
    return Log2()(as_float(x))


@register
class Log10(LogarithmOp):
    type = "log10"
    base = 10


@math_function
def log10(x: Operand) -> Variable:
    """The logarithm to base 10."""
    return Log10()(as_float(x))


@register
class LogAddExp(CompositeOp):
    type = "logaddexp"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return where(isinf(x) & (x == y), x, maximum(x, y) + log1p(exp(-abs(x - y))))

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        sigmoid = op_function_named("sigmoid")
        return g * sigmoid(x - y), g * sigmoid(y - x)


@math_function
def logaddexp(x: Operand, y: Operand) -> Variable:
    """`log(exp(x) + exp(y))`, without overflow."""
    return LogAddExp()(*promoted(x, y, floating=True))
