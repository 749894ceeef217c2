"""Computes attention over a cache by kernels that read only its filled part."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....compiler.ir.builder import StageBuilder
from ....compiler.ir.expr import apply, cast, number, position, widened
from ....compiler.ir.index import Var
from ....compiler.ir.sizes import surely_at_most, typical
from ....compiler.ir.stages import Stage
from ....compiler.ir.terms import absolute, add, both, less, multiply
from ....compiler.target import Claim
from ....framework.types.dtypes import FLOAT32, INT32, INT64, computing_dtype
from ....ops.language.cache import CachedAttention
from ....ops.tensor.views import indices_in
from ..codegen.attention.forward import Attend
from ..codegen.attention.single import AttendSingly
from .attention import FEWEST_FEATURES, FEWEST_QUERIES, MOST_FEATURES


class FilledPart(Claim):
    """A query skips the values that later ones see. If one is not finite, that fails the run."""

    name, op, place = "filled part", CachedAttention, "cpu"
    retries = True

    def refusal(self, op: CachedAttention, fixed: Sequence[bool]) -> str | None:
        query, keys, values, _ = op.inputs
        if computing_dtype(query.dtype) != FLOAT32:
            return "it is for float32 and halves"
        if not all(type(size) is int for x in (keys, values) for size in x.shape[1:]):
            return "it needs a cache of a fixed size"
        return "an input is empty" if any(0 in x.shape for x in op.inputs) else None

    def lower(
        self,
        b: StageBuilder,
        op: CachedAttention,
        query: Stage,
        keys: Stage,
        values: Stage,
        positions: Stage,
    ) -> Stage:
        (batch, heads, length, features), (_, groups, capacity, width) = query.shape, values.shape
        in_tiles = typical(length) >= FEWEST_QUERIES and all(
            FEWEST_FEATURES <= typical(size) <= MOST_FEATURES for size in (features, width)
        )
        sizes = batch * heads, length, capacity, features, width
        loops = (Attend if in_tiles else AttendSingly)(*map(Var, sizes))
        (example, head), token = indices_in(loops.group.index, (batch, heads)), loops.query.index
        row, key = (example, head, token), (example, head // (heads // groups), loops.key.index)
        zero, end = number(0, INT64), b.position(capacity)
        last = b.checked(
            positions,
            lambda i: both(apply("less_equal", zero, positions[i]), less(positions[i], end)),
        )[example, token]
        scale = 1 / math.sqrt(typical(features)) if op.scale is None else op.scale
        operands = {
            "query": multiply(widened(query[(*row, loops.feature.index)]), scale),
            "key": widened(keys[(*key, loops.feature.index)]),
            "value": widened(values[(*key, loops.value_feature.index)]),
            "last": add(last, 1),
        }
        out = b.empty(op.outputs[0].shape, FLOAT32, order=(0, 2, 1, 3))
        results = {"out": out[(*row, loops.value_feature.index)]}
        if in_tiles:
            visible = apply("less_equal", cast(position(key[2]), INT32), cast(last, INT32))
            operands |= {"first": zero, "visible": visible}
            results |= {name: b.empty(out.shape[:3], FLOAT32)[row] for name in ("shift", "share")}
        b.kernel(loops, operands, results)
        if not surely_at_most(length, 1):
            out = b.checked(whole := out, lambda i: less(absolute(whole[i]), math.inf))
        return b.compute(out.shape, lambda i: cast(out[i], query.dtype))
