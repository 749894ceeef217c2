"""Each common mistake gets an error that leads to the fix. mistakes.txt lists them."""

import pickle
import shlex
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import opgraph as og
from opgraph import nn
from opgraph.framework.context import building
from opgraph.tools.main import main

LINES = Path(__file__).with_name("mistakes.txt").read_text("utf-8").splitlines()
ROWS = dict(line.split(" => ") for line in LINES if line and not line.startswith("#"))


def small_model():
    """The names that the rows use."""
    with og.program_guard(og.Program()) as program:
        x, y = og.data("x", ["batch", 4]), og.data("y", ["batch"], "int64")
        model, optimizer = nn.Sequential(nn.Linear(4, 3)), og.optimizer.SGD(0.1)
        logits = model(x).named("logits")
        loss = og.cross_entropy(logits, y).named("loss")
        optimizer.minimize(loss)
    xs, ys = np.ones((5, 4)), np.zeros(5, np.int64)
    feed, exe, w = {"x": xs, "y": ys}, og.Executor(compile=False), model[0].weight
    return {"__name__": "newcomer", "og": og, "nn": nn, "np": np, "pickle": pickle, **locals()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("mistakes"), small_model()
    og.save(names["program"], folder / "m.opg")
    np.save(folder / "x.npy", names["xs"])
    np.save(folder / "y.npy", names["ys"])
    for name in ("model.py", "m.pt"):
        (folder / name).touch()
    yield folder
    type(building).unguarded = og.Program().global_block()


@pytest.mark.parametrize("mistake", ROWS)
def test_the_error_leads_to_the_fix(mistake, folder, monkeypatch):
    monkeypatch.chdir(folder)
    if mistake.startswith("opgraph "):
        result = CliRunner().invoke(main, shlex.split(mistake)[1:])
        assert result.exit_code in (1, 2)
        assert ROWS[mistake] in result.stderr
        return
    names = small_model()
    guard = nullcontext() if mistake.startswith("!") else og.program_guard(names["program"])
    with guard, pytest.raises(og.Error) as caught:
        exec(mistake.removeprefix("!"), names)
    assert ROWS[mistake] in str(caught.value)


def test_a_refused_attribute_is_absent_to_python_and_free_for_a_layer_of_ones_own():
    names = small_model()
    assert not hasattr(names["x"], "grad") and "cuda" not in dir(names["model"])
    names["model"].cuda = True
    assert names["model"].cuda
    assert f"{names['x']:>21}" == "  x float32[batch, 4]"


def test_setting_a_name_renames():
    names = small_model()
    names["logits"].name = "scores"
    assert names["program"].var("scores") is names["logits"]
