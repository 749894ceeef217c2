"""`opgraph draw`, and a program in a notebook."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
from onnx_texts import model_of

import opgraph as og

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_it_groups_layers_and_tells_the_passes_apart(opgraph):
    with og.program_guard(og.Program()) as program:
        x = og.data("x", ["batch", 2])
        with og.name_scope("encoder"):
            hidden = og.relu(og.nn.Linear(2, 3)(x))
        og.optimizer.SGD(0.1).minimize(og.sum(hidden).named("loss"))
    og.save(program, "net.pb")
    dot = opgraph("draw net.pb").stdout
    for part in ['label="encoder"', "weight [3, 2]", 'forward0 -> forward1 [label=" [batch, 3]"]']:
        assert part in dot
    assert all(f"cluster_{role} {{" in dot for role in ("forward", "backward", "update"))
    assert "encoder (2 ops)" in opgraph("draw net.pb --depth 1").stdout
    assert "cluster_update" not in opgraph("draw net.pb --test").stdout
    everything = opgraph("draw net.pb --all-ops").stdout
    assert everything.count("tooltip=") == len(program.global_block().ops)


@needs_graphviz
def test_a_name_stays_text_in_a_picture(opgraph, model):
    name = '"];<script>&lt;\\N\x1b\\'
    model.var("x").named(name)
    og.save(model, "model.opg")
    for suffix in ("svg", "png"):
        assert opgraph(f"draw model.opg --all-ops -o a.{suffix}").exit_code == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    for svg in (Path("a.svg").read_text("utf-8"), model._repr_mimebundle_()["image/svg+xml"]):
        assert name.replace("\x1b", "\\x1b") in texts(svg)


def test_without_graphviz_there_is_dot_and_a_remedy(opgraph, model, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt install graphviz" in opgraph("draw model.opg -o a.svg").stderr
    assert not Path("a.svg").exists()
    opgraph("draw model.opg -o a.dot")
    assert Path("a.dot").read_text("utf-8").startswith("digraph")
    assert model._repr_mimebundle_()["text/plain"].startswith(str(model))


@pytest.mark.parametrize("dynamo", [False, True])
def test_it_folds_an_imported_model_by_its_scopes(opgraph, dynamo):
    model = model_of("(float[2] x) => (float[2] y) { a = Exp(x) b = Sin(a) y = Cos(b) }")
    for node, path in zip(model.graph.node, ["body.0", "body.1", "head"], strict=True):
        parent = path.partition(".")[0]
        if dynamo:
            node.metadata_props.add(
                key="pkg.torch.onnx.name_scopes", value=str(["", parent, path, "f"])
            )
        else:
            node.name = "/".join(["", *dict.fromkeys([parent, path]), node.op_type])
    onnx.save(model, "m.onnx")
    scopes = [op.name_scope for op in og.from_onnx("m.onnx").global_block().ops]
    assert scopes == ["body.0.", "body.1.", "head."]
    assert "body (2 ops)" in opgraph("draw m.onnx --depth 1").stdout
