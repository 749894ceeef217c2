"""Ops on bits and on truth values."""

from __future__ import annotations

from ...framework.composite import CompositeOp
from ...framework.op_functions import op_function
from ...framework.registry import register
from ...framework.types.dtypes import BOOL, Array, ArrayModule
from ...framework.variable import Variable
from ..operands import Operand, as_variable, promoted
from ..tensor.creation import cast
from .elementwise import BinaryOp, UnaryOp

__all__ = [
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
]


@register
class BitwiseAnd(BinaryOp):
    """The bits that are set in both."""

    type = "bitwise_and"
    kinds = "bi"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x & y


@register
class BitwiseOr(BinaryOp):
    """The bits that are set in either."""

    type = "bitwise_or"
    kinds = "bi"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x | y


@register
class BitwiseXor(BinaryOp):
    """The bits that are set in just one."""

    type = "bitwise_xor"
    kinds = "bi"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x ^ y


@register
class BitwiseNot(UnaryOp):
    """Every bit inverted."""

    type = "bitwise_not"
    kinds = "bi"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return ~x


@register
class BitwiseLeftShift(BinaryOp):
    """The bits moved up. A count that is negative or past the width moves all out."""

    type = "bitwise_left_shift"
    needs_numpy = True
    kinds = "i"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x << y


@register
class BitwiseRightShift(BinaryOp):
    """The bits moved down, with copies of the sign coming in."""

    type = "bitwise_right_shift"
    needs_numpy = True
    kinds = "i"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return x >> y


@register
class LogicalAnd(CompositeOp):
    """Whether neither is 0."""

    type = "logical_and"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return cast(x, BOOL) & cast(y, BOOL)


@register
class LogicalOr(CompositeOp):
    """Whether either is not 0."""

    type = "logical_or"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return cast(x, BOOL) | cast(y, BOOL)


@register
class LogicalXor(CompositeOp):
    """Whether just one is not 0."""

    type = "logical_xor"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return cast(x, BOOL) ^ cast(y, BOOL)


@register
class LogicalNot(CompositeOp):
    """Whether it is 0."""

    type = "logical_not"

    def decompose(self, x: Variable) -> Variable:
        return ~cast(x, BOOL)


@op_function
def bitwise_and(x: Operand, y: Operand) -> Variable:
    """The bits that are set in both."""
    return BitwiseAnd()(*promoted(x, y))


@op_function
def bitwise_or(x: Operand, y: Operand) -> Variable:
    """The bits that are set in either."""
    return BitwiseOr()(*promoted(x, y))


@op_function
def bitwise_xor(x: Operand, y: Operand) -> Variable:
    """The bits that are set in just one."""
    return BitwiseXor()(*promoted(x, y))


@op_function
def bitwise_not(x: Operand) -> Variable:
    """Every bit inverted."""
    return BitwiseNot()(as_variable(x))


@op_function
def bitwise_left_shift(x: Operand, y: Operand) -> Variable:
    """`x << y`."""
    return BitwiseLeftShift()(*promoted(x, y))


@op_function
def bitwise_right_shift(x: Operand, y: Operand) -> Variable:
    """`x >> y`."""
    return BitwiseRightShift()(*promoted(x, y))


@op_function
def logical_and(x: Operand, y: Operand) -> Variable:
    """Whether neither is 0."""
    return LogicalAnd()(as_variable(x), as_variable(y))


@op_function
def logical_or(x: Operand, y: Operand) -> Variable:
    """Whether either is not 0."""
    return LogicalOr()(as_variable(x), as_variable(y))


@op_function
def logical_xor(x: Operand, y: Operand) -> Variable:
    """Whether just one is not 0."""
    return LogicalXor()(as_variable(x), as_variable(y))


@op_function
def logical_not(x: Operand) -> Variable:
    """Whether `x` is 0."""
    return LogicalNot()(as_variable(x))
