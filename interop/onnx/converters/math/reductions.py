"""Reductions, and running sums and products."""

from __future__ import annotations

from collections.abc import Callable

from ..... import ops
from .....framework import Variable
from .....framework.types import dims
from .....framework.types.dtypes import FLOAT64, INT64, is_float
from .....framework.types.shapes import as_axes, as_axis
from .....ops.reduce.reduction import Max, Min
from .....ops.tensor.checks import check
from .....ops.tensor.views import pad_axis, slice_axis
from ...importer.node import Node, converter
from ..precision import rounding_once


def _real(x: Variable) -> Variable:
    return x if is_float(x.dtype) else ops.cast(x, FLOAT64)


def _mean(x: Variable, axes: tuple[int, ...], keepdims: bool) -> Variable:
    """ONNX leaves that of nothing open. It is 0 in onnxruntime, and exporters rely on that."""
    count = dims.product(x.shape[axis] for axis in axes)
    divisor = dims.maximum(count, 1)
    if is_float(x.dtype):
        if count == divisor:
            return ops.mean(x, axes, keepdims)
        return ops.sum(x, axes, keepdims) / divisor
    # Divided first, so that nothing overflows, and then rounded towards 0.
    x = ops.cast(x, INT64)
    rest = ops.sum(x % divisor, axes, keepdims)
    floor = ops.sum(x // divisor, axes, keepdims) + rest // divisor
    return floor + ((floor < 0) & (rest % divisor != 0))


_REDUCTIONS: dict[str, Callable[[Variable, tuple[int, ...], bool], Variable]] = {
    "ReduceSum": ops.sum,
    "ReduceProd": ops.prod,
    "ReduceMean": _mean,
    "ReduceMax": lambda x, axes, keep: Max(axes=axes, keepdims=keep, allow_empty=True)(x),
    "ReduceMin": lambda x, axes, keep: Min(axes=axes, keepdims=keep, allow_empty=True)(x),
    "ReduceL1": lambda x, *how: ops.sum(abs(x), *how),
    "ReduceL2": lambda x, *how: ops.norm(_real(x), 2, *how),
    "ReduceSumSquare": lambda x, *how: ops.sum(x * x, *how),
    "ReduceLogSum": lambda x, *how: ops.log(ops.sum(_real(x), *how)),
    "ReduceLogSumExp": lambda x, *how: ops.logsumexp(_real(x), *how),
}


@converter(*_REDUCTIONS)
def reduce(node: Node, x: Variable, axes: Variable | None = None) -> Variable:
    """A plain sum is one op of ours, and so rounds only once as it is."""
    return (_reduce if node.op_type == "ReduceSum" else rounding_once(_reduce))(node, x, axes)


def _reduce(node: Node, x: Variable, axes: Variable | None) -> Variable:
    given = node.ints(axes, "axes") or (() if node.get("noop_with_empty_axes") else None)
    result = _REDUCTIONS[node.op_type](x, as_axes(given, x.ndim), bool(node["keepdims"]))
    return ops.cast(result, x.dtype)


@converter("ArgMax", "ArgMin")
def position(node: Node, x: Variable) -> Variable:
    find = ops.argmax if node.op_type == "ArgMax" else ops.argmin
    axis, keepdims = as_axis(node["axis"], x.ndim), bool(node["keepdims"])
    if node.get("select_last_index"):
        return ops.subtract(x.shape[axis] - 1, find(ops.flip(x, axis), axis, keepdims))
    return find(x, axis, keepdims)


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
