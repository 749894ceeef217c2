"""What the formulas of special functions are made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...framework import CompositeOp, Variable
from ...framework.types.dtypes import FLOAT64
from ..math.elementwise import where
from ..operands import require_dtype
from ..tensor.creation import cast, full

Formula = Callable[[Variable], Variable]


class SpecialOp(CompositeOp):
    """An elementwise function whose `formula` is computed in float64, and rounded once."""

    def formula(self, x: Variable) -> Variable:
        raise NotImplementedError

    def decompose(self, x: Variable) -> Variable:
        return cast(self.formula(cast(x, FLOAT64)), require_dtype(self.type, "f", x))


def polynomial(x: Variable, coefficients: Sequence[float]) -> Variable:
    """By Horner's rule. The constant comes first."""
    total = full((), coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def split_at(bound: float, x: Variable, below: Formula, above: Formula) -> Variable:
    """Each formula sees only its own side, or it could put a NaN into the other's gradient."""
    is_below = x < bound
    low, high = where(is_below, x, bound - 0.5), where(is_below, bound + 0.5, x)
    return where(is_below, below(low), above(high))


def side_of(x: Variable) -> Variable:
    """-1 or 1. Unlike `abs(x)`, the product with `x` has a slope at 0."""
    return cast(where(x < 0, -1, 1), x.dtype)
