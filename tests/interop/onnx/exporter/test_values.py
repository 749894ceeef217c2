"""Exports at the values where ONNX's ops, or onnxruntime's kernels, mean something else."""

import numpy as np
import pytest
from op_table import INF, NAN, all_pairs, integers, normal
from op_table.exported import Exported

import opgraph as og


def assert_exports(build, *arrays, rtol=0.0, atol=0.0, named=()):
    """Gives the model. The axes `named` of each input are dynamic."""
    with og.program_guard(og.Program()) as program:
        shapes = [[f"n{i}" if i in named else n for i, n in enumerate(x.shape)] for x in arrays]
        feed = {f"x{i}": x for i, x in enumerate(arrays)}
        fetches = build(*map(og.data, feed, shapes, (x.dtype for x in arrays)))
    exported = Exported(program, fetches)
    expected = og.Executor(compile=False).run(program, feed, fetches)
    for x, found, value in zip(
        fetches, exported.run(program, feed, fetches), expected, strict=True
    ):
        assert (found.dtype, found.shape) == (value.dtype, value.shape), x
        if value.dtype.kind == "f":
            np.testing.assert_allclose(found, value, rtol, atol, err_msg=x.name)
        else:
            np.testing.assert_array_equal(found, value, err_msg=x.name)
    return exported.model


def along_axes(x):
    table = og.reshape(x, [-1, 2])
    index = og.arange(table.shape[0]) % 3
    return [
        *(f(table, 1) for f in (og.sum, og.prod, og.max, og.min, og.argmax, og.argmin, og.any)),
        *(og.cumsum(x, 0), og.cumprod(table, 1), og.nonzero(x), og.tril(table), og.flip(x)),
        *og.sort(x, descending=True),
        og.argsort(x),
        og.index_add(table, 0, index, table),
        *(og.scatter_reduce(x, 0, index, table[:, 0], how) for how in ("amax", "amin", "prod")),
        og.pad(table, [1, 2], value=1),
        og.tile(table, [2, 2]),
    ]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64"])
def test_integers_wrap_and_divide_alike_up_to_their_limits(dtype):
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    values = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, bits - 1, bits, high // 3, high]

    def build(x, y):
        by = og.where(y == 0, 5, y)
        pairs = [x + y, x - y, x * y, x // by, x % by, x**y, x << y, x >> y, x & y, x <= y, x // 3]
        others = [-x, ~x, abs(x), og.fmod(x, by), og.maximum(x, y), og.where(x != y, x, y), x @ y]
        return [*pairs, *others, og.div(x, by, rounding_mode="trunc"), og.relu(x), *along_axes(y)]

    assert_exports(build, *all_pairs(np.array(values).astype(dtype)))


def test_bools_take_arithmetic():
    def build(x, y):
        pairs = [x + y, x * y, x < y, x == y, x ^ y, og.minimum(x, y), og.where(x, y, ~y)]
        return [*pairs, *along_axes(y)]

    assert_exports(build, *all_pairs(np.array([False, True, True, False])))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_wins_wherever_it_stands(dtype):
    rows = integers(-2, 3, 41, 40).astype(dtype)
    rows[range(40), range(40)], rows[::3, 7], rows[1::3, 30] = NAN, INF, -INF

    def build(x):
        functions = (og.max, og.min, og.argmax, og.argmin, og.argsort, og.softmax, og.logsumexp)
        found = [f(x, axis) for f in functions for axis in (0, 1)]
        return [*found, *og.topk(x, 3), *og.topk(x, 2, 0, False), *along_axes(og.flatten(x))]

    assert_exports(build, rows, rtol=1e-6)


def test_max_pool_keeps_nan_infinities_and_the_lowest_number():
    lowest = np.finfo("float32").min
    pairs = np.stack(all_pairs(np.float32([NAN, INF, -INF, lowest, -lowest, 0, -1, 1e-40])), 1)
    images = np.tile(pairs[:, None, None], (1, 16, 2, 1))
    model = assert_exports(lambda x: [og.max_pool2d(x, 2), og.max_pool2d(x, 3, 2, 1)], images)
    assert "MaxPool" in {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing_spreads_nan_and_infinity_alike(mode):
    images = np.tile(normal(1, 1, 3, 4).astype("float32"), (12, 2, 1, 1))
    images.reshape(12, 2, 12)[range(12), :, range(12)] = NAN, INF

    def build(x):
        return [og.interpolate(x, scale_factor=factor, mode=mode) for factor in (2, (4, 6), 3)]

    model = assert_exports(build, images, atol=1e-5, named=(0, 2))
    assert "Resize" in {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("count_include_pad", [True, False])
@pytest.mark.parametrize("named", [(), (2, 3)])
def test_average_pooling_keeps_its_edge_values(count_include_pad, named):
    """With 2, 2, 1 on a side of 5, ceil_mode drops the window that would start in the padding."""
    geometries = [(3, 2, 1), (2, 2, 1), (3, 3, 1), (2, 3, 0), (4, 3, 2), (3, 1, 1)]

    def build(x):
        return [og.avg_pool2d(x, *each, True, count_include_pad) for each in geometries]

    images = normal(2, 16, 5, 6).astype("float32")
    model = assert_exports(build, images, atol=1e-6, named=named)
    assert [node.op_type for node in model.graph.node].count("AveragePool") == len(geometries)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-6), ("float64", 1e-13)])
