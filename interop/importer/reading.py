"""Reading a model's file, its tensors and their external data, none of which is trusted."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from ...framework.dims import format_shape
from ...framework.dtypes import Array, DType, as_dtype, is_supported
from ...framework.errors import DTypeError, FileError

MAX_RANK = 32
MAX_BYTES = 2**31  # of a protobuf message


def read_model(path: Path) -> onnx.ModelProto:
    """The message in a file, without its external data."""
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size >= MAX_BYTES
            content = b"" if too_large else file.read(os.fstat(file.fileno()).st_size)
        if too_large:
            raise FileError(f"cannot load {path}: an ONNX file holds less than 2 GiB")
        return onnx.ModelProto.FromString(content)
    except OSError as error:
        raise FileError(f"cannot load {path}: {error.strerror or error}") from None
    except (DecodeError, UnicodeDecodeError):
        raise FileError(f"cannot load {path}: it is damaged, or is no ONNX model") from None


def dtype_of(code: int) -> DType:
    """The dtype of one of ONNX's element types."""
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise DTypeError(f"{code} is no element type of ONNX")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    if not is_supported(dtype):
        raise DTypeError(f"the type {TensorProto.DataType.Name(code).lower()} is not supported")
    return as_dtype(dtype)


def read_tensor(tensor: TensorProto, folder: Path | None) -> Array:
    """The value of a tensor. Its external data must lie in `folder`."""
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    what = f"the tensor {tensor.name!r}"
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise FileError(f"{what} has the impossible shape {format_shape(shape[: MAX_RANK + 1])}")
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            content = _external(tensor, folder, math.prod(shape) * dtype.itemsize, what)
            array = np.frombuffer(content, dtype).reshape(shape)
        else:
            array = numpy_helper.to_array(tensor)
    except (ValueError, OverflowError):
        raise FileError(f"{what} does not hold {dtype}{format_shape(shape)}, as it says") from None
    return array.view(np.uint8) != 0 if dtype.kind == "b" else array


def _external(tensor: TensorProto, folder: Path | None, size: int, what: str) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what += f" has its data in {location!r}"
    if folder is None:
        raise FileError(f"{what}, but the model has no folder; load that data first")
    if not isinstance(location, str) or "\0" in location:
        raise FileError(f"{what}, which is no file's name")
    root = Path(os.path.realpath(folder))
    path = Path(os.path.realpath(root / location))
    if os.path.isabs(location) or not path.is_relative_to(root):
        raise FileError(f"{what}, which is outside the model's folder; put the file itself there")
    offset, length = entries.get("offset", "0"), entries.get("length", str(size))
    if not (offset.isdigit() and length.isdigit()) or int(length) != size:
        raise FileError(f"{what}, {length} bytes at offset {offset}, but its shape needs {size}")
    try:
        if not path.is_file():
            raise FileError(f"{what}, but there is no such file")
        if int(offset) + size > path.stat().st_size:
            raise FileError(f"{what}, which ends before the {size} bytes at offset {offset}")
        with path.open("rb") as file:
            file.seek(int(offset))
            return file.read(size)
    except OSError as error:
        raise FileError(f"{what}: {error.strerror or error}") from None
