"""Special functions. Those that opgraph has no op for are differentiated through their formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.types.dtypes import FLOAT64
from ....ops.operands import as_float
from ....ops.special import gamma
from ....ops.special.bessel import bessel
from ....ops.special.formulas import polynomial, split_at
from ..table import convert_each, converts

_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)


def _in_float64(formula: Callable[[Variable], Variable]) -> Callable[[Variable], Variable]:
    return lambda x: formula(ops.cast(x, FLOAT64))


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


@converts("special_zeta", "prims.zeta")
def zeta(power: Any, x: Any) -> Variable:
    power, x = ops.broadcast_tensors(ops.cast(power, FLOAT64), ops.cast(x, FLOAT64))
    return ops.where(power == 1, math.inf, ops.where(power < 1, math.nan, gamma.zeta(power, x)))


@converts("polygamma.default")
def polygamma(order: int, x: Variable) -> Variable:
    return gamma.Polygamma(order=order)(as_float(x))


convert_each(
    {
        "lgamma prims.lgamma": ops.lgamma,
        "digamma prims.digamma": ops.digamma,
        "erfinv prims.erf_inv": ops.erfinv,
        "special_ndtri prims.ndtri": ops.ndtri,
        "i0 special_modified_bessel_i0 prims.bessel_i0": ops.i0,
        "logcumsumexp _logcumsumexp": ops.logcumsumexp,
        "special_i0e prims.bessel_i0e": _in_float64(partial(bessel, order=0, is_scaled=True)),
        "special_i1 special_modified_bessel_i1 prims.bessel_i1": _in_float64(
            partial(bessel, order=1)
        ),
        "special_i1e prims.bessel_i1e": _in_float64(partial(bessel, order=1, is_scaled=True)),
        "special_erfcx prims.erfcx": _in_float64(erfcx),
        "special_log_ndtr": _in_float64(log_ndtr),
    }
)