def test_functions_are_exact_to_rounding_over_their_whole_range(dtype, rtol):
    """The tolerance is relative, so the tails and the smallest arguments count."""
    top = np.log10(np.finfo(dtype).max) - 1
    sizes = [np.logspace(-top, top, 400), np.linspace(0, 27, 400), 1 + np.logspace(-15, 0, 40)]
    values = np.concatenate([*sizes, 2 - sizes[2], [INF, NAN, 89, 710]])
    names = ["expm1", "log1p", "erfc", "trunc"]
    if dtype == "float64":  # In float32 these are onnxruntime's own.
        names += ["erf", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]

    def build(x):
        return [*(getattr(og, name)(x) for name in names), og.atan2(x, og.roll(x, 300))]

    signed = np.concatenate([values, -values]).astype(dtype)
    assert_exports(build, signed, rtol=rtol, atol=100 * np.finfo(dtype).tiny)


def test_long_sums_do_not_drift():
    tenths = np.full((2**20, 2), 0.1, "float32")
    assert_exports(lambda x: [og.sum(x, 0), og.mean(x), og.cumsum(x, 0)[-1]], tenths, rtol=1e-6)


@pytest.mark.parametrize("shape", [(0, 3), (1, 0), (2, 5), (7, 2)])
def test_dims_are_computed_as_in_python(shape):
    def build(x):
        n, m = x.shape
        sizes = [(n - 4) // 3, n // m, (m - 9) % (n + 1), n * n * m - 2 * m, 5 // (m - 3)]
        return [*map(og.constant, sizes), x[1:-1], x[::-2, -3:], og.reshape(x, [m, n]), x.T @ x]

    assert_exports(build, integers(0, 9, *shape).astype("float32"), named=(0, 1))


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 3, 4)])
def test_layers_take_a_named_dim_that_is_empty(shape):
    def build(x):
        channels = og.ones(x.shape[1:2])
        return [
            *(og.max_pool2d(x, 2), og.avg_pool2d(x, 2), og.interpolate(x, scale_factor=2)),
            *(og.batch_norm(x, channels, channels), og.instance_norm(x), og.layer_norm(x, [4])),
            *(og.softmax(x, 1), og.log_softmax(x, 1), og.tril(x), og.tile(x, [1, 2, 1, 2])),
            *(og.pad(x, [1, 1, 1, 1], mode) for mode in ("constant", "reflect", "replicate")),
            *(*og.sort(x, 1), og.max(x, 2), og.argmax(x, 2), og.nonzero(x), og.cumsum(x, 1)),
            og.group_norm(og.reshape(x, [x.shape[0], 4, x.shape[1], 3]), 2),
            og.linear(og.flatten(x, 1), og.flatten(x, 1), og.ones(x.shape[:1])),
            og.scaled_dot_product_attention(x, x, x, is_causal=True),
        ]

    assert_exports(build, normal(*shape).astype("float32"), rtol=1e-5, atol=1e-5, named=(0, 1))


@pytest.mark.parametrize("side", [5, 6, 7])
def test_a_strided_convolution_has_its_gradients_at_any_size(side):
    def build(x):
        weight = og.create_parameter([4, 1, 3, 2], initializer=normal(4, 1, 3, 2))
        y = og.conv2d(x, weight, stride=(3, 2), padding=(1, 0), dilation=(1, 2), groups=2)
        return [y, *og.gradients(og.sum(og.sin(y)), [x, weight])]

    images = normal(2, 2, side, side).astype("float32")
    for named in ((), (0, 2, 3)):
        assert_exports(build, images, rtol=1e-5, atol=1e-5, named=named)
