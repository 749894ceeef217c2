"""Integers that stand for floats by a scale and a zero point, and their products."""

from __future__ import annotations

import numpy as np

from ..... import ops
from .....framework import Variable
from .....framework.errors import DTypeError
from .....framework.types.dims import product
from .....framework.types.dtypes import FLOAT64, INT8, INT32, UINT8, DType, is_float, is_integer
from .....framework.types.shapes import as_axis, replaced
from .....ops.linalg.narrow import Dequantize, Quantize
from ...importer.node import Node, converter
from ...importer.reading import FOUR_BITS
from ..neural.windows import conv
from ..precision import upcast
from .matrices import matmul


def _along(values: Variable, x: Variable, axis: int) -> Variable:
    """One value, or one for each position along `axis`, as a number or in the rank of `x`."""
    if product(values.shape) == 1:
        return ops.reshape(values, ())
    if values.ndim > 1:
        return ops.reshape(values, (1,) * (x.ndim - values.ndim) + values.shape)
    return ops.reshape(values, replaced((1,) * x.ndim, as_axis(axis, x.ndim), values.shape[0]))


def _zeros(node: Node, zero: Variable | None, x: Variable, axis: int) -> Variable | None:
    """Equal zero points become one number, from which the compiler knows the range of the codes."""
    if zero is None:
        return None
    if (known := node.constant(zero)) is not None and len(values := np.unique(known)) == 1:
        return ops.full([], values.item(), zero.dtype)
    return _along(zero, x, axis)


def _blocks(node: Node, x: Variable) -> dict[str, int]:
    block = node.get("block_size")
    return {"axis": as_axis(node["axis"], x.ndim), "block": block} if block else {}


def quantized(
    node: Node, x: Variable, scale: Variable, zero: Variable | None, dtype: DType
) -> Variable:
    axis = node.get("axis", 1)
    coding = Quantize(dtype=dtype if zero is None else zero.dtype, **_blocks(node, x))
    return coding(x, _along(scale, x, axis), _zeros(node, zero, x, axis))


def dequantized(
    node: Node, x: Variable, scale: Variable, zero: Variable | None, axis: int = -1
) -> Variable:
    coding = Dequantize(dtype=node.dtype("output_dtype", scale.dtype), **_blocks(node, x))
    return coding(x, _along(scale, x, axis), _zeros(node, zero, x, axis))


def centered(node: Node, x: Variable, zero: Variable | None, axis: int) -> Variable:
    if not is_integer(x.dtype):
        raise DTypeError(f"it needs integers, not {x}")
    return Dequantize(dtype=INT32)(x, None, _zeros(node, zero, x, axis))


def requantized(
    node: Node, steps: Variable, zero: Variable | None, dtype: DType, axis: int = -2
) -> Variable:
    coding = Quantize(dtype=dtype if zero is None else zero.dtype)
    return coding(steps, ops.ones([], steps.dtype), _zeros(node, zero, steps, axis))


@converter("QuantizeLinear")
def quantize(node: Node, x: Variable, scale: Variable, zero: Variable | None) -> Variable:
    precision = node.dtype("precision", scale.dtype)
    precision = precision if is_float(precision) else FLOAT64
    x, scale = ops.cast(x, precision), ops.cast(scale, precision)
    in_four_bits = FOUR_BITS.get(node.get("output_dtype"))
    dtype = node.dtype("output_dtype", UINT8) if in_four_bits is None else in_four_bits
    codes = quantized(node, x, scale, zero, dtype)
    if in_four_bits is not None or zero in node.graph.model.nibbles:
        return ops.clip(codes, *((-8, 7) if codes.dtype == INT8 else (0, 15)))
    return codes


@converter("DequantizeLinear")
def dequantize(node: Node, x: Variable, scale: Variable, zero: Variable | None) -> Variable:
    return dequantized(node, x, scale, zero, node.get("axis", 1))


@converter("MatMulInteger")
def integer_matmul(
    node: Node, x: Variable, y: Variable, x_zero: Variable | None, y_zero: Variable | None
) -> Variable:
    return matmul(node, centered(node, x, x_zero, -2), centered(node, y, y_zero, -1))


@converter("ConvInteger")
def integer_conv(
    node: Node, x: Variable, weight: Variable, x_zero: Variable | None, w_zero: Variable | None
) -> Variable:
    return conv(node, centered(node, x, x_zero, 1), centered(node, weight, w_zero, 0), None)


@converter("QLinearMatMul")
def quantized_matmul(node: Node, *inputs: Variable) -> Variable:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    total = integer_matmul(node, x, y, x_zero, y_zero)
    x_scale, y_scale, scale = (
        _along(upcast(s), total, axis) for s, axis in ((x_scale, -2), (y_scale, -1), (scale, -2))
    )
    return requantized(node, total * (x_scale * y_scale / scale), zero, zero.dtype)


@converter("QLinearConv")
def quantized_conv(node: Node, *inputs: Variable) -> Variable:
    x, x_scale, x_zero, weight, w_scale, w_zero, scale, zero, bias = inputs
    total = integer_conv(node, x, weight, x_zero, w_zero)
    total = total if bias is None else total + _along(bias, total, 1)
    factor = _along(x_scale * w_scale / scale, total, 1)
    return requantized(node, total * factor, zero, x.dtype, 1)
