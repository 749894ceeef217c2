"""`vmap`: its arguments, its draws, its control flow, and what is derived from it."""

import numpy as np
import pytest
from op_table import normal
from op_table.harness import op_types
from verifying import plans_of

import opgraph as og
from opgraph.framework.liveness import all_ops

REFERENCE = og.Executor(compile=False)


@pytest.fixture
def program():
    with og.program_guard(og.Program(default_dtype="float64")) as program:
        yield program


def test_axes_follow_the_arguments_and_the_results(program, exe):
    x, table = og.data("x", [2, "n"]), normal(5, 3)

    def function(pair, scale, *, shift):
        return {"outer": pair["x"][:, None] * pair["row"] * scale, "shift": shift}

    found = og.vmap(function, ({"x": -1, "row": 0}, None), {"outer": 1, "shift": 0})(
        {"x": x, "row": table}, 2, shift=7.0
    )
    outer, shift = exe.run(program, {x: normal(2, 5)}, [found["outer"], found["shift"]])
    np.testing.assert_allclose(outer, normal(2, 5)[:, :, None] * table * 2)
    assert shift.tolist() == [7] * 5


def test_it_nests_and_keeps_named_dims(program, exe):
    x, y = og.data("x", ["n", 3]), og.data("y", ["m", 3])
    table = og.vmap(og.vmap(og.dot, (None, 0)), (0, None))(x, y)
    assert table.shape == (x.shape[0], y.shape[0])
    assert "scan" not in op_types(program.global_block().ops[-1].body.ops)
    for n in (4, 0):
        (found,) = exe.run(program, {x: normal(n, 3), y: normal(2, 3)}, [table])
        np.testing.assert_allclose(found, normal(n, 3) @ normal(2, 3).T)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda x: og.vmap(og.add)(x, og.ones([5])), "vmap takes 4 rows"),
        (lambda x: og.vmap(og.add, (0,))(x, x), "in_axes"),
        (lambda x: og.vmap(og.exp, None)(x), "not None"),
        (lambda x: og.vmap(og.exp, 2)(x), "axis 2 is out of range"),
        (lambda x: og.vmap(og.exp, 0, None)(x), "out_axes"),
        (lambda x: og.vmap(x), "takes a function"),
        (lambda x: og.vmap(lambda row: og.mean(row[row > 0]))(x), "differs from row to row"),
        (lambda x: og.vmap(og.nn.BatchNorm1d(1))(x[..., None]), "vmap cannot assign"),
    ],
)
def test_refusal(program, build, words):
    with pytest.raises(og.Error, match=words):
        build(og.data("x", [4, 3]))


def test_draws_differ_by_row_and_the_gradient_sees_them(program):
    x = og.data("x", [6, 50])
    dropped, inside = og.vmap(lambda row: (y := og.dropout(row), og.gradients(y, row)[0]))(x)
    fetches, feed = [dropped, inside, *og.gradients(dropped, x)], {x: np.ones((6, 50))}
    found = og.Executor().run(program, feed, fetches)
    assert len({row.tobytes() for row in found[0]}) == 6
    program.runs = 0
    np.testing.assert_array_equal([*found, *REFERENCE.run(program, feed, fetches)], [found[0]] * 6)
    np.testing.assert_array_equal(REFERENCE.run(program.clone(for_test=True), feed, fetches), 1)


def test_gradients_are_those_of_the_ops_own_rules(program):
    x = og.data("x", [2])
    slopes = og.gradients([og.vmap(og.relu)(x)], x) + og.gradients(og.vmap(og.sigmoid)(x), x)
    assert np.array(REFERENCE.run(program, {x: [0, -800]}, slopes)).tolist() == [[0, 0], [0.25, 0]]


def test_per_sample_gradients_of_captured_parameters(program, exe):
    ids, labels = og.data("ids", ["n", 3], "int64"), og.data("labels", ["n"], "int64")
    model = og.nn.Sequential(
        og.nn.Embedding(7, 4),
        og.nn.Conv1d(3, 2, 2),
        og.nn.LayerNorm(3),
        og.nn.Flatten(0),
        og.nn.Linear(6, 5),
    )
    parameters = program.parameters()

    def gradients(row, label):
        return og.gradients(og.cross_entropy(model(row), label), parameters)

    batched, single = og.vmap(gradients)(ids, labels), gradients(ids[1], labels[1])
    found = exe.run(program, {ids: [[0, 1, 2], [6, 3, 3]], labels: [4, 2]}, batched + single)
    for each, second in zip(found, found[len(parameters) :], strict=False):
        np.testing.assert_allclose(each[1], second, 1e-10, 1e-12)


def test_a_shared_weight_gets_no_gradient_for_each_row(program):
    x, ids = og.data("x", [64, 200]), og.data("ids", [64], "int64")
    layer, table = og.nn.Linear(200, 200), og.nn.Embedding(500, 200)
    loss = og.sum(og.vmap(lambda row, id: og.tanh(layer(row + table(id))))(x, ids))
    og.Executor().run(
        program, {x: normal(64, 200), ids: range(64)}, og.gradients(loss, program.parameters())
    )
    assert plans_of(program)[0].arena_bytes({}) < 64 * 200 * 200 * 8 / 10


