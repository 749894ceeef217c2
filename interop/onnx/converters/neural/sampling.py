"""Reading images between their pixels: GridSample and its grids, RoiAlign and DeformConv."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..... import ops
from .....framework import Variable
from .....framework.errors import ShapeError
from .....framework.types.dtypes import FLOAT64, INT64, is_float
from .....ops.neural.sampling import Taps, taps_around
from .....ops.neural.spatial import Window, per_channel
from .....ops.tensor.checks import check
from .....ops.tensor.creation import iota
from .....ops.tensor.ranges import positions
from ...importer.node import Node, converter, run_time_size
from ..precision import rounding_once, upcast, widest
from .windows import windows_of


@converter("GridSample")
def grid_sample(node: Node, x: Variable, grid: Variable) -> Variable:
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    dtype = widest(node, x, grid) if is_float(x.dtype) or mode == "nearest" else FLOAT64
    images = x if mode == "nearest" else ops.cast(x, dtype)
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    y = ops.grid_sample(images, ops.cast(grid, dtype), mode, padding, node["align_corners"])
    return ops.cast(y, x.dtype)


@converter("AffineGrid")
def affine_grid(node: Node, theta: Variable, size: Variable) -> Variable:
    """Its function computes in float32, even for doubles."""
    return ops.affine_grid(theta, node.sizes(size), node["align_corners"])


def _weighted_pixels(x: Variable, images: Variable, axes: Sequence[Taps], zeros: bool) -> Variable:
    """The pixels around points of `x[images]`, times their weights: [..., taps, channels].

    Beyond an image lie `zeros`, or else copies of its border.
    """
    x = ops.pad(x, [1, 1] * len(axes)) if zeros else x
    flat, weights = images[..., None], ops.ones(1, axes[0].weights.dtype)
    for length, taps in zip(x.shape[2:], axes, strict=True):
        places = ops.cast(ops.clip(taps.places, -1, length), INT64) + int(zeros)
        places = ops.clip(places, 0, length - 1)
        flat = ops.flatten(flat[..., None] * length + places[..., None, :], -2)
        weights = ops.flatten(weights[..., None] * taps.weights[..., None, :], -2)
    pixels = ops.flatten(ops.movedim(x, 1, -1), 0, -2)
    return ops.index_select(pixels, 0, flat) * weights[..., None]


def _bins(node: Node, start: Variable, extent: Variable, bins: int) -> tuple[Variable, Variable]:
    """Along one axis, the points [regions, bins, points] and how many each region uses."""
    step, most = (extent / bins)[:, None, None], node["sampling_ratio"]
    if most > 0:
        counts = ops.full_like(step, most)
    else:
        counts = ops.clip(ops.ceil(ops.stop_gradient(step)), 0)
        most = run_time_size(ops.max(ops.pad(counts[:, 0, 0], (0, 1), value=1)))
    offsets = iota(bins)[:, None] + (ops.cast(iota(most), step.dtype) + 0.5) / ops.clip(counts, 1)
    return start[:, None, None] + offsets * step, counts


@converter("RoiAlign")
def roi_align(node: Node, x: Variable, rois: Variable, images: Variable) -> Variable:
    if x.ndim != 4 or rois.ndim != 2 or images.ndim != 1:
        raise ShapeError(f"{rois} and {images} are no regions of images {x}")
    rois = ops.reshape(rois, (images.shape[0], 4))
    shifted = node.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel")
    boxes = upcast(rois) * node["spatial_scale"]
    starts, extents = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    if shifted == "half_pixel":
        starts = starts - 0.5
    else:
        extents = ops.maximum(extents, 1)
    axes, total, spare = [], 1, False
    # Both are laid out as [regions, rows, columns, points down, points across].
    for axis, name, spread in ((1, "output_height", (2, 4)), (0, "output_width", (1, 3))):
        length = x.shape[3 - axis]
        points, counts = _bins(node, starts[:, axis], extents[:, axis], node[name])
        beyond = positions(points, 2) >= ops.clip(counts, 1)
        used = ~beyond & (counts > 0) & (points >= -1) & (points <= length)
        taps = taps_around(ops.clip(points, 0, length - 1))
        weights = ops.where(used[..., None], taps.weights, 0)
        axes.append(Taps(ops.unsqueeze(taps.places, spread), ops.unsqueeze(weights, spread)))
        total, spare = total * counts[..., None], ops.unsqueeze(beyond, (*spread, 5, 6)) | spare
    images = check(images, (images >= 0) & (images < x.shape[0]), "there is no image {value}")
    values = _weighted_pixels(x, ops.reshape(images, (-1, 1, 1, 1, 1)), axes, zeros=False)
    if node.choice("mode", "avg", "max") == "avg":
        pooled = ops.sum(values, (3, 4, 5)) / ops.maximum(total, 1)
    else:
        pooled = ops.max(ops.where(spare, -math.inf, values), (3, 4, 5))
    return ops.cast(ops.movedim(pooled, -1, 1), x.dtype)


@converter("DeformConv")
@rounding_once
def deform_conv(
    node: Node,
    x: Variable,
    weight: Variable,
    offset: Variable,
    bias: Variable | None,
    mask: Variable | None,
) -> Variable:
    windows, groups = windows_of(node, x, weight.shape[2:]), node["offset_group"]
    kernel, rank, batch = [w.size for w in windows], len(windows), x.shape[0]
    counts = list(map(Window.count, windows, x.shape[2:]))
    layout = (batch * groups, math.prod(kernel))  # Each group of offsets is an image of its own.
    shifts = ops.reshape(offset, (*layout, rank, *counts))
    taps, axes = np.indices(kernel).reshape(rank, -1, *[1] * rank), []
    for axis, (w, shift) in enumerate(zip(windows, ops.unbind(shifts, 2), strict=True)):
        starts = positions(shift, axis + 2) * w.stride - w.before
        axes.append(taps_around(starts + taps[axis] * w.dilation + shift))
    images = ops.reshape(x, (layout[0], x.shape[1] // groups, *x.shape[2:]))
    values = ops.sum(_weighted_pixels(images, positions(shifts[:, :, 0], 0), axes, zeros=True), -2)
    if mask is not None:
        values = values * ops.reshape(mask, (*layout, *counts, 1))
    columns = ops.reshape(ops.movedim(values, -1, 1), (batch, node["group"], -1, math.prod(counts)))
    filters = ops.unflatten(ops.flatten(weight, 1), 0, (node["group"], -1))
    y = ops.reshape(filters @ columns, (batch, weight.shape[0], *counts))
    return y if bias is None else y + per_channel(bias, y)
