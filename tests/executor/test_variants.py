"""A plan is compiled for a few classes of sizes, and a run's sizes alone choose among them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from verifying import plans_of

import opgraph as og
from opgraph.compiler.ir.loops import ClaimedKernel
from opgraph.compiler.ir.sizes import assuming, class_of, surely_at_most
from opgraph.framework.types import dims

rng = np.random.default_rng(0)
SHAPES = [
    (0, 5),
    (1, 1),
    (1, 70),
    (9, 3),
    (17, 33),
    (300, 17),
    (19, 2100),
    (70_000, 3),
    (2, 66_000),
]


def built():
    with og.program_guard(og.Program()) as program:
        x = og.data("x", ["n", "m"])
        fetches = [
            og.sum(x, 0),
            og.softmax(x),
            og.transpose(x) + 1,
            og.sum(x @ og.transpose(x[:5])),
        ]
    return program, fetches


def test_every_class_gives_the_reference_and_the_same_bits_in_any_order():
    feeds = [{"x": rng.random(shape, np.float32)} for shape in SHAPES]
    (program, fetches), (twin, twins) = built(), built()
    backwards = [og.Executor().run(twin, feed, twins) for feed in feeds[::-1]]
    for feed, other in zip(feeds, backwards[::-1], strict=True):
        expected = og.Executor(compile=False).run(program, feed, fetches)
        for ours, same, plain in zip(
            og.Executor().run(program, feed, fetches), other, expected, strict=True
        ):
            np.testing.assert_array_equal(ours, same, strict=True)
            np.testing.assert_allclose(ours, plain, 1e-5, strict=True)


def test_many_batch_sizes_need_few_variants():
    with og.program_guard(og.Program()) as program:
        y = og.sum(og.data("x", ["n", 2000]), 1)
    for rows in range(1, 300):
        assert (
            og.Executor().run(program, {"x": np.ones((rows, 2000))}, [y])[0].tolist()
            == [2000] * rows
        )
    assert len(plans_of(program)) == 4


def test_a_long_list_of_points_is_compiled_for_its_coordinates():
    with og.program_guard(og.Program()) as program:
        y = og.data("x", ["n", "m"]) * og.data("scale", ["k"])
    feed = {"x": np.ones((30_000, 3)), "scale": [1.0, 2.0, 3.0]}
    assert og.Executor().run(program, feed, [y])[0][-1].tolist() == [1, 2, 3]
    assert plans_of(program)[0].loops.outputs[0].size == 3 * dims.symbol("n")
    with pytest.raises(og.Error, match="scale"):
        og.Executor().run(program, feed | {"scale": [1.0, 2.0]}, [y])


@pytest.mark.parametrize(("length", "tiles"), [(191, False), (192, True)])
def test_only_long_attention_goes_in_tiles(length, tiles):
    with og.program_guard(og.Program()) as program:
        x = og.data("x", ["t", 16])
        y = og.scaled_dot_product_attention(x, x, x)
    og.Executor().run(program, {"x": rng.random((length, 16))}, [y])
    assert any(isinstance(x, ClaimedKernel) for x in plans_of(program)[0].loops.steps) == tiles


OPERATIONS = [*dims.CALLS.values(), lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y]
SIZES = st.recursive(
    st.integers(0, 300) | st.sampled_from([dims.symbol("n"), dims.symbol("m")]),
    lambda sizes: st.builds(lambda f, x, y: f(x, y), st.sampled_from(OPERATIONS), sizes, sizes),
    max_leaves=5,
)


@given(SIZES, st.sampled_from([0, 1, 15, 16, 191, 192, 70_000]), st.integers(0, 3000))
def test_no_bound_is_claimed_that_a_run_of_the_class_breaks(size, n, m):
    value = dims.evaluate(size, {"n": n, "m": m})
    with assuming((("n", class_of(n)), ("m", class_of(m)))):
        assert not surely_at_most(size, value - 1) and not surely_at_most(value + 1, size)


def test_a_branch_that_is_not_taken_need_not_fit_an_exact_size():
    with og.program_guard(og.Program()) as program:
        x, w = og.data("x", [5000, 1, "t"]), np.ones((1, 1, 5), "float32")
        y = og.cond(og.sum(x) < 0, lambda: og.sum(og.conv1d(x, w)), lambda: og.sum(x))
    assert og.Executor().run(program, {"x": np.ones((5000, 1, 1))}, [y]) == [5000]
