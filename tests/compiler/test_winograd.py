"""3 x 3 convolutions take a shorter way, to the same values."""

import numpy as np
import pytest

import opgraph as og

rng = np.random.default_rng(0)


def weight(outs=33, ins=32, values=None):
    values = rng.normal(size=(outs, ins, 3, 3)) / 17 if values is None else values
    return og.create_parameter(values.shape, initializer=values)


@pytest.mark.parametrize(
    ("shape", "padding"),
    [
        ((1, 32, 8, 8), 1),
        ((2, 32, 7, 10), 0),
        (("n", 32, 5, 4), (2, 1)),
        (("n", 32, "h", "w"), 1),
    ],
)
def test_it_agrees_with_the_reference(fed, agree, compile_plan, shape, padding):
    x = fed(*shape, n=3, h=9, w=1)
    hidden = og.relu(og.conv2d(x, weight(), fed(33), padding=padding))
    agree(y := og.conv2d(hidden, weight(33, 33), padding=1) + hidden, hidden)
    plan = compile_plan(y)
    assert plan.claims and plan.loops.setup


@pytest.mark.parametrize(
    ("convolve", "outs", "ins"), [(og.conv2d, 99, 32), (og.conv_transpose2d, 96, 33)]
)
def test_groups(fed, agree, compile_plan, convolve, outs, ins):
    agree(y := convolve(fed(2, 96, 7, 8), weight(outs, ins), fed(99), padding=1, groups=3))
    assert compile_plan(y).claims


def test_an_empty_batch(fed, agree):
    (y,) = agree(og.conv2d(fed("n", 32, 6, 6, n=0), weight()))
    assert y.shape == (0, 33, 4, 4)


def test_small_integers_are_exact_and_a_result_feels_only_its_own_window(fed, agree):
    images = rng.integers(-9, 9, (1, 32, 9, 9)).astype("float32")
    images[:, :, 3, 3] = 1e20
    y = og.conv2d(fed(array=images), weight(values=rng.integers(-9, 9, (32, 32, 3, 3)) * 1.0))
    outside = np.ones((7, 7), bool)
    outside[1:4, 1:4] = False
    agree(og.where(outside, y, 0), tolerance=0)


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("where", ["input", "weight"])
def test_infinities_and_nans_are_those_of_the_plain_convolution(fed, agree, odd, where):
    arrays = {"input": rng.normal(size=(2, 32, 6, 6)), "weight": rng.normal(size=(32, 32, 3, 3))}
    arrays[where][1, 5, 2, 2] = odd
    y = og.conv2d(fed(array=arrays["input"]), weight(values=arrays["weight"] / 17))
    (found,) = agree(og.relu(y))
    assert np.isnan(found).any() == np.isnan(odd) != np.isinf(found).any()


def test_a_repeated_run_updates_once(fed, agree):
    images = np.zeros((1, 32, 6, 6))
    images[0, 0, 0, 0] = np.inf
    count = og.create_global_var([], 0.0, name="count")
    og.assign(count, count + 1)
    _, before = agree(og.conv2d(fed(array=images), weight()), count, steps=3)
    assert before == 2


def test_another_failure_is_still_explained(program, fed, feed):
    y = og.conv2d(fed(1, 32, 6, 6), weight())[fed(array=[4], dtype="int64")]
    with pytest.raises(og.Error, match="out of range"):
        og.Executor().run(program, feed, [y])


def test_a_weight_that_the_program_updates_is_convolved_plainly_for_few_pixels(fed, compile_plan):
    y = og.conv2d(fed(1, 32, 6, 6), w := weight())
    og.assign(w, w * 0.5)
    assert not compile_plan(y).claims


def test_training_takes_it_forward_only(fed, agree, compile_plan):
    x, w = fed(2, 64, 17, 16), weight(65, 64)
    loss = og.mean(og.tanh(og.conv2d(x, w, padding=1)) * 100)
    for_input, for_weight = og.gradients(loss, [x, w])
    og.assign(w, w - 0.01 * for_weight)
    agree(loss, for_input, w, steps=2)
    assert [claim.op.type for claim in compile_plan(for_input).claims] == ["conv"]


@pytest.mark.parametrize("padding", [0, 1, 3])
def test_a_gradient_through_a_fixed_weight_takes_it(fed, agree, compile_plan, padding):
    x = fed(2, 32, 9, 8)
    (for_input,) = og.gradients(og.sum(og.tanh(og.conv2d(x, weight(), padding=padding))), [x])
    agree(for_input)
    assert {claim.op.type for claim in compile_plan(for_input).claims} == {"conv", "conv_transpose"}


def test_an_infinite_cotangent_gives_the_plain_gradient(fed, agree):
    x, cotangent = fed(2, 32, 8, 8), np.zeros((2, 33, 8, 8))
    cotangent[1, 2, 3, 4] = np.inf
    y = og.conv2d(x, weight(), padding=1)
    (found,) = agree(*og.gradients(y, [x], fed(array=cotangent)))
    assert np.isinf(found).sum() == 32 * 9 and not np.isnan(found).any()
