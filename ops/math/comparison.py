"""Comparisons, element by element."""

from __future__ import annotations

from ...framework import Variable, register
from ...framework.types.dtypes import BOOL, INT64, is_integer
from ...framework.types.shapes import TensorType
from ..operands import Operand, promoted
from ..tensor.creation import cast
from .elementwise import BinaryOp
from .weak import math_function


class ComparisonOp(BinaryOp):
    def infer(self, x: Variable, y: Variable) -> TensorType:
        return TensorType(super().infer(x, y).shape, BOOL)


@register
class Equal(ComparisonOp):
    type = "equal"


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


@register
class NotEqual(ComparisonOp):
    type = "not_equal"


@math_function
def not_equal(x: Operand, y: Operand) -> Variable:
    """Whether `x != y`."""
    return NotEqual()(*_comparable(x, y))


@register
class Less(ComparisonOp):
    type = "less"


@math_function
def less(x: Operand, y: Operand) -> Variable:
    """Whether `x < y`."""
    return Less()(*_comparable(x, y))


@register
class LessEqual(ComparisonOp):
    type = "less_equal"


@math_function
def less_equal(x: Operand, y: Operand) -> Variable:
    """Whether `x <= y`."""
    return LessEqual()(*_comparable(x, y))


@register
class Greater(ComparisonOp):
    type = "greater"


@math_function
def greater(x: Operand, y: Operand) -> Variable:
    """Whether `x > y`."""
    return Greater()(*_comparable(x, y))


@register
class GreaterEqual(ComparisonOp):
    type = "greater_equal"


@math_function
def greater_equal(x: Operand, y: Operand) -> Variable:
    """Whether `x >= y`."""
    return GreaterEqual()(*_comparable(x, y))
