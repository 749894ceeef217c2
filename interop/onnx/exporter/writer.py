"""Writes a finished graph as an ONNX file, with large weights in a second file beside it."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from .... import __version__
from ....framework.io.atomic import replacing
from ....framework.types.dtypes import Array
from .graph import SMALL, Graph, Node, Value

OPSET, IR_VERSION = 20, 9  # the first with Gelu, and the file format of its time
LARGEST_FILE = 2**31 - 1  # what protobuf can read
ALIGNMENT = 2**16  # of external data, so that every system can map it into memory


class _Encoder:
    """Fills messages. Large tensors are left empty, until it is known where their data goes."""

    def __init__(self, fixed: list[Value]) -> None:
        self.names = {value: value.name for value in fixed}
        self.taken, self.counts = set(self.names.values()), Counter[str]()
        self.domains: set[str] = set()
        self.large: list[tuple[onnx.TensorProto, Array]] = []

    def name(self, value: Value | None, kind: str = "") -> str:
        """A name of its own in the whole model, which ONNX asks for."""
        if value is None:
            return ""
        if value not in self.names:
            name = wish = value.name or kind
            while name in self.taken:
                self.counts[wish] += 1
                name = f"{wish}_{self.counts[wish]}"
            self.taken.add(name)
            self.names[value] = name
        return self.names[value]

    def graph(self, proto: onnx.GraphProto, graph: Graph, name: str) -> None:
        proto.name = name
        proto.input.extend(map(self._declared, graph.inputs))
        for node in graph.nodes:
            self._node(proto.node.add(), node)
        proto.output.extend(map(self._declared, graph.outputs))

    def _declared(self, value: Value) -> onnx.ValueInfoProto:
        assert value.type
        shape = [size if isinstance(size, int) else str(size) for size in value.type.shape]
        dtype = helper.np_dtype_to_tensor_dtype(value.type.dtype)
        return helper.make_tensor_value_info(self.name(value), dtype, shape)

    def _node(self, proto: onnx.NodeProto, node: Node) -> None:
        domain, _, proto.op_type = node.kind.rpartition(".")
        if domain:
            proto.domain = domain
            self.domains.add(domain)
        proto.input.extend(map(self.name, node.inputs))
        proto.output.extend(self.name(value, node.kind) for value in node.outputs)
        proto.name = proto.output[0]
        for name, value in node.attributes.items():
            if isinstance(value, Graph):
                attribute = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH)
                self.graph(attribute.g, value, name)
            elif isinstance(value, np.ndarray):
                attribute = proto.attribute.add(name=name, type=onnx.AttributeProto.TENSOR)
                self.tensor(attribute.t, value)
            else:
                is_dtype = isinstance(value, np.dtype)
                plain = helper.np_dtype_to_tensor_dtype(value) if is_dtype else value
                proto.attribute.append(helper.make_attribute(name, plain))

    def tensor(self, proto: onnx.TensorProto, array: Array) -> None:
        proto.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.dims.extend(array.shape)
        if array.nbytes > SMALL:
            self.large.append((proto, np.ascontiguousarray(array).reshape(-1).view(np.uint8)))
        else:
            proto.raw_data = array.tobytes()


def write(graph: Graph, weights: Mapping[Value, Array], path: Path) -> None:
    model = onnx.ModelProto(
        ir_version=IR_VERSION,
        opset_import=[helper.make_opsetid("", OPSET)],
        producer_name="opgraph",
        producer_version=__version__,
    )
    encoder = _Encoder([*graph.inputs, *weights, *graph.outputs])
    encoder.graph(model.graph, graph, "main")
    model.opset_import.extend(helper.make_opsetid(name, 1) for name in sorted(encoder.domains))
    for value, array in weights.items():
        encoder.tensor(model.graph.initializer.add(name=value.name), array)
    # Data lengthens the length fields of all the messages around it, which 1024 bytes cover.
    size = model.ByteSize() + sum(data.nbytes + 1024 for _, data in encoder.large)
    target, beside = Path(os.path.realpath(path)), None
    older = _data_files(target)
    try:
        with replacing(path) as temporary:
            if size > LARGEST_FILE:
                beside = _write_beside(encoder.large, target)
            else:
                for proto, data in encoder.large:
                    proto.raw_data = data.tobytes()
            temporary.write_bytes(model.SerializeToString())
    except BaseException:
        _remove({beside} - older if beside else set())
        raise
    _remove(older - {beside})


def _write_beside(tensors: list[tuple[onnx.TensorProto, Array]], model: Path) -> Path:
    """The file is named for its content, so an older model keeps its own until it is replaced."""
    digest = hashlib.sha256()
    for _, data in tensors:
        digest.update(b"%d " % data.nbytes)
        digest.update(data.data)
    path = model.with_name(f"{model.name}.{digest.hexdigest()[:16]}.data")
    with replacing(path) as temporary, temporary.open("wb") as file:
        for proto, data in tensors:
            file.write(bytes(-file.tell() % ALIGNMENT))
            proto.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": path.name, "offset": file.tell(), "length": data.nbytes}
            for key, value in place.items():
                proto.external_data.add(key=key, value=str(value))
            file.write(data.data)
    return path


def _data_files(model: Path) -> set[Path]:
    """Those that exports to this path have written."""
    pattern = re.compile(re.escape(model.name) + r"\.[0-9a-f]{16}\.data")
    return {path for path in model.parent.glob("*.data") if pattern.fullmatch(path.name)}


def _remove(paths: set[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
