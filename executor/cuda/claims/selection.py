"""Finds the top k of a long row without sorting it.

The row is cut into groups. Its best k elements all lie in the k groups with the best leaders, so
only the leaders are sorted, and then those groups.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ....compiler.ir.builder import StageBuilder, sort_key
from ....compiler.ir.expr import Expr
from ....compiler.ir.index import Index
from ....compiler.ir.sizes import surely_at_most, typical
from ....compiler.ir.stages import Stage
from ....compiler.target import Claim
from ....framework.lowering import Indices
from ....framework.types.dims import ceil_divide
from ....framework.types.dtypes import INT64
from ....framework.types.shapes import replaced
from ....ops.reduce.ordering import Topk

SMALLEST_GROUP = 8


def _group_size(op: Topk) -> int:
    """It makes about as many leaders as members of the chosen groups."""
    length = typical(op.inputs[0].shape[op.axis])
    return 1 << math.isqrt(length // max(typical(op.k), 1)).bit_length() >> 1


class TopkByGroups(Claim):
    name, op, place = "groups", Topk, "cuda"

    def refusal(self, op: Topk, fixed: Sequence[bool]) -> str | None:
        shape = op.inputs[0].shape
        if not shape or 0 in op.outputs[0].shape:
            return "there may be nothing to select"
        size = _group_size(op)
        is_long = size >= SMALLEST_GROUP and surely_at_most(op.k * size, shape[op.axis])
        return None if is_long else "k is not small beside the row"

    def lower(self, b: StageBuilder, op: Topk, x: Stage) -> list[Stage]:
        axis, size, count = op.axis % len(x.shape), _group_size(op), op.k
        length, others = x.shape[axis], replaced(x.shape, axis)
        groups, last = ceil_divide(length, size), b.number(np.iinfo(INT64).max, INT64)

        def at(i: Indices, position: Index) -> Indices:
            return (*i[:axis], position, *i[axis:-1])

        def key(i: Indices, position: Index) -> Expr:
            return b.within([(position, length)], sort_key(x[at(i, position)], op.largest), last)

        leaders = b.reduce(
            "minimum", (*others, groups), (size,), lambda i, k: key(i, i[-1] * size + k[0])
        )
        ranked = b.argsort(leaders, False)
        best = b.compute((*others, count), ranked.__getitem__)
        in_order = b.argsort(best, False)  # so that equal elements keep theirs

        def member(i: Indices, number: Index) -> Index:
            rank = b.index(in_order[(*i[:-1], number // size)], count)
            return b.index(best[(*i[:-1], rank)], groups) * size + number % size

        members = b.compute((*others, count * size), lambda i: key(i, member(i, i[-1])))
        chosen = b.argsort(members, False)

        def position(i: Indices) -> Expr:
            own = (*replaced(i, axis), i[axis])
            return b.position(member(own, b.index(chosen[own], count * size)))

        order = b.compute(op.outputs[0].shape, position)
        values = b.compute(order.shape, lambda i: x[replaced(i, axis, b.index(order[i], length))])
        return [values, order]
