"""Which of a model's float tensors are weights to train, and which are settings or statistics."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from ....framework.types.dtypes import Array, float_limits, is_float, widened
from ....framework.types.limits import MOST_AXES
from .reading import dtype_of
from .schemas import subgraphs

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_ALL = range(64)
_ATTRIBUTE = re.compile(r"[A-Za-z][\w.]*")
_PYTORCH_CONSTANT = re.compile(r".*/Constant(_\d+)?_output_0")
_MAX_UNTIED_BYTES = 1 << 26

# The inputs through which training should not reach a tensor.
_SETTINGS: dict[str, Sequence[int]] = {
    **dict.fromkeys(["Shape", "Size", "Range", "ArgMax", "ArgMin", "NonZero", "OneHot"], _ALL),
    **dict.fromkeys(["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"], _ALL),
    **dict.fromkeys(["Resize", "Upsample", "Clip", "Pad", "Dropout", "Pow", "CastLike"], _ALL[1:]),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "GatherBlockQuantized"], _ALL[1:]),
    **dict.fromkeys(["MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"], (2, 3)),
    "QAttention": (3, 4),
    "DynamicQuantizeLSTM": _ALL[8:],
    "BatchNormalization": (3, 4),
    "RotaryEmbedding": _ALL[1:],
    "GroupQueryAttention": (7, 8),
}
_READS_CODES = re.compile(r"Q[A-Z].*|.*(Quantize|quantize|Integer|NBits).*")
# The inputs of layers that hold weights, wherever in the file those are kept.
_LAYERS: dict[str, Sequence[int]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "Gemm", "PRelu", "BatchNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "InstanceNormalization", "RMSNormalization"], (1, 2)),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], (1, 2, 3)),
    "GroupNormalization": (1, 2),
    **dict.fromkeys(["MatMul", "FusedMatMul", "SimplifiedLayerNormalization"], (1,)),
    **dict.fromkeys(["FusedConv", "NhwcConv", "FusedGemm", "GemmFastGelu", "Attention"], (1, 2)),
    **dict.fromkeys(["FastGelu", "BiasGelu", "BiasSplitGelu", "BiasAdd"], (1,)),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], (2, 3, 4)),
    **dict.fromkeys(["GroupNorm", "SkipGroupNorm"], (1, 2, 4)),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "MultiHeadAttention": (3,),
}


class Roles:
    """Sorts the names of a model's initializers and `Constant` nodes by what reads them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph, nodes = model.graph, list(_nodes(model.graph))
        self.statistics = {
            x for n in nodes if n.op_type == "BatchNormalization" for x in n.input[3:]
        }
        self.in_layers = {
            name
            for node in nodes
            for position, name in enumerate(node.input)
            if position in _LAYERS.get(node.op_type, ())
        }
        self._read_as_numbers = {x.name for x in graph.output}.union(
            *(node.input for node in nodes if not _READS_CODES.fullmatch(node.op_type))
        )
        self.candidates = _reaching_outputs(graph)
        self.copies = _equal_weights(model)
        self.declared = _declared_by_pytorch(model)
        if not _is_traced(model):  # A parameter is trained even as an exponent or a bound.
            self.candidates.update(name for name, trained in self.declared.items() if trained)
        # An exporter that has initializers keeps masks and tables in its `Constant` nodes.
        has_initializers = any(x.data_type in _FLOATS and x.dims for x in graph.initializer)
        if (is_pytorch := model.producer_name == "pytorch") or has_initializers:
            constants = {
                name for node in nodes if node.op_type == "Constant" for name in node.output
            }
            self.candidates -= constants - (set() if is_pytorch else self.in_layers)
        # An optimizer makes initializers of those nodes, under their old names.
        self.candidates -= {
            x.name for x in graph.initializer if _PYTORCH_CONSTANT.fullmatch(x.name)
        }

    def are_codes(self, name: str) -> bool:
        """Whether only quantized ops read it."""
        return name not in self._read_as_numbers

    def is_weight(self, name: str, array: Array) -> bool:
        """A lone number is a setting, and a tensor that holds infinity or its stand-in a mask."""
        if name not in self.candidates or not is_float(array.dtype) or not array.size:
            return False
        values, limit = widened(array), min(float(float_limits(array.dtype).max), 1e9)
        is_mask = np.max(values) >= limit or np.min(values) <= -limit
        return not is_mask and self.declared.get(name, array.ndim > 0)


def _declared_by_pytorch(model: onnx.ModelProto) -> dict[str, bool]:
    """For the initializers of which PyTorch's exporters tell it, whether they are parameters."""
    graph, declared = model.graph, {}
    if _is_traced(model):  # Only a module's own tensors are initializers under such names.
        names = [*(x.name for x in graph.initializer), *_equal_weights(model)]
        return dict.fromkeys(filter(_ATTRIBUTE.fullmatch, names), True)
    signature = "".join(x.value for x in graph.metadata_props if x.key.endswith("graph_signature"))
    parameters = set(re.findall(r"PARAMETER target='([^']*)'", signature))
    for info in graph.value_info if signature else ():
        for note in info.metadata_props:
            if note.key.endswith("InputSpec.kind"):
                declared[info.name] = note.value == "PARAMETER"
            elif note.key.endswith("folded_from"):
                declared[info.name] = not parameters.isdisjoint(note.value.split("'"))
    return declared


def _is_traced(model: onnx.ModelProto) -> bool:
    """Whether it is from PyTorch's older exporter, which leaves no notes.

    onnxruntime drops the notes of the newer one too, and declares all its domains when it saves.
    """
    is_optimized = any(x.domain == "com.microsoft.nchwc" for x in model.opset_import)
    return model.producer_name == "pytorch" and not (model.graph.metadata_props or is_optimized)


def _equal_weights(model: onnx.ModelProto) -> dict[str, TensorProto]:
    """The weights that PyTorch stored only once for being equal, as a new model's biases are.

    It leaves an `Identity` node for each, and training must not tie them.
    """
    tensors = {x.name: x for x in model.graph.initializer if x.data_type in _FLOATS}
    copies, room = {}, _MAX_UNTIED_BYTES
    for node in model.graph.node if _is_traced(model) else ():
        if node.op_type == "Identity" and len(node.input) == len(node.output) == 1:
            source = tensors.get(node.input[0])
            if source is not None and (room := room - _bytes_of(source)) >= 0:
                copies[node.output[0]] = source
    return copies


def _bytes_of(tensor: TensorProto) -> int:
    return abs(math.prod(tensor.dims[:MOST_AXES])) * dtype_of(tensor.data_type).itemsize


def _nodes(graph: onnx.GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from _nodes(inner)


def _reaching_outputs(graph: onnx.GraphProto) -> set[str]:
    """The names from which a gradient's path leads to an output."""
    live = {output.name for output in graph.output}
    makers = {name: node for node in graph.node for name in node.output if name}
    pending = list(live)
    while pending:
        if (node := makers.get(pending.pop())) is None:
            continue
        for name in node.output:
            makers.pop(name, None)
        if node.op_type == "Cast" and not any(x.i in _FLOATS for x in node.attribute):
            continue
        settings = _SETTINGS.get(node.op_type, ())
        reached = {name for position, name in enumerate(node.input) if position not in settings}
        reached.update(*map(_reaching_outputs, subgraphs(node)))
        pending += reached - live
        live |= reached
    return live
