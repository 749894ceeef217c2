"""Gradients through control flow: their values to second order, and the work that they take."""

import numpy as np
import pytest
from op_table import normal

import opgraph as og
from opgraph.compiler.passes.loop_merging import merge_loops
from opgraph.compiler.passes.selection import decompose
from opgraph.compiler.pipeline import optimize
from opgraph.executor.cpu.host import host_target
from opgraph.framework.rewrite import prune
from opgraph.framework.runtime.interpreter import Run
from opgraph.ops.control.loops import Scan


@pytest.fixture(autouse=True)
def program():
    with og.program_guard(og.Program(seed=3)) as program:
        yield program


def folded(body):
    """The function of (xs, h, w) that folds `body(h, x, w)` over xs."""
    return lambda xs, h, w: og.scan(lambda h, x: (body(h, x, w),) * 2, h, xs)


def repeated(body, h, trips):
    return og.while_loop(lambda i, h: i < trips, lambda i, h: (i + 1, body(h)), [0, h])[1]


def positive_part(h):
    """A sum over as many elements as the run finds."""
    flat = og.reshape(h, [-1])
    return og.sum(og.exp(-og.index_select(flat, 0, og.nonzero(flat > 0))))


class Recurrence(og.CompositeOp):
    type = "test_recurrence"

    def decompose(self, xs, h, w):
        return folded(lambda h, x, w: og.tanh(h @ w + x))(xs, h, w)


og.register(Recurrence)

