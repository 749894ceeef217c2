"""A model's file as a message, without the bytes of its large tensors.

Protobuf would hold those twice while it parses, and once for as long as the message lives. So the
three levels of the message that lead to them are read here field by field, as its wire format says.
"""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

from ....framework.errors import FileError
from ....framework.io.stored import SMALLEST_STORED, OpenFile
from ....framework.types.dtypes import Array
from ....framework.types.limits import MOST_GRAPH_BYTES

_VARINT, _DELIMITED = 0, 2  # wire types
_MOST_FIELDS = 1 << 18  # Python would take long over more, so protobuf then gets all the rest.
_TOWARDS_WEIGHTS: dict[type[Message], int] = {
    ModelProto: ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto: GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto: TensorProto.RAW_DATA_FIELD_NUMBER,
}


class Source:
    def __init__(self, path: Path) -> None:
        self.path, self.proto, self._fields = path, ModelProto(), 0
        # The offset and size of each left-out tensor, by its id. Holding it keeps that id its own.
        self._left: dict[int, tuple[Message, int, int]] = {}
        try:
            if (size := path.stat().st_size) > MOST_GRAPH_BYTES or not path.is_file():
                raise FileError(
                    f"cannot load {path}: an ONNX model is a file of less than 2 GiB, and this has "
                    f"{size:,} bytes"
                )
            self._file = OpenFile(path)
            with self._file.as_stream() as stream:
                self._merge(self.proto, stream, self._file.status.st_size)
        except OSError as error:
            raise FileError(f"cannot load {path}: {error.strerror or error}") from None
        except (DecodeError, UnicodeDecodeError):
            hint = "; og.load reads opgraph's own files" if path.suffix.lower() == ".opg" else ""
            raise FileError(
                f"cannot load {path}: it is damaged, or is no ONNX model{hint}"
            ) from None

    def raw_data(self, tensor: TensorProto) -> Array | None:
        """The bytes that were left out of `tensor`, if any were."""
        if id(tensor) not in self._left:
            return None
        _, offset, size = self._left[id(tensor)]
        return self._file.read(offset, size)

    def _merge(self, message: Message, stream: BinaryIO, end: int) -> None:
        pending = stream.tell()  # From here on, nothing has been merged.

        def merge_until(stop: int) -> None:
            stream.seek(pending)
            message.MergeFromString(stream.read(stop - pending))

        while (start := stream.tell()) + SMALLEST_STORED < end and self._fields < _MOST_FIELDS:
            self._fields += 1
            number, kind = divmod(_varint(stream), 8)
            if kind not in (_VARINT, _DELIMITED):
                break
            size, offset = _varint(stream) * (kind == _DELIMITED), stream.tell()
            if offset + size > end:
                raise DecodeError
            if size >= SMALLEST_STORED and number == _TOWARDS_WEIGHTS[type(message)]:
                merge_until(start)
                stream.seek(offset)
                self._enter(message, stream, size)
                pending = offset + size
            stream.seek(offset + size)
        merge_until(end)

    def _enter(self, message: Message, stream: BinaryIO, size: int) -> None:
        if isinstance(message, ModelProto):
            self._merge(message.graph, stream, stream.tell() + size)
        elif isinstance(message, GraphProto):
            self._merge(message.initializer.add(), stream, stream.tell() + size)
        else:
            self._left[id(message)] = message, stream.tell(), size


def _varint(stream: BinaryIO) -> int:
    """Seven bits to a byte, the lowest first. The last byte has its high bit clear."""
    value = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(stream.read(1))
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise DecodeError
