"""Writing at positions that a tensor holds."""

from __future__ import annotations

from ..... import ops
from .....framework import Variable
from .....framework.errors import ShapeError
from .....framework.types.dims import product
from .....framework.types.dtypes import INT64, computing_dtype, is_float
from .....framework.types.shapes import as_axis
from .....ops.neural.spatial import Window, from_windows
from .....ops.tensor.checks import check
from .....ops.tensor.creation import iota
from .....ops.tensor.indexed import Mode, Scatter
from .....ops.tensor.ranges import positions
from ...importer.node import Node, converter
from ...names import SCATTER_MODES
from ..neural.windows import windows_for, windows_of
from ..precision import rounding_once
from .slicing import from_front

_MODES: dict[str, Mode] = {theirs: ours for ours, theirs in SCATTER_MODES.items()}
_MODES["mean"] = "add"


def _scattered(
    node: Node, x: Variable, axis: int, index: Variable, updates: Variable, whole: bool = False
) -> Variable:
    reduction = node.choice("reduction", *_MODES)
    scatter = Scatter(axis=axis, whole=whole, mode=_MODES[reduction])
    if reduction not in ("add", "mul", "mean"):
        return scatter(x, index, updates)
    wide = INT64 if reduction == "mean" and not is_float(x.dtype) else computing_dtype(x.dtype)
    total = scatter(ops.cast(x, wide), index, ops.cast(updates, wide))
    if reduction == "mean":
        count = scatter(ops.ones_like(total), index, ops.ones_like(updates, wide))
        total = total / count if is_float(wide) else total // count
    return ops.cast(total, x.dtype)


@converter("ScatterElements", "Scatter")
def scatter_elements(node: Node, x: Variable, index: Variable, updates: Variable) -> Variable:
    axis = as_axis(node["axis"], x.ndim)
    return _scattered(node, x, axis, from_front(node, index, x.shape[axis]), updates)


@converter("ScatterND")
def scatter_nd(node: Node, x: Variable, index: Variable, updates: Variable) -> Variable:
    columns = ops.unbind(ops.cast(index, INT64), -1)
    if len(columns) > x.ndim:
        raise ShapeError(f"{index} cannot index {x}")
    flat = ops.zeros(index.shape[:-1], INT64)
    for axis, (column, size) in enumerate(zip(columns, x.shape, strict=False)):
        message = f"the index {{value}} is out of range for axis {axis} of size {{0}}"
        column = check(column, (column >= -size) & (column < size), message, size)
        flat = flat * size + from_front(node, column, size)
    rows = ops.reshape(x, (product(x.shape[: len(columns)]), *x.shape[len(columns) :]))
    return ops.reshape(_scattered(node, rows, 0, flat, updates, whole=True), x.shape)


@converter("TensorScatter")
def tensor_scatter(
    node: Node, cache: Variable, update: Variable, starts: Variable | None
) -> Variable:
    axis = as_axis(node["axis"], cache.ndim)
    index = positions(update, axis)
    if starts is not None:
        index = index + ops.reshape(starts, (update.shape[0],) + (1,) * (update.ndim - 1))
    if node.choice("mode", "linear", "circular") == "circular":
        index = index % cache.shape[axis]
    return ops.scatter(cache, axis, ops.expand(index, update.shape), update)


@converter("OneHot")
def one_hot(node: Node, index: Variable, depth: Variable, values: Variable) -> Variable:
    """Unlike `og.one_hot`, it gives an index that is out of range a row without a mark."""
    (count,) = node.sizes(ops.reshape(ops.cast(depth, INT64), ()))
    index = ops.cast(index, INT64) if node.opset < 11 else from_front(node, index, count)
    off, on = ops.unbind(ops.reshape(values, (2,)))
    return ops.movedim(ops.where(index[..., None] == iota(count), on, off), -1, node["axis"])


@converter("MaxUnpool")
def max_unpool(node: Node, x: Variable, index: Variable, shape: Variable | None) -> Variable:
    lengths = map(Window.length, windows_of(node, x, node["kernel_shape"]), x.shape[2:])
    sizes = (*x.shape[:2], *lengths) if shape is None else node.sizes(shape)
    flat = ops.scatter(ops.zeros(product(sizes), x.dtype), 0, ops.flatten(index), ops.flatten(x))
    return ops.reshape(flat, sizes)


@converter("Col2Im")
@rounding_once
def col2im(node: Node, x: Variable, image: Variable, block: Variable) -> Variable:
    lengths, kernel = node.sizes(image), node.ints(block) or []
    rank = len(kernel)
    if x.ndim != 3 or len(lengths) != rank:
        raise ShapeError(f"{x} holds no blocks {kernel} of an image {list(lengths)}")
    windows = windows_for(node, kernel)
    counts = list(map(Window.count, windows, lengths))
    blocks = ops.unflatten(ops.unflatten(x, 2, counts), 1, (-1, *kernel))
    return from_windows(ops.movedim(blocks, range(2, 2 + rank), range(-rank, 0)), windows, lengths)
