"""Softmax, and logarithms of sums of exponentials."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....framework import Variable
from .....framework.types.dims import product
from .....framework.types.dtypes import FLOAT16, computing_dtype
from .....framework.types.shapes import as_axis
from .....ops.neural.softmax import peak_along
from .....ops.operands import require_dtype
from .....ops.reduce.reduction import Max, Sum
from .....ops.tensor.ranges import positions
from ...importer.node import Node, converter


def _log_total(shifted: Variable, axes: Sequence[int]) -> Variable:
    """`log(sum(exp(shifted)))` for a peak of 0, whose own 1 must not round the other terms away.

    A log-probability near 0 then has all its digits.
    """
    peaks = ops.cast(shifted == 0, shifted.dtype)
    others = ops.sum(ops.exp(shifted) - peaks, axes, keepdims=True)
    return ops.log1p(others + (ops.sum(peaks, axes, keepdims=True) - 1))


def _log_softmax(x: Variable, axis: int) -> Variable:
    wide = ops.cast(x, computing_dtype(require_dtype("LogSoftmax", "f", x)))
    shifted = wide - peak_along(wide, axis)
    return ops.cast(shifted - _log_total(shifted, [axis]), x.dtype)


def _softmax(x: Variable, axis: int) -> Variable:
    """In float16 each step rounds, as in the standard's function. Only the sum may be larger."""
    if x.dtype != FLOAT16:
        return ops.softmax(x, axis)
    powers = ops.exp(x - peak_along(x, axis))
    total = ops.sum(powers, axis, keepdims=True, dtype=computing_dtype(x.dtype))
    rounded = ops.cast(total, x.dtype)
    return ops.cast(powers / ops.where(ops.isinf(rounded), total, rounded), x.dtype)


def _hardmax(x: Variable, axis: int) -> Variable:
    return ops.cast(positions(x, axis) == ops.argmax(x, axis, keepdims=True), x.dtype)


@converter("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: Node, x: Variable) -> Variable:
    """Before opset 13 it works on all axes from `axis` on together."""
    function = {"Softmax": _softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}[node.op_type]
    axis = as_axis(node["axis"], x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    rows = ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return ops.reshape(function(rows, axis), x.shape)


@converter("Log")
def log(node: Node, x: Variable) -> Variable:
    """A log-sum-exp that is spelled out, as in an expanded LogSoftmax, is as exact as the op."""
    total = x.op
    powers = total.inputs[0].op if isinstance(total, Sum) else None
    if not isinstance(total, Sum) or powers is None or powers.type != "exp":
        return ops.log(x)
    terms = ops.cast(powers.inputs[0], computing_dtype(x.dtype))
    peak = ops.stop_gradient(Max(axes=total.axes, keepdims=True, allow_empty=True)(terms))
    peak = ops.where(ops.isinf(peak), 0, peak)
    return ops.cast(ops.reshape(peak + _log_total(terms - peak, total.axes), x.shape), x.dtype)
