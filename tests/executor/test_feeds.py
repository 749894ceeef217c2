"""What a run accepts as a feed, and what it refuses before anything runs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opgraph as og

GRID = np.arange(48, dtype="float32").reshape(6, 8)
GRID.flags.writeable = False


@pytest.mark.parametrize(
    "fed",
    [
        GRID.T,
        GRID[::-1, ::-1],
        GRID[1::2, 2:7],
        GRID[:0],
        np.broadcast_to(GRID[0], (3, 8)),
        GRID.astype(">f4"),
        GRID.astype("float64"),
        GRID.astype("uint8"),
        GRID.tolist(),
        np.frombuffer(b"." + GRID.tobytes(), "float32", offset=1).reshape(6, 8),
    ],
    ids=lambda _: "",
)
def test_any_layout_gives_what_a_plain_copy_gives(program, exe, fed):
    x = og.data("x", ["rows", "columns"])
    (doubled,) = exe.run(program, {"x": fed}, [x * 2])
    assert_array_equal(doubled, np.array(fed, "float32") * 2, strict=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones(5)}, r"x float32\[n, 1\] was fed the shape \[5\]"),
        ({"x": np.ones((2, 3))}, r"x float32\[n, 1\] was fed the shape \[2, 3\]"),
        ({"ids": [0, 1, 2]}, r"ids int64\[n\] was fed the shape \[3\]; x gives n = 2"),
        ({"ids": [0.5, 1]}, r"ids int64\[n\] cannot take the float64"),
        ({"ids": ["a", "b"]}, r"ids int64\[n\] cannot take"),
        ({"x": [[1], [1, 2]]}, "feed for x .* is no array"),
        ({"idz": [0, 1]}, "'idz' is not an input.*did you mean 'ids'"),
        ({"ids": None}, r"needs a feed for ids int64\[n\]"),
    ],
)
def test_a_mismatch_is_refused_before_anything_runs(program, exe, changes, message):
    x, ids = og.data("x", ["n", 1]), og.data("ids", ["n"], "int64")
    total = og.create_global_var([], 0)
    og.assign(total, og.sum(x) + og.sum(ids))
    feed = {"x": np.ones((2, 1)), "ids": [0, 1], **changes}
    with pytest.raises(og.FeedError, match=message):
        exe.run(program, {name: value for name, value in feed.items() if value is not None})
    assert program.scope[total] == 0


def test_only_what_the_fetches_need_must_be_fed(program, exe):
    x, y = og.data("x", [1]), og.data("y", [1])
    doubled, _ = x * 2, x + y
    assert exe.run(program, {x: [3]}, [doubled]) == [6]


def test_a_fetched_input_is_a_copy(program, exe):
    fed = np.ones(2, "float32")
    (fetched,) = exe.run(program, {"x": fed}, [og.data("x", [2])])
    assert not np.shares_memory(fed, fetched)


def test_a_feed_that_only_training_needs_points_to_the_test_clone(exe):
    with og.program_guard(og.Program()) as program:
        scores = og.nn.Linear(1, 1)(og.data("x", [1]))
        loss = og.mse_loss(scores, og.data("y", [1]))
        og.optimizer.SGD().minimize(loss)
    with pytest.raises(og.FeedError, match=r"for y .*clone\(for_test=True\)"):
        exe.run(program, {"x": [1]}, [scores])
    with pytest.raises(og.FeedError, match=r"for y float32\[1\]$"):
        exe.run(program, {"x": [1]}, [loss])
