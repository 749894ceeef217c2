"""A file may bind any dim anywhere. No kernel may get a size that its buffers do not have."""

import numpy as np
import pytest

import opgraph as og
from opgraph.ops.tensor.checks import BindDim


def bind(name, size):
    BindDim(name=name)(size)
    return og.ones([name])


def fed_dim(x, k):
    return x * bind("n", k)


def twice(x, k):
    return og.cumsum(bind("m", k // k + 1), 0) + bind("m", k)


def too_late(x, k):
    return og.cumsum(og.ones(["m"]), 0) + bind("m", k)


def in_a_branch(function):
    return lambda x, k: og.cond(k > 0, lambda: og.sum(function(x, k)), lambda: og.sum(x))


def again_in_a_branch(x, k):
    outer = og.cumsum(bind("m", k // k + 1), 0)
    return og.sum(in_a_branch(lambda *_: bind("m", k))(x, k) * outer)


FALSE = {
    "a fed dim": (fed_dim, "dim n (is 3, and cannot become 5000|has its size from x)"),
    "a fed dim, in a branch": (in_a_branch(fed_dim), "dim n (is 3|has its size from x)"),
    "twice": (twice, "dim m is 2, and cannot become 5000"),
    "again in a branch": (again_in_a_branch, "dim m is 2, and cannot become 5000"),
    "after its use": (too_late, "nothing gives the dim m a size"),
    "after its use, in a branch": (in_a_branch(too_late), "nothing gives the dim m a size"),
    "the compiler's": (lambda x, k: bind("chunks#0", k), "the compiler keeps"),
    "overflowing": (lambda x, k: og.sum(og.ones([x.shape[0] * 2**62])), r"2\*\*63|GiB"),
}


@pytest.mark.parametrize(("build", "cause"), FALSE.values(), ids=FALSE)
def test_a_false_size_is_refused(exe, build, cause):
    with og.program_guard(og.Program()) as program, pytest.raises(og.Error, match=cause):
        build(og.data("x", ["n"]), og.data("k", [], "int64")).named("y")
        loaded = og.Program.parse_from_string(program.serialize_to_string())
        exe.run(loaded, {"x": np.ones(3), "k": 5000}, ["y"])


def test_a_dim_outlives_a_loop_that_binds_an_older_one_again(exe):
    """The gradient of the scan binds the dim of the scan's own body once more."""
    with og.program_guard(og.Program()) as program:
        xs = og.data("xs", [2, 3])
        total, _ = og.scan(
            lambda c, x: (c + og.sum(og.masked_select(x, x > 0) ** 2), None), 0.0, xs
        )
        chosen = og.masked_select(xs, xs < total)
        (gradient,) = og.gradients(og.sum(chosen) + total, xs)
        fetches = [chosen + og.sum(gradient), gradient]
    found = exe.run(program, {"xs": [[1, -1, 2], [3, -2, -3]]}, fetches)
    assert [x.tolist() for x in found] == [[19, 17, 20, 21, 16, 15], [[3, 1, 5], [7, 1, 1]]]
