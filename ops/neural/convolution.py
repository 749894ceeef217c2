"""Convolution and its two adjoints. Each of the three is differentiated by the other two."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.rewrite import rebuild_op
from ...framework.types.dims import Shape, Size
from ...framework.types.shapes import as_int
from ..families import has_rows
from ..linalg.contraction import contract
from ..operands import Operand, require_dtype
from ..reduce.reduction import sum
from ..tensor.views import in_shape, reshape, slice_axis, transpose
from .options import (
    Ints,
    as_count,
    float_inputs,
    given,
    ints_per_axis,
    require_choice,
    require_shape,
)
from .spatial import (
    Window,
    batched,
    from_windows,
    pad_or_crop,
    per_channel,
    require_windows_fit,
    to_windows,
)


class _Product:
    """The sum of products that ties a convolution's windows, weight and result together.

    Labels: n is the batch, g the group, i and o the channels that go in and out of a group; then
    come capitals for the windows' positions and for their taps.
    """

    def __init__(self, groups: int, ins: Size, outs: Size, rank: int) -> None:
        self.sizes: dict[str, Size] = {"g": groups, "i": ins // groups, "o": outs // groups}
        # Without labels of size 1, plain and depthwise convolutions need no reshape of an image.
        unused = [label for label in "io" if self.sizes[label] == 1] if groups > 1 else ["g"]
        self.g, self.i, self.o = ("" if label in unused else label for label in "gio")
        self.positions = string.ascii_uppercase[:rank]
        self.taps = string.ascii_uppercase[-rank:]

    def _sides(self, transposed: bool = False) -> tuple[str, str, str]:
        """The labels of the windows, the weight and the result."""
        i, o = (self.o, self.i) if transposed else (self.i, self.o)
        weight = f"{self.g}{self.o}{self.i}{self.taps}"
        return f"n{self.g}{i}{self.positions}{self.taps}", weight, f"n{self.g}{o}{self.positions}"

    def _split(self, x: Variable, channels: str) -> Variable:
        return in_shape(x, (x.shape[0], *(self.sizes[c] for c in self.g + channels), *x.shape[2:]))

    def _merged(self, x: Variable, channels: str) -> Variable:
        count = self.sizes["g"] * self.sizes.get(channels, 1)
        return in_shape(x, (x.shape[0], count, *x.shape[1 + len(self.g + channels) :]))

    def _grouped(self, weight: Variable) -> Variable:
        channels = (self.sizes[label] for label in self.g + self.o + self.i)
        return in_shape(weight, (*channels, *weight.shape[2:]))

    def result(self, windows: Variable, weight: Variable, transposed: bool = False) -> Variable:
        i, o = (self.o, self.i) if transposed else (self.i, self.o)
        equation = "{},{}->{}".format(*self._sides(transposed))
        return self._merged(contract(equation, self._split(windows, i), self._grouped(weight)), o)

    def windows(self, result: Variable, weight: Variable) -> Variable:
        equation = "{2},{1}->{0}".format(*self._sides())
        found = contract(equation, self._split(result, self.o), self._grouped(weight))
        return self._merged(found, self.i)

    def weight(self, windows: Variable, result: Variable) -> Variable:
        equation = "{0},{2}->{1}".format(*self._sides())
        found = contract(equation, self._split(windows, self.i), self._split(result, self.o))
        return in_shape(found, (result.shape[1], self.sizes["i"], *found.shape[-len(self.taps) :]))


class ConvOp(CompositeOp):
    """The geometry of a convolution: `padding` has a (before, after) pair for each spatial axis."""

    is_product = True
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1

    @property
    def geometry(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ConvOp.attribute_names}

    def windows(self, kernel: Sequence[int]) -> list[Window]:
        if not 0 < len(kernel) == len(self.stride) == len(self.padding) == len(self.dilation):
            raise ArgumentError(f"{self.type} needs a stride, padding and dilation for each axis")
        axes = zip(kernel, self.stride, self.padding, self.dilation, strict=True)
        return [Window(size, stride, *pads, dilation) for size, stride, pads, dilation in axes]

    def product(self, ins: Size, outs: Size) -> _Product:
        as_count(self.groups, "groups")
        for count in (ins, outs):
            what = f"{self.type} cannot divide {count} channels into {self.groups} groups"
            self.require_equal(count, count // self.groups * self.groups, what)
        return _Product(self.groups, ins, outs, len(self.stride))

    def as_one_batch(
        self, rows: Size, x: Variable, *others: Variable | None
    ) -> list[Variable] | None:
        """With a weight that all rows share, their images are one larger batch."""
        if any(map(has_rows, given(*others), self.inputs[1:])):
            return None
        images = reshape(x, (rows * x.shape[1], *x.shape[2:]))
        (y,) = rebuild_op(self, [images, *given(*others)])
        return [reshape(y, (rows, *self.outputs[0].shape))]

    def weight_gradient(self, weight: Variable, x: Variable, y: Variable) -> Variable:
        kernel = _kernel_size(weight, len(self.stride))
        return ConvWeight(kernel_size=kernel, **self.geometry)(x, y)

    def bias_gradient(self, bias: Variable | None, g: Variable) -> Variable | None:
        return None if bias is None else sum(g, [0, *range(2, g.ndim)])

    def biased(self, y: Variable, bias: Variable | None) -> Variable:
        require_shape(self, bias, (y.shape[1],), "a bias")
        return y if bias is None else y + per_channel(bias, y)


def _kernel_size(weight: Variable, rank: int) -> tuple[int, ...]:
    sizes = tuple(size for size in weight.shape[2:] if isinstance(size, int))
    if weight.ndim != rank + 2 or len(sizes) != rank:
        raise ShapeError(
            f"the weight needs 2 axes of channels and a kernel of {rank} fixed sizes, not {weight}"
        )
    return sizes


@register
class Conv(ConvOp):
    """The cross-correlation of [batch, in, ...] with a weight [out, in / groups, ...]."""

    type = "conv"
    with_rows = ConvOp.as_one_batch

    def decompose(self, x: Variable, weight: Variable, bias: Variable | None) -> Variable:
        windows = self.windows(_kernel_size(weight, len(self.stride)))
        require_dtype(self.type, "if", *given(x, weight, bias))
        require_windows_fit(self, x, windows)
        product = self.product(weight.shape[1] * self.groups, weight.shape[0])
        what = f"the channels of {x} are not those that {weight} takes with groups={self.groups}"
        if x.shape[-1] == weight.shape[1] * self.groups:
            what += " (channels are axis 1; og.moveaxis(x, -1, 1) brings them there)"
        self.require_equal(x.shape[1], weight.shape[1] * self.groups, what)
        return self.biased(product.result(to_windows(x, windows), weight), bias)

    def grad(
        self, g: Variable, out: Variable, x: Variable, weight: Variable, bias: Variable | None
    ) -> Gradients:
        for_input = ConvTranspose(lengths=x.shape[2:], **self.geometry)(g, weight, None)
        return for_input, self.weight_gradient(weight, x, g), self.bias_gradient(bias, g)


def _geometry(
    kernel: Sequence[int], stride: Ints, padding: Ints | str, dilation: Ints, groups: int
) -> dict[str, Any]:
    strides = ints_per_axis(stride, len(kernel), "stride", 1)
    dilations = ints_per_axis(dilation, len(kernel), "dilation", 1)
    if not isinstance(padding, str):
        totals = [2 * pad for pad in ints_per_axis(padding, len(kernel), "padding", 0)]
    else:
        require_choice(padding, "padding, if it is no number,", "same", "valid")
        if padding == "same" and max(strides) > 1:
            raise ArgumentError(f"padding='same' needs a stride of 1, not {stride}")
        reaches = ((size - 1) * step for size, step in zip(kernel, dilations, strict=True))
        totals = [reach if padding == "same" else 0 for reach in reaches]
    pads = [(total // 2, total - total // 2) for total in totals]
    groups = as_int(groups, "groups")
    return {"stride": strides, "padding": pads, "dilation": dilations, "groups": groups}


def _conv(rank: int, inputs: Sequence[Operand | None], *options: Any) -> Variable:
    x, weight, bias = float_inputs(*inputs, required=2)
    op = Conv(**_geometry(_kernel_size(weight, rank), *options))
    return batched(x, rank, lambda x: op(x, weight, bias))


@op_function
def conv1d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Variable:
    """Convolve `x` [batch, in, length] with `weight` [out, in / groups, size].

    `padding` is a number of zeros for each end, or "same" or "valid". The batch axis is optional.
    """
    return _conv(1, (x, weight, bias), stride, padding, dilation, groups)


@op_function
def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Variable:
    """Convolve `x` [batch, in, height, width] with `weight` [out, in / groups, rows, columns].

    `padding` is a number of zeros for each side, or "same" or "valid". The batch axis is optional.
    """
    return _conv(2, (x, weight, bias), stride, padding, dilation, groups)


@op_function
def conv3d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Variable:
    """Convolve `x` [batch, in, depth, height, width], as `conv2d` does an image."""
    return _conv(3, (x, weight, bias), stride, padding, dilation, groups)


def _has_even_phases(window: Window, length: Size) -> bool:
    """Whether every position along the axis gets the same number of taps."""
    fits = window.length(window.count(length)) == length
    return window.stride == 1 or (fits and window.dilation == 1 and not window.size % window.stride)


@register
class ConvTranspose(ConvOp):
    """The adjoint of `conv` in its input, whose spatial sizes are `lengths`."""

    type = "conv_transpose"
    lengths: Shape
    with_rows = ConvOp.as_one_batch

    def decompose(self, y: Variable, weight: Variable, bias: Variable | None) -> Variable:
        windows = self.windows(_kernel_size(weight, len(self.stride)))
        require_dtype(self.type, "if", *given(y, weight, bias))
        product = self.product(weight.shape[1] * self.groups, weight.shape[0])
        counts = (w.count(length) for w, length in zip(windows, self.lengths, strict=True))
        require_shape(self, y, (*y.shape[:1], weight.shape[0], *counts), f"an input to {weight}")
        for length in self.lengths:
            self.require_at_most(1, length, f"{self.type} has padding that leaves nothing of {y}")
        if max(self.stride) == 1:
            return self.biased(self._unstrided(y, weight, windows), bias)
        if weight.shape[0] != self.groups and all(map(_has_even_phases, windows, self.lengths)):
            return self.biased(self._by_phases(y, weight, windows), bias)
        return self.biased(from_windows(product.windows(y, weight), windows, self.lengths), bias)

    def _unstrided(self, y: Variable, weight: Variable, windows: Sequence[Window]) -> Variable:
        """Without strides it is a convolution itself, which sums in registers and not in memory."""
        for axis, window in enumerate(windows, 2):
            weight = slice_axis(weight, axis, window.size - 1, window.size, -1)
        mirrored = [
            replace(w, before=w.span - 1 - w.before, after=w.span - 1 - w.after) for w in windows
        ]
        product = self.product(weight.shape[1] * self.groups, weight.shape[0])
        return product.result(to_windows(y, mirrored), weight, transposed=True)

    def _by_phases(self, y: Variable, weight: Variable, windows: Sequence[Window]) -> Variable:
        """A position's *phase* is its remainder by the stride, and so is that of all its taps.

        So each phase is a convolution without a stride. They are computed together, as more
        channels, and then interleaved.
        """
        rank, (ins, outs) = len(windows), weight.shape[:2]
        short = [Window(w.size // w.stride, 1, 0, 0, w.dilation) for w in windows]
        sizes = (size for w in windows for size in (w.size // w.stride, w.stride))
        phases, taps = range(3, 2 + 2 * rank, 2), range(2, 2 + 2 * rank, 2)
        weight = transpose(reshape(weight, (ins, outs, *sizes)), (0, *phases, 1, *taps))
        weight = reshape(weight, (ins, outs * math.prod(self.stride), *weight.shape[-rank:]))
        x = self._unstrided(y, weight, short)
        batch, counts = x.shape[0], x.shape[2:]
        x = reshape(x, (batch, self.groups, *self.stride, outs, *counts))
        pairs = (axis for at in range(rank) for axis in (rank + 3 + at, 2 + at))
        lengths = (count * stride for count, stride in zip(counts, self.stride, strict=True))
        x = reshape(transpose(x, (0, 1, rank + 2, *pairs)), (batch, self.groups * outs, *lengths))
        for axis, window in enumerate(windows, 2):
            x = pad_or_crop(x, axis, -window.before, -window.after)
        return x

    def grad(
        self, g: Variable, out: Variable, y: Variable, weight: Variable, bias: Variable | None
    ) -> Gradients:
        for_input = Conv(**self.geometry)(g, weight, None)
        return for_input, self.weight_gradient(weight, g, y), self.bias_gradient(bias, g)


def _conv_transpose(
    rank: int, inputs: Sequence[Operand | None], output_padding: Ints, *options: Any
) -> Variable:
    x, weight, bias = float_inputs(*inputs, required=2)
    kernel = _kernel_size(weight, rank)
    conv = Conv(**_geometry(kernel, *options))
    windows = []
    extras = ints_per_axis(output_padding, rank, "output_padding", 0)
    for window, extra in zip(conv.windows(kernel), extras, strict=True):
        if extra >= max(window.stride, window.dilation):
            raise ArgumentError(
                f"output_padding {extra} must be smaller than the stride or the dilation"
            )
        windows.append(replace(window, after=window.after - extra))

    def build(x: Variable) -> Variable:
        lengths = tuple(w.length(count) for w, count in zip(windows, x.shape[2:], strict=True))
        geometry: Any = conv.geometry | {"padding": [(w.before, w.after) for w in windows]}
        return ConvTranspose(lengths=lengths, **geometry)(x, weight, bias)

    return batched(x, rank, build)


@op_function
def conv_transpose1d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Variable:
    """The adjoint of `conv1d` in its input. `weight` is [in, out / groups, size]."""
    return _conv_transpose(1, (x, weight, bias), output_padding, stride, padding, dilation, groups)


@op_function
def conv_transpose2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Variable:
    """The adjoint of `conv2d` in its input. `weight` is [in, out / groups, rows, columns]."""
    return _conv_transpose(2, (x, weight, bias), output_padding, stride, padding, dilation, groups)


@op_function
def conv_transpose3d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Variable:
    """The adjoint of `conv3d` in its input. `weight` is [in, out / groups, *kernel_size]."""
    return _conv_transpose(3, (x, weight, bias), output_padding, stride, padding, dilation, groups)


@register
class ConvWeight(ConvOp):
    """The adjoint of `conv` in its weight."""

    type = "conv_weight"
    kernel_size: tuple[int, ...]

    def decompose(self, x: Variable, y: Variable) -> Variable:
        windows = self.windows(self.kernel_size)
        require_dtype(self.type, "if", x, y)
        require_windows_fit(self, x, windows)
        taken = to_windows(x, windows)
        shape = (x.shape[0], *y.shape[1:2], *taken.shape[2 : x.ndim])
        require_shape(self, y, shape, f"a result from {x}")
        return self.product(x.shape[1], y.shape[1]).weight(taken, y)

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        transpose = ConvTranspose(lengths=x.shape[2:], **self.geometry)
        return transpose(y, g, None), Conv(**self.geometry)(x, g, None)


@op_function
def conv_weight(
    x: Operand,
    y: Operand,
    kernel_size: Ints,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Variable:
    """The adjoint of a convolution in the weight: the gradient of `sum(conv(x, w) * y)`."""
    images, results = float_inputs(x, y, required=2)
    if images.ndim < 3:
        raise ShapeError(f"conv_weight needs an input [batch, channels, ...], not {images}")
    kernel = ints_per_axis(kernel_size, images.ndim - 2, "kernel_size", 1)
    geometry = _geometry(kernel, stride, padding, dilation, groups)
    return ConvWeight(kernel_size=kernel, **geometry)(images, results)
