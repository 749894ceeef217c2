"""Arithmetic, comparisons and the other ops that work element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.types.dtypes import INT64, is_float
from ....ops.operands import promoted
from ..table import Result, convert_each, converts

_SAME_NAME = """
    abs absolute acos acosh add arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh
    atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor ceil clamp clip cos cosh div divide eq erf erfc exp exp2 expm1 floor floor_divide
    fmod frac ge greater greater_equal gt isclose isfinite isinf isnan le lerp less less_equal log
    log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor lt maximum minimum mul
    multiply ne neg negative not_equal pow reciprocal remainder round rsqrt sign sin sinh sqrt
    square sub subtract tan tanh true_divide trunc
"""
_WITH_ALPHA = ("add", "sub", "subtract")

convert_each({name: getattr(ops, name) for name in _SAME_NAME.split() if name not in _WITH_ALPHA})


def _scaling(function: Callable[..., Variable]) -> Callable[..., Variable]:
    """One overload takes `alpha` by position, and another by keyword."""
    return lambda x, y, alpha=1: function(x, y, alpha=alpha)


convert_each(
    {
        "add": _scaling(ops.add),
        "sub subtract": _scaling(ops.subtract),
        "rsub": lambda x, y, alpha=1: ops.subtract(y, x, alpha=alpha),
        "__and__": ops.bitwise_and,
        "__or__": ops.bitwise_or,
        "__xor__": ops.bitwise_xor,
        "__lshift__": ops.bitwise_left_shift,
        "__rshift__": ops.bitwise_right_shift,
        "max.other": ops.maximum,
        "min.other": ops.minimum,
        "clamp_min": lambda x, low: ops.clip(x, low),
        "clamp_max": lambda x, high: ops.clip(x, None, high),
        "fmax prims.fmax": lambda x, y: ops.where((x >= y) | ops.isnan(y), x, y),
        "fmin prims.fmin": lambda x, y: ops.where((x <= y) | ops.isnan(y), x, y),
        "sgn": ops.sign,
        "fix": ops.trunc,
        "where.self where.Scalar where.ScalarSelf where.ScalarOther": ops.where,
        "addcmul": lambda x, y, z, *, value: x + value * y * z,
        "addcdiv": lambda x, y, z, *, value: x + value * y / z,
    }
)


@converts("nan_to_num")
def nan_to_num(
    x: Variable, nan: float | None, posinf: float | None, neginf: float | None
) -> Variable:
    return ops.nan_to_num(x, nan or 0.0, posinf, neginf) if is_float(x.dtype) else x


@converts("masked_fill")
def masked_fill(x: Variable, mask: Variable, value: Any, *, result: Result) -> Variable:
    return ops.where(mask, ops.cast(value, result.dtype), x)


@converts("signbit", "prims.signbit")
def signbit(x: Variable) -> Variable:
    """The reciprocal tells -0 from 0. No NaN counts as negative."""
    return (x < 0) | (1 / x < 0) if is_float(x.dtype) else ops.cast(x, INT64) < 0


@converts("angle")
def angle(x: Variable, *, result: Result) -> Variable:
    x = ops.stop_gradient(ops.cast(x, result.dtype))
    return ops.where(ops.isnan(x), x, ops.cast(x < 0, x.dtype) * math.pi)


@converts("hypot", "prims.hypot")
def hypot(x: Variable, y: Variable) -> Variable:
    """Dividing by the larger side keeps the squares from overflowing."""
    larger = ops.stop_gradient(ops.maximum(abs(x), abs(y)))
    scale = ops.where(larger > 0, larger, 1)
    length = scale * ops.sqrt(ops.square(x / scale) + ops.square(y / scale))
    return ops.where(ops.isinf(x) | ops.isinf(y), math.inf, length)


@converts("gcd", "prims.gcd")
def gcd(x: Variable, y: Variable) -> Variable:
    def euclid(a: Variable, b: Variable) -> list[Variable]:
        is_done = b == 0
        return [ops.where(is_done, a, b), ops.where(is_done, b, a % ops.where(is_done, 1, b))]

    pair = ops.broadcast_tensors(*promoted(x, y))
    return abs(ops.while_loop(lambda a, b: ops.any(b != 0), euclid, pair)[0])
