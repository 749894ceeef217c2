"""Fixtures for the tests of the `opgraph` command."""

import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import opgraph as og
from opgraph.tools.main import main


@pytest.fixture
def opgraph():
    """Runs a command line in this process. Any exception that escapes fails the test."""
    return lambda line: CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """A training program as model.opg and model.pb, with x.npy and y.npy, in the current folder."""
    monkeypatch.chdir(tmp_path)
    with og.program_guard(og.Program(seed=5)) as program:
        x, y = og.data("x", ["batch", 2]), og.data("y", ["batch"])
        w = og.create_parameter([2], name="w", initializer=1)
        scores = (og.dropout(x, 0.5) @ w).named("scores")
        og.optimizer.SGD(0.1, momentum=0.9).minimize(og.sum(scores * y).named("loss"))
    program.scope["w"] = [10, 1]
    og.save(program, "model.opg")
    og.save(program, "model.pb")
    np.save("x.npy", np.array([[1.0, 2], [3, 4]]))
    np.save("y.npy", np.array([1, -1]))
    return program
