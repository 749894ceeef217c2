"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function.

Each moves its argument up by a recurrence, to where an asymptotic series has full precision.
"""

from __future__ import annotations

import math
from typing import Any

from ...framework import Gradients, Variable, register
from ..math.elementwise import where
from ..math.exponential import log, log1p
from ..math.piecewise import isinf
from ..math.rounding import floor, round
from ..math.trigonometry import sin, tan
from ..math.weak import math_function
from ..neural.options import as_count
from ..operands import Operand, as_float
from .formulas import SpecialOp, polynomial, split_at

_SHIFT, _TAYLOR_TERMS = 10, 18
_EULER = 0.5772156649015329
# Bernoulli's numbers, by their index.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def _angle(x: Variable) -> Variable:
    """`pi * x` less whole half turns, so that it is exactly 0 at the poles."""
    return math.pi * (x - round(x))


def _stirling(x: Variable) -> Variable:
    series = polynomial(1 / (x * x), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()])
    return (x - 0.5) * (log(x) - 1) + (math.log(2 * math.pi) - 1) / 2 + series / x


def _shifted_lgamma(x: Variable) -> Variable:
    rising = math.prod((x + k for k in range(2, _SHIFT)), start=x + 1)
    return _stirling(x + _SHIFT) - log(rising) - log(x)


def _positive_lgamma(x: Variable) -> Variable:
    """The shifted series cancels near the roots, 1 and 2, so there Taylor's about 2 takes over."""
    step = where(x < 1.5, x - 1, x - 2)
    terms = [(-1) ** k * _positive_zeta(k, 2.0) / k for k in range(2, _TAYLOR_TERMS)]
    near = step * polynomial(step, [1 - _EULER, *terms]) - log1p(where(x < 1.5, step, 0))
    return where(abs(step) < 0.25, near, split_at(_SHIFT, x, _shifted_lgamma, _stirling))


@register
class Lgamma(SpecialOp):
    """The logarithm of the gamma function's magnitude."""

    type = "special_lgamma"

    def formula(self, x: Variable) -> Variable:
        # One evaluation serves both sides of 0.
        found = _positive_lgamma(where(x < 0, 1 - x, x))
        found = where(x < 0, math.log(math.pi) - log(abs(sin(_angle(x)))) - found, found)
        is_pole = (x <= 0) & (x == round(x))
        return where(isinf(x) | is_pole, math.inf, found)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * digamma(x)


@math_function
def lgamma(x: Operand) -> Variable:
    """The logarithm of the gamma function's magnitude."""
    return Lgamma()(as_float(x))


def _positive_digamma(x: Variable) -> Variable:
    far = x + _SHIFT
    inverse_square = 1 / (far * far)
    series = polynomial(inverse_square, [b / n for n, b in _BERNOULLI.items()]) * inverse_square
    return log(far) - 0.5 / far - series - sum(1 / (x + k) for k in range(1, _SHIFT)) - 1 / x


def _digamma(x: Variable) -> Variable:
    angle, found = _angle(x), _positive_digamma(where(x < 0, 1 - x, x))
    return where(x < 0, where(angle == 0, math.nan, found - math.pi / tan(angle)), found)


def _positive_zeta(power: Any, x: Any) -> Any:
    """The first terms, and the rest by the formula of Euler and Maclaurin."""
    far = x + _SHIFT
    rest, factor = 0.5, power / far
    for n, b in _BERNOULLI.items():
        rest = rest + factor * (b / math.factorial(n))
        factor = factor * ((power + n - 1) * (power + n)) / (far * far)
    integral = far ** (1 - power) / (power - 1)
    return integral + rest * far**-power + sum((x + k) ** -power for k in range(_SHIFT))


def zeta(power: Any, x: Variable) -> Variable:
    """The sum of `(x + k) ** -power` over k = 0, 1, ... A negative `x` needs a whole power."""

    def reflected(x: Variable) -> Variable:
        part, rest = x - floor(x), floor(x) + 1 - x  # `1 - part` would round a tiny x away.
        negative_terms = _positive_zeta(power, rest) - _positive_zeta(power, 1 - x)
        found = _positive_zeta(power, part) + (-1.0) ** power * negative_terms
        return where(part == 0, math.inf, found)

    return split_at(0, x, reflected, lambda x: _positive_zeta(power, x))


@register
class Polygamma(SpecialOp):
    """The derivative of `lgamma`, differentiated `order` more times."""

    type = "special_polygamma"
    order: int = 0

    def formula(self, x: Variable) -> Variable:
        if not (order := as_count(self.order, "the order", 0)):
            return _digamma(x)
        return (-1.0) ** (order + 1) * math.gamma(order + 1) * zeta(order + 1, x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * Polygamma(order=self.order + 1)(x)


@math_function
def digamma(x: Operand) -> Variable:
    """The derivative of `lgamma`."""
    return Polygamma()(as_float(x))
