"""What the attention ops share: the layout of heads, and their scores."""

from __future__ import annotations

from ..... import ops
from .....framework.errors import ArgumentError, ShapeError
from .....framework.types.dims import Size
from .....framework.types.dtypes import computing_dtype
from .....framework.variable import Variable
from ...importer.node import Node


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
    query, key = (ops.cast(x, computing_dtype(x.dtype)) for x in (query, key))
    scale = scale_of(node) or ops.rsqrt(ops.cast(query.shape[-1], query.dtype))
    return query @ ops.swapaxes(key, -1, -2) * scale


def given_together(**inputs: Variable | None) -> list[Variable]:
    """All the inputs, or none."""
    found = [x for x in inputs.values() if x is not None]
    if 0 < len(found) < len(inputs):
        raise ArgumentError(f"it needs both {' and '.join(inputs)}, or neither")
    return found
