"""The forms of the norms that also give their statistics.

The norm itself still arrives whole. Only a group norm's statistics have a gradient, but PyTorch's
decompositions would give one to all, so those are not used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..... import ops
from .....framework import Variable
from .....framework.types.dims import Size
from .....framework.types.dtypes import UINT8, computing_dtype
from ...cells import Cell
from ...table import converts
from ..neural import STATISTICS, batch_norm, group_norm, layer_norm

Affine = Variable | None


def _moments(x: Variable, axes: Sequence[int], eps: float, keepdims: bool) -> list[Variable]:
    """The mean, and the inverse of the deviation."""
    x = ops.cast(x, computing_dtype(x.dtype))
    variance = ops.var(x, axes, keepdims=keepdims, correction=0)
    return [ops.mean(x, axes, keepdims), ops.rsqrt(variance + eps)]


@converts("native_layer_norm", decomposes=False)
def native_layer_norm(
    x: Variable, shape: Sequence[Size], weight: Affine, bias: Affine, eps: float
) -> list[Variable]:
    moments = _moments(ops.stop_gradient(x), range(-len(shape), 0), eps, keepdims=True)
    return [layer_norm(x, shape, weight, bias, eps), *moments]


@converts("native_group_norm")
def native_group_norm(
    x: Variable,
    weight: Affine,
    bias: Affine,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> list[Variable]:
    grouped = ops.reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    moments = _moments(grouped, range(2, grouped.ndim), eps, keepdims=False)
    return [group_norm(x, groups, weight, bias, eps), *moments]


@converts(
    "native_batch_norm", "_native_batch_norm_legit.default", cells=STATISTICS, decomposes=False
)
def native_batch_norm(
    x: Variable,
    weight: Affine,
    bias: Affine,
    mean: Cell | None,
    variance: Cell | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Variable]:
    y = batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    if not training:
        return [y, ops.zeros(0, x.dtype), ops.zeros(0, x.dtype)]
    return [y, *_moments(ops.stop_gradient(x), [0, *range(2, x.ndim)], eps, keepdims=False)]


@converts("_native_batch_norm_legit.no_stats", decomposes=False)
def without_running(x: Variable, weight: Affine, bias: Affine, *options: Any) -> list[Variable]:
    return native_batch_norm(x, weight, bias, None, None, *options)


@converts("_native_batch_norm_legit_no_training", cells=STATISTICS, decomposes=False)
def evaluating(*arguments: Any) -> list[Variable]:
    *tensors, momentum, eps = arguments
    return native_batch_norm(*tensors, training=False, momentum=momentum, eps=eps)


@converts("_native_batch_norm_legit_functional", decomposes=False)
def giving_running(
    x: Variable, weight: Affine, bias: Affine, mean: Variable, variance: Variable, *options: Any
) -> list[Variable]:
    cells = Cell(mean), Cell(variance)
    found = native_batch_norm(x, weight, bias, *cells, *options)
    return [*found, *(cell.read() for cell in cells)]


@converts("_batch_norm_with_update", cells=STATISTICS, decomposes=False)
def with_update(*arguments: Any) -> list[Variable]:
    """Its last result is a workspace for cuDNN."""
    *tensors, momentum, eps = arguments
    found = native_batch_norm(*tensors, training=True, momentum=momentum, eps=eps)
    return [*found, ops.zeros(0, UINT8)]


@converts("_safe_softmax")
def safe_softmax(x: Variable, axis: int, dtype: Any) -> Variable:
    """A row that is masked throughout gives zeros, and gets no gradient."""
    x = x if dtype is None else ops.cast(x, dtype)
    is_masked = ops.all(x == -float("inf"), axis, keepdims=True)
    return ops.where(is_masked, 0, ops.softmax(ops.where(is_masked, 0, x), axis))
