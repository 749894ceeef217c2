"""Ops that look at how a tensor lies in PyTorch's memory."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....framework import Variable
from .....framework.errors import ShapeError
from .....framework.types.dims import Size, product
from .....framework.types.dtypes import INT64
from ...cells import written_through
from ...table import Storage, convert_each, converts


def _in_memory_order(x: Variable, strides: Sequence[Size]) -> Variable:
    """The elements as a vector, in which each is as far from the first as its strides say."""
    left = [axis for axis, size in enumerate(x.shape) if size != 1]
    order, span = [axis for axis in range(x.ndim) if axis not in left], 1
    while left:
        inner = next((axis for axis in left if strides[axis] == span), None)
        if inner is None:
            raise ShapeError("its input has gaps or repeats in memory; make it contiguous first")
        left.remove(inner)
        order, span = [inner, *order], span * x.shape[inner]
    return ops.flatten(ops.transpose(x, order))


@converts("as_strided", "as_strided_copy", "prims.as_strided")
def as_strided(
    x: Variable,
    shape: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None,
    *,
    storage: Storage,
) -> Variable:
    if product(shape) == 0:
        return ops.zeros(shape, x.dtype)
    memory = _in_memory_order(x, storage.strides)
    first = last = 0 if offset is None else offset - storage.offset
    positions = ops.full((), first, INT64)
    for size, stride in zip(shape, strides, strict=True):
        positions = ops.unsqueeze(positions, -1) + ops.arange(size) * stride
        last += (size - 1) * stride
    if any(isinstance(room, int) and room < 0 for room in (first, memory.shape[0] - 1 - last)):
        raise ShapeError("it reads memory outside of its input")
    return ops.index_select(memory, 0, positions)


@converts("as_strided_scatter", "prims.as_strided_scatter")
def as_strided_scatter(
    x: Variable,
    source: Variable,
    shape: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None,
    *,
    storage: Storage,
) -> Variable:
    def view(base: Variable) -> Variable:
        return as_strided(base, shape, strides, offset, storage=storage)

    return written_through(x, view, source)


convert_each(
    {
        "sym_stride.int": lambda x, axis, *, storage: storage.strides[axis],
        "sym_storage_offset": lambda x, *, storage: storage.offset,
    }
)
