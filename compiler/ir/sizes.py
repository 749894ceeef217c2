"""What the compiler may assume of a named dim, whose size only a run knows.

One schedule cannot suit both `[n, 3]` with a million rows and with two. So sizes fall into a few
*classes*, and a plan is compiled for one class of each dim. The class follows from the run's sizes
alone, so the bits of a result never depend on which shapes a process happened to see first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from ...framework.types import dims
from ...framework.types.dims import Dim, Factor, Size


class SizeClass(NamedTuple):
    least: int
    most: float
    typical: int  # what heuristics take it for


CLASSES = (
    SizeClass(0, 15, 4),
    SizeClass(16, 191, 64),
    SizeClass(192, 2047, 512),
    SizeClass(2048, 65535, 8192),
    SizeClass(65536, math.inf, 262144),
)
UNKNOWN = SizeClass(0, math.inf, 64)  # such as a dim that the run binds

Classes: TypeAlias = tuple[tuple[str, SizeClass], ...]  # by the name of the dim
Range: TypeAlias = tuple[float, float]

_assumed = ContextVar[Classes]("assumed", default=())


def class_of(size: int) -> SizeClass:
    return exactly(1) if size == 1 else next(found for found in CLASSES if size <= found.most)


def exactly(size: int) -> SizeClass:
    return SizeClass(size, size, size)


def exact_sizes() -> dict[str, Size]:
    return {name: x.least for name, x in _assumed.get() if x.least == x.most}


@contextmanager
def assuming(classes: Classes) -> Iterator[None]:
    token = _assumed.set(classes)
    try:
        yield
    finally:
        _assumed.reset(token)


def typical(size: Size) -> int:
    return _estimates(size, _assumed.get())[0] if isinstance(size, Dim) else size


def few(size: Size) -> int:
    """The size for a small batch, by which to judge whether there will be enough of something."""
    return _estimates(size, _assumed.get())[1] if isinstance(size, Dim) else size


def surely_at_most(low: Size, high: Size) -> bool:
    """Whether `low <= high` in every run that the plan serves."""
    return dims.is_at_most(low, high) or _range(high - low, dict(_assumed.get()))[0] >= 0


@functools.lru_cache(maxsize=4096)
def _estimates(size: Dim, classes: Classes) -> tuple[int, int]:
    known = dict.fromkeys(size.symbols, UNKNOWN) | dict(classes)
    usual = {name: x.typical for name, x in known.items()}
    small = {name: min(max(x.least, 4), x.typical) for name, x in known.items()}
    return dims.evaluate(size, usual), dims.evaluate(size, small)


def _range(size: Size, classes: Mapping[str, SizeClass]) -> Range:
    if not isinstance(size, Dim):
        return size, size
    low = high = 0.0
    for monomial, coefficient in size.terms:
        ranges = [_factor_range(factor, classes) for factor in monomial]
        if any(least < 0 for least, _ in ranges):
            return -math.inf, math.inf
        ends = [
            0 if 0 in side else coefficient * math.prod(side)
            for side in zip((1, 1), *ranges, strict=True)
        ]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _factor_range(factor: Factor, classes: Mapping[str, SizeClass]) -> Range:
    if isinstance(factor, str):
        return classes.get(factor, UNKNOWN)[:2]
    left, right = _range(factor.left, classes), _range(factor.right, classes)
    if factor.function != "floordiv":
        pick = min if factor.function == "min" else max
        return pick(left[0], right[0]), pick(left[1], right[1])
    if left[0] < 0 or right[0] < 1:
        return -math.inf, math.inf
    return left[0] // right[1], left[1] / right[0]
