"""Taking parts of tensors, joining them, and padding them."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, ShapeError
from .....framework.types import dims
from .....framework.types.dims import Shape, Size, format_shape
from .....framework.types.dtypes import INT64
from .....framework.types.shapes import as_axes, as_axis
from .....ops.tensor.axes import wrapped
from .....ops.tensor.checks import check
from .....ops.tensor.creation import iota
from .....ops.tensor.joining import split_axis
from .....ops.tensor.ranges import positions
from .....ops.tensor.views import slice_axis
from ...importer.contributed import contributed
from ...importer.node import Node, converter
from ...names import PAD_MODES

_ENDLESS = 2**31 - 1  # Exporters write "to the end" as the largest int32 or int64.
_PAD_MODES = {theirs: ours for ours, theirs in PAD_MODES.items()}


def from_front(node: Node, index: Variable, size: Size) -> Variable:
    """int64 positions, of which the negative ones counted from the end."""
    index, fixed = ops.cast(index, INT64), node.constant(index)
    if fixed is not None and (fixed >= 0).all():
        return index
    return ops.where(index < 0, index + size, index)


@converter("Gather")
def gather(node: Node, x: Variable, index: Variable) -> Variable:
    axis = as_axis(node["axis"], x.ndim)
    if not index.ndim and (fixed := node.constant(index)) is not None:
        return x[(slice(None),) * axis + (int(fixed),)]
    return ops.index_select(x, axis, from_front(node, index, x.shape[axis]))


@converter("GatherElements")
def gather_elements(node: Node, x: Variable, index: Variable) -> Variable:
    axis = as_axis(node["axis"], x.ndim)
    return ops.gather(x, axis, from_front(node, index, x.shape[axis]))


@converter("GatherND")
def gather_nd(node: Node, x: Variable, index: Variable) -> Variable:
    batch = node.get("batch_dims", 0)
    if not 0 <= batch < index.ndim or index.shape[-1] not in range(1, x.ndim - batch + 1):
        raise ShapeError(f"{index} cannot index {x} with {batch} batch axes")
    columns = ops.unbind(index, -1)
    return x[(*(positions(columns[0], axis) for axis in range(batch)), *columns)]


@converter("Concat")
def concat(node: Node, *parts: Variable) -> Variable:
    return ops.concat(parts, node["axis"] if node.opset >= 4 else node.get("axis", 1))


@converter("Split", since=2)
def split(node: Node, x: Variable, sizes: Variable | None = None) -> Sequence[Variable]:
    axis, count = as_axis(node["axis"], x.ndim), len(node.proto.output)
    parts = node.get("split") if sizes is None else node.sizes(sizes)
    if not parts:
        if node.get("num_outputs", count) != count:
            raise ArgumentError(f"it has {count} outputs, not {node['num_outputs']}")
        total = x.shape[axis]
        size = total // count if node.opset < 18 else dims.ceil_divide(total, count)
        parts = [size] * (count - 1) + [size if node.opset < 18 else total - size * (count - 1)]
    if len(parts) != count:
        raise ArgumentError(f"it has {count} outputs for the sizes {format_shape(parts)}")
    return split_axis(x, axis, parts)


@converter("Slice")
@contributed("DynamicSlice", "x starts:int ends:int axes:int? -> y", "")
def sliced(node: Node, x: Variable, *inputs: Variable | None) -> Variable:
    first, last, along, apart = (*inputs, None, None, None, None)[:4]
    starts = node["starts"] if first is None else _bounds(node, first, along)
    ends = node["ends"] if last is None else _bounds(node, last, along)
    axes = as_axes(node.ints(along, "axes") or range(len(starts)), x.ndim)
    steps = node.ints(apart) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ArgumentError("it needs a start, an end and a step that is not 0 for each axis")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size, step = x.shape[axis], max(-_ENDLESS, min(step, _ENDLESS))
        start, end = (_position(bound, size) for bound in (start, end))
        if step > 0:
            start = dims.maximum(start, 0)
            span = dims.minimum(end, size) - start
        else:
            start = dims.minimum(dims.maximum(start, 0), size - 1)
            span = start - dims.maximum(end, -1)
        count = dims.ceil_divide(dims.maximum(span, 0), abs(step))
        x = x if (start, count, step) == (0, size, 1) else slice_axis(x, axis, start, count, step)
    return x


def _bounds(node: Node, bounds: Variable, axes: Variable | None) -> Shape:
    """Bounds that are a slice themselves, as `offsets[i : i + 1]` is, have no fixed length."""
    if dims.symbols_of(bounds.shape):
        count, length = len(node.ints(axes) or [0]), dims.product(bounds.shape)
        why = f"a Slice was imported with {count} starts and ends, but this run has another number"
        bounds = check(bounds, ops.constant(length) == count, why)
        bounds = ops.index_select(ops.flatten(bounds), 0, iota(count))
    return node.sizes(bounds, signed=True)


def _position(bound: Size, size: Size) -> Size:
    if isinstance(bound, int) and abs(bound) >= _ENDLESS:
        return size if bound > 0 else -1
    return wrapped(bound, size)


@converter("Pad", since=2)
def pad(node: Node, x: Variable, *inputs: Variable | None) -> Variable:
    pads, fill, along = (*inputs, None, None, None)[:3]
    amounts = node["pads"] if pads is None else node.sizes(pads, signed=True)
    axes, mode = as_axes(node.ints(along), x.ndim), _PAD_MODES[node.choice("mode", *_PAD_MODES)]
    if len(amounts) != 2 * len(axes):
        raise ShapeError(f"it needs two amounts for each axis, not {format_shape(amounts)}")
    pairs = {axis: amounts[i :: len(axes)] for i, axis in enumerate(axes)}
    widths = [size for axis in reversed(range(x.ndim)) for size in pairs.get(axis, (0, 0))]
    if mode != "constant":
        for axis, (before, after) in pairs.items():
            x = _continued(x, axis, before, after, mode)
        return x
    if fill is None or fill.shape == (0,):
        return ops.pad(x, widths, value=node.get("value", 0))
    if (fixed := node.constant(fill)) is not None:
        return ops.pad(x, widths, value=fixed.item())
    return ops.where(ops.pad(ops.ones_like(x, "bool"), widths), ops.pad(x, widths), fill)


def _continued(x: Variable, axis: int, before: Size, after: Size, mode: str) -> Variable:
    """An axis that is cut first, then continued by its own elements, if need be many times over."""
    later, sides = [0, 0] * (x.ndim - 1 - axis), (before, after)
    if any(cuts := [dims.minimum(side, 0) for side in sides]):
        x = ops.pad(x, later + cuts)
    before, after = (dims.maximum(side, 0) for side in sides)
    size = x.shape[axis]
    if mode == "replicate" or not dims.is_at_most(size, dims.maximum(before, after)):
        return ops.pad(x, [*later, before, after], mode)
    period = size if mode == "circular" else dims.maximum(2 * size - 2, 1)
    index = (iota(before + size + after) - before) % period
    return ops.index_select(x, axis, ops.where(index < size, index, period - index))


@converter("Trilu")
def triangle(node: Node, x: Variable, diagonal: Variable | None) -> Variable:
    if x.ndim < 2:
        raise ShapeError(f"it needs matrices, not {x}")
    height = positions(x, x.ndim - 1) - positions(x, x.ndim - 2)
    limit = 0 if diagonal is None else ops.reshape(diagonal, ())
    return ops.where(height >= limit if node["upper"] else height <= limit, x, False)


@contributed("Crop", "x -> y", "", border=list[int], scale=list[int])
def crop(node: Node, x: Variable) -> Variable:
    if x.ndim != 4:
        raise ShapeError(f"it needs images, not {x}")
    left, top, right, bottom = node["border"]
    height, width = node.get("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return slice_axis(slice_axis(x, 2, top, height), 3, left, width)
