"""The inverses of the error function, and of the normal distribution's integral."""

from __future__ import annotations

import math

from ...framework import Gradients, Variable, register
from ..math.elementwise import where
from ..math.exponential import erf, erfc, exp, log, sqrt
from ..math.weak import math_function
from ..operands import Operand, as_float
from .formulas import SpecialOp, polynomial, side_of

_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)


def _inverse(area: Variable, tail: Variable) -> Variable:
    """The y >= 0 with `erf(y) == area` and `erfc(y) == tail`. The smaller one has more digits.

    It starts from formula 26.2.23 of Abramowitz and Stegun, which has three digits. Each step of
    Halley's method triples those.
    """
    is_inside = tail > 0
    inner = where(is_inside, tail, 0.5)
    t = sqrt(-2 * log(inner / 2))
    above, below = [2.515517, 0.802853, 0.010328], [1, 1.432788, 0.189269, 0.001308]
    y = where(area < 0.01, 0, (t - polynomial(t, above) / polynomial(t, below)) / _ROOT_2)
    for _ in range(3):
        excess = where(area < 0.5, erf(y) - area, inner - erfc(y))
        newton = excess / exp(-y * y) * (_ROOT_PI / 2)
        y = y - newton / (1 + y * newton)
    return where(tail == 0, math.inf, where(is_inside, y, math.nan))


@register
class Erfinv(SpecialOp):
    """The inverse of `erf`."""

    type = "special_erfinv"

    def formula(self, x: Variable) -> Variable:
        side = side_of(x)
        return side * _inverse(side * x, 1 - side * x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * (_ROOT_PI / 2 * exp(out * out))


@math_function
def erfinv(x: Operand) -> Variable:
    """The inverse of `erf`, from -1 to 1."""
    return Erfinv()(as_float(x))


@register
class Ndtri(SpecialOp):
    """The quantiles of the standard normal distribution."""

    type = "special_ndtri"

    def formula(self, x: Variable) -> Variable:
        side = side_of(x - 0.5)
        return side * _ROOT_2 * _inverse(side * (2 * x - 1), 2 * where(x < 0.5, x, 1 - x))

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * (_ROOT_2 * _ROOT_PI * exp(out * out / 2))


@math_function
def ndtri(x: Operand) -> Variable:
    """The value below which a standard normal draw lies with probability `x`."""
    return Ndtri()(as_float(x))
