"""`opgraph check`."""

import inspect
import json

import pytest

import opgraph as og


def test_a_sound_program_has_no_findings(opgraph, model):
    with og.program_guard(model):
        y = model.var("y")
        y[:, None] - y[None, :]
        positions = og.arange(og.data("sized", ["length"]).shape[0])
        og.less(positions[:, None], positions)
        og.create_parameter([1]).trainable = False
    og.save(model, "model.opg")
    result = opgraph("check model.opg")
    assert (result.exit_code, result.stdout) == (0, "No findings\n")


def test_it_names_each_finding_with_its_line(opgraph):
    with og.program_guard(og.Program()) as program:
        x, y, _ = og.data("x", ["batch", 2]), og.data("y", ["batch"]), og.data("spare", [1])
        w, cut = og.create_parameter([2, 1], name="w"), og.create_parameter([1], name="cut")
        line = inspect.currentframe().f_lineno
        og.create_parameter([1], name="idle")
        shifted = x @ w + og.stop_gradient(cut)
        errors = (shifted - y).named("errors")
        with pytest.warns(og.NoGradientWarning):
            og.optimizer.SGD(0.1).minimize(og.mean(errors**2))
    og.save(program, "bad.pb")
    result = opgraph("check bad.pb --json")
    assert result.exit_code == 1
    assert [tuple(found.values())[:3] for found in json.loads(result.stdout)["findings"]] == [
        ("no-gradient", "cut", f"test_check.py:{line + 2}"),
        ("no-gradient", "idle", f"test_check.py:{line + 1}"),
        ("unused-input", "spare", f"test_check.py:{line - 2}"),
        ("broadcast", "errors", f"test_check.py:{line + 3}"),
    ]
    assert "y float32[batch] to [batch, batch]" in opgraph("check bad.pb").stdout


def test_a_forward_program_is_judged_by_the_gradients_it_could_have(opgraph):
    with og.program_guard(og.Program()) as program:
        w, cut = og.create_parameter([2], name="w"), og.create_parameter([2], name="cut")
        og.sum(w * og.round(w) + og.cast(cut > 0, "float32") + og.stop_gradient(cut))
    og.save(program, "forward.pb")
    (finding,) = json.loads(opgraph("check forward.pb --json").stdout)["findings"]
    assert finding["variable"] == "cut"
