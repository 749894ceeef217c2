"""What an imported program is made of, the files that are refused, and the commands."""

import json
import shlex
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx_texts import assert_agrees, floats, imported, model_of

import opgraph as og
from opgraph.tools.main import main

SIGNATURE = "(float[n, 2] x) => (float[n, 2] y)"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models" / "m.onnx"


def names(variables):
    return [x.name for x in variables]


def test_names_and_dims_are_the_models(exe, path):
    model = model_of("""(float[N, "past + 1", ?, "?"] "in:0", float[2] unused, float[1] w)
        => (float[] add_0, float[] "ü/\n*/y@GRAD", float[] "in:0", float[] w, float[] again) {
        mean_0 = Mean("in:0", w, w)
        add_0 = Relu(mean_0)
        "ü/\n*/y@GRAD" = Cast<to = 1>(add_0)
        again = Identity("in:0")
    }""", w=floats(1))  # fmt: skip
    og.save(imported(model, path), path.with_suffix(".opg"))
    program = og.load(path.with_suffix(".opg")).clone(for_test=True)
    assert names(program.inputs()) == ["in:0", "unused"]
    assert program.var("in:0").shape == ("N", "past + 1", "in:0.2", "in:0.3")
    assert names(program.global_block().outputs) == names(model.graph.output)
    assert program.var("mean_0").op.type == "divide"
    assert_agrees(exe, program, model, {"in:0": floats(1, 2, 3, 4), "unused": floats(2)})


def test_only_weights_are_parameters(path):
    model = model_of("""(float[n, 2] x) => (float[n, 2] y) {
        stored = Constant<value = float[2, 2] {1, 2, 3, 4}>()
        table = Constant<value = float[2] {1, 2}>()
        a = MatMul(x, stored)
        b = BatchNormalization(a, scale, bias, mean, variance)
        c = Sum(b, epsilon, mask, table)
        d = Pow(c, exponent)
        chosen = Cast<to = 9>(flags)
        y = Where(chosen, d, x)
    }""", epsilon=np.float32(1e-5), mask=np.float32([0, -np.inf]), **dict.fromkeys(
        ["scale", "bias", "mean", "variance", "exponent", "flags", "unread"], floats(2)
    ))  # fmt: skip
    program = imported(model, path)
    assert names(program.parameters()) == ["scale", "bias", "stored"]
    assert names(program.states()) == ["scale", "bias", "mean", "variance", "stored"]


@pytest.mark.parametrize(("kind", "trained"), [("PARAMETER", ["p"]), ("BUFFER", [])])
def test_an_exponent_that_pytorch_calls_a_parameter_is_one(path, kind, trained):
    model = model_of("(float[n] x) => (float[n] y) { y = Pow(x, p) }", p=np.float32([3]))
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value="p"
    )
    notes = model.graph.value_info.add(name="p").metadata_props
    notes.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value=kind)
    assert [x.name for x in imported(model, path).parameters()] == trained


def test_a_size_from_data_freezes_no_weight(path):
    model = model_of("""(float[1] x) => (float[k] y) {
        a = Mul(x, w)
        size = Cast<to = 7>(a)
        y = Expand(a, size)
    }""", w=np.float32([2]))  # fmt: skip
    program = imported(model, path)
    assert program.var("w").trainable
    assert og.Executor().run(program, {"x": [1.5]}, ["y"])[0].tolist() == [3, 3, 3]


def test_a_long_chain_of_slices_keeps_its_dims_short(path):
    nodes = "".join(f"v{i + 1} = Slice(v{i}, start, end)\n" for i in range(30))
    model = model_of(f"(float[n] v0) => (float[m] v30) {{ {nodes} }}", start=[-40], end=[-1])
    program = imported(model, path)
    assert len(str(program)) < 100_000
    assert_agrees(og.Executor(compile=False), program, model, {"v0": floats(50)})


