"""`Attention`, which projects its input too, and `MultiHeadAttention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, ShapeError
from .....framework.types.dims import Shape, Size
from .....framework.types.dtypes import FLOAT64, computing_dtype, float_limits
from .....ops.tensor.checks import check
from .....ops.tensor.creation import iota
from ...importer.contributed import contributed
from ...importer.node import Node
from ..math.matrices import plus
from .heads import given_together, head_count, join_heads, rotated, scale_of, scores_of, split_heads

SHARED: dict[str, Any] = {
    "num_heads": int,
    "scale": float,
    "unidirectional": 0,
    "mask_filter_value": -10000.0,
}


@contributed(
    "Attention",
    "input weights bias? mask_index:int? past? attention_bias? past_sequence_length! "
    "-> output present?",
    qkv_hidden_sizes=list[int],
    do_rotary=0,
    rotary_embedding_dim=0,
    past_present_share_buffer=0,
    **SHARED,
)
def attention(
    node: Node,
    x: Variable,
    weight: Variable,
    bias: Variable | None,
    mask: Variable | None,
    past: Variable | None,
    score_bias: Variable | None,
) -> Sequence[Variable | None]:
    node.choice("past_present_share_buffer", 0)
    sizes = node.get("qkv_hidden_sizes") or [weight.shape[-1] // 3] * 3
    parts = ops.split(plus(x @ weight, bias), sizes, -1)
    query, key, value = (split_heads(part, head_count(node)) for part in parts)
    if node["do_rotary"]:
        start = 0 if past is None else past.shape[3]
        angles = _angles(start, x.shape[1], node["rotary_embedding_dim"] or query.shape[3])
        query, key = (rotated(v, ops.cos(angles), ops.sin(angles)) for v in (query, key))
    cache = [] if past is None else ops.unbind(past)
    y, *present, _ = _attended(node, [query, key, value], cache, mask, score_bias)
    return y, ops.stack(present) if node.wants(1) else None


@contributed(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask:int? attention_bias? past_key? past_value? "
    "past_sequence_length! cache_indirection! -> output present_key? present_value? qk?",
    **SHARED,
)
def multi_head_attention(
    node: Node,
    query: Variable,
    key: Variable | None,
    value: Variable | None,
    bias: Variable | None,
    mask: Variable | None,
    score_bias: Variable | None,
    past_key: Variable | None,
    past_value: Variable | None,
) -> Sequence[Variable]:
    parts, heads = _unpacked(query, key, value), head_count(node)
    sizes = [x.shape[-1] * (heads if x.ndim == 4 else 1) for x in parts]
    biases = [None] * 3 if bias is None else ops.split(bias, sizes)
    # Keys and values that come in heads are from a cache, and have had their bias.
    pairs = zip(parts, biases, strict=True)
    parts = [x if x.ndim == 4 else split_heads(plus(x, term), heads) for x, term in pairs]
    past = given_together(past_key=past_key, past_value=past_value)
    return _attended(node, parts, past, mask, score_bias)


def _unpacked(query: Variable, key: Variable | None, value: Variable | None) -> list[Variable]:
    """The query, key and value. A packed input is [batch, length, heads, 2 or 3, features]."""
    parts = []
    for x in (query, key, value):
        if x is not None:
            parts += [ops.flatten(v, 2) for v in ops.unbind(x, 3)] if x.ndim == 5 else [x]
    if len(parts) != 3:
        raise ArgumentError("it needs a query, a key and a value, apart or packed in five axes")
    return parts


def _angles(start: Size, length: Size, width: Size) -> Variable:
    """Those of GPT-NeoX, [length, width / 2]."""
    if not isinstance(width, int):
        raise ShapeError(f"with do_rotary it needs heads of a fixed size, not {width}")
    rates = ops.constant(10000.0 ** (-np.arange(0, width, 2) / width), FLOAT64)
    return ops.outer(ops.cast(iota(length) + start, FLOAT64), rates)


def _attended(
    node: Node,
    parts: Sequence[Variable],
    past: Sequence[Variable],
    mask: Variable | None,
    bias: Variable | None,
) -> Sequence[Variable]:
    """The result, all keys and values, and the scores. `parts` are the query, key and value."""
    (query, key, value), start = parts, past[0].shape[2] if past else 0
    if past:
        key, value = ops.concat([past[0], key], 2), ops.concat([past[1], value], 2)
    (batch, heads, length, _), total = query.shape, key.shape[2]
    wide, added = computing_dtype(query.dtype), None
    if mask is not None:
        seen = _unmasked(mask, (batch, length, total), start)[:, None]
        added = ops.where(seen, 0, ops.full((), node["mask_filter_value"], wide))
    if node["unidirectional"]:
        # The last query sees every key, even if there are more new keys than queries.
        queries = iota(length)[:, None]
        seen = (iota(total) <= queries + start) | (queries == length - 1)
        lowest = float(float_limits(wide).min)
        added = ops.where(seen, ops.zeros((), wide) if added is None else added, lowest)
    if bias is not None:
        bias = ops.expand(ops.cast(bias, wide), (batch, heads, length, total))
        added = bias if added is None else bias + added
    y = ops.scaled_dot_product_attention(query, key, value, added, scale=scale_of(node))
    return join_heads(y), key, value, ops.cast(plus(scores_of(node, query, key), added), y.dtype)


def _unmasked(mask: Variable, shape: Shape, start: Size) -> Variable:
    """Which keys each query may see, as bools that broadcast to `shape`, [batch, queries, keys]."""
    batch, length, total = shape
    if mask.ndim == 4:  # a square for the longest text
        mask = ops.narrow(ops.narrow(ops.squeeze(mask, 1), 1, start, length), 2, 0, total)
    if mask.ndim == 3:
        return ops.expand(mask > 0, shape)
    if mask.ndim != 1:
        return ops.expand(mask > 0, (batch, total))[:, None]
    # Where each sample ends. Then either where each starts, or offsets that only a GPU reads.
    count = ops.constant(mask.shape[0])
    fits = (count == batch) | (count == 2 * batch) | (count == 3 * batch + 2)
    what = "a mask of one axis needs batch, 2 * batch or 3 * batch + 2 elements, not {0} for {1}"
    mask = check(mask, fits, what, mask.shape[0], batch)[:, None, None]
    ends, last = (ops.narrow(mask, 0, at, batch) for at in (0, mask.shape[0] - batch))
    return (iota(total) < ends) & (iota(total) >= ops.where(count == 2 * batch, last, 0))
