"""Convolution layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, TypeAlias

from ... import ops
from ...framework import Variable
from ...framework.errors import ArgumentError
from ...framework.types.dtypes import DTypeLike
from ..arguments import count, counts, one_of, require_multiple
from .linear import FirstValue, weight_and_bias
from .module import Module

Sizes: TypeAlias = int | Sequence[int]


class _Windowed(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
    ) -> None:
        self.in_channels = count(in_channels, "in_channels")
        self.out_channels = count(out_channels, "out_channels")
        self.kernel_size = counts(kernel_size, self._rank, "kernel_size")
        self.stride = counts(stride, self._rank, "stride")
        self.dilation = counts(dilation, self._rank, "dilation")
        self.groups = count(groups, "groups")
        require_multiple(in_channels, "in_channels", groups, "groups")
        require_multiple(out_channels, "out_channels", groups, "groups")

    def _create(
        self, rows: int, columns: int, bias: bool, dtype: DTypeLike | None, *first: FirstValue
    ) -> None:
        shape = (rows, columns // self.groups, *self.kernel_size)
        biases = self.out_channels if bias else 0
        self.weight, self.bias = weight_and_bias(shape, biases, dtype, *first)


class _Conv(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike | None = None,
        weight_initializer: FirstValue = None,
        bias_initializer: FirstValue = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = (
            one_of(padding, "padding", ("same", "valid"))
            if isinstance(padding, str)
            else counts(padding, self._rank, "padding", 0)
        )
        if self.padding == "same" and max(self.stride) > 1:
            raise ArgumentError(f"padding 'same' needs a stride of 1, not {stride}")
        modes = "zeros", "reflect", "replicate", "circular"
        self.padding_mode = one_of(padding_mode, "padding_mode", modes)
        initializers = weight_initializer, bias_initializer
        self._create(self.out_channels, self.in_channels, bias, dtype, *initializers)

    def forward(self, x: Variable) -> Variable:
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            x, padding = ops.pad(x, self._margins(), self.padding_mode), 0
        convolve = (ops.conv1d, ops.conv2d, ops.conv3d)[self._rank - 1]
        return convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def _margins(self) -> list[int]:
        """What goes before and after each axis, from the last one."""
        if isinstance(self.padding, str):
            totals = [d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True)]
        else:
            totals = [2 * size for size in self.padding]
        return [size for total in totals[::-1] for size in (total // 2, total - total // 2)]


class Conv1d(_Conv):
    """A convolution over `[batch, channels, length]`."""

    _rank = 1


class Conv2d(_Conv):
    """A convolution over `[batch, channels, height, width]`."""

    _rank = 2


class Conv3d(_Conv):
    """A convolution over `[batch, channels, depth, height, width]`."""

    _rank = 3


class _ConvTranspose(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        dtype: DTypeLike | None = None,
        weight_initializer: FirstValue = None,
        bias_initializer: FirstValue = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = counts(padding, self._rank, "padding", 0)
        self.output_padding = counts(output_padding, self._rank, "output_padding", 0)
        limits = map(max, self.stride, self.dilation)
        if any(size >= limit for size, limit in zip(self.output_padding, limits, strict=True)):
            raise ArgumentError(
                f"output_padding ({output_padding}) must be below the stride or the dilation"
            )
        initializers = weight_initializer, bias_initializer
        self._create(self.in_channels, self.out_channels, bias, dtype, *initializers)

    def forward(self, x: Variable) -> Variable:
        window = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        by_rank = ops.conv_transpose1d, ops.conv_transpose2d, ops.conv_transpose3d
        return by_rank[self._rank - 1](x, self.weight, self.bias, *window)


class ConvTranspose1d(_ConvTranspose):
    """The adjoint of `Conv1d`, with a weight of `[in_channels, out_channels / groups, *kernel]`."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """The adjoint of `Conv2d`, with a weight of `[in_channels, out_channels / groups, *kernel]`."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """The adjoint of `Conv3d`, with a weight of `[in_channels, out_channels / groups, *kernel]`."""

    _rank = 3
