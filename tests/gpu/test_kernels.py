"""Each way of mapping loops onto threads, at sizes that reach it, in both orders of threads."""

import re

import numpy as np
import pytest

import opgraph as og
from gpu.devices import drivers, emulated_only, executor_on, kernel_texts
from gpu.emulator import Emulator
from gpu.shapes import SHAPES
from opgraph.executor.cuda.claims import attention
from opgraph.executor.cuda.codegen import assembler, elements, emitter
from opgraph.executor.cuda.runtime.calls import Gemm, Launch
from opgraph.executor.debug.listing import listing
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
    monkeypatch.setattr(elements, "MOST_BLOCKS", 3)
    agree(*SHAPES[name][0](fed))


def test_sizes_decide_the_width_of_indices(program):
    x = og.data("x", ["n", 1024], "uint8")
    plan = executor_on(drivers()[0])._new_plan(program, [x + 1], frozenset())
    (source,) = plan.variant_for({"x": np.zeros((9, 1024), "uint8")}).assembly.sources.values()
    assert not assembler.is_wide(source, assembler.evaluator({"n": 2**19}))
    assert assembler.is_wide(source, assembler.evaluator({"n": 2**21}))


def test_a_position_beyond_32_bits(program, gpu):
    far = og.reshape(og.arange(2**40), [2**20, 2**20])[-2:, -3:]
    (found,) = gpu.run(program, {}, [far])
    assert found.tolist() == [[2**40 - row - column for column in (3, 2, 1)] for row in (2**20, 0)]


@pytest.mark.parametrize(
    "shape", [(1, 1), (300, 7), (2, 65), (3, 1025), (1, 17_000), (14, 5000), (0, 5)]
)
def test_sorts_are_stable(program, gpu, shape):
    values = np.random.default_rng(0).integers(0, 9, shape).astype("float32")
    order = og.argsort(og.data("x", ["rows", "length"]), -1)
    (found,) = gpu.run(program, {"x": values}, [order])
    np.testing.assert_array_equal(found, np.argsort(values, kind="stable"))


@pytest.mark.parametrize(("count", "rows"), [(100, 50), (3000, 50), (3000, 9000), (40_000, 2)])
def test_a_scatter_adds_each_update_once_and_the_last_replaces(program, gpu, count, rows):
    generator = np.random.default_rng(0)
    ids, terms = generator.integers(0, rows, count), generator.integers(-99, 99, (count, 4))
    i, t = og.data("i", ["n"], "int64"), og.data("t", ["n", 4])
    total, last = np.ones((2, rows, 4), "float32")
    np.add.at(total, ids, terms)
    last[ids] = terms
    ones = og.ones([rows, 4])
    fetches = [og.index_add(ones, 0, i, t), og.scatter(ones, 0, og.expand(i[:, None], t.shape), t)]
    np.testing.assert_array_equal(gpu.run(program, {i: ids, t: terms}, fetches), [total, last])


def test_a_scatter_of_single_elements_with_enough_pieces_to_pack(fed, agree, monkeypatch):
    monkeypatch.setattr(elements, "ENOUGH_THREADS", 1)
    ids = fed(array=np.arange(2048) % 3, dtype="int64")
    agree(og.scatter_add(og.zeros([3]), 0, ids, fed(2048)))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("length", "k"), [(700, 5), (1031, 1), (5000, 40)])
def test_topk_by_groups_keeps_ties_and_nans_in_order(program, fed, agree, length, k, largest):
    values = np.random.default_rng(0).integers(0, 200, (2, length, 3)).astype("float32")
    values[0, [-1, 5], 0], values[1, :, 1] = np.nan, -np.inf
    found = og.topk(fed(array=values), k, 1, largest)
    assert "): groups" in listing(program, found, "kernels", "cuda")
    agree(*found, tolerance=0)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (70, 70, {"is_causal": True}),
        (17, 131, {"attn_mask": np.arange(131) < np.arange(17)[:, None] * 7, "enable_gqa": True}),
        (66, 20, {"dropout_p": 0.3, "scale": 0.2, "attn_mask": "learned"}),
    ],
)
def test_tiled_attention(program, fed, agree, monkeypatch, queries, keys, options):
    monkeypatch.setattr(attention, "FEWEST_KEYS", 8)
    groups = 1 if "enable_gqa" in options else 2
    inputs = [fed("n", 2, queries, 20, n=2), fed("n", groups, keys, 20, n=2), fed(groups, keys, 70)]
    if isinstance(options.get("attn_mask"), str):
        inputs.append((options := options | {"attn_mask": fed(queries, keys)})["attn_mask"])
    out = og.scaled_dot_product_attention(*inputs[:3], **options)
    fetches = [out, *og.gradients([out], inputs, [fed(*out.shape, n=2)])]
    assert "".join(kernel_texts(program, fetches)).count("auto dots") == 3
    agree(*fetches)


def test_tiled_attention_hides_no_infinity(fed, agree, monkeypatch):
    monkeypatch.setattr(attention, "FEWEST_KEYS", 8)
    values = np.ones((130, 8), "float32")
    values[-1, 0] = np.inf
    agree(
        og.scaled_dot_product_attention(fed(130, 8), fed(130, 8), fed(array=values), is_causal=True)
    )


def test_a_running_product_stays_zero_although_its_pieces_overflow(program, gpu):
    values = np.float32([0, *[1e30] * 200])
    assert not gpu.run(program, {"x": values}, [og.cumprod(og.data("x", [201]), 0)])[0].any()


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
    sizes, feed = {"b": 2, "m": 19, "n": 18, "k": 17}, {}
    for name, labels in zip("xy", equation[: equation.index("-")].split(","), strict=True):
        shape = [sizes[label] for label in labels]
        feed[og.data(name, shape, dtype)] = np.arange(np.prod(shape)).reshape(shape) % 3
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


def test_a_large_batch_of_products_takes_several_calls(fed, agree, monkeypatch):
    monkeypatch.setattr(assembler, "MOST_MATRICES", 3)
    agree(fed(7, 20, 17) @ fed(7, 17, 18))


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
    fetches, text = SHAPES["rows in shared memory"][0](fed), emitter.Source.text
    (expected,) = og.Executor(compile=False).run(program, feed, fetches[:1])
    monkeypatch.setattr(emitter.Source, "text", lambda *a: text(*a).replace("__syncthreads();", ""))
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
