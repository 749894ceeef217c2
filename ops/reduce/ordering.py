"""Sorting, and the positions of extremes. NaN counts as the largest value when sorting."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from ...framework import CompositeOp, Gradients, OperatorWithKernel, Variable, op_function, register
from ...framework.labels import AxisLabels, labels_beside
from ...framework.lowering import Builder, Value
from ...framework.types.dims import Size
from ...framework.types.dtypes import INT64, Array, ArrayModule, is_float
from ...framework.types.shapes import SizeLike, TensorType, as_axis, as_size
from ..math.elementwise import where
from ..operands import Operand, as_variable
from ..tensor.axes import axis_of, flatten, swapaxes
from ..tensor.creation import zeros, zeros_like
from ..tensor.indexed import gather, scatter
from ..tensor.ranges import positions
from ..tensor.views import reshape, slice_axis
from .reduction import max, min


class Sorted(NamedTuple):
    values: Variable
    indices: Variable


class ArgExtremeOp(CompositeOp):
    largest: ClassVar[bool]
    axis: int | None = None
    keepdims: bool = False

    def decompose(self, x: Variable) -> Variable:
        flat = self.axis is None or not x.ndim
        axis = axis_of(x, 0 if self.axis is None else self.axis)
        rows = flatten(x) if flat else x
        empty = x if flat else f"axis {axis} of {x}"
        what = f"{self.type} of nothing is undefined, and {empty} has size 0"
        self.require_at_most(1, rows.shape[axis], what)
        hit = rows == (max if self.largest else min)(rows, axis, keepdims=True)
        if is_float(x.dtype):
            hit = hit | (rows != rows)
        first = min(where(hit, positions(rows, axis), rows.shape[axis]), axis, self.keepdims)
        return reshape(first, (1,) * x.ndim) if flat and self.keepdims else first


@register
class Argmax(ArgExtremeOp):
    """The first position of the largest element. NaN wins."""

    type = "argmax"
    largest = True


@op_function
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Variable:
    """The first position of the largest element along `axis`, by default of the flattened `x`."""
    return Argmax(axis=axis, keepdims=bool(keepdims))(as_variable(x))


@register
class Argmin(ArgExtremeOp):
    """The first position of the smallest element. NaN wins."""

    type = "argmin"
    largest = False


@op_function
def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Variable:
    """The first position of the smallest element along `axis`, by default of the flattened `x`."""
    return Argmin(axis=axis, keepdims=bool(keepdims))(as_variable(x))


@register
class Argsort(OperatorWithKernel):
    """The stable order along the last axis."""

    type = "argsort"
    descending: bool = False

    def axis_labels(self) -> AxisLabels:
        return labels_beside(self, self.inputs[0].ndim - 1)

    def infer(self, x: Variable) -> TensorType:
        as_axis(-1, x.ndim)
        return TensorType(x.shape, INT64)

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        if not self.descending:
            return xp.argsort(x, -1, kind="stable").astype(INT64)
        backwards = xp.argsort(x[..., ::-1], -1, kind="stable").astype(INT64)
        return x.shape[-1] - 1 - backwards[..., ::-1]

    def lower(self, b: Builder, x: Value) -> Value:
        return b.argsort(x, self.descending)


@op_function
def argsort(x: Operand, axis: int = -1, descending: bool = False, stable: bool = True) -> Variable:
    """The positions that sort `x` along `axis`. The order is always stable."""
    x = as_variable(x)
    axis, op = axis_of(x, axis), Argsort(descending=bool(descending))
    if not x.ndim:
        return zeros((), INT64)
    return op(x) if axis == x.ndim - 1 else swapaxes(op(swapaxes(x, axis, -1)), axis, -1)


class SortingOp(CompositeOp):
    """Gives values, and the positions along `axis` that they came from."""

    axis: int = -1

    def picked(self, x: Variable, indices: Variable) -> Sorted:
        return Sorted(gather(x, self.axis, indices) if x.ndim else x, indices)

    def grad(self, gs: Sorted, outs: Sorted, x: Variable) -> Gradients:
        (g, _), (_, indices) = gs, outs
        return scatter(zeros_like(x), self.axis, indices, g) if x.ndim else g


@register
class Sort(SortingOp):
    """The elements in stable order along an axis, and where they came from."""

    type = "sort"
    descending: bool = False

    def decompose(self, x: Variable) -> Sorted:
        return self.picked(x, argsort(x, self.axis, self.descending))


@op_function
def sort(x: Operand, axis: int = -1, descending: bool = False, stable: bool = True) -> Sorted:
    """`(values, indices)` in order along `axis`. The order is always stable."""
    return Sorted(*Sort(axis=axis, descending=bool(descending))(as_variable(x)))


@register
class Topk(SortingOp):
    """The `k` largest or smallest elements along an axis, and where they came from."""

    type = "topk"
    k: Size
    largest: bool = True

    def decompose(self, x: Variable) -> Sorted:
        axis = axis_of(x, self.axis)
        what = f"topk cannot take {self.k} elements from axis {axis} of {x}"
        self.require_at_most(0, self.k, what)
        self.require_at_most(self.k, x.shape[axis] if x.ndim else 1, what)
        order = argsort(x, axis, self.largest)
        return self.picked(x, slice_axis(order, axis, 0, self.k) if x.ndim else order)


@op_function
def topk(
    x: Operand, k: SizeLike, axis: int = -1, largest: bool = True, sorted: bool = True
) -> Sorted:
    """`(values, indices)` of the `k` largest or smallest along `axis`, always in stable order."""
    return Sorted(*Topk(k=as_size(k), axis=axis, largest=bool(largest))(as_variable(x)))
