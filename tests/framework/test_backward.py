"""The backward pass."""

import math
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opgraph as og
from opgraph.framework.context import Role
from opgraph.framework.registry import registered_ops


def test_fan_out_is_summed(program, exe):
    x = og.data("x", [2])
    gradient = og.gradients([x * x + x, 3 * x, x], x)
    assert exe.run(program, {"x": [1, 2]}, gradient)[0].tolist() == [7, 9]


def test_broadcasting_and_promotion_are_undone(program, exe):
    x, row = og.data("x", ["n", 3], "float64"), og.data("row", [3])
    column, scalar = og.data("column", ["n", 1]), og.data("scalar", [])
    inputs = [row, column, scalar]
    gradients = og.gradients(x * row + x * column + scalar, inputs)
    feed = {"x": [[1, 2, 3], [4, 5, 6]], "row": [0, 0, 0], "column": [[0], [0]], "scalar": 0}
    assert [g.type for g in gradients] == [x.type for x in inputs]
    assert [g.tolist() for g in exe.run(program, feed, gradients)] == [[5, 7, 9], [[6], [15]], 6]


def test_a_named_dim_never_broadcasts(program, exe):
    x, y = og.data("x", [None]), og.data("y", [None])
    gradient = og.gradients(og.sum(x * y), x)
    assert exe.run(program, {"x": [1, 1], "y": [2, 3]}, gradient)[0].tolist() == [2, 3]
    with pytest.raises(og.ShapeError, match=r"on axis 0.*1 != 4"):
        exe.run(program, {"x": [1], "y": np.ones(4)}, gradient)


def test_an_unselected_branch_gives_nan_unless_its_input_is_guarded(program, exe):
    x = og.data("x", [2])
    (naive,) = og.gradients(og.where(x > 0, og.log(x), 0), x)
    (guarded,) = og.gradients(og.where(x > 0, og.log(og.where(x > 0, x, 1)), 0), x)
    assert_allclose(exe.run(program, {"x": [0, 2]}, [naive, guarded]), [[np.nan, 0.5], [0, 0.5]])


def test_any_order(program, exe):
    x = og.data("x", [], "float64")
    derivatives = [x * og.exp(x)]
    for _ in range(5):
        derivatives += og.gradients(derivatives[-1], x)
    expected = [(0.5 + order) * math.exp(0.5) for order in range(6)]
    assert_allclose(exe.run(program, {"x": 0.5}, derivatives), expected, rtol=1e-12)


def test_a_gradient_can_be_trained_on(program, evaluate):
    x, w = og.data("x", []), og.create_parameter([], name="w", initializer=3)
    (slope,) = og.gradients(w * x * x, x)
    ((_, gradient),) = og.append_backward(slope * slope)
    assert evaluate(gradient, x=2) == 8 * 3 * 2**2


def test_target_gradients_weight_the_targets(program, evaluate):
    x, weights = og.data("x", [2]), og.data("weights", [2])
    (gradient,) = og.gradients([x * x, x, 5 * x], x, [weights, np.array([10, 20]), None])
    (for_weights,) = og.gradients(gradient, weights)
    values = evaluate(gradient, for_weights, x=[1, 2], weights=[1, -1])
    assert [value.tolist() for value in values] == [[17, 21], [2, 4]]


def test_an_inner_value_has_a_gradient_too(program, evaluate):
    x = og.data("x", [])
    hidden = 3 * x
    assert evaluate(*og.gradients(hidden * hidden, [hidden, x, x]), x=1) == [6, 18, 18]


def test_each_way_of_stopping_a_gradient(program, evaluate):
    w = og.create_parameter([], name="w", initializer=2)
    flagged, listed = w * 10, w * 100
    flagged.stop_gradient = True
    loss = w + flagged + listed + og.stop_gradient(w * 1000) + og.cast(w, "int64")
    ((_, partly),) = og.append_backward(loss)
    ((_, wholly),) = og.append_backward(loss, no_grad_set={listed})
    ((_, by_name),) = og.append_backward(loss, w, listed.name)
    assert evaluate(partly, wholly, by_name) == [101, 1, 1]
    assert [partly.name, wholly.name] == ["w@GRAD", "w@GRAD_0"]


