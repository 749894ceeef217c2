"""Grids, sampling at their points, pixel shuffles, `prelu` and `ctc_loss`. Each arrives whole."""

from __future__ import annotations

from .... import ops
from ....framework import Variable
from ..table import convert_each, converts
from .losses import REDUCTIONS
from .neural import alike

# Both by ATen's number.
_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")


@converts("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Variable, grid: Variable, mode: int, padding: int, aligned: bool) -> Variable:
    x, grid = alike(x, grid)
    return ops.grid_sample(x, grid, _MODES[mode], _PADDINGS[padding], aligned)


@converts("opgraph.ctc_loss")  # See importer/ctc.py.
def ctc_loss(
    x: Variable,
    targets: Variable,
    frames: Variable,
    labels: Variable,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Variable:
    return ops.ctc_loss(x, targets, frames, labels, blank, REDUCTIONS[reduction], zero_infinity)


convert_each(
    {
        "meshgrid": lambda vectors, *, indexing="ij": ops.meshgrid(vectors, indexing=indexing),
        "affine_grid_generator": ops.affine_grid,
        "pixel_shuffle": ops.pixel_shuffle,
        "pixel_unshuffle": ops.pixel_unshuffle,
        "prelu": lambda x, weight: ops.prelu(*alike(x, weight)),
    }
)