FUNCTIONS = {
    "weight used twice": folded(lambda h, x, w: og.tanh(h @ w + x @ w.T)),
    "weight times itself": folded(lambda h, x, w: og.tanh(h @ (w @ w) / 4 + x)),
    "weight through a costly op": folded(lambda h, x, w: og.sin(h @ og.tanh(w)) * x),
    "weight masked": folded(lambda h, x, w: og.sin(x + h @ (w * np.tri(3)) / 2)),
    "weight in parts": folded(lambda h, x, w: og.sin(h * w[0] + x @ og.concat([w[1:], w[:1]]))),
    "weight against a fixed factor": folded(lambda h, x, w: og.sin(h + normal(2, 3) @ w) * x),
    "weight looked up by column": folded(
        lambda h, x, w: og.sin(h @ og.index_select(w, 1, [2, 0, 2]))
    ),
    "bias that keeps its axis": folded(lambda h, x, w: og.sin(h * x + w[:1])),
    "carry overwritten": folded(lambda h, x, w: og.sin(x @ w)),
    "ops with their own rules": folded(lambda h, x, w: og.softmax(og.gelu(h @ w) + x, -1)),
    "dropout": folded(lambda h, x, w: og.sin(og.dropout(h @ og.dropout(w, 0.2), 0.3) + x)),
    "a dim bound in the body": folded(lambda h, x, w: og.sin(h @ w + x) * positive_part(h)),
    "a fixed dim bound in the body": folded(lambda h, x, w: og.sin(h + x) * positive_part(w)),
    "cond in scan": folded(
        lambda h, x, w: og.cond(og.sum(x) > 0, lambda: og.sin(h @ w), lambda: h * x)
    ),
    "while in scan": folded(
        lambda h, x, w: repeated(lambda h: og.sin(h @ w + x), h, og.sum(x > 0) // 2)
    ),
    "scan in scan": folded(
        lambda h, x, w: og.scan(lambda c, r: (og.sin(c @ w + r),) * 2, h[0], x * h, reverse=True)[1]
    ),
    "gradient in scan": folded(lambda h, x, w: x + og.gradients(og.sin(h @ w), h)[0]),
    "while in while": lambda xs, h, w: repeated(
        lambda h: repeated(lambda c: og.sin(c @ w) + h, h, 2) * xs[0], h, 2
    ),
    "scan in cond": lambda xs, h, w: og.cond(
        og.sum(w * w) > 0, lambda: Recurrence()(xs, h, w)[0] * positive_part(h), lambda: h
    ),
    "one variable in every place": lambda xs, h, w: og.scan(
        lambda c, x: ((og.sin(c[0] * x) @ w, c[0] * c[1]), w), (w, w), w
    ),
    "a carry reached after two trips": lambda xs, h, w: og.scan(
        lambda c, x: ((og.sin(c[1]), c[2] * x, c[2] @ w), None), (h, h * 0, xs[0]), xs
    )[0][0],
}
TARGET = host_target()
SAMPLES = [normal(3, 2, 3), normal(2, 3), normal(3, 3) / 2]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_gradients(name):
    og.check_gradients(FUNCTIONS[name], SAMPLES)


def test_third_gradients():
    og.check_gradients(lambda x: repeated(lambda h: og.sin(h * x), x, 3), [[0.7, 1.2]], order=3)


def second_order(function):
    """The feed, and the outputs of `function` with their first and second gradients."""
    inputs = [og.data(f"x{i}", x.shape, "float64") for i, x in enumerate(SAMPLES)]
    inputs[0] = og.data("steps", ["n", 2, 3], "float64")
    found = [og.ops.control.trees.leaves(function(*inputs))]
    for _ in range(2):
        gradients = og.gradients([og.sin(x) for x in found[-1]], inputs)
        found.append([g for g in gradients if g is not None])
    return dict(zip(inputs, SAMPLES, strict=True)), [x for group in found for x in group]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_merging_changes_no_value(program, name):
    feed, fetches = second_order(FUNCTIONS[name])
    graph = decompose(prune(program.global_block(), list(feed), fetches))
    merged = optimize(graph, TARGET)
    before, after = (Run(5, {"n": 3}).call(block, SAMPLES) for block in (graph, merged))
    for expected, found in zip(before, after, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    "name", ["weight masked", "dropout", "a dim bound in the body", "while in scan", "scan in cond"]
)
def test_compiled_gradients_of_a_loaded_program(program, name):
    feed, fetches = second_order(FUNCTIONS[name])
    feed, names = {x.name: value for x, value in feed.items()}, [x.name for x in fetches]
    loaded = og.Program.parse_from_string(program.serialize_to_string())
    expected = og.Executor(compile=False).run(program, feed, names)
    for found, value in zip(og.Executor().run(loaded, feed, names), expected, strict=True):
        np.testing.assert_allclose(found, value, rtol=1e-9, atol=1e-11)


def test_stop_gradient_holds_inside_a_body(program, exe):
    x = og.data("x", [], "float64")

    def step(c, _):
        flagged = og.identity(x)
        flagged.stop_gradient = True
        return c * x * og.stop_gradient(x) * flagged, None

    (slope,) = og.gradients(og.scan(step, 1.0, length=2)[0], x)
    assert exe.run(program, {"x": 3}, [slope, *og.gradients(slope, x)]) == [2 * 3 * 3**4, 2 * 3**4]


def test_an_input_that_is_not_reached_gets_none():
    x, y, z = (og.data(name, [2], "float32") for name in "xyz")
    (a, _), _ = og.scan(lambda c, r: ((c[0] * 2, c[1] * r), None), (x, y), z)
    b = og.cond(og.sum(y) > 0, lambda: (x, z), lambda: (x * og.stop_gradient(y), z))[0]
    for target in (a, b):
        assert [g is None for g in og.gradients(target, [x, y, z])] == [False, True, True]


def test_without_trips_a_factor_taken_out_of_the_loop_makes_no_nan(program, exe):
    xs, w = og.data("xs", ["n", 2, 3], "float32"), og.data("w", [3, 3], "float32")
    _, ys = og.scan(lambda c, x: (c, x @ (w / 0.0)), None, xs)
    (found,) = exe.run(program, {"xs": np.zeros((0, 2, 3)), "w": np.eye(3)}, og.gradients(ys, w))
    np.testing.assert_array_equal(found, np.zeros((3, 3)))


# The work that a gradient takes


def lstm(program):
    xs = og.data("xs", ["steps", "batch", 16], "float32")
    w, b = og.create_parameter([16, 4], name="w"), og.create_parameter([16], name="b")

    def step(carry, x):
        h, c, count = carry
        i, f, g, o = og.chunk(x + og.linear(h, w, b), 4, 1)
        c = og.sigmoid(f) * c + og.sigmoid(i) * og.tanh(g)
        h = og.sigmoid(o) * og.tanh(c)
        return (h, c, count + og.sum(h)), (h, og.exp(c))

    start = og.zeros(["batch", 4])
    _, (hs, _) = og.scan(step, (start, start, 0.0), xs)
    return og.sum(hs * hs).named("loss"), og.append_backward(program.var("loss"))


def scans(block):
    return [op for op in block.ops if isinstance(op, Scan)]


def types_in(block):
    return [op.type for op in block.ops]


def optimized(program, fetches):
    inputs = [*program.inputs(), *program.states()]
    return optimize(
        prune(program.global_block(), inputs, [program.var(x) for x in fetches]), TARGET
    )


@pytest.mark.parametrize("loaded", [False, True])
def test_an_lstm_trains_in_one_lean_loop_each_way(program, loaded):
    lstm(program)
    if loaded:
        program = og.Program.parse_from_string(program.serialize_to_string())
    graph = optimized(program, ["loss", "w@GRAD", "b@GRAD"])
    forward, back = scans(graph)
    # h for the loss; four gates, the old c and tanh(c) for the way back; the old h for the weight.
    assert (forward.carries, len(forward.outputs)) == (2, 2 + 8)
    assert (types_in(forward.step).count("contract"), types_in(forward.step).count("tanh")) == (
        1,
        2,
    )
    assert (back.reverse, back.carries, len(back.outputs)) == (True, 2, 2 + 1)
    assert types_in(back.step).count("contract") == types_in(graph).count("contract") == 1
    assert not {"exp", "tanh", "sum"}.intersection(types_in(back.step))


def test_evaluation_stacks_only_what_is_read(program):
    lstm(program)
    (forward,) = scans(optimized(program, ["loss"]))
    assert (forward.carries, len(forward.outputs)) == (2, 2 + 1)


def test_only_wanted_gradients_are_carried(program):
    xs, h, w = (og.data(f"x{i}", x.shape, "float32") for i, x in enumerate(SAMPLES))
    (a, b), _ = og.scan(lambda c, x: ((og.sin(c[0] @ w + x), og.cos(c[1])), None), (h, xs[0]), xs)
    og.gradients([a, b], h)
    back = scans(program.global_block())[-1]
    assert (back.carries, len(back.outputs), back.sequences) == (1, 1, 1)


def test_the_smallest_residual_is_stacked_and_nothing_fixed(program):
    xs, h, w = (og.data(f"x{i}", x.shape, "float32") for i, x in enumerate(SAMPLES))
    last, _ = og.scan(lambda h, x: (og.where(h @ w + x @ w > 0, h * og.exp(w[0]), x), None), h, xs)
    og.gradients(last, h)
    _, twin, back = scans(program.global_block())
    assert [str(x.type) for x in twin.outputs[1:]] == ["bool[3, 2, 3]"]
    assert "exp" not in types_in(back.step)


def test_a_table_looked_up_in_a_body_gets_one_scatter_after_the_loop(program):
    ids, table = og.data("ids", ["n", 2], "int64"), og.create_parameter([50, 3])
    last, _ = og.scan(
        lambda h, i: (og.sin(h + og.embedding(i, table)), None), og.zeros([2, 3]), ids
    )
    og.gradients(last, table)
    assert scans(program.global_block())[-1].carries == 1
    assert types_in(program.global_block()).count("scatter") == 1


def test_scans_that_take_other_steps_stay_apart(program):
    x = og.data("x", [3], "float32")
    steps = [
        lambda c, x: (c * 0.0 + x, c),
        lambda c, x: (c * -0.0 + x, c),
        lambda c, x: (c + x * og.rand([]), c),
        lambda c, x: (c + x * og.rand([]), c),
        lambda c, x: (c * 0.0 + x, c * 2),  # the only twin
    ]
    ys = [og.scan(step, 1.0, x)[1] for step in steps] + [og.scan(steps[0], 1.0, x, reverse=True)[1]]
    assert len(scans(merge_loops(prune(program.global_block(), [x], ys)))) == 5
