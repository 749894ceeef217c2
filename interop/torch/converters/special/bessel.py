"""The modified Bessel functions of the first kind, of orders 0 and 1."""

from __future__ import annotations

import math
from functools import partial

from ..... import ops
from .....framework import Variable
from ...table import converts
from .formulas import in_float64, polynomial, side_of, split_at

_FAR = 20  # from here the asymptotic series has full precision, and up to here the power series
_NEAR_TERMS, _FAR_TERMS = 36, 20


def _bessel(x: Variable, order: int, is_scaled: bool) -> Variable:
    """If it is scaled, then by `exp(-abs(x))`."""

    def near(size: Variable) -> Variable:
        divisors = [math.factorial(k) * math.factorial(k + order) for k in range(_NEAR_TERMS)]
        found = polynomial(size * size / 4, [1 / divisor for divisor in divisors])
        found = found * size / 2 if order else found
        return found * ops.exp(-abs(size)) if is_scaled else found

    def far(size: Variable) -> Variable:
        ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, _FAR_TERMS)]
        series = polynomial(1 / size, [math.prod(ratios[:k]) for k in range(_FAR_TERMS)])
        found = series * ops.rsqrt(2 * math.pi * size)
        return found if is_scaled else found * ops.exp(size)

    side = side_of(x)
    found = split_at(_FAR, side * x, near, far)
    return side * found if order else found


for _names, (_order, _is_scaled) in {
    "i0 special_modified_bessel_i0 prims.bessel_i0": (0, False),
    "special_i0e prims.bessel_i0e": (0, True),
    "special_i1 special_modified_bessel_i1 prims.bessel_i1": (1, False),
    "special_i1e prims.bessel_i1e": (1, True),
}.items():
    converts(*_names.split())(in_float64(partial(_bessel, order=_order, is_scaled=_is_scaled)))
