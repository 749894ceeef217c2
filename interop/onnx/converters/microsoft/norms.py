"""Layer, RMS and group norms, and the sums that are fused in before them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..... import ops
from .....framework import Variable
from .....framework.errors import ShapeError
from .....framework.types.dtypes import INT32
from .....ops.tensor.creation import iota
from ...importer.contributed import contributed
from ...importer.node import Node
from ..math.matrices import plus
from ..neural.norms import layer_norm
from ..precision import cast_all, upcast
from .heads import given_together

_NORM: dict[str, Any] = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_GROUPS: dict[str, Any] = {"groups": int, "activation": int, "channels_last": 1, "epsilon": 1e-5}
_SKIP_OUTPUTS = "output mean:U? inv_std_var:U? input_skip_bias_sum?"

contributed("LayerNormalization", "X Scale:V B:V? -> Y:V Mean:U? InvStdDev:U?", "", **_NORM)(
    layer_norm
)


def _wide_sum(x: Variable, *terms: Variable | None) -> Variable:
    """A sum of halves is normalized before it is rounded, as it may not fit their range."""
    return plus(wide := upcast(x), *cast_all(wide.dtype, *terms))


@contributed("SimplifiedLayerNormalization", "X scale:V -> Y:V inv_std_var:U?", domain="", **_NORM)
def rms_norm(node: Node, x: Variable, weight: Variable) -> Sequence[Variable | None]:
    y, _, factor = layer_norm(node, x, weight)
    return y, factor


@contributed(
    "SkipLayerNormalization", f"input skip gamma beta? bias? -> {_SKIP_OUTPUTS}", epsilon=1e-12
)
@contributed(
    "SkipSimplifiedLayerNormalization", f"input skip gamma bias? -> {_SKIP_OUTPUTS}", epsilon=1e-12
)
def skip_norm(
    node: Node, x: Variable, skip: Variable, weight: Variable, *biases: Variable | None
) -> Sequence[Variable | None]:
    *after, before = biases
    total = _wide_sum(x, skip, before)
    return *layer_norm(node, total, weight, *after), ops.cast(total, x.dtype)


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
) -> Sequence[Variable | None]:
    """BERT's three embeddings and their norm. It also counts each row's tokens, for `Attention`."""
    if ids.ndim != 2:
        raise ShapeError(f"it needs input_ids [batch, length], not {ids}")
    positions = iota(ids.shape[1]) if positions is None else positions
    total = _wide_sum(ops.embedding(ids, word_table), ops.embedding(positions, position_table))
    if found := given_together(segment_ids=segments, segment_embedding=segment_table):
        total = _wide_sum(total, ops.embedding(found[0], found[1]))
    y, *_ = layer_norm(node, total, weight, bias)
    lengths = ops.zeros(ids.shape[:1], INT32) if mask is None else ops.sum(mask == 1, 1)
    return y, ops.cast(lengths, INT32), ops.cast(total, weight.dtype)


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
    total, weight, after = cast_all(total.dtype, ops.movedim(total, -1, 1), weight, after)
    y = ops.group_norm(total, node["groups"], weight, after, node["epsilon"])
    y = ops.silu(y) if node.choice("activation", 0, 1) else y
    return cast_all(x.dtype, ops.movedim(y, 1, axis), ops.movedim(total, 1, axis))