def test_one_message_lists_every_unsupported_op(path):
    model = model_of(f"""{SIGNATURE} {{
        a = other.Fused(x)
        b = other.Fused(a)
        y = If(b) <then_branch = t() => (float[] v) {{ v = StringNormalizer(x) }},
                   else_branch = e() => (float[] v) {{ v = local.Wrapper(x) }}>
    }}
    <domain: "local", opset_import: ["": 9]> Wrapper(a) => (b) {{ b = Gelu(a) }}""")
    with pytest.raises(og.FileError) as caught:
        imported(model, path)
    assert str(caught.value) == (
        f"cannot load {path}: it has ops that are not supported: "
        "Gelu of opset 9, StringNormalizer, other.Fused (2 nodes)"
    )


def functions(count, body):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    return "".join(f"{header} F{i}(a) => (c) {{ {body(i)} }}\n" for i in range(count))


def doubling(i):
    return "c = Relu(a)" if i == 20 else f"b = local.F{i + 1}(a)\n c = local.F{i + 1}(b)"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{ a = Relu(y)\n y = Relu(a) }", r"a cycle: node 1 \(Relu\) feeds node 2 "),
        ("{ a = Relu(x) }", "'y' is read, but"),
        ("{ y = Relu(x)\n y = Relu(x) }", "'y' is defined twice"),
        ("{ [first] y = Relu(x, x) }", r"node 'first' \(Relu\): the op does not take 2 inputs"),
        ('{ y = Add(x, "") }', "lacks its input B"),
        ("{ y = Softmax<axis = 1.5>(x) }", "no attribute 'axis' of that type"),
        ("{ y = Concat(x, x) }", "needs the attribute axis"),
        ("{ y = Softmax<axis = 7>(x) }", "axis 7 is out of range"),
        ("{ y = SequenceConstruct(x) }", "gives a sequence as an output"),
        ("{ s = SequenceConstruct(x) y = Relu(s) }", "its input X must be a tensor"),
        ("{ y = SequenceLength(x) }", "must be a sequence"),
        ("<int64 s = {0}> { y = SplitToSequence(x, s) }", "into parts of 0"),
        ("{ y = Cast<to = 7>(x) }", "declares the output 'y' as float32, but computes y int64"),
        ("{ y = Cast<to = 99>(x) }", "99 is no element type"),
        ("{ y = Cast<to = 8>(x) }", "the type string is not supported"),
        ("<int64[1] i = {1}> { y = Add(x, i) }", "needs one type for x float32.* and i int64"),
        ("<float[3] w = {1, 2, 3}> { y = Add(x, w) }", "cannot broadcast"),
        ("<float[99999999999] w = {1}> { y = Relu(w) }", r"'w' does not hold float32\[99999999999"),
        ("<int64[2] s = {9999999999, 9999999999}> { y = ConstantOfShape(s) }", "no tensor has"),
        ("<int64[1] s = {-5}> { y = ConstantOfShape(s) }", "cannot be negative"),
        ("<int64[1] s = {999999999}> { t = Expand(s, s)\n y = Reshape(x, t) }", "a short list"),
        ("{ y = local.F0(x) }" + functions(1, lambda _: "c = local.F0(a)"), "calls itself"),
        ("{ y = local.F0(x) }" + functions(21, doubling), "expand to 3145727 nodes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_graph_is_refused(path, body, message):
    with pytest.raises(og.FileError, match=f"cannot load .*m.onnx: .*{message}"):
        imported(model_of(f"{SIGNATURE} {body}"), path)


def test_calls_cannot_fill_the_memory_with_one_constant(path, monkeypatch):
    monkeypatch.setattr("opgraph.interop.onnx.importer.graph._MAX_CALLED_BYTES", 12)
    constant = functions(1, lambda _: "c = Constant<value_floats = [1.0, 2.0]>()")
    with pytest.raises(og.FileError, match=r"node 2 \(F0\): .*constants of all calls"):
        imported(model_of(SIGNATURE + "{ a = local.F0(x) y = local.F0(a) }" + constant), path)


def test_files_that_cannot_be_read(path, monkeypatch):
    def refused(message):
        with pytest.raises(og.FileError, match=f"cannot load .*m.onnx: .*{message}"):
            og.from_onnx(path)

    refused("No such file")
    model = model_of(SIGNATURE + "{ y = Mul(x, w) }", w=floats(2))
    content = model.SerializeToString()
    for length in range(len(content) - 20):
        path.write_bytes(content[:length])
        refused("")
    for opset, message in [(999, "opset 999, and the newest"), (5, "Tile of opset 5")]:
        onnx.save(model_of(SIGNATURE + "{ y = Tile(x, x, x) }", opset), path)
        refused(message)
    model.ir_version = 99
    onnx.save(model, path)
    refused("IR version 99")
    with pytest.raises(og.FileError, match=r"og\.from_onnx reads"):
        og.load(path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    refused(r'pip install "\.\[onnx\]"')


def external(path, count=1, **entries):
    """A model whose weights are `count` times the same two floats of another file."""
    weights = {f"w{i}": floats(2) for i in range(count)}
    model = model_of(f"{SIGNATURE} {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
        tensor.data_location = tensor.EXTERNAL
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
    return imported(model, path)


def test_external_data(path):
    (path.parent / "data").mkdir()
    np.float32([1, 2, 3]).tofile(path.parent / "data" / "w.bin")
    (path.parent / "link").symlink_to("data/w.bin")
    assert external(path, location="data/w.bin", offset=4, length=8).scope["w0"].tolist() == [2, 3]
    assert external(path, location="link").scope["w0"].tolist() == [1, 2]
    for name in ("m.onnx", "link"):  # as a download cache has them
        (path.parents[1] / name).symlink_to(path.parent / name)
    assert og.from_onnx(path.parents[1] / "m.onnx").scope["w0"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../other.bin"}, "outside the model's folder"),
        ({"location": "{outside}/other.bin"}, "outside the model's folder"),
        ({"location": "file_link"}, "outside the model's folder"),
        ({"location": "folder_link/other.bin"}, "outside the model's folder"),
        ({"location": "absent"}, "no such file"),
        ({"location": "."}, "no such file"),
        ({"location": "w\0"}, "no file's name"),
        ({"offset": 4}, "ends before the 8 bytes at offset 4"),
        ({"offset": -4}, "offset -4"),
        ({"length": 10**15}, "its shape needs 8"),
        ({"count": 9}, "too many other tensors"),
    ],
)
def test_external_data_that_is_refused(path, entries, message):
    outside = path.parents[1]
    for file in (outside / "other.bin", path.parent / "w.bin"):
        floats(2).tofile(file)
    (path.parent / "file_link").symlink_to(outside / "other.bin")
    (path.parent / "folder_link").symlink_to(outside)
    location = entries.get("location", "w.bin").format(outside=outside)
    with pytest.raises(og.FileError, match=rf"the tensor 'w\d' .*{message}"):
        external(path, **entries | {"location": location})


def test_every_command_takes_an_onnx_file(path, monkeypatch):
    def opgraph(line):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(path.parent)
    model = model_of("""(float[n, 2] x) => (float loss, float[n] scores) {
        scores = MatMul(x, w)
        squares = Mul(scores, scores)
        loss = ReduceSum<keepdims = 0>(squares)
    }""", w=np.float32([1, 2]))  # fmt: skip
    onnx.save(model, path)
    np.save("x.npy", np.float32([[1, 1]]))
    opgraph("convert m.onnx m.opg")
    for file in ("m.onnx", "m.opg"):
        results = json.loads(opgraph(f"run {file} --feed x=x.npy --json"))
        assert results == {"loss": 9, "scores": [3]}
    opgraph("convert m.onnx part.opg --inference --fetch squares")
    assert json.loads(opgraph("run part.opg --feed x=x.npy --json")) == {"squares": [9]}
    opgraph(
        "train m.onnx --loss loss --optimizer sgd --lr .25 --steps 1 --feed x=x.npy --output t.opg"
    )
    assert og.load("t.opg").scope["w"].tolist() == [-0.5, 0.5]
    for line in ("show", "draw", "check", "profile --feed x=x.npy", "debug --feed x=x.npy"):
        assert opgraph(f"{line} m.onnx")
