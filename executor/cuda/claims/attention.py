"""Computes attention without storing its scores: by cuDNN, or else by generated kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....compiler.ir.builder import StageBuilder
from ....compiler.ir.expr import Expr
from ....compiler.ir.index import ZERO, Var
from ....compiler.ir.loops import Strided
from ....compiler.ir.sizes import surely_at_most, typical
from ....compiler.ir.stages import Stage
from ....compiler.target import Claim
from ....framework.types.dims import Shape, product
from ....framework.types.dtypes import FLOAT32, DType, is_half
from ....ops.neural.attention import Attention, AttentionAdjoints, AttentionOp
from ....ops.tensor.views import indices_in
from ...attention import Heads
from ..codegen.attention import Attend, ForKeys, ForQueries
from ..codegen.neural import CudnnCall
from ..runtime.calls import Attending

FEWEST_QUERIES, MOST_FEATURES = 16, 128
# With fewer keys, products by cuBLAS are quicker although they store the scores.
FEWEST_KEYS, FEWEST_HALF_KEYS = 512, 2048
ALIGNMENT = 8  # of halves, for the tensor cores' loads


class CudnnAttention(Claim):
    """It skips the keys that `is_causal` hides, even where they hold infinities."""

    name, op, place = "cuDNN", Attention, "cuda"

    def refusal(self, op: AttentionOp, fixed: Sequence[bool]) -> str | None:
        (query, key, value), mask = op.inputs[:3], op.arguments(op.inputs)[3]
        features = query.shape[-1]
        if not is_half(query.dtype) or mask is not None or op.dropout_p:
            return "it is for halves, with no mask but the causal one, and no dropout"
        if query.ndim < 3 or key.shape != value.shape or key.shape[:-3] != query.shape[:-3]:
            return "it needs keys and values of one shape, for each example"
        if key.ndim != query.ndim or query.shape[-3] == 1 != key.shape[-3]:
            return "it needs as many heads of queries as of keys, or more"
        if features not in range(ALIGNMENT, MOST_FEATURES + 1, ALIGNMENT):
            return f"it needs a multiple of {ALIGNMENT} features, up to {MOST_FEATURES}"
        if not all(surely_at_most(FEWEST_QUERIES, x.shape[-2]) for x in (query, key)):
            return f"it needs {FEWEST_QUERIES} queries and keys"
        if op.is_causal and query.shape[-2] != key.shape[-2]:
            return "its causal mask must be square"
        is_plain = op.scale is None or 0 < op.scale < math.inf
        return None if is_plain else "its scale must be positive"

    def lower(self, b: StageBuilder, op: AttentionOp, *inputs: Stage) -> Stage | list[Stage]:
        known = dict[str, Stage](zip(("query", "key", "value"), inputs, strict=False))
        query = known["query"]
        shapes = {"out": query.shape, "log_total": (*query.shape[:-1], 1)}
        # The adjoints share it with the attention, if that is in the same plan.
        key = "cuDNN", *known.values(), op.scale, op.is_causal
        found = b.shared(key, lambda: _by_cudnn(b, op, known, shapes))
        if isinstance(op, Attention):
            return _view(b, found["out"])
        shapes = {f"for_{name}": x.shape for name, x in known.items()}
        adjoints = _by_cudnn(b, op, known | found | {"cotangent": inputs[-1]}, shapes)
        return [_view(b, x) for x in adjoints.values()]


class CudnnAdjoints(CudnnAttention):
    op = AttentionAdjoints


def _view(b: StageBuilder, x: Stage) -> Stage:
    return b.compute(x.shape, x.__getitem__)


def _by_cudnn(
    b: StageBuilder, op: AttentionOp, given: dict[str, Stage], wanted: dict[str, Shape]
) -> dict[str, Stage]:
    """Results have each token's heads side by side, as the next product wants them."""
    (*batch, heads, queries, features), dtype = given["query"].shape, given["query"].dtype
    shapes = {name: x.shape for name, x in given.items()} | wanted
    axes = {name: tuple(map(Var, (product(batch), *x[-3:]))) for name, x in shapes.items()}
    orders = {name: (n, t, h, f) for name, (n, h, t, f) in axes.items()} | {
        "log_total": axes["log_total"]
    }

    def element(name: str, x: Stage) -> Expr:
        n, *rest = (var.index for var in axes[name])
        return x[[*indices_in(n, tuple(batch)), *rest]]

    def empty(name: str) -> Stage:
        *outer, h, t, f = range(len(wanted[name]))
        if name == "log_total":
            return b.empty(wanted[name], FLOAT32)
        return b.empty(wanted[name], dtype, order=(*outer, t, h, f))

    results = {name: empty(name) for name in wanted}
    operation = Attending(op.scale or 1 / math.sqrt(typical(features)), op.is_causal)
    extents = product(batch) * heads, queries, given["key"].shape[-2], features
    work = (10 if "cotangent" in given else 4) * product(extents)
    call = CudnnCall(operation, axes, orders, extents, work)
    strided = {name: Strided(orders[name], ALIGNMENT) for name in given if name != "log_total"}
    operands, places = (
        {name: element(name, x) for name, x in side.items()} for side in (given, results)
    )
    b.kernel(call, operands, places, strided)
    return results


