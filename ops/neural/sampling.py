"""Reading images between their pixels, at the points of a grid, and the grids of affine maps."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ShapeError
from ...framework.types import dims
from ...framework.types.dims import Shape, Size
from ...framework.types.dtypes import BOOL, FLOAT64, INT64, DType
from ...framework.types.shapes import ShapeLike, as_shape, replaced
from ..math.elementwise import where
from ..math.rounding import floor, round
from ..operands import Operand, as_variable, require_dtype
from ..reduce.reduction import sum
from ..tensor.axes import flatten, movedim
from ..tensor.creation import cast, iota, ones, stop_gradient, zeros, zeros_like
from ..tensor.indexed import gather
from ..tensor.joining import unbind
from ..tensor.views import expand, reshape
from .interpolation import LINEAR, Filter, cubic_filter
from .options import float_inputs, require_choice, require_shape


class Taps(NamedTuple):
    """Along one axis, the whole positions near each point and their weights: [..., taps]."""

    places: Variable
    weights: Variable


def taps_around(points: Variable, filter: Filter = LINEAR) -> Taps:
    low = stop_gradient(floor(points))[..., None]
    part = points[..., None] - low
    steps = iota(2 * filter.radius) + 1 - filter.radius
    distances = where(steps > 0, steps - part, part - steps)  # `abs` would have a kink here.
    return Taps(low + steps, filter.weight(distances))


def _interpolated(x: Variable, axes: Sequence[Taps]) -> Variable:
    """Each image at its own points, with zeros beyond it.

    Taps come before points, so that kernels run along the points, however few the channels are.
    """
    flat, inside, weights = zeros(1, INT64), ones(1, BOOL), ones(1, axes[0].weights.dtype)

    def crossed(combine: Callable[..., Variable], earlier: Variable, own: Variable) -> Variable:
        return flatten(combine(earlier[..., None], own[..., None, :]), -2)

    for length, taps in zip(x.shape[2:], axes, strict=True):
        fits = (taps.places >= 0) & (taps.places < length)
        flat = crossed(operator.add, flat * length, cast(where(fits, taps.places, 0), INT64))
        inside = crossed(operator.and_, inside, fits)
        weights = crossed(operator.mul, weights, taps.weights)
    flat, inside, weights = (
        movedim(expand(y, flat.shape), -1, 1)[:, None] for y in (flat, inside, weights)
    )
    index = expand(flat, (*x.shape[:2], *flat.shape[2:]))
    pixels = reshape(gather(flatten(x, 2), 2, flatten(index, 2)), index.shape)
    return sum(where(inside, pixels, zeros((), x.dtype)) * weights, 2)


@register
class GridSample(CompositeOp):
    type = "grid_sample"
    mode: str = "bilinear"
    padding_mode: str = "zeros"
    align_corners: bool = False

    def decompose(self, x: Variable, grid: Variable) -> Variable:
        self._validate(x, grid)
        columns = zip(unbind(grid, -1)[::-1], x.shape[2:], strict=True)
        axes = [self._taps(column, length, x.dtype) for column, length in columns]
        return cast(_interpolated(x, axes), x.dtype)

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        for_x, for_grid = super().backward(cotangents, wanted)
        is_rounded = wanted[1] and self.mode == "nearest"
        return for_x, zeros_like(self.inputs[1]) if is_rounded else for_grid

    def _validate(self, x: Variable, grid: Variable) -> None:
        require_choice(self.mode, "mode", "bilinear", "nearest", "bicubic")
        require_choice(self.padding_mode, "padding_mode", "zeros", "border", "reflection")
        require_dtype(self.type, "f", grid, grid if self.mode == "nearest" else x)
        if x.ndim < 3 or grid.ndim != x.ndim:
            raise ShapeError(
                "grid_sample needs images [batch, channels, ...] and a grid "
                f"[batch, ..., coordinates] of the same rank, not {x} and {grid}"
            )
        require_shape(self, grid, (x.shape[0], *grid.shape[1:-1], x.ndim - 2), f"a grid for {x}")
        for length in x.shape[2:]:
            self.require_at_most(1, length, f"grid_sample finds no pixels in {x}")

    def _taps(self, column: Variable, length: Size, dtype: DType) -> Taps:
        if self.mode == "bicubic":
            # The cubic's slope magnifies a rounded position. The other modes have jumps at whole
            # positions, and must round as PyTorch does to land on the same side of them.
            points = self._in_pixels(cast(column, FLOAT64), length)
            places, weights = taps_around(points, cubic_filter())
            return Taps(self._moved_inside(places, length), cast(weights, column.dtype))
        points = self._moved_inside(self._in_pixels(column, length), length)
        if self.mode == "nearest":
            return Taps(round(points)[..., None], ones(1, dtype))
        return taps_around(points)

    def _in_pixels(self, column: Variable, length: Size) -> Variable:
        if self.align_corners:
            return (column + 1) / 2 * (length - 1)
        return ((column + 1) * length - 1) / 2

    def _moved_inside(self, points: Variable, length: Size) -> Variable:
        """Where the padding mode reads. As in PyTorch, a point on the border has no gradient."""
        if self.padding_mode == "zeros":
            return points
        if self.padding_mode == "reflection":  # at the centers of the last pixels, or their edges
            low, span = (0, dims.maximum(length - 1, 1)) if self.align_corners else (-0.5, length)
            away = abs(points - low)
            away = away - stop_gradient(floor(away / (2 * span))) * (2 * span)
            points = where(away > span, 2 * span - away, away) + low
        return where(points >= length - 1, length - 1, where(points > 0, points, 0))


@op_function
def grid_sample(
    x: Operand,
    grid: Operand,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Variable:
    """`x` [batch, channels, height, width] at the points of `grid` [batch, rows, columns, 2].

    A point gives the last axis first, and each axis runs from -1 to 1: from edge to edge, or with
    `align_corners` between the centers of its end pixels. Volumes take three coordinates. `mode`
    is "bilinear", "nearest" or "bicubic", and `padding_mode` "zeros", "border" or "reflection".
    """
    op = GridSample(mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners))
    return op(*float_inputs(x, grid, required=2))


@register
class AffineGrid(CompositeOp):
    type = "affine_grid"
    size: Shape
    align_corners: bool = False

    def decompose(self, theta: Variable) -> Variable:
        require_dtype(self.type, "f", theta)
        if len(self.size) < 3:
            raise ShapeError(
                f"affine_grid needs a size [batch, channels, ...], not {list(self.size)}"
            )
        batch, _, *lengths = self.size
        rank = len(lengths)
        role = f"matrices for the size {list(self.size)}"
        require_shape(self, theta, (batch, rank, rank + 1), role)
        *slopes, grid = unbind(reshape(theta, (batch, *[1] * rank, rank, rank + 1)), -1)
        for axis, (length, slope) in enumerate(zip(lengths, slopes[::-1], strict=True)):
            centers = self._centers(length, theta.dtype)
            grid = grid + slope * reshape(centers, replaced((1,) * (rank + 1), axis, length))
        return grid

    def _centers(self, length: Size, dtype: DType) -> Variable:
        """Those of the pixels along an axis. That of a single pixel is 0."""
        self.require_at_most(1, length, f"affine_grid needs pixels, not the size {list(self.size)}")
        span = dims.maximum(length - 1, 1) if self.align_corners else length
        return cast(2 * iota(length) - (length - 1), dtype) / span


@op_function
def affine_grid(theta: Operand, size: ShapeLike, align_corners: bool | None = None) -> Variable:
    """The grid with which `grid_sample` gives images of `size` [batch, channels, height, width].

    `theta` [batch, 2, 3] maps the points of the result to those of the input. For volumes it is
    [batch, 3, 4].
    """
    return AffineGrid(size=as_shape(size), align_corners=bool(align_corners))(as_variable(theta))
