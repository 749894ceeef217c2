"""Resizing images: by interpolating along each axis, or by trading channels for pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types import dims
from ...framework.types.dims import Shape, Size
from ...framework.types.dtypes import FLOAT32, INT64, DType
from ...framework.types.shapes import ShapeLike, as_size, replaced
from ..math.arithmetic import maximum, minimum
from ..math.comparison import equal
from ..math.elementwise import where
from ..math.rounding import floor
from ..math.trigonometry import sin
from ..operands import Operand, as_variable, require_dtype
from ..reduce.reduction import sum
from ..tensor.axes import movedim
from ..tensor.creation import cast, iota
from ..tensor.indexed import index_select
from ..tensor.views import along, expand, reshape
from .adaptive_pooling import AdaptiveAvgPool
from .options import as_count, as_real, each_axis, require_choice

# The modes that blend, and how many spatial axes each takes.
_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}


class Filter(NamedTuple):
    """The weight of an element by its distance from a point, up to `radius`."""

    radius: int
    weight: Callable[[Variable], Variable]


def _cubic_weight(a: float, distance: Variable) -> Variable:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)  # Multiplied out, it would cancel.
    return where(distance <= 1, near, far)


def cubic_filter(a: float = -0.75) -> Filter:
    """Keys' cubic filter. By default its free coefficient is PyTorch's."""
    return Filter(2, partial(_cubic_weight, a))


def _sinc(x: Variable) -> Variable:
    return where(x == 0, 1, sin(x * math.pi) / (x * math.pi))


LINEAR = Filter(1, lambda distance: 1 - distance)
_ANTIALIASING = {  # These are the filters of Pillow, which PyTorch follows.
    "bilinear": LINEAR,
    "bicubic": cubic_filter(-0.5),
    "lanczos": Filter(3, lambda distance: _sinc(distance) * _sinc(distance / 3)),
}


def blend(
    x: Variable,
    axis: int,
    sources: Variable,
    filter: Filter,
    step: Variable | None = None,
    only_inside: bool = False,
) -> Variable:
    """`x` at the points `sources` along an axis, beyond which lie copies of its ends.

    Against aliasing, give the `step` between the points: the filter widens by as much. With
    `only_inside`, what lies beyond the axis has no weight.
    """
    length, count, reach = x.shape[axis], sources.shape[0], filter.radius
    if step is not None:
        reach = dims.maximum(dims.ceil_divide(reach * length, dims.maximum(count - 1, 1)), reach)
    sources = reshape(sources, (count, 1))
    taps = cast(floor(sources), INT64) + (iota(2 * reach) + 1 - reach)
    offsets = cast(taps, sources.dtype) - sources
    values = index_select(x, axis, minimum(maximum(taps, 0), length - 1))
    if step is None and not only_inside:
        return sum(values * along(filter.weight(abs(offsets)), x, axis), axis + 1)
    offsets = offsets if step is None else offsets / maximum(step, 1)
    used = (offsets > -filter.radius) & (offsets <= filter.radius)
    used = used & (taps >= 0) & (taps < length) if only_inside else used
    weights = where(used, filter.weight(abs(offsets)), 0)
    weights = along(weights / sum(weights, 1, keepdims=True), x, axis)
    return sum(where(along(used, x, axis), values * weights, 0), axis + 1)


@register
class Interpolate(CompositeOp):
    """[batch, channels, ...] resized to `size`. `scales`, if given, relate the coordinates."""

    type = "interpolate"
    size: Shape
    scales: tuple[float, ...] | None = None
    mode: str = "nearest"
    align_corners: bool = False
    antialias: bool = False

    def decompose(self, x: Variable) -> Variable:
        self._validate(x)
        if self.mode == "area":
            return AdaptiveAvgPool(output_size=self.size)(x)
        if self.mode in _RANKS:
            require_dtype(f"interpolate in the mode {self.mode!r}", "f", x)
            resized = self._antialiased if self.antialias else self._blended
        else:
            resized = self._nearest
        for axis in reversed(range(2, x.ndim)):
            x = resized(x, axis)
        return x

    def _validate(self, x: Variable) -> None:
        require_choice(self.mode, "mode", "nearest", "nearest-exact", *_RANKS, "area")
        if self.antialias:
            require_choice(self.mode, "with antialias, mode", *_ANTIALIASING)
        if self.mode == "lanczos" and (self.align_corners or not self.antialias):
            raise ArgumentError("the mode 'lanczos' needs antialias=True, and no align_corners")
        rank = _RANKS.get(self.mode, len(self.size))
        if not x.ndim - 2 == rank == len(self.size) == len(self.scales or self.size):
            raise ShapeError(f"the mode {self.mode!r} needs {rank} spatial axes, unlike {x}")
        for size in (*x.shape[2:], *self.size):
            what = f"interpolate of {x} to {list(self.size)} needs sizes of at least 1"
            self.require_at_most(1, size, what)

    def _step(self, x: Variable, axis: int, dtype: DType) -> Variable:
        """How far apart neighbours of the result lie in the input."""
        length, count = x.shape[axis], self.size[axis - 2]
        if self.align_corners:
            return cast(length - 1, dtype) / dims.maximum(count - 1, 1)
        if self.scales:
            return cast(1 / self.scales[axis - 2], dtype)
        return cast(length, dtype) / count

    def _nearest(self, x: Variable, axis: int) -> Variable:
        length, count = x.shape[axis], self.size[axis - 2]
        times = dims.exact_quotient(count, length)
        if isinstance(times, int) and (not self.scales or self.scales[axis - 2] == times):
            # Repetition is a view, and its gradient a plain sum.
            spaced = reshape(x, replaced(x.shape, axis, length, 1))
            repeated = expand(spaced, replaced(x.shape, axis, length, times))
            return reshape(repeated, replaced(x.shape, axis, count))
        centers = cast(iota(count), FLOAT32) + (0.5 if self.mode == "nearest-exact" else 0)
        sources = cast(centers * self._step(x, axis, FLOAT32), INT64)
        return index_select(x, axis, minimum(sources, length - 1))

    def _blended(self, x: Variable, axis: int) -> Variable:
        length, count = x.shape[axis], self.size[axis - 2]
        cubic, step = self.mode == "bicubic", self._step(x, axis, x.dtype)
        if count == length and not (cubic and self.scales):
            return x
        if self.scales and not cubic:  # As above, for sizes that only a run finds equal.
            step = where(equal(count, length), 1, step)
        numbers = cast(iota(count), x.dtype)
        sources = numbers * step if self.align_corners else (numbers + 0.5) * step - 0.5
        if cubic:
            return blend(x, axis, sources, cubic_filter())
        return blend(x, axis, maximum(sources, 0), LINEAR)

    def _antialiased(self, x: Variable, axis: int) -> Variable:
        """As in PyTorch, `align_corners` changes the step but does not align the corners."""
        length, count = x.shape[axis], self.size[axis - 2]
        if count == length:
            return x
        step = where(equal(count, length), 1, self._step(x, axis, x.dtype))
        step = where(equal(count, 1), 0, step) if self.align_corners else step
        sources = (cast(iota(count), x.dtype) + 0.5) * step - 0.5
        return blend(x, axis, sources, _ANTIALIASING[self.mode], step, only_inside=True)


def _scaled(length: Size, scale: float) -> Size:
    if isinstance(length, int):
        return math.floor(length * scale)
    from fractions import Fraction  # It is slow to import.

    ratio = Fraction(scale).limit_denominator(10**6)
    return length * ratio.numerator // ratio.denominator


@op_function
def interpolate(
    x: Operand,
    size: ShapeLike | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Variable:
    """Resize the spatial axes of `x` [batch, channels, ...] to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "lanczos"
    or "area". With `align_corners`, the first and last elements keep their values. Coordinates
    follow `scale_factor`, or with `recompute_scale_factor` the ratio of the whole sizes.
    `antialias` smooths an image as it shrinks: "bilinear" and "bicubic" may, and "lanczos" must.
    """
    x = as_variable(x)
    if x.ndim < 3:
        raise ShapeError(f"interpolate needs batch, channels and at least one more axis, not {x}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate needs either size or scale_factor")
    if align_corners is not None and mode not in _RANKS:
        raise ArgumentError(f"align_corners applies to {', '.join(_RANKS)}, not to {mode!r}")
    if size is not None:
        sizes, scales = tuple(map(as_size, each_axis(size, x.ndim - 2, "size"))), None
    else:
        factors = each_axis(scale_factor, x.ndim - 2, "scale_factor")
        scales = tuple(as_real(factor, "scale_factor", 0, 2**31) for factor in factors)
        sizes = tuple(map(_scaled, x.shape[2:], scales))
    scales = None if recompute_scale_factor else scales
    flags = {"align_corners": bool(align_corners), "antialias": bool(antialias)}
    return Interpolate(size=sizes, scales=scales, mode=mode, **flags)(x)


class ShuffleOp(CompositeOp):
    """Trades `factor`**2 channels of [..., channels, height, width] for a square of pixels."""

    factor: int

    def validate(self, x: Variable) -> None:
        as_count(self.factor, f"the factor of {self.type}")
        if x.ndim < 3:
            raise ShapeError(f"{self.type} needs [..., channels, height, width], not {x}")

    def divided(self, x: Variable, axis: int, divisor: int) -> Size:
        what = f"{self.type} needs a multiple of {divisor} on axis {x.ndim + axis} of {x}"
        self.require_equal(x.shape[axis], x.shape[axis] // divisor * divisor, what)
        return x.shape[axis] // divisor


@register
class PixelShuffle(ShuffleOp):
    type = "pixel_shuffle"

    def decompose(self, x: Variable) -> Variable:
        self.validate(x)
        (*batch, _, height, width), factor = x.shape, self.factor
        channels = self.divided(x, -3, factor**2)
        cut = reshape(x, (*batch, channels, factor, factor, height, width))
        shape = (*batch, channels, height * factor, width * factor)
        return reshape(movedim(cut, (-4, -3), (-3, -1)), shape)


@op_function
def pixel_shuffle(x: Operand, upscale_factor: int) -> Variable:
    """`x` [..., channels * r * r, height, width] as [..., channels, height * r, width * r]."""
    return PixelShuffle(factor=upscale_factor)(as_variable(x))


@register
class PixelUnshuffle(ShuffleOp):
    type = "pixel_unshuffle"

    def decompose(self, x: Variable) -> Variable:
        self.validate(x)
        (*batch, channels, _, _), factor = x.shape, self.factor
        height, width = (self.divided(x, axis, factor) for axis in (-2, -1))
        cut = reshape(x, (*batch, channels, height, factor, width, factor))
        shape = (*batch, channels * factor**2, height, width)
        return reshape(movedim(cut, (-3, -1), (-4, -3)), shape)


@op_function
def pixel_unshuffle(x: Operand, downscale_factor: int) -> Variable:
    """The inverse of `pixel_shuffle`."""
    return PixelUnshuffle(factor=downscale_factor)(as_variable(x))
