"""Arithmetic, comparisons and the other ops that work element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.types.dtypes import is_float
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
