"""Activation functions, and the gated units."""

from __future__ import annotations

from ..framework.composite import CompositeOp
from ..framework.context import op_function
from ..framework.operator import Gradients
from ..framework.registry import register
from ..framework.shapes import as_axis
from ..framework.variable import Variable
from .arithmetic import maximum
from .elementwise import where
from .exponential import exp
from .joining import split_axis
from .operands import Operand, as_float, as_variable, require_dtype

__all__ = ["glu", "relu", "sigmoid"]


@register
class Relu(CompositeOp):
    """`max(x, 0)`. NaN stays NaN, and the gradient at 0 is 0."""

    type = "relu"

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "if", x)
        return maximum(x, 0)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return where(out <= 0, 0, g)  # By `out`, so that `x` need not be stored.


@register
class Sigmoid(CompositeOp):
    """`1 / (1 + exp(-x))`."""

    type = "sigmoid"

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        return 1 / (1 + exp(-x))

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * (1 - out) * out


class GatedOp(CompositeOp):
    axis: int = -1

    def halves(self, x: Variable) -> tuple[Variable, ...]:
        require_dtype(self.type, "f", x)
        size = x.shape[as_axis(self.axis, x.ndim)]
        what = f"{self.type} cannot halve axis {self.axis} of {x}, whose size is odd"
        self.require_equal(size, size // 2 * 2, what)
        return split_axis(x, self.axis, [size // 2] * 2)


@register
class Glu(GatedOp):
    """The first half along `axis`, gated by the sigmoid of the second."""

    type = "glu"

    def decompose(self, x: Variable) -> Variable:
        value, gate = self.halves(x)
        return value * sigmoid(gate)


@op_function
def relu(x: Operand) -> Variable:
    """`max(x, 0)`. NaN stays NaN, and the gradient at 0 is 0."""
    return Relu()(as_variable(x))


@op_function
def sigmoid(x: Operand) -> Variable:
    """`1 / (1 + exp(-x))`."""
    return Sigmoid()(as_float(x))


@op_function
def glu(x: Operand, axis: int = -1) -> Variable:
    """The first half of `x` along `axis`, times the sigmoid of the second."""
    return Glu(axis=axis)(as_variable(x))
