"""Layer, RMS and group norms, and the sums that are fused in before them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..... import ops
from .....framework.errors import ArgumentError, ShapeError
from .....framework.types.dtypes import FLOAT32, INT32, computing_dtype, promote
from .....framework.types.shapes import as_axis
from .....framework.variable import Variable
from .....ops.tensor.creation import iota
from ...importer.contributed import contributed
from ...importer.node import Node
from ...importer.reading import dtype_of
from ..neural.norms import layer_norm
from .fused import plus

_NORM: dict[str, Any] = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_GROUPS: dict[str, Any] = {"groups": int, "activation": int, "channels_last": 1, "epsilon": 1e-5}
_SKIP_OUTPUTS = "output mean:U? inv_std_var:U? input_skip_bias_sum?"


def _wide(x: Variable) -> Variable:
    return ops.cast(x, computing_dtype(x.dtype))


def _wide_sum(x: Variable, *terms: Variable | None) -> Variable:
    """A sum of halves is normalized before it is rounded, as it may not fit their range."""
    return plus(wide := _wide(x), *_like(wide, *terms))


def _like(x: Variable, *vectors: Variable | None) -> list[Any]:
    return [None if vector is None else ops.cast(vector, x.dtype) for vector in vectors]


def _inverse_rms(node: Node, x: Variable, axis: int = -1) -> Variable:
    axes = range(as_axis(axis, x.ndim), x.ndim)
    return ops.rsqrt(ops.mean(ops.square(_wide(x)), axes, keepdims=True) + node["epsilon"])


@contributed("LayerNormalization", "X Scale:V B:V? -> Y:V Mean:U? InvStdDev:U?", domain="", **_NORM)
def early_layer_norm(
    node: Node, x: Variable, weight: Variable, bias: Variable | None
) -> Sequence[Variable]:
    """Before opset 17. The result has the weight's type, which need not be the input's."""
    x = ops.cast(x, promote(x.dtype, weight.dtype))
    y, *statistics = layer_norm(node, x, *_like(x, weight, bias))
    return [ops.cast(y, weight.dtype), *statistics]


@contributed("SimplifiedLayerNormalization", "X scale:V -> Y:V inv_std_var:U?", domain="", **_NORM)
def rms_norm(node: Node, x: Variable, weight: Variable) -> Sequence[Variable]:
    shape = x.shape[as_axis(node["axis"], x.ndim) :]
    x = ops.cast(x, promote(x.dtype, weight.dtype))
    if weight.shape == shape:
        y = ops.rms_norm(x, shape, ops.cast(weight, x.dtype), node["epsilon"])
    else:
        y = ops.rms_norm(_wide(x), shape, eps=node["epsilon"]) * ops.expand(weight, x.shape)
    factor = _inverse_rms(node, x, node["axis"])
    return ops.cast(y, weight.dtype), ops.cast(factor, dtype_of(node["stash_type"]))


@contributed(
    "SkipLayerNormalization", f"input skip gamma beta? bias? -> {_SKIP_OUTPUTS}", epsilon=1e-12
)
def skip_layer_norm(
    node: Node, x: Variable, skip: Variable, weight: Variable, *biases: Variable | None
) -> Sequence[Variable]:
    after, before = biases
    total = _wide_sum(x, skip, before)
    y = ops.layer_norm(total, total.shape[-1:], *_like(total, weight, after), eps=node["epsilon"])
    center = ops.mean(total, -1, keepdims=True)
    statistics = (ops.cast(v, FLOAT32) for v in (center, _inverse_rms(node, total - center)))
    return ops.cast(y, x.dtype), *statistics, ops.cast(total, x.dtype)


@contributed(
    "SkipSimplifiedLayerNormalization", f"input skip gamma bias? -> {_SKIP_OUTPUTS}", epsilon=1e-12
)
def skip_rms_norm(
    node: Node, x: Variable, skip: Variable, weight: Variable, bias: Variable | None
) -> Sequence[Variable]:
    total = _wide_sum(x, skip, bias)
    y = ops.rms_norm(total, total.shape[-1:], _wide(weight), node["epsilon"])
    factor = ops.cast(_inverse_rms(node, total), FLOAT32)
    return ops.cast(y, x.dtype), ops.zeros_like(factor), factor, ops.cast(total, x.dtype)


@contributed(
    "EmbedLayerNormalization",
    "input_ids:int segment_ids:int? word_embedding position_embedding segment_embedding? "
    "gamma beta mask:int? position_ids:int? -> output mask_index:int? embedding_sum?",
    epsilon=1e-12,
    mask_index_type=int,
)
def embed_layer_norm(
    node: Node,
    ids: Variable,
    segments: Variable | None,
    word_table: Variable,
    position_table: Variable,
    segment_table: Variable | None,
    weight: Variable,
    bias: Variable,
    mask: Variable | None,
    positions: Variable | None,
) -> Sequence[Variable]:
    """BERT's three embeddings and their norm. It also counts each row's tokens, for `Attention`."""
    if ids.ndim != 2:
        raise ShapeError(f"it needs input_ids [batch, length], not {ids}")
    positions = iota(ids.shape[1]) if positions is None else positions
    total = _wide_sum(ops.embedding(ids, word_table), ops.embedding(positions, position_table))
    if segments is not None and segment_table is not None:
        total = _wide_sum(total, ops.embedding(segments, segment_table))
    elif segments is not None or segment_table is not None:
        raise ArgumentError("it needs both segment_ids and segment_embedding, or neither")
    y = ops.layer_norm(total, total.shape[-1:], *_like(total, weight, bias), eps=node["epsilon"])
    lengths = ops.zeros(ids.shape[:1], INT32) if mask is None else ops.sum(mask == 1, 1)
    return ops.cast(y, weight.dtype), ops.cast(lengths, INT32), ops.cast(total, weight.dtype)


@contributed("GroupNorm", "X gamma:M beta:M -> Y", **_GROUPS)
@contributed("SkipGroupNorm", "X gamma:M beta:M skip bias? -> Y S?", **_GROUPS)
def group_norm(
    node: Node,
    x: Variable,
    weight: Variable,
    after: Variable,
    skip: Variable | None = None,
    before: Variable | None = None,
) -> Sequence[Variable]:
    """A skip is an image, or one value for each sample and channel."""
    axis = -1 if node["channels_last"] else 1
    if skip is not None:
        skip = ops.unsqueeze(skip, (1, 2)) if skip.ndim == 2 else ops.movedim(skip, axis, -1)
    total = _wide_sum(ops.movedim(x, axis, -1), skip, before)
    y = ops.group_norm(
        ops.movedim(total, -1, 1), node["groups"], *_like(total, weight, after), eps=node["epsilon"]
    )
    y = ops.silu(y) if node.choice("activation", 0, 1) else y
    return ops.cast(ops.movedim(y, 1, axis), x.dtype), ops.cast(
        ops.movedim(total, -1, axis), x.dtype
    )
