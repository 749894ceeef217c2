"""Random draws. They come from the program's generator, so an op's own `seed` has no effect."""

from __future__ import annotations

from ..... import ops
from .....framework.types.dtypes import DType, computing_dtype
from .....framework.variable import Variable
from ...importer.node import Node, converter
from ...importer.reading import dtype_of
from ..precision import rounding_once


def _dtype(node: Node, like: Variable | None) -> DType:
    return dtype_of(node["dtype"]) if like is None or node.get("dtype") else like.dtype


@converter("RandomUniform", "RandomUniformLike")
def uniform(node: Node, like: Variable | None = None) -> Variable:
    shape = node["shape"] if like is None else like.shape
    return ops.uniform(shape, node["low"], node["high"], _dtype(node, like))


@converter("RandomNormal", "RandomNormalLike")
def normal(node: Node, like: Variable | None = None) -> Variable:
    shape = node["shape"] if like is None else like.shape
    dtype = _dtype(node, like)
    return ops.cast(ops.randn(shape, computing_dtype(dtype)) * node["scale"] + node["mean"], dtype)


@converter("Bernoulli")
def bernoulli(node: Node, p: Variable) -> Variable:
    return ops.cast(ops.bernoulli(p), _dtype(node, p))


@converter("Multinomial")
@rounding_once
def multinomial(node: Node, logits: Variable) -> Variable:
    drawn = ops.multinomial(ops.softmax(logits), node["sample_size"], replacement=True)
    return ops.cast(drawn, _dtype(node, None))
