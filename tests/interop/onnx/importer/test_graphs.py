"""Graphs as tools leave them: branches of two ranks, nodes out of order, and odd dim names."""

import numpy as np
import onnx
import pytest
from onnx_texts import assert_agrees, floats, imported, model_of

import opgraph as og
from opgraph.interop import onnx_backend


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def squeeze(x, y, axis=1):
    """`y = x.squeeze(axis)`, as PyTorch exports it."""
    return f"""
        {y}_axis = Constant<value_ints = [{axis}]>() {y}_one = Constant<value_ints = [1]>()
        {y}_shape = Shape({x}) {y}_size = Gather({y}_shape, {y}_axis)
        {y}_drops = Equal({y}_size, {y}_one)
        {y} = If({y}_drops) <
            then_branch = a() => (float[] {y}_less) {{ {y}_less = Squeeze({x}, {y}_axis) }},
            else_branch = b() => (float[] {y}_same) {{ {y}_same = Identity({x}) }}>
    """


def forked(output, nodes):
    return model_of(f"(float[b, t, c] x) => ({output}) {{ {nodes} }}", w=floats(3, 3, 1))


@pytest.mark.parametrize(
    ("output", "nodes", "fits", "other"),
    [
        ("float[b, c] y", squeeze("x", "y"), (2, 1, 3), (2, 4, 3)),
        ("float[b, t, c] y", squeeze("x", "h") + "y = Relu(h)", (2, 4, 3), (2, 1, 3)),
        ("float[] y", squeeze("x", "h") + "y = Conv(h, w)", (2, 3, 5), (2, 1, 3)),
        ("float[] y", squeeze("x", "h") + "y = Gemm<transB = 1>(h, h)", (2, 1, 3), (2, 4, 3)),
        ("int64[2] y", squeeze("x", "h") + "y = Shape(h)", (2, 1, 3), (2, 4, 3)),
        ("float[b] y", squeeze("x", "h") + squeeze("h", "y", -1), (2, 1, 1), (2, 1, 3)),
        ("float[b, t, c] y", squeeze("x", "h") + squeeze("h", "y", -1), (2, 4, 3), (2, 4, 1)),
        (
            "float[] y",
            squeeze("x", "h") + squeeze("x", "g", 0) + "k = Conv(h, w) y = Gemm<transB = 1>(g, g)",
            (1, 3, 5),
            (2, 3, 5),
        ),
    ],
    ids=["declared", "kept", "conv", "gemm", "shape", "both", "neither", "one_of_two"],
)
def test_a_squeeze_is_built_as_the_rest_of_the_model_needs(exe, path, output, nodes, fits, other):
    model = forked(output, nodes)
    og.save(imported(model, path), path.with_suffix(".opg"))
    program = og.load(path.with_suffix(".opg"))
    assert_agrees(exe, program, model, {"x": floats(*fits)})
    with pytest.raises(og.ShapeError, match=r"an If gives .* ranks are fixed"):
        exe.run(program, {"x": floats(*other)}, ["y"])
    og.to_onnx(program, path, ["y"])
    assert_agrees(exe, program, onnx.load(path), {"x": floats(*fits)})


def test_many_squeezes_that_all_keep_their_axis(exe, path):
    nodes = "".join(squeeze(f"x{i}", f"h{i}") + f"x{i + 1} = Add(h{i}, h{i})" for i in range(9))
    model = forked("float[b, t, c] x9", "x0 = Neg(x)" + nodes)
    assert_agrees(exe, imported(model, path), model, {"x": floats(2, 3, 2)})


def test_a_squeeze_in_a_branch_is_checked_only_if_that_is_taken(exe, path):
    """As in silero-vad, which has a network for each sample rate."""
    model = model_of(f"""(bool wide, float[b, t, 3] x) => (float[b, 3] y) {{
        y = If(wide) <
            then_branch = a() => (float[] p) <int64[1] axes = {{1}}> {{
                p = ReduceSum<keepdims = 0>(x, axes) }},
            else_branch = b() => (float[] q) {{ {squeeze("x", "h")} q = Tanh(h) }}>
    }}""")
    program = imported(model, path)
    feeds = [{"wide": wide, "x": floats(2, t, 3)} for wide, t in [(True, 4), (False, 1)]]
    assert_agrees(exe, program, model, *feeds)
    with pytest.raises(og.Error, match="ranks are fixed"):
        exe.run(program, feeds[0] | {"wide": False}, ["y"])


