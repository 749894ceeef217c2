"""Reductions, running totals and sorting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.types.dtypes import DType
from ..table import convert_each, converts

Axes = Sequence[int] | int | None


def _axes(axes: Axes) -> Axes:
    """To PyTorch, an empty list means all axes."""
    return None if axes == [] else axes


def _totalling(function: Callable[..., Variable]) -> Callable[..., Variable]:
    return lambda x, axes=None, keepdims=False, *, dtype: function(x, _axes(axes), keepdims, dtype)


def _reducing(function: Callable[..., Variable]) -> Callable[..., Variable]:
    return lambda x, axes=None, keepdims=False: function(x, _axes(axes), keepdims)


def _with_indices(find: Callable[..., Variable]) -> Callable[..., tuple[Variable, Variable]]:
    """Unlike in `amax`, one element alone gets the gradient."""

    def convert(x: Variable, axis: int, keepdims: bool) -> tuple[Variable, Variable]:
        indices = find(x, axis, True)
        values = ops.gather(x, axis, indices) if x.ndim else x
        return (
            (values, indices)
            if keepdims
            else (ops.squeeze(values, axis), ops.squeeze(indices, axis))
        )

    return convert


def _spreads(function: Callable[..., Variable], name: str) -> dict[str, Callable[..., Any]]:
    def corrected(x: Variable, axes: Axes, *, correction: float | None, keepdim: bool) -> Variable:
        return function(x, _axes(axes), keepdims=keepdim, correction=correction)

    def with_mean(x: Variable, axes: Axes, *, correction: float | None, keepdim: bool) -> Any:
        return corrected(x, axes, correction=correction, keepdim=keepdim), ops.mean(
            x, _axes(axes), keepdim
        )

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


convert_each(
    {
        **{name: _totalling(getattr(ops, name)) for name in ("sum", "mean", "prod")},
        **{
            name: _reducing(getattr(ops, name))
            for name in ("amax", "amin", "logsumexp", "count_nonzero")
        },
        **{
            name: getattr(ops, name)
            for name in ("all", "any", "argmax", "argmin", "cumsum", "cumprod", "topk")
        },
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
