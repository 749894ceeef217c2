"""Looking up and writing rows of a table that the ranks divide, such as a vocabulary's."""

from __future__ import annotations

from .... import ops
from ....framework import Variable
from ....framework.context import current_block
from ....framework.lowering import neutral
from ....framework.types.dims import is_at_most
from ....framework.types.dtypes import computing_dtype
from ....ops.tensor.checks import check
from ....ops.tensor.indexed import IndexedOp, Scatter
from ....ops.tensor.views import pad_axis, reshape, slice_axis
from .placement import Split


def on_own_part(
    op: IndexedOp, split: Split, ranks: int, table: Variable, index: Variable, *updates: Variable
) -> Variable:
    """A lookup gives zeros for other ranks' rows, so the ranks' results add up."""
    axis, size, count = op.axis, op.inputs[0].shape[op.axis], table.shape[op.axis]
    message = f"the index {{value}} is out of range for axis {axis} of size {{0}}"
    index = check(index, (index >= 0) & (index < size), message, size)
    current_block().ops[-1].part_of = op.part_of
    at = index - split.part.start * split.inner
    is_own = (at >= 0) & (at < count)
    mask = reshape(is_own, is_own.shape + (1,) * (table.ndim - axis - 1) * op.whole)
    mode = op.mode if isinstance(op, Scatter) else "add"
    # Others go to row 0 with a neutral value, or else to a spare row.
    if needs_spare := mode == "replace" or not is_at_most(ranks, split.part.total):
        table = pad_axis(table, axis, 0, count + 1)
    at = ops.where(is_own, at, count if needs_spare else 0)
    if not updates:
        return ops.cast(ops.where(mask, op(table, at), 0), computing_dtype(table.dtype))
    (terms,) = updates
    if mode != "replace":
        terms = ops.where(mask, terms, ops.full((), neutral(mode, table.dtype), table.dtype))
    found = op(table, at, terms)
    return slice_axis(found, axis, 0, count) if needs_spare else found
