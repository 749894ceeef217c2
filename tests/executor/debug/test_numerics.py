"""`check_numerics` names where a NaN or an infinity began."""

import inspect
import math

import pytest

import opgraph as og


@pytest.fixture
def x():
    with og.program_guard(og.Program()):
        yield og.data("x", [2])


def test_it_names_the_gradient_of_an_unselected_branch(x):
    line = inspect.currentframe().f_lineno + 1
    logs = og.log(x)
    naive = og.gradients(og.where(x > 0, logs, 0), x)
    guarded = og.gradients(og.where(x > 0, og.log(og.where(x > 0, x, 1)), 0), x)
    message = rf"(?s)NaN that reaches x@GRAD .* divide in a gradient.*test_numerics.py:{line}$"
    with pytest.raises(og.RunError, match=message):
        og.check_numerics(x.program, {x: [0, 2]}, naive)
    og.check_numerics(x.program, {x: [0, 2]}, guarded)


@pytest.mark.parametrize(
    ("fed", "message"),
    [
        ([-1, 1], "a NaN that reaches y is first made by sqrt"),
        ([1e6, 1], "an infinity that reaches y is first made by exp"),
        ([math.nan, 1], r"x float32\[2\] holds a NaN before the run"),
    ],
)
def test_it_follows_a_fault_back_to_its_origin(x, fed, message):
    y = og.sum(og.exp(og.sqrt(x)) + 1).named("y")
    with pytest.raises(og.RunError, match=message):
        og.check_numerics(x.program, {x: fed}, [y])


def test_a_mask_is_no_fault(x):
    shares = og.softmax(og.where(x > 0, x, -math.inf))
    og.check_numerics(x.program, {x: [-1, 1]}, [shares])
    with pytest.raises(og.RunError, match=r"NaN .* by softmax"):
        og.check_numerics(x.program, {x: [-1, -1]}, [shares])


@pytest.mark.parametrize("in_branch", [False, True])
def test_it_checks_updates_and_applies_none(x, in_branch):
    total = og.create_global_var([2], 5, name="total")

    def update():
        og.assign(total, total + og.log(x))

    og.cond(x[1] > 0, update) if in_branch else update()
    og.check_numerics(x.program, {x: [2, 3]})
    with pytest.raises(og.RunError, match="NaN that reaches the new total"):
        og.check_numerics(x.program, {x: [-1, 1]})
    assert (x.program.scope.step, x.program.scope[total].tolist()) == (0, [5, 5])
