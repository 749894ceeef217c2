"""Random draws and dropout. They use the program's generator, so an op's `seed` has no effect."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....framework import Variable
from .....framework.types.dtypes import BOOL, computing_dtype
from ...importer.node import Node, converter
from ..precision import rounding_once, widest


@converter("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def draw(node: Node, like: Variable | None = None) -> Variable:
    shape = node["shape"] if like is None else like.shape
    dtype = node.dtype("dtype", None if like is None else like.dtype)
    if node.op_type.startswith("RandomUniform"):
        return ops.uniform(shape, node["low"], node["high"], dtype)
    return ops.cast(ops.randn(shape, computing_dtype(dtype)) * node["scale"] + node["mean"], dtype)


@converter("Bernoulli")
def bernoulli(node: Node, p: Variable) -> Variable:
    return ops.cast(ops.bernoulli(p), node.dtype("dtype", p.dtype))


@converter("Multinomial")
@rounding_once
def multinomial(node: Node, logits: Variable) -> Variable:
    drawn = ops.multinomial(ops.softmax(logits), node["sample_size"], replacement=True)
    return ops.cast(drawn, node.dtype("dtype"))


@converter("Dropout")
def dropout(
    node: Node, x: Variable, ratio: Variable | None = None, training: Variable | None = None
) -> Sequence[Variable]:
    """It drops only where the model says so. If that is fixed, a test clone does not."""
    if node.opset < 7 and not node["is_test"]:
        ratio, training = ops.constant(node["ratio"]), ops.constant(True)
    marks = BOOL if node.opset >= 10 else x.dtype
    if training is None or node.constant(training) == 0:
        return x, ops.ones_like(x, marks)
    wide = ops.cast(x, widest(node, x, ratio))
    rate = 0.5 if ratio is None else node.constant(ratio)
    if rate is not None and node.constant(training):
        scale = ops.dropout(ops.ones_like(wide), float(rate))
    else:
        rate = ops.cast(ops.where(training, 0.5 if ratio is None else ratio, 0), wide.dtype)
        scale = ops.where(ops.rand(x.shape) >= rate, 1 / (1 - rate), 0)
    return ops.cast(wide * scale, x.dtype), ops.cast(scale != 0, marks)
