"""cond, while_loop and scan: what they take and give, state, draws, files and mistakes."""

import collections
import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgraph as og
from opgraph.ops.control.branches import Cond
from opgraph.ops.control.loops import Scan, WhileLoop


@pytest.fixture(autouse=True)
def program():
    with og.program_guard(og.Program(seed=3)) as program:
        yield program


def here(offset=0):
    """This file and the calling line, as an error shows them."""
    return f"test_control_flow.py:{inspect.currentframe().f_back.f_lineno + offset}"


def reloaded(program):
    return og.Program.parse_from_string(program.serialize_to_string())


def last_op(program, kind):
    return [op for op in program.global_block().ops if isinstance(op, kind)][-1]


# Values


def test_scan_keeps_the_nesting_of_carries_and_slices(program, exe):
    Pair = collections.namedtuple("Pair", "low high")
    xs = og.data("xs", ["steps"], "float32")

    def step(carry, x):
        a, b = x["values"]
        seen = Pair(og.minimum(carry[0].low, a), og.maximum(carry[0].high, b))
        return [seen, None], (None, {"spread": seen.high - seen.low})

    (pair, nothing), ys = og.scan(step, [Pair(9.0, -9.0), None], {"values": (xs, xs * 2)})
    assert nothing is None and ys[0] is None
    low, high, spread = exe.run(program, {"xs": [1, 3, -2]}, [pair.low, pair.high, ys[1]["spread"]])
    assert (low, high, spread.tolist()) == (-2, 6, [1, 5, 8])


def test_scan_without_xs_takes_a_named_length(program, exe):
    x = og.data("x", ["n"], "float32")
    last, powers = og.scan(lambda c, _: (c * 2, c), 1, length=x.shape[0], reverse=True)
    for n, expected in [(4, [8, 4, 2, 1]), (0, [])]:
        found = exe.run(program, {"x": np.zeros(n)}, [last, powers])
        assert (found[0], found[1].tolist()) == (2**n, expected)


def test_a_number_takes_the_type_that_the_body_gives_it(program, exe):
    xs = og.data("xs", [3, 2], "float64")
    (total, delayed, flag), _ = og.scan(lambda c, x: ((c[0] + x, c[0], 1), None), (0.1, 0, 0), xs)
    assert (total.type, delayed.type) == (og.TensorType((2,), np.dtype("float64")),) * 2
    found = exe.run(program, {"xs": np.ones((3, 2))}, [total, delayed, flag])
    assert_allclose(found[0], [3.1, 3.1], rtol=1e-15)
    assert_allclose(found[1], [2.1, 2.1], rtol=1e-15)
    assert found[2] == 1


def test_a_body_that_creates_state_is_traced_once(program):
    xs = og.data("xs", [3, 2], "float32")
    with pytest.raises(og.ShapeError, match=r"loop variable 0 .* starts as float32\[\]"):
        og.scan(lambda c, x: (c + x * og.create_parameter([2]), None), 0.0, xs)
    assert len(program.parameters()) == 1


def test_while_loop_counts_collatz_steps_with_a_cond_inside(program, exe):
    n = og.data("n", [], "int64")

    def body(n, steps):
        return og.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    result = og.while_loop(lambda n, steps: n != 1, body, (n, 0))
    assert isinstance(result, list)
    for start, expected in [(27, 111), (1, 0), (6, 8)]:
        assert exe.run(program, {"n": start}, result) == [1, expected]


def test_numbers_and_arrays_are_branch_results(program, exe):
    flag, x = og.data("flag", [1], "bool"), og.data("x", [2], "float64")
    results = og.cond(flag, lambda: (1, x, np.array([1.0, 2.0])), lambda: [2.5, 0, x])
    assert [str(x.type) for x in results] == ["float32[]", "float64[2]", "float64[2]"]
    for taken, expected in [(True, [1, [5, 6], [1, 2]]), (False, [2.5, [0, 0], [5, 6]])]:
        found = exe.run(program, {"flag": [taken], "x": [5, 6]}, results)
        assert [value.tolist() for value in found] == expected


