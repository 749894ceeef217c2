"""Ops on bits and on truth values."""

from __future__ import annotations

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.types.dtypes import BOOL
from ..operands import Operand, as_variable, promoted
from ..tensor.creation import cast
from .elementwise import BinaryOp, UnaryOp


@register
class BitwiseAnd(BinaryOp):
    type = "bitwise_and"
    kinds = "bi"


@op_function
def bitwise_and(x: Operand, y: Operand) -> Variable:
    """The bits that are set in both."""
    return BitwiseAnd()(*promoted(x, y))


@register
class BitwiseOr(BinaryOp):
    type = "bitwise_or"
    kinds = "bi"


@op_function
def bitwise_or(x: Operand, y: Operand) -> Variable:
    """The bits that are set in either."""
    return BitwiseOr()(*promoted(x, y))


@register
class BitwiseXor(BinaryOp):
    type = "bitwise_xor"
    kinds = "bi"


@op_function
def bitwise_xor(x: Operand, y: Operand) -> Variable:
    """The bits that are set in just one."""
    return BitwiseXor()(*promoted(x, y))


@register
class BitwiseNot(UnaryOp):
    type = "bitwise_not"
    kinds = "bi"


@op_function
def bitwise_not(x: Operand) -> Variable:
    """Every bit inverted."""
    return BitwiseNot()(as_variable(x))


@register
class BitwiseLeftShift(BinaryOp):
    """The bits moved up. A count that is negative or past the width moves all out."""

    type = "bitwise_left_shift"
    needs_numpy = True
    kinds = "i"


@op_function
def bitwise_left_shift(x: Operand, y: Operand) -> Variable:
    """`x << y`."""
    return BitwiseLeftShift()(*promoted(x, y))


@register
class BitwiseRightShift(BinaryOp):
    """The bits moved down, with copies of the sign coming in."""

    type = "bitwise_right_shift"
    needs_numpy = True
    kinds = "i"


@op_function
def bitwise_right_shift(x: Operand, y: Operand) -> Variable:
    """`x >> y`."""
    return BitwiseRightShift()(*promoted(x, y))


@register
class LogicalAnd(CompositeOp):
    type = "logical_and"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return cast(x, BOOL) & cast(y, BOOL)


@op_function
def logical_and(x: Operand, y: Operand) -> Variable:
    """Whether neither is 0."""
    return LogicalAnd()(as_variable(x), as_variable(y))


@register
class LogicalOr(CompositeOp):
    type = "logical_or"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return cast(x, BOOL) | cast(y, BOOL)


@op_function
def logical_or(x: Operand, y: Operand) -> Variable:
    """Whether either is not 0."""
    return LogicalOr()(as_variable(x), as_variable(y))


@register
class LogicalXor(CompositeOp):
    type = "logical_xor"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return cast(x, BOOL) ^ cast(y, BOOL)


@op_function
def logical_xor(x: Operand, y: Operand) -> Variable:
    """Whether just one is not 0."""
    return LogicalXor()(as_variable(x), as_variable(y))


@register
class LogicalNot(CompositeOp):
    """Whether it is 0."""

    type = "logical_not"

    def decompose(self, x: Variable) -> Variable:
        return ~cast(x, BOOL)


@op_function
def logical_not(x: Operand) -> Variable:
    """Whether `x` is 0."""
    return LogicalNot()(as_variable(x))
