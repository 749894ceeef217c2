"""State that a test clone updates, inputs with defaults, and weights that have two names."""

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file

import opgraph as og
from opgraph import nn


def decoder(marked=True):
    """It sums the tokens that it has seen, beside a counter that only training advances."""
    cache = og.create_global_var([4], 0, name="cache", update_in_test=marked)
    length = og.create_global_var([], 0, "int64", "length", update_in_test=marked)
    steps, token = og.create_global_var([], 0, name="steps"), og.data("token", [])
    filled = og.assign(cache, og.where(og.arange(4) == length, token, cache))
    og.cond(token > 0, lambda: og.assign(length, length + 1), lambda: length)
    og.assign(steps, steps + 1)
    return og.sum(filled).named("total")


@pytest.mark.parametrize(("marked", "totals"), [(True, [1, 3, 7]), (False, [1, 2, 4])])
def test_a_test_clone_updates_only_marked_state(program, exe, tmp_path, marked, totals):
    decoder(marked)
    og.save(program, tmp_path / "m.opg")
    test = og.load(tmp_path / "m.opg").clone(for_test=True)
    assert [exe.run(test, {"token": x}, ["total"])[0] for x in (1, 2, 4)] == totals
    assert (test.scope["steps"], test.scope.step) == (0, 0)


def test_draws_are_new_in_each_run_that_fills_a_cache(program, exe):
    decoder()
    draw, test = og.rand([]), program.clone(for_test=True)
    assert exe.run(test, {"token": 1}, [draw]) != exe.run(test, {"token": 1}, [draw])


def test_marked_state_is_exported_as_an_input_and_an_output(program, tmp_path):
    og.to_onnx(program, tmp_path / "m.onnx", [decoder()])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert [x.name for x in session.get_inputs()] == ["token", "cache", "length"]
    assert [x.name for x in session.get_outputs()] == ["total", "cache.next", "length.next"]
    state = program.scope["cache"], program.scope["length"]
    for token, expected in [(1, 1), (2, 3), (4, 7)]:
        feed = {"token": np.array(token, "float32"), "cache": state[0], "length": state[1]}
        total, *state = session.run(None, feed)
        assert total == expected


def test_an_input_with_a_default_need_not_be_fed(program, exe):
    total = og.sum(og.data("x", [2]) * og.sum(og.data("gain", ["n"], default=[1, 2])))
    loaded = og.Program.parse_from_string(program.serialize_to_string())
    feeds = [{"x": np.ones(2, "float32"), **more} for more in ({}, {"gain": [5]}, {}, {})]
    assert [exe.run(loaded, feed, [total.name])[0] for feed in feeds] == [6, 10, 6, 6]
    with pytest.raises(og.ShapeError, match=r"cannot have a default of shape \[3\]"):
        og.data("bad", [2], default=[1, 2, 3])


def test_a_feed_stands_in_for_feedable_state_in_one_run(program, exe):
    weight = og.create_parameter([2, 2], name="w", initializer=1)
    weight.feedable = True
    total = og.sum(og.ones([3, 2]) @ weight)
    feeds = [{}, {"w": np.eye(2)}, {weight: np.zeros((2, 2))}, {}]
    assert [exe.run(program, feed, [total])[0] for feed in feeds] == [12, 6, 0, 12]
    og.optimizer.SGD(0.1).minimize(total)
    with pytest.raises(og.FeedError, match="w cannot be fed to a run that updates it"):
        exe.run(program, feeds[1])


class Tied(nn.Module):
    def __init__(self):
        self.table, self.head = nn.Embedding(2, 2), nn.Linear(2, 2, bias=False)
        self.head.weight = self.table.weight


MODELS = [
    (Tied, "table.weight", "head.weight"),
    (lambda: nn.Sequential(Tied()).named("lm"), "lm.0.table.weight", "lm.0.head.weight"),
    (lambda: nn.Sequential(*[nn.Linear(2, 2, bias=False)] * 2), "0.weight", "1.weight"),
]


@pytest.mark.parametrize(("build", "own", "other"), MODELS)
def test_a_file_may_hold_a_tied_weight_under_any_name(program, tmp_path, build, own, other):
    build()
    loaded, path = og.Program.parse_from_string(program.serialize_to_string()), tmp_path / "w"
    assert [(x.name, x.aliases) for x in loaded.states()] == [(own, (other,))]
    for value, names in enumerate([[own], [other], [own, other]]):
        save_file({name: np.full((2, 2), value, "float32") for name in names}, path)
        assert og.load_state(loaded, path) == ([], [])
        assert (loaded.scope[own] == value).all()
    save_file({own: np.eye(2), other: np.ones((2, 2))}, path)
    with pytest.raises(og.FileError, match="are one tied weight here, but differ"):
        og.load_state(loaded, path)
