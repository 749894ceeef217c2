"""`opgraph check`."""

import inspect
import json

import onnx.parser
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


def findings(opgraph, build, kind):
    with og.program_guard(og.Program()) as program:
        build()
    og.save(program, "built.opg")
    found = json.loads(opgraph("check built.opg --json").stdout)["findings"]
    return [finding for finding in found if finding["kind"] == kind]


def predicted(rows):
    return og.nn.Linear(3, 1)(og.data("x", [rows, 3]))


def rows(name, size=None):
    return og.data(name, [size])


BROADCASTS = {
    "None": (1, lambda: rows("y") - og.data("x", [None, 1])),
    "-1": (1, lambda: predicted(-1) - rows("y", -1)),
    "one name": (1, lambda: predicted("batch") - rows("y")),
    "time major": (1, lambda: og.data("x", [5, None, 1])[-1] - rows("y")),
    "fixed": (1, lambda: predicted(8) - rows("y", 8)),
    "one fixed": (1, lambda: predicted(None) - rows("y", 8)),
    "in a composite": (1, lambda: og.lerp(predicted(None), rows("y"), 0.5)),
    "shifted": (1, lambda: predicted(None)[1:] - rows("y")[1:]),
    "kept axis": (1, lambda: og.sum(og.data("x", [None, 3]), 1, keepdims=True) * rows("y")),
    "outer": (0, lambda: rows("a")[:, None] - rows("b")[None, :]),
    "outer with a row": (0, lambda: og.lerp(2 * rows("a")[:, None], rows("b"), 0.5)),
    "og.outer": (0, lambda: og.outer(rows("a"), rows("b"))),
    "two names": (0, lambda: predicted("n") - rows("y", "m")),
    "weights": (0, lambda: predicted(None) * og.create_parameter([64])),
    "margins": (0, lambda: og.sum(x := og.data("x", [None, None]), 1, True) * og.sum(x, 0)),
}


@pytest.mark.parametrize("case", BROADCASTS)
def test_a_column_that_meets_a_row(opgraph, case):
    count, build = BROADCASTS[case]
    assert len(findings(opgraph, build, "broadcast")) == count


@pytest.mark.parametrize(
    ("column", "row", "count"),
    [
        ("?, 1", "?", 1),
        ("N, 1", "N", 1),
        ("4, 1", "4", 1),
        ("unk__1, 1", "unk__2", 1),
        ("?, 1", "1, ?", 0),
    ],
)
def test_a_column_that_meets_a_row_in_onnx(opgraph, column, row, count):
    graph = f"g (float[{column}] x, float[{row}] y) => (float[?, ?] z) {{ z = Sub(x, y) }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {graph}'), "m.onnx")
    assert opgraph("check m.onnx").stdout.count("broadcast:") == count


def wide():
    return og.data("wide", ["n"], "float64")


def narrow():
    return og.data("narrow", ["n"], "float32")


def with_a_float32_clock():
    x = wide()
    og.scan(lambda c, _: ((c[0] + 0.1, c[1] * c[0]), None), (og.zeros([1]), x), length=3)


def in_a_branch(f):
    x, y = wide(), narrow()
    og.cond(og.sum(x) > 0, lambda: x * f(y), lambda: x)


PROMOTIONS = {
    "computed": (1, lambda: wide() * og.exp(narrow())),
    "moved": (1, lambda: og.concat([wide(), og.flip(narrow() / 3)])),
    "linspace": (1, lambda: og.linspace(0, 1, (x := wide()).shape[0]) + x),
    "constant": (1, lambda: wide() * og.constant(0.1)),
    "constants": (1, lambda: wide()[:, None] @ og.constant([[0.5, 0.1]])),
    "chosen": (1, lambda: og.where((x := wide()) > 0, 0.1, 0.2) * x),
    "total": (1, lambda: og.create_global_var([], 0, "float64") + og.mean(narrow())),
    "carry": (1, with_a_float32_clock),
    "branch": (1, lambda: in_a_branch(og.sin)),
    "captured input": (0, lambda: in_a_branch(lambda y: y)),
    "input": (0, lambda: wide() * -og.flip(narrow())),
    "state": (0, lambda: wide() * og.create_parameter([1])),
    "exact": (0, lambda: wide()[:, None] * og.linspace(0, 1, 5) * og.constant(2.0**-30)),
    "whole": (0, lambda: (x := wide()) / og.sum(og.cast(x > 0, "float32")) + og.ones(x.shape)),
    "positions": (0, lambda: og.arange((x := wide()).shape[0], dtype="float32") * x),
    "dims": (0, lambda: (x := wide()) * (6.28 / x.shape[0])),
    "summed widely": (0, lambda: og.sum(og.cast(og.exp(narrow()), "float64") * 2)),
}


@pytest.mark.parametrize("case", PROMOTIONS)
def test_a_rounded_value_that_is_promoted(opgraph, case):
    count, build = PROMOTIONS[case]
    assert len(findings(opgraph, build, "precision")) == count


def test_a_promotion_names_its_lines_and_the_remedy(opgraph):
    line = inspect.currentframe().f_lineno

    def build():
        grid = og.linspace(0, 1, 7).named("grid")
        return grid * og.data("x", [7], "float64")

    (found,) = findings(opgraph, build, "precision")
    assert (found["variable"], found["location"]) == ("grid", f"test_check.py:{line + 4}")
    assert f"made at test_check.py:{line + 3}" in found["message"]
    assert 'Program(default_dtype="float64")' in found["message"]
