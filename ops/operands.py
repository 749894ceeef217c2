"""Turning what users pass to an op into variables of the right dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ..framework import Variable
from ..framework.context import dtype_or_default
from ..framework.errors import DTypeError
from ..framework.types.dims import Dim
from ..framework.types.dtypes import INT64, DType, is_float, is_integer, kind_of, result_dtype
from .tensor.creation import as_array, cast, constant, dtype_of_number, full

Operand: TypeAlias = "Variable | Dim | npt.ArrayLike"

_KINDS = {"b": "bools", "i": "integers", "f": "floats"}


def as_variable(x: Operand) -> Variable:
    return x if isinstance(x, Variable) else constant(x)


def as_float(x: Operand) -> Variable:
    """`x`, in the default dtype if it is no float."""
    return promoted(x, floating=True)[0]


def as_indices(x: Operand, what: str = "indices") -> Variable:
    """Integers of any width as int64."""
    x = as_variable(x)
    if not is_integer(x.dtype):
        raise DTypeError(f"{what} must be integers, not {x}")
    return cast(x, INT64)


def promoted(*operands: Operand, floating: bool = False) -> list[Variable]:
    """The operands in their common dtype, by PyTorch's rules. With `floating` that is a float."""
    if (dtype := _only_float(operands)) is not None:
        return [x if isinstance(x, Variable) else full((), x, dtype) for x in operands]  # pyright: ignore[reportArgumentType]
    given = [_unwrap(x) for x in operands]
    dtype = common_dtype(*given)
    if floating and not is_float(dtype):
        dtype = dtype_or_default()
    # A list of Python's floats is cast as it was given: by way of float32 it would lose digits.
    return [
        cast(original, dtype) if isinstance(x, (Variable, np.ndarray)) else full((), x, dtype)
        for original, x in zip(operands, given, strict=True)
    ]


def common_dtype(*operands: Operand) -> DType:
    if (dtype := _only_float(operands)) is not None:
        return dtype
    given = [_unwrap(x) for x in operands]
    given = [0.0 if _is_weak_float(x) else x for x in given]
    floats = [x.dtype for x in given if isinstance(x, Variable) and is_float(x.dtype)]
    tensors, scalars, numbers = [], [], []
    for x in given:
        if isinstance(x, (Variable, np.ndarray)):
            follows = isinstance(x, np.ndarray) and floats and is_float(x.dtype)
            (tensors if x.ndim else scalars).append(result_dtype(floats) if follows else x.dtype)
        else:
            numbers.append(dtype_of_number(x))
    return result_dtype(tensors, scalars, numbers)


def _only_float(operands: Sequence[Operand]) -> DType | None:
    """The usual case, which needs no rules: variables of one float dtype, and Python's numbers."""
    dtype = None
    for x in operands:
        if isinstance(x, Variable) and x.exact is None and (dtype is None or x.dtype is dtype):
            dtype = x.dtype
        elif type(x) not in (int, float):
            return None
    return dtype if dtype is not None and is_float(dtype) else None


def _is_weak_float(x: object) -> bool:
    return isinstance(x, Variable) and x.exact is not None and is_float(x.dtype)


def _unwrap(x: Operand) -> Any:
    if isinstance(x, np.generic) and kind_of(x.dtype) in "biuf":
        return x.item()
    return x if isinstance(x, (Variable, Dim, bool, int, float)) else as_array(x)


def require_dtype(op_type: str, kinds: str, *inputs: Variable) -> DType:
    """The one dtype of `inputs`. `kinds` has a letter for each allowed: bool, integer, float."""
    first = inputs[0]
    if kind_of(first.dtype).replace("u", "i") not in kinds:
        allowed = " or ".join(_KINDS[kind] for kind in kinds)
        raise DTypeError(f"{op_type} takes {allowed}, not {first}; cast it first")
    for other in inputs[1:]:
        if other.dtype != first.dtype:
            raise DTypeError(f"{op_type} needs one dtype, but got {first} and {other}; cast one")
    return first.dtype
