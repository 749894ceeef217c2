"""Reductions, running totals and sorting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.lowering import Combiner, neutral
from ....framework.types.dims import Size
from ....framework.types.dtypes import INT64, DType
from ..table import convert_each, converts

Axes = Sequence[int] | int | None


def _axes(axes: Axes) -> Axes:
    """To PyTorch, an empty list means all axes."""
    return None if axes == [] else axes


def _totalling(function: Callable[..., Variable]) -> Callable[..., Variable]:
    return lambda x, axes=None, keepdims=False, *, dtype: function(x, _axes(axes), keepdims, dtype)


def _reducing(function: Callable[..., Variable]) -> Callable[..., Variable]:
    return lambda x, axes=None, keepdims=False: function(x, _axes(axes), keepdims)


def _picked(x: Variable, axis: int, indices: Variable, keepdims: bool) -> list[Variable]:
    """Values and their indices. Unlike in `amax`, one element alone gets the gradient."""
    pair = [ops.gather(x, axis, indices) if x.ndim else x, indices]
    return pair if keepdims else [ops.squeeze(part, axis) for part in pair]


def _with_indices(find: Callable[..., Variable]) -> Callable[..., list[Variable]]:
    return lambda x, axis, keepdims: _picked(x, axis, find(x, axis, True), keepdims)


@converts("kthvalue")
def kthvalue(x: Variable, k: Size, axis: int, keepdims: bool) -> list[Variable]:
    order = ops.argsort(x, axis)
    return _picked(x, axis, ops.narrow(order, axis, k - 1, 1) if x.ndim else order, keepdims)


def _running_extreme(wins: Callable[..., Variable], combiner: Combiner) -> Callable[..., Any]:
    """The latest of equal elements wins, and so does the latest NaN."""

    def step(best: list[Variable], new: list[Variable]) -> tuple[list[Variable], Variable]:
        is_better = wins(new[0], best[0]) | ops.isnan(new[0])
        best = [ops.where(is_better, *pair) for pair in zip(new, best, strict=True)]
        return best, best[1]

    def convert(x: Variable, axis: int) -> list[Variable]:
        if not x.ndim:
            return [x, ops.zeros((), INT64)]
        rows = ops.movedim(ops.stop_gradient(x), axis, 0)
        worst = ops.full(rows.shape[1:], neutral(combiner, x.dtype), x.dtype)
        first = [worst, ops.zeros(worst.shape, INT64)]
        _, indices = ops.scan(step, first, [rows, ops.arange(rows.shape[0])])
        return _picked(x, axis, ops.movedim(indices, 0, axis), keepdims=True)

    return convert


def _spreads(function: Callable[..., Variable], name: str) -> dict[str, Callable[..., Any]]:
    def corrected(x: Variable, axes: Axes, *, correction: float | None, keepdim: bool) -> Variable:
        return function(x, _axes(axes), keepdims=keepdim, correction=correction)

    def with_mean(x: Variable, axes: Axes, *, correction: float | None, keepdim: bool) -> Any:
        spread = corrected(x, axes, correction=correction, keepdim=keepdim)
        return spread, ops.mean(x, _axes(axes), keepdim)

    return {f"{name}.correction": corrected, f"{name}_mean.correction": with_mean}


@converts("linalg_vector_norm")
def vector_norm(
    x: Variable, p: float, axes: Axes, keepdims: bool, *, dtype: DType | None
) -> Variable:
    return ops.norm(x, p, _axes(axes), keepdims, dtype)


@converts("norm")
def norm(
    x: Variable,
    p: float | None,
    axes: Axes = None,
    keepdims: bool = False,
    *,
    dtype: DType | None = None,
) -> Variable:
    return vector_norm(x, 2 if p is None else p, axes, keepdims, dtype=dtype)


for _name in ("sum", "mean", "prod"):
    converts(_name)(_totalling(getattr(ops, _name)))
for _name in ("amax", "amin", "logsumexp", "count_nonzero"):
    converts(_name)(_reducing(getattr(ops, _name)))
for _name in ("all", "any", "argmax", "argmin", "cumsum", "cumprod", "topk"):
    converts(_name)(getattr(ops, _name))

convert_each(
    {
        "cummax": _running_extreme(ops.greater_equal, "maximum"),
        "cummin": _running_extreme(ops.less_equal, "minimum"),
        **_spreads(ops.var, "var"),
        **_spreads(ops.std, "std"),
        "max.default": lambda x: ops.max(x),
        "min.default": lambda x: ops.min(x),
        "max.dim": _with_indices(ops.argmax),
        "min.dim": _with_indices(ops.argmin),
        "sort": lambda x, dim, descending, *, stable=True: ops.sort(x, dim, descending),
        "argsort": lambda x, dim, descending, *, stable=True: ops.argsort(x, dim, descending),
    }
)
