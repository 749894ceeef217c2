"""Sequences whose length is fixed and that stay inside one graph, as PyTorch's `split` gives."""

from __future__ import annotations

from .... import ops
from ....framework.dtypes import INT64
from ....framework.errors import ArgumentError, ShapeError
from ....framework.shapes import as_axis
from ....framework.variable import Variable
from ....ops.joining import split_axis
from ..node import MAX_SIZES, Node, Tensors, converter


@converter("SequenceEmpty", "SequenceConstruct")
def construct(node: Node, *items: Variable) -> list[Tensors]:
    return [items]


@converter("SplitToSequence")
def split(node: Node, x: Variable, sizes: Variable | None) -> list[Tensors]:
    axis = as_axis(node["axis"], x.ndim)
    if sizes is not None and sizes.ndim:
        return [split_axis(x, axis, node.sizes(sizes))]
    length, size = x.shape[axis], 1 if sizes is None else int(node.value(sizes))
    if not isinstance(length, int) or size < 1 or length > size * MAX_SIZES:
        raise ShapeError(f"parts of {size} along axis {axis} of {x} make no short, fixed list")
    parts = ops.split(x, size, axis) if length else ()
    drops = sizes is None and not node["keepdims"]
    return [tuple(ops.squeeze(part, axis) if drops else part for part in parts)]


def _position(node: Node, position: Variable | None, count: int, last: int) -> int:
    """A position among `count` items, counted from the front. By default it is `last`."""
    at = last if position is None else int(node.value(position).item())
    if not -count <= at <= last:
        raise ArgumentError(f"a sequence of {count} has no position {at}")
    return at + count if at < 0 else at


@converter("SequenceAt")
def item(node: Node, items: Tensors, position: Variable) -> Variable:
    return items[_position(node, position, len(items), len(items) - 1)]


@converter("SequenceInsert")
def insert(node: Node, items: Tensors, x: Variable, position: Variable | None) -> list[Tensors]:
    at = _position(node, position, len(items), len(items))
    if len(items) >= MAX_SIZES:
        raise ShapeError(f"a sequence holds at most {MAX_SIZES} tensors")
    return [(*items[:at], x, *items[at:])]


@converter("SequenceErase")
def erase(node: Node, items: Tensors, position: Variable | None) -> list[Tensors]:
    at = _position(node, position, len(items), len(items) - 1)
    return [items[:at] + items[at + 1 :]]


@converter("SequenceLength")
def length(node: Node, items: Tensors) -> Variable:
    return ops.full((), len(items), INT64)


@converter("ConcatFromSequence")
def concat(node: Node, items: Tensors) -> Variable:
    return (ops.stack if node["new_axis"] else ops.concat)(items, node["axis"])
