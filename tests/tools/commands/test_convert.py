"""`opgraph convert`."""

from pathlib import Path

import pytest
from op_table.exported import run_session, session_of

import opgraph as og


def test_the_graph_survives_every_format(opgraph, model):
    assert "without the weights" in opgraph("convert model.opg a.pbtxt").stderr
    assert opgraph("convert a.pbtxt b.pb").exit_code == 0
    assert "freshly initialised" in opgraph("convert b.pb c.opg").stderr
    assert og.load("c.opg").serialize_to_string() == model.serialize_to_string()
    opgraph("convert model.opg d.opg")
    assert Path("d.opg").read_bytes() == Path("model.opg").read_bytes()


def test_an_export_holds_only_what_predicts(opgraph):
    opgraph("convert model.opg small.opg --inference")
    small = og.load("small.opg")
    assert [x.name for x in (*small.inputs(), *small.states())] == ["x", "w"]
    assert opgraph("run small.opg --feed x=x.npy").stdout == "scores: float32[2]\n[12. 34.]\n"


def test_an_export_keeps_a_gradient_or_an_input_that_gives_a_size(opgraph, model):
    with og.program_guard(model):
        og.ones([og.data("sized", ["length"]).shape[0]]).named("ones")
    og.save(model, "model.opg")
    assert "inputs: sized\n" in opgraph("convert model.opg a.opg --inference --fetch ones").stdout
    opgraph("convert model.opg a.opg --inference --fetch x@GRAD")
    result = opgraph("run a.opg --feed x=x.npy y=y.npy --fetch x@GRAD --json --no-compile")
    assert result.stdout == '{"x@GRAD": [[10.0, 1.0], [-10.0, -1.0]]}\n'


def test_onnx_gets_the_predictions_or_the_fetches(opgraph):
    assert "outputs: scores; inputs: x\n" in opgraph("convert model.opg a.onnx").stdout
    feed = {"x": [[1, 2], [3, 4]], "y": [1, -1]}
    assert run_session(session_of("a.onnx"), feed)["scores"].tolist() == [12, 34]
    assert opgraph("run a.onnx --feed x=x.npy").stdout == "scores: float32[2]\n[12. 34.]\n"
    assert "outputs: scores; inputs: x\n" in opgraph("convert a.onnx b.onnx").stdout

    opgraph("convert model.opg a.onnx --fetch x@GRAD --fetch loss")
    found = run_session(session_of("a.onnx"), feed)
    assert [x.tolist() for x in found.values()] == [[[10, 1], [-10, -1]], -22]
    assert "freshly initialised" in opgraph("convert model.pb a.onnx").stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("./model.opg --inference", "is the file to convert"),
        ("a.onnx --fetch score", "no variable named 'score'"),
        ("missing/a.onnx", "there is no folder"),
        ("a.txt", "names no format"),
        ("a.opg --fetch scores", "add that option"),
    ],
)
def test_a_mistake_writes_nothing(opgraph, line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in opgraph(f"convert model.opg {line}").stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
