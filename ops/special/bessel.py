"""The modified Bessel functions of the first kind, of orders 0 and 1."""

from __future__ import annotations

import math

from ...framework import Gradients, Variable, register
from ...framework.types.dtypes import FLOAT64
from ..math.exponential import exp
from ..math.powers import rsqrt
from ..math.weak import math_function
from ..operands import Operand, as_float
from ..tensor.creation import cast
from .formulas import SpecialOp, polynomial, side_of, split_at

_FAR = 20  # from here the asymptotic series has full precision, and up to here the power series
_NEAR_TERMS, _FAR_TERMS = 36, 20


def bessel(x: Variable, order: int, is_scaled: bool = False) -> Variable:
    """If it is scaled, then by `exp(-abs(x))`."""

    def near(size: Variable) -> Variable:
        divisors = [math.factorial(k) * math.factorial(k + order) for k in range(_NEAR_TERMS)]
        found = polynomial(size * size / 4, [1 / divisor for divisor in divisors])
        found = found * size / 2 if order else found
        return found * exp(-abs(size)) if is_scaled else found

    def far(size: Variable) -> Variable:
        ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, _FAR_TERMS)]
        series = polynomial(1 / size, [math.prod(ratios[:k]) for k in range(_FAR_TERMS)])
        found = series * rsqrt(size) * (2 * math.pi) ** -0.5
        return found if is_scaled else found * exp(size)

    side = side_of(x)
    found = split_at(_FAR, side * x, near, far)
    return side * found if order else found


@register
class I0(SpecialOp):
    """The modified Bessel function of the first kind, of order 0."""

    type = "special_i0"

    def formula(self, x: Variable) -> Variable:
        return bessel(x, 0)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * cast(bessel(cast(x, FLOAT64), 1), x.dtype)


@math_function
def i0(x: Operand) -> Variable:
    """The modified Bessel function of the first kind, of order 0."""
    return I0()(as_float(x))
