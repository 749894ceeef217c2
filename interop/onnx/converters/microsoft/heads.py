"""What the attention ops share: the layout of heads, their scores, and their rotary embedding."""

from __future__ import annotations

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, ShapeError
from .....framework.types.dims import Size
from .....framework.types.dtypes import computing_dtype
from .....ops.tensor.creation import iota
from ...importer.contributed import contributed
from ...importer.node import Node
from ..precision import upcast


def head_count(node: Node, name: str = "num_heads") -> int:
    if node[name] < 1:
        raise ArgumentError(f"its {name} must be at least 1, not {node[name]}")
    return node[name]


def split_heads(x: Variable, heads: Size) -> Variable:
    """[batch, length, heads * features] as [batch, heads, length, features]."""
    if x.ndim != 3:
        raise ShapeError(f"it needs [batch, length, features], not {x}")
    return ops.swapaxes(ops.unflatten(x, 2, (heads, x.shape[2] // heads)), 1, 2)


def join_heads(x: Variable) -> Variable:
    return ops.flatten(ops.swapaxes(x, 1, 2), 2)


def scale_of(node: Node) -> float | None:
    """0 too means the default."""
    return node.get("scale") or None


def scores_of(node: Node, query: Variable, key: Variable) -> Variable:
    """The scaled products of each query and key, for what `scaled_dot_product_attention` hides."""
    query, key = upcast(query), upcast(key)
    scale = scale_of(node) or ops.rsqrt(ops.cast(query.shape[-1], query.dtype))
    return query @ ops.swapaxes(key, -1, -2) * scale


def given_together(**inputs: Variable | None) -> list[Variable]:
    """All the inputs, or none."""
    found = [x for x in inputs.values() if x is not None]
    if 0 < len(found) < len(inputs):
        raise ArgumentError(f"it needs both {' and '.join(inputs)}, or neither")
    return found


def rotated(x: Variable, cos: Variable, sin: Variable, interleaved: bool = False) -> Variable:
    """Turn pairs of the first features of `x` [batch, heads, length, features].

    `cos` and `sin` are [length, pairs], perhaps for each sample. A pair is two neighbours if
    `interleaved`, and else a feature from each half.
    """
    wide, pairs, axis = computing_dtype(x.dtype), cos.shape[-1], -1 if interleaved else -2
    shape = (x.shape[0], 1, x.shape[2], pairs)
    cos, sin = (ops.expand(ops.unsqueeze(ops.cast(v, wide), -3), shape) for v in (cos, sin))
    turned, rest = ops.split(x, [2 * pairs, x.shape[3] - 2 * pairs], 3)
    paired = ops.unflatten(ops.cast(turned, wide), 3, (pairs, 2) if interleaved else (2, pairs))
    real, imaginary = ops.unbind(paired, axis)
    parts = real * cos - imaginary * sin, real * sin + imaginary * cos
    turned = ops.cast(ops.flatten(ops.stack(parts, axis), 3), x.dtype)
    return turned if rest.shape[3] == 0 else ops.concat([turned, rest], 3)


@contributed(
    "RotaryEmbedding",
    "input position_ids:int cos_cache sin_cache -> output",
    interleaved=0,
    num_heads=0,
    rotary_embedding_dim=0,
    is_packed_batching=0,
    scale=1.0,
)
def rotary_embedding(
    node: Node, x: Variable, positions: Variable, cos: Variable, sin: Variable
) -> Variable:
    node.choice("is_packed_batching", 0)
    node.choice("scale", 1.0)
    if x.ndim not in (3, 4) or cos.ndim != 2:
        raise ShapeError(f"it needs an input of 3 or 4 axes and caches of 2, not {x} and {cos}")
    width, heads = node["rotary_embedding_dim"], x
    if x.ndim == 3:
        is_given = width or node["num_heads"]
        heads = split_heads(x, head_count(node) if is_given else x.shape[2] // (2 * cos.shape[1]))
    if positions.ndim < 2:  # that of the first token
        positions = ops.reshape(positions, ()) + iota(heads.shape[2])
    pairs = (width or heads.shape[3]) // 2
    if isinstance(pairs, int) and isinstance(cos.shape[1], int) and pairs != cos.shape[1]:
        raise ShapeError(f"it turns {pairs} pairs of features, but its cos_cache is {cos}")
    angles = (ops.embedding(positions, ops.reshape(v, (v.shape[0], pairs))) for v in (cos, sin))
    y = rotated(heads, *angles, interleaved=bool(node["interleaved"]))
    return join_heads(y) if x.ndim == 3 else y
