"""`opgraph run`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opgraph as og

SCORES = "scores: float32[2]\n[12. 34.]\n"
LOSS = "loss: float32[]\n-22.\n"

PLUGIN = """
import opgraph as og

@og.register
class Triple(og.CompositeOp):
    type = "triple"

    def decompose(self, x):
        return 3 * x

if __name__ == "__main__":
    Triple()(og.data("x", [2, 2])).named("y")
    og.save(og.default_main_program(), "custom.pb")
"""


@pytest.mark.parametrize("options", ["", "--no-compile", "--threads 1"])
def test_it_prints_in_test_mode_and_leaves_the_file_alone(opgraph, options):
    before = Path("model.opg").read_bytes()
    result = opgraph(f"run model.opg --feed x=x.npy --fetch scores {options}")
    assert (result.exit_code, result.stdout, result.stderr) == (0, SCORES, "")
    assert Path("model.opg").read_bytes() == before


def test_by_default_it_fetches_the_outputs_that_the_feeds_allow(opgraph):
    assert opgraph("run model.opg --feed x=x.npy").stdout == SCORES
    assert opgraph("run model.opg --feed x=x.npy --feed y=y.npy").stdout == SCORES + LOSS


def test_it_writes_results(opgraph, model):
    model.var("scores").named("file")  # a keyword of numpy.savez
    og.save(model, "model.opg")
    feeds = "--feed x=x.npy --feed y=y.npy"
    assert (
        opgraph(f"run model.opg {feeds} --fetch file --fetch w@GRAD --output o.npz").exit_code == 0
    )
    with np.load("o.npz") as arrays:
        assert {name: x.tolist() for name, x in arrays.items()} == {
            "file": [12, 34],
            "w@GRAD": [-2, -2],
        }
    opgraph(f"run model.opg {feeds} --fetch loss --output o.npy")
    assert np.load("o.npy") == -22


def test_a_graph_alone_runs_with_fresh_parameters_and_says_so(opgraph):
    result = opgraph("run model.pb --feed x=x.npy")
    assert (result.exit_code, result.stdout) == (0, "scores: float32[2]\n[3. 7.]\n")
    assert "freshly initialised parameters" in result.stderr


@pytest.mark.parametrize("feed", ["both.npz", "x=both.npz", "x=one.npz", "x=a=b.dat", "x=odd.npy"])
def test_ways_to_feed(opgraph, feed):
    x = np.load("x.npy")
    np.savez_compressed("both.npz", other=np.ones(1), x=x)
    np.savez("one.npz", x)
    np.save("odd.npy", np.asfortranarray(x.astype(">i2")))
    Path("x.npy").rename("a=b.dat")
    result = opgraph(f"run model.opg --feed {feed}")
    assert result.stdout == SCORES
    assert ("no input for other" in result.stderr) == (feed == "both.npz")


def test_a_result_that_is_printed_in_part_says_so(opgraph):
    np.save("x.npy", np.ones((2000, 2)))
    result = opgraph("run model.opg --feed x=x.npy")
    assert "..." in result.stdout
    assert "--output" in result.stderr


MISTAKES = {
    "nothing.opg": "cannot load nothing.opg: No such file",
    "x.npy": "cannot load x.npy: its suffix names no format",
    "model.opg": "needs a feed for x float32[batch, 2]",
    "model.opg --feed x": "write --feed x=FILE.npy",
    "model.opg --feed x=": "names no file",
    "model.opg --feed x.npy": "say which input x.npy is for",
    "model.opg --feed z=x.npy": "'z' is not an input of the program, whose inputs are x, y",
    "model.opg --feed x=x.npy --feed x=x.npy": "x is fed twice",
    "model.opg --feed x=y.npy": "x float32[batch, 2] was fed the shape [2]",
    "model.opg --feed x=nothing.npy": "cannot read nothing.npy: No such file",
    "model.opg --feed x=.": "cannot read .: it is a folder, and holds no images",
    "model.opg --feed x=model.pb": "model.pb: it is no .npy, .npz, ",
    "model.opg --feed x=empty.npy": "empty.npy: it is empty",
    "model.opg --feed x=short.npy": "short.npy: it is damaged or cut short",
    "model.opg --feed x=short.npz": "short.npz: it is damaged or cut short",
    "model.opg --feed x=objects.npy": "objects.npy: it holds Python objects",
    "model.opg --feed x=other.npz": "other.npz has no array named x, but a, b",
    "model.opg --feed other.npz": "no array in other.npz (a, b) has the name of an input",
    "model.opg --feed x=x.npy --fetch score": "did you mean 'scores'",
    "model.opg --feed x=x.npy --output o.txt": "use .npz",
    "model.opg --feed x=x.npy --output no/o.npz": "there is no folder no",
    "model.opg --feed x=x.npy --fetch x --fetch w --output o.npy": "cannot write 2 arrays",
    "model.opg --plugin absent_module": "cannot import the plugin absent_module",
    "model.opg --plugin absent.py": "cannot import the plugin absent.py",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_one_line(opgraph, monkeypatch, line):
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.savez("other.npz", a=1, b=2)
    np.save("objects.npy", np.array([None]))
    Path("empty.npy").touch()
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    Path("short.npz").write_bytes(Path("other.npz").read_bytes()[:-30])
    result = opgraph(f"run {line}")
    assert (result.exit_code, result.stdout) == (1, "")
    (message,) = result.stderr.splitlines()
    assert MISTAKES[line] in message


def test_a_variable_of_training_is_told_from_an_unknown_one(opgraph, model):
    name = model.global_block().writes[model.var("w")].inputs[1].name
    assert "exists only in training" in opgraph(f"run model.opg --fetch {name}").stderr


def test_an_unforeseen_failure_has_a_traceback_only_on_request(opgraph, monkeypatch):
    monkeypatch.setattr(og.Executor, "run", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in opgraph("run model.opg --feed x=x.npy").stderr
    with pytest.raises(ZeroDivisionError):
        opgraph("--traceback run model.opg --feed x=x.npy")


def test_only_the_plugin_option_imports_a_module():
    def run(*options):
        command = [sys.executable, "-P", "-m", "opgraph.tools", "run", "custom.pb", *options]
        return subprocess.run([*command, "--feed=x=x.npy"], capture_output=True, text=True)

    Path("triple.py").write_text(PLUGIN)
    subprocess.run([sys.executable, "triple.py"], check=True)
    refused = run()
    assert refused.returncode == 1
    assert "'triple' is not registered" in refused.stderr
    assert "--plugin MODULE" in refused.stderr
    for plugin in ("triple", "./triple.py"):
        assert run("--plugin", plugin).stdout == "y: float32[2, 2]\n[[ 3.  6.]\n [ 9. 12.]]\n"


@pytest.mark.parametrize(
    "line",
    [
        "model.opg --feed x=x.npy y=y.npy --fetch scores loss",
        "--feed x=x.npy --feed y=y.npy --fetch scores --fetch loss model.opg",
    ],
)
def test_feeds_and_fetches_may_be_listed_or_repeated(opgraph, line):
    assert opgraph(f"run {line}").stdout == SCORES + LOSS


def test_bfloat16_goes_through_batches_json_and_debug(opgraph):
    with og.program_guard(og.Program()) as program:
        (og.data("x", ["batch", 2], "bfloat16") * 0.5).named("half")
    og.save(program, "half.opg")
    np.save("many.npy", np.arange(10.0).reshape(5, 2))
    result = opgraph("run half.opg --feed x=many.npy --batch-size 2 --json")
    assert json.loads(result.stdout) == {"half": (np.arange(10).reshape(5, 2) / 2).tolist()}
    assert opgraph("debug half.opg --feed x=many.npy").exit_code == 0
