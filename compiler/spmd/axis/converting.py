"""From one placement of a value to another, and the bytes that this moves."""

from __future__ import annotations

from .... import ops
from ....framework import Variable
from ....framework.types.dims import Shape, Size, estimate, product
from ....framework.types.dtypes import computing_dtype
from ....framework.types.shapes import TensorType, replaced
from ....ops.reduce.collectives import summable
from ....ops.tensor.views import Reshape, slice_axis
from ..mesh_ops import MICROBATCH, AllToAll, Gather, Reduce, Scatter, added
from .placement import PARTIAL, WHOLE, Along, Placement, Split, own_shape


def is_direct(given: Placement, wanted: Placement, along: Along) -> bool:
    """Whether one collective splits it so. Microbatches only ever add up or join their values."""
    if along.name == MICROBATCH or not isinstance(wanted, Split):
        return False
    return not isinstance(given, Split) or given.axis != wanted.axis


def cost(whole: TensorType, given: Placement, wanted: Placement, along: Along) -> float:
    """About the bytes that each rank sends."""
    if given in (wanted, WHOLE):
        return 0
    size = estimate(product(whole.shape)) * whole.dtype.itemsize + 1
    if is_direct(given, wanted, along):
        return size if given is PARTIAL else size / along.size
    return 2 * size if given is PARTIAL else size


def converted(
    x: Variable, whole: TensorType, given: Placement, wanted: Placement, along: Along
) -> Variable:
    """`x`, which lies as `given`, as it is `wanted`. Only a whole value becomes a partial sum."""
    shape = whole.shape
    if wanted is PARTIAL:
        return ops.where(ops.constant(along.index) == 0, ops.cast(x, computing_dtype(x.dtype)), 0)
    if given is WHOLE and isinstance(wanted, Split):
        if wanted.outer(shape) == 1:
            start, own = wanted.part.start * wanted.inner, wanted.part.own * wanted.inner
            return slice_axis(x, wanted.axis, start, own)
        own = slice_axis(
            _apart(x, wanted, wanted.part.total),
            wanted.axis + 1,
            wanted.part.start,
            wanted.part.own,
        )
        return Reshape(shape=own_shape(shape, wanted))(own)
    if given is PARTIAL and not isinstance(wanted, Split):
        return ops.cast(added(Reduce(along=along.name), summable(x)), whole.dtype)
    if given is PARTIAL and isinstance(wanted, Split):
        terms = _to_front(summable(x), wanted, wanted.part.total)
        own = added(Scatter(along=along.name), terms, (wanted.part.own, *terms.shape[1:]))
        return ops.cast(_from_front(own, wanted, own_shape(shape, wanted)), whole.dtype)
    assert isinstance(given, Split)
    if wanted is WHOLE and given.axis == 0 and given.outer(shape) == 1:  # It needs no copy.
        return added(Gather(along=along.name), x, shape)
    parts = _to_front(x, given, given.part.own, shape)
    if not isinstance(wanted, Split):
        joined = added(Gather(along=along.name), parts, (given.part.total, *parts.shape[1:]))
        return _from_front(joined, given, shape)
    moved = wanted.on(wanted.axis + 1 + (wanted.axis > given.axis))  # past the axes that are new
    both = _to_front(parts, moved, wanted.part.total)
    swapped = (given.part.total, wanted.part.own, *both.shape[2:])
    own = ops.swapaxes(added(AllToAll(along=along.name), both, swapped), 0, 1)
    own = _from_front(own, moved, own_shape((given.part.total, *parts.shape[1:]), moved))
    return _from_front(own, given, own_shape(shape, wanted))


def _apart(x: Variable, split: Split, count: Size, whole: Shape | None = None) -> Variable:
    """`x` with the axis of `split` as three, of which the middle one has `count` things."""
    outer = split.outer(whole or x.shape)
    return Reshape(shape=replaced(x.shape, split.axis, outer, count, split.inner))(x)


def _to_front(x: Variable, split: Split, count: Size, whole: Shape | None = None) -> Variable:
    """Then each rank's part is one stretch of memory."""
    return ops.movedim(_apart(x, split, count, whole), split.axis + 1, 0)


def _from_front(x: Variable, split: Split, shape: Shape) -> Variable:
    return Reshape(shape=shape)(ops.movedim(x, 0, split.axis + 1))
