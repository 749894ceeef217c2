"""A few random programs, and the model of rounding that they are held to. More: `make fuzz`."""

from collections import Counter

import numpy as np
import pytest
from fuzz.check import check
from fuzz.rounding import Ball, Undecided
from fuzz.runs import BoundedRun
from fuzz.sketch import sketch_of
from fuzz.values import Step, check_values, error_within

import opgraph as og

EPSILON = 2.0**-24


@pytest.mark.parametrize("first", range(0, 12, 4))
def test_random_programs(first):
    tallies = [check(sketch_of(seed)) for seed in range(first, first + 4)]
    assert any(tally["runs that agree with float64"] for tally in tallies)


def test_a_seed_stands_for_one_program():
    assert sketch_of(5) == sketch_of(5) != sketch_of(6)


@pytest.mark.parametrize("found", [[1.001, np.inf], [np.nan, np.inf], [1, np.nan], [1, -np.inf]])
def test_the_comparison_sees_a_wrong_number(found):
    with pytest.raises(AssertionError, match="1 of 2 are wrong"):
        error_within(np.array(found), Ball.of(np.array([1, np.inf]), np.array([1e-4, 0])), "x")


@pytest.fixture
def ball_of(program, feed):
    return lambda x: Step(program, feed, [x], 0).in_float64(BoundedRun, Ball.of)[x.name]


def test_a_sum_of_whole_numbers_may_not_round(fed, ball_of):
    x = fed(array=np.arange(40_000) % 7 - 3)
    assert ball_of(x @ x + og.sum(x)).radius == 0


def test_a_sum_may_round_by_the_size_of_its_terms(fed, ball_of):
    ball = ball_of(og.sum(fed(array=[100.25, -100.25, 0.5])))
    assert (ball.mid, ball.radius) == (0.5, pytest.approx(2 * 201 * EPSILON, rel=0.01))


def test_a_jump_counts_only_where_rounding_can_cross_it(fed, ball_of):
    ball = ball_of(og.floor(fed(array=[1, 1.5]) / 3 * 3))
    assert ball.radius.tolist() == [1, 0]


def test_a_branch_that_rounding_may_choose_is_not_compared(fed, ball_of):
    x = fed(array=1)
    with pytest.raises(Undecided):
        ball_of(og.cond(x / 3 * 3 < 1, lambda: x, lambda: -x))


def test_a_long_sum_that_cancels_is_judged_by_its_terms(program, fed, feed):
    """The reference kernel sums in float64, so it is far closer than float32 sums can be."""
    terms = np.random.default_rng(0).standard_normal(9000)
    total = og.sum(fed(array=np.concatenate([terms, -terms[::-1] + 1e-4])))
    step, tally = Step(program, feed, [total], 0), Counter()
    found = step.outcome(og.Executor(), program, program.scope)
    check_values(step, found, tally)
    assert tally["tensors that are further off than uncompiled, as their sums explain"] == 1
    with pytest.raises(AssertionError):
        check_values(step, {total.name: found[total.name] + np.float32(1)}, tally)
