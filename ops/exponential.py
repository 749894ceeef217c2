"""Powers, roots and logarithms."""

from __future__ import annotations

from ..framework.context import op_function
from ..framework.dtypes import Array, ArrayModule
from ..framework.operator import Gradients
from ..framework.registry import register
from ..framework.variable import Variable
from .elementwise import UnaryOp
from .operands import Operand, as_float

__all__ = ["exp", "log", "sqrt"]


@register
class Exp(UnaryOp):
    """e to the power of `x`."""

    type = "exp"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.exp(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * out


@register
class Log(UnaryOp):
    """The natural logarithm."""

    type = "log"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.log(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / x


@register
class Sqrt(UnaryOp):
    """The square root."""

    type = "sqrt"
    kinds = "f"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.sqrt(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / (2 * out)


@op_function
def exp(x: Operand) -> Variable:
    """e to the power of `x`."""
    return Exp()(as_float(x))


@op_function
def log(x: Operand) -> Variable:
    """The natural logarithm."""
    return Log()(as_float(x))


@op_function
def sqrt(x: Operand) -> Variable:
    """The square root."""
    return Sqrt()(as_float(x))
