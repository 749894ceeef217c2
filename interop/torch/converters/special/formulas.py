"""What the formulas of special functions are made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..... import ops
from .....framework import Variable
from .....framework.types.dtypes import FLOAT64

Formula = Callable[[Variable], Variable]


def in_float64(formula: Formula) -> Formula:
    return lambda x: formula(ops.cast(x, FLOAT64))


def polynomial(x: Variable, coefficients: Sequence[float]) -> Variable:
    """By Horner's rule. The constant comes first."""
    total = ops.full((), coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def split_at(bound: float, x: Variable, below: Formula, above: Formula) -> Variable:
    """Each formula sees only its own side, or it could put a NaN into the other's gradient."""
    is_below = x < bound
    low, high = ops.where(is_below, x, bound - 0.5), ops.where(is_below, bound + 0.5, x)
    return ops.where(is_below, below(low), above(high))


def side_of(x: Variable) -> Variable:
    """-1 or 1. Unlike `abs(x)`, the product with `x` has a slope at 0."""
    return ops.cast(ops.where(x < 0, -1, 1), x.dtype)
