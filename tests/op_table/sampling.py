"""Rows for grid_sample and affine_grid."""

import itertools
import math

import numpy as np

from . import INF, NAN, integers, normal, uniform
from .functional import like_torch, refused
from .pooling import taps


def padded(index, length, padding_mode, align_corners):
    """The pixel that a whole position stands for, or None."""
    if padding_mode == "zeros":
        return index if 0 <= index < length else None
    kind = "edge" if padding_mode == "border" else "reflect" if align_corners else "symmetric"
    return np.pad(np.arange(length), 50, kind)[index + 50]


def grid_sample(x, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    y = np.zeros((*grid.shape[:-1], x.shape[1]))
    for at in np.ndindex(*grid.shape[:-1]):
        axes = []
        for point, n in zip(grid[at][::-1], x.shape[2:], strict=True):
            source = (point + 1) / 2 * (n - align_corners) - (not align_corners) / 2
            near = [(round(source), 1)] if mode == "nearest" else taps(source, 1, mode, True)
            axes.append([(padded(i, n, padding_mode, align_corners), w) for i, w in near])
        for chosen in itertools.product(*axes):
            places, weights = zip(*chosen, strict=True)
            if None not in places:
                y[at] += x[at[0], :, *places] * math.prod(weights)
    return np.moveaxis(y, -1, 1)


def affine_grid(theta, size, align_corners):
    centers = [
        np.linspace(-1, 1, n) * (n > 1) if align_corners else np.linspace(-1, 1, 2 * n + 1)[1::2]
        for n in size[2:]
    ]
    points = np.stack([*np.meshgrid(*centers, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return np.einsum("...k,njk->n...j", points, theta)


def sampled(rank, mode, padding_mode, align_corners, wild=(), **fields):
    """The edges have points on pixels and borders and between two pixels, and one wide image."""
    x, shape = normal(2, 2, *(4, 5, 3)[:rank]), (2, *(4, 3, 2)[:rank], rank)
    kinks = integers(-12, 13, *shape) / 4
    edges = [[x, kinks], [x[:, :, :1], kinks]]
    edges += [[x, np.where(kinks > 2, value, kinks)] for value in wild]
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    name, inputs = f"grid_sample/{rank}d_{mode}_{padding_mode}", [x, uniform(-1.7, 1.7, *shape)]
    return like_torch(name, inputs, grid_sample, options, edges=edges, **fields)


IMAGES, GRID = normal(2, 3, 4, 5), normal(2, 3, 3, 2)

ROWS = [
    sampled(2, "bilinear", "zeros", False, wild=[NAN, 1e30], named=[0, 1]),
    sampled(2, "bilinear", "border", True, wild=[INF]),
    sampled(2, "nearest", "reflection", False),
    sampled(2, "bicubic", "reflection", True),
    sampled(3, "bilinear", "reflection", False),
    sampled(3, "nearest", "zeros", True, wild=[NAN]),
    refused("grid_sample/mode", [IMAGES, GRID], ["'linear'", "'bilinear'"], mode="linear"),
    refused("grid_sample/padding", [IMAGES, GRID], ["padding_mode"], padding_mode="reflect"),
    refused("grid_sample/rank", [IMAGES, GRID[0]], ["of the same rank"]),
    refused("grid_sample/batch", [IMAGES, GRID[:1]], ["a grid for", "[2, 3, 3, 2]"]),
    refused("grid_sample/coordinates", [IMAGES, normal(2, 3, 3, 3)], ["[2, 3, 3, 2]"]),
    refused("grid_sample/empty", [IMAGES[..., :0], GRID], ["no pixels"]),
    like_torch(
        "affine_grid",
        [normal(2, 2, 3)],
        affine_grid,
        {"size": (2, 1, 3, 4), "align_corners": False},
    ),
    like_torch(
        "affine_grid/volume",
        [normal(1, 3, 4)],
        affine_grid,
        {"size": (1, 2, 3, 2, 4), "align_corners": True},
    ),
    refused("affine_grid/theta", [normal(2, 3, 3)], ["[2, 2, 3]"], size=(2, 1, 3, 4)),
    refused("affine_grid/size", [normal(2, 2, 3)], ["[batch, channels, ...]"], size=(3, 4)),
]