def test_only_the_taken_branch_can_fail(program, exe):
    x, i = og.data("x", [3], "float32"), og.data("i", [], "int64")
    y, line = og.cond(i < 5, lambda: og.index_select(x, 0, i), lambda: -1.0), here()
    (gradient,) = og.gradients(y, x)
    found = exe.run(program, {"x": [4, 5, 6], "i": 7}, [y, gradient])
    assert (found[0], found[1].tolist()) == (-1, [0, 0, 0])
    with pytest.raises(og.RunError, match=f"(?s)index 4 is out of range.*{line}"):
        exe.run(program, {"x": [4, 5, 6], "i": 4}, [y])


def test_only_the_taken_branch_has_conditions_on_sizes(program, exe):
    x, flag = og.data("x", ["n"], "float32"), og.data("flag", [], "bool")
    y = og.cond(flag, lambda: og.max(x) + x[2], lambda: og.sum(x))
    (gradient,) = og.gradients(y, x)
    for values, taken, expected in [([], False, 0), ([5], False, 5), ([1, 7, 2], True, 9)]:
        found = exe.run(program, {"x": values, "flag": taken}, [y, gradient])
        assert found[0] == expected and found[1].sum() == min(len(values), 2)
    with pytest.raises(og.ShapeError, match="n = 1"):
        exe.run(program, {"x": [5], "flag": True}, [y, gradient])


def test_a_loop_without_trips_cannot_fail(program, exe):
    x, i = og.data("x", [3], "float32"), og.data("i", [], "int64")
    (y,) = og.while_loop(lambda y: y < 0, lambda y: y + og.index_select(x, 0, i) / 0.0, [2.0])
    found = exe.run(program, {"x": [4, 5, 6], "i": 7}, [y, *og.gradients(y, x)])
    assert (found[0], found[1].tolist()) == (2, [0, 0, 0])


def test_ops_say_what_their_blocks_hold(program):
    x, i = og.data("x", [3], "float32"), og.data("i", [], "int64")
    og.scan(lambda c, x: (c, x + 1), None, x)
    og.cond(i > 0, lambda: og.scan(lambda c, x: (c, og.dropout(x)), None, x)[1], lambda: x)
    og.while_loop(lambda y: y < x[i], lambda y: y + 1, [0.0])
    ops = [last_op(program, kind) for kind in (Scan, Cond, WhileLoop)]
    assert [(op.random, op.can_fail) for op in ops] == [
        (False, False),
        (True, False),
        (False, True),
    ]


# Draws


