"""NumPy's indexing, and the positions at which a mask holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types import dims
from ...framework.types.dims import Dim, Size, product
from ...framework.types.dtypes import BOOL, INT64
from ...framework.types.shapes import as_int
from ..math.arithmetic import Add, maximum, minimum
from ..math.elementwise import where
from ..math.rounding import FloorDivide, Remainder
from ..operands import Operand, as_indices, as_variable, require_dtype
from ..reduce.cumulative import cumsum
from ..reduce.reduction import sum
from .axes import flatten, movedim, unsqueeze, wrapped
from .checks import bind_dim, check, one_integer
from .creation import Full, as_array, cast, constant, iota, zeros
from .indexed import index_select, scatter
from .joining import stack, unbind
from .views import broadcast_tensors, in_shape, slice_axis

# One entry of a saved index: a position, a slice as (start, stop, step), None for a new axis,
# _REST, or one that takes the next input: _ARRAY, or (_MASK, size) for one axis of a mask.
Entry: TypeAlias = Any
_REST, _ARRAY, _MASK = "...", "array", "mask"


def _takes_input(entry: Entry) -> bool:
    return entry == _ARRAY if isinstance(entry, str) else _is_mask(entry)


def _is_mask(entry: Entry) -> bool:
    return isinstance(entry, tuple) and len(entry) == 2


def _is_advanced(entry: Entry) -> bool:
    """Beside an array, NumPy counts a plain position as an array too."""
    return _takes_input(entry) or isinstance(entry, (int, Dim))


@register
class GetItem(CompositeOp):
    """NumPy's indexing. The inputs after the first are the integer arrays of `key`, in order."""

    type = "getitem"
    key: tuple[Entry, ...]

    def decompose(self, x: Variable, *arrays: Variable) -> Variable:
        entries, source = self._expanded(x), x
        if len(arrays) != len(list(filter(_takes_input, entries))):
            raise ArgumentError(f"getitem got {len(arrays)} arrays for the index {self.key}")
        inputs, shape, indices = iter(arrays), [], {}
        axes = iter(range(x.ndim))
        for entry in entries:
            if entry is None:
                shape.append(1)
                continue
            axis = next(axes)
            if _takes_input(entry):
                indices[len(shape)] = self._checked(entry, next(inputs), source, axis)
            elif isinstance(entry, tuple):
                x = _sliced(x, axis, *entry)
            else:
                x = slice_axis(x, axis, self._position(entry, source, axis), 1)
                if not arrays:
                    continue
                indices[len(shape)] = zeros((), INT64)
            shape.append(x.shape[axis])
        x = in_shape(x, tuple(shape))
        return self._selected(x, indices) if indices else x

    def _expanded(self, x: Variable) -> list[Entry]:
        """The key with a whole slice for each axis that it leaves out."""
        rests = [i for i, entry in enumerate(self.key) if isinstance(entry, str) and entry == _REST]
        used = len(self.key) - len(rests) - self.key.count(None)
        if len(rests) > 1:
            raise ArgumentError("an index can hold only one ellipsis")
        if used > x.ndim:
            raise ShapeError(f"too many indices: {x} has {x.ndim} axes, and {used} are indexed")
        at = rests[0] if rests else len(self.key)
        return [*self.key[:at], *[(None, None, 1)] * (x.ndim - used), *self.key[at + 1 :]]

    def _position(self, position: Size, x: Variable, axis: int) -> Size:
        size, what = x.shape[axis], f"the index {position} is out of range for axis {axis} of {x}"
        self.require_at_most(position + 1, size, what)
        self.require_at_most(-position, size, what)
        return wrapped(position, size)

    def _checked(self, entry: Entry, index: Variable, x: Variable, axis: int) -> Variable:
        size = x.shape[axis]
        if _is_mask(entry):
            self.require_equal(entry[1], size, f"the mask does not fit axis {axis} of {x}")
            return index
        message = f"the index {{value}} is out of range for axis {axis} of size {{0}}"
        index = check(index, (index >= -size) & (index < size), message, size)
        return where(index < 0, index + size, index)

    def _selected(self, x: Variable, indices: dict[int, Variable]) -> Variable:
        """Gather along the indexed axes, merged into one.

        As in NumPy, the new axes take their place if they are adjacent, and else come first.
        """
        places = [i for i, entry in enumerate(self.key) if _is_advanced(entry)]
        first = min(indices) if places[-1] - places[0] < len(places) else 0
        (_, flat), *others = indices.items()
        for axis, index in others:
            flat = flat * x.shape[axis] + index
        if others:
            x = movedim(x, list(indices), range(first, first + len(indices)))
            x = flatten(x, first, first + len(others))
        return index_select(x, first, flat)


def _entries(item: Any) -> Iterator[tuple[Entry, Variable | None]]:
    """The entries that one item of a Python index stands for, each with its input."""
    if item is None or item is Ellipsis:
        yield None if item is None else _REST, None
    elif isinstance(item, slice):
        step = 1 if item.step is None else as_int(item.step, "the step of a slice")
        yield (_slice_bound(item.start), _slice_bound(item.stop), step), None
    elif isinstance(item, (int, np.integer, Dim)) and not isinstance(item, bool):
        yield item, None
    elif isinstance(item, (list, tuple, range)) and not len(item):
        yield _ARRAY, zeros(0, INT64)
    else:
        array = item if isinstance(item, Variable) else as_array(item)
        if array.dtype != BOOL:
            yield _ARRAY, as_indices(array)
            return
        if not array.ndim:
            raise ArgumentError("a mask needs an axis; use None for a new axis, or og.cond")
        fixed = not isinstance(array, Variable)
        found = map(constant, np.nonzero(array)) if fixed else unbind(Nonzero()(array), 1)
        yield from zip([(_MASK, size) for size in array.shape], found, strict=True)


