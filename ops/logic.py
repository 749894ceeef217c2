"""Ops on bits and on truth values."""

from __future__ import annotations

from ..framework.context import op_function
from ..framework.dtypes import Array, ArrayModule
from ..framework.registry import register
from ..framework.variable import Variable
from .elementwise import BinaryOp, UnaryOp
from .operands import Operand, as_variable, promoted

__all__ = ["bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor"]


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
