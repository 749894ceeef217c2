"""Computes attention and its adjoints by kernels that never hold the scores."""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir.builder import StageBuilder
from ....compiler.ir.expr import Expr
from ....compiler.ir.index import ZERO, Var
from ....compiler.ir.sizes import surely_at_most, typical
from ....compiler.ir.stages import Stage
from ....compiler.target import Claim
from ....framework.types import dims
from ....framework.types.dims import ceil_divide
from ....framework.types.dtypes import FLOAT32
from ....ops.neural.attention import Attention, AttentionAdjoints, AttentionOp
from ...attention import Heads
from ..codegen.attention.backward import AttendAdjoints
from ..codegen.attention.forward import Attend
from ..codegen.products.strips import ROWS

FEWEST_QUERIES = 8  # Fewer do not pay for packing the keys.
FEWEST_KEYS = 192  # With fewer, storing the scores is quicker than computing them twice.
FEWEST_FEATURES, MOST_FEATURES = 8, 512
ENOUGH_CHUNKS = 8


def _refusal(op: AttentionOp) -> str | None:
    query, key, value = op.inputs[:3]
    if query.dtype != FLOAT32:
        return "it is for float32"
    if not all(
        type(x) is int and FEWEST_FEATURES <= x <= MOST_FEATURES
        for x in (key.shape[-1], value.shape[-1])
    ):
        return f"it needs a fixed number of features, from {FEWEST_FEATURES} to {MOST_FEATURES}"
    if typical(query.shape[-2]) < FEWEST_QUERIES:
        return f"it needs {FEWEST_QUERIES} queries"
    if surely_at_most(key.shape[-2], FEWEST_KEYS - 1):
        return f"it needs {FEWEST_KEYS} keys"
    return "an input is empty" if any(0 in x.shape for x in op.inputs) else None


class TiledAttention(Claim):
    name, op, place = "tiles", Attention, "cpu"

    def refusal(self, op: Attention, fixed: Sequence[bool]) -> str | None:
        return _refusal(op)

    def lower(self, b: StageBuilder, op: Attention, *inputs: Stage) -> Stage:
        return _Heads(b, op, op.outputs[0].shape[:-2], *inputs).forward()["out"]


class TiledAdjoints(Claim):
    name, op, place = "tiles", AttentionAdjoints, "cpu"

    def refusal(self, op: AttentionAdjoints, fixed: Sequence[bool]) -> str | None:
        return _refusal(op)

    def lower(self, b: StageBuilder, op: AttentionAdjoints, *inputs: Stage) -> list[Stage]:
        *operands, g = inputs
        return _Heads(b, op, g.shape[:-2], *operands).adjoints(g, op.of_mask)


class _Heads(Heads):
    attend = Attend

    def adjoint_parts(self, operands: dict[str, Expr], of_mask: bool) -> dict[str, Stage]:
        b, loops = self._b, self._loops
        query, key = loops.query.index, loops.key.index
        wanted = ceil_divide(ENOUGH_CHUNKS, dims.maximum(loops.group.extent, 1))
        blocks = dims.maximum(loops.query.extent // AttendAdjoints.most_queries, 1)
        part = Var(dims.minimum(wanted, blocks))
        found = {"for_query": self._empty(1, loops.query.extent, loops.feature.extent)}
        results = {"for_query": self._at(found["for_query"], ZERO, query, loops.feature.index)}
        for name, feature in (("for_key", loops.feature), ("for_value", loops.value_feature)):
            width = b.target.panel_width(FLOAT32, feature.extent)
            columns = ceil_divide(feature.extent, width) * width
            found[name] = self._empty(part.extent, loops.key.extent + ROWS, columns)
            results[name] = self._at(found[name], part.index, ZERO, ZERO)
        if of_mask:
            found["for_bias"] = self._empty(1, loops.query.extent, loops.key.extent)
            results["for_bias"] = self._at(found["for_bias"], ZERO, query, key)
        b.kernel(AttendAdjoints(**vars(loops), part=part), operands, results)
        return found
