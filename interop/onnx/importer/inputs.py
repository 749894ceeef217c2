"""A model's inputs. One that has an initializer of its name has that as its default."""

from __future__ import annotations

import re

import onnx

from ....framework import Variable
from ....framework.declare import data
from ....framework.errors import DTypeError, Error, FileError
from ....framework.types.dtypes import Array
from ....framework.types.limits import MOST_AXES
from .reading import dtype_of

# What exporters write for a size that they do not know. Such dims need not be equal.
_PLACEHOLDER = re.compile(
    r"[\W_]*|-\d+|0|none|null|nan|n/a|unk|unknown|undefined|dyn|dynamic|any|variable", re.IGNORECASE
)
_FIRST_IR_WITH_DEFAULTS = 4  # Before it, every initializer had to be listed as an input.


def declare_input(info: onnx.ValueInfoProto, default: Array | None = None) -> Variable:
    what = f"the input {info.name!r}"
    if not info.type.HasField("tensor_type"):
        raise DTypeError(f"{what} is no tensor; sequences, maps and optionals are not supported")
    tensor = info.type.tensor_type
    if not tensor.HasField("shape") or len(tensor.shape.dim) > MOST_AXES:
        raise FileError(f"{what} needs a declared rank, of at most {MOST_AXES}")
    # A default need not have the size that other inputs give a dim, so its own dims are unnamed.
    shape = [s if default is None or isinstance(s, int) else None for s in _declared_shape(info)]
    try:
        return data(info.name, shape, dtype_of(tensor.elem_type), default=default)
    except Error as error:
        raise FileError(f"{what}: {error.message}") from error


def _declared_shape(info: onnx.ValueInfoProto) -> list[int | str | None]:
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (None if _PLACEHOLDER.fullmatch(dim.dim_param.strip()) else dim.dim_param)
        for dim in info.type.tensor_type.shape.dim
    ]


def has_open_shape(info: onnx.ValueInfoProto) -> bool:
    return not all(isinstance(size, int) for size in _declared_shape(info))


def inputs_with_defaults(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return {}
    initialized = {tensor.name for tensor in model.graph.initializer}
    return {info.name: info for info in model.graph.input if info.name in initialized}


def lists_all_weights(model: onnx.ModelProto) -> bool:
    """Whether its exporter made an input of every initializer, meant to be fed or not."""
    tensors, listed = model.graph.initializer, inputs_with_defaults(model)
    return all(x.name in listed for x in tensors) and any(len(x.dims) > 1 for x in tensors)
