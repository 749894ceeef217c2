"""Normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from ... import ops
from ...framework import Parameter, Variable
from ...framework.context import Role, building_with
from ...framework.declare import create_global_var, create_parameter
from ...framework.errors import ShapeError
from ...framework.types.dtypes import DTypeLike
from ...ops.tensor.state import chain_assign
from ..arguments import count, number, require_multiple
from .module import Module


def _filled(
    wanted: bool, shape: Sequence[int], value: float, dtype: DTypeLike | None
) -> Parameter | None:
    return create_parameter(shape, dtype, initializer=value) if wanted else None


def _trailing_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, (list, tuple)) and shape else [shape]
    return tuple(count(size, "normalized_shape") for size in sizes)


class _BatchNorm(Module):
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_features = count(num_features, "num_features")
        self.eps = number(eps, "eps", 0)
        # With None, the running statistics are the plain average over all batches.
        self.momentum = None if momentum is None else number(momentum, "momentum", 0, 1)
        shape = [self.num_features]
        self.weight = _filled(affine, shape, 1, dtype)
        self.bias = _filled(affine and bias, shape, 0, dtype)
        self.running_mean = self.running_var = self.num_batches_tracked = None
        if track_running_stats:
            self.running_mean = create_global_var(shape, 0, dtype)
            self.running_var = create_global_var(shape, 1, dtype)
            self.num_batches_tracked = create_global_var([], 0, "int64")

    def forward(self, x: Variable) -> Variable:
        if x.ndim not in self._ranks:
            allowed = " or ".join(map(str, self._ranks))
            raise ShapeError(f"{type(self).__name__} takes {allowed} axes, not {x}")
        momentum, counter = self.momentum, self.num_batches_tracked
        if self.training and counter is not None:
            batches = chain_assign(counter, lambda before: before + 1)
            with building_with(role=Role.UPDATE):
                momentum = 1 / ops.cast(batches, x.dtype) if momentum is None else momentum
        state = self.running_mean, self.running_var, self.weight, self.bias
        from_batch = self.training or counter is None
        return ops.batch_norm(x, *state, from_batch, 0 if momentum is None else momentum, self.eps)


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel of `[batch, channels]` or `[batch, channels, length]`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalizes each channel of `[batch, channels, height, width]`."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalizes each channel of `[batch, channels, depth, height, width]`."""

    _ranks = (5,)


class LayerNorm(Module):
    """Normalizes over the last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = _trailing_shape(normalized_shape)
        self.eps = number(eps, "eps", 0)
        self.weight = _filled(elementwise_affine, self.normalized_shape, 1, dtype)
        self.bias = _filled(elementwise_affine and bias, self.normalized_shape, 0, dtype)

    def forward(self, x: Variable) -> Variable:
        return ops.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Divides by the root mean square over the last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = _trailing_shape(normalized_shape)
        self.eps = None if eps is None else number(eps, "eps", 0)
        self.weight = _filled(elementwise_affine, self.normalized_shape, 1, dtype)

    def forward(self, x: Variable) -> Variable:
        return ops.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """Normalizes each sample's groups of channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_groups = count(num_groups, "num_groups")
        self.num_channels = count(num_channels, "num_channels")
        require_multiple(num_channels, "num_channels", num_groups, "num_groups")
        self.eps = number(eps, "eps", 0)
        self.weight = _filled(affine, [self.num_channels], 1, dtype)
        self.bias = _filled(affine and bias, [self.num_channels], 0, dtype)

    def forward(self, x: Variable) -> Variable:
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
