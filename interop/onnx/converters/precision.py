"""Keeping an ONNX op that takes several of ours as exact as if it were one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

from onnx import helper

from .... import ops
from ....framework import Variable
from ....framework.types.dtypes import FLOAT64, DType, computing_dtype, is_float, is_half, promote
from ..importer.node import C, Node, Value, converter


def widest(node: Node, *operands: Variable | None) -> DType:
    """The dtype that narrows no operand, nor the `stash_type`, and is no half."""
    dtypes = [x.dtype for x in operands if x is not None]
    return computing_dtype(functools.reduce(promote, dtypes, node.dtype("stash_type", dtypes[0])))


def upcast(x: Variable) -> Variable:
    """`x`, as float32 if it is a half."""
    return ops.cast(x, computing_dtype(x.dtype))


def cast_all(dtype: DType, *operands: Variable | None) -> list[Any]:
    return [None if x is None else ops.cast(x, dtype) for x in operands]


def rounding_once(convert: C) -> C:
    """Decorator: if the first input is a half, compute in float32 and round only the results.

    Step by step in float16, a sum may overflow before it is divided, and attributes would round.
    """

    @functools.wraps(convert)
    def widened(node: Node, *inputs: Variable | None) -> Any:
        if inputs[0] is None or not is_half(half := inputs[0].dtype):
            return convert(node, *inputs)
        found = convert(node, *(None if x is None else upcast(x) for x in inputs))
        if isinstance(found, Variable):
            return _rounded(found, half)
        return [_rounded(y, half) for y in found]

    return cast("C", widened)


def _rounded(y: Value, dtype: DType) -> Value:
    return ops.cast(y, dtype) if isinstance(y, Variable) and is_float(y.dtype) else y


@converter("Celu", "Swish", "SwiGLU", "GeGLU", "RotaryEmbedding", "CausalConvWithState")
@converter("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
@rounding_once
def by_its_function(node: Node, *inputs: Variable | None) -> Sequence[Any]:
    """The standard's functions for these ops take every step in the inputs' type."""
    return node.graph.expand(node.schema, node.proto, inputs)


@converter("Attention")
def attention(node: Node, *inputs: Any) -> Sequence[Any]:
    """Its function cannot take values of another type than the keys, and scales in float32."""
    query, _, value = inputs[:3]
    if query.dtype == value.dtype != FLOAT64:
        return node.graph.expand(node.schema, node.proto, inputs)
    dtype = widest(node, query, value)
    rest = [ops.cast(x, dtype) if x is not None and is_float(x.dtype) else x for x in inputs[1:]]
    width = query.shape[-1] // (node["q_num_heads"] if query.ndim == 3 else 1)
    scale = ops.rsqrt(ops.full((), width, dtype)) if node.get("scale") is None else node["scale"]
    unscaled = helper.make_node("Attention", node.proto.input, node.proto.output, scale=1.0)
    unscaled.attribute.extend(x for x in node.proto.attribute if x.name != "scale")
    results = node.graph.expand(node.schema, unscaled, [ops.cast(query, dtype) * scale, *rest])
    likes = zip(results, (query, query, value, query), strict=False)
    return [_rounded(y, like.dtype) for y, like in likes]
