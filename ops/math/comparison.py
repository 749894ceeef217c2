"""Comparisons, element by element."""

from __future__ import annotations

from ...framework.registry import register
from ...framework.types.dtypes import INT64, Array, ArrayModule, is_integer
from ...framework.variable import Variable
from ..operands import Operand, promoted
from ..tensor.creation import cast
from .elementwise import BinaryOp
from .weak import math_function

__all__ = ["equal", "greater", "greater_equal", "less", "less_equal", "not_equal"]


@register
class Equal(BinaryOp):
    """Whether `x == y`."""

    type = "equal"
    predicate = True

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x == y


@register
class NotEqual(BinaryOp):
    """Whether `x != y`."""

    type = "not_equal"
    predicate = True

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x != y


@register
class Less(BinaryOp):
    """Whether `x < y`."""

    type = "less"
    predicate = True

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x < y


@register
class LessEqual(BinaryOp):
    """Whether `x <= y`."""

    type = "less_equal"
    predicate = True

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x <= y


@register
class Greater(BinaryOp):
    """Whether `x > y`."""

    type = "greater"
    predicate = True

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x > y


@register
class GreaterEqual(BinaryOp):
    """Whether `x >= y`."""

    type = "greater_equal"
    predicate = True

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x >= y


def _comparable(x: Operand, y: Operand) -> list[Variable]:
    """A narrow integer may be compared with a number that it cannot hold, so it is widened."""

    def widened(value: Operand, other: Operand) -> Operand:
        beyond = isinstance(other, int) and not 0 <= other < 128
        narrow = isinstance(value, Variable) and is_integer(value.dtype)
        return cast(value, INT64) if beyond and narrow else value

    return promoted(widened(x, y), widened(y, x))


@math_function
def equal(x: Operand, y: Operand) -> Variable:
    """Whether `x == y`."""
    return Equal()(*_comparable(x, y))


@math_function
def not_equal(x: Operand, y: Operand) -> Variable:
    """Whether `x != y`."""
    return NotEqual()(*_comparable(x, y))


@math_function
def less(x: Operand, y: Operand) -> Variable:
    """Whether `x < y`."""
    return Less()(*_comparable(x, y))


@math_function
def less_equal(x: Operand, y: Operand) -> Variable:
    """Whether `x <= y`."""
    return LessEqual()(*_comparable(x, y))


@math_function
def greater(x: Operand, y: Operand) -> Variable:
    """Whether `x > y`."""
    return Greater()(*_comparable(x, y))


@math_function
def greater_equal(x: Operand, y: Operand) -> Variable:
    """Whether `x >= y`."""
    return GreaterEqual()(*_comparable(x, y))
