"""`GroupQueryAttention`: a decoder's attention, with its rotary embedding and its cache."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError
from .....framework.types import dims
from .....framework.types.dims import Size
from .....framework.types.dtypes import INT64
from .....ops.neural.softmax import Softmax
from .....ops.tensor.checks import check
from .....ops.tensor.creation import iota
from .....ops.tensor.views import pad_axis
from ...importer.contributed import contributed
from ...importer.node import Node
from .heads import given_together, head_count, join_heads, rotated, scale_of, scores_of, split_heads

# The attributes of which only the default is supported.
_FIXED = {
    "qk_output": 0,
    "sliding_window_cache": 0,
    "kv_cache_bit_width": 0,
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
}


class _Step:
    """Where a run's new tokens stand in each sample's cache.

    A run is a prompt if its tokens are all that there are. A prompt starts at 0, and is padded on
    the right. Later tokens end at each sample's own length.
    """

    def __init__(self, query: Variable, last: Variable, total: Size, cached: Size) -> None:
        batch, _, self.length, _ = query.shape
        self.total, self.capacity = total, dims.maximum(total, cached)
        self.is_prompt = ops.constant(self.length) == total
        last = ops.reshape(ops.cast(last, INT64), (batch, 1))
        start = ops.where(self.is_prompt, 0, last + 1 - self.length)
        fits = (last >= 0) & (last < self.capacity) & (start >= 0) & (start <= cached)
        what = "seqlens_k is {value}, which does not fit {0} new tokens after {1}, of {2} in all"
        self.end = check(last, fits, what, self.length, cached, total) + 1
        self.start = ops.where(self.is_prompt, 0, self.end - self.length)
        self.places = self.start + iota(self.length)  # [batch, length]

    def positions(self, given: Variable | None) -> Variable:
        """Those for the rotary embedding. Of `given` ones, a prompt uses only the first."""
        if given is None:
            return self.places
        return ops.where(self.is_prompt, given[0, 0] + self.places, given[:, : self.length])

    def stored(self, new: Variable, past: Variable | None) -> Variable:
        """The cache with the new tokens, and zeros after them."""
        if past is None:
            return pad_axis(new, 2, 0, self.capacity)
        is_kept = ops.unsqueeze(iota(self.capacity) < self.start, (1, 3))
        kept = ops.where(is_kept, pad_axis(past, 2, 0, self.capacity), 0)
        shape = (*past.shape[:2], self.length, past.shape[3])
        return ops.scatter(kept, 2, ops.expand(ops.unsqueeze(self.places, (1, 3)), shape), new)

    def visible(self, causal: bool, window: int) -> Variable:
        """Which keys each query sees, [batch, 1, length or 1, capacity]."""
        keys, queries = iota(self.capacity), ops.unsqueeze(self.places, (1, 3))
        seen = keys < ops.unsqueeze(self.end, (1, 3))
        seen = seen & (keys <= queries) if causal else seen
        return seen & (keys > queries - window) if window >= 0 else seen


@contributed(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k:int total_sequence_length:int cos_cache? "
    "sin_cache? position_ids:int? attention_bias? head_sink? k_scale! v_scale! q_norm_weight? "
    "k_norm_weight? query_seqlens! -> output present_key? present_value? output_qk?",
    num_heads=int,
    kv_num_heads=int,
    scale=float,
    softcap=0.0,
    causal=1,
    local_window_size=-1,
    smooth_softmax=-1,
    do_rotary=0,
    rotary_interleaved=0,
    qk_norm_epsilon=1e-6,
    q_norm_epsilon=float,
    k_norm_epsilon=float,
    **_FIXED,
)
def group_query_attention(
    node: Node,
    query: Variable,
    key: Variable | None,
    value: Variable | None,
    past_key: Variable | None,
    past_value: Variable | None,
    last: Variable,
    total: Variable,
    *options: Variable | None,
) -> Sequence[Variable]:
    for name, default in _FIXED.items():
        node.choice(name, default)
    cos, sin, positions, bias, sink, query_weight, key_weight = options
    query, key, value = _in_heads(node, query, given_together(key=key, value=value))
    past = given_together(past_key=past_key, past_value=past_value)
    step = _Step(query, last, *node.sizes(total), cached=past[0].shape[2] if past else 0)
    query = _normalized(node, "q", query, query_weight)
    key = _normalized(node, "k", key, key_weight)
    if node["do_rotary"]:
        if cos is None or sin is None:
            raise ArgumentError("with do_rotary it needs cos_cache and sin_cache")
        angles = [ops.embedding(step.positions(positions), table) for table in (cos, sin)]
        interleaved = bool(node["rotary_interleaved"])
        query, key = (rotated(x, *angles, interleaved=interleaved) for x in (query, key))
    key, value = step.stored(key, past_key), step.stored(value, past_value)
    mask = step.visible(bool(node["causal"]), node["local_window_size"])
    if bias is not None:
        bias = ops.expand(bias, (*query.shape[:3], step.total))
        mask = ops.where(mask, pad_axis(bias, 3, 0, step.capacity), -math.inf)
    if sink is None and node["smooth_softmax"] == 1:
        sink = ops.zeros(query.shape[1:2], query.dtype)
    return join_heads(_attended(node, query, key, value, mask, sink)), key, value


def _in_heads(node: Node, query: Variable, others: Sequence[Variable]) -> Sequence[Variable]:
    """The query, key and value. Without the `others`, the first holds all three."""
    heads, groups = head_count(node), head_count(node, "kv_num_heads")
    if not others:
        return ops.split(split_heads(query, heads + 2 * groups), [heads, groups, groups], 1)
    others = [ops.reshape(x, (*query.shape[:2], x.shape[-1])) for x in others]
    return [split_heads(query, heads), *(split_heads(x, groups) for x in others)]


def _normalized(node: Node, which: str, x: Variable, weight: Variable | None) -> Variable:
    eps = node.get(f"{which}_norm_epsilon", node["qk_norm_epsilon"])
    return x if weight is None else ops.rms_norm(x, x.shape[3:], weight, eps)


def _attended(
    node: Node,
    query: Variable,
    key: Variable,
    value: Variable,
    mask: Variable,
    sink: Variable | None,
) -> Variable:
    """`sink` is each head's score for one more key, whose value is 0."""
    if (cap := node["softcap"]) <= 0 and sink is None:
        return ops.scaled_dot_product_attention(
            query, key, value, mask, scale=scale_of(node), enable_gqa=True
        )
    groups = (key.shape[1], query.shape[1] // key.shape[1])
    scores = ops.flatten(scores_of(node, ops.unflatten(query, 1, groups), key[:, :, None]), 1, 2)
    scores = ops.tanh(scores / cap) * cap if cap > 0 else scores
    scores = ops.where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
    if sink is not None:
        sink = ops.expand(ops.cast(sink, scores.dtype)[:, None, None], (*scores.shape[:3], 1))
        scores = ops.concat([scores, sink], 3)
    weights = ops.narrow(Softmax(axis=3, masked=True)(scores), 3, 0, key.shape[2])
    weights = ops.unflatten(ops.cast(weights, value.dtype), 1, groups)
    return ops.flatten(weights @ value[:, :, None], 1, 2)
