"""Computes `topk` by selection, which neither stores a row's keys nor sorts them all."""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir.builder import StageBuilder, sort_key
from ....compiler.ir.index import Index, Var
from ....compiler.ir.stages import Stage
from ....compiler.target import Claim
from ....framework.types.dims import product
from ....framework.types.dtypes import INT64
from ....framework.types.shapes import replaced
from ....ops.reduce.ordering import Topk
from ..codegen.sorting import Select


class Selection(Claim):
    name, op, place = "selection", Topk, "cpu"

    def refusal(self, op: Topk, fixed: Sequence[bool]) -> str | None:
        shape = op.outputs[0].shape
        return None if shape and 0 not in shape else "there is nothing to select"

    def lower(self, b: StageBuilder, op: Topk, x: Stage) -> list[Stage]:
        axis, shape = op.axis % len(x.shape), op.outputs[0].shape
        others = replaced(shape, axis, 1)
        loops = Select(Var(product(others)), Var(x.shape[axis]), Var(shape[axis]))
        at, row = list[Index](), loops.row.index
        for size in reversed(others):
            at, row = [row % size, *at], row // size
        order = b.empty(shape, INT64)
        key = sort_key(x[replaced(at, axis, loops.position.index)], op.largest)
        b.kernel(loops, {"key": key}, {"order": order[replaced(at, axis, loops.rank.index)]})
        values = b.compute(shape, lambda i: x[replaced(i, axis, b.index(order[i], x.shape[axis]))])
        return [values, order]
