"""Short names for scalar functions, which take Python numbers too, and the bits of a float."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ...framework.types.dtypes import FLOAT32, FLOAT64, INT32, INT64, Number
from .expr import Expr, apply, cast, number

T = TypeVar("T")
Term = Expr | Number


def _function(name: str) -> Callable[..., Expr]:
    def call(*operands: Term) -> Expr:
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Expr))
        return apply(name, *(x if isinstance(x, Expr) else number(x, dtype) for x in operands))

    return call


add, subtract, multiply, divide = map(_function, ("add", "subtract", "multiply", "divide"))
less, greater, equal, differ = map(_function, ("less", "greater", "equal", "not_equal"))
fma, where, negative, absolute = map(_function, ("multiply_add", "where", "negative", "abs"))
both, either, floor, sqrt = map(_function, ("bitwise_and", "bitwise_or", "floor", "sqrt"))
shift_left, shift_right = map(_function, ("bitwise_left_shift", "bitwise_right_shift"))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = number(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def by_width(x: Expr, single: T, double: T) -> T:
    return single if x.dtype == FLOAT32 else double


def fraction_bits(x: Expr) -> int:
    return np.finfo(x.dtype).nmant


def bits(x: Expr) -> Expr:
    return cast(x, by_width(x, INT32, INT64), "bitcast")


def from_bits(x: Expr) -> Expr:
    return cast(x, FLOAT32 if x.dtype == INT32 else FLOAT64, "bitcast")


def with_sign_of(size: Expr, x: Expr) -> Expr:
    return from_bits(either(bits(size), both(bits(x), np.iinfo(bits(x).dtype).min)))


def at_most(x: Expr, limit: Number) -> Expr:
    """`minimum` in one instruction, since the limit is no NaN."""
    return where(less(limit, x), limit, x)


def nearest(x: Expr, scale: float, bias: int = 0) -> tuple[Expr, Expr]:
    """The integer nearest to `x * scale`: as a float, and plus `bias` in an integer's low bits."""
    rounder = 1.5 * 2 ** fraction_bits(x) + bias
    shifted = fma(x, scale, rounder)
    return subtract(shifted, rounder), bits(shifted)
