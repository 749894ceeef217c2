"""Reading and writing at positions that a tensor holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.errors import ArgumentError
from ....framework.types.dims import Size, product
from ....framework.types.dtypes import BOOL, INT64, UINT8
from ....ops.tensor.checks import bind_dim, check
from ....ops.tensor.creation import iota
from ....ops.tensor.indexed import Scatter
from ....ops.tensor.views import along, in_shape, slice_axis
from ..cells import unrecorded, written_through
from ..table import convert_each, converts
from .shapes import select

Indices = Sequence[Variable | None]


def _is_mask(index: Variable | None) -> bool:
    return index is not None and index.dtype in (BOOL, UINT8)


def _key(index: Variable | None) -> Variable | slice:
    if index is None:
        return slice(None)
    return ops.cast(index, BOOL) if _is_mask(index) else index


@converts("index.Tensor", "_unsafe_index")
def index(x: Variable, indices: Indices) -> Variable:
    return x[tuple(map(_key, indices))]


@converts("index_put", "_unsafe_index_put")
def index_put(x: Variable, indices: Indices, values: Variable, accumulate: bool) -> Variable:
    given = [(axis, i) for axis, i in enumerate(indices) if i is not None]
    values = ops.cast(values, x.dtype)
    if len(given) == 1 and _is_mask(given[0][1]) and product(values.shape) == 1:  # x[mask] = 0
        axis, mask = given[0]
        mask = ops.reshape(mask, [*mask.shape, *[1] * (x.ndim - axis - mask.ndim)])
        value = ops.reshape(values, ())
        return ops.where(ops.cast(mask, BOOL), x + value if accumulate else value, x)
    # The axes after the last index stay whole, so that rows are written as rows.
    used = sum(i.ndim if i is not None and _is_mask(i) else 1 for i in indices)
    head, rest = x.shape[:used], x.shape[used:]
    rows = index(ops.reshape(iota(product(head)), head), indices)
    shape = (*rows.shape, *rest)
    values = ops.expand(in_shape(values, values.shape[max(values.ndim - len(shape), 0) :]), shape)
    scatter = Scatter(axis=0, whole=True, mode="add" if accumulate else "replace")
    return in_shape(scatter(in_shape(x, (product(head), *rest)), rows, values), x.shape)


def _ranked(x: Any) -> Any:
    """PyTorch indexes a 0-d tensor as one of one element."""
    return ops.reshape(x, [1]) if isinstance(x, Variable) and not x.ndim else x


@converts("gather")
def gather(x: Variable, axis: int, positions: Variable) -> Variable:
    if 0 in positions.shape:
        return ops.zeros(positions.shape, x.dtype)
    return in_shape(ops.gather(_ranked(x), axis, _ranked(positions)), positions.shape)


@converts("index_select")
def index_select(x: Variable, axis: int, positions: Variable) -> Variable:
    found = ops.index_select(_ranked(x), axis, _ranked(positions))
    return found if x.ndim else ops.reshape(found, ())


def _scattered(
    scatter: Callable[..., Variable], x: Variable, axis: int, positions: Variable, source: Any
) -> Variable:
    if 0 in positions.shape:
        return x
    return in_shape(scatter(_ranked(x), axis, _ranked(positions), _ranked(source)), x.shape)


@converts("scatter_reduce")
def scatter_reduce(
    x: Variable, axis: int, positions: Variable, source: Any, reduce: str, *, include_self: bool
) -> Variable:
    reducing = partial(ops.scatter_reduce, reduce=reduce, include_self=include_self)
    return _scattered(reducing, x, axis, positions, source)


@converts("scatter")
def scatter(
    x: Variable, axis: int, positions: Variable, source: Any, *, reduce: str | None = None
) -> Variable:
    if reduce is None:
        return _scattered(ops.scatter, x, axis, positions, source)
    reduce = {"add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(x, axis, positions, source, reduce, include_self=True)


@converts("index_add")
def index_add(
    x: Variable, axis: int, positions: Variable, source: Variable, *, alpha: float
) -> Variable:
    return _scattered(partial(ops.index_add, alpha=alpha), x, axis, positions, source)


@converts("index_reduce")
def index_reduce(
    x: Variable, axis: int, positions: Variable, source: Any, reduce: str, *, include_self: bool
) -> Variable:
    source = _ranked(source)
    spread = ops.expand(along(_ranked(positions), source, axis % source.ndim), source.shape)
    return scatter_reduce(x, axis, spread, source, reduce, include_self=include_self)


@converts("index_copy")
def index_copy(x: Variable, axis: int, positions: Variable, source: Variable) -> Variable:
    scatter = Scatter(axis=axis, whole=True, mode="replace")
    found = scatter(_ranked(x), ops.cast(_ranked(positions), INT64), _ranked(source))
    return in_shape(found, x.shape)


@converts("take")
def take(x: Variable, positions: Variable) -> Variable:
    return ops.flatten(x)[positions]


@converts("put")
def put(x: Variable, positions: Variable, source: Variable, accumulate: bool) -> Variable:
    found = index_put(ops.flatten(x), [ops.flatten(positions)], ops.flatten(source), accumulate)
    return in_shape(found, x.shape)


@converts("masked_scatter")
def masked_scatter(x: Variable, mask: Variable, source: Variable) -> Variable:
    """Unmasked elements read a zero that is put before the source, which may be empty."""
    x, mask = ops.broadcast_tensors(x, mask)
    counts = ops.reshape(ops.cumsum(ops.flatten(mask), 0), mask.shape)
    padded = ops.pad(ops.flatten(source), [1, 0])
    return ops.where(mask, ops.index_select(padded, 0, ops.where(mask, counts, 0)), x)


@converts("max_unpool2d")
def max_unpool(x: Variable, positions: Variable, sizes: Sequence[Size]) -> Variable:
    """Where windows overlap, the copies of a maximum all get its gradient."""
    leading = x.shape[: -len(sizes)]
    values, positions = (ops.flatten(part, len(leading)) for part in (x, positions))
    blank = ops.zeros([*leading, product(sizes)], x.dtype)
    added, written = (put(blank, -1, positions, values) for put in (ops.scatter_add, ops.scatter))
    return ops.reshape(unrecorded(added, written), [*leading, *sizes])


@converts("repeat_interleave.Tensor")
def repeated_positions(repeats: Variable, *, output_size: Size | None) -> Variable:
    """0, 1, 2 and so on, each as often as `repeats` says."""
    repeats = check(repeats, repeats >= 0, "repeat_interleave cannot repeat {value} times")
    total, ends = ops.sum(repeats), ops.cumsum(repeats, 0)
    if output_size is None:
        output_size = bind_dim(total, "repeats")
    else:
        message = "the repeats do not add up to the output_size {0}"
        ends = check(ends, total == output_size, message, output_size)
    steps = ops.scatter_add(ops.zeros([output_size + 1], INT64), 0, ends, 1)
    return ops.cumsum(slice_axis(steps, 0, 0, output_size), 0)


@converts("embedding_bag")
def embedding_bag(
    weight: Variable,
    ids: Variable,
    offsets: Variable,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Variable | None,
    has_last_offset: bool,
    padding: int | None = None,
) -> list[Variable | None]:
    if by_frequency:
        raise ArgumentError("its argument scale_grad_by_freq is not supported")
    bags = ops.embedding_bag(
        ids,
        weight,
        offsets,
        mode=("sum", "mean", "max")[mode],
        per_sample_weights=factors,
        include_last_offset=has_last_offset,
        padding_idx=padding,
    )
    return [bags, None, None, None]


@converts("_embedding_bag", "_embedding_bag_forward_only")
def lowered_embedding_bag(*arguments: Any) -> list[Variable | None]:
    """Here a negative `padding_idx` means none."""
    *others, padding = arguments
    return embedding_bag(*others, padding=None if padding < 0 else padding)


@converts("embedding_renorm")
def embedding_renorm(weight: Variable, ids: Variable, limit: float, p: float) -> Variable:
    """Shortens the rows that are looked up and longer than `limit`."""
    is_used = index_put(ops.zeros(weight.shape[:1], BOOL), [ids], ops.ones((), BOOL), False)
    lengths = ops.norm(weight, p, 1, keepdims=True)
    is_long = ops.unsqueeze(is_used, 1) & (lengths > limit)
    return ops.where(is_long, weight * (limit / (lengths + 1e-7)), weight)


def _writing(view: Callable[..., Variable]) -> Callable[..., Variable]:
    """The op that writes a source into such a view of a copy."""
    return lambda x, source, *place: written_through(x, lambda base: view(base, *place), source)


def _sliced(x: Variable, axis: int, start: Any, end: Any, step: int) -> Variable:
    return x[(*[slice(None)] * (axis % x.ndim), slice(start, end, step))]


convert_each(
    {
        "scatter_add": partial(_scattered, ops.scatter_add),
        "slice_scatter": _writing(_sliced),
        "select_scatter": _writing(select),
        "diagonal_scatter": _writing(ops.diagonal),
        "max_unpool3d": lambda x, positions, sizes, *window: max_unpool(x, positions, sizes),
        "nonzero": lambda x: ops.nonzero(x),
        "nonzero_numpy where.default": lambda x: ops.nonzero(x, as_tuple=True),
        "masked_select": ops.masked_select,
    }
)
