"""Arithmetic on Python's numbers and on dims, which stays exact until it meets a tensor.

`2 * pi / x.shape[0]` is a Python float if the size is fixed. If the size is a named dim, it is a
weakly typed variable: it has the default dtype, but keeps the float64 that it was rounded from, and
takes the dtype of any tensor that it meets. So both cases give the same result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from ...framework import Variable, op_function
from ...framework.context import building_with, dtype_or_default, without_op_ids
from ...framework.hints.calls import checked
from ...framework.types.dims import Dim
from ...framework.types.dtypes import FLOAT64, is_float
from ..tensor.creation import Cast

P = ParamSpec("P")


def is_number(value: object) -> bool:
    if isinstance(value, Variable):
        return value.exact is not None
    return isinstance(value, (bool, int, float, np.number, np.bool_, Dim))


def weakly_typed(exact: Variable) -> Variable:
    """A 0-d float64 or integer, as a variable that acts like a Python number."""
    number = exact
    if is_float(exact.dtype):
        with without_op_ids():
            number = Cast(dtype=dtype_or_default())(exact)
    number.exact = exact
    return number


def math_function(function: Callable[P, Variable]) -> Callable[P, Variable]:
    """`op_function`, for an elementwise op. If all its operands are numbers, so is its result."""

    plain: Callable[..., Variable] = checked(function)

    @functools.wraps(function)
    def build(*args: Any, **kwargs: Any) -> Variable:
        is_tensor = args and isinstance(last := args[-1], Variable) and last.exact is None
        if is_tensor or not _are_numbers((*args, *kwargs.values())):
            return plain(*args, **kwargs)
        with building_with(float_dtype=FLOAT64):
            result = plain(*map(_exact, args), **{key: _exact(x) for key, x in kwargs.items()})
        return weakly_typed(_exact(result))

    return op_function(build)


def _are_numbers(arguments: Sequence[object]) -> bool:
    """Options aside. NumPy's scalars count, but on their own they keep their dtypes."""
    for x in arguments:
        if not (is_number(x) or x is None or isinstance(x, str)):
            return False
    return not all(isinstance(x, np.generic) for x in arguments)


def _exact(value: Any) -> Any:
    return value.exact if isinstance(value, Variable) and value.exact is not None else value
