"""Matrix products, identity matrices and determinants."""

from __future__ import annotations

from ..... import ops
from .....framework import Variable
from .....framework.errors import ShapeError
from .....framework.types.dtypes import FLOAT64, is_float
from .....ops.tensor.creation import iota
from .....ops.tensor.ranges import positions
from ...importer.node import Node, converter
from ..precision import rounding_once, upcast


@converter("EyeLike")
def eye_like(node: Node, x: Variable) -> Variable:
    if x.ndim != 2:
        raise ShapeError(f"it needs a matrix, not {x}")
    return ops.cast(positions(x, 1) - positions(x, 0) == node["k"], node.dtype("dtype", x.dtype))


@converter("Det")
@rounding_once
def determinant(node: Node, x: Variable) -> Variable:
    """Gaussian elimination, with the largest pivot of each column."""
    if x.ndim < 2:
        raise ShapeError(f"it needs square matrices, not {x}")
    size = x.shape[-1]
    matrices = ops.reshape(x, (*x.shape[:-2], size, size))
    rows = iota(size)[:, None]

    def eliminate(a: Variable, k: Variable) -> tuple[Variable, Variable]:
        sizes = ops.where(rows >= k, abs(a[..., k, None]), -1)
        best = ops.argmax(sizes, -2, keepdims=True)
        top = ops.gather(a, -2, ops.expand(best, (*a.shape[:-2], 1, size)))
        a = ops.where(rows == best, a[..., k, None, :], a)
        pivot = top[..., k, None]
        a = a - a[..., k, None] / ops.where(pivot == 0, 1, pivot) * top
        return a, ops.where(best == k, pivot, -pivot)[..., 0, 0]

    return ops.prod(ops.scan(eliminate, matrices, iota(size))[1], 0)


def plus(x: Variable, *terms: Variable | None) -> Variable:
    """`x` plus the terms that are given, each of which must broadcast to it."""
    for term in terms:
        x = x if term is None else x + ops.expand(term, x.shape)
    return x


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
        result = plus(result, scaled(bias, node["beta"]))
    return ops.cast(result, x.dtype)


@converter("Einsum")
def einsum(node: Node, *operands: Variable) -> Variable:
    """One product sums in float32 by itself, but a chain of them would round on the way."""
    dtype = operands[0].dtype
    wide = map(upcast, operands) if len(operands) > 2 else operands
    return ops.cast(ops.einsum(node["equation"], *wide), dtype)
