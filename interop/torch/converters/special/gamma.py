"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function.

Each moves its argument up by a recurrence, to where an asymptotic series has full precision.
"""

from __future__ import annotations

import math
from typing import Any

from ..... import ops
from .....framework import Variable
from .....framework.types.dtypes import FLOAT64
from ...cells import unrecorded
from ...table import convert_each, converts
from .formulas import in_float64, polynomial, split_at

_SHIFT = 10
# Bernoulli's numbers, by their index.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def _angle(x: Variable) -> Variable:
    """`pi * x` less whole half turns, so that it is exactly 0 at the poles."""
    return math.pi * (x - ops.round(x))


def _stirling(x: Variable) -> Variable:
    series = polynomial(1 / (x * x), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()])
    return (x - 0.5) * (ops.log(x) - 1) + (math.log(2 * math.pi) - 1) / 2 + series / x


def _shifted_lgamma(x: Variable) -> Variable:
    rising = math.prod((x + k for k in range(2, _SHIFT)), start=x + 1)
    return _stirling(x + _SHIFT) - ops.log(rising) - ops.log(x)


def _positive_lgamma(x: Variable) -> Variable:
    return split_at(_SHIFT, x, _shifted_lgamma, _stirling)


def lgamma(x: Variable) -> Variable:
    def reflected(x: Variable) -> Variable:
        return math.log(math.pi) - ops.log(abs(ops.sin(_angle(x)))) - _positive_lgamma(1 - x)

    found = split_at(0, x, reflected, _positive_lgamma)
    found = ops.where((x == 1) | (x == 2), unrecorded(found, ops.zeros_like(x)), found)
    return ops.where(ops.isinf(x), math.inf, found)


def _positive_digamma(x: Variable) -> Variable:
    far = x + _SHIFT
    inverse_square = 1 / (far * far)
    series = polynomial(inverse_square, [b / n for n, b in _BERNOULLI.items()]) * inverse_square
    return ops.log(far) - 0.5 / far - series - sum(1 / (x + k) for k in range(1, _SHIFT)) - 1 / x


def digamma(x: Variable) -> Variable:
    def reflected(x: Variable) -> Variable:
        angle = _angle(x)
        found = _positive_digamma(1 - x) - math.pi / ops.tan(angle)
        return found + ops.where(angle == 0, math.nan, 0)  # A pole has no sign.

    return split_at(0, x, reflected, _positive_digamma)


def _positive_zeta(power: Any, x: Variable) -> Variable:
    """The first terms, and the rest by the formula of Euler and Maclaurin."""
    far = x + _SHIFT
    rest, factor = 0.5, power / far
    for n, b in _BERNOULLI.items():
        rest = rest + factor * (b / math.factorial(n))
        factor = factor * ((power + n - 1) * (power + n)) / (far * far)
    integral = far ** (1 - power) / (power - 1)
    return integral + rest * far**-power + sum((x + k) ** -power for k in range(_SHIFT))


def _zeta(power: Any, x: Variable) -> Variable:
    """The sum of `(x + k) ** -power` over k = 0, 1, ... A negative `x` needs a whole power."""

    def reflected(x: Variable) -> Variable:
        part = x - ops.floor(x)
        negative_terms = _positive_zeta(power, 1 - part) - _positive_zeta(power, 1 - x)
        found = _positive_zeta(power, part) + (-1.0) ** power * negative_terms
        return ops.where(part == 0, math.inf, found)

    return split_at(0, x, reflected, lambda x: _positive_zeta(power, x))


@converts("special_zeta", "prims.zeta")
def zeta(power: Any, x: Any) -> Variable:
    power, x = ops.broadcast_tensors(ops.cast(power, FLOAT64), ops.cast(x, FLOAT64))
    return ops.where(power == 1, math.inf, ops.where(power < 1, math.nan, _zeta(power, x)))


@converts("polygamma.default")
def polygamma(order: int, x: Variable) -> Variable:
    x = ops.cast(x, FLOAT64)
    if order == 0:
        return digamma(x)
    return (-1.0) ** (order + 1) * math.factorial(order) * _zeta(order + 1, x)


convert_each(
    {"lgamma prims.lgamma": in_float64(lgamma), "digamma prims.digamma": in_float64(digamma)}
)
