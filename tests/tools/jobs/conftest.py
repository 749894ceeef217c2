"""Fixtures for whole jobs: from a forward-only file and data to measures and predictions."""

import json

import numpy as np
import pandas as pd
import pytest

import opgraph as og


@pytest.fixture
def done(opgraph):
    """Runs a command that must succeed. Gives its notes, or with --json its object."""

    def run(line):
        result = opgraph(
            line
            if line.startswith(("convert", "show", "quantize", "draw"))
            else f"{line} --no-compile"
        )
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return run


@pytest.fixture
def refused(opgraph):
    def run(line):
        result = opgraph(f"{line} --no-compile")
        assert result.exit_code
        return result.stderr

    return run


@pytest.fixture
def net():
    """Saves a forward-only MLP as net.opg."""

    def save(inputs, outputs, hidden=32, last=lambda x: x):
        with og.program_guard(og.Program(seed=1)) as program:
            with og.name_scope("body"):
                x = og.relu(og.nn.Linear(inputs, hidden)(og.data("x", ["batch", inputs])))
            with og.name_scope("head"):
                last(og.nn.Linear(hidden, outputs)(x)).named("out")
        og.save(program, "net.opg")
        return program

    return save


@pytest.fixture
def people():
    """Makes a table with words and gaps. The plan depends on all columns but the id."""

    def make(rows, seed=0):
        rng = np.random.default_rng(seed)
        age, income = rng.normal(40, 12, rows).round(), rng.normal(5e4, 1e4, rows).round()
        town = rng.integers(3, size=rows)
        score = (age - 40) / 12 * (town - 1) + (income - 5e4) / 1e4 + rng.normal(0, 0.3, rows)
        frame = pd.DataFrame({"age": age, "town": np.array(["Oslo", "Bern", "Köln"])[town]})
        frame = frame.assign(income=income).mask(rng.random((rows, 3)) < 0.05)
        plan = np.array(["small", "medium", "large"])[np.digitize(score, [-0.6, 0.6])]
        ids = [f"{n:04}" for n in range(rows)]
        return frame.assign(plan=plan, id=ids, price=900 + 100 * score)

    return make
