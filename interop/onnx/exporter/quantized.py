"""Codes and scales as the ops that runtimes know: QDQ, `MatMulInteger` and `MatMulNBits`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence

from .... import ops
from ....compiler.transforms.layers import Layer, layers_of
from ....framework import Block, OperatorWithKernel, Variable
from ....framework.liveness import all_ops
from ....framework.rewrite import Values, close, empty_like, rewrite_ops
from ....framework.types.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from ....ops.linalg.narrow import CodingOp, Dequantize, RoundToBytes, UnpackNibbles
from .rules import known_number, node, result, rule

MIDDLE = 128  # the unsigned code of 0


def _channel_axes(scale: Variable) -> list[int]:
    return [axis for axis, size in enumerate(scale.shape) if size != 1]


def _coding_node(op: CodingOp, x: Variable, scale: Variable, zero: Variable | None) -> Variable:
    axes = _channel_axes(scale)
    scale = ops.reshape(scale, [scale.shape[axis] for axis in axes])
    zero = None if zero is None else ops.expand(zero, scale.shape)
    kind = "DequantizeLinear" if isinstance(op, Dequantize) else "QuantizeLinear"
    return result(op, kind, x, scale, zero, dtype=op.dtype, **({"axis": axes[0]} if axes else {}))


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
    most_axes = 1 if is_reading and codes == INT8 and zero is None else 0
    if len(_channel_axes(scale)) > most_axes or (zero is not None and zero.ndim):
        return None
    return _coding_node(
        op, x, scale, ops.zeros([], codes) if zero is None and not is_reading else zero
    )


@rule("unpack_nibbles")
def _unpack(op: UnpackNibbles, x: Variable) -> Variable:
    low = (x + 8) % 16 - 8 if op.inputs[0].dtype == INT8 else x % 16
    return ops.reshape(ops.stack([low, x // 16], -1), op.outputs[0].shape)


def unsigned(codes: Array) -> Array:
    return codes.view(UINT8) ^ MIDDLE


def with_quantized_products(source: Block, state: Container[str]) -> tuple[Block, set[str]]:
    """Also gives those of the names of `state` that must be written as `unsigned`.

    Without VNNI, onnxruntime's products of uint8 by int8 saturate, and those of two uint8 do not.
    """
    if not any(isinstance(op, Dequantize) for op in source.ops):
        return source, set()
    uses = Counter([*source.outputs, *(x for op in source.ops for x in op.inputs)])
    rounds = any(isinstance(op, RoundToBytes) for op in all_ops(source.ops))
    moved = {
        op
        for op in source.ops
        if rounds and _is_by_channel(op) and op.inputs[0].name in state and uses[op.inputs[0]] == 1
    }
    layers = [x for x in layers_of(source) if x.is_dense and x.weight.dtype == FLOAT32]
    dense = {x.op: x for x in layers if x.is_whole}
    # onnxruntime would take scales along the summed axis for those of the columns.
    across = {x.weight.op for x in layers if _is_by_channel(x.weight.op) and not _scales_outputs(x)}
    moved -= across
    block, values = empty_like(source)

    def each(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if op in across:
            assert isinstance(op, Dequantize)  # As plain floats, it would round them anew.
            return [_coding_node(op, inputs[0], ops.ones([], FLOAT32), None) * inputs[1]]
        if isinstance(op, Dequantize) and op in moved:
            return [_coding_node(op, inputs[0], inputs[1], ops.full([], MIDDLE, UINT8))]
        if not (layer := dense.get(op)):
            return None
        found = (_by_rows if layer.weight.op in moved else _in_four_bits)(layer, values)
        return None if found is None else [sum(inputs[2:], found)]

    rewrite_ops(block, source.ops, values, each)
    return close(block, [values[x] for x in source.outputs]), {op.inputs[0].name for op in moved}


def _scales_outputs(layer: Layer) -> bool:
    assert layer.weight.op
    return _channel_axes(layer.weight.op.inputs[1]) in ([], [int(layer.turned)])


def _is_by_channel(op: OperatorWithKernel | None) -> bool:
    if not isinstance(op, Dequantize) or op.block or op.absent != (2,):
        return False
    codes, scale = op.inputs
    fits = (codes.dtype, scale.dtype, op.dtype) == (INT8, FLOAT32, FLOAT32)
    return fits and len(_channel_axes(scale)) <= 1


def _by_rows(layer: Layer, values: Values) -> Variable | None:
    """For ranges that the run finds. onnxruntime's zero points cannot differ by row."""
    rounding, weight, shape = layer.op.inputs[0].op, layer.weight.op, layer.op.outputs[0].shape
    assert weight
    if not isinstance(rounding, RoundToBytes) or 1 not in rounding.absent:
        return None
    codes, scales = (values[x] for x in weight.inputs)
    if rounding.axes != (len(shape) - 1,):
        return None
    x, *given = (values[x] for x in rounding.inputs)
    rows, step, zero = rounding.coded(x, None, given[0] if given else None)
    assert zero is not None
    columns = codes if layer.turned else node("Transpose", codes, shape=codes.shape[::-1])
    middle = ops.full([], MIDDLE, UINT8)
    total = node("MatMulInteger", rows, columns, None, middle, shape=shape, dtype=INT32)
    sums = ops.sum(ops.cast(columns, INT32) - MIDDLE, 0, dtype=INT32)
    return (total - ops.cast(zero, INT32) * sums) * ops.flatten(scales) * step


def _in_four_bits(layer: Layer, values: Values) -> Variable | None:
    """If its bytes and scales lie as onnxruntime wants them."""
    weight, x = layer.weight.op, values[layer.op.inputs[0]]
    if layer.turned or not isinstance(weight, Dequantize) or weight.absent:
        return None
    (codes, scales, zeros), length = weight.inputs, weight.block
    fits = (codes.dtype, weight.axis, known_number(zeros), scales.ndim) == (UINT8, 1, 8, 2)
    if not (fits and isinstance(codes.op, UnpackNibbles) and length in (16, 32, 64, 128, 256)):
        return None
    if codes.shape != (scales.shape[0], scales.shape[1] * length):
        return None
    pairs = ops.reshape(values[codes.op.inputs[0]], (*scales.shape, length // 2))
    sizes = {"K": x.shape[-1], "N": scales.shape[0], "bits": 4, "block_size": length}
    factors, shape = ops.cast(values[scales], FLOAT32), layer.op.outputs[0].shape
    return node("com.microsoft.MatMulNBits", x, pairs, factors, shape=shape, **sizes)
