"""Matrix products, normalization and dropout."""

from __future__ import annotations

from collections.abc import Sequence

from .... import ops
from ....framework.dtypes import BOOL, FLOAT64, computing_dtype, is_float
from ....framework.errors import ShapeError
from ....framework.shapes import as_axis
from ....framework.variable import Variable
from ....ops.normalization import BatchNorm
from ..node import Node, converter
from ..reading import dtype_of


@converter("MatMul")
def matmul(node: Node, x: Variable, y: Variable) -> Variable:
    return ops.matmul(*node.broadcast(x, y, keep=2))


@converter("Gemm")
def gemm(node: Node, x: Variable, y: Variable, bias: Variable | None) -> Variable:
    if y.ndim != 2 or (x.ndim != 2 and node.opset < 29):
        raise ShapeError(f"it needs two matrices, not {x} and {y}")
    x = ops.swapaxes(x, -1, -2) if node["transA"] and x.ndim > 1 else x

    def scaled(value: Variable, factor: float) -> Variable:
        if factor == 1:
            return value
        return (value if is_float(value.dtype) else ops.cast(value, FLOAT64)) * factor

    result = scaled(x @ (y.T if node["transB"] else y), node["alpha"])
    if bias is not None and node["beta"]:
        result = result + ops.expand(scaled(bias, node["beta"]), result.shape)
    return ops.cast(result, x.dtype)


@converter("Einsum")
def einsum(node: Node, *operands: Variable) -> Variable:
    return ops.cast(ops.einsum(node["equation"], *operands), operands[0].dtype)


@converter("BatchNormalization")
def batch_norm(node: Node, x: Variable, *vectors: Variable) -> Sequence[Variable]:
    weight, bias, mean, variance = (ops.cast(vector, x.dtype) for vector in vectors)
    images = x if x.ndim > 1 else ops.unsqueeze(x, 1)
    training = bool(node.get("training_mode"))
    op = BatchNorm(eps=node["epsilon"], training=training)
    y = op(images, *((None, None) if training else (mean, variance)), weight, bias)
    y = y if x.ndim > 1 else ops.reshape(y, x.shape)
    if not training:
        return [y]
    others, kept = [0, *range(2, images.ndim)], node["momentum"]
    fresh = ops.mean(images, others), ops.var(images, others, correction=0)
    pairs = zip(vectors[2:], fresh, strict=True)
    return [y, *(old * kept + ops.cast(new, old.dtype) * (1 - kept) for old, new in pairs)]


@converter("LayerNormalization", since=17)
def layer_norm(
    node: Node, x: Variable, weight: Variable, bias: Variable | None
) -> Sequence[Variable]:
    axis, eps = as_axis(node["axis"], x.ndim), node["epsilon"]
    shape = x.shape[axis:]
    if all(vector is None or vector.shape == shape for vector in (weight, bias)):
        y = ops.layer_norm(x, shape, weight, bias, eps)
    else:
        y = ops.layer_norm(x, shape, eps=eps) * ops.expand(weight, x.shape)
        y = y if bias is None else y + ops.expand(bias, x.shape)
    if not (node.wants(1) or node.wants(2)):
        return [y]
    wide, axes = ops.cast(x, computing_dtype(x.dtype)), range(axis, x.ndim)
    variance = ops.var(wide, axes, keepdims=True, correction=0)
    statistics = ops.mean(wide, axes, keepdims=True), ops.rsqrt(variance + eps)
    return [y, *(ops.cast(value, dtype_of(node["stash_type"])) for value in statistics)]


@converter("Dropout")
def dropout(
    node: Node, x: Variable, ratio: Variable | None = None, training: Variable | None = None
) -> Sequence[Variable]:
    """It drops only where the model says so. If that is fixed, a test clone does not."""
    everything = ops.ones_like(x, BOOL if node.opset >= 10 else x.dtype)
    if training is None or node.constant(training) == 0:
        return x, everything
    rate = 0.5 if ratio is None else node.constant(ratio)
    if rate is not None and node.constant(training):
        scale = ops.dropout(ops.ones_like(x), float(rate))
        return x * scale, scale != 0
    rate = ops.where(training, 0.5 if ratio is None else ratio, 0)
    kept = ops.rand(x.shape) >= rate
    return x * ops.where(kept, ops.cast(1 / (1 - rate), x.dtype), 0), kept
