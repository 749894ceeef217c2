"""The element types, and PyTorch's rules for combining them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from .errors import DTypeError

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = npt.DTypeLike
Array: TypeAlias = npt.NDArray[Any]
ArrayModule: TypeAlias = Any  # NumPy, or a module with its interface
Number: TypeAlias = bool | int | float

BOOL: DType = np.dtype("bool")
UINT8: DType = np.dtype("uint8")
INT8: DType = np.dtype("int8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
DTYPES = (BOOL, UINT8, INT8, INT16, INT32, INT64, FLOAT32, FLOAT64)

_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2}


def as_dtype(dtype: DTypeLike) -> DType:
    """The supported dtype that `dtype` names."""
    try:
        found = None if dtype is None else np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found not in DTYPES:
        known = ", ".join(map(str, DTYPES))
        raise DTypeError(f"the dtype {dtype!s} is not supported; use one of {known}")
    return DTYPES[DTYPES.index(found)]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def dtype_of_number(number: Number) -> DType:
    """The dtype that a Python number has when nothing else decides it."""
    return BOOL if isinstance(number, bool) else INT64 if isinstance(number, int) else FLOAT32


def promote(first: DType, second: DType) -> DType:
    """The dtype that holds both. Unlike in NumPy, an integer never widens a float."""
    if _CATEGORY[first.kind] != _CATEGORY[second.kind]:
        return max(first, second, key=lambda dtype: _CATEGORY[dtype.kind])
    return np.promote_types(first, second)


def result_dtype(*ranks: Iterable[DType]) -> DType:
    """Promote groups of operands, strongest first: tensors, 0-d tensors, Python numbers.

    A weaker group matters only if it is of a higher category (bool, integer, float).
    """
    result: DType | None = None
    for group in ranks:
        joined: DType | None = None
        for dtype in group:
            joined = dtype if joined is None else promote(joined, dtype)
        if joined is not None and (
            result is None or _CATEGORY[joined.kind] > _CATEGORY[result.kind]
        ):
            result = joined
    return FLOAT32 if result is None else result


def extreme(dtype: DType, *, highest: bool) -> Number:
    """The highest or lowest value of a dtype: infinite for floats."""
    if is_float(dtype):
        return float("inf") if highest else float("-inf")
    if dtype == BOOL:
        return highest
    return int(np.iinfo(dtype).max if highest else np.iinfo(dtype).min)


def cast_without_loss(array: Array, dtype: DType) -> Array | None:
    """`array` as `dtype`, or None if a value would not survive. Floats may round to floats."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in _CATEGORY:
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if is_float(array.dtype) and is_float(dtype):
            return converted
        # The way back alone would miss a change of sign, and the comparison alone a rounding.
        survives = (converted.astype(array.dtype) == array) & (converted == array)
    return converted if survives.all() else None
