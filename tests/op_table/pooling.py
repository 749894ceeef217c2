"""Rows for pooling and interpolation."""

import itertools
import math

import numpy as np

from . import INF, NAN, integers, normal
from .functional import like_torch, refused


def pooled(x, windows, combine):
    """`combine(values, flat places, windows)` for each choice of one window an axis."""
    lengths = x.shape[-len(windows) :]
    flat, results = x.reshape(*x.shape[: -len(windows)], -1), []
    for chosen in itertools.product(*windows):
        inside = [[i for i in w if 0 <= i < n] for w, n in zip(chosen, lengths, strict=True)]
        places = np.ravel_multi_index(np.ix_(*inside), lengths).ravel()
        results.append(combine(flat[..., places], places, chosen))
    return np.stack(results, -1).reshape(*flat.shape[:-1], *map(len, windows))


def sliding(x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    """For each axis, each window's indices, as far as the padding goes."""
    options = x.shape[-len(kernel_size) :], kernel_size, stride or kernel_size, padding, dilation
    windows = []
    for length, size, step, pad, gap in np.broadcast(*options):
        span = (size - 1) * gap + 1
        count = (math.ceil if ceil_mode else math.floor)((length + 2 * pad - span) / step) + 1
        starts = [start for start in range(-pad, count * step - pad, step) if start < length]
        windows.append([range(start, min(start + span, length + pad), gap) for start in starts])
    return windows


def adaptive(x, output_size):
    return [
        [range(i * n // (m or n), math.ceil((i + 1) * n / (m or n))) for i in range(m or n)]
        for n, m in zip(x.shape[-len(output_size) :], output_size, strict=True)
    ]


def maxima(windows_of):
    def reference(x, return_indices=False, **options):
        windows = windows_of(x, **options)
        highest = pooled(x, windows, lambda values, *_: values.max(-1))
        where = pooled(x, windows, lambda values, places, _: places[values.argmax(-1)])
        return (highest, where) if return_indices else highest

    return reference


def means(windows_of):
    def reference(x, count_include_pad=True, divisor_override=None, **options):
        def mean(values, places, windows):
            count = math.prod(map(len, windows)) if count_include_pad else len(places)
            return values.sum(-1) / (divisor_override or count)

        return pooled(x, windows_of(x, **options), mean)

    return reference


def taps(place, step, mode, align_corners):
    """The (index, weight) pairs of one element of the result along one axis."""
    if mode.startswith("nearest"):
        return [(math.floor((place + (mode == "nearest-exact") / 2) * step), 1)]
    source = place * step if align_corners else (place + 0.5) * step - 0.5
    low, t = math.floor(source), source % 1
    if mode != "bicubic":
        return [(low, 1 - t), (low + 1, t)]
    polynomials = [[-3, 6, -3, 0], [5, -9, 0, 4], [-5, 6, 3, 0], [3, -3, 0, 0]]
    return [(low - 1 + tap, np.polyval(p, t) / 4) for tap, p in enumerate(polynomials)]


def interpolate(x, size=None, scale_factor=None, mode="nearest", align_corners=False):
    if mode == "area":
        return means(adaptive)(x, output_size=size)
    for axis, length in enumerate(x.shape[2:], 2):
        count = size[axis - 2] if size else int(length * scale_factor)
        step = length / count if size else 1 / scale_factor
        step = (length - 1) / max(count - 1, 1) if align_corners else step
        matrix = np.zeros((count, length))
        for place in range(count):
            for index, weight in taps(place, step, mode, align_corners):
                matrix[place, np.clip(index, 0, length - 1)] += weight
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


FILTERS = {  # by the distance, as far as each reaches
    "bilinear": lambda d: np.maximum(1 - d, 0),
    "bicubic": lambda d: np.select(
        [d < 1, d < 2], [np.polyval([1.5, -2.5, 0, 1], d), np.polyval([-0.5, 2.5, -4, 2], d)]
    ),
    "lanczos": lambda d: np.sinc(d) * np.sinc(d / 3) * (d < 3),
}


def antialiased(x, size, mode, antialias):
    for axis, count in enumerate(size, 2):
        step = x.shape[axis] / count
        offsets = np.subtract.outer((np.arange(count) + 0.5) * step, np.arange(x.shape[axis]) + 0.5)
        matrix = FILTERS[mode](abs(offsets) / max(step, 1))
        x = np.moveaxis(np.tensordot(matrix / matrix.sum(1)[:, None], x, (1, axis)), 0, axis)
    return x


def pixel_shuffle(x, upscale_factor):
    r = upscale_factor
    y = np.zeros((*x.shape[:-3], x.shape[-3] // r**2, x.shape[-2] * r, x.shape[-1] * r), x.dtype)
    for row, column in np.ndindex(r, r):
        y[..., row::r, column::r] = x[..., row * r + column :: r * r, :, :]
    return y


def pixel_unshuffle(x, downscale_factor):
    r = downscale_factor
    parts = [x[..., c, i::r, j::r] for c, i, j in np.ndindex(x.shape[-3], r, r)]
    return np.stack(parts, -3)


IMAGES, SIGNALS, VOLUMES = normal(2, 3, 5, 6), normal(2, 3, 7), normal(2, 2, 3, 5, 3)
TIES = integers(0, 2, 2, 3, 5, 6).astype("float64")
HOLES = np.array([-INF, -INF, -INF, NAN, 1])[integers(0, 5, 2, 3, 5, 6)]
HARD = [[TIES], [HOLES], [np.full_like(TIES, -INF)]]
HARD_VOLUMES = [[x.reshape(VOLUMES.shape)] for (x,) in HARD]
INDICES = {"return_indices": True}


def resized(name, x=IMAGES, **options):
    return like_torch(f"interpolate/{name}", [x], interpolate, options)


def smoothed(mode, size, **fields):
    options = {"size": size, "mode": mode, "antialias": True}
    return like_torch(f"interpolate/smooth_{mode}", [IMAGES], antialiased, options, **fields)


ROWS = [
    like_torch(
        "max_pool2d",
        [IMAGES],
        maxima(sliding),
        {"kernel_size": (2, 2)},
        named=[0],
        edges=[*HARD, [IMAGES[:0]]],
    ),
    like_torch(
        "max_pool2d/overlapping",
        [IMAGES],
        maxima(sliding),
        {"kernel_size": (3, 3), "stride": 2, "padding": 1, "ceil_mode": True} | INDICES,
        edges=HARD,
    ),
    like_torch(
        "max_pool1d",
        [normal(3, 9)],
        maxima(sliding),
        {"kernel_size": (2,), "stride": 3, "dilation": 2} | INDICES,
    ),
    like_torch(
        "max_pool3d",
        [VOLUMES],
        maxima(sliding),
        {"kernel_size": (2, 3, 2), "stride": (1, 2, 2), "padding": (0, 1, 0), "ceil_mode": True},
        named=[0],
        edges=HARD_VOLUMES,
    ),
    refused("max_pool2d/padding", [IMAGES], ["padding 2", "half"], kernel_size=3, padding=2),
    refused("max_pool2d/window", [IMAGES], ["longer than axis 2"], kernel_size=6),
    refused("max_pool2d/options", [IMAGES], ["kernel_size", "2 axes"], kernel_size=(2, 2, 2)),
    like_torch("avg_pool2d", [IMAGES], means(sliding), {"kernel_size": (2, 3)}, named=[0]),
    like_torch(
        "avg_pool2d/overhang",
        [IMAGES],
        means(sliding),
        {"kernel_size": (2, 3), "stride": 2, "padding": 1, "ceil_mode": True},
    ),
    like_torch(
        "avg_pool2d/divisor",
        [IMAGES],
        means(sliding),
        {"kernel_size": (2, 2), "divisor_override": 3},
    ),
    like_torch(
        "avg_pool1d",
        [SIGNALS],
        means(sliding),
        {"kernel_size": (3,), "stride": 2, "padding": 1, "count_include_pad": False},
    ),
    like_torch(
        "avg_pool3d",
        [VOLUMES],
        means(sliding),
        {"kernel_size": (2, 3, 2), "padding": (1, 0, 1), "count_include_pad": False},
        named=[0],
    ),
    refused("avg_pool2d/no_divisor", [IMAGES], ["divisor"], kernel_size=2, divisor_override=0),
    like_torch("adaptive_avg_pool2d", [IMAGES], means(adaptive), {"output_size": (3, 4)}),
    like_torch("adaptive_avg_pool2d/even", [IMAGES], means(adaptive), {"output_size": (None, 2)}),
    like_torch("adaptive_avg_pool1d", [SIGNALS], means(adaptive), {"output_size": (1,)}, named=[0]),
    like_torch("adaptive_avg_pool3d", [VOLUMES[0]], means(adaptive), {"output_size": (2, 3, None)}),
    refused("adaptive_avg_pool2d/nothing", [IMAGES], ["at least 1"], output_size=0),
    like_torch(
        "adaptive_max_pool2d",
        [IMAGES],
        maxima(adaptive),
        {"output_size": (3, 7)} | INDICES,
        edges=HARD,
    ),
    like_torch("adaptive_max_pool1d", [SIGNALS], maxima(adaptive), {"output_size": (1,)}),
    like_torch(
        "adaptive_max_pool3d",
        [VOLUMES],
        maxima(adaptive),
        {"output_size": (2, 2, 1)} | INDICES,
        edges=HARD_VOLUMES[:2],
    ),
    resized("repeated", scale_factor=2),
    resized("nearest", size=(7, 4)),
    resized("nearest_exact", SIGNALS, scale_factor=1.7, mode="nearest-exact"),
    resized("linear", SIGNALS, size=(4,), mode="linear", align_corners=True),
    resized("bilinear", scale_factor=1.5, mode="bilinear"),
    resized("bicubic", size=(8, 4), mode="bicubic"),
    resized("trilinear", normal(1, 2, 2, 3, 2), size=(3, 1, 2), mode="trilinear"),
    resized("area", SIGNALS, size=(3,), mode="area"),
    smoothed("bilinear", (2, 9), named=[0], edges=[[np.where(IMAGES > 1.8, NAN, IMAGES)]]),
    smoothed("bicubic", (3, 4)),
    smoothed("lanczos", (7, 2)),
    refused("interpolate/antialias", [IMAGES], ["antialias", "'nearest'"], size=3, antialias=True),
    refused("interpolate/lanczos", [IMAGES], ["antialias=True"], size=3, mode="lanczos"),
    refused("interpolate/no_size", [IMAGES], ["either size or scale_factor"]),
    refused("interpolate/mode", [IMAGES], ["'cubic'", "'bicubic'"], size=3, mode="cubic"),
    refused("interpolate/rank", [SIGNALS], ["'bilinear' needs 2"], size=3, mode="bilinear"),
    refused("interpolate/corners", [IMAGES], ["align_corners"], size=3, align_corners=True),
    refused("interpolate/to_nothing", [IMAGES], ["at least 1"], scale_factor=0.1),
    like_torch(
        "pixel_shuffle",
        [normal(2, 8, 2, 3)],
        pixel_shuffle,
        {"upscale_factor": 2},
        named=[0],
        edges=[[integers(0, 9, 4, 1, 2)]],
    ),
    like_torch("pixel_unshuffle", [normal(2, 3, 6)], pixel_unshuffle, {"downscale_factor": 3}),
    refused("pixel_shuffle/channels", [IMAGES], ["multiple of 4 on axis 1"], upscale_factor=2),
    refused("pixel_shuffle/factor", [IMAGES], ["factor", "at least 1"], upscale_factor=0),
    refused("pixel_unshuffle/size", [IMAGES], ["multiple of 2 on axis 2"], downscale_factor=2),
    refused("pixel_unshuffle/rank", [normal(2, 2)], ["channels, height"], downscale_factor=2),
]