class TiledAttention(Claim):
    name, op, place = "tiles", Attention, "cuda"

    def refusal(self, op: AttentionOp, fixed: Sequence[bool]) -> str | None:
        query, key, value = op.inputs[:3]
        fewest = FEWEST_HALF_KEYS if is_half(query.dtype) else FEWEST_KEYS
        if not is_half(query.dtype) and query.dtype != FLOAT32:
            return "it is for float32 and halves"
        if not all(x.shape[-1] in range(1, MOST_FEATURES + 1) for x in (key, value)):
            return f"it needs a fixed number of features, up to {MOST_FEATURES}"
        if typical(query.shape[-2]) < FEWEST_QUERIES or surely_at_most(key.shape[-2], fewest - 1):
            return f"it needs {FEWEST_QUERIES} queries and {fewest} keys"
        return "an input is empty" if any(0 in x.shape for x in op.inputs) else None

    def lower(self, b: StageBuilder, op: AttentionOp, *inputs: Stage) -> Stage | list[Stage]:
        query, key, value = (_as(b, x, FLOAT32) for x in inputs[:3])
        if not isinstance(op, AttentionAdjoints):
            heads = _Heads(b, op, op.outputs[0].shape[:-2], query, key, value, inputs[3])
            return _as(b, heads.forward()["out"], op.outputs[0].dtype)
        g = _as(b, inputs[4], FLOAT32)
        found = _Heads(b, op, g.shape[:-2], query, key, value, inputs[3]).adjoints(g, op.of_mask)
        return [_as(b, x, like.dtype) for x, like in zip(found, op.outputs, strict=True)]


class TiledAdjoints(TiledAttention):
    op = AttentionAdjoints


def _as(b: StageBuilder, x: Stage, dtype: DType) -> Stage:
    return b.shared(("cast", x, dtype), lambda: b.converted(x, dtype))


class _Heads(Heads):
    attend = Attend

    def adjoint_parts(self, operands: dict[str, Expr], of_mask: bool) -> dict[str, Stage]:
        loops = self._loops
        sides = {
            "for_query": (loops.query, loops.feature),
            "for_key": (loops.key, loops.feature),
            "for_value": (loops.key, loops.value_feature),
        } | ({"for_bias": (loops.query, loops.key)} if of_mask else {})
        found = {name: self._empty(1, x.extent, y.extent) for name, (x, y) in sides.items()}
        for kernel in (ForQueries(**vars(loops)), ForKeys(**vars(loops))):
            own = {name: pair for name, pair in sides.items() if pair[0] is kernel.sides[0]}
            results = {
                name: self._at(found[name], ZERO, x.index, y.index) for name, (x, y) in own.items()
            }
            self._b.kernel(kernel, operands, results)
        return found
