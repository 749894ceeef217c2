"""Rows for grids, counting, searching, quantiles, distances and `tensordot`."""

import numpy as np
from scipy.spatial import distance

import opgraph as og

from . import INF, NAN, Case, alike, booleans, integers, normal, uniform
from .functional import like_torch, refused
from .reductions import EMPTY, MATRIX, ODD, TIES, X

ROW, BINS = normal(5), integers(0, 6, 9)
SORTED = np.array([-2.0, -1, -1, 0, 0.5, 2, 2])
QUERIES = np.array([[-3.0, -2, -1], [0.25, 2, 7]])
REPEATS = np.array([[1.0, 2], [0, 5], [1, 2], [1, -1], [0, 5]])
INTERPOLATIONS = ["linear", "lower", "higher", "midpoint", "nearest"]
POINTS, OTHERS = normal(4, 3), normal(5, 3)
# With equal rows, equal coordinates, and several coordinates that are furthest apart.
CORNERS = [np.array([[1.0, 2, 3], [0, 3, 3]]), np.array([[1.0, 2, 3], [1, 0, 5]] * 2 + [[0] * 3])]


def searched(sequences, values, side):
    return np.array([np.searchsorted(*pair, side) for pair in zip(sequences, values, strict=True)])


def lower_median(x, axis, keepdims=False):
    indices = np.argsort(x, axis, stable=True).take([(x.shape[axis] - 1) // 2], axis)
    found = [np.take_along_axis(x, indices, axis), indices]
    return found if keepdims else [each.squeeze(axis) for each in found]


def quantile(how):
    def expression(function, x, q, **options):
        return [
            function(x, 0.375, **options),
            function(x, q, 0, **options),
            function(x, q, -1, keepdims=True, **options),
        ]

    q = np.array([0.125, 0.625, 0.875])  # With five elements, each is half way between two.
    return alike(
        f"quantile_{how}",
        lambda m, x, q: expression(m.quantile, x, q, interpolation=how),
        [MATRIX, q],
        lambda x, q: expression(np.quantile, x, q, method=how),
        named=[0],
        edges=[[np.where(MATRIX[1, 2] == MATRIX, NAN, MATRIX), np.array([0, 0.5, 1])]],
        fixed=[1],
    )


def distances(x, y, p):
    gaps = x[..., None, :] - y[..., None, :, :]
    return np.linalg.norm(gaps, p, -1)


def cdist(p):
    return alike(
        f"cdist_{p}",
        lambda m, x, y: m.cdist(x, y, p),
        [POINTS, OTHERS],
        lambda x, y: distances(x, y, p),
        named=[0],
        edges=[CORNERS, [POINTS[:0], OTHERS], [POINTS[:, :0], OTHERS[:, :0]]],
    )


def normalized(x, p=2, axis=1, eps=1e-12):
    return x / np.maximum(np.sum(abs(x) ** p, axis, keepdims=True) ** (1 / p), eps)


def cosine(x, y, axis=1, eps=1e-8):
    x, y = (normalized(each, 2, axis, eps) for each in np.broadcast_arrays(x, y))
    return np.sum(x * y, axis)


GRIDS = [
    *(
        alike(
            f"meshgrid_{indexing}",
            lambda m, *xs, indexing=indexing: m.meshgrid(*xs, indexing=indexing),
            [ROW, normal(3), 1.5],
            named=[0],
            edges=[[ROW[:0], normal(3), 1.5]],
        )
        for indexing in ("ij", "xy")
    ),
    alike("meshgrid_of_a_list", lambda m, x: m.meshgrid([x], indexing="xy"), [BINS], lambda x: [x]),
    refused("meshgrid/matrix", [ROW, MATRIX], ["vectors", "[4, 5]"]),
    refused("meshgrid/dtypes", [ROW, BINS], ["one dtype"]),
    refused("meshgrid/indexing", [ROW], ["'ij'", "'yx'"], indexing="yx"),
    refused("meshgrid/nothing", [], ["at least one"]),
]

COUNTING = [
    alike(
        "unique",
        lambda m, x: m.unique(x, return_inverse=True, return_counts=True),
        [TIES],
        named=[0],
        edges=[[EMPTY], [2.0], [booleans(4, 5)], [[1, NAN, -INF, 1, INF]]],
        fixed=[0],
    ),
    Case(
        "unique_slices",
        lambda x: [*og.unique(x, True, True, True, 0), *og.unique(x, return_counts=True, axis=-1)],
        [REPEATS[:, [1, 0, 1]].astype("int32")],
        lambda x: [*np.unique(x, False, True, True, 0), *np.unique(x, return_counts=True, axis=1)],
        lambda m, x: [*m.unique(x, True, True, True, 0), *m.unique(x, return_counts=True, dim=-1)],
        named=[0],
    ),
    Case("unique_has_a_gradient", og.unique, [MATRIX], np.unique, named=[0]),
    Case(
        "unique_takes_the_first_of_equals",
        og.unique,
        [[2, NAN, 1, 2, NAN]],
        lambda x: np.array([1, 2, NAN, NAN]),
        smooth=False,
        gradients=[[1, 1, 1, 0, 1]],
    ),
    alike(
        "bincount",
        lambda m, x: [m.bincount(x), m.bincount(x, minlength=8), m.bincount(x, minlength=2)],
        [BINS],
        named=[0],
        edges=[[BINS[:0]], [np.uint8([255, 0])]],
    ),
    alike(
        "bincount_dtypes",
        lambda m, x, narrow: [m.bincount(x, narrow), m.bincount(x, x)],
        [BINS, normal(9).astype("float32")],
        lambda x, narrow: [np.bincount(x, narrow).astype("float32"), np.bincount(x, x)],
        fixed=[1],
    ),
    Case(
        "bincount_has_a_gradient",
        lambda x, weights: og.cast(og.bincount(x, weights, 7), weights.dtype),
        [BINS, normal(9)],
        lambda x, weights: np.bincount(x, weights, 7),
        named=[0, 1],
    ),
    refused("unique/axis", [MATRIX], ["axis 2", "rank 2"], axis=2),
    refused("bincount/negative", [[1, -3]], ["negative", "-3"]),
    refused("bincount/floats", [ROW], ["integers"]),
    refused("bincount/matrix", [[[1]]], ["vector"]),
    refused("bincount/weights", [BINS, ROW], ["weights", "5 != 9"], named=[0]),
    refused("bincount/minlength", [BINS], ["minlength", "-1"], minlength=-1),
]

SEARCHING = [
    alike(
        "searchsorted",
        lambda m, a, x: [m.searchsorted(a, x), m.searchsorted(a, x, side="right")],
        [SORTED, QUERIES],
        named=[0],
        edges=[
            *([SORTED[:length], QUERIES] for length in (0, 1, 4)),
            [np.array([-INF, 0, 1, INF, NAN]), np.array([[NAN, INF, -INF], [-0.0, 1, 2]])],
        ],
        smooth=False,
    ),
    alike(
        "searchsorted_in_rows",
        lambda m, a, x, order: m.searchsorted(a, x, right=True, sorter=order, out_int32=True),
        [TIES, TIES[::-1, :3].copy(), np.argsort(TIES)],
        lambda a, x, order: searched(np.sort(a), x, "right").astype("int32"),
        named=[0, 1, 2],
        smooth=False,
    ),
    alike(
        "searchsorted_finds_every_place",
        lambda m, a, x: [m.searchsorted(a, x), m.searchsorted(a, 2.5)],
        [np.arange(0, 128, 2, dtype="int32"), np.arange(-1, 129)],
        named=[0],
    ),
    alike(
        "bucketize",
        lambda m, x, edges: [m.bucketize(x, edges), m.bucketize(x, edges, right=True)],
        [QUERIES, SORTED],
        lambda x, edges: [np.digitize(x, edges, right=True), np.digitize(x, edges)],
        named=[0],
        edges=[[QUERIES[:0], SORTED]],
        smooth=False,
    ),
    refused("searchsorted/rows", [MATRIX, QUERIES], ["all axes but the last"], named=[0]),
    refused("searchsorted/number", [1.0, ROW], ["needs an axis"]),
    refused("searchsorted/sides", [SORTED, ROW], ["contradicts"], right=True, side="left"),
    refused("searchsorted/side", [SORTED, ROW], ["'middle'"], side="middle"),
    refused("searchsorted/short_sorter", [SORTED, ROW], ["sorter", "2 != 7"], sorter=[0, 1]),
    refused("searchsorted/bad_sorter", [[1.0, 2], ROW], ["index 2"], sorter=[0, 2]),
    refused("bucketize", [ROW, MATRIX], ["vector of boundaries"]),
]

QUANTILES = [
    alike(
        "median",
        lambda m, x: m.median(x),
        [MATRIX],
        lambda x: np.sort(x, None)[9],
        named=[0],
        edges=[[TIES], [ODD], [EMPTY], [2.0], [integers(-9, 9, 4, 5, dtype="int8")]],
    ),
    alike(
        "median_along_an_axis",
        lambda m, x: [*m.median(x, 0), *m.median(x, -1, True)],
        [MATRIX],
        lambda x: lower_median(x, 0) + lower_median(x, -1, True),
        named=[0],
        edges=[[TIES], [ODD], [2.0], [integers(0, 3, 4, 5)]],
    ),
    *map(quantile, INTERPOLATIONS),
    alike(
        "quantile_by_q",
        lambda m, x, q: m.quantile(x, q, 1),
        [X, np.array([0.125, 0.75])],
        named=[1],
    ),
    alike(
        "quantile_on_an_element",  # In float32, 0.7 is a little less and 0.1 a little more.
        lambda m, x: [
            m.quantile(x, 0.7, interpolation="lower"),
            m.quantile(x, 0.1, interpolation="higher"),
        ],
        [np.arange(11, dtype="float32")],
        lambda x: [x[7], x[1]],
        smooth=False,
    ),
    Case(
        "quantile_keeps_ties_in_order",
        lambda x: og.quantile(x, 0.3125),
        [[2.0, 3, 2, 1, 2]],
        lambda x: np.array(2.0),
        smooth=False,
        gradients=[[0.75, 0, 0.25, 0, 0]],
    ),
    Case(
        "quantile_of_a_list",
        lambda x: og.quantile(x, [0, 0.3, 1], keepdims=True),
        [MATRIX],
        lambda x: np.quantile(x, [0, 0.3, 1], keepdims=True),
    ),
    refused("median/nothing", [EMPTY], ["median", "size 0"], named=[0], axis=0),
    refused("median/bools", [[True]], ["median", "cast"]),
    refused("quantile/nothing", [EMPTY, 0.5], ["quantile", "size 0"], named=[0]),
    refused("quantile/integers", [BINS, 0.5], ["quantile", "floats"]),
    refused("quantile/percent", [ROW], ["from 0 to 1", "50"], q=[0.5, 50]),
    refused("quantile/fed_nan", [ROW, [0.5, NAN]], ["from 0 to 1", "nan"]),
    refused("quantile/matrix", [ROW, [[0.5]]], ["vector for q"]),
    refused("quantile/interpolation", [ROW, 0.5], ["'nearest'", "'cubic'"], interpolation="cubic"),
]

DISTANCES = [
    *map(cdist, [2, 1, 0, 0.5, 1.5, 3, INF]),
    *(
        alike(
            f"cdist_of_batches_{name}",
            lambda m, x, y, mode=mode: m.cdist(x, y, compute_mode=mode),
            [normal(2, 1, 4, 6), normal(3, 5, 6) + 3],
            lambda x, y: distances(x, y, 2),
            named=[0],
            edges=[[np.tile(points, 2) for points in CORNERS]],
        )
        for name, mode in [
            ("by_product", "use_mm_for_euclid_dist"),
            ("exact", "donot_use_mm_for_euclid_dist"),
        ]
    ),
    alike(
        "cdist_of_many_rows",
        lambda m, x, y: m.cdist(x, y),
        [uniform(2, 4, 26, 6), normal(5, 6)],
        distance.cdist,
        named=[0],
    ),
    Case(
        "cdist_of_few_rows_is_exact",
        og.cdist,
        [np.full((1, 5), 2.0**15), np.full((1, 5), 2.0**15 + 2**-8)],
        distance.cdist,
        named=[0],
        fixed=[0, 1],
    ),
    Case(
        "cdist_of_few_coordinates_is_exact",
        og.cdist,
        [np.full((26, 3), 2.0**15), np.full((1, 3), 2.0**15 + 2**-8)],
        distance.cdist,
        fixed=[0, 1],
    ),
    like_torch("normalize", [MATRIX], normalized, named=[0], edges=[[TIES], [EMPTY]]),
    like_torch("normalize/options", [X], normalized, {"p": 1.5, "axis": (0, -1), "eps": 7.0}),
    like_torch(
        "cosine_similarity",
        [MATRIX, normal(4, 5, seed=1)],
        cosine,
        named=[0, 1],
        edges=[[TIES, MATRIX], [EMPTY, EMPTY]],
    ),
    like_torch("cosine_similarity/pairs", [normal(3, 1, 5), MATRIX], cosine, {"axis": -1}),
    like_torch("cosine_similarity/stretched", [MATRIX, normal(1, 5)], cosine),
    # The size of a stretched value cancels, so its gradient is only the rounding of a zero.
    like_torch("cosine_similarity/along_the_axis", [MATRIX, normal(4, 1)], cosine, fixed=[1]),
    like_torch(
        "cosine_similarity/short",
        [MATRIX / 4, MATRIX[::-1].copy()],
        cosine,
        {"axis": 0, "eps": 1.0},
        smooth=False,
    ),
    refused("cdist/widths", [POINTS, MATRIX], ["cdist", "3 != 5"]),
    refused("cdist/batches", [X, normal(2, 3, 5)], ["cdist", "4 != 2"], named=[0]),
    refused("cdist/vectors", [ROW, ROW], ["two axes"]),
    refused("cdist/integers", [[[1]], [[2]]], ["cdist", "floats"]),
    refused("cdist/p", [POINTS, OTHERS], ["p must be at least 0"], p=-1),
    refused("cdist/mode", [POINTS, OTHERS], ["compute_mode", "'fast'"], compute_mode="fast"),
    refused("normalize/vector", [ROW], ["axis 1", "rank 1"]),
    refused("normalize/integers", [[[1]]], ["normalize", "floats"]),
    refused("cosine_similarity/shapes", [MATRIX, POINTS], ["cosine_similarity", "[4, 3]"]),
]

PRODUCTS = [
    alike(
        "tensordot",
        lambda m, x, y: [
            m.tensordot(x, y),
            m.tensordot(x, y, ([-1], [1])),
            m.tensordot(x, y, ([2, 1], [1, 0])),
            m.tensordot(x[:, 0], y[0], 0),
        ],
        [X, normal(3, 5, 2)],
        named=[0],
        edges=[[X[:0], normal(3, 5, 2)], [integers(-5, 5, 4, 3, 5), integers(-5, 5, 3, 5, 2)]],
    ),
    alike(
        "tensordot_stretches_a_1",
        lambda m, x, y: m.tensordot(x, y, dims=1),
        [normal(2, 1), MATRIX],
        lambda x, y: x * y.sum(0),
    ),
    refused("tensordot/sizes", [MATRIX, MATRIX], ["tensordot", "5 != 4"], named=[1], axes=1),
    refused("tensordot/too_many", [MATRIX, MATRIX], ["axis -3", "rank 2"], axes=3),
    refused("tensordot/negative", [MATRIX, MATRIX], ["at least 0"], axes=-1),
    refused("tensordot/unpaired", [MATRIX, MATRIX], ["numbers differ"], axes=([0, 1], [0])),
    refused("tensordot/three_lists", [MATRIX, MATRIX], ["each operand"], axes=([0], [0], [1])),
]

ROWS = [*GRIDS, *COUNTING, *SEARCHING, *QUANTILES, *DISTANCES, *PRODUCTS]
