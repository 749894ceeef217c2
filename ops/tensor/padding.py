"""Padding, rolling and repeating."""

from __future__ import annotations

from collections.abc import Sequence

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types import dims
from ...framework.types.dims import Shape, Size
from ...framework.types.dtypes import Number
from ...framework.types.shapes import ShapeLike, SizeLike, as_axis, as_shape, as_size, replaced
from ..operands import Operand, as_variable
from .axes import axis_tuple, flatten, unsqueeze
from .creation import as_number
from .joining import concat, split_axis
from .views import expand, pad_axis, reshape, slice_axis

_MODES = ("constant", "reflect", "replicate", "circular")


@register
class Pad(CompositeOp):
    """Widens axes. `amounts` holds (before, after) for the last axis, then the one before it."""

    type = "pad"
    amounts: Shape
    mode: str = "constant"
    value: Number = 0

    def decompose(self, x: Variable) -> Variable:
        if self.mode not in _MODES:
            raise ArgumentError(f"pad has no mode {self.mode!r}; use one of {', '.join(_MODES)}")
        if self.mode != "constant" and self.value != 0:
            raise ArgumentError(f"pad takes no value in the mode {self.mode!r}")
        if len(self.amounts) % 2 or len(self.amounts) > 2 * x.ndim:
            raise ShapeError(
                f"pad needs a pair of amounts for each of the last axes of {x}, "
                f"not {list(self.amounts)}"
            )
        name = repr(x)
        for pair in range(len(self.amounts) // 2):
            axis, (before, after) = x.ndim - 1 - pair, self.amounts[2 * pair : 2 * pair + 2]
            what = f"pad cannot add {before} and {after} to axis {axis} of {name}"
            self.require_at_most(-before - after, x.shape[axis], what)
            added = dims.maximum(before, 0), dims.maximum(after, 0)
            cut, size = dims.maximum(-before, 0), before + x.shape[axis] + after
            if self.mode == "circular":
                x = self._widened(_cropped(x, axis, cut, size - sum(added)), axis, *added, what)
            else:
                x = _cropped(self._widened(x, axis, *added, what), axis, cut, size)
        return x

    def _widened(self, x: Variable, axis: int, before: Size, after: Size, what: str) -> Variable:
        size, widest = x.shape[axis], dims.maximum(before, after)
        if widest == 0:
            return x
        if self.mode == "constant":
            value = as_number(self.value, x.dtype)
            return pad_axis(x, axis, before, before + size + after, value=value)
        needed = {"reflect": widest + 1, "replicate": 1, "circular": widest}[self.mode]
        self.require_at_most(needed, size, f"{what}: it is too short for the mode {self.mode!r}")
        if self.mode == "reflect":
            sides = (
                slice_axis(x, axis, before, before, -1),
                slice_axis(x, axis, size - 2, after, -1),
            )
        elif self.mode == "circular":
            sides = slice_axis(x, axis, size - before, before), slice_axis(x, axis, 0, after)
        else:
            sides = [
                expand(slice_axis(x, axis, edge, 1), replaced(x.shape, axis, amount))
                for edge, amount in ((0, before), (size - 1, after))
            ]
        return concat([sides[0], x, sides[1]], axis)


@op_function
def pad(
    x: Operand, pad: Sequence[SizeLike], mode: str = "constant", value: Number | None = None
) -> Variable:
    """`x` widened by (before, after) on its last axis, then on the one before it, and so on.

    `mode` is "constant", "reflect", "replicate" or "circular". A negative amount cuts.
    """
    op = Pad(amounts=as_shape(pad), mode=mode, value=0 if value is None else value)
    return op(as_variable(x))


def _cropped(x: Variable, axis: int, start: Size, size: Size) -> Variable:
    return x if size == x.shape[axis] else slice_axis(x, axis, start, size)


@register
class Roll(CompositeOp):
    """Shifts the elements along axes; those that leave one end enter at the other."""

    type = "roll"
    shifts: Shape
    axes: tuple[int, ...]

    def decompose(self, x: Variable) -> Variable:
        if len(self.shifts) != len(self.axes):
            raise ArgumentError(
                f"roll needs one shift an axis, not {list(self.shifts)} for {list(self.axes)}"
            )
        for shift, given in zip(self.shifts, self.axes, strict=True):
            axis = as_axis(given, x.ndim)
            shape, moved = x.shape, shift % dims.maximum(x.shape[axis], 1)
            x = concat(split_axis(x, axis, [shape[axis] - moved, moved])[::-1], axis)
        return x


@op_function
def roll(x: Operand, shifts: ShapeLike, axis: int | Sequence[int] | None = None) -> Variable:
    """The elements shifted in a circle along `axis`, by default as if `x` were flat."""
    x = as_variable(x)
    if axis is None:
        return reshape(roll(flatten(x), shifts, 0), x.shape)
    return Roll(shifts=as_shape(shifts), axes=axis_tuple(axis))(x)


@register
class Tile(CompositeOp):
    """Repeats the whole tensor along each of its last axes."""

    type = "tile"
    counts: Shape

    def decompose(self, x: Variable) -> Variable:
        for count in self.counts:
            self.require_at_most(0, count, f"tile cannot repeat {x} {count} times")
        rank = max(x.ndim, len(self.counts))
        counts, shape = ((1,) * (rank - len(s)) + s for s in (self.counts, x.shape))
        pairs = list(zip(counts, shape, strict=True))
        spaced = reshape(x, [s for size in shape for s in (1, size)])
        copies = expand(spaced, [size for pair in pairs for size in pair])
        return reshape(copies, [count * size for count, size in pairs])


@op_function
def tile(x: Operand, reps: ShapeLike) -> Variable:
    """`x` repeated `reps` times along each of its last axes."""
    return Tile(counts=as_shape(reps))(as_variable(x))


@register
class RepeatInterleave(CompositeOp):
    """Repeats each element along an axis."""

    type = "repeat_interleave"
    count: Size
    axis: int

    def decompose(self, x: Variable) -> Variable:
        what = f"repeat_interleave cannot repeat {x} {self.count} times"
        self.require_at_most(0, self.count, what)
        axis = as_axis(self.axis, x.ndim)
        copies = expand(unsqueeze(x, axis + 1), replaced(x.shape, axis, x.shape[axis], self.count))
        return flatten(copies, axis, axis + 1)


@op_function
def repeat_interleave(x: Operand, repeats: SizeLike, axis: int | None = None) -> Variable:
    """Each element `repeats` times along `axis`, by default of the flattened `x`."""
    x = flatten(x) if axis is None else as_variable(x)
    return RepeatInterleave(count=as_size(repeats), axis=0 if axis is None else axis)(x)
