"""Adding, removing, merging and reordering axes."""

from __future__ import annotations

from collections.abc import Sequence

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types import dims, shapes
from ...framework.types.dims import Size, product
from ...framework.types.shapes import Axes, ShapeLike, SizeLike, as_axes, as_axis
from ..operands import Operand, as_variable
from .views import reshape, resolved_shape, slice_axis, transpose


def axis_of(x: Variable, axis: int) -> int:
    """`axis` counted from the front. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    return as_axis(axis, max(x.ndim, 1))


def wrapped(position: Size, size: Size) -> Size:
    """A position that counts from the end if it is negative."""
    return position + size * dims.minimum(dims.maximum(-position, 0), 1)


@register
class Squeeze(CompositeOp):
    """Removes those of `axes` whose size is a literal 1."""

    type = "squeeze"
    axes: tuple[int, ...]

    def decompose(self, x: Variable) -> Variable:
        axes = as_axes(self.axes, max(x.ndim, 1))
        return reshape(x, [s for axis, s in enumerate(x.shape) if s != 1 or axis not in axes])


def axis_tuple(axes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(axes) if isinstance(axes, Sequence) else (axes,)


@op_function
def squeeze(x: Operand, axis: Axes = None) -> Variable:
    """Without the axes of size 1: all, or those among `axis`. A named dim always stays."""
    x = as_variable(x)
    return Squeeze(axes=tuple(range(x.ndim)) if axis is None else axis_tuple(axis))(x)


@register
class Unsqueeze(CompositeOp):
    """Adds axes of size 1, at the given positions of the result."""

    type = "unsqueeze"
    axes: tuple[int, ...]

    def decompose(self, x: Variable) -> Variable:
        shape = list(x.shape)
        for axis in sorted(as_axes(self.axes, x.ndim + len(self.axes))):
            shape.insert(axis, 1)
        return reshape(x, shape)


@op_function
def unsqueeze(x: Operand, axis: int | Sequence[int]) -> Variable:
    """With a new axis of size 1 at `axis` of the result, or at each of several."""
    return Unsqueeze(axes=axis_tuple(axis))(as_variable(x))


@register
class Flatten(CompositeOp):
    """Merges the axes from `start` to `end`, both included."""

    type = "flatten"
    start: int = 0
    end: int = -1

    def decompose(self, x: Variable) -> Variable:
        start, stop = axis_of(x, self.start), axis_of(x, self.end) + 1
        if start >= stop:
            raise ShapeError(
                f"flatten cannot start at axis {self.start} of {x} and end at {self.end}"
            )
        return reshape(x, (*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]))


@op_function
def flatten(x: Operand, start_dim: int = 0, end_dim: int = -1) -> Variable:
    """The axes from `start_dim` to `end_dim`, both included, merged into one."""
    return Flatten(start=start_dim, end=end_dim)(as_variable(x))


@register
class Flip(CompositeOp):
    """Reverses the order along axes."""

    type = "flip"
    axes: tuple[int, ...]

    def decompose(self, x: Variable) -> Variable:
        for axis in as_axes(self.axes, max(x.ndim, 1))[: x.ndim]:
            x = slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
        return x


@op_function
def flip(x: Operand, axis: Axes = None) -> Variable:
    """The elements in reverse order along `axis`, by default along all."""
    x = as_variable(x)
    return Flip(axes=tuple(range(x.ndim)) if axis is None else axis_tuple(axis))(x)


@op_function
def unflatten(x: Operand, axis: int, sizes: ShapeLike) -> Variable:
    """`axis` cut into axes of the given sizes, of which one may be -1."""
    x = as_variable(x)
    axis = as_axis(axis, x.ndim)
    parts = resolved_shape(shapes.as_shape(sizes), x.shape[axis], x)
    return reshape(x, shapes.replaced(x.shape, axis, *parts))


@op_function
def swapaxes(x: Operand, axis0: int, axis1: int) -> Variable:
    """Two axes exchanged, like PyTorch's `transpose`."""
    x = as_variable(x)
    first, second = axis_of(x, axis0), axis_of(x, axis1)
    swapped = {first: second, second: first}
    return transpose(x, [swapped.get(axis, axis) for axis in range(x.ndim)])


@op_function
def movedim(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Variable:
    """The axes `source` moved to `destination`. The others keep their order."""
    x = as_variable(x)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ArgumentError(f"movedim cannot move the axes {source} to {destination}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return transpose(x, order)


@op_function
def narrow(x: Operand, axis: int, start: SizeLike, length: SizeLike) -> Variable:
    """Exactly `length` elements along `axis`, from `start` on."""
    x = as_variable(x)
    axis, first = as_axis(axis, x.ndim), shapes.as_size(start)
    return slice_axis(x, axis, wrapped(first, x.shape[axis]), shapes.as_size(length))
