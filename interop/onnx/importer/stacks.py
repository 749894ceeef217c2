"""ONNX's sequences as plain tensors, which is how they pass through a branch or a loop.

A sequence of a fixed length is a list of variables. Any other is a `Stack`. Both are trees of
variables, which `leaves` takes apart and `tree_like` puts together again.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from .... import ops
from ....framework import Variable
from ....framework.errors import ArgumentError, DTypeError, ShapeError
from ....framework.types import dims
from ....framework.types.dims import Size
from ....framework.types.dtypes import INT64
from ....framework.types.shapes import as_axis
from ....ops.control.trees import leaves, tree_like
from ....ops.tensor.checks import bind_dim, check
from ....ops.tensor.creation import iota
from ....ops.tensor.views import pad_axis, slice_axis

Items: TypeAlias = "list[Variable] | Stack"  # one of ONNX's sequences
Passed: TypeAlias = "Variable | Items"  # what a subgraph takes and gives

_UNEVEN = "tensors that are joined must agree on axis {0}, but one has {value} and another more"


class EmptySequence(ArgumentError):
    """An op needs an item of a sequence that has none, so not even the item's type is known."""


def resized(x: Variable, axis: int, size: Size) -> Variable:
    """`x`, cut off or padded with zeros at the end of an axis."""
    if not dims.is_at_most(x.shape[axis], size):
        x = slice_axis(x, axis, 0, dims.minimum(x.shape[axis], size))
    return x if x.shape[axis] == size else pad_axis(x, axis, 0, size)


class Stack(NamedTuple):
    """A sequence as one tensor, with an item at each position of its first axis.

    Items may differ in size. They are then padded at the end, and for such an axis of the items
    `sizes` has the true size of each. For the other axes it has None.
    """

    padded: Variable
    sizes: tuple[Variable | None, ...]

    @staticmethod
    def even(x: Variable) -> Stack:
        return Stack(x, (None,) * (x.ndim - 1))

    @staticmethod
    def of(*sequences: Items) -> Stack:
        """The items of all the sequences, one after the other."""
        parts: list[Stack] = []
        for items in sequences:
            parts += [items] if isinstance(items, Stack) else [Stack.even(x[None]) for x in items]
        if not parts:
            raise EmptySequence("the sequence is empty")
        if len({(part.padded.ndim, part.padded.dtype) for part in parts}) > 1:
            raise ShapeError(
                "the items of a sequence need one rank and one type, unless its length and all "
                "positions are known on import"
            )
        return parts[0] if len(parts) == 1 else _joined(parts)

    @property
    def length(self) -> Size:
        return self.padded.shape[0]

    @property
    def uneven(self) -> dict[int, Variable]:
        return {axis: sizes for axis, sizes in enumerate(self.sizes) if sizes is not None}

    def with_sizes(self, axes: Collection[int]) -> Stack:
        """The same sequence, with `sizes` for at least these axes."""
        sizes = list(self.sizes)
        for axis in sorted(set(axes) - self.uneven.keys()):
            sizes[axis] = ops.full(self.length, self.padded.shape[axis + 1], INT64)
        return Stack(self.padded, tuple(sizes))

    def select(self, positions: Variable) -> Stack:
        return tree_like(self, (ops.index_select(x, 0, positions) for x in leaves(self)))

    def item(self, position: Variable) -> Variable:
        x = ops.index_select(self.padded, 0, position)
        for axis, sizes in self.uneven.items():
            x = slice_axis(x, axis, 0, bind_dim(ops.index_select(sizes, 0, position), "computed"))
        return x

    def stacked(self, but: int | None = None) -> Variable:
        """All items without their padding. They must agree in size, except on the axis `but`."""
        x = self.padded
        for axis, sizes in self.uneven.items():
            if axis != but:
                largest = ops.max(pad_axis(sizes, 0, 0, sizes.shape[0] + 1))
                sizes = check(sizes, sizes == largest, _UNEVEN, axis)
                size = ops.sum(sizes) // dims.maximum(self.length, 1)
                x = slice_axis(x, axis + 1, 0, bind_dim(size, "computed"))
        return x

    def concatenated(self, axis: int) -> Variable:
        axis = as_axis(axis, len(self.sizes))
        x = ops.flatten(ops.movedim(self.stacked(but=axis), 0, axis), axis, axis + 1)
        if (sizes := self.sizes[axis]) is None:
            return x
        filled = iota(self.padded.shape[axis + 1]) < sizes[:, None]
        return ops.index_select(x, axis, ops.nonzero(ops.flatten(filled), as_tuple=True)[0])


def _joined(parts: Sequence[Stack]) -> Stack:
    columns = list(zip(*(part.padded.shape[1:] for part in parts), strict=True))
    uneven = {axis for axis, column in enumerate(columns) if len(set(column)) > 1}
    uneven.update(*(part.uneven for part in parts))
    parts = [part.with_sizes(uneven) for part in parts]
    rows = [leaves(part) for part in parts]
    for axis in sorted(uneven):
        largest = functools.reduce(dims.maximum, dict.fromkeys(columns[axis]))
        for row in rows:
            row[0] = resized(row[0], axis + 1, largest)
    return tree_like(parts[0], map(ops.concat, zip(*rows, strict=True)))


def only_tensors(values: Sequence[Passed]) -> list[Variable]:
    if not all(isinstance(x, Variable) for x in values):
        raise DTypeError("it gives a sequence as an output, which must be a tensor")
    return leaves(values)


def in_common_form(value: Passed, other: Passed, local: Collection[str]) -> Passed:
    """`value`, in a form that can hold `other` too. It is `value` itself if its own can.

    `other` may belong to another block, and have dims that are `local` to that.
    """
    if isinstance(value, Variable) != isinstance(other, Variable):
        raise DTypeError("a value cannot be a tensor at one time and a sequence at another")
    if isinstance(value, Variable) or isinstance(other, Variable):
        return value
    if isinstance(value, list) and isinstance(other, list) and len(value) == len(other):
        return value
    if isinstance(other, Stack):
        shapes, uneven = [other.padded.shape[1:]], set(other.uneven)
    else:
        shapes, uneven = [x.shape for x in other], set()
    if not leaves(value):
        shape = [size if dims.symbols_of([size]).isdisjoint(local) else 0 for size in shapes[0]]
        value = Stack.even(ops.zeros((0, *shape), leaves(other)[0].dtype))
    elif isinstance(value, list):
        value = Stack.of(value)
    return value if uneven <= value.uneven.keys() else value.with_sizes(uneven)
