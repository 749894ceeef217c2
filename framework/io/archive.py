"""The `.opg` container: a safetensors file of state, with the graph as one more tensor.

Its one metadata key holds a manifest as sorted JSON, since safetensors writes several keys in
varying order.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..errors import FileError
from ..runtime.allocation import require_memory
from ..types.dtypes import UINT8, Array, DType, as_dtype, bfloat16
from ..types.shapes import TensorType
from ..variable import State
from .atomic import replacing
from .stored import OpenFile, StoredArray

FORMAT_VERSION = 1
GRAPH_TENSOR = "__program__"
OF_CLONES = "__clones__/"  # before the names of state that only a clone of the program has
METADATA_KEY = "opgraph"
STEP_KEY = "opgraph.step"  # in the metadata of an exported model's state, which has no manifest
_CHECKING_THREADS = 4
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


@dataclass(frozen=True)
class Manifest:
    """What a `.opg` file says of itself."""

    step: int
    checksums: dict[str, int]  # the CRC-32 of each tensor
    optimizer_state: list[str]  # the tensors that only training needs
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        fields = asdict(self)
        return _sorted_json({**fields, "checksum": zlib.crc32(_sorted_json(fields).encode())})

    @staticmethod
    def from_json(text: str, path: Path) -> Manifest:
        try:
            fields = json.loads(text)
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise FileError(
                    f"cannot load {path}: it has format version {version}, and this opgraph reads "
                    f"up to {FORMAT_VERSION}; upgrade opgraph"
                )
            optimizer_state = list(map(str, fields["optimizer_state"]))
            manifest = Manifest(int(fields["step"]), dict(fields["checksums"]), optimizer_state)
            if manifest.to_json() == _sorted_json(fields) and 0 <= manifest.step < 2**63:
                return manifest
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            pass
        raise FileError(f"cannot load {path}: its metadata is damaged")


def _sorted_json(fields: object) -> str:
    return json.dumps(fields, sort_keys=True, separators=(",", ":"))


def _as_stored(array: Array) -> Array:
    """safetensors takes an array's memory as it lies, whatever its strides say."""
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def _checksum(array: Array) -> int:
    return zlib.crc32(_as_stored(array).reshape(-1).view(np.uint8).data)


def write_archive(
    path: Path,
    graph: bytes,
    state: Mapping[str, Array],
    step: int,
    optimizer_state: Iterable[str],
    of_clones: Mapping[str, Array],
) -> None:
    check_names(path, state)
    tensors = {name: _as_stored(array) for name, array in state.items()}
    tensors |= {OF_CLONES + name: _as_stored(array) for name, array in of_clones.items()}
    tensors[GRAPH_TENSOR] = np.frombuffer(graph, np.uint8)
    checksums = {name: _checksum(array) for name, array in tensors.items()}
    manifest = Manifest(step, checksums, sorted(optimizer_state))
    with replacing(path) as temporary:
        try:
            save_file(tensors, temporary, {METADATA_KEY: manifest.to_json()})
        except SafetensorError as error:
            raise FileError(f"cannot write {path}: {error}") from error


def stream_archive(
    path: Path,
    graph: bytes,
    states: Sequence[State],
    step: int,
    optimizer_state: Iterable[str],
    of_clones: Sequence[State],
    read: Callable[[State], Array],
) -> None:
    """Like `write_archive`, with one array in memory at a time, which safetensors cannot do.

    The header has the checksums, so it is written last, into room for the longest that it can be.
    """
    check_names(path, (x.name for x in states))
    named = {x.name: x for x in states} | {OF_CLONES + x.name: x for x in of_clones}
    named = dict(
        sorted(named.items(), key=lambda item: -item[1].dtype.itemsize)
    )  # All stay aligned.
    types = {name: x.type for name, x in named.items()} | {
        GRAPH_TENSOR: TensorType((len(graph),), UINT8)
    }
    ends = itertools.accumulate((x.count_bytes({}) for x in types.values()), initial=0)
    entries = {
        name: {"dtype": dtype_code(x.dtype), "shape": x.shape, "data_offsets": offsets}
        for (name, x), offsets in zip(types.items(), itertools.pairwise(ends), strict=True)
    }
    manifest = Manifest(step, dict.fromkeys(types, 2**32 - 1), sorted(optimizer_state))

    def header() -> bytes:
        content = {"__metadata__": {METADATA_KEY: manifest.to_json()}, **entries}
        return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()

    room = len(header()) // 8 * 8 + 24  # The manifest's own checksum may grow by nine digits.
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.seek(8 + room)
        for name in types:
            array = _as_stored(read(named[name]) if name in named else np.frombuffer(graph, UINT8))
            manifest.checksums[name] = _checksum(array)
            file.write(array.reshape(-1).view(UINT8).data)
            del array
        file.seek(0)
        file.write(room.to_bytes(8, "little") + header().ljust(room))


