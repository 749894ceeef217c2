"""Each way of mapping loops onto threads, at sizes that reach it, in both orders of threads."""

import re

import numpy as np
import pytest

import opgraph as og
from gpu.devices import drivers, emulated_only, executor_on, kernel_texts
from gpu.emulator import Emulator
from gpu.shapes import SHAPES
from opgraph.executor.cuda.codegen import assembler, rows
from opgraph.executor.cuda.runtime.calls import Gemm, Launch
from opgraph.framework.types.dtypes import bfloat16


@pytest.fixture
def agree(program, feed):
    """Checks the GPU against the reference kernels, and that all orders give the same bits."""

    def check(*fetches, tolerance=2e-5):
        outcomes = []
        for exe in (og.Executor(compile=False), *map(executor_on, [*drivers(), *drivers()][:2])):
            program.runs = 0
            outcomes.append(exe.run(program, feed, fetches, og.Scope()))
        for expected, found, again in zip(*outcomes, strict=True):
            assert found.tobytes() == again.tobytes()
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            found, expected = found.astype("float64"), expected.astype("float64")
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(found, expected, tolerance, tolerance * scale)

    return check


@pytest.mark.parametrize(("build", "mark"), SHAPES.values(), ids=SHAPES)
def test_a_kernel_shape(program, fed, agree, build, mark):
    fetches = build(fed)
    assert re.search(mark, "".join(kernel_texts(program, fetches)), re.DOTALL)
    agree(*fetches)


@pytest.mark.parametrize("name", ["softmax, a block a row", "column sums", "scatter", "windows"])
def test_64_bit_indices_and_several_turns_of_the_grid(fed, agree, monkeypatch, name):
    monkeypatch.setattr(assembler, "LARGEST_NARROW", 0)
    monkeypatch.setattr(rows, "MOST_BLOCKS", 3)
    agree(*SHAPES[name][0](fed))


def test_sizes_decide_the_width_of_indices(program):
    x = og.data("x", ["n", 1024], "uint8")
    plan = executor_on(drivers()[0])._new_plan(program, [x + 1], frozenset())
    (source,) = plan.assembly.sources.values()
    assert not assembler.is_wide(source, assembler.evaluator({"n": 2**19}))
    assert assembler.is_wide(source, assembler.evaluator({"n": 2**21}))


def test_a_position_beyond_32_bits(program, gpu):
    far = og.reshape(og.arange(2**40), [2**20, 2**20])[-2:, -3:]
    (found,) = gpu.run(program, {}, [far])
    assert found.tolist() == [[2**40 - row - column for column in (3, 2, 1)] for row in (2**20, 0)]


@pytest.mark.parametrize("shape", [(1, 1), (3, 64), (2, 65), (3, 129), (1, 1000), (0, 5)])
def test_sorts_are_stable(program, gpu, shape):
    values = np.random.default_rng(0).integers(0, 9, shape).astype("float32")
    order = og.argsort(og.data("x", ["rows", "length"]), -1)
    (found,) = gpu.run(program, {"x": values}, [order])
    np.testing.assert_array_equal(found, np.argsort(values, kind="stable"))


def test_a_scatter_adds_in_index_order(program, gpu):
    generator = np.random.default_rng(0)
    ids, terms = generator.integers(0, 50, 3000), generator.standard_normal((3000, 6), "float32")
    total = og.index_add(
        og.zeros([50, 6]), 0, og.data("i", [3000], "int64"), og.data("t", [3000, 6])
    )
    np.add.at(expected := np.zeros((50, 6), "float32"), ids, terms)
    np.testing.assert_array_equal(gpu.run(program, {"i": ids, "t": terms}, [total])[0], expected)


def test_long_sums_keep_their_bits(program, gpu):
    x = og.data("x", ["n", 2])
    feed = {"x": np.full((300_000, 2), 0.1, "float32")}
    total, columns = gpu.run(program, feed, [og.sum(x), og.sum(x, 0)])
    np.testing.assert_allclose([total, *columns], [60_000, 30_000, 30_000], 5e-6)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), bfloat16()], ids=str)
