"""Checks of the arguments that layers, initializers and optimizers are made with."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..framework.errors import ArgumentError
from ..ops.neural.options import as_count, as_real, require_choice

count = as_count  # an integer of at least 1, or of at least `least`


def counts(value: object, length: int, what: str, least: int = 1) -> tuple[int, ...]:
    """`length` such integers, given as one or as a list."""
    listed = list(value) if isinstance(value, (list, tuple)) else [value] * length
    if len(listed) != length:
        raise ArgumentError(f"{what} must be one integer or a list of {length}, not {value!r}")
    return tuple(count(item, what, least) for item in listed)


def number(value: object, what: str, low: float = -math.inf, high: float = math.inf) -> float:
    """A number from `low` to `high`. A bool is taken for a flag in the wrong place."""
    if isinstance(value, bool):
        raise ArgumentError(f"{what} must be a number, not {value!r}")
    return as_real(value, what, low, high)


def one_of(value: str, what: str, options: Sequence[str]) -> str:
    require_choice(value, what, *options)
    return value


def require_multiple(value: int, what: str, divisor: int, divisor_name: str) -> None:
    if value % divisor:
        raise ArgumentError(f"{what} ({value}) must be a multiple of {divisor_name} ({divisor})")
