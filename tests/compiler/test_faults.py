"""The smallest programs on which a compiler goes wrong if it takes a liberty."""

import numpy as np
import pytest

import opgraph as og

DRAWS = {
    "rand": og.rand_like,
    "randn": og.randn_like,
    "randint": lambda x: og.randint(0, 1000, x.shape),
    "randperm": lambda x: og.randperm(x.shape[0]),
    "bernoulli": lambda x: og.bernoulli(x),
    "multinomial": lambda x: og.multinomial(x, 8),
    "dropout": og.dropout,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws_are_neither_merged_nor_folded(program, agree, draw):
    x = og.constant(np.full(64, 0.5, np.float32))
    fetches = draw(x), draw(x)
    first, second = agree(*fetches)
    later, _ = og.Executor().run(program, {}, fetches)
    assert not np.array_equal(first, second) and not np.array_equal(first, later)


def test_a_mask_does_not_depend_on_what_else_is_fetched(fed, agree):
    x = fed(array=np.ones(100))
    first, second = og.dropout(x), og.dropout(x)
    together, (alone,) = agree(first, second), agree(second)
    np.testing.assert_array_equal(together[1], alone)
    np.testing.assert_array_equal(agree(*og.gradients([og.sum(second)], [x]))[0], alone)


@pytest.mark.parametrize("in_branch", [False, True])
def test_a_read_is_not_delayed_past_a_write(program, agree, in_branch):
    old = np.arange(6, dtype=np.float32).reshape(2, 3)
    w = og.create_global_var([2, 3], old)
    view = og.transpose(w, [1, 0])
    if in_branch:
        og.cond(og.sum(w) > 0, lambda: og.assign(w, og.zeros_like(w)), lambda: w)
    else:
        og.assign(w, og.zeros_like(w))
    np.testing.assert_array_equal(agree(2 * view)[0], 2 * old.T)


@pytest.mark.parametrize("size", [3, 300])
def test_state_may_be_swapped_transposed_and_shifted(program, agree, size):
    a, b, c, d = (og.create_parameter([size, size]) for _ in range(4))
    og.assign(a, b)
    og.assign(b, a + 1)
    og.assign(c, og.transpose(c, [1, 0]) + a)
    og.assign(d, og.roll(d, 1, 0) - og.mean(d, 0) + d @ d)
    agree(steps=2)


def test_memory_that_is_reused_holds_no_fetch(fed, agree):
    a = og.abs(fed(300, 40))
    agree(a, og.square(a - fed(300, 40)), a)


def test_a_value_inside_a_fused_chain_can_be_fetched(fed, agree):
    product = fed(20, 30) @ fed(30, 40)
    y = og.relu(product + fed(40))
    np.testing.assert_array_equal(agree(product, y)[1], agree(y)[0])


def test_a_transposed_bias_is_not_taken_for_a_factor(fed, agree):
    agree(fed(8, 8) @ fed(8, 8) + og.transpose(fed(8, 8), [1, 0]))


def test_there_is_no_fast_math(fed, agree):
    x = fed(array=[0.0, 200.0])
    is_nan, large = agree(og.isnan(x / x), og.exp(x))
    assert is_nan.tolist() == [True, False] and large.tolist() == [1, np.inf]


def test_a_product_with_zero_is_not_dropped(fed, agree):
    b = fed(array=[np.nan, np.inf, 1])
    total = fed(array=[1, 1, 1]) + 0 * b
    for found in (agree(total), agree(total, b)):
        np.testing.assert_array_equal(found[0], [np.nan, np.nan, 1])


@pytest.mark.parametrize("c", [np.nan, np.inf, -np.inf, -0.0])
def test_a_constant_need_not_be_finite(fed, agree, c):
    x = fed(array=[-1, 0, 2])
    agree(og.exp(x * c), 1 / (x * c), 1 / (x + c))


def test_a_dim_may_be_named_step(fed, agree):
    x, total = fed("step", step=5), og.create_global_var([], 0.0)
    og.assign(total, total + og.sum(x))
    agree(x * 2, steps=2)


def test_a_scatter_without_loops_is_not_cut_into_stripes(fed, agree, monkeypatch):
    monkeypatch.setattr(
        "opgraph.compiler.schedule.nests.SMALL", 0
    )  # as if its one element were costly
    (found,) = agree(og.scatter_add(fed(array=np.zeros(3)), 0, [1], fed(array=np.ones(1))))
    assert found.tolist() == [0, 1, 0]


def test_a_product_whose_only_reader_sees_padding_alone(fed, agree):
    x = fed(array=np.ones((12, 12), np.float32))
    (found,) = agree(og.pad(x @ x, [0, 3], value=5)[:, 12:])
    assert found.tolist() == [[5] * 3] * 12


def test_a_value_whose_only_reader_is_dead_is_dropped(program, fed, feed, monkeypatch):
    """Left behind in one element of scratch, it would be stored for a whole vector of rows."""
    monkeypatch.setenv("OPGRAPH_DEBUG_MEMORY", "1")
    column = og.mean(fed(400, 3, 500), [0, 2], keepdims=True)
    (found,) = og.Executor().run(program, feed, [og.pad(column, [5, -1, 0, 5, -1, 1])])
    np.testing.assert_array_equal(found, np.zeros((1, 8, 5)))
