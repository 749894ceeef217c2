"""Sorts and selections give the stable order, on either side of each change of method."""

import numpy as np
import pytest

import opgraph as og
from opgraph.ops.reduce.quantiles import Median, MedianOfAll

rng = np.random.default_rng(0)
LENGTHS = [1, 15, 16, 17, 24, 25, 40, 41, 300, 5000]


def rows_of(dtype, length):
    """Spread out, with many ties, with extremes, rising, falling and constant."""
    if dtype == "bool":
        return rng.random((3, length)) < [[0.5], [0], [0.99]]
    if dtype.startswith("float"):
        extremes = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, -1]
        spread = rng.normal(size=length) * 10 ** rng.uniform(-3, 3, length)
    else:
        limits = np.iinfo(dtype)
        extremes = [limits.min, limits.min + 1, limits.max - 1, limits.max, 0]
        spread = rng.integers(limits.min, limits.max, length)
    rising = np.sort(spread)
    rows = spread, rng.integers(0, 3, length), rng.choice(extremes, length), rising, rising[::-1]
    return np.array([*rows, [extremes[0]] * length, [extremes[3]] * length], dtype)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "bool", "int8", "int64"])
def test_the_order_is_that_of_the_reference(program, dtype, largest):
    x, k = og.data("x", ["n", "length"], dtype), og.data("k", ["k", 0]).shape[0]
    across = og.topk(og.transpose(x) + og.zeros([], dtype), k, 0, largest)
    fetches = [*og.sort(x, -1, largest), *og.topk(x, k, -1, largest), *across]
    for length in LENGTHS:
        for count in {0, 1, min(7, length), length // 5, length}:
            feed = {"x": rows_of(dtype, length), "k": np.zeros((count, 0))}
            runs = (og.Executor(compile=c).run(program, feed, fetches) for c in (True, False))
            for found, expected in zip(*runs, strict=True):
                np.testing.assert_array_equal(found, expected, strict=True)


def test_topk_stores_no_row(fed, agree, compile_plan):
    agree(*(found := og.topk(fed(4, 3000), 5)))
    buffers = (buffer for step in compile_plan(*found).loops.steps for buffer in step.buffers())
    assert max(x.size for x in buffers if x.name != "input0") == 20


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64"])
def test_medians_are_those_of_the_reference(program, dtype):
    x = og.data("x", ["n", "length"], dtype)
    fetches = [
        *og.median(x, 1),
        *Median(axis=1, keepdims=True, skip_nan=True)(x),
        *og.median(x, 0),
        og.median(x),
        MedianOfAll(skip_nan=True)(x),
    ]
    for length in LENGTHS:
        runs = (og.Executor(compile=c).run for c in (True, False))
        feed = {"x": rows_of(dtype, length)}
        for found, expected in zip(*(run(program, feed, fetches) for run in runs), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
