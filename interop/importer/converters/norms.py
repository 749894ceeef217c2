"""Normalization by groups and neighbours, and pooling by a norm."""

from __future__ import annotations

from .... import ops
from ....framework.dtypes import computing_dtype
from ....framework.errors import ArgumentError
from ....framework.variable import Variable
from ..node import Node, converter
from .windows import Pooling


@converter("InstanceNormalization")
def instance_norm(node: Node, x: Variable, weight: Variable, bias: Variable) -> Variable:
    if isinstance(channels := weight.shape[0], int):  # Unlike PyTorch's, it takes a single pixel.
        return ops.group_norm(x, channels, weight, bias, node["epsilon"])
    return ops.instance_norm(x, weight=weight, bias=bias, eps=node["epsilon"])


@converter("GroupNormalization")
def group_norm(node: Node, x: Variable, weight: Variable, bias: Variable) -> Variable:
    """Before opset 21 it has a weight and a bias for each group, not for each channel."""
    if (groups := node["num_groups"]) < 1:
        raise ArgumentError(f"its num_groups must be at least 1, not {groups}")
    if node.opset < 21:
        shape = (groups, x.shape[1] // groups)
        weight, bias = (ops.flatten(ops.expand(v[:, None], shape)) for v in (weight, bias))
    return ops.group_norm(x, groups, weight, bias, node["epsilon"])


@converter("LRN")
def local_response_norm(node: Node, x: Variable) -> Variable:
    size, wide = node["size"], ops.cast(x, computing_dtype(x.dtype))
    squares = ops.pad(wide * wide, [0, 0] * (x.ndim - 2) + [(size - 1) // 2, size // 2])
    near = ops.mean(ops.unfold(squares, 1, size), -1)
    return ops.cast(wide / (node["bias"] + node["alpha"] * near) ** node["beta"], x.dtype)


@converter("LpNormalization")
def lp_norm(node: Node, x: Variable) -> Variable:
    norm = ops.norm(x, node.choice("p", 2, 1), node["axis"], keepdims=True)
    return x / ops.where(norm == 0, 1, norm)


@converter("LpPool")
def lp_pool(node: Node, x: Variable) -> Variable:
    pool = Pooling(node, x)
    return ops.norm(pool.taken(x), node["p"], pool.taps)


@converter("GlobalLpPool")
def global_lp_pool(node: Node, x: Variable) -> Variable:
    return ops.norm(x, node["p"], range(2, x.ndim), keepdims=True)