def test_data_may_decide_between_two_ranks(exe, path):
    model = model_of("""(bool flat, float[n, 2] x) => (float[n, 2] y) <int64[1] all = {-1}> {
        y = If(flat) <
            then_branch = a() => (float[] p) { p = Reshape(x, all) },
            else_branch = b() => (float[] q) { q = Neg(x) }>
    }""")
    program = imported(model, path)
    assert_agrees(exe, program, model, {"flat": False, "x": floats(3, 2)})
    with pytest.raises(og.RunError, match=r"imported for float32\[n, 2\]"):
        exe.run(program, {"flat": True, "x": floats(3, 2)}, ["y"])


def test_a_branch_may_give_a_size_that_depends_on_data(exe, path):
    model = model_of("""(bool few, float[n] x) => (float[m] y) <float zero = {0}> {
        y = If(few) <
            then_branch = a() => (float[] p) { keep = Greater(x, zero) p = Compress(x, keep) },
            else_branch = b() => (float[] q) { q = Neg(x) }>
    }""")
    feeds = [{"few": few, "x": floats(9)} for few in (True, False)]
    assert_agrees(exe, imported(model, path), model, *feeds)


def test_nodes_may_come_in_any_order(exe, path):
    model = model_of("""(bool flag, float[2] x) => (float[2] y) <float[2] w = {2, 3}> {
        y = If(flag) <
            then_branch = a() => (float[2] p) { p = Relu(t) t = local.Twice(late) },
            else_branch = b() => (float[2] q) { q = Identity(late) }>
        late = Mul(early, w)
        early = Neg(x)
    }
    <domain: "local", opset_import: ["": 21]> Twice(a) => (c) { c = Add(b, a) b = Identity(a) }""")
    program = imported(model, path)
    for flag, expected in [(True, [0, 12]), (False, [-2, 6])]:
        assert exe.run(program, {"flag": flag, "x": [1, -2]}, ["y"])[0].tolist() == expected
    assert [x.name for x in program.parameters()] == ["w"]
    assert program.var("early").op.location.line == 3


def test_a_cycle_through_a_subgraph_is_refused(path):
    model = model_of("""(bool flag) => (float[2] y) {
        h = If(flag) <
            then_branch = a() => (float[2] p) { p = Relu(y) },
            else_branch = b() => (float[2] q) { q = Neg(y) }>
        [last] y = Neg(h)
    }""")
    with pytest.raises(og.FileError, match=r"a cycle: node 1 \(If\) feeds node 'last' \(Neg\)"):
        imported(model, path)


@pytest.mark.parametrize("name", ["None", "none", "-1", "*", "?", " ", "unk", "Dynamic", "..."])
def test_a_placeholder_is_no_name_of_a_dim(path, name):
    model = model_of(f'(float["{name}", "{name}", unk__7] x) => (float[] y) {{ y = Relu(x) }}')
    program = imported(model, path)
    assert program.var("x").shape == ("x.0", "x.1", "unk__7")
    assert_agrees(og.Executor(compile=False), program, model, {"x": np.ones((2, 5, 3), "float32")})


X = floats(4)


