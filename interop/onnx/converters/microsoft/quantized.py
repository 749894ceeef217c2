"""The ops that onnxruntime's quantizers write. Most are a float op between codes and codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx import helper

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, DTypeError
from .....framework.types.dtypes import FLOAT32, UINT8, is_float
from .....framework.types.shapes import as_axis
from .....ops.linalg.narrow import Dequantize, UnpackNibbles
from ...importer.contributed import contributed
from ...importer.node import Node
from ...importer.schemas import schema_of
from ..math import quantization
from ..math.matrices import plus
from ..math.quantization import centered, dequantized, quantized
from ..neural import windows
from ..neural.recurrent import recurrence
from ..precision import upcast
from ..tensor.slicing import from_front
from . import attention, norms
from .fused import WINDOWS

Maybe = Variable | None


def _coded(*names: str) -> str:
    return " ".join(f"{x}:any {x}_scale {x}_zero_point:any?" for x in names)


_RESULT = "Y_scale Y_zero_point:any? -> Y:any"


def _values(node: Node, inputs: Sequence[Any]) -> list[Variable]:
    """Of each three inputs: codes, their scale and their zero point."""
    return [dequantized(node, *inputs[at : at + 3]) for at in range(0, len(inputs), 3)]


def _between_codes(
    op_type: str, operands: str, convert: Callable[..., Variable], **attributes: Any
) -> None:
    @contributed(op_type, f"{_coded(*operands)} {_RESULT}", **attributes)
    def _(node: Node, *inputs: Any) -> Variable:
        *given, scale, zero = inputs
        values = _values(node, given)
        if is_last := node.get("channels_last"):
            values = [ops.movedim(x, -1, 1) for x in values]
        y = quantized(node, convert(node, *values), scale, zero, given[0].dtype)
        return ops.movedim(y, 1, -1) if is_last else y


def _softmax(node: Node, x: Variable) -> Variable:
    axis = as_axis(node["axis"], x.ndim)
    rows = x if node["opset"] >= 13 else ops.flatten(x, axis)
    return ops.reshape(ops.softmax(rows, axis), x.shape)


_between_codes("QLinearAdd", "AB", lambda node, *values: ops.add(*node.broadcast(*values)))
_between_codes("QLinearMul", "AB", lambda node, *values: ops.multiply(*node.broadcast(*values)))
_between_codes("QLinearSigmoid", "X", lambda node, x: ops.sigmoid(x))
_between_codes(
    "QLinearLeakyRelu", "X", lambda node, x: ops.leaky_relu(x, node["alpha"]), alpha=0.01
)
_between_codes("QLinearSoftmax", "X", _softmax, axis=-1, opset=int)
_between_codes(
    "QLinearGlobalAveragePool",
    "X",
    lambda node, x: ops.mean(x, range(2, x.ndim), keepdims=True),
    channels_last=0,
)
_between_codes(
    "QLinearAveragePool",
    "X",
    windows.average_pool,
    **dict.fromkeys(["channels_last", "ceil_mode", "count_include_pad"], 0),
    **{name: x for name, x in WINDOWS.items() if name not in ("group", "dilations")},
)
contributed("QuantizeLinear", "x scale zero_point:any? -> y:any", axis=1)(quantization.quantize)
contributed("DequantizeLinear", "x:any scale zero_point:any? -> y", axis=1)(quantization.dequantize)


@contributed("QLinearWhere", f"condition:any {_coded('A', 'B')} {_RESULT}")
def where(node: Node, condition: Variable, *inputs: Any) -> Variable:
    values = node.broadcast(condition, *_values(node, inputs[:6]))
    return quantized(node, ops.where(*values), inputs[6], inputs[7], inputs[0].dtype)


@contributed("QLinearConcat", "Y_scale Y_zero_point:any inputs:any* -> Y:any", axis=int)
def concat(node: Node, scale: Variable, zero: Variable, *inputs: Variable) -> Variable:
    if len(inputs) % 3:
        raise ArgumentError("it needs codes, a scale and a zero point for each part")
    return quantized(node, ops.concat(_values(node, inputs), node["axis"]), scale, zero, zero.dtype)


@contributed(
    "QLinearConv",
    f"{_coded('X', 'W')} Y_scale Y_zero_point:any B:int? -> Y:any",
    channels_last=0,
    **WINDOWS,
)
def conv(node: Node, x: Variable, *others: Any) -> Variable:
    if not node["channels_last"]:
        return quantization.quantized_conv(node, x, *others)
    return ops.movedim(quantization.quantized_conv(node, ops.movedim(x, -1, 1), *others), 1, -1)


@contributed(
    "QGemm",
    f"{_coded('A', 'B')} C:int? Y_scale? Y_zero_point:any? -> Y:any",
    alpha=1.0,
    transA=0,
    transB=0,
)
def quantized_gemm(node: Node, *inputs: Any) -> Variable:
    x, x_scale, x_zero, y, y_scale, y_zero, bias, scale, zero = inputs
    x, y = centered(node, x, x_zero, 0), centered(node, y, y_zero, 1 - node["transB"])
    total = plus((x.T if node["transA"] else x) @ (y.T if node["transB"] else y), bias)
    factor = ops.flatten(x_scale * y_scale * node["alpha"])
    if scale is None:
        return total * factor
    return quantization.requantized(node, total * (factor / scale), zero, inputs[0].dtype)


@contributed(
    "MatMulIntegerToFloat",
    "A:any B:any a_scale b_scale a_zero_point:any? b_zero_point:any? bias? -> Y",
)
def integer_matmul(node: Node, *inputs: Any) -> Variable:
    x, y, x_scale, y_scale, x_zero, y_zero, bias = inputs
    total = quantization.integer_matmul(node, x, y, x_zero, y_zero)
    found = total * (upcast(x_scale) * upcast(y_scale))
    return ops.cast(plus(found, None if bias is None else upcast(bias)), x_scale.dtype)


@contributed("DynamicQuantizeMatMul", "A B:any b_scale b_zero_point:any? bias? -> Y")
def dynamic_matmul(
    node: Node, x: Variable, y: Variable, y_scale: Variable, y_zero: Maybe, bias: Maybe
) -> Variable:
    standard = helper.make_node("DynamicQuantizeLinear", ["x"], ["y", "scale", "zero"])
    codes, scale, zero = node.graph.expand(schema_of("", standard.op_type, 11), standard, [x])
    return integer_matmul(node, codes, y, scale, y_scale, zero, y_zero, bias)


@contributed(
    "QAttention",
    "input:any weight:any bias input_scale weight_scale mask_index:int? input_zero_point:any? "
    "weight_zero_point:any? past? -> output present?",
    do_rotary=0,
    past_present_share_buffer=0,
    **attention.SHARED,
)
def quantized_attention(node: Node, *inputs: Any) -> Sequence[Maybe]:
    x, weight, bias, x_scale, w_scale, mask, x_zero, w_zero, past = inputs
    x, weight = dequantized(node, x, x_scale, x_zero), dequantized(node, weight, w_scale, w_zero)
    return attention.attention(node, x, weight, bias, mask, past, None)


@contributed(
    "DynamicQuantizeLSTM",
    "X W:any R:any B? sequence_lens:int? initial_h? initial_c? P? "
    "W_scale W_zero_point:any R_scale R_zero_point:any -> Y? Y_h? Y_c?",
    direction="forward",
    hidden_size=int,
    input_forget=0,
    clip=float,
    activations=list[str],
    activation_alpha=list[float],
    activation_beta=list[float],
)
def lstm(node: Node, x: Variable, *inputs: Any) -> Sequence[Variable]:
    """Its weights are [directions, in, out]. The activations are not rounded."""
    weights = (
        _values(node, [codes, *(ops.reshape(y, (y.shape[0], 1, -1)) for y in coding)])[0]
        for codes, coding in ((inputs[0], inputs[7:9]), (inputs[1], inputs[9:]))
    )
    return recurrence(node, x, *(ops.swapaxes(y, 1, 2) for y in weights), *inputs[2:7])


_TABLES = "word", "position", "segment", "gamma", "beta"


@contributed(
    "QEmbedLayerNormalization",
    " ".join(
        f"{before} " + " ".join(f"{x}{kind}{'?' * (x == 'segment')}" for x in _TABLES)
        for before, kind in [
            ("input_ids:int segment_ids:int?", ":any"),
            ("mask:int?", "_scale"),
            ("", "_zero_point:any"),
        ]
    )
    + " -> output mask_index:int",
    epsilon=1e-12,
)
def embed_layer_norm(node: Node, ids: Variable, segments: Maybe, *inputs: Any) -> Sequence[Maybe]:
    parts = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    tables: Any = [None if x is None else dequantized(node, x, *others) for x, *others in parts]
    word, position, segment, gamma, beta = tables
    return norms.embed_layer_norm(
        node, ids, segments, word, position, segment, gamma, beta, inputs[5], None
    )


def _in_blocks(node: Node, codes: Variable, scales: Variable, zeros: Maybe, axis: int) -> Variable:
    """What codes of `bits` stand for. Those in uint8 are packed along the last axis."""
    bits, block = node.choice("bits", 4, 8), node["block_size"]
    if block < 1:
        raise ArgumentError(f"its block_size is {block}")
    if codes.dtype == UINT8 and codes not in node.graph.model.nibbles:
        if bits == 4:
            codes = UnpackNibbles()(codes)
            if zeros is not None and zeros.dtype == UINT8:
                zeros = UnpackNibbles()(zeros)[..., : scales.shape[-1]]
        zeros = ops.full([], 2 ** (bits - 1), UINT8) if zeros is None else zeros
    if zeros is None or not is_float(zeros.dtype):
        return Dequantize(dtype=FLOAT32, axis=axis, block=block)(codes, scales, zeros)
    scales, zeros = (ops.repeat_interleave(upcast(x), block, axis) for x in (scales, zeros))
    return (codes - zeros) * scales


@contributed(
    "MatMulNBits",
    "A B:any scales zero_points:any? g_idx! bias? -> Y",
    K=int,
    N=int,
    block_size=int,
    bits=4,
    accuracy_level=0,
    weight_prepacked=0,
)
def matmul_in_few_bits(
    node: Node, x: Variable, codes: Variable, scales: Variable, zeros: Maybe, bias: Maybe
) -> Variable:
    node.choice("weight_prepacked", 0)
    if codes.dtype != UINT8:
        raise DTypeError(f"it needs codes of uint8, not {codes}")
    codes, scales = (ops.reshape(part, (node["N"], -1)) for part in (codes, scales))
    zeros = None if zeros is None else ops.reshape(zeros, (node["N"], -1))
    weight = _in_blocks(node, codes, scales, zeros, 1)[:, : node["K"]]
    found = ops.linear(upcast(x), weight, None if bias is None else upcast(bias))
    return ops.cast(found, x.dtype)


@contributed(
    "GatherBlockQuantized",
    "data:any indices:int scales zero_points:any? -> output",
    bits=4,
    block_size=128,
    gather_axis=0,
    quantize_axis=1,
)
def gather_in_few_bits(
    node: Node, codes: Variable, indices: Variable, scales: Variable, zeros: Maybe
) -> Variable:
    table = _in_blocks(node, codes, scales, zeros, as_axis(node["quantize_axis"], codes.ndim))
    axis = as_axis(node["gather_axis"], table.ndim)
    found = ops.index_select(table, axis, from_front(node, indices, table.shape[axis]))
    return ops.cast(found, scales.dtype)
