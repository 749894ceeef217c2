"""Computes long running sums and products in parallel.

The axis is cut into pieces. The running result of their totals gives each piece its start, with
which each element then combines the few before it in its piece.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....compiler.ir import expr
from ....compiler.ir.builder import StageBuilder
from ....compiler.ir.expr import Expr, apply, cast
from ....compiler.ir.index import Index
from ....compiler.ir.sizes import typical
from ....compiler.ir.stages import Stage
from ....compiler.ir.terms import absolute, less
from ....compiler.target import Claim
from ....framework.lowering import Combiner, Indices
from ....framework.types.dims import ceil_divide, product
from ....framework.types.dtypes import FLOAT64, is_float
from ....framework.types.shapes import replaced
from ....ops.reduce.cumulative import Cumprod, Cumsum, CumulativeOp

PIECE, SHORT = 8, 32
ENOUGH_THREADS = 1 << 16


class ParallelSum(Claim):
    name, op, place = "pieces", Cumsum, "cuda"

    def refusal(self, op: CumulativeOp, fixed: Sequence[bool]) -> str | None:
        shape = op.inputs[0].shape
        if typical(shape[op.axis]) <= SHORT or 0 in shape:
            return "its rows are short"
        has_columns = typical(product(shape[op.axis + 1 :])) >= SHORT
        is_wide = has_columns and typical(product(replaced(shape, op.axis))) >= ENOUGH_THREADS
        return "each of its many columns can have a thread" if is_wide else None

    def lower(self, b: StageBuilder, op: CumulativeOp, x: Stage) -> Stage:
        return _running(b, op.combiner, x, op.axis)


class ParallelProduct(ParallelSum):
    """A piece may overflow where the whole does not, as after a zero. That fails the run."""

    op, retries = Cumprod, True

    def refusal(self, op: CumulativeOp, fixed: Sequence[bool]) -> str | None:
        if op.inputs[0].dtype == FLOAT64:
            return "in float64 a piece could underflow unnoticed"
        return super().refusal(op, fixed)

    def lower(self, b: StageBuilder, op: CumulativeOp, x: Stage) -> Stage:
        found = super().lower(b, op, x)
        if not is_float(x.dtype):
            return found
        return b.checked(found, lambda i: less(absolute(found[i]), math.inf))


def _running(b: StageBuilder, combiner: Combiner, x: Stage, axis: int) -> Stage:
    length, dtype = x.shape[axis], FLOAT64 if is_float(x.dtype) else x.dtype
    x = x if x.is_view or x.buffer else b.copy(x)  # Each element is read several times.
    if typical(length) <= SHORT:
        return b.cumulate(combiner, x, axis)
    nothing = expr.neutral(combiner, dtype)

    def term(i: Indices, at: Index, *bounds: tuple[Index, int]) -> Expr:
        return b.within([(at, length), *bounds], cast(x[replaced(i, axis, at)], dtype), nothing)

    pieces = replaced(x.shape, axis, ceil_divide(length, PIECE))
    totals = b.reduce(combiner, pieces, (PIECE,), lambda i, k: term(i, i[axis] * PIECE + k[0]))
    ends = _running(b, combiner, totals, axis)

    def element(i: Indices) -> Expr:
        piece, place = i[axis] // PIECE, i[axis] % PIECE
        total = b.within([(piece - 1, pieces[axis])], ends[replaced(i, axis, piece - 1)], nothing)
        for step in range(PIECE):
            total = apply(combiner, total, term(i, piece * PIECE + step, (place - step, PIECE)))
        return cast(total, x.dtype)

    return b.compute(x.shape, element)
