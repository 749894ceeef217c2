"""Normalization."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError
from .....framework.types.dtypes import FLOAT32
from .....framework.types.shapes import as_axis
from .....ops.neural.normalization import BatchNorm
from .....ops.neural.spatial import per_channel
from ...importer.contributed import contributed
from ...importer.node import Node, converter
from ..math.matrices import plus
from ..precision import cast_all, rounding_once, widest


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
@converter("RMSNormalization")
def layer_norm(
    node: Node, x: Variable, weight: Variable, bias: Variable | None = None
) -> list[Variable | None]:
    """The result in the weight's type and, if they are wanted, the mean and the inverse deviation.

    An RMS norm, which onnxruntime calls simplified, takes the mean to be 0.
    """
    centers = "RMS" not in node.op_type and "Simplified" not in node.op_type
    axis, eps, dtype = as_axis(node.get("axis", -1), x.ndim), node["epsilon"], weight.dtype
    x, weight, bias = cast_all(widest(node, x, weight), x, weight, bias)
    norm, shape = ops.layer_norm if centers else ops.rms_norm, x.shape[axis:]
    affine = [vector for vector in (weight, bias) if vector is not None]
    if all(vector.shape == shape for vector in affine):
        y = norm(x, shape, *affine, eps=eps)
    else:
        y = plus(norm(x, shape, eps=eps) * ops.expand(weight, x.shape), bias)
    if not (node.wants(1) or node.wants(2)):
        return [ops.cast(y, dtype), None, None]
    mean = ops.mean(x, range(axis, x.ndim), keepdims=True)
    mean = mean if centers else ops.zeros_like(mean)
    factor = ops.rsqrt(ops.mean(ops.square(x - mean), range(axis, x.ndim), keepdims=True) + eps)
    return [ops.cast(y, dtype), *cast_all(node.dtype("stash_type", FLOAT32), mean, factor)]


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


@contributed("Scale", "x -> y", "", scale=1.0)
@contributed("ImageScaler", "x -> y", "", scale=1.0, bias=list[float])
@rounding_once
def scale(node: Node, x: Variable) -> Variable:
    y, bias = x * node["scale"], node.get("bias")
    return y + per_channel(ops.cast(bias, x.dtype), x) if bias else y


@contributed("MeanVarianceNormalization", "x -> y", "", across_channels=0, normalize_variance=1)
@rounding_once
def early_standardize(node: Node, x: Variable) -> Variable:
    """Before opset 9."""
    axes = [axis for axis in range(x.ndim) if axis != 1 or node["across_channels"]]
    y = x - ops.mean(x, axes, keepdims=True)
    return y / ops.std(x, axes, keepdims=True, correction=0) if node["normalize_variance"] else y
