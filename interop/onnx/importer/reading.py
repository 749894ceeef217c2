"""Reading a model's tensors and their external data, none of which is trusted."""

from __future__ import annotations

import math
import os
from collections import Counter
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ....framework.errors import DTypeError, FileError
from ....framework.runtime.allocation import require_memory
from ....framework.types.dims import format_shape
from ....framework.types.dtypes import INT8, UINT8, Array, DType, as_dtype, is_supported
from ....framework.types.limits import MOST_AXES
from .source import Source

# Each as the dtype that holds two of them.
FOUR_BITS: dict[int, DType] = {TensorProto.INT4: INT8, TensorProto.UINT4: UINT8}
_MAX_REREADS = 4  # Tied weights share their bytes, but a small file must not fill the memory.


def dtype_of(code: int) -> DType:
    """The dtype of one of ONNX's element types."""
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise DTypeError(f"{code} is no element type of ONNX")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    if not is_supported(dtype):
        raise DTypeError(f"the type {TensorProto.DataType.Name(code).lower()} is not supported")
    return as_dtype(dtype)


class TensorReader:
    """Reads the tensors of a model, whose external data must lie in its file's folder."""

    def __init__(self, source: Source | None) -> None:
        self._source, path = source, source and source.path
        # Caches keep a model and its data as links into one store, which is then its folder too.
        homes = [path.parent, Path(os.path.realpath(path)).parent] if path else []
        self.folders = [Path(os.path.realpath(home)) for home in homes]
        self.taken: Counter[Path] = Counter()  # bytes, from each file

    def read(self, tensor: TensorProto, in_pairs: bool = False) -> Array:
        """With `in_pairs`, a tensor of 4 bits as a vector of bytes."""
        dtype = FOUR_BITS[tensor.data_type] if in_pairs else dtype_of(tensor.data_type)
        shape = tuple(tensor.dims)
        what = f"the tensor {tensor.name!r}"
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise FileError(
                f"{what} has the impossible shape {format_shape(shape[: MOST_AXES + 1])}"
            )
        shape = ((math.prod(shape) + 1) // 2,) if in_pairs else shape
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                content = self._external(tensor, math.prod(shape) * dtype.itemsize, what)
                array = np.frombuffer(content, dtype).reshape(shape)
            elif self._source and (raw := self._source.raw_data(tensor)) is not None:
                array = raw.view(dtype).reshape(shape)
            elif in_pairs:
                content = tensor.raw_data or bytes([x % 256 for x in tensor.int32_data])
                array = np.frombuffer(content, dtype).reshape(shape)
            else:
                array = numpy_helper.to_array(tensor)
        except (ValueError, OverflowError):
            raise FileError(
                f"{what} does not hold {dtype}{format_shape(shape)}, as it says"
            ) from None
        return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array

    def _external(self, tensor: TensorProto, size: int, what: str) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        what += f" has its data in {location!r}"
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not (offset.isdigit() and length.isdigit()) or int(length) != size:
            raise FileError(
                f"{what}, {length} bytes at offset {offset}, but its shape needs {size}"
            )
        try:
            path = self._located(location, what)
            total = path.stat().st_size
            if int(offset) + size > total:
                raise FileError(f"{what}, which ends before the {size} bytes at offset {offset}")
            self.taken[path] += size
            if self.taken[path] > _MAX_REREADS * total:
                raise FileError(f"{what}, whose bytes too many other tensors claim as well")
            require_memory(2 * size, f"{what}, and")  # A run will copy it.
            with path.open("rb") as file:
                file.seek(int(offset))
                return file.read(size)
        except OSError as error:
            raise FileError(f"{what}: {error.strerror or error}") from None

    def _located(self, location: str, what: str) -> Path:
        if not self.folders:
            raise FileError(f"{what}, but the model has no folder; load that data first")
        if not isinstance(location, str) or "\0" in location:
            raise FileError(f"{what}, which is no file's name")
        path = Path(os.path.realpath(self.folders[0] / location))
        climbs = os.path.isabs(location) or os.pardir in Path(os.path.normpath(location)).parts
        if climbs or not any(map(path.is_relative_to, self.folders)):
            raise FileError(
                f"{what}, which is outside the model's folder; put the file itself there"
            )
        if not path.is_file():
            raise FileError(f"{what}, but there is no such file")
        return path
