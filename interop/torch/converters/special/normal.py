"""The normal distribution: its far tails, and the inverses of its integral."""

from __future__ import annotations

import math

from ..... import ops
from .....framework import Variable
from ...table import convert_each
from .formulas import in_float64, polynomial, side_of, split_at

_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)


def erfcx(x: Variable) -> Variable:
    """`exp(x * x) * erfc(x)`, by its asymptotic series where the first factor grows too large."""

    def far(x: Variable) -> Variable:
        coefficients = [math.prod(0.5 - j for j in range(1, k + 1)) for k in range(12)]
        return polynomial(1 / (x * x), coefficients) / (x * _ROOT_PI)

    return split_at(12, x, lambda x: ops.exp(x * x) * ops.erfc(x), far)


def log_ndtr(x: Variable) -> Variable:
    return split_at(
        -1,
        x,
        lambda x: ops.log(erfcx(-x / _ROOT_2) / 2) - x * x / 2,
        lambda x: ops.log1p(-ops.erfc(x / _ROOT_2) / 2),
    )


def _inverse(area: Variable, tail: Variable) -> Variable:
    """The y >= 0 with `erf(y) == area` and `erfc(y) == tail`. The smaller one has more digits.

    It starts from formula 26.2.23 of Abramowitz and Stegun, which has three digits. Each step of
    Halley's method triples those, and also the order up to which derivatives are right.
    """
    is_inside = tail > 0
    inner = ops.where(is_inside, tail, 0.5)
    t = ops.sqrt(-2 * ops.log(ops.stop_gradient(inner) / 2))
    above, below = [2.515517, 0.802853, 0.010328], [1, 1.432788, 0.189269, 0.001308]
    y = ops.where(area < 0.01, 0, (t - polynomial(t, above) / polynomial(t, below)) / _ROOT_2)
    for _ in range(3):
        excess = ops.where(area < 0.5, ops.erf(y) - area, inner - ops.erfc(y))
        newton = excess / ops.exp(-y * y) * (_ROOT_PI / 2)
        y = y - newton / (1 + y * newton)
    # At the end of the range it is infinite, and so is its slope. Beyond, both are NaN.
    return ops.where(is_inside, y, ops.rsqrt(ops.where(is_inside, 1, tail)))


def erfinv(x: Variable) -> Variable:
    side = side_of(x)
    return side * _inverse(side * x, 1 - side * x)


def ndtri(p: Variable) -> Variable:
    side = side_of(p - 0.5)
    return side * _ROOT_2 * _inverse(side * (2 * p - 1), 2 * ops.where(p < 0.5, p, 1 - p))


convert_each(
    {
        "special_erfcx prims.erfcx": in_float64(erfcx),
        "special_log_ndtr": in_float64(log_ndtr),
        "erfinv prims.erf_inv": in_float64(erfinv),
        "special_ndtri prims.ndtri": in_float64(ndtri),
    }
)
