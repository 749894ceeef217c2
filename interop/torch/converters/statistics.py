"""Medians, quantiles, counting, searching and distances. Each arrives as one composite."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.types.dtypes import INT64
from ....ops.linalg.distances import COMPUTE_MODES
from ....ops.reduce.counting import grouped
from ....ops.reduce.quantiles import Median, MedianOfAll, Quantile, fractions
from ..table import convert_each, converts


def _ranking(prefix: str, skip_nan: bool) -> dict[str, Callable[..., Any]]:
    def median(x: Variable, axis: int | None = None, keepdims: bool = False) -> Any:
        if axis is None:
            return MedianOfAll(skip_nan=skip_nan)(x)
        return Median(axis=axis, keepdims=keepdims, skip_nan=skip_nan)(x)

    def quantile(
        x: Variable, q: Variable | float, axis: int | None, keepdims: bool, *, interpolation: str
    ) -> Variable:
        op = Quantile(axis=axis, keepdims=keepdims, skip_nan=skip_nan, interpolation=interpolation)
        return op(x, fractions(q, x))

    return {f"{prefix}median": median, f"{prefix}quantile": quantile}


def _distinct(
    x: Variable, inverse: bool, counts: bool, axis: int | None = None, *, consecutive: bool = False
) -> tuple[Variable, Variable, Variable]:
    """Without an axis, what is not asked for is empty."""
    values, groups = grouped(x, axis, consecutive)
    if axis is not None:
        return values, groups.inverse, groups.counts
    empty = ops.zeros(0, INT64)
    return values, groups.inverse if inverse else empty, groups.counts if counts else empty


_runs = functools.partial(_distinct, consecutive=True)


@converts("cdist", "_cdist_forward")
def cdist(x: Variable, y: Variable, p: float, mode: int | None) -> Variable:
    return ops.cdist(x, y, p, COMPUTE_MODES[mode or 0])


@converts("tensordot")
def tensordot(x: Variable, y: Variable, x_axes: Sequence[int], y_axes: Sequence[int]) -> Variable:
    return ops.tensordot(x, y, (x_axes, y_axes))


convert_each(
    {
        **_ranking("", skip_nan=False),
        **_ranking("nan", skip_nan=True),
        "_unique": lambda x, _, inverse: _distinct(x, inverse, False)[:2],
        "_unique2": lambda x, _, inverse, counts: _distinct(x, inverse, counts),
        "unique_dim": lambda x, axis, _, inverse, counts: _distinct(x, inverse, counts, axis),
        "unique_consecutive": _runs,
        "unique_dim_consecutive": lambda x, axis, inverse, counts: _runs(x, inverse, counts, axis),
        "bincount": ops.bincount,
        "searchsorted": ops.searchsorted,
        "bucketize": ops.bucketize,
        "cosine_similarity": ops.cosine_similarity,
    }
)
