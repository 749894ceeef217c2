"""Checks of the options that the network ops share."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from ...framework import OperatorWithKernel, Variable
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dims import Shape, format_shape
from ...framework.types.dtypes import is_float
from ...framework.types.shapes import as_int
from ..families import require_same_shape
from ..operands import Operand
from ..tensor.creation import as_array, constant

Ints: TypeAlias = "int | Sequence[int]"


def as_real(value: object, what: str, low: float = -np.inf, high: float = np.inf) -> float:
    """A Python number from `low` to `high`."""
    if not isinstance(value, Real) or value != value:
        raise ArgumentError(f"{what} must be a number, not {value!r}")
    if not low <= float(value) <= high:
        allowed = f"at least {low}" if high == np.inf else f"from {low} to {high}"
        raise ArgumentError(f"{what} must be {allowed}, not {value}")
    return float(value)


def as_count(value: object, what: str, least: int = 1) -> int:
    """An integer of at least `least`."""
    found = as_int(value, what)
    if found < least:
        raise ArgumentError(f"{what} must be at least {least}, not {found}")
    return found


def require_choice(value: object, what: str, *choices: str) -> None:
    if value not in choices:
        raise ArgumentError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def each_axis(value: Any, rank: int, what: str) -> tuple[Any, ...]:
    """An option for each of `rank` spatial axes, from one for all or one for each."""
    given = tuple(value) if isinstance(value, (list, tuple, np.ndarray)) else (value,)
    if len(given) not in (1, rank):
        raise ArgumentError(f"{what} needs one value, or one for each of {rank} axes, not {value}")
    return given * (rank // len(given))


def ints_per_axis(value: Ints, rank: int, what: str, least: int) -> tuple[int, ...]:
    return tuple(as_count(item, what, least) for item in each_axis(value, rank, what))


def require_shape(op: OperatorWithKernel, x: Variable | None, shape: Shape, role: str) -> None:
    """Need an input, if it is given, to have just this shape."""
    if x is not None:
        what = f"{op.type} needs {role}, of shape {format_shape(shape)}, not {x}"
        require_same_shape(op, x.shape, shape, what)


def require_broadcast(op: OperatorWithKernel, x: Variable, shape: Shape, role: str) -> None:
    """Need an input to broadcast to this shape."""
    what = f"{op.type} cannot broadcast the {role} {x} to {format_shape(shape)}"
    if x.ndim > len(shape):
        raise ShapeError(what)
    for size, wanted in zip(reversed(x.shape), reversed(shape), strict=False):
        if size != 1:
            op.require_equal(size, wanted, what)


def given(*inputs: Variable | None) -> list[Variable]:
    return [x for x in inputs if x is not None]


def float_inputs(*operands: Operand | None, required: int = 1) -> list[Any]:
    """Variables, with numbers and arrays in the first one's dtype.

    The operands after the first `required` may be None.
    """
    first = next((x for x in operands if isinstance(x, Variable)), None)
    dtype = first.dtype if first is not None else as_array(operands[0]).dtype

    def converted(x: Any) -> Variable:
        return x if isinstance(x, Variable) else constant(x, dtype if is_float(dtype) else None)

    return [None if x is None and i >= required else converted(x) for i, x in enumerate(operands)]