def newton(x):
    return og.while_loop(
        lambda r, i: abs(r * r - x) > 1e-13 * x, lambda r, i: ((r + x / r) / 2, i + 1), [x, 0]
    )


def test_a_loop_runs_until_its_last_row_ends(program, exe):
    x, scale = og.data("x", ["n"]), og.data("scale", [])
    roots, trips = og.vmap(lambda x: newton(x * scale))(x)
    inner = og.vmap(lambda x: og.hessian(newton(x * scale)[0], x))(x)
    fetches = [roots, trips, *og.gradients(roots, [x, scale]), *og.jvp(roots, x, None), inner]
    values = np.array([1, 4, 1e6])
    found = exe.run(program, {x: values, scale: 1}, fetches)
    np.testing.assert_allclose(found[0], [1, 2, 1000])
    assert found[1].tolist() == [0, 5, 14]
    np.testing.assert_allclose([found[2], found[4]], [[1, 1 / 4, 1 / 2000]] * 2)  # No trip at 1.
    assert found[3] == pytest.approx(1 + 1 + 500)
    np.testing.assert_allclose(found[5][1:], -0.25 * values[1:] ** -1.5, 1e-6)


def test_loops_of_different_lengths_nest_with_weights_inside(program):
    x, w = og.data("x", [2, 3, 2]), og.create_parameter([2, 2], initializer=normal(2, 2))

    def function(row):
        (last,) = og.while_loop(
            lambda h: og.sum(h * h) < 9, lambda h: 1.5 * h + og.tanh(h @ w) / 9, [row]
        )
        return og.sum(og.sin(last))

    loop = sum(function(x[i, j]) for i in range(2) for j in range(3))
    totals = og.sum(og.vmap(og.vmap(function))(x)), loop
    fetches = [og.gradients(total, w)[0] for total in totals]
    fetches += [og.gradients(g * g, w)[0] for g in fetches]
    found = REFERENCE.run(program, {x: normal(2, 3, 2)}, fetches)
    np.testing.assert_allclose(found[::2], found[1::2], 1e-9)


def test_a_branch_neither_fails_nor_loops_for_the_rows_that_do_not_take_it(program, exe):
    x, table = og.data("x", ["n"]), og.constant([10.0, 20.0, 30.0])

    def function(x):
        return og.cond(
            x > 0, lambda: newton(x)[0] + table[og.cast(x, "int64") - 2] + og.log(x), lambda: -x
        )

    y = og.vmap(function)(x)
    found, slopes = exe.run(program, {x: [4, -50, 0]}, [y, *og.gradients(y, x)])
    np.testing.assert_allclose([found, slopes], [[32 + np.log(4), 50, 0], [0.5, -1, -1]])
    assert exe.run(program, {x: [-50]}, [y]) == [50]
    with pytest.raises(og.RunError, match="out of range"):
        exe.run(program, {x: [4, 50]}, [y])


@og.register
class Reversed(og.OperatorWithKernel):
    type = "a_users_reversal"

    def infer(self, x):
        return og.TensorType(x.shape, x.dtype)

    def kernel(self, xp, x):
        return x[::-1]

    def grad(self, g, out, x):
        return self(g)


def test_an_op_that_is_only_a_kernel_runs_row_by_row_with_a_warning(program):
    x = og.data("x", [2, 2])
    with pytest.warns(UserWarning, match="a_users_reversal for one row after another"):
        y = og.vmap(Reversed())(x)
    assert REFERENCE.run(program, {x: [[1, 2], [3, 4]]}, [y])[0].tolist() == [[2, 1], [4, 3]]


def test_mixed_precision_and_quantizing_reach_inside():
    with og.program_guard(og.Program()) as program:
        y = og.vmap(og.nn.Linear(64, 64))(x := og.data("x", [2, 64]))
    (exact,) = REFERENCE.run(program, {x: normal(2, 64)}, [y])
    for changed in (og.amp(program), og.quantize(program)):
        error = abs(REFERENCE.run(changed, {"x": normal(2, 64)}, [y.name])[0] - exact).max()
        assert 1e-4 < error < 3e-2


def test_convolutions_and_attention_stay_whole_for_their_kernels(program):
    x, conv = og.data("x", [5, 2, 3, 8, 8]), og.nn.Conv2d(3, 4, 3)

    def function(images):
        return og.scaled_dot_product_attention(y := conv(images), y, og.ones(y.shape))

    y, row = og.vmap(function)(x), function(x[3])
    assert {"conv", "scaled_dot_product_attention"} <= {op.type for op in all_ops(y.op.body.ops)}
    found, expected = og.Executor().run(program, {x: normal(5, 2, 3, 8, 8)}, [y, row])
    np.testing.assert_allclose(found[3], expected)
