"""Views: ops that give elements other indices. Compiled code copies nothing for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.context import without_op_ids
from ...framework.errors import ArgumentError, ShapeError
from ...framework.labels import AxisLabels, broadcast_labels
from ...framework.lowering import Builder, Index, Indices, Scalar, Value
from ...framework.registry import op_function_named
from ...framework.types import dims
from ...framework.types.dims import Dim, Shape, Size, format_shape, product
from ...framework.types.dtypes import Array, ArrayModule, Number
from ...framework.types.shapes import ShapeLike, TensorType, as_axes, as_axis, as_shape, replaced
from ..families import AxisOp, ViewOp, on_all_rows, rows_before
from ..operands import Operand, as_variable


def flat_index(indices: Indices, shape: Shape) -> Index:
    """The position of `indices` in row-major order."""
    flat: Index = 0
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return flat


def indices_in(flat: Index, shape: Shape) -> Indices:
    """The inverse of `flat_index`."""
    found = []
    for size in reversed(shape[1:]):
        found.append(flat % size)
        flat = flat // size
    return (flat, *reversed(found)) if shape else ()


def reshaped(b: Any, x: Any, shape: Shape) -> Any:
    return b.compute(shape, lambda i: x[indices_in(flat_index(i, shape), x.shape)])


@register
class Reshape(ViewOp):
    """The same elements in row-major order, in another shape."""

    type = "reshape"
    shape: Shape

    def infer(self, x: Variable) -> TensorType:
        what = f"reshape cannot give {x} the shape {format_shape(self.shape)}"
        self.require_equal(product(x.shape), product(self.shape), what)
        return TensorType(self.shape, x.dtype)

    def changes_nothing(self) -> bool:
        return self.inputs[0].shape == self.outputs[0].shape

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return x.reshape(self.shape)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return reshape(g, x.shape)

    def with_rows(self, rows: Size, x: Variable) -> Sequence[Variable]:
        return on_all_rows(self, rows, [x], shape=(rows, *self.shape))

    def lower(self, b: Builder, x: Value) -> Value:
        return reshaped(b, x, self.shape)


def resolved_shape(sizes: Shape, total: Size, x: Variable) -> Shape:
    """`sizes`, with a -1 replaced by what makes their product `total`."""
    if -1 not in sizes:
        return sizes
    known = product(size for size in sizes if size != -1)
    if sizes.count(-1) > 1 or known == 0:
        raise ShapeError(f"cannot tell what -1 means in {format_shape(sizes)}, for {x}")
    return replaced(sizes, sizes.index(-1), dims.floor_divide(total, known))


@op_function
def reshape(x: Operand, shape: ShapeLike) -> Variable:
    """The same elements in another shape. One size may be -1, for whatever is left."""
    x = as_variable(x)
    return Reshape(shape=resolved_shape(as_shape(shape), product(x.shape), x))(x)


@register
class Transpose(ViewOp):
    """Axis `i` of the result is axis `perm[i]` of the input."""

    type = "transpose"
    perm: tuple[int, ...]

    def axis_labels(self) -> AxisLabels:
        return AxisLabels([range(len(self.perm))], self.perm)

    def infer(self, x: Variable) -> TensorType:
        if sorted(self.perm) != list(range(x.ndim)):
            raise ShapeError(f"transpose needs each axis of {x} once, not {list(self.perm)}")
        return TensorType(tuple(x.shape[axis] for axis in self.perm), x.dtype)

    def changes_nothing(self) -> bool:
        return list(self.perm) == sorted(self.perm)

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return x.transpose(self.perm)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return transpose(g, [self.perm.index(axis) for axis in range(x.ndim)])

    def with_rows(self, rows: Size, x: Variable) -> Sequence[Variable]:
        return on_all_rows(self, rows, [x], perm=(0, *(axis + 1 for axis in self.perm)))

    def lower(self, b: Builder, x: Value) -> Value:
        inverse = [self.perm.index(axis) for axis in range(len(self.perm))]
        return b.compute(self.outputs[0].shape, lambda i: x[[i[axis] for axis in inverse]])


@op_function
def transpose(x: Operand, perm: Sequence[int] | None = None) -> Variable:
    """The axes in the order `perm`, by default in reverse."""
    x = as_variable(x)
    order = tuple(reversed(range(x.ndim))) if perm is None else as_axes(perm, x.ndim)
    return Transpose(perm=order)(x)


@register
class Expand(ViewOp):
    """Broadcasts to a shape. Here alone, a named dim may turn out to be 1 or the wanted size."""

    type = "expand"
    repeats_elements = True
    shape: Shape

    def axis_labels(self) -> AxisLabels:
        return broadcast_labels(self)

    def infer(self, x: Variable) -> TensorType:
        what = f"expand cannot broadcast {x} to {format_shape(self.shape)}"
        if x.ndim > len(self.shape):
            raise ShapeError(f"{what}: that has fewer axes")
        for size, wanted in zip(reversed(x.shape), reversed(self.shape), strict=False):
            if size not in (1, wanted):
                self.require_equal(size, 1 + (wanted - 1) * _differs_from_one(size), what)
        return TensorType(self.shape, x.dtype)

    def changes_nothing(self) -> bool:
        return self.inputs[0].shape == self.outputs[0].shape

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.broadcast_to(x, self.shape)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        for axis, size in enumerate(x.shape, g.ndim - x.ndim):
            if isinstance(size, Dim) and size != g.shape[axis]:
                copies = dims.floor_divide(g.shape[axis], size)
                g = reshape(g, replaced(g.shape, axis, copies, size))
                g = op_function_named("sum")(g, axis)
        return g

    def with_rows(self, rows: Size, x: Variable) -> Sequence[Variable]:
        return on_all_rows(self, rows, [rows_before(x, len(self.shape))], shape=(rows, *self.shape))

    def lower(self, b: Builder, x: Value) -> Value:
        extra = len(self.shape) - len(x.shape)
        strides = [
            1 if size == wanted != 1 else _differs_from_one(size)
            for size, wanted in zip(x.shape, self.shape[extra:], strict=True)
        ]
        return b.compute(
            self.shape,
            lambda i: x[[at * s if s else 0 for at, s in zip(i[extra:], strides, strict=True)]],
        )


@op_function
def expand(x: Operand, shape: ShapeLike) -> Variable:
    """`x` broadcast to `shape`, in which -1 keeps a size. A named dim that is 1 stretches."""
    x, sizes = as_variable(x), as_shape(shape)
    own = (-1,) * (len(sizes) - x.ndim) + x.shape
    sizes = tuple(own[axis] if size == -1 else size for axis, size in enumerate(sizes))
    return x if sizes == x.shape else Expand(shape=sizes)(x)


def _differs_from_one(size: Size) -> Size:
    """0 if `size` is 1, else 1."""
    return dims.minimum(dims.maximum(size - 1, 1 - size), 1)


@register
class BroadcastTensors(CompositeOp):
    """Each input in the shape that they all broadcast to."""

    type = "broadcast_tensors"

    def decompose(self, *tensors: Variable) -> list[Variable]:
        shape = self.broadcast(*tensors)
        return [expand(x, shape) for x in tensors]


@op_function
def broadcast_tensors(*tensors: Operand) -> tuple[Variable, ...]:
    """Each tensor in the shape that they all broadcast to."""
    variables = [as_variable(x) for x in tensors]
    return BroadcastTensors()(*stretched(variables)) if variables else ()


class StridedOp(AxisOp, ViewOp):
    """An op on evenly spaced positions along an axis: `start`, `start + step`, and so on."""

    start: Size
    size: Size  # of the result along the axis
    step: int = 1

    def run_lengths(self) -> Sequence[str] | None:
        return ("start", "size") if self.step == 1 else None

    def _require_inside(self, count: Size, length: Size, x: Variable) -> None:
        if self.step == 0 or self.axis != as_axis(self.axis, x.ndim):
            raise ArgumentError(f"{self.type} needs an axis from 0 up, and a step that is not 0")
        last = self.start + (count - 1) * self.step
        low, high = (self.start, last) if self.step > 0 else (last, self.start)
        what = f"{self.type} of {x} goes beyond axis {self.axis}"
        used = dims.minimum(count, 1)  # No positions at all fit anywhere.
        self.require_at_most(0, count, f"{self.type} cannot take {count} elements")
        if not dims.is_at_most(0, low):
            self.require_at_most(0, low * used, what)
        if not dims.is_at_most(high + 1, length):
            self.require_at_most((high + 1) * used, length, what)

    def _positions(self, count: Size) -> tuple[slice, ...]:
        stop = int(self.start + count * self.step)
        along = slice(self.start, None if stop < 0 else stop, self.step) if count else slice(0, 0)
        return (slice(None),) * self.axis + (along,)


@register
class Slice(StridedOp):
    """`size` elements along an axis, from `start` on and `step` apart."""

    type = "slice"

    def infer(self, x: Variable) -> TensorType:
        self._require_inside(self.size, x.shape[as_axis(self.axis, x.ndim)], x)
        return TensorType(replaced(x.shape, self.axis, self.size), x.dtype)

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return x[self._positions(self.size)]

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return pad_axis(g, self.axis, self.start, x.shape[self.axis], self.step)

    def lower(self, b: Builder, x: Value) -> Value:
        return b.compute(
            self.outputs[0].shape,
            lambda i: x[replaced(i, self.axis, i[self.axis] * self.step + self.start)],
        )


def slice_axis(x: Variable, axis: int, start: Size, size: Size, step: int = 1) -> Variable:
    return Slice(axis=axis, start=start, size=size, step=step)(x)


@register
class PadAxis(StridedOp):
    """The adjoint of `slice`: puts the input at those positions, and `value` everywhere else."""

    type = "pad_axis"
    value: Number = 0

    def infer(self, x: Variable) -> TensorType:
        self.linear_inputs = ((0,),) if self.value == 0 else ()
        self._require_inside(x.shape[as_axis(self.axis, x.ndim)], self.size, x)
        return TensorType(replaced(x.shape, self.axis, self.size), x.dtype)

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        fill = xp.asarray(self.value).astype(x.dtype)
        result = xp.full(replaced(x.shape, self.axis, self.size), fill, x.dtype)
        result[self._positions(x.shape[self.axis])] = x
        return result

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return slice_axis(g, self.axis, self.start, x.shape[self.axis], self.step)

    def lower(self, b: Builder, x: Value) -> Value:
        def element(i: Indices) -> Scalar:
            distance = (i[self.axis] - self.start) * (1 if self.step > 0 else -1)
            source, between = distance // abs(self.step), distance % abs(self.step)
            bounds = [(source, x.shape[self.axis]), (between, 1)]
            fill = b.number(self.value, x.dtype)
            return b.within(bounds, x[replaced(i, self.axis, source)], fill)

        return b.compute(self.outputs[0].shape, element)


def pad_axis(
    x: Variable, axis: int, start: Size, size: Size, step: int = 1, value: Number = 0
) -> Variable:
    return PadAxis(axis=axis, start=start, size=size, step=step, value=value)(x)


def stretched(operands: Sequence[Variable], own_axes: int = 0) -> Sequence[Variable]:
    """The operands, with each axis that cannot be longer than 1 expanded to the others' size.

    On a named dim `x[:1]` has `min(1, n)` rows, which is no literal 1 and so would not broadcast.
    The last `own_axes` axes take no part.
    """
    short = {s for x in operands for s in x.shape if isinstance(s, Dim) and dims.is_at_most_one(s)}
    if not short:
        return operands
    longer = {
        axis: size
        for x in operands
        for axis, size in enumerate(x.shape, -x.ndim)
        if axis < -own_axes and not dims.is_at_most_one(size)
    }
    with without_op_ids():
        return [
            expand(
                x, [longer.get(i, s) if s in short else s for i, s in enumerate(x.shape, -x.ndim)]
            )
            for x in operands
        ]


def in_shape(x: Variable, shape: Shape) -> Variable:
    """`reshape`, which adds no op if `x` has that shape."""
    return x if x.shape == shape else reshape(x, shape)


def along(values: Variable, x: Variable, axis: int) -> Variable:
    """`values` with axes of size 1 added, so that its last one broadcasts along `axis` of `x`."""
    return reshape(values, values.shape + (1,) * (x.ndim - 1 - axis))
