"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, ShapeError
from .....framework.types import dims
from .....framework.types.dims import Size
from .....framework.types.dtypes import (
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    extreme,
    is_float,
    promote,
)
from .....framework.types.shapes import as_axes
from .....ops.neural.interpolation import LINEAR, blend, cubic_filter
from .....ops.operands import require_dtype
from .....ops.tensor.creation import iota
from .....ops.tensor.views import along
from ...importer.node import Node, ValueNeeded, converter, run_time_size
from ..precision import widest

_CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CROP = "tf_crop_and_resize"
_TRANSFORMS = (*_CENTERED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", _CROP)
_TIE = 1e-6  # As in onnxruntime, a place this near to the middle of two elements is a tie.
_ROUNDINGS = {
    "round_prefer_floor": lambda x: ops.floor(x) + (x - ops.floor(x) - 0.5 > _TIE),
    "round_prefer_ceil": lambda x: ops.floor(x) + (x - ops.floor(x) - 0.5 >= -_TIE),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


@dataclass(frozen=True)
class Stretch:
    """An axis goes from `length` to `count` elements, and its coordinates grow by `up / down`."""

    axis: int
    length: Size
    count: Size
    up: Size | float | Variable
    down: Size = 1

    @property
    def times(self) -> int | None:
        """The factor, if it is whole."""
        whole = dims.exact_quotient(self.count, self.length)
        if isinstance(self.up, Variable) or not isinstance(whole, int):
            return None
        return whole if self.up == whole * self.down else None


def _by_scale(node: Node, x: Variable, axis: int, scale: Variable) -> Stretch:
    length = x.shape[axis]
    try:
        factor = float(node.value(scale))
    except ValueNeeded:
        return Stretch(axis, length, run_time_size(scale * length), scale)
    if not 0 < factor < 2**31:
        raise ArgumentError(f"a scale must be a positive number, not {factor}")
    if factor.is_integer():
        return Stretch(axis, length, length * int(factor), int(factor))
    if isinstance(length, int):
        count = int(_product(length, factor))
    elif ratio := _as_ratio(factor):
        count = length * ratio.numerator // ratio.denominator
    else:
        count = run_time_size(ops.full((), length, FLOAT32) * factor)
    return Stretch(axis, length, count, factor)


def _product(lengths: int | Array, factor: float) -> Array:
    """In float32, as in onnxruntime. So 0.7 makes 7 of 10, but 2.1 makes 62 of 30."""
    return np.floor(np.asarray(lengths, FLOAT32) * np.float32(factor))


@functools.cache
def _as_ratio(factor: float) -> Fraction | None:
    """A fraction that gives the same counts, if there is one. With it a count is a dim."""
    ratio, lengths = Fraction(factor).limit_denominator(4096), np.arange(1 << 20)
    counts = lengths * ratio.numerator // ratio.denominator
    return ratio if np.array_equal(counts, _product(lengths, factor)) else None


def _by_sizes(node: Node, x: Variable, axes: Sequence[int], sizes: Variable) -> list[Stretch]:
    pairs = list(zip(node.sizes(sizes), (x.shape[axis] for axis in axes), strict=True))
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return [Stretch(a, old, new, new, old) for a, (new, old) in zip(axes, pairs, strict=True)]
    pick = dims.minimum if policy == "not_larger" else dims.maximum
    up, down = pairs[0]
    for new, old in pairs[1:]:
        up, down = pick(up * old, new * down), down * old
    return [
        Stretch(axis, old, (2 * old * up + down) // (2 * down), up, down)
        for axis, (_, old) in zip(axes, pairs, strict=True)
    ]


def _sources(transform: str, s: Stretch, box: Variable | None, dtype: DType) -> Variable:
    """Where each element of the result lies in the input. Dividing last keeps ties exact."""
    numbers, up = ops.cast(iota(s.count), dtype), ops.cast(s.up, dtype)
    last, gaps = s.length - 1, dims.maximum(s.count - 1, 1)
    if box is not None:
        start, end = ops.unbind(ops.cast(box, dtype))
        shares = ops.where(ops.greater(s.count, 1), numbers / gaps, 0.5)
        return ops.lerp(start, end, shares) * last
    if transform == "align_corners":
        return numbers * last / gaps
    if transform == "asymmetric":
        return numbers * s.down / up
    if transform == "tf_half_pixel_for_nn":  # It would shift even an axis that is left alone.
        return ops.where(up == s.down, numbers, (numbers + 0.5) * s.down / up)
    sources = (numbers + 0.5) * s.down / up - 0.5
    if transform == "half_pixel_symmetric":
        return sources + (s.length - ops.cast(s.count * s.down, dtype) / up) / 2
    return sources if transform == "half_pixel" else ops.where(ops.greater(s.count, 1), sources, 0)


def _nearest(node: Node, x: Variable, s: Stretch, transform: str, sources: Variable) -> Variable:
    rounding = node.choice("nearest_mode", *_ROUNDINGS) if node.opset >= 11 else "floor"
    if node.opset < 11:  # The standard does not say, and onnxruntime rounds up where it shrinks.
        sources = ops.where(ops.less(s.up, 1), ops.ceil(sources), sources)
    centered = transform in _CENTERED and rounding.startswith("round")
    if s.times and (centered or (transform, rounding) == ("asymmetric", "floor")):
        return ops.repeat_interleave(x, s.times, s.axis)  # a view, whose gradient is a plain sum
    places = ops.cast(_ROUNDINGS[rounding](sources), INT64)
    return ops.index_select(x, s.axis, ops.clip(places, 0, s.length - 1))


def _blended(node: Node, x: Variable, s: Stretch, sources: Variable) -> Variable:
    filter = cubic_filter(node["cubic_coeff_a"]) if node["mode"] == "cubic" else LINEAR
    step = s.down / ops.cast(s.up, sources.dtype) if node.get("antialias") else None
    return blend(x, s.axis, sources, filter, step, bool(node.get("exclude_outside")))


def _resized(
    node: Node, x: Variable, stretches: Sequence[Stretch], transform: str, roi: Variable | None
) -> Variable:
    dtype, blends = x.dtype, node.choice("mode", "nearest", "linear", "cubic") != "nearest"
    if blends:
        require_dtype("interpolation", "if", x)
        x = ops.cast(x, widest(node, x, roi) if is_float(dtype) else FLOAT64)
    outside = []
    for number, s in reversed(list(enumerate(stretches))):
        if s.times == 1 and roi is None:
            continue
        box = None if roi is None else ops.reshape(roi, (2, len(stretches)))[:, number]
        sources = _sources(transform, s, box, promote(widest(node, x, roi), FLOAT32))
        x = _blended(node, x, s, sources) if blends else _nearest(node, x, s, transform, sources)
        if box is not None:
            outside.append(along((sources < 0) | (sources > s.length - 1), x, s.axis))
    if blends and not is_float(dtype):
        x = _whole(node, x, dtype)
    for mask in outside:
        x = ops.where(mask, ops.cast(node["extrapolation_value"], x.dtype), x)
    return ops.cast(x, dtype)


def _whole(node: Node, x: Variable, dtype: DType) -> Variable:
    """ONNX does not say how blends of integers round. onnxruntime cuts off plain linear ones."""
    nearest = ops.floor(x + 0.5)
    if node["mode"] == "linear" and not node.get("antialias"):  # A flat area must stay as it is.
        nearest = ops.where(abs(x - nearest) < 1e-5, nearest, ops.trunc(x))
    return ops.clip(nearest, extreme(dtype, highest=False), extreme(dtype, highest=True))


def _is_given(x: Variable | None) -> bool:
    """Opset 11 leaves an input out by making it empty."""
    return x is not None and math.prod(x.shape) != 0


def _one_each(what: str, values: Variable, x: Variable, axes: Sequence[int]) -> Variable:
    if values.shape != (len(axes),):
        raise ShapeError(f"it needs {what} for each of {len(axes)} axes of {x}, not {values}")
    return values


@converter("Resize", since=11)
def resize(
    node: Node, x: Variable, roi: Variable | None, scales: Variable | None, sizes: Variable | None
) -> Variable:
    axes = as_axes(node.get("axes"), x.ndim)
    transform = node.choice("coordinate_transformation_mode", *_TRANSFORMS)
    if _is_given(scales) == _is_given(sizes):
        raise ArgumentError("it needs either scales or sizes")
    if transform == _CROP and not _is_given(roi):
        raise ArgumentError(f"{_CROP} needs a roi")
    if sizes is not None and _is_given(sizes):
        stretches = _by_sizes(node, x, axes, _one_each("a size", sizes, x, axes))
    else:
        stretches = _by_scales(node, x, axes, scales)
    return _resized(node, x, stretches, transform, roi if transform == _CROP else None)


def _by_scales(
    node: Node, x: Variable, axes: Sequence[int], scales: Variable | None
) -> list[Stretch]:
    scales = ops.constant(node["scales"]) if scales is None else scales
    _one_each("a scale", scales, x, axes)
    return [_by_scale(node, x, axis, scales[number]) for number, axis in enumerate(axes)]


@converter("Resize", "Upsample", since=7)
def upsample(node: Node, x: Variable, scales: Variable | None = None) -> Variable:
    return _resized(node, x, _by_scales(node, x, range(x.ndim), scales), "asymmetric", None)


@converter("DepthToSpace")
def depth_to_space(node: Node, x: Variable) -> Variable:
    block, (batch, channels, height, width) = _block_size(node, x), x.shape
    if node.choice("mode", "DCR", "CRD") == "CRD":
        return ops.pixel_shuffle(x, block)
    cut = ops.transpose(ops.unflatten(x, 1, (block, block, -1)), (0, 3, 4, 1, 5, 2))
    return ops.reshape(cut, (batch, channels // block**2, height * block, width * block))


@converter("SpaceToDepth")
def space_to_depth(node: Node, x: Variable) -> Variable:
    block = _block_size(node, x)
    if node.choice("mode", "DCR", "CRD") == "CRD":
        return ops.pixel_unshuffle(x, block)
    cut = ops.unflatten(ops.unflatten(x, 3, (-1, block)), 2, (-1, block))
    return ops.flatten(ops.transpose(cut, (0, 3, 5, 1, 2, 4)), 1, 3)


def _block_size(node: Node, x: Variable) -> int:
    if x.ndim != 4 or node["blocksize"] < 1:
        raise ShapeError(f"it needs 4 axes and a positive blocksize, not {x}, {node['blocksize']}")
    return node["blocksize"]
