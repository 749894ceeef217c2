"""Base classes of the ops that apply one scalar function to every element, and `where`."""

from __future__ import annotations

from typing import Any, ClassVar

from ...framework import Gradients, OperatorWithKernel, Variable, register
from ...framework.lowering import Builder, Indices, Scalar, Value
from ...framework.types.dtypes import Array, ArrayModule
from ...framework.types.shapes import TensorType
from ..operands import Operand, as_variable, promoted, require_dtype
from ..tensor.views import stretched
from .weak import math_function


def broadcast_read(x: Value, indices: Indices) -> Scalar:
    """The element of `x` that broadcasting puts at `indices`."""
    trailing = indices[len(indices) - len(x.shape) :]
    return x[[0 if size == 1 else i for size, i in zip(x.shape, trailing, strict=True)]]


class ElementwiseOp(OperatorWithKernel):
    """Applies one function to inputs of one dtype, which broadcast.

    Its `type` names that function: among the compiler's scalar functions, and in NumPy unless the
    op has a kernel of its own.
    """

    is_elementwise = True
    kinds: ClassVar[str] = "bif"  # of the dtypes that it takes: bool, integer, float

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) > 1 and all(isinstance(x, Variable) for x in inputs):
            return super().__call__(*stretched(inputs))
        return super().__call__(*inputs)

    def _infer(self, *inputs: Variable) -> TensorType:
        dtype = require_dtype(self.type, self.kinds, *inputs)
        shape = self.broadcast(*inputs)
        for x in inputs:
            if x.shape is shape:
                return x.type  # It has been checked already.
        return TensorType(shape, dtype)

    def lower(self, b: Builder, *inputs: Value) -> Value:
        return b.compute(
            self.outputs[0].shape,
            lambda i: b.apply(self.type, *(broadcast_read(x, i) for x in inputs)),
        )


class UnaryOp(ElementwiseOp):
    kinds = "f"

    def infer(self, x: Variable) -> TensorType:
        return self._infer(x)

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return getattr(xp, self.type)(x)


class BinaryOp(ElementwiseOp):
    def infer(self, x: Variable, y: Variable) -> TensorType:
        return self._infer(x, y)

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        return getattr(xp, self.type)(x, y)


@register
class Where(ElementwiseOp):
    """`x` where the condition holds, else `y`. Gradients too are selected, not multiplied."""

    type = "where"
    is_cheap = True
    linear_inputs = ((1, 2),)
    only_moves = True

    def infer(self, condition: Variable, x: Variable, y: Variable) -> TensorType:
        require_dtype("the condition of where", "b", condition)
        return TensorType(self.broadcast(condition, x, y), require_dtype(self.type, "bif", x, y))

    def kernel(self, xp: ArrayModule, condition: Array, x: Array, y: Array) -> Array:
        return xp.where(condition, x, y)

    def grad(self, g: Variable, out: Variable, condition: Variable, *_: Variable) -> Gradients:
        return None, where(condition, g, 0), where(condition, 0, g)


@math_function
def where(condition: Operand, x: Operand, y: Operand) -> Variable:
    """`x` where `condition` holds, else `y`.

    Both sides are computed and differentiated, so `where(x > 0, log(x), 0)` has a NaN gradient at
    0. Guard the input too: `where(x > 0, log(where(x > 0, x, 1)), 0)`.
    """
    return Where()(as_variable(condition), *promoted(x, y))