def check_names(path: Path, names: Iterable[str]) -> None:
    for name in names:
        if name in (GRAPH_TENSOR, "__metadata__") or name.startswith(OF_CLONES):
            raise FileError(f"cannot write {path}: the format reserves {name!r}; rename that state")


class Archive:
    """An open safetensors file. Its manifest is None if opgraph did not write it."""

    def __init__(self, path: Path, file: Any, content: OpenFile) -> None:
        self.path, self._file, self._content = path, file, content
        text = (file.metadata() or {}).get(METADATA_KEY)
        self.manifest = None if text is None else Manifest.from_json(text, path)
        step = self.manifest.step if self.manifest else (file.metadata() or {}).get(STEP_KEY, "")
        self.step = int(step) if re.fullmatch("0*[0-9]{1,18}", str(step)) or self.manifest else None
        names = set(file.keys())
        listed = self.manifest.checksums.keys() if self.manifest else names - {GRAPH_TENSOR}
        if odd := names ^ listed:
            raise FileError(
                f"cannot load {path}: it is damaged: its tensors and its metadata "
                f"disagree on {min(odd)!r}"
            )
        clones = {name for name in names if self.manifest and name.startswith(OF_CLONES)}
        self.names = sorted(names - {GRAPH_TENSOR} - clones)
        self.of_clones = {name.removeprefix(OF_CLONES): name for name in sorted(clones)}

    def graph(self) -> bytes:
        if self.manifest is None or GRAPH_TENSOR not in self.manifest.checksums:
            raise FileError(
                f"cannot load {self.path}: it holds tensors but no program; build the program, "
                "then call og.load_state(program, path)"
            )
        return self.read(GRAPH_TENSOR).tobytes()

    def read(self, name: str) -> Array:
        """One tensor, checked."""
        stored = self._file.get_slice(name).get_dtype()
        elements = math.prod(self._file.get_slice(name).get_shape())
        size = elements * max(int("".join(filter(str.isdigit, stored[:3])) or 8) // 8, 1)
        require_memory(2 * size, f"loading {name!r} from {self.path}")  # A scope will copy it.
        if stored == "BF16":
            bfloat16()  # This makes the type known to NumPy.
        try:
            array = self._file.get_tensor(name)
        except (TypeError, ValueError, AttributeError):
            raise FileError(
                f"cannot load {self.path}: {name!r} has the dtype {stored}, which is not supported"
            ) from None
        if self.manifest and _checksum(array) != self.manifest.checksums[name]:
            raise FileError(f"cannot load {self.path}: it is damaged: {name!r} fails its checksum")
        return array

    def float_types(self, names: Iterable[str]) -> dict[str, TensorType]:
        """Those of the named tensors that are floats."""
        tensors = {name: self._file.get_slice(name) for name in names}
        return {
            name: TensorType(tuple(x.get_shape()), as_dtype(_FLOATS[x.get_dtype()]))
            for name, x in tensors.items()
            if x.get_dtype() in _FLOATS
        }

    def stored(self, types: Mapping[str, TensorType]) -> dict[str, StoredArray]:
        """Those of a large file's tensors that have these types and pass their checksums.

        They need not be read yet. Of the others, `read` says what is wrong.
        """
        content = self._content
        is_one_file = os.path.samestat(content.status, self.path.stat())  # A save may come between.
        if not (content.is_large and is_one_file and sys.byteorder == "little"):
            return {}
        length = int.from_bytes(content.read(0, 8).tobytes(), "little")
        header, found = json.loads(content.read(8, length).tobytes()), {}
        for name, wanted in types.items():
            entry = header[name]
            if (entry["dtype"], tuple(entry["shape"])) == (dtype_code(wanted.dtype), wanted.shape):
                offset = 8 + length + entry["data_offsets"][0]
                listed, size = self.manifest and self.manifest.checksums, wanted.count_bytes({})
                checksum = listed[name] if listed else content.checksum(offset, size)
                found[name] = StoredArray(content, offset, wanted, checksum)
        try:
            with futures.ThreadPoolExecutor(_CHECKING_THREADS) as pool:
                intact = list(pool.map(StoredArray.is_intact, found.values()))
        except RuntimeError:  # No thread can start, as when the main one has ended.
            intact = [x.is_intact() for x in found.values()]
        return dict(itertools.compress(found.items(), intact))


def dtype_code(dtype: DType) -> str:
    plain = f"{dtype.kind.upper()}{8 * dtype.itemsize}"
    return {"bool": "BOOL", "bfloat16": "BF16"}.get(dtype.name, plain)


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    try:
        path.open("rb").close()  # Python says better than safetensors why a file does not open.
        content = OpenFile(path)
        with safe_open(path, framework="np") as file:
            yield Archive(path, file, content)
    except OSError as error:
        raise FileError(f"cannot load {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise FileError(
            f"cannot load {path}: it is damaged, cut short, or no safetensors file ({error})"
        ) from None