def test_draws_differ_by_trip_and_agree_on_both_paths(program):
    _, ys = og.scan(
        lambda c, _: (c, og.scan(lambda c, _: (c, og.rand([])), c, length=3)[1]), None, length=4
    )
    i, y = og.while_loop(
        lambda i, y: og.rand([]) < 0.9, lambda i, y: (i + 1, y + og.rand([])), [0, 0.0]
    )
    found = []
    for compile in (True, False):
        program.runs = 0
        found.append(og.Executor(compile=compile).run(program, {}, [ys, i, y]))
    assert len(np.unique(found[0][0])) == 12 and found[0][1] > 1
    for compiled, interpreted in zip(*found, strict=True):
        assert_allclose(compiled, interpreted, rtol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_gradient_uses_each_trips_own_mask(program, exe, reverse):
    x = og.data("x", [6, 8], "float32")
    _, ys = og.scan(lambda c, x: (c, og.dropout(x)), None, x, reverse=reverse)
    found, gradient = exe.run(program, {"x": np.ones((6, 8))}, [ys, *og.gradients(ys, x)])
    assert len(np.unique(found, axis=0)) > 1
    assert_array_equal(gradient, found)


def test_the_gradient_of_while_loop_repeats_its_draws(program, exe):
    x = og.data("x", [], "float64")
    (y,) = og.while_loop(lambda y: y < 50, lambda y: y * (1 + og.rand([], "float64")), [x])
    found, gradient = exe.run(program, {"x": 2}, [y, *og.gradients(y, x)])
    assert gradient == pytest.approx(found / 2)


def test_a_test_clone_has_no_dropout_in_bodies_nor_in_their_gradients(program, exe):
    x = og.data("x", [4, 8], "float32")

    def step(total, x):
        y = og.cond(og.sum(x) > 0, lambda: og.dropout(x * x), lambda: x)
        return total + y, og.gradients(y, x)[0]

    total, inner = og.scan(step, 0.0, x)
    fetches = [total.name, inner.name, og.gradients(total, x)[0].name]
    for source in (program, reloaded(program)):
        found = exe.run(source.clone(for_test=True), {"x": np.full((4, 8), 3)}, fetches)
        assert [np.unique(value).tolist() for value in found] == [[36], [6], [6]]
    assert np.unique(exe.run(program, {"x": np.full((4, 8), 3)}, [inner])).tolist() == [0, 12]


# State


def test_only_the_taken_branch_assigns(program, exe):
    i = og.data("i", [], "int64")
    a, b = (og.create_global_var([], 1, name=name) for name in "ab")

    def small():
        og.assign(a, a + 10)
        og.cond(i == 0, lambda: og.assign(b, a * 2), lambda: b)
        return a

    old = og.cond(i < 2, small, lambda: og.assign(a, 0) - 1)
    for fed, expected in [(1, (1, 11, 1)), (0, (11, 21, 22)), (2, (-1, 0, 22))]:
        (found,) = exe.run(program, {"i": fed}, [old])
        assert (found, program.scope["a"], program.scope["b"]) == expected
    clone = program.clone(for_test=True)
    assert "assign" not in str(clone)
    assert exe.run(clone, {"i": 0}, [old]) == [0] and program.scope["a"] == 0


def test_a_branch_that_only_assigns_needs_no_other(program, exe):
    flag, count = og.data("flag", [], "bool"), og.create_global_var([], 0, "int64", "count")

    def increment():
        og.assign(count, count + 1)

    assert og.cond(flag, increment) is None
    for taken in (True, False, True):
        exe.run(program, {"flag": taken})
    assert program.scope["count"] == 2


def test_a_second_assign_names_both_lines():
    state, flag = og.create_global_var([], 0), og.data("flag", [], "bool")

    def branch():
        return og.assign(state, 2)

    inner = here(-2)
    _, outer = og.assign(state, 1), here()
    with pytest.raises(og.ProgramError, match=f"assigned twice: at {outer} and at {inner}"):
        og.cond(flag, lambda: og.cond(flag, branch, lambda: 0.0), lambda: 0.0)


def test_batch_norm_in_a_branch_chains_its_statistics(program, exe):
    x, flag = og.data("x", [2, 1], "float32"), og.data("flag", [], "bool")
    mean, variance = og.create_global_var([1], 0, name="mean"), og.create_global_var([1], 1)

    def norm():
        return og.batch_norm(x, mean, variance, training=True)

    norm()
    y = og.cond(flag, lambda: og.cond(flag, norm, lambda: x), lambda: x)
    norm()
    for taken, calls in [(True, 3), (False, 5)]:
        exe.run(program, {"x": [[1], [3]], "flag": taken})
        assert_allclose(program.scope["mean"], [2 * (1 - 0.9**calls)], rtol=1e-6)
    before = program.scope["mean"]
    (found,) = exe.run(program.clone(for_test=True), {"x": [before] * 2, "flag": True}, [y])
    assert_allclose(found, 0, atol=1e-6)
    assert_array_equal(program.scope["mean"], before)


@pytest.mark.parametrize("in_cond", [False, True])
def test_a_loop_cannot_assign(in_cond):
    state = og.create_global_var([], 0, name="total")

    def write():
        return og.assign(state, state + 1)

    line = here(-2)
    body = (lambda x: og.cond(x > 0, write, lambda: x)) if in_cond else (lambda x: write())
    with pytest.raises(og.ProgramError, match=f"(?s)cannot assign total.*loop variable.*{line}"):
        og.while_loop(lambda x: x < 3, body, [0.0])


def test_parameters_of_a_body_train_and_resume_from_a_file(program, exe, tmp_path):
    xs = og.data("xs", ["steps", 2], "float32")

    def step(total, x):
        return total + x * og.create_parameter([2], name="w", initializer=1.0), None

    total, _ = og.scan(step, og.zeros([2]), xs)
    og.optimizer.SGD(0.5).minimize(og.sum(total))
    exe.run(program, {"xs": [[1, 2], [3, 4]]})
    og.save(program, tmp_path / "model.opg")
    loaded = og.load(tmp_path / "model.opg")
    exe.run(loaded, {"xs": [[2, 2]]})
    assert (program.scope["w"].tolist(), loaded.scope["w"].tolist()) == ([-1, -2], [-2, -3])


# Files


def test_a_loaded_program_is_differentiated_further(program, exe):
    x = og.data("x", [], "float64")

    def body(y):
        return og.cond(
            y > 0, lambda: og.scan(lambda c, _: (c * x, None), y, length=2)[0], lambda: y
        )

    (y,) = og.while_loop(lambda y: y < 10, body, [x])
    og.gradients(y, x)[0].named("slope")
    loaded = reloaded(program)
    with og.program_guard(loaded):
        (curvature,) = og.gradients(loaded.var("slope"), loaded.var("x"))
    assert exe.run(loaded, {"x": 2}, [y.name, "slope", curvature]) == [2**5, 5 * 2**4, 20 * 2**3]


def test_an_op_checks_its_blocks_against_its_inputs(program):
    x, other = og.data("x", [3, 2], "float32"), og.data("other", [3, 5], "float32")
    flag = og.data("flag", [], "bool")
    og.scan(lambda c, x: (c, x), None, x)
    og.cond(flag, lambda: x, lambda: -x)
    og.while_loop(lambda x: og.sum(x) < 0, lambda x: -x, [x])
    scan, cond, loop = (last_op(program, kind) for kind in (Scan, Cond, WhileLoop))
    for op, inputs, words in [
        (scan, [other], "is given"),
        (scan.with_attributes(carries=2), [x], "has 1 inputs"),
        (scan.with_attributes(length=4), [x], "3 != 4"),
        (cond, [flag, other], "is given"),
        (cond, [x, x], "one bool"),
        (cond.with_attributes(if_true=loop.condition), [flag, x], "must agree"),
        (loop, [x, x], "is given"),
        (loop.with_attributes(condition=loop.step), [x], "not one bool"),
        (loop.with_attributes(carries=0), [x], "for 0 carries"),
    ]:
        with pytest.raises(og.Error, match=words):
            op(*inputs)


# Mistakes

MISTAKES = {
    "must be a bool": lambda x: og.cond(og.sum(x), lambda: x, lambda: x),
    "must be one bool.*og.where": lambda x: og.cond(x > 0, lambda: x, lambda: x),
    "true_fn must be a function": lambda x: og.cond(True, x, lambda: x),
    r"true_fn gives \(\*, \*\) and false_fn gives \*": lambda x: og.cond(
        True, lambda: (x, x), lambda: x
    ),
    "must agree.*cast one": lambda x: og.cond(True, lambda: x, lambda: x > 0),
    "must agree.*float32": lambda x: og.cond(True, lambda: og.cast(x, "int32"), lambda: 0.5),
    "must give variables": lambda x: og.cond(True, lambda: "yes", lambda: "no"),
    "has a size only inside": lambda x: og.cond(True, lambda: og.nonzero(x), lambda: og.nonzero(x)),
    "body of scan cannot give": lambda x: og.scan(lambda c, _: (c, og.nonzero(x)), None, length=2),
    "needs xs or a length": lambda x: og.scan(lambda c, _: (c, None), x),
    "cannot be negative": lambda x: og.scan(lambda c, _: (c, None), x, length=-1),
    "first axis": lambda x: og.scan(lambda c, x: (c, x), None, [1.0, 2.0]),
    r"must give \(carry, y\)": lambda x: og.scan(lambda c, x: c + x, 0.0, x),
    r"as \(\*, \*\), but gives \*": lambda x: og.while_loop(
        lambda a, b: True, lambda a, b: a, [x, x]
    ),
    "must keep its type.*cast": lambda x: og.while_loop(lambda a: True, lambda a: a > 0, [x]),
    "must keep its type.*ranks": lambda x: og.while_loop(lambda a: True, og.sum, [x]),
    "loop_vars must be a list": lambda x: og.while_loop(lambda a: True, lambda a: a, x),
    "condition of while_loop must be one bool": lambda x: og.while_loop(lambda a: a > 0, abs, [x]),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_names_its_cause_and_line(words):
    with pytest.raises(og.Error, match=rf"(?s){words}.*built at test_control_flow.py:\d+"):
        MISTAKES[words](og.data("x", [3], "float32"))


def test_a_value_cannot_leave_its_block_by_the_back_door():
    x, leaked = og.data("x", [3], "float32"), []
    og.scan(lambda c, x: (leaked.append(x * 2), x), None, x)
    with pytest.raises(og.ProgramError, match="exists only inside its own block"):
        x + leaked[0]


def test_an_error_in_a_body_names_the_call_in_the_body(program, exe):
    x, i = og.data("x", [3], "float32"), og.data("i", [2], "int64")

    def picking(carry, i):
        return carry, og.index_select(x, 0, i)

    def misshapen(carry, i):
        return carry, og.gather(x, 4, i)

    with pytest.raises(og.ShapeError, match=rf"in gather\(.*\n  built at {here(-2)}"):
        og.scan(misshapen, None, i)
    with pytest.raises(og.RunError, match=rf"in gather\(.*\n  built at {here(-7)}"):
        exe.run(program, {"x": [1, 2, 3], "i": [0, 3]}, og.scan(picking, None, i)[1:])


def test_a_branch_guards_against_a_selection_that_is_empty(program, exe):
    x = og.data("x", ["n"], "float32")
    chosen = x[og.nonzero(x > 0)[:, 0]]
    y = og.cond(og.any(x > 0), lambda: og.min(chosen), lambda: -1.0)
    for values, expected in [([3, -1, 2], [2, [0, 0, 1]]), ([-3, -1], [-1, [0, 0]])]:
        found = exe.run(program, {"x": values}, [y, *og.gradients(y, x)])
        assert [value.tolist() for value in found] == expected


def test_the_other_branch_may_have_sizes_that_make_no_sense(program, exe):
    x, flag = og.data("x", ["batch", 1, "n"], "float32"), og.data("flag", [], "bool")

    def smoothed():
        wide = og.conv1d(x, np.ones((32, 1, 40), "float32"))
        return og.sum(og.conv1d(og.tanh(wide), np.ones((32, 32, 1), "float32")))

    before = og.cumsum(og.exp(x), 2)
    y = og.cond(flag, smoothed, lambda: og.sum(og.cumsum(before, 0))) + og.sum(og.cumsum(before, 2))
    feed = {"x": np.zeros((64, 1, 3)), "flag": False}
    assert exe.run(program, feed, [y]) == [6 * 64 * 65 / 2 + 10 * 64]
    with pytest.raises(og.ShapeError):
        exe.run(program, feed | {"flag": True}, [y])