def test_every_half_and_the_ties_between_them_convert_as_on_the_cpu(program, gpu, dtype):
    halves = np.arange(2**16, dtype="uint16").view(dtype)
    with np.errstate(all="ignore"):
        exact = halves.astype("float32")
        floats = np.concatenate([exact, exact[1:] / 2 + exact[:-1] / 2, exact * np.float32(1.001)])
        rounded = floats.astype(dtype).astype("float32")
    h, f = og.data("h", ["n"], dtype), og.data("f", ["m"])
    wide, narrow = gpu.run(
        program, {h: halves, f: floats}, [og.cast(h, "float32"), og.cast(f, dtype)]
    )
    np.testing.assert_array_equal(wide, exact)
    np.testing.assert_array_equal(narrow.astype("float32"), rounded)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_in_products_rows_and_scatters(fed, agree, dtype):
    x, w = og.cast(fed(24, 64), dtype), og.cast(fed(64, 256) / 8, dtype)
    ids = fed(array=np.arange(24) % 5, dtype="int64")
    scores = og.softmax(x @ w)
    agree(scores, og.where(x > 0, x, 1), og.index_add(x, 0, ids, x), og.sum(x, 0), tolerance=1e-2)


@emulated_only
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("equation", ["mk,kn->mn", "km,nk->mn", "bmk,bnk->bmn", "bmk,kn->bmn"])
def test_cublas_reads_strided_operands_in_place(program, equation, dtype):
    sizes, feed = {"b": 2, "m": 3, "n": 4, "k": 5}, {}
    for name, labels in zip("xy", equation[: equation.index("-")].split(","), strict=True):
        shape = [sizes[label] for label in labels]
        feed[og.data(name, shape, dtype)] = np.arange(np.prod(shape)).reshape(shape) % 5
    (found,) = executor_on(device := Emulator()).run(program, feed, [og.einsum(equation, *feed)])
    np.testing.assert_array_equal(found.astype(int), np.einsum(equation, *feed.values()))
    calls = [node.call for node in device.graphs[0] if isinstance(node.call, (Gemm, Launch))]
    assert isinstance(calls[0], Gemm) and calls[0].a.dtype.name == dtype


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (1, 5, 4), (3, 1, 4), (3, 5, 1), (0, 2, 2), (2, 0, 2)]
)
def test_products_of_thin_and_empty_matrices(fed, agree, sizes):
    named = dict(zip("mkn", sizes, strict=True))
    x, y = fed("m", "k", **named), fed("k", "n", **named)
    agree(x @ y, *og.gradients([x @ y], [x, y], [fed("m", "n", **named)]))


def test_tf32_is_used_only_on_request(program, device):
    x = og.data("x", [256, 256])
    feed, product = {"x": np.eye(256, dtype="float32") * np.float32(1 + 2**-15)}, x @ x
    exact, rounded = (
        executor_on(device, tf32=tf32).run(program, feed, [product])[0][0, 0]
        for tf32 in (False, True)
    )
    assert (exact, rounded) == (1 + 2**-14, 1)


@emulated_only
def test_the_emulator_notices_a_missing_barrier(program, fed, feed, monkeypatch):
    fetches, text = SHAPES["softmax, a block a row"][0](fed), rows.Source.text
    (expected,) = og.Executor(compile=False).run(program, feed, fetches[:1])
    monkeypatch.setattr(rows.Source, "text", lambda *a: text(*a).replace("__syncthreads();", ""))
    found = [executor_on(d).run(program, feed, fetches[:1])[0] for d in drivers()]
    assert not all(np.allclose(x, expected, 1e-4, 0) for x in found)


@pytest.mark.parametrize("function", [og.remainder, og.fmod])
def test_a_remainder_of_zero_has_the_dividends_sign_on_every_path(program, gpu, function):
    rest = function(og.data("x", [4]), og.data("y", [4]))
    feed = {"x": [-4, 4, -0.0, 0.0], "y": [2, -2, 1, -1]}
    for executor in (gpu, og.Executor(), og.Executor(compile=False)):
        assert (
            executor.run(program, feed, [rest])[0].tobytes() == np.float32([-0.0, 0] * 2).tobytes()
        )
