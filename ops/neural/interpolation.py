"""Resizing images, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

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
from ..operands import Operand, as_variable, require_dtype
from ..reduce.reduction import sum
from ..tensor.creation import cast, iota
from ..tensor.indexed import index_select
from ..tensor.views import along, expand, reshape
from .adaptive_pooling import AdaptiveAvgPool
from .options import as_real, each_axis, require_choice

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # of the modes that blend


def cubic_weight(distance: Variable, a: float = -0.75) -> Variable:
    """Keys' cubic kernel up to a distance of 2. By default its free coefficient is PyTorch's."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return where(distance <= 1, near, far)


@register
class Interpolate(CompositeOp):
    """[batch, channels, ...] resized to `size`. `scales`, if given, relate the coordinates."""

    type = "interpolate"
    size: Shape
    scales: tuple[float, ...] | None = None
    mode: str = "nearest"
    align_corners: bool = False

    def decompose(self, x: Variable) -> Variable:
        self._validate(x)
        if self.mode == "area":
            return AdaptiveAvgPool(output_size=self.size)(x)
        for axis in reversed(range(2, x.ndim)):
            x = self._blended(x, axis) if self.mode in _RANKS else self._nearest(x, axis)
        return x

    def _validate(self, x: Variable) -> None:
        require_choice(self.mode, "mode", "nearest", "nearest-exact", *_RANKS, "area")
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
        dtype = require_dtype(f"interpolate in the mode {self.mode!r}", "f", x)
        length, count = x.shape[axis], self.size[axis - 2]
        cubic, step = self.mode == "bicubic", self._step(x, axis, dtype)
        if count == length and not (cubic and self.scales):
            return x
        if self.scales and not cubic:  # As above, for sizes that only a run finds equal.
            step = where(equal(count, length), 1, step)
        numbers = reshape(cast(iota(count), dtype), (count, 1))
        sources = numbers * step if self.align_corners else (numbers + 0.5) * step - 0.5
        sources = sources if cubic else maximum(sources, 0)
        taps = cast(floor(sources), INT64) + (iota(4) - 1 if cubic else iota(2))
        distances = abs(cast(taps, dtype) - sources)
        weights = cubic_weight(distances) if cubic else 1 - distances
        values = index_select(x, axis, minimum(maximum(taps, 0), length - 1))
        return sum(values * along(weights, x, axis), axis + 1)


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
) -> Variable:
    """Resize the spatial axes of `x` [batch, channels, ...] to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear" or "area".
    With `align_corners`, the first and last elements keep their values. Coordinates follow
    `scale_factor`, or with `recompute_scale_factor` the ratio of the whole sizes.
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
    return Interpolate(size=sizes, scales=scales, mode=mode, align_corners=bool(align_corners))(x)
