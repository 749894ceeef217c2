"""Clones: exact ones, and ones in test mode."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgraph as og

ONES = np.ones(64, "float32")


def batch_norm(x):
    mean, variance = og.create_global_var([1], 0, name="mean"), og.create_global_var([1], 1)
    return og.batch_norm(x, mean, variance.named("variance"), training=True, eps=1e-12)


def test_an_exact_clone_has_the_same_graph_and_shares_state(program, exe):
    w = og.create_parameter([], name="w", initializer=1)
    og.optimizer.SGD(0.25).minimize(w * w)
    clone = program.clone()
    assert clone.serialize_to_string() == program.serialize_to_string()
    exe.run(clone)
    exe.run(program)
    assert (program.scope["w"], clone.scope.step) == (0.25, 2)


def test_evaluation_does_not_train(program, exe):
    x = og.data("x", ["batch", 1])
    loss = og.mean(og.exp(og.dropout(og.nn.Linear(1, 8)(batch_norm(x)), 0.5)))
    og.optimizer.Adam(0.1).minimize(loss)
    feed, test = {"x": [[1], [3]]}, program.clone(for_test=True)
    exe.run(program, feed)
    before = dict(program.scope)
    assert exe.run(test, feed, [loss]) == exe.run(test, feed, [loss])
    np.testing.assert_equal(dict(program.scope), before)
    assert program.scope.step == 1
    assert not [op for op in test.global_block().ops if op.role.value == "update"]


def test_batch_norm_keeps_the_unbiased_variance(program, exe):
    y = batch_norm(og.data("x", [2, 1]))
    assert_allclose(exe.run(program, {"x": [[1], [3]]}, [y])[0], [[-1], [1]], rtol=1e-6)
    assert_allclose([program.scope["mean"], program.scope["variance"]], [[0.2], [1.1]], rtol=1e-6)


def test_dropout_is_found_at_any_depth(program, exe):
    @og.register
    class Noisy(og.CompositeOp):
        type = "noisy"

        def decompose(self, x):
            return 2 * og.dropout(x, 0.5)

    x = og.data("x", [64])
    inside_op = Noisy()(x)
    inside_branch = og.cond(og.sum(x) > 0, lambda: Noisy()(x), lambda: x)
    inside_loop, _ = og.scan(lambda carry, _: (Noisy()(carry), None), x, og.ones([1]))
    fetches = [inside_op, inside_branch, inside_loop]
    fetches += [og.gradients(y, x)[0] for y in fetches]
    assert all(set(value) == {0, 4} for value in exe.run(program, {"x": ONES}, fetches))
    test = program.clone(for_test=True)
    loaded = og.Program.parse_from_string(test.serialize_to_string())
    for each in (test, loaded):
        assert_array_equal(exe.run(each, {"x": ONES}, [y.name for y in fetches]), [2 * ONES] * 6)


def test_gradients_are_those_of_the_test_mode_function(program, exe):
    x = og.data("x", [2, 1])
    y = batch_norm(x)
    (first,) = og.gradients(y * y * y, x)
    (second,) = og.gradients(first, x)
    program.scope["variance"] = [0.25]  # so y = 2x in test mode
    fetches = [first + 1, second]
    test = program.clone(for_test=True)
    for each in (test, test.clone(for_test=True)):
        values = exe.run(each, {"x": [[1], [3]]}, fetches)
        assert_allclose(values, [[[25], [217]], [[48], [144]]], rtol=1e-6)


def test_a_gradient_keeps_the_stops_that_it_was_derived_with(program, evaluate):
    w = og.create_parameter([], initializer=1)
    early, late = w * 10, w * 100
    ((_, gradient),) = og.append_backward(w + early + late, no_grad_set=[early])
    late.stop_gradient = True
    assert evaluate(gradient) == evaluate(program.clone(for_test=True).var(gradient)) == 101


@pytest.mark.parametrize("for_test", [False, True])
def test_a_program_and_its_clone_are_built_on_separately(program, evaluate, for_test):
    x = og.data("x", [])
    y = x * 2
    clone = program.clone(for_test=for_test)
    ours = y * 3
    with og.program_guard(clone):
        theirs = y * 5
        (slope,) = og.gradients(theirs, x)
    assert (evaluate(ours, x=1), evaluate(theirs, slope, x=1)) == (6, [10, 10])
    for one, other in ((program, theirs), (clone, ours)):
        with pytest.raises(og.NotFoundError):
            one.var(other)


def test_evaluation_does_not_shift_the_draws_of_training(exe):
    def draws(evaluations):
        with og.program_guard(og.Program(seed=3)) as program:
            noise = og.rand([4])
            og.assign(og.create_global_var([4], 0), noise)
        test, found = program.clone(for_test=True), []
        for _ in range(2):
            for _ in range(evaluations):
                exe.run(test, {}, [noise])
            found += exe.run(program, {}, [noise])
        return found

    assert_array_equal(draws(0), draws(2))
    assert (draws(0)[0] != draws(0)[1]).all()


@pytest.mark.parametrize("for_test", [False, True])
def test_variables_that_only_share_a_name_are_apart(exe, for_test):
    with og.program_guard(og.Program()) as program:
        x = og.data("x", [])
        shared = og.dropout(x, 0.0)
    clone = program.clone(for_test=for_test)
    doubled, tripled = (x * 2).named("y"), (clone.var("x") * 3).named("y")
    with pytest.raises(og.ProgramError, match=r"y float32\[\] is not in this program"):
        exe.run(clone, {x: 1}, [doubled])
    doubled.named("z")
    shared.named("kept")
    assert tripled.name == "y"
    assert exe.run(clone, {x: 1}, ["y", "kept", shared]) == [3, 1, 1]


@pytest.mark.parametrize("is_result", [False, True])
def test_a_stop_inside_a_composite_holds_in_test_mode(program, evaluate, is_result):
    @og.register
    class HalfStopped(og.CompositeOp):
        type = "half_stopped"

        def decompose(self, x):
            stopped = og.dropout(x) * x
            stopped.stop_gradient = True
            return stopped if is_result else stopped * x

    x = og.data("x", [])
    (first,) = og.gradients(HalfStopped()(x) * x, x)
    (second,) = og.gradients(first * x, x)
    for clone in (test := program.clone(for_test=True), test.clone(for_test=True)):
        found = evaluate(clone.var(first), clone.var(second), x=3.0)
        assert found == ([9, 9] if is_result else [2 * 9 * 3, 4 * 9 * 3])
