"""Softmax and its logarithm."""

from __future__ import annotations

from .... import ops
from ....framework.dims import product
from ....framework.shapes import as_axis
from ....framework.variable import Variable
from ....ops.operands import require_dtype
from ....ops.probabilities import peak_along
from ..node import Node, converter
from .precision import rounding_once


def _log_softmax(x: Variable, axis: int) -> Variable:
    """The peak's own 1 is left out of the sum, so a log-probability near 0 has all its digits."""
    require_dtype("LogSoftmax", "f", x)
    shifted = x - peak_along(x, axis)
    peaks = ops.cast(shifted == 0, x.dtype)
    others = ops.sum(ops.exp(shifted) - peaks, axis, keepdims=True)
    return shifted - ops.log1p(others + (ops.sum(peaks, axis, keepdims=True) - 1))


@converter("Softmax", "LogSoftmax")
@rounding_once
def softmax(node: Node, x: Variable) -> Variable:
    """Before opset 13 it works on all axes from `axis` on together."""
    function = ops.softmax if node.op_type == "Softmax" else _log_softmax
    axis = as_axis(node["axis"], x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    rows = ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return ops.reshape(function(rows, axis), x.shape)
