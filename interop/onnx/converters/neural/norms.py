"""Normalization, and pooling by a norm."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....framework.errors import ArgumentError
from .....framework.types.shapes import as_axis
from .....framework.variable import Variable
from .....ops.neural.normalization import BatchNorm
from ...importer.node import Node, converter
from ...importer.reading import dtype_of
from ..precision import cast_all, rounding_once, widest
from .windows import Pooling


@converter("BatchNormalization")
def batch_norm(node: Node, x: Variable, *vectors: Variable) -> Sequence[Variable]:
    """The input, the weights and the statistics may have three types."""
    images, weight, bias, *running = cast_all(widest(node, x, *vectors), x, *vectors)
    if not node.get("spatial", 1) and weight.ndim > 1:  # Each element is a channel of its own.
        images = ops.flatten(images, 1)
        weight, bias, *running = map(ops.flatten, (weight, bias, *running))
    images = images if x.ndim > 1 else ops.unsqueeze(images, 1)
    training = bool(node.get("training_mode", node.wants(1)))  # Once its outputs told that.
    op = BatchNorm(eps=node["epsilon"], training=training)
    y = op(images, *((None, None) if training else running), weight, bias)
    y = ops.cast(y if y.shape == x.shape else ops.reshape(y, x.shape), x.dtype)
    if not training:
        return [y]
    others, kept = [0, *range(2, images.ndim)], node["momentum"]
    fresh = ops.mean(images, others), ops.var(images, others, correction=0)
    updated = (old * kept + new * (1 - kept) for old, new in zip(running, fresh, strict=True))
    return [y, *cast_all(vectors[2].dtype, *updated, *fresh)]


@converter("LayerNormalization", since=17)
def layer_norm(node: Node, x: Variable, *affine: Variable | None) -> Sequence[Variable]:
    axis, eps = as_axis(node["axis"], x.ndim), node["epsilon"]
    shape, (wide, weight, bias) = x.shape[axis:], cast_all(widest(node, x), x, *affine)
    if all(vector is None or vector.shape == shape for vector in affine):
        y = ops.layer_norm(wide, shape, weight, bias, eps)
    else:
        y = ops.layer_norm(wide, shape, eps=eps) * ops.expand(weight, x.shape)
        y = y if bias is None else y + ops.expand(bias, x.shape)
    if not (node.wants(1) or node.wants(2)):
        return [ops.cast(y, x.dtype)]
    variance = ops.var(wide, range(axis, x.ndim), keepdims=True, correction=0)
    statistics = ops.mean(wide, range(axis, x.ndim), keepdims=True), ops.rsqrt(variance + eps)
    return [ops.cast(y, x.dtype), *cast_all(dtype_of(node["stash_type"]), *statistics)]


@converter("RMSNormalization")
def rms_norm(node: Node, x: Variable, scale: Variable) -> Variable:
    """The result has the type of the scale."""
    shape, eps = x.shape[as_axis(node["axis"], x.ndim) :], node["epsilon"]
    wide, weight = cast_all(widest(node, x, scale), x, scale)
    if weight.shape == shape:
        return ops.cast(ops.rms_norm(wide, shape, weight, eps), scale.dtype)
    return ops.cast(ops.rms_norm(wide, shape, eps=eps) * ops.expand(weight, x.shape), scale.dtype)


@converter("MeanVarianceNormalization", since=9)
@rounding_once
def standardize(node: Node, x: Variable) -> Variable:
    """Its older functions take the variance as E[x²] - E[x]², which cancels."""
    axes = node["axes"] or None
    deviation = ops.std(x, axes, keepdims=True, correction=0)
    return (x - ops.mean(x, axes, keepdims=True)) / (deviation + node.get("epsilon", 1e-9))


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
    wide, weight, bias = cast_all(widest(node, x), x, weight, bias)
    return ops.cast(ops.group_norm(wide, groups, weight, bias, node["epsilon"]), x.dtype)


@converter("LRN")
@rounding_once
def local_response_norm(node: Node, x: Variable) -> Variable:
    size = node["size"]
    squares = ops.pad(x * x, [0, 0] * (x.ndim - 2) + [(size - 1) // 2, size // 2])
    near = ops.mean(ops.unfold(squares, 1, size), -1)
    return x / (node["bias"] + node["alpha"] * near) ** node["beta"]


@converter("LpNormalization")
@rounding_once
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
