"""The element types, and PyTorch's rules for combining them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ..errors import DTypeError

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
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
_OF_NUMPY = (BOOL, UINT8, INT8, INT16, INT32, INT64, FLOAT16, FLOAT32, FLOAT64)
_BY_NAME = {key: dtype for dtype in _OF_NUMPY for key in (dtype, dtype.name)}

_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2}


@functools.cache
def bfloat16() -> DType:
    """NumPy lacks it, and the library that adds it is imported only when it is asked for."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def kind_of(dtype: DType) -> str:
    """NumPy's letter for the kind of a dtype, but "f" for bfloat16, whose own is "V"."""
    return "f" if dtype.kind == "V" and dtype.type.__name__ == "bfloat16" else dtype.kind


def is_supported(dtype: DType) -> bool:
    return dtype in _OF_NUMPY or is_half(dtype)


def as_dtype(dtype: DTypeLike) -> DType:
    """The supported dtype that `dtype` names."""
    if isinstance(dtype, (np.dtype, str)) and (known := _BY_NAME.get(dtype)) is not None:
        return known
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16()
    try:
        found = None if dtype is None else np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):
        found = None
    if isinstance(dtype, int):
        raise DTypeError(f"the dtype {dtype} is a number; a shape is one argument, as in [2, 3]")
    if found is None or not is_supported(found):
        known = ", ".join(map(str, [*_OF_NUMPY, "bfloat16"]))
        raise DTypeError(f"the dtype {dtype!s} is not supported; use one of {known}")
    return _OF_NUMPY[_OF_NUMPY.index(found)] if found in _OF_NUMPY else bfloat16()


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or kind_of(dtype) == "f"


def is_half(dtype: DType) -> bool:
    """Whether it is float16 or bfloat16. Values are stored in those, but computed in float32."""
    return dtype.itemsize == 2 and is_float(dtype)


def computing_dtype(dtype: DType) -> DType:
    return FLOAT32 if is_half(dtype) else dtype


def float_limits(dtype: DType) -> np.finfo[Any]:
    if dtype.kind == "f":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def widened(array: Array) -> Array:
    """`array` in the dtype that it is computed in."""
    return array.astype(FLOAT32) if is_half(array.dtype) else array


def converted(array: Array, dtype: DType) -> Array:
    """`array` as `dtype`. As in PyTorch, the way to and from a half leads through float32."""
    if array.dtype != dtype and (is_half(dtype) or is_half(array.dtype)):
        array = array.astype(FLOAT32, copy=False)
    return array.astype(dtype, copy=False)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def promote(first: DType, second: DType) -> DType:
    """The dtype that holds both. Unlike in NumPy, an integer never widens a float."""
    if first == second or _category(first) != _category(second):
        return max(first, second, key=_category)
    return np.promote_types(computing_dtype(first), computing_dtype(second))


def _category(dtype: DType) -> int:
    return _CATEGORY[kind_of(dtype)]


def result_dtype(*ranks: Iterable[DType]) -> DType:
    """Promote groups of operands, strongest first: tensors, 0-d tensors, Python numbers.

    A weaker group matters only if it is of a higher category (bool, integer, float).
    """
    result: DType | None = None
    for group in ranks:
        joined: DType | None = None
        for dtype in group:
            joined = dtype if joined is None else promote(joined, dtype)
        if joined is not None and (result is None or _category(joined) > _category(result)):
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
    if kind_of(array.dtype) not in _CATEGORY:
        return None
    with np.errstate(all="ignore"):
        result = converted(array, dtype)
        if is_float(array.dtype) and is_float(dtype):
            return result
        old, new = widened(array), widened(result)
        # The way back alone would miss a change of sign, and the comparison alone a rounding.
        survives = (new.astype(old.dtype) == old) & (new == old)
    return result if survives.all() else None
