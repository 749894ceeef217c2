"""Integers that stand for floats by a scale and a zero point, and their products."""

from __future__ import annotations

from ..... import ops
from .....framework import Variable
from .....framework.errors import DTypeError
from .....framework.types.dims import product
from .....framework.types.dtypes import (
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    DType,
    computing_dtype,
    extreme,
    is_float,
    is_integer,
)
from .....framework.types.shapes import as_axis
from .....ops.tensor.creation import iota
from .....ops.tensor.views import along
from ...importer.node import Node, converter
from ..neural.windows import conv
from ..precision import upcast
from .matrices import matmul


def _along(values: Variable, x: Variable, axis: int) -> Variable:
    """One value, or one for each position along `axis`, shaped to broadcast against `x`."""
    if product(values.shape) == 1:
        return ops.reshape(values, ())
    if values.ndim > 1:
        return values
    return along(values, x, as_axis(axis, x.ndim))


def _spread(node: Node, values: Variable, x: Variable) -> Variable:
    """Scales or zero points for the whole of `x`, for an axis, or for blocks along that."""
    if not (block := node.get("block_size")):
        return _along(values, x, node.get("axis", 1))
    return ops.index_select(values, node["axis"], iota(x.shape[node["axis"]]) // block)


def _saturated(x: Variable, zero: Variable | int, dtype: DType) -> Variable:
    if not is_integer(dtype):
        raise DTypeError(f"it quantizes to integers, not to {dtype}")
    shifted = ops.round(upcast(x)) + zero
    low, high = (extreme(dtype, highest=end) for end in (False, True))
    return ops.cast(ops.clip(shifted, low, high), dtype)


@converter("QuantizeLinear")
def quantize(node: Node, x: Variable, scale: Variable, zero: Variable | None) -> Variable:
    precision = node.dtype("precision", scale.dtype)
    precision = precision if is_float(precision) else FLOAT64
    ratio = ops.cast(x, precision) / ops.cast(_spread(node, scale, x), precision)
    if zero is not None:
        return _saturated(ratio, _spread(node, zero, x), zero.dtype)
    return _saturated(ratio, 0, node.dtype("output_dtype", UINT8))


@converter("DequantizeLinear")
def dequantize(node: Node, x: Variable, scale: Variable, zero: Variable | None) -> Variable:
    dtype = node.dtype("output_dtype", scale.dtype)
    steps = x if zero is None else ops.cast(x, INT32) - _spread(node, zero, x)
    return ops.cast(ops.cast(steps, computing_dtype(dtype)) * _spread(node, scale, x), dtype)


def _centered(x: Variable, zero: Variable | None, axis: int) -> Variable:
    """In float64, which holds every sum of 8-bit products exactly, and has a tiled kernel."""
    x = ops.cast(x, FLOAT64)
    return x if zero is None else x - _along(zero, x, axis)


def _wrapped(total: Variable) -> Variable:
    return ops.cast(ops.cast(total, INT64), INT32)


@converter("MatMulInteger")
def integer_matmul(
    node: Node, x: Variable, y: Variable, x_zero: Variable | None, y_zero: Variable | None
) -> Variable:
    return _wrapped(matmul(node, _centered(x, x_zero, -2), _centered(y, y_zero, -1)))


@converter("ConvInteger")
def integer_conv(
    node: Node, x: Variable, weight: Variable, x_zero: Variable | None, w_zero: Variable | None
) -> Variable:
    return _wrapped(conv(node, _centered(x, x_zero, 1), _centered(weight, w_zero, 0), None))


@converter("QLinearMatMul")
def quantized_matmul(node: Node, *inputs: Variable) -> Variable:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    total = integer_matmul(node, x, y, x_zero, y_zero)
    x_scale, y_scale, scale = (
        _along(upcast(s), total, axis) for s, axis in ((x_scale, -2), (y_scale, -1), (scale, -2))
    )
    return _saturated(total * (x_scale * y_scale / scale), _along(zero, total, -2), zero.dtype)


@converter("QLinearConv")
def quantized_conv(node: Node, *inputs: Variable) -> Variable:
    x, x_scale, x_zero, weight, w_scale, w_zero, scale, zero, bias = inputs
    total = integer_conv(node, x, weight, x_zero, w_zero)
    total = total if bias is None else total + _along(bias, total, 1)
    factor = _along(x_scale * w_scale / scale, total, 1)
    return _saturated(total * factor, _along(zero, total, 1), zero.dtype)
