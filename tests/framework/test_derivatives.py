"""`jvp`, `jacobian` and `hessian`: their values, how they nest, and what a clone makes of them."""

import numpy as np
import pytest
from op_table import normal
from op_table.harness import op_types

import opgraph as og
from opgraph.framework.liveness import all_ops
from opgraph.ops.control.loops import Scan

REFERENCE = og.Executor(compile=False)


@pytest.fixture
def program():
    with og.program_guard(og.Program(default_dtype="float64")) as program:
        yield program


def by_differences(program, target, x, value, feed=()):
    """The Jacobian, with the same draws in each run."""

    def at(moved):
        program.runs = 0
        return REFERENCE.run(program, dict(feed) | {x: moved}, [target])[0]

    steps = 1e-6 * np.eye(value.size).reshape(value.size, *value.shape)
    columns = np.stack([(at(value + step) - at(value - step)) / 2e-6 for step in steps], -1)
    program.runs = 0
    return columns.reshape(columns.shape[:-1] + value.shape)


def test_jvp_gives_a_tangent_for_each_target(program, exe):
    x, y = og.data("x", ["n"]), og.data("y", [])
    targets = [og.sin(x) * y, og.stop_gradient(x) * 3, og.sum(x * x)]
    found = exe.run(program, {x: [1, 2], y: 5}, og.jvp(targets, [x, y], [2 * x, None]))
    np.testing.assert_allclose(found[0], 10 * np.cos([1, 2]) * [1, 2] + np.sin([1, 2]))
    assert (found[1].tolist(), found[2]) == ([0, 0], 20)


def test_a_tangent_may_start_at_an_inner_value(program):
    hidden = og.exp(x := og.data("x", []))
    tangents = og.jvp(hidden * hidden, [x, hidden], [1, 10])
    assert REFERENCE.run(program, {x: 0}, tangents) == [22]


@pytest.mark.parametrize(
    ("tangents", "words"), [([None, 1], "2 tangents for 1"), ([1, 1], "shape"), ([[1.0]], "shape")]
)
def test_tangents_must_fit(program, tangents, words):
    x = og.data("x", [2, 2])
    with pytest.raises(og.Error, match=words):
        og.jvp(x * x, x, tangents)


def test_a_list_of_numbers_is_the_seed_of_a_lone_variable(program):
    x = og.constant([3.0, 4.0])
    fetches = [*og.jvp(x * x, x, [1.0, 0.0]), *og.gradients(x * x, x, [1, 0])]
    fetches += og.jvp(x * x, x, [[1, 0]])
    fetches.append(og.jvp((row := x[None]) * row, row, [[1, 0]])[0][0])
    np.testing.assert_array_equal(REFERENCE.run(program, {}, fetches), [[6, 0]] * 4)


def test_a_body_takes_derivatives_of_what_is_computed_outside(program):
    x, seeds, value = og.data("x", [3]), og.constant(normal(2, 2, 3)), normal(3)
    y = og.sin(doubled := 2 * x)
    (slope,) = og.gradients(y, x)

    def each(seed):
        found = [*og.gradients(y * x, [x, doubled], seed), *og.jvp(y, [x, doubled], [seed, None])]
        return [*found, *og.gradients(slope, x, seed)]

    sin, cos, t = np.sin(2 * value), np.cos(2 * value), normal(2, 2, 3)
    expected = [t * (2 * cos * value + sin), t * cos * value, (2 * t + 1) * cos, -4 * t * sin]
    found = REFERENCE.run(program, {x: value}, og.vmap(og.vmap(each))(seeds))
    np.testing.assert_allclose(found, expected)


def test_a_clone_derives_the_part_of_a_path_that_is_inside_a_body(program):
    xs, w = og.constant(normal(4, 3)), og.create_parameter([3], initializer=3)
    k = w * w
    each = og.vmap(lambda x: og.gradients(og.dropout(x * k), w)[0])(xs)
    (found,) = REFERENCE.run(program.clone(for_test=True), {}, [each])
    np.testing.assert_allclose(found, 6 * normal(4, 3))


@pytest.mark.parametrize(
    ("outside", "derivative", "words"),
    [
        (og.dropout, og.gradients, "draws or has a test mode"),
        (og.sin, og.jacobian, "Jacobian outside"),
    ],
)
def test_paths_into_a_body_that_are_refused(program, outside, derivative, words):
    y = outside(x := og.data("x", [3, 2]))
    with pytest.raises(og.GradientError, match=words):
        og.vmap(lambda row: derivative(y * row, x))(og.ones([4, 2]))


