"""What convolution and pooling share: windows over the axes that follow batch and channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...framework import OperatorWithKernel, Variable
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dims import Shape, Size
from ...framework.types.dtypes import Number
from ..tensor.views import along, pad_axis, reshape, slice_axis
from ..tensor.windows import fold, unfold


@dataclass(frozen=True)
class Window:
    """How a window moves along one axis. Negative padding crops."""

    size: int
    stride: int
    before: int
    after: int
    dilation: int = 1

    def __post_init__(self) -> None:
        if min(self.size, self.stride, self.dilation) < 1:
            raise ArgumentError(
                f"the kernel size {self.size}, stride {self.stride} and dilation {self.dilation} "
                "must be at least 1"
            )

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def padded(self, length: Size) -> Size:
        return length + self.before + self.after

    def count(self, length: Size) -> Size:
        """How many windows fit along an axis."""
        return (self.padded(length) - self.span) // self.stride + 1

    def length(self, count: Size) -> Size:
        """The shortest axis along which that many fit."""
        return (count - 1) * self.stride + self.span - self.before - self.after


def require_windows_fit(op: OperatorWithKernel, x: Variable, windows: Sequence[Window]) -> None:
    if x.ndim != len(windows) + 2:
        raise ShapeError(f"{op.type} needs batch, channels and {len(windows)} more axes, not {x}")
    for axis, window in enumerate(windows, 2):
        what = f"{op.type} has a window that is longer than axis {axis} of {x} with its padding"
        op.require_at_most(window.span, window.padded(x.shape[axis]), what)


def pad_or_crop(x: Variable, axis: int, before: int, after: int, fill: Number = 0) -> Variable:
    length = x.shape[axis]
    if before > 0 or after > 0:
        x = pad_axis(x, axis, max(before, 0), length + max(before, 0) + max(after, 0), value=fill)
    if before < 0 or after < 0:
        x = slice_axis(x, axis, max(-before, 0), length + before + after)
    return x


def to_windows(x: Variable, windows: Sequence[Window], fill: Number = 0) -> Variable:
    """[..., *lengths] as [..., *positions, *taps]."""
    first = x.ndim - len(windows)
    for axis, window in enumerate(windows, first):
        x = pad_or_crop(x, axis, window.before, window.after, fill)
    for axis, window in enumerate(windows, first):
        x = unfold(x, axis, window.size, window.stride, window.dilation)
    return x


def from_windows(x: Variable, windows: Sequence[Window], lengths: Shape) -> Variable:
    """The adjoint of `to_windows`."""
    axes = list(enumerate(zip(windows, lengths, strict=True), x.ndim - 2 * len(windows)))
    for axis, (window, length) in reversed(axes):
        x = fold(x, axis, window.padded(length), window.stride, window.dilation)
    for axis, (window, _) in axes:
        x = pad_or_crop(x, axis, -window.before, -window.after)
    return x


def per_channel(vector: Variable, x: Variable) -> Variable:
    """A value for each channel, made to broadcast against `x` [batch, channels, ...]."""
    return along(vector, x, 1) if x.ndim > 2 else vector


def batched(x: Variable, rank: int, build: Callable[[Variable], Any]) -> Any:
    """`build(x)` for an `x` with `rank` spatial axes, which may lack the batch axis."""
    if x.ndim == rank + 2:
        return build(x)
    if x.ndim != rank + 1:
        axes = "channels, " + ("length", "height, width", "depth, height, width")[rank - 1]
        raise ShapeError(f"the input must be [batch, {axes}] or [{axes}], not {x}")
    result = build(reshape(x, (1, *x.shape)))
    if isinstance(result, tuple):
        return tuple(reshape(part, part.shape[1:]) for part in result)
    return reshape(result, result.shape[1:])
