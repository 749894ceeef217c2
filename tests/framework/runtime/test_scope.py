"""State: its first values, reading and setting it, and what a run does to it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opgraph as og


def first_value(seed, name, others=()):
    with og.program_guard(og.Program(seed)) as program:
        for each in (*others, name):
            og.create_parameter([3, 3], name=each)
    return program.scope[name]


def test_first_values_depend_on_the_seed_and_the_name_alone():
    assert_array_equal(first_value(1, "w"), first_value(1, "w", others=["u", "v"]))
    assert (first_value(1, "w") != first_value(2, "w")).all()
    assert (first_value(1, "w") != first_value(1, "v")).all()


@pytest.mark.parametrize("size", [3, 300_000])
def test_no_array_of_the_caller_is_aliased(program, exe, size):
    given, first = np.ones(size, "float32"), np.ones(size, "float32")
    w = og.create_parameter([size], initializer=first)
    og.assign(w, w + 1)
    first[:] = 7
    assert (program.scope[w] == 1).all()
    program.scope[w] = given
    given[:] = 7
    program.scope[w][:] = 7
    (kept,) = exe.run(program, {}, [w])
    exe.run(program, {}, [w])
    assert (kept == 1).all()
    assert (given == 7).all()
    assert (program.scope[w] == 3).all()


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"count": [1, 2]}, og.FeedError, r"count int64\[\] cannot take a value of shape \[2\]"),
        ({"count": 0.5}, og.FeedError, "cannot take these float64 values"),
        ({"count": [[1], [1, 2]]}, og.FeedError, "count"),
        ({"cuont": 1}, og.NotFoundError, "did you mean 'count'"),
    ],
)
def test_an_update_sets_all_or_nothing(program, bad, error, message):
    og.create_parameter([2], name="w", initializer=1)
    og.create_global_var([], 0, "int64", "count")
    with pytest.raises(error, match=message):
        program.scope.update({"w": [5, 5], **bad})
    assert program.scope["w"].tolist() == [1, 1]


def test_a_variable_is_a_key(program):
    w = og.create_parameter([1], name="w")
    program.scope.update({w: [4]})
    assert w in program.scope
    assert dict(program.scope) == {"w": [4]}


def test_scopes_are_independent(program, exe):
    count = og.create_global_var([], 10, "int64", "count")
    og.assign(count, count + 1)
    fresh, preset = og.Scope(), og.Scope()
    preset["count"] = 20
    for scope in (fresh, fresh, preset):
        exe.run(program, scope=scope)
    scopes = (program.scope, fresh, preset)
    assert [(scope["count"], scope.step) for scope in scopes] == [(10, 0), (12, 2), (21, 1)]


def test_a_scope_takes_state_that_no_run_has_read_yet(program, exe):
    u, v = og.create_parameter([1], name="u"), og.create_parameter([1], name="v")
    scope = og.Scope()
    exe.run(program, {}, [u], scope)
    scope["v"] = [3]
    assert exe.run(program, {}, [v], scope) == [3]


def test_a_preset_value_is_checked_at_first_use(program, exe):
    w, scope = og.create_parameter([2], name="w"), og.Scope()
    scope["w"] = [1, 2, 3]
    with pytest.raises(og.FeedError, match=r"w float32\[2\] cannot take a value of shape \[3\]"):
        exe.run(program, {}, [w], scope)


def test_every_read_sees_the_state_at_the_start_of_the_run(program, exe):
    u, v = og.create_global_var([2], [1, 2]), og.create_global_var([2], [3, 4])
    og.assign(u, v)
    og.assign(v, u)
    (doubled,) = exe.run(program, {}, [2 * og.reshape(u, [2, 1])])
    assert doubled.tolist() == [[2], [4]]
    assert (program.scope[u].tolist(), program.scope[v].tolist()) == ([3, 4], [1, 2])


def test_a_failed_run_changes_nothing(program, exe):
    count, table = og.create_global_var([], 0), og.create_global_var([3], 1)
    og.assign(count, count + 1)
    picked = og.index_select(table, 0, og.data("ids", [1], "int64"))
    with pytest.raises(og.RunError, match="7"):
        exe.run(program, {"ids": [7]}, [picked])
    assert (program.scope[count], program.scope.step) == (0, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shape": ["batch"]}, og.ShapeError, "fixed sizes"),
        ({"shape": [-1]}, og.ShapeError, "fixed sizes"),
        ({"dtype": "int64"}, og.DTypeError, "must be a float"),
        ({"initializer": np.ones(3)}, og.ShapeError, r"an array of shape \[3\]"),
        ({"initializer": ["a", "b"]}, og.DTypeError, "cannot hold"),
        ({"initializer": [[1], [1, 2]]}, og.ArgumentError, "no array"),
        ({"initializer": lambda shape, dtype: og.ones([5])}, og.ShapeError, r"gives float32\[5\]"),
        ({"initializer": lambda shape, dtype: np.ones(shape)}, og.ArgumentError, "must build"),
    ],
)
def test_bad_state_is_refused_and_leaves_no_trace(program, arguments, error, message):
    with pytest.raises(error, match=message):
        og.create_parameter(**{"shape": [2], "name": "w", **arguments})
    assert (program.states(), list(program.scope)) == ([], [])
