"""Matrix products and dropout."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....framework.errors import ShapeError
from .....framework.types.dtypes import BOOL, FLOAT64, computing_dtype, is_float
from .....framework.variable import Variable
from ...importer.node import Node, converter
from ..precision import cast_all, rounding_once, widest


@converter("MatMul")
def matmul(node: Node, x: Variable, y: Variable) -> Variable:
    return ops.matmul(*node.broadcast(x, y, keep=2))


@converter("Gemm")
@rounding_once
def gemm(node: Node, x: Variable, y: Variable, bias: Variable | None) -> Variable:
    if y.ndim != 2 or (x.ndim != 2 and node.opset < 29):
        raise ShapeError(f"it needs two matrices, not {x} and {y}")
    x = ops.swapaxes(x, -1, -2) if node["transA"] and x.ndim > 1 else x

    def scaled(value: Variable, factor: float) -> Variable:
        if factor == 1:
            return value
        if is_float(value.dtype):
            return value * factor
        is_whole = factor.is_integer() and abs(factor) < 2**31
        return value * int(factor) if is_whole else ops.cast(value, FLOAT64) * factor

    result = scaled(x @ (y.T if node["transB"] else y), node["alpha"])
    if bias is not None and node["beta"]:
        result = result + ops.expand(scaled(bias, node["beta"]), result.shape)
    return ops.cast(result, x.dtype)


@converter("Einsum")
def einsum(node: Node, *operands: Variable) -> Variable:
    """One product sums in float32 by itself, but a chain of them would round on the way."""
    dtype = operands[0].dtype
    wide = cast_all(computing_dtype(dtype), *operands) if len(operands) > 2 else operands
    return ops.cast(ops.einsum(node["equation"], *wide), dtype)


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
