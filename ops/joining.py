"""Joining tensors along an axis, and cutting one apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from ..framework.context import op_function
from ..framework.dims import Shape, Size
from ..framework.dtypes import Array, ArrayModule
from ..framework.errors import ArgumentError, ShapeError
from ..framework.lowering import Builder, Value
from ..framework.operator import Gradients, OperatorWithKernel
from ..framework.registry import register
from ..framework.shapes import TensorType, as_axis, replaced
from ..framework.variable import Variable
from .creation import zeros
from .operands import Operand, promoted, require_dtype

__all__ = ["concat"]


@register
class Concat(OperatorWithKernel):
    """The inputs one after another along an axis."""

    type = "concat"
    axis: int

    def infer(self, first: Variable, *others: Variable) -> TensorType:
        self.axis, shape = as_axis(self.axis, first.ndim), list(first.shape)
        for x in others:
            what = f"concat cannot join {first} and {x} along axis {self.axis}"
            if x.ndim != first.ndim:
                raise ShapeError(f"{what}: their ranks differ")
            for axis, size in enumerate(x.shape):
                along = axis == self.axis
                shape[axis] = (
                    shape[axis] + size if along else self.require_equal(shape[axis], size, what)
                )
        return TensorType(tuple(shape), require_dtype(self.type, "bif", first, *others))

    def kernel(self, xp: ArrayModule, *parts: Array) -> Array:
        return xp.concatenate(parts, self.axis)

    def grad(self, g: Variable, out: Variable, *parts: Variable) -> Gradients:
        return split_axis(g, self.axis, [x.shape[self.axis] for x in parts])

    def lower(self, b: Builder, *parts: Value) -> Value:
        return b.concatenate(self.outputs[0].shape, parts, self.axis)


@register
class Split(OperatorWithKernel):
    """The adjoint of `concat`: parts of the given sizes along an axis."""

    type = "split"
    axis: int
    sizes: Shape

    def infer(self, x: Variable) -> tuple[TensorType, ...]:
        self.axis = as_axis(self.axis, x.ndim)
        what = f"split cannot cut axis {self.axis} of {x} into {list(self.sizes)}"
        if not self.sizes:
            raise ShapeError(what)
        self.require_equal(sum(self.sizes), x.shape[self.axis], what)
        return tuple(TensorType(replaced(x.shape, self.axis, size), x.dtype) for size in self.sizes)

    def kernel(self, xp: ArrayModule, x: Array) -> tuple[Array, ...]:
        return tuple(xp.split(x, list(accumulate(self.sizes[:-1])), self.axis))

    def grad(
        self, gs: Sequence[Variable | None], outs: Sequence[Variable], x: Variable
    ) -> Gradients:
        parts = [zeros(o.shape, o.dtype) if g is None else g for g, o in zip(gs, outs, strict=True)]
        return concat(parts, self.axis)

    def lower(self, b: Builder, x: Value) -> tuple[Value, ...]:
        def part(shape: Shape, start: Size) -> Value:
            return b.compute(shape, lambda i: x[replaced(i, self.axis, i[self.axis] + start)])

        starts = accumulate(self.sizes[:-1], initial=0)
        return tuple(
            part(out.shape, start) for out, start in zip(self.outputs, starts, strict=True)
        )


@op_function
def concat(tensors: Sequence[Operand], axis: int = 0) -> Variable:
    """The tensors one after another along `axis`."""
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise ArgumentError("concat needs a list of at least one tensor")
    return Concat(axis=axis)(*promoted(*tensors))


def split_axis(x: Variable, axis: int, sizes: Sequence[Size]) -> tuple[Variable, ...]:
    return Split(axis=axis, sizes=tuple(sizes))(x)
