"""Values that follow from positions: ranges, grids, identity matrices, one-hot rows, triangles."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.context import dtype_or_default
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types import dims
from ...framework.types.dims import Dim, Size
from ...framework.types.dtypes import FLOAT64, INT64, DType, DTypeLike
from ...framework.types.shapes import SizeLike, as_size, replaced
from ..math.elementwise import where
from ..neural.options import require_choice
from ..operands import Operand, as_indices, as_variable, require_dtype
from ..reduce.reduction import max
from .axes import unsqueeze
from .checks import bind_dim, check
from .creation import cast, full, iota
from .views import along, expand, reshape


def positions(x: Variable, axis: int) -> Variable:
    """Each position along `axis`, counted from the front, shaped to broadcast against `x`."""
    return along(iota(x.shape[axis]), x, axis)


@register
class Arange(CompositeOp):
    """The numbers from `start` up to but not including `end`, `step` apart."""

    type = "arange"
    start: Size | float = 0
    end: Size | float
    step: int | float = 1
    dtype: DType

    def decompose(self) -> Variable:
        start, end, step = self.start, self.end, self.step
        what = f"arange cannot go from {start} to {end} in steps of {step}"
        if isinstance(step, Dim) or step == 0:
            raise ArgumentError(f"{what}: the step must be a fixed number that is not 0")
        if isinstance(start, float) or isinstance(end, float) or isinstance(step, float):
            if isinstance(start, Dim) or isinstance(end, Dim):
                raise ArgumentError(f"{what}: with a named dim, all three must be integers")
            if not all(map(math.isfinite, (start, end, step))) or (end - start) / step < 0:
                raise ArgumentError(what)
            counted = cast(iota(math.ceil((end - start) / step)), FLOAT64)
        else:
            span = end - start if step > 0 else start - end
            self.require_at_most(0, span, what)
            counted = iota(dims.ceil_divide(span, abs(step)))
        scaled = counted if step == 1 else counted * step
        return cast(scaled if start == 0 else scaled + start, self.dtype)


def _bound(value: SizeLike | float) -> Size | float:
    return float(value) if isinstance(value, (float, np.floating)) else as_size(value)


@op_function
def arange(
    start: SizeLike | float,
    end: SizeLike | float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
) -> Variable:
    """The numbers from `start` up to but not including `end`. Given one bound, from 0 up to it.

    They are int64 unless an argument is a float. A bound may be a named dim.
    """
    first, stop, stride = map(_bound, (0, start, step) if end is None else (start, end, step))
    if dtype is None and not any(isinstance(x, float) for x in (first, stop, stride)):
        dtype = INT64
    return Arange(start=first, end=stop, step=stride, dtype=dtype_or_default(dtype))()  # pyright: ignore[reportArgumentType]


@register
class Linspace(CompositeOp):
    """`steps` evenly spaced numbers, measured from the nearer end so that both ends are exact."""

    type = "linspace"
    start: Size | float
    end: Size | float
    steps: Size
    dtype: DType

    def decompose(self) -> Variable:
        self.require_at_most(0, self.steps, f"linspace cannot take {self.steps} steps")
        start, end = full((), self.start, FLOAT64), full((), self.end, FLOAT64)
        last, counted = dims.maximum(self.steps - 1, 1), cast(iota(self.steps), FLOAT64)
        step = (end - start) / last
        values = where(2 * counted < last, start + step * counted, end - step * (last - counted))
        return cast(values, self.dtype)


@op_function
def linspace(
    start: SizeLike | float, end: SizeLike | float, steps: SizeLike, dtype: DTypeLike | None = None
) -> Variable:
    """`steps` evenly spaced numbers from `start` to `end`, both included."""
    dtype = dtype_or_default(dtype)
    return Linspace(start=_bound(start), end=_bound(end), steps=as_size(steps), dtype=dtype)()


@op_function
def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Variable, ...]:
    """Each vector repeated over a grid that has an axis for each. "xy" swaps the first two axes."""
    if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)):
        tensors = tuple(tensors[0])
    if not tensors:
        raise ArgumentError("meshgrid needs at least one vector")
    require_choice(indexing, "indexing", "ij", "xy")
    vectors = [as_variable(x) for x in tensors]
    require_dtype("meshgrid", "bif", *vectors)
    for x in vectors:
        if x.ndim > 1:
            raise ShapeError(f"meshgrid takes vectors or single numbers, not {x}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [dims.product(vectors[axis].shape) for axis in axes]
    return tuple(
        expand(reshape(x, replaced([1] * len(axes), axis, shape[axis])), shape)
        for x, axis in zip(vectors, axes, strict=True)
    )


@register
class Eye(CompositeOp):
    """A matrix with ones on its diagonal."""

    type = "eye"
    rows: Size
    columns: Size
    dtype: DType

    def decompose(self) -> Variable:
        return cast(unsqueeze(iota(self.rows), 1) == iota(self.columns), self.dtype)


@op_function
def eye(n: SizeLike, m: SizeLike | None = None, dtype: DTypeLike | None = None) -> Variable:
    """A matrix of `n` rows and `m` columns, by default square, with ones on its diagonal."""
    rows = as_size(n)
    return Eye(
        rows=rows, columns=rows if m is None else as_size(m), dtype=dtype_or_default(dtype)
    )()


@register
class OneHot(CompositeOp):
    """A new last axis that holds 1 at each element's class, and 0 elsewhere."""

    type = "one_hot"
    classes: Size

    def decompose(self, x: Variable) -> Variable:
        message = "the class {value} is out of range for {0} classes"
        x = check(x, (x >= 0) & (x < self.classes), message, self.classes)
        return cast(unsqueeze(x, -1) == iota(self.classes), INT64)


@op_function
def one_hot(x: Operand, num_classes: SizeLike = -1) -> Variable:
    """An int64 row for each class in `x`. With -1, the run finds the number of classes."""
    x, classes = as_indices(x, "classes"), as_size(num_classes)
    if classes == -1:
        classes = bind_dim(max(where(x < 0, 0, x)) + 1, "classes")
    return OneHot(classes=classes)(x)


class TriangleOp(CompositeOp):
    diagonal: Size = 0

    def height(self, x: Variable) -> Variable:
        """How far above the main diagonal each element is."""
        if x.ndim < 2:
            raise ShapeError(f"{self.type} needs a matrix or a batch of them, not {x}")
        return positions(x, x.ndim - 1) - positions(x, x.ndim - 2)


@register
class Tril(TriangleOp):
    """Keeps the elements on and below a diagonal."""

    type = "tril"

    def decompose(self, x: Variable) -> Variable:
        return where(self.height(x) <= self.diagonal, x, False)


@op_function
def tril(x: Operand, diagonal: SizeLike = 0) -> Variable:
    """Each matrix with zeros above `diagonal`, which counts up from the main one."""
    return Tril(diagonal=as_size(diagonal))(as_variable(x))


@register
class Triu(TriangleOp):
    """Keeps the elements on and above a diagonal."""

    type = "triu"

    def decompose(self, x: Variable) -> Variable:
        return where(self.height(x) >= self.diagonal, x, False)


@op_function
def triu(x: Operand, diagonal: SizeLike = 0) -> Variable:
    """Each matrix with zeros below `diagonal`, which counts up from the main one."""
    return Triu(diagonal=as_size(diagonal))(as_variable(x))
