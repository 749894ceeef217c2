"""The primitive reductions, and the mean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from ...framework import CompositeOp, Gradients, OperatorWithKernel, Variable, op_function, register
from ...framework.errors import ArgumentError
from ...framework.labels import AxisLabels
from ...framework.lowering import Builder, Combiner, Indices, Scalar, Value, neutral
from ...framework.types.dims import Shape, Size, product
from ...framework.types.dtypes import FLOAT64, INT64, Array, ArrayModule, DTypeLike, is_float
from ...framework.types.shapes import Axes, TensorType, as_axes
from ..families import on_all_rows
from ..operands import Operand, as_variable, require_dtype
from ..tensor.creation import cast
from ..tensor.views import expand, reshape


def reduced_axes(x: Variable, axis: Axes) -> tuple[int, ...]:
    """Sorted axes. As in PyTorch, a 0-d tensor accepts the axes 0 and -1."""
    if isinstance(axis, Variable):
        raise ArgumentError(
            f"an axis is an integer, not {axis}; og.maximum and og.minimum take two tensors"
        )
    return tuple(sorted(as_axes(axis, x.ndim if axis is None else x.ndim or 1)))


def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    """`shape` with 1 for each of `axes`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def accumulable(x: Operand, dtype: DTypeLike | None) -> Variable:
    """`x` in the dtype of its sum or product: `dtype`, or else int64 unless it is a float."""
    x = as_variable(x)
    return cast(x, (x.dtype if is_float(x.dtype) else INT64) if dtype is None else dtype)


class AxesOp(OperatorWithKernel):
    """Reduces along `axes`. With `keepdims` they stay in the result, with size 1."""

    axes: tuple[int, ...]
    keepdims: bool = False

    @classmethod
    def over(cls, x: Operand, axis: Axes, keepdims: bool, **attributes: object) -> Variable:
        """The op on `x`, from the arguments of a public function."""
        x = as_variable(x)
        return cls(axes=reduced_axes(x, axis), keepdims=bool(keepdims), **attributes)(x)

    def count(self, x: Variable) -> Size:
        """How many elements go into each result."""
        return product(x.shape[axis] for axis in reduced_axes(x, self.axes)[: x.ndim])

    def restored(self, reduced: Variable, x: Variable) -> Variable:
        """A value of the result's shape, made to broadcast against the input."""
        shape = kept_shape(x.shape, reduced_axes(x, self.axes))
        return reduced if self.keepdims else reshape(reduced, shape)


class ReduceOp(AxesOp):
    """A primitive reduction, which merges elements two at a time by its `combiner`."""

    combiner: ClassVar[Combiner]
    kinds: ClassVar[str] = "if"

    def axis_labels(self) -> AxisLabels:
        axes = range(self.inputs[0].ndim)
        kept = [None if a in self.axes else a for a in axes if self.keepdims or a not in self.axes]
        return AxisLabels([axes], kept, self.combiner)

    def infer(self, x: Variable) -> TensorType:
        self.axes = reduced_axes(x, self.axes)[: x.ndim]
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes)
        dtype = require_dtype(self.type, self.kinds, x)
        return TensorType(kept_shape(x.shape, self.axes) if self.keepdims else shape, dtype)

    def with_rows(self, rows: Size, x: Variable) -> Sequence[Variable]:
        return on_all_rows(self, rows, [x], axes=tuple(axis + 1 for axis in self.axes))

    def lower(self, b: Builder, x: Value) -> Value:
        kept = [axis for axis in range(len(x.shape)) if self.keepdims or axis not in self.axes]

        def element(outer: Indices, inner: Indices) -> Scalar:
            at = dict(zip(kept, outer, strict=True)) | dict(zip(self.axes, inner, strict=True))
            return x[[at[axis] for axis in range(len(x.shape))]]

        extents = tuple(x.shape[axis] for axis in self.axes)
        return b.reduce(self.combiner, self.outputs[0].shape, extents, element)


@register
class Sum(ReduceOp):
    """The sum along axes."""

    type = "sum"
    linear_inputs = ((0,),)
    combiner = "add"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        # NumPy adds pairwise only along the last axis, so long float32 columns need more bits.
        wide = FLOAT64 if is_float(x.dtype) else x.dtype
        return xp.sum(x, self.axes, wide, keepdims=self.keepdims).astype(x.dtype)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return expand(self.restored(g, x), x.shape)


@op_function
def sum(
    x: Operand, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Variable:
    """The sum along `axis`, by default of everything. Integers and bools give int64."""
    return Sum.over(accumulable(x, dtype), axis, keepdims)


class ExtremeOp(ReduceOp):
    kinds = "bif"
    allow_empty: bool = False  # then the result for no elements is the value that any would beat

    def infer(self, x: Variable) -> TensorType:
        result = super().infer(x)
        for axis in () if self.allow_empty else self.axes:
            what = f"{self.type} of nothing is undefined, and axis {axis} of {x} has size 0"
            self.require_at_most(1, x.shape[axis], what)
        return result

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        if x.size:
            return getattr(xp, self.type)(x, self.axes, keepdims=self.keepdims)
        shape = xp.sum(x, self.axes, keepdims=self.keepdims).shape
        return xp.full(shape, neutral(self.combiner, x.dtype), x.dtype)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        hit = cast(x == self.restored(out, x), x.dtype)
        return self.restored(g, x) / sum(hit, self.axes, keepdims=True) * hit


@register
class Max(ExtremeOp):
    """The largest element along axes. NaN wins; tied elements share the gradient evenly."""

    type = "max"
    combiner = "maximum"


@op_function
def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """The largest element along `axis`, like PyTorch's `amax`."""
    return Max.over(x, axis, keepdims)


@register
class Min(ExtremeOp):
    """The smallest element along axes. NaN wins; tied elements share the gradient evenly."""

    type = "min"
    combiner = "minimum"


@op_function
def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """The smallest element along `axis`, like PyTorch's `amin`."""
    return Min.over(x, axis, keepdims)


@register
class Mean(AxesOp, CompositeOp):
    """The mean along axes. That of nothing is NaN."""

    type = "mean"

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        return sum(x, self.axes, self.keepdims) / self.count(x)


@op_function
def mean(
    x: Operand, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Variable:
    """The mean along `axis`, by default of everything."""
    return Mean.over(x if dtype is None else cast(x, dtype), axis, keepdims)
