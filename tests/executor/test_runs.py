"""What a compiled run promises: about failures, feeds, fetches and new sizes."""

from unittest import mock

import numpy as np
import pytest
from fuzz.fences import strict_memory
from lookups import LOOKUPS

import opgraph as og
from opgraph.executor.cpu.runtime import jit
from opgraph.executor.debug.profile import profile


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_bad_index_is_one_error_on_both_paths_and_changes_nothing(program, lookup):
    counter, w = og.create_global_var([], 0.0), og.create_parameter([10, 4])
    og.assign(counter, counter + 1)
    og.optimizer.SGD(0.1).minimize(og.sum(lookup(og.data("ids", [3], "int64"), w) ** 2))
    before, scope = program.scope[w], program.scope
    for bad in (10, -11, 2**40, -(2**63)):
        messages = []
        for compiled in (False, True):
            with strict_memory(), pytest.raises(og.RunError, match="out of range") as refusal:
                og.Executor(compile=compiled).run(program, {"ids": [1, bad, 2]})
            messages.append(str(refusal.value))
        assert messages[0] == messages[1]
    assert (scope.step, scope[counter]) == (0, 0) and np.array_equal(scope[w], before)
    og.Executor().run(program, {"ids": [1, 9, 2]})
    assert (scope.step, scope[counter]) == (1, 1)


def test_a_new_size_of_the_same_class_compiles_nothing(program):
    x = og.data("x", ["batch", "width"], "float32")
    y = og.sum(og.softmax(x @ og.transpose(x, [1, 0])))
    exe = og.Executor()
    exe.run(program, {"x": np.ones((2, 3))}, [y])
    exe.run(program, {"x": np.ones((50, 3))}, [y])
    exe.run(program, {"x": np.ones((50, 1))}, [y])
    with mock.patch.object(jit, "load", side_effect=AssertionError("compiled again")):
        for batch in range(100):
            (found,) = exe.run(program, {"x": np.ones((batch, batch % 7))}, [y])
            assert found == pytest.approx(batch, 1e-5)


def misaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    moved[...] = array
    return moved


VIEWS = {
    "transposed": np.transpose,
    "reversed": lambda a: a[::-1, ::-1],
    "sliced": lambda a: np.tile(a, 2)[:, ::2],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "misaligned": misaligned,
    "big-endian": lambda a: a.astype(">f4"),
    "float64": lambda a: a.astype(np.float64),
}


@pytest.mark.parametrize("size", [4, 200], ids=["copied", "in place"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_after_a_plain_feed_is_read_as_it_is_meant(program, view, size):
    y, exe = og.data("x", ["n", "n"], "float32") + 1, og.Executor()
    plain = np.arange(size * size, dtype=np.float32).reshape(size, size)
    for array in (plain, view(plain), plain):
        np.testing.assert_array_equal(exe.run(program, {"x": array}, [y])[0], array + 1)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"ids": np.full((5, 1), 0.5)}, r"ids int64\[.*cannot take the float64"),
        ({"ids": np.zeros(5, np.int64)}, r"ids int64\[.*, 1\] was fed the shape \[5\]"),
        ({"other": np.zeros((5, 1), np.int64)}, "'other' is not an input"),
        ({}, "needs a feed for ids"),
    ],
)
def test_a_bad_feed_is_refused_after_a_good_one_too(program, bad, message):
    y, exe = og.data("ids", [-1, 1], "int64") + 1, og.Executor()
    good = {"ids": np.zeros((5, 1), np.int64)}
    exe.run(program, good, [y])
    with pytest.raises(og.FeedError, match=message):
        exe.run(program, bad, [y])
    assert exe.run(program, good, [y])[0].tolist() == [[1]] * 5


@pytest.mark.parametrize("size", [3, 100_000])
def test_no_array_is_shared_with_the_caller(program, size):
    x, w = og.data("x", [size], "float32"), og.create_global_var([size], 0.0)
    og.assign(w, x)
    given, exe = np.ones(size, np.float32), og.Executor()
    program.scope[w] = given
    given[:] = 2
    fetches = [w, x, x + w]
    fetched = exe.run(program, {"x": given}, fetches)
    given[:] = 5
    assert np.all(program.scope[w] == 2)
    exe.run(program, {"x": given}, fetches)
    assert [set(array) for array in fetched] == [{1}, {2}, {3}] and np.all(given == 5)


def test_one_plan_serves_several_scopes(program):
    w = og.create_global_var([], 0.0)
    og.assign(w, w + 1)
    exe, scopes = og.Executor(), [og.Scope(), og.Scope()]
    for turn in (0, 1, 0, 0):
        exe.run(program, scope=scopes[turn])
    assert [(scope[w], scope.step) for scope in scopes] == [(3, 3), (1, 1)]


def test_a_run_too_large_for_the_machine_is_refused_and_the_next_one_works(program):
    x = og.data("x", ["n"], "float32")
    y, exe = x[:, None, None] * x[:, None] * x, og.Executor()
    with pytest.raises(og.DeviceError, match="GiB"):
        exe.run(program, {"x": np.ones(100_000)}, [y])
    assert exe.run(program, {"x": [2]}, [y])[0].tolist() == [[[8]]]


def test_a_size_that_a_bound_dim_makes_negative_is_refused_by_its_op(program, exe):
    x = og.data("x", [3], "float32")
    y = og.pad(og.masked_select(x, x > 0), [-50, -50])
    with pytest.raises(og.ShapeError, match="pad"):
        exe.run(program, {"x": [1, -1, 1]}, [y])


def test_a_profile_takes_the_defaults_of_inputs(program):
    y = og.data("x", [2]) * og.data("scale", [], default=np.float32(2))
    (kernel,) = profile(program, {"x": np.ones(2, "float32")}, [y], 1).kernels
    assert kernel.operations == 2