def _slice_bound(bound: Any) -> Size | Variable | None:
    is_kept = bound is None or isinstance(bound, (Dim, Variable))
    return bound if is_kept else as_int(bound, "a slice's bound")


def _with_bound_dims(key: Sequence[Entry], x: Variable) -> Iterator[Entry]:
    """The key, with a dim that the run binds for each bound of a slice that is a variable."""
    axis, used = 0, len([entry for entry in key if entry not in (None, _REST)])
    for entry in key:
        if isinstance(entry, tuple) and len(entry) == 3 and 0 <= axis < x.ndim:
            *bounds, step = entry
            start, stop = (_as_dim(bound, x.shape[axis], step) for bound in bounds)
            if step > 0 and start is not None and stop is not None and _is_next(*bounds):
                stop = dims.minimum(stop, start + 1)  # This changes nothing, but lets it broadcast.
            entry = start, stop, step
        axis += 0 if entry is None else x.ndim - used if entry is _REST else 1
        yield entry


def _is_next(start: object, stop: object) -> bool:
    """Whether the bounds are those of `x[i : i + 1]`."""
    if not isinstance(stop, Variable) or not isinstance(stop.op, Add):
        return False
    first, one = stop.op.inputs
    return first is start and isinstance(one.op, Full) and one.op.value == 1


def _as_dim(bound: Size | Variable | None, size: Size, step: int) -> Size | None:
    """A slice's bound as a size.

    A variable becomes a dim that the run binds. A dim cannot be negative, so it holds the distance
    from the front of the axis or, for a negative step, from its back.
    """
    if not isinstance(bound, Variable):
        return bound
    bound = one_integer(bound, "a slice's bound")
    position = where(bound < 0, bound + size, bound)
    distance = position if step > 0 else size - 1 - position
    distance = bind_dim(minimum(maximum(distance, 0), size), "bound")
    return distance if step > 0 else -1 - distance


@op_function
def getitem(x: Variable, key: Any) -> Variable:
    """`x[key]`, as in NumPy. Every position is checked."""
    items: Sequence[Any] = key if isinstance(key, tuple) else (key,)
    pairs = [pair for item in items for pair in _entries(item)]
    arrays = [array for _, array in pairs if array is not None]
    return GetItem(key=tuple(_with_bound_dims([entry for entry, _ in pairs], x)))(x, *arrays)


def _sliced(x: Variable, axis: int, start: Size | None, stop: Size | None, step: int) -> Variable:
    """A Python slice, whose bounds are clamped to the axis."""
    size = x.shape[axis]
    if step == 0:
        raise ArgumentError("the step of a slice cannot be 0")
    if step > 0:
        first = 0 if start is None else dims.maximum(wrapped(start, size), 0)
        span = (size if stop is None else dims.minimum(wrapped(stop, size), size)) - first
    else:
        first = size - 1 if start is None else dims.minimum(wrapped(start, size), size - 1)
        span = first - (-1 if stop is None else dims.maximum(wrapped(stop, size), -1))
    count = dims.ceil_divide(dims.maximum(span, 0), abs(step))
    return x if (first, count, step) == (0, size, 1) else slice_axis(x, axis, first, count, step)


@register
class Nonzero(CompositeOp):
    """One row of positions for each element that is not 0. The run binds the number of rows."""

    type = "nonzero"

    def decompose(self, x: Variable) -> Variable:
        mask = flatten(cast(x, BOOL))
        count = bind_dim(sum(mask), "nonzero")
        slots = where(mask, cumsum(mask, 0) - 1, count)  # The zeros all go to one spare slot.
        found = scatter(zeros(count + 1, INT64), 0, slots, iota(mask.shape[0]))
        flat, columns = slice_axis(found, 0, 0, count), []
        for axis, size in enumerate(x.shape):
            stride = product(x.shape[axis + 1 :])
            column = flat if stride == 1 else FloorDivide()(flat, constant(stride))
            columns.append(Remainder()(column, constant(size)) if axis else column)
        return stack(columns, 1) if columns else zeros((count, 0), INT64)


@op_function
def nonzero(x: Operand, as_tuple: bool = False) -> Variable | tuple[Variable, ...]:
    """The positions of the elements that are not 0, a row each.

    With `as_tuple` it gives a vector for each axis. Their number is a dim that the run binds.
    """
    x = as_variable(x)
    if as_tuple:
        return unbind(Nonzero()(x if x.ndim else unsqueeze(x, 0)), 1)
    return Nonzero()(x)


@op_function
def masked_select(x: Operand, mask: Operand) -> Variable:
    """The elements at which `mask` holds, as a vector. The two broadcast."""
    x, mask = broadcast_tensors(x, mask)
    require_dtype("the mask of masked_select", "b", mask)
    return flatten(x)[flatten(mask)]
