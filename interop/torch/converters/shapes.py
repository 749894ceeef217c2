"""Views, and the ops that cut, join, repeat and pad.

A view is built of the ops that `cells.written_through` can undo.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.types import dims
from ....framework.types.dims import Dim, Size
from ....framework.types.shapes import replaced
from ....ops.tensor.axes import axis_of, wrapped
from ....ops.tensor.views import slice_axis
from ..table import Result, convert_each, converts

_NO_END = 2**63 - 1


def _with_copy(*names: str) -> list[str]:
    return [name + suffix for name in names for suffix in ("", "_copy")]


@converts("view.default", "view_copy.default", "reshape", "_unsafe_view")
def reshape(x: Variable, shape: Sequence[Size], *, result: Result) -> Variable:
    pairs = zip(shape, result.shape, strict=True)
    sizes = [known if type(size) is int and known is not None else size for size, known in pairs]
    return ops.reshape(x, sizes)


@converts("slice.Tensor", "slice_copy")
def slice_(x: Variable, axis: int, start: Any, end: Any, step: int, *, result: Result) -> Variable:
    """PyTorch may know the length better: `x[:n]` has `n` rows where we say `min(n, 512)`."""
    axis, end = axis_of(x, axis), None if isinstance(end, int) and end == _NO_END else end
    size, count = x.shape[axis], result.shape[axis]
    has_values = any(isinstance(bound, Variable) for bound in (start, end))
    if count is None or has_values or (isinstance(size, Dim) and type(count) is int and count != 1):
        return x[(*[slice(None)] * axis, slice(start, end, step))]
    first = dims.maximum(wrapped(start or 0, size), 0)
    return x if (count, step) == (size, 1) else slice_axis(x, axis, first, count, step)


@converts("select.int", "select_copy")
def select(x: Variable, axis: int, index: Size | Variable) -> Variable:
    axis = axis_of(x, axis)
    if isinstance(index, Variable):
        return x[(*[slice(None)] * axis, index)]
    part = slice_axis(x, axis, wrapped(index, x.shape[axis]), 1)
    return ops.reshape(part, replaced(x.shape, axis))


@converts("narrow.default", "narrow_copy")
def narrow(x: Variable, axis: int, start: Any, length: Size) -> Variable:
    if isinstance(start, Variable):
        return ops.index_select(x, axis, ops.arange(length) + start)
    return slice_axis(x, axis_of(x, axis), wrapped(start, x.shape[axis]), length)


@converts("cat", "concat", "concatenate")
def concat(tensors: Sequence[Variable], axis: int) -> Variable:
    """An empty vector joins tensors of any rank."""
    filled = [x for x in tensors if x.shape != (0,)]
    return ops.concat(filled, axis) if filled else ops.concat(tensors)


@converts(*_with_copy("unfold"))
def unfold(x: Variable, axis: int, size: int, step: int) -> Variable:
    return ops.unfold(x, axis, size, step) if x.ndim else ops.reshape(x, [1])[:size]


@converts("repeat_interleave.self_int")
def repeat_interleave(
    x: Variable, repeats: Size, axis: int | None, *, output_size: object
) -> Variable:
    return ops.repeat_interleave(x, repeats, axis)


def _padding(mode: str) -> Callable[..., Variable]:
    return lambda x, amounts: ops.pad(x, amounts, mode)


def _swapped(x: Variable, first: int, second: int) -> Variable:
    return ops.swapaxes(x, first, second) if x.ndim else x


convert_each(
    {
        "view_as reshape_as": lambda x, like: ops.reshape(x, like.shape),
        "flatten.using_ints": ops.flatten,
        "unflatten.int": ops.unflatten,
        "squeeze squeeze_copy": ops.squeeze,
        "unsqueeze unsqueeze_copy": ops.unsqueeze,
        "permute permute_copy": ops.transpose,
        "transpose transpose_copy swapaxes swapdims": _swapped,
        "t t_copy numpy_T": lambda x: ops.transpose(x),
        "mT mH adjoint": lambda x: _swapped(x, -2, -1),
        "movedim moveaxis": ops.movedim,
        "expand expand_copy broadcast_to": ops.expand,
        "expand_as": lambda x, like: ops.expand(x, like.shape),
        "broadcast_tensors": lambda tensors: ops.broadcast_tensors(*tensors),
        "diagonal.default diagonal_copy": ops.diagonal,
        "split split_copy unsafe_split split_with_sizes split_with_sizes_copy": ops.split,
        "chunk unsafe_chunk": ops.chunk,
        "unbind unbind_copy": ops.unbind,
        "stack": ops.stack,
        "flip": ops.flip,
        "roll": lambda x, shifts, axes: ops.roll(x, shifts, axes or None),
        "repeat tile": ops.tile,
        "pad": ops.pad,
        "constant_pad_nd": lambda x, amounts, value: ops.pad(x, amounts, value=value),
        "reflection_pad1d reflection_pad2d reflection_pad3d": _padding("reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": _padding("replicate"),
    }
)