def test_an_input_that_is_not_reached_gets_none_and_no_ops(program):
    x, y = og.data("x", [1]), og.data("y", [1])
    target = og.exp(x) + og.stop_gradient(y)
    before = list(program.global_block().ops)
    assert og.gradients(target, [y]) == [None]
    assert program.global_block().ops == before


def test_a_trainable_parameter_without_a_gradient_is_reported(program):
    used, _, frozen = (og.create_parameter([], name=name) for name in ("used", "idle", "frozen"))
    frozen.trainable = False
    with pytest.warns(og.NoGradientWarning, match="the trainable idle:") as caught:
        pairs = og.append_backward(used * frozen)
    assert [parameter.name for parameter, _ in pairs] == ["used"]
    assert caught[0].filename == "test_backward.py"


def test_gradients_are_made_of_forward_ops(program):
    x = og.data("x", [2, 4])
    count = len(og.softmax(og.glu(x)).block.ops)
    og.gradients(program.global_block().ops[-1].outputs, x)
    assert {op.role for op in program.global_block().ops[count:]} == {Role.BACKWARD}
    assert not [name for name in registered_ops() if name.endswith("_grad")]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda x: og.append_backward(x), "must be one number.*og.mean"),
        (lambda x: og.append_backward(og.sum(x), [x]), "is not a parameter"),
        (lambda x: og.gradients(x > 0, x), "only floats have gradients"),
        (lambda x: og.gradients(x, 3), "a variable or its name for inputs"),
        (lambda x: og.gradients(x, x, [None, None]), "2 target_gradients for 1 targets"),
        (lambda x: og.gradients(x, x, np.ones((3, 1))), "does not have the shape"),
        (lambda x: og.gradients(x, x, np.ones(2)), "2"),
    ],
)
def test_bad_requests(program, ask, message):
    with pytest.raises(og.Error, match=message):
        ask(og.data("x", [3]))


def test_an_op_without_a_rule_is_named_and_the_program_is_left_as_it_was(program):
    @og.register
    class Opaque(og.OperatorWithKernel):
        type = "opaque"

        def infer(self, x):
            return x.type

    x = og.data("x", [1])
    target = og.exp(Opaque()(x))
    before = str(program)
    with pytest.raises(og.GradientError, match=r"(?s)opaque has no gradient rule.*test_backward"):
        og.gradients(target, x)
    assert str(program) == before


def calls_for_a_chain(length):
    """How many functions are called to build, differentiate, clone, save, load and run a chain."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        with og.program_guard(og.Program()) as program:
            x = y = og.data("x", ["n"])
            for _ in range(length):
                y = -y
            og.gradients(y, x)
        loaded = og.Program.parse_from_string(program.clone(for_test=True).serialize_to_string())
        assert og.Executor(compile=False).run(loaded, {"x": [5]}, ["x@GRAD"]) == [1]
    finally:
        sys.setprofile(None)
    return calls


def test_a_long_chain_needs_no_recursion_and_linear_work():
    calls_for_a_chain(2)  # imports
    length = sys.getrecursionlimit() // 10 * 2
    assert calls_for_a_chain(6 * length) < 6.3 * calls_for_a_chain(length)


def test_names_stand_for_variables(exe):
    with og.program_guard(og.Program()) as program:
        weight = og.create_parameter([], name="w", initializer=3)
        (weight * og.data("x", [])).named("loss")
        (slope,) = og.gradients("loss", ["x"])
        og.optimizer.SGD(0.5).minimize("loss")
    assert exe.run(program, {"x": 2}, [slope]) == [3]
    assert program.scope["w"] == 2
