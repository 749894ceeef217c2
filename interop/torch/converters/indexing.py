"""Reading and writing at positions that a tensor holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.types.dims import product
from ....framework.types.dtypes import BOOL, INT64, UINT8
from ....ops.tensor.creation import iota
from ....ops.tensor.indexed import Scatter
from ....ops.tensor.views import in_shape
from ..cells import written_through
from ..table import convert_each, converts
from .shapes import select

Indices = Sequence[Variable | None]


def _is_mask(index: Variable | None) -> bool:
    return index is not None and index.dtype in (BOOL, UINT8)


@converts("index.Tensor", "_unsafe_index")
def index(x: Variable, indices: Indices) -> Variable:
    return x[
        tuple(
            slice(None) if i is None else ops.cast(i, BOOL) if _is_mask(i) else i for i in indices
        )
    ]


@converts("index_put", "_unsafe_index_put")
def index_put(x: Variable, indices: Indices, values: Variable, accumulate: bool) -> Variable:
    given = [(axis, i) for axis, i in enumerate(indices) if i is not None]
    values = ops.cast(values, x.dtype)
    if len(given) == 1 and _is_mask(given[0][1]) and product(values.shape) == 1:  # x[mask] = 0
        axis, mask = given[0]
        mask, value = (
            ops.reshape(mask, [*mask.shape, *[1] * (x.ndim - axis - mask.ndim)]),
            ops.reshape(values, ()),
        )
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


@converts("scatter_reduce")
def scatter_reduce(
    x: Variable,
    axis: int,
    positions: Variable,
    source: Any,
    reduce: str,
    *,
    include_self: bool = True,
) -> Variable:
    if 0 in positions.shape:
        return x
    found = ops.scatter_reduce(
        _ranked(x), axis, _ranked(positions), _ranked(source), reduce, include_self=include_self
    )
    return in_shape(found, x.shape)


@converts("scatter")
def scatter(
    x: Variable, axis: int, positions: Variable, source: Any, *, reduce: str | None = None
) -> Variable:
    if reduce:
        return scatter_reduce(
            x, axis, positions, source, {"add": "sum", "multiply": "prod"}[reduce]
        )
    if 0 in positions.shape:
        return x
    return in_shape(ops.scatter(_ranked(x), axis, _ranked(positions), _ranked(source)), x.shape)


@converts("scatter_add")
def scatter_add(x: Variable, axis: int, positions: Variable, source: Variable) -> Variable:
    if 0 in positions.shape:
        return x
    return in_shape(ops.scatter_add(_ranked(x), axis, _ranked(positions), _ranked(source)), x.shape)


@converts("index_add")
def index_add(
    x: Variable, axis: int, positions: Variable, source: Variable, *, alpha: float
) -> Variable:
    return in_shape(
        ops.index_add(_ranked(x), axis, _ranked(positions), _ranked(source), alpha=alpha), x.shape
    )


@converts("index_copy")
def index_copy(x: Variable, axis: int, positions: Variable, source: Variable) -> Variable:
    scatter = Scatter(axis=axis, whole=True, mode="replace")
    return in_shape(
        scatter(_ranked(x), ops.cast(_ranked(positions), INT64), _ranked(source)), x.shape
    )


@converts("slice_scatter")
def slice_scatter(
    x: Variable, source: Variable, axis: int, start: Any, end: Any, step: int
) -> Variable:
    key = (*[slice(None)] * (axis % x.ndim), slice(start, end, step))
    return written_through(x, lambda base: base[key], source)


convert_each(
    {
        "select_scatter": lambda x, source, axis, at: written_through(
            x, lambda base: select(base, axis, at), source
        ),
        "nonzero": lambda x: ops.nonzero(x),
        "nonzero_numpy where.default": lambda x: ops.nonzero(x, as_tuple=True),
        "masked_select": ops.masked_select,
    }
)
