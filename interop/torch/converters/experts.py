"""What a mixture of experts needs: counting each expert's rows, and a product for each."""

from __future__ import annotations

from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.errors import ArgumentError
from ....framework.types import dims
from ....framework.types.dtypes import INT64
from ..table import converts


@converts("histc")
def histogram(x: Variable, bins: int, low: Any, high: Any) -> Variable:
    """Equal bounds stand for those of the data."""
    x = ops.stop_gradient(ops.flatten(x))
    if low == high:
        low, high = ops.min(x), ops.max(x)
        low, high = low - ops.cast(low == high, x.dtype), high + ops.cast(low == high, x.dtype)
    inside = (x >= low) & (x <= high)
    positions = ops.cast(ops.where(inside, (x - low) * bins / (high - low), 0), INT64)
    counts = ops.zeros([bins], INT64)
    return ops.index_add(counts, 0, ops.minimum(positions, bins - 1), ops.cast(inside, INT64))


@converts("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_product(x: Variable, weights: Variable, ends: Variable | None) -> Variable:
    """Group i is the rows from `ends[i - 1]` up to `ends[i]`. Those after the last give zeros.

    Each group is cut into blocks as high as the average group, and its last block is padded. That
    gives at most two blocks for each group on average, whatever the routing. So one batched product
    of fixed shape serves, with at most about twice the arithmetic.
    """
    if ends is None:
        return ops.matmul(x, weights)
    if (x.ndim, weights.ndim) != (2, 3):
        raise ArgumentError("only the rows of a matrix can be grouped")
    rows, groups = x.shape[0], weights.shape[0]
    height, blocks = dims.ceil_divide(rows, groups), dims.minimum(rows, 2 * groups)

    ends = ops.cast(ends, INT64)
    starts = ops.pad(ends[:-1], [1, 0])
    counts = (ends - starts + height - 1) // height
    block_ends = ops.cumsum(counts, 0)
    shifts = (block_ends - counts) * height - starts  # how far the padding moves each group down

    owners = _group_of(ops.arange(blocks), block_ends)
    slots = ops.reshape(ops.arange(blocks * height), (blocks, height))
    sources = slots - ops.unsqueeze(shifts[owners], 1)
    padded = _rows_at(x, sources, sources < ops.unsqueeze(ends[owners], 1))
    products = ops.flatten(ops.matmul(padded, weights[owners]), 0, 1)

    row = ops.arange(rows)
    return _rows_at(products, row + shifts[_group_of(row, ends)], row < ends[-1])


def _group_of(positions: Variable, ends: Variable) -> Variable:
    return ops.sum(ops.unsqueeze(positions, 1) >= ends[:-1], 1)


def _rows_at(x: Variable, positions: Variable, valid: Variable) -> Variable:
    return ops.where(ops.unsqueeze(valid, -1), x[ops.where(valid, positions, 0)], 0)
