"""The ops on sequences, such as PyTorch's `split` gives, or a list that a loop appends to."""

from __future__ import annotations

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, ShapeError
from .....framework.types import dims
from .....framework.types.dims import Size
from .....framework.types.dtypes import INT64
from .....framework.types.shapes import as_axis
from .....ops.tensor.checks import check
from .....ops.tensor.creation import iota
from .....ops.tensor.joining import split_axis
from ...importer.node import MAX_SIZES, Node, ValueNeeded, converter
from ...importer.stacks import EmptySequence, Items, Stack, resized


@converter("SequenceEmpty", "SequenceConstruct")
def construct(node: Node, *items: Variable) -> list[Items]:
    return [list(items)]


@converter("SplitToSequence")
def split(node: Node, x: Variable, sizes: Variable | None) -> list[Items]:
    axis = as_axis(node["axis"], x.ndim)
    if sizes is not None and sizes.ndim:
        return [list(split_axis(x, axis, node.sizes(sizes)))]
    length, size = x.shape[axis], 1 if sizes is None else node.sizes(sizes)[0]
    drops = size == 1 and not node["keepdims"]  # Even if it is given, as for PyTorch's `unbind`.
    if dims.is_at_most(size, 0):
        raise ShapeError(f"it cannot split {x} into parts of {size}")
    if isinstance(length, int) and isinstance(size, int) and length <= size * MAX_SIZES:
        parts = ops.split(x, size, axis) if length else ()
        return [[ops.squeeze(part, axis) if drops else part for part in parts]]
    count = dims.ceil_divide(length, size)
    shape = (*x.shape[:axis], count, *[size] * (not drops), *x.shape[axis + 1 :])
    padded = ops.movedim(ops.reshape(resized(x, axis, count * size), shape), axis, 0)
    if count * size == length:
        return [Stack.even(padded)]
    filled = ops.minimum(length - iota(count) * size, size)
    return [Stack(padded, tuple(filled if i == axis else None for i in range(x.ndim)))]


def _length(items: Items) -> Size:
    return items.length if isinstance(items, Stack) else len(items)


def _fixed(node: Node, count: int, position: Variable | None, spare: int = 0) -> int | None:
    """One of `count + spare` positions, by default the last, or None if only a run knows it."""
    if not count + spare:
        raise EmptySequence("the sequence is empty")
    try:
        at = count + spare - 1 if position is None else int(node.value(position).item())
    except ValueNeeded:
        return None
    if not -count <= at < count + spare:
        raise ArgumentError(f"a sequence of {count} has no position {at}")
    return at + count if at < 0 else at


def _computed(count: Size, position: Variable | None, spare: int = 0) -> Variable:
    """Such a position as a variable, which the run checks."""
    at = ops.full((), count + spare - 1, INT64) if position is None else ops.reshape(position, ())
    at = ops.cast(at, INT64)
    valid = (at >= -count) & (at < count + spare)
    at = check(at, valid, "a sequence of {0} has no position {value}", count)
    return ops.where(at < 0, at + count, at)


@converter("SequenceAt")
def item(node: Node, items: Items, position: Variable) -> Variable:
    if isinstance(items, list) and (at := _fixed(node, len(items), position)) is not None:
        return items[at]
    return Stack.of(items).item(_computed(_length(items), position))


@converter("SequenceInsert")
def insert(node: Node, items: Items, x: Variable, position: Variable | None) -> list[Items]:
    if isinstance(items, list) and (at := _fixed(node, len(items), position, 1)) is not None:
        if len(items) >= MAX_SIZES:
            raise ShapeError(f"a sequence of a fixed length holds at most {MAX_SIZES} tensors")
        return [[*items[:at], x, *items[at:]]]
    appended, count = Stack.of(items, [x]), _length(items)
    if position is None:
        return [appended]
    place, new = _computed(count, position, 1), iota(count + 1)
    return [appended.select(ops.where(new == place, count, new - ops.cast(new > place, INT64)))]


@converter("SequenceErase")
def erase(node: Node, items: Items, position: Variable | None) -> list[Items]:
    if isinstance(items, list) and (at := _fixed(node, len(items), position)) is not None:
        return [items[:at] + items[at + 1 :]]
    count = _length(items)
    place, new = _computed(count, position), iota(count - 1)
    return [Stack.of(items).select(new + ops.cast(new >= place, INT64))]


@converter("SequenceLength")
def length(node: Node, items: Items) -> Variable:
    return ops.full((), _length(items), INT64)


@converter("ConcatFromSequence")
def concat(node: Node, items: Items) -> Variable:
    axis = node["axis"]
    if isinstance(items, list) and items:
        return (ops.stack if node["new_axis"] else ops.concat)(items, axis)
    stack = Stack.of(items)
    return ops.movedim(stack.stacked(), 0, axis) if node["new_axis"] else stack.concatenated(axis)