@pytest.mark.parametrize(
    ("inputs", "nodes", "other", "is_trained"),
    [
        ("float[1] k = {2}", "y = Mul(x, k)", np.float32([5]), True),
        ("float k = {2}", "y = Pow(x, k)", np.float32(3), False),
        ("int64[1] k = {2}", "y, i = TopK(x, k)", [3], False),
        ("int64[2] k = {2, 2}", "y = Reshape(x, k)", [-1, 1], False),
        ("int64[2] k = {0, 1}", "y = Gather(x, k)", [-1, 2], False),
        ("int64[m] k", "y = Gather(x, k)", [3, -2, 1], False),
        (
            "bool k = {1}",
            """y = If(k) <then_branch = a() => (float[] p) { p = Neg(x) },
                else_branch = b() => (float[] q) { q = Abs(x) }>""",
            False,
            False,
        ),
    ],
    ids=["weight", "exponent", "count", "shape", "index", "open_shape", "flag"],
)
def test_an_input_with_a_default_is_fed_or_not(exe, path, inputs, nodes, other, is_trained):
    default = {} if "=" in inputs else {"k": [0, 1]}
    model = model_of(f"(float[4] x, {inputs}) => (float[] y) {{ {nodes} }}", **default)
    og.save(imported(model, path), path.with_suffix(".opg"))
    program, feeds = og.load(path.with_suffix(".opg")), [{"x": X}, {"x": X, "k": other}, {"x": X}]
    assert_agrees(exe, program, model, *feeds)
    assert [x.name for x in program.parameters()] == ["k"] * is_trained
    og.to_onnx(program, path, ["y"])
    assert_agrees(exe, program, onnx.load(path), *feeds)
    (found,) = onnx_backend.run_model(model, feeds[1])
    np.testing.assert_allclose(found, exe.run(program, feeds[1], ["y"])[0], 1e-6)


def test_a_default_under_open_dims_gives_way_to_a_feed_of_any_size(exe, path):
    """As a recurrent model's first state does. It need not have the batch's size itself."""
    model = model_of(
        "(float[b, 2] x, float[b, 2] h) => (float[] y) { y = Add(x, h) }", h=floats(1, 2)
    )
    program, x = imported(model, path), floats(3, 2)
    assert not program.parameters()
    assert_agrees(exe, program, model, {"x": x}, {"x": x, "h": 2 * x})


def test_a_layers_weight_stays_one_under_open_dims(path):
    model = model_of(
        "(float[b, 2] x, float[2, n] w) => (float[] y) { y = MatMul(x, w) }", w=floats(2, 3)
    )
    assert [x.name for x in imported(model, path).parameters()] == ["w"]


def test_a_default_that_the_import_needs_takes_no_other_value(exe, path):
    model = model_of("""(float[2, 2] x, int64[1] axes = {0}, float gain = {2}) => (float[] y) {
        total = ReduceSum(x, axes) y = Mul(total, gain)
    }""")
    program, feed = imported(model, path), {"x": floats(2, 2)}
    assert_agrees(exe, program, model, feed, feed | {"axes": [0], "gain": np.float32(3)})
    with pytest.raises(og.RunError, match="'axes' can only have its default"):
        exe.run(program, feed | {"axes": [1]}, ["y"])


@pytest.mark.parametrize("ir_version", [3, 10])
def test_weights_that_are_listed_as_inputs_stay_weights(exe, path, ir_version):
    model = model_of(
        """(float[n, 4] x, float[2, 2] w, int64[2] shape) => (float[] y) {
            rows = Reshape(x, shape) y = MatMul(rows, w)
        }""",
        w=floats(2, 2),
        shape=[-1, 2],
    )
    model.ir_version = ir_version
    program, feed = imported(model, path), {"x": floats(3, 4)}
    assert [x.name for x in (*program.inputs(), *program.parameters())] == ["x", "w"]
    assert str(program.var("y").shape) == "(2*n, 2)"
    if ir_version > 3:
        model.ir_version = 3  # Its state is that of the same model in release 0.1.0.
        og.save(imported(model, path), path.with_suffix(".opg"))
        assert og.load_state(program, path.with_suffix(".opg")) == ([], [])
        model.ir_version = ir_version
        assert_agrees(exe, program, model, feed | {"w": -floats(2, 2)}, feed)
    else:
        with pytest.raises(og.FeedError):
            exe.run(program, feed | {"w": -floats(2, 2)}, ["y"])
