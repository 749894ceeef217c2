"""Computes `topk` and medians by selection, which does not sort whole rows."""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir.builder import StageBuilder, sort_key
from ....compiler.ir.expr import Expr, apply, cast, number
from ....compiler.ir.index import Var
from ....compiler.ir.sizes import surely_at_most
from ....compiler.ir.stages import Stage
from ....compiler.ir.terms import equal, less, shift_right, subtract, where
from ....compiler.target import Claim
from ....framework.lowering import Indices
from ....framework.types.dims import Size, product
from ....framework.types.dtypes import INT64
from ....framework.types.shapes import replaced
from ....ops.reduce.ordering import Topk
from ....ops.reduce.quantiles import Median, MedianOfAll
from ....ops.tensor.views import indices_in, reshaped
from ..codegen.sorting import Select

NOTHING = "there may be nothing to select"


class TopkBySelection(Claim):
    name, op, place = "selection", Topk, "cpu"

    def refusal(self, op: Topk, fixed: Sequence[bool]) -> str | None:
        shape = op.outputs[0].shape
        return None if shape and 0 not in shape else NOTHING

    def lower(self, b: StageBuilder, op: Topk, x: Stage) -> list[Stage]:
        axis = op.axis % len(x.shape)
        return _selected(b, x, axis, op.outputs[0].shape[axis], op.largest)


class MedianBySelection(Claim):
    name, op, place = "selection", Median, "cpu"

    def refusal(self, op: Median, fixed: Sequence[bool]) -> str | None:
        shape = op.inputs[0].shape
        return None if shape and 0 not in shape and op.axis is not None else NOTHING

    def lower(self, b: StageBuilder, op: Median, x: Stage) -> list[Stage]:
        assert op.axis is not None
        found = _median(b, x, op.axis % len(x.shape), op.skip_nan)
        return [reshaped(b, y, op.outputs[0].shape) for y in found]


class MedianOfAllBySelection(Claim):
    name, op, place = "selection", MedianOfAll, "cpu"

    def refusal(self, op: MedianOfAll, fixed: Sequence[bool]) -> str | None:
        return None if surely_at_most(1, product(op.inputs[0].shape)) else NOTHING

    def lower(self, b: StageBuilder, op: MedianOfAll, x: Stage) -> Stage:
        value, _ = _median(b, reshaped(b, x, (x.size,)), 0, op.skip_nan)
        return reshaped(b, value, op.outputs[0].shape)


def _median(b: StageBuilder, x: Stage, axis: int, skips_nan: bool) -> list[Stage]:
    def is_number(i: Indices, k: Indices) -> Expr:
        element = x[replaced(i, axis, *k)]
        return cast(equal(element, element), INT64)

    numbers = b.reduce("add", replaced(x.shape, axis, 1), (x.shape[axis],), is_number)

    def rank(i: Indices) -> Expr:
        """NaNs come last, so the first of them has the rank `numbers`."""
        middle = shift_right(apply("maximum", subtract(numbers[i], 1), number(0, INT64)), 1)
        has_nan = less(numbers[i], b.position(x.shape[axis]))
        return middle if skips_nan else where(has_nan, numbers[i], middle)

    return _selected(b, x, axis, 1, ranks=b.compute(numbers.shape, rank))


def _selected(
    b: StageBuilder,
    x: Stage,
    axis: int,
    count: Size,
    largest: bool = False,
    ranks: Stage | None = None,
) -> list[Stage]:
    """The values and their positions."""
    others, shape = replaced(x.shape, axis, 1), replaced(x.shape, axis, count)
    loops = Select(Var(product(others)), Var(x.shape[axis]), Var(count))
    at, order = indices_in(loops.row.index, others), b.empty(shape, INT64)
    key = sort_key(x[replaced(at, axis, loops.position.index)], largest)
    operands = {"key": key, "rank": ranks[at]} if ranks else {"key": key}
    b.kernel(loops, operands, {"order": order[replaced(at, axis, loops.rank.index)]})
    values = b.compute(shape, lambda i: x[replaced(i, axis, b.index(order[i], x.shape[axis]))])
    return [values, order]