def recurrence(x):
    def step(h, row):
        h = og.cond(row[0] > 0, lambda: og.tanh(h * row), lambda: og.dropout(h, 0.4) + row)
        return h, og.sum(h * h)

    last, sums = og.scan(step, x[0], x, reverse=True)
    return og.while_loop(lambda h, i: i < 3, lambda h, i: (og.sin(h) * x[1], i + 1), [last, 0])[
        0
    ] * og.sum(sums)


@og.register
class Bump(og.CompositeOp):
    type = "a_users_bump"

    def decompose(self, x):
        return og.exp(-x * x) * og.cumsum(x, 0)


FUNCTIONS = {
    "to_fewer": lambda x: og.softmax(x @ x.T)[0, :2],
    "to_more": lambda x: og.relu(x[:, None] * og.dropout(x, 0.3)),
    "to_one": lambda x: og.logsumexp(x * x, None),
    "control_flow": recurrence,
    "control_flow_to_more": lambda x: recurrence(x) * og.ones([5, 1]),
    "a_users_composite": lambda x: Bump()(x),
    "sizes_from_the_run": lambda x: og.sum(x[x > 0] ** 3) * x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jacobian_and_hessian(program, name):
    y = FUNCTIONS[name](x := og.data("x", ["n", 2]))
    jacobian, hessian, value = og.jacobian(y, x), og.hessian(y, x), normal(3, 2)
    assert (jacobian.shape, hessian.shape) == (y.shape + x.shape, y.shape + 2 * x.shape)
    expected = [by_differences(program, target, x, value) for target in (y, jacobian)]
    loaded = og.Program.parse_from_string(program.serialize_to_string())
    for found, wanted in zip(
        og.Executor().run(loaded, {"x": value}, [jacobian.name, hessian.name]),
        expected,
        strict=True,
    ):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-7)


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 50), (50, 3)])
def test_a_jacobian_is_batched_over_its_shorter_side(program, inputs, outputs):
    x = og.data("x", [inputs])
    og.jacobian(og.tanh(x @ normal(inputs, outputs)), x)
    assert [op.rows for op in program.global_block().ops if op.type == "vmap"] == [3]


def test_forward_mode_stores_no_trip_of_a_loop(program):
    x = og.data("x", [4])
    y, _ = og.scan(lambda h, _: (og.sin(h), None), x, length=1000)
    og.jvp(og.while_loop(lambda h: h[0] > 0.01, og.sin, [y]), x, x)
    ops = list(all_ops(program.global_block().ops))
    assert all(len(op.outputs) == op.carries for op in ops if isinstance(op, Scan))
    assert "bind_dim" not in op_types(ops)


def test_the_modes_nest_in_any_order(program):
    y = og.sum(recurrence(x := og.data("x", [3, 2])))
    way = og.constant(normal(3, 2, seed=1))
    (slope,), (gradient,) = og.jvp(y, x, way), og.gradients(y, x)
    products = [*og.gradients(slope, x), *og.jvp(gradient, x, way), *og.gradients(gradient, x, way)]
    *found, twice = REFERENCE.run(program, {x: normal(3, 2)}, [*products, *og.jvp(slope, x, way)])
    np.testing.assert_allclose(found[:2], [found[2]] * 2, 1e-10)
    assert twice == pytest.approx(np.sum(found[0] * normal(3, 2, seed=1)))


def test_a_test_clone_derives_them_again_without_dropout(program, tmp_path):
    x = og.data("x", [3])
    y = og.dropout(x, 0.5) * x
    names = [v.name for v in (*og.jvp(y, x, x), og.jacobian(y, x), og.hessian(og.sum(y), x))]
    og.save(program, tmp_path / "m.opg")
    test = og.load(tmp_path / "m.opg").clone(for_test=True)
    tangent, jacobian, hessian = REFERENCE.run(test, {"x": [1, 2, 3]}, names)
    assert tangent.tolist() == [2, 8, 18]
    assert (jacobian.tolist(), hessian.tolist()) == (
        np.diag([2, 4, 6]).tolist(),
        (2 * np.eye(3)).tolist(),
    )


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_mixed_precision_scales_no_tangent(half):
    with og.program_guard(og.Program()) as program:
        x = og.data("x", [2])
        y = x @ og.create_parameter([2, 3], initializer=0.001)
        fetches = [*og.jvp(y, x, x), og.jacobian(y, x)]
    tangent, jacobian = REFERENCE.run(og.amp(program, half), {x: [1, 2]}, fetches)
    np.testing.assert_allclose(tangent, [0.003] * 3, 1e-2)
    np.testing.assert_allclose(jacobian, np.full((3, 2), 0.001), 1e-2)
