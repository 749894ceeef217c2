"""Maxima and means of windows that slide over the spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.errors import ArgumentError
from ...framework.types.dims import Shape, product
from ...framework.types.dtypes import INT32, INT64, extreme
from ...framework.types.shapes import as_int
from ..math.elementwise import where
from ..operands import Operand, as_variable, require_dtype
from ..reduce import reduction
from ..tensor.creation import cast, iota, ones
from ..tensor.views import reshape
from .options import Ints, ints_per_axis
from .spatial import Window, batched, from_windows, pad_or_crop, require_windows_fit, to_windows

NOWHERE = 2**31 - 1  # The place of padding, after all real ones.


def places_in(lengths: Shape) -> Variable:
    """The flat index of each element of an image. In 32 bits it fills whole vectors."""
    return reshape(cast(iota(product(lengths)), INT32), lengths)


def first_maximum(values: Variable, places: Variable, axes: list[int]) -> Variable:
    """The place of the first maximum along `axes`, or as in PyTorch that of the last NaN."""
    hits = where(values == reduction.max(values, axes, keepdims=True), places, NOWHERE)
    found = reduction.min(where(values != values, ~places, hits), axes, keepdims=True)
    return where(found < 0, ~found, found)


class PoolOp(CompositeOp):
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool = False

    @property
    def taps(self) -> list[int]:
        return list(range(-len(self.kernel_size), 0))

    def windows(self) -> list[Window]:
        found = []
        options = (self.kernel_size, self.stride, self.padding, self.dilation)
        if len(set(map(len, options))) > 1:
            raise ArgumentError(f"{self.type} needs a stride, padding and dilation for each axis")
        for size, stride, padding, dilation in zip(*options, strict=True):
            window = Window(size, stride, padding, padding, dilation)
            if not 0 <= padding <= size // 2:
                raise ArgumentError(
                    f"padding {padding} must be at most half the kernel size {size}"
                )
            if self.ceil_mode:  # A last window may overhang, if it starts before the input ends.
                window = replace(window, after=min(padding + stride, window.span) - 1)
            found.append(window)
        return found


@register
class MaxPool(PoolOp):
    """The maximum of each window. All its gradient goes to the first element that has it."""

    type = "max_pool"
    return_indices: bool = False

    def _values(self, x: Variable) -> Variable:
        return to_windows(x, self.windows(), extreme(x.dtype, highest=False))

    def _places(self, x: Variable) -> Variable:
        return to_windows(places_in(x.shape[2:]), self.windows(), NOWHERE)

    def decompose(self, x: Variable) -> Variable | tuple[Variable, Variable]:
        require_dtype(self.type, "if", x)
        require_windows_fit(self, x, self.windows())
        values = self._values(x)
        kept = reduction.max(values, self.taps, keepdims=True)  # as the gradient asks for it
        highest = reshape(kept, kept.shape[: x.ndim])
        if not self.return_indices:
            return highest
        winners = first_maximum(values, self._places(x), self.taps)
        return highest, cast(reshape(winners, highest.shape), INT64)

    def grad(self, g: Any, out: Any, x: Variable) -> Gradients:
        places = self._places(x)
        winners = first_maximum(self._values(x), places, self.taps)
        g = reshape(g[0] if self.return_indices else g, winners.shape)
        return from_windows(where(places == winners, g, 0), self.windows(), x.shape[2:])


def _pool(
    op: type[PoolOp], rank: int, x: Operand, window: Sequence[Any], ceil_mode: bool, **options: Any
) -> Any:
    kernel_size, stride, padding, dilation = window
    kernel = ints_per_axis(kernel_size, rank, "kernel_size", 1)
    pool = op(
        kernel_size=kernel,
        stride=kernel if stride is None else ints_per_axis(stride, rank, "stride", 1),
        padding=ints_per_axis(padding, rank, "padding", 0),
        dilation=ints_per_axis(dilation, rank, "dilation", 1),
        ceil_mode=bool(ceil_mode),
        **options,
    )
    return batched(as_variable(x), rank, pool)


@op_function
def max_pool1d(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of `x` [batch, channels, length], as in `max_pool2d`."""
    window = kernel_size, stride, padding, dilation
    return _pool(MaxPool, 1, x, window, ceil_mode, return_indices=bool(return_indices))


@op_function
def max_pool2d(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of `x` [batch, channels, height, width].

    `stride` is by default the kernel size. `ceil_mode` keeps a last window that is not full. With
    `return_indices` the result is a pair: the maxima, and their flat places in their images.
    """
    window = kernel_size, stride, padding, dilation
    return _pool(MaxPool, 2, x, window, ceil_mode, return_indices=bool(return_indices))


@op_function
def max_pool3d(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `max_pool2d`, for `x` [batch, channels, depth, height, width]."""
    window = kernel_size, stride, padding, dilation
    return _pool(MaxPool, 3, x, window, ceil_mode, return_indices=bool(return_indices))


@register
class AvgPool(PoolOp):
    """The mean of each window. Padding may count, but what overhangs it never does."""

    type = "avg_pool"
    count_include_pad: bool = True
    divisor_override: int | None = None

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        require_windows_fit(self, x, self.windows())
        return reduction.sum(to_windows(x, self.windows()), self.taps) / self._divisor(x)

    def _divisor(self, x: Variable) -> Variable | int:
        if self.divisor_override is not None:
            if as_int(self.divisor_override, "divisor_override") == 0:
                raise ArgumentError("divisor_override must not be 0")
            return self.divisor_override
        if not self.ceil_mode and (self.count_include_pad or not any(self.padding)):
            return math.prod(self.kernel_size)
        counted, windows = ones(x.shape[2:], x.dtype), self.windows()
        if self.count_include_pad:
            for axis, padding in enumerate(self.padding):
                counted = pad_or_crop(counted, axis, padding, padding, 1)
            windows = [replace(w, before=0, after=w.after - w.before) for w in windows]
        return reduction.sum(to_windows(counted, windows), self.taps)


@op_function
def avg_pool1d(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Variable:
    """The mean of each window of `x` [batch, channels, length], as in `avg_pool2d`."""
    window = kernel_size, stride, padding, 1
    return _pool(AvgPool, 1, x, window, ceil_mode, count_include_pad=bool(count_include_pad))


@op_function
def avg_pool2d(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Variable:
    """The mean of each window of `x` [batch, channels, height, width].

    `stride` is by default the kernel size. `ceil_mode` keeps a last window that is not full. The
    divisor counts the padding if `count_include_pad`, unless `divisor_override` takes its place.
    """
    divisor = {"count_include_pad": bool(count_include_pad), "divisor_override": divisor_override}
    return _pool(AvgPool, 2, x, (kernel_size, stride, padding, 1), ceil_mode, **divisor)


@op_function
def avg_pool3d(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Variable:
    """As `avg_pool2d`, for `x` [batch, channels, depth, height, width]."""
    divisor = {"count_include_pad": bool(count_include_pad), "divisor_override": divisor_override}
    return _pool(AvgPool, 3, x, (kernel_size, stride, padding, 1), ceil_mode, **divisor)
