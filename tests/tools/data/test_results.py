"""`opgraph run` in batches, its gradients, and results for other programs to read."""

import json
from pathlib import Path

import numpy as np
import pytest

import opgraph as og

FEEDS = "--feed x=x.npy y=y.npy --no-compile"


@pytest.mark.parametrize("size", [1, 3, 100])
def test_batches_join_to_the_whole(opgraph, model, size):
    with og.program_guard(model):
        model.var("x").T.named("across")
    og.save(model, "model.opg")
    x = np.arange(14.0).reshape(7, 2)
    np.save("x.npy", x)
    line = f"run model.opg --feed x=x.npy --fetch scores across w --batch-size {size} --json"
    expected = {"scores": (x @ [10, 1]).tolist(), "across": x.T.tolist(), "w": [10, 1]}
    assert json.loads(opgraph(line).stdout) == expected


@pytest.mark.parametrize(
    ("fetch", "message"),
    [
        ("loss", "has no single batch axis"),
        ("w@GRAD", "has no single batch axis"),
        ("pairs", "has no single batch axis"),
        ("centred", "depends on the other rows"),
        ("running", "depends on the other rows"),
    ],
)
def test_what_batches_would_change_is_refused(opgraph, model, fetch, message):
    with og.program_guard(model):
        x = model.var("x")
        (x - og.mean(x, 0)).named("centred")
        og.cumsum(x, 0).named("running")
        (x @ x.T).named("pairs")
    og.save(model, "model.opg")
    result = opgraph(f"run model.opg {FEEDS} --fetch {fetch} --batch-size 1")
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_batches_leave_a_loss_out_of_the_default_fetches_and_say_so(opgraph):
    result = opgraph(f"run model.opg {FEEDS} --batch-size 1 --json")
    assert json.loads(result.stdout) == {"scores": [12, 34]}
    assert "no batch axis: loss" in result.stderr


def test_batches_need_feeds_of_one_length(opgraph):
    np.save("y.npy", np.ones(3))
    assert "x has 2, y has 3" in opgraph(f"run model.opg {FEEDS} --batch-size 1").stderr


def test_any_gradient_is_derived(opgraph):
    result = opgraph(f"run model.opg {FEEDS} --fetch x@GRAD scores@GRAD --json")
    assert json.loads(result.stdout) == {"x@GRAD": [[10, 1], [-10, -1]], "scores@GRAD": [1, -1]}
    assert "did you mean 'scores'" in opgraph("run model.opg --fetch score@GRAD").stderr


def test_a_value_of_training_is_that_of_the_next_step(opgraph, model):
    name = model.global_block().writes[model.var("w")].inputs[1].name
    result = opgraph(f"run model.opg {FEEDS} --train --fetch {name} --json")
    og.Executor(compile=False).run(model, {"x": np.load("x.npy"), "y": np.load("y.npy")})
    assert json.loads(result.stdout)[name] == model.scope["w"].tolist() != [10, 1]


def test_csv_has_a_row_for_each_row_and_no_formula(opgraph, model):
    model.var("scores").named('=1+1,"\x1b')
    og.save(model, "model.opg")
    opgraph(f"run model.opg {FEEDS} --fetch x '=1+1,\"\x1b' --output o.csv")
    expected = 'x_0,x_1,"\'=1+1,""\\x1b"\n1.0,2.0,12.0\n3.0,4.0,34.0\n'
    assert Path("o.csv").read_text() == expected
    assert "loss has 1" in opgraph(f"run model.opg {FEEDS} --output o.csv").stderr
    assert Path("o.csv").read_text() == expected


def test_json_is_strict_and_can_be_fed(opgraph):
    np.save("x.npy", [[np.nan, -np.inf], [0.5, 1]])
    opgraph(f"run model.opg {FEEDS} --fetch x --output o.json")
    assert json.loads(Path("o.json").read_text()) == {"x": [["NaN", "-Infinity"], [0.5, 1]]}
    again = opgraph("run model.opg --feed o.json --fetch x --json --no-compile")
    assert again.stdout == Path("o.json").read_text()


def test_show_and_profile_print_json(opgraph):
    shown = json.loads(opgraph("show model.opg --json").stdout)
    assert shown["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["batch", 2]}
    assert (shown["step"], shown["ops"][0]["type"]) == (0, "dropout")
    timed = json.loads(opgraph("profile model.opg --runs 1 --json --trace t.json").stdout)
    assert any("dropout" in kernel["ops"] for kernel in timed["kernels"])
