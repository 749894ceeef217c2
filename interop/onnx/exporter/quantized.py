"""Codes and scales as the ops that runtimes know: QDQ for 8 bits, and `MatMulNBits` for 4."""

from __future__ import annotations

from collections.abc import Sequence

from .... import ops
from ....compiler.transforms.layers import layers_of
from ....framework import Block, OperatorWithKernel, Variable
from ....framework.rewrite import close, empty_like, rewrite_ops
from ....framework.types.dtypes import FLOAT32, INT8, UINT8
from ....ops.linalg.contraction import Matmul
from ....ops.linalg.dense import Linear
from ....ops.linalg.narrow import CodingOp, Dequantize, UnpackNibbles
from .rules import known_number, node, result, rule


@rule("quantize_linear", "dequantize_linear", widens=False)
def _coding(
    op: CodingOp, x: Variable, scale: Variable | None, zero: Variable | None
) -> Variable | None:
    """Only weights have a scale for each channel, since runtimes expect no more of activations."""
    is_reading = isinstance(op, Dequantize)
    codes, values = (x.dtype, op.dtype) if is_reading else (op.dtype, x.dtype)
    if (
        scale is None
        or op.block
        or codes not in (INT8, UINT8)
        or {values, scale.dtype} != {FLOAT32}
    ):
        return None
    axes = [axis for axis, size in enumerate(scale.shape) if size != 1]
    if len(axes) > (is_reading and zero is None) or (zero is not None and zero.ndim):
        return None
    scale = ops.reshape(scale, [scale.shape[axis] for axis in axes])
    zero = ops.zeros(scale.shape, codes) if zero is None else zero
    kind, options = (
        "DequantizeLinear" if is_reading else "QuantizeLinear",
        {"axis": axes[0]} if axes else {},
    )
    return result(op, kind, x, scale, zero, dtype=op.dtype, **options)


@rule("unpack_nibbles")
def _unpack(op: UnpackNibbles, x: Variable) -> Variable:
    low = (x + 8) % 16 - 8 if op.inputs[0].dtype == INT8 else x % 16
    return ops.reshape(ops.stack([low, x // 16], -1), op.outputs[0].shape)


def _in_four_bits(weight: Dequantize) -> tuple[Variable, Variable] | None:
    """Its bytes and scales, if they lie as onnxruntime wants them."""
    if len(weight.inputs) < 3 or not isinstance(unpack := weight.inputs[0].op, UnpackNibbles):
        return None
    codes, scales, zeros = weight.inputs
    fits = (codes.dtype, weight.axis, known_number(zeros)) == (UINT8, 1, 8)
    fits &= weight.block in (16, 32, 64, 128, 256)
    is_whole = (
        fits
        and scales.ndim == 2
        and codes.shape == (scales.shape[0], scales.shape[1] * weight.block)
    )
    return (unpack.inputs[0], scales) if is_whole else None


def with_four_bit_products(source: Block) -> Block:
    found: dict[OperatorWithKernel, tuple[int, Variable, Variable]] = {
        x.op: (weight.block, *parts)
        for x in layers_of(source)
        if isinstance(x.op, (Linear, Matmul)) and x.op in source.ops and not x.turned
        if isinstance(weight := x.weight.op, Dequantize) and (parts := _in_four_bits(weight))
        if x.op.inputs[0].dtype == FLOAT32 and x.is_whole
    }
    if not found:
        return source
    block, values = empty_like(source)

    def product(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if op not in found:
            return None
        (x, _, *bias), (length, pairs, scales) = inputs, found[op]
        pairs = ops.reshape(values[pairs], (*scales.shape, length // 2))
        sizes = {"K": x.shape[-1], "N": scales.shape[0], "bits": 4, "block_size": length}
        factors, shape = ops.cast(values[scales], FLOAT32), op.outputs[0].shape
        y = node("com.microsoft.MatMulNBits", x, pairs, factors, shape=shape, **sizes)
        return [sum(bias, y)]

    rewrite_ops(block, source.ops, values, product)
    return close(block, [values[x] for x in source.outputs])
