"""Running sums and products, identity matrices and determinants."""

from __future__ import annotations

from ..... import ops
from .....framework.errors import ShapeError
from .....framework.types.shapes import as_axis
from .....framework.variable import Variable
from .....ops.tensor.checks import check
from .....ops.tensor.creation import iota
from .....ops.tensor.ranges import positions
from .....ops.tensor.views import pad_axis, slice_axis
from ...importer.node import Node, converter
from ...importer.reading import dtype_of
from ..precision import rounding_once


def _running(node: Node, x: Variable, axis: int) -> Variable:
    run, neutral = (ops.cumsum, 0) if node.op_type == "CumSum" else (ops.cumprod, 1)
    y, length = ops.flip(x, axis) if node["reverse"] else x, x.shape[axis]
    if node["exclusive"]:
        y = slice_axis(pad_axis(y, axis, 1, length + 1, value=neutral), axis, 0, length)
    y = ops.cast(run(y, axis), x.dtype)
    return ops.flip(y, axis) if node["reverse"] else y


@converter("CumSum", "CumProd")
@rounding_once
def running(node: Node, x: Variable, axis: Variable) -> Variable:
    """The axis decides no shape, so it may be fed."""
    axis = ops.reshape(axis, ())
    if (fixed := node.constant(axis)) is not None:
        return _running(node, x, as_axis(int(fixed), x.ndim))
    axis = check(axis, (axis >= -x.ndim) & (axis < x.ndim), f"{x} has no axis {{value}}") % x.ndim
    y = x
    for n in range(x.ndim):
        y = ops.cond(axis == n, lambda n=n: _running(node, x, n), lambda y=y: y)
    return y


@converter("EyeLike")
def eye_like(node: Node, x: Variable) -> Variable:
    if x.ndim != 2:
        raise ShapeError(f"it needs a matrix, not {x}")
    dtype = dtype_of(code) if (code := node.get("dtype")) else x.dtype
    return ops.cast(positions(x, 1) - positions(x, 0) == node["k"], dtype)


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
