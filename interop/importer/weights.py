"""Which of a model's float tensors are weights to train, and which are settings or statistics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from ...framework.dtypes import Array, float_limits, is_float, widened
from .schemas import subgraphs

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_ALL = range(64)

# The inputs through which training should not reach a tensor.
_SETTINGS: dict[str, Sequence[int]] = {
    **dict.fromkeys(["Shape", "Size", "Range", "ArgMax", "ArgMin", "NonZero", "OneHot"], _ALL),
    **dict.fromkeys(["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"], _ALL),
    **dict.fromkeys(["Resize", "Upsample", "Clip", "Pad", "Dropout", "Pow", "CastLike"], _ALL[1:]),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], _ALL[1:]),
    "BatchNormalization": (3, 4),
}
# The inputs of layers that hold weights, wherever in the file those are kept.
_LAYERS: dict[str, Sequence[int]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "Gemm", "PRelu", "BatchNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "InstanceNormalization", "RMSNormalization"], (1, 2)),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], (1, 2, 3)),
    "GroupNormalization": (1, 2),
    "MatMul": (1,),
}


class Roles:
    """Sorts the names of a graph's initializers and `Constant` nodes by what reads them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.weights = _reaching_outputs(graph)
        self.statistics = {
            name
            for node in _nodes(graph)
            if node.op_type == "BatchNormalization"
            for name in node.input[3:]
        }
        # An exporter that has initializers keeps masks and tables in its `Constant` nodes.
        if any(tensor.data_type in _FLOATS and tensor.dims for tensor in graph.initializer):
            constants = {n.output[0] for n in _nodes(graph) if n.op_type == "Constant" and n.output}
            in_layers = {
                name
                for node in _nodes(graph)
                for position, name in enumerate(node.input)
                if position in _LAYERS.get(node.op_type, ())
            }
            self.weights -= constants - in_layers

    def is_weight(self, name: str, array: Array) -> bool:
        """A lone number is a setting, and a tensor that holds infinity or its stand-in a mask."""
        if (
            name not in self.weights
            or not is_float(array.dtype)
            or not array.ndim
            or not array.size
        ):
            return False
        values, limit = widened(array), min(float(float_limits(array.dtype).max), 1e9)
        return not (np.max(values) >= limit or np.min(values) <= -limit)


def _nodes(graph: onnx.GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from _nodes(inner)


def _reaching_outputs(graph: onnx.GraphProto) -> set[str]:
    """The names from which a gradient's path leads to an output."""
    live = {output.name for output in graph.output}
    for node in reversed(graph.node):
        if live.isdisjoint(node.output):
            continue
        if node.op_type == "Cast" and not any(x.i in _FLOATS for x in node.attribute):
            continue
        settings = _SETTINGS.get(node.op_type, ())
        live.update(name for position, name in enumerate(node.input) if position not in settings)
        for inner in subgraphs(node):
            live |= _reaching_outputs(inner)
    return live
