"""If, Loop, Scan and the recurrent layers, against onnxruntime."""

import numpy as np
import pytest
from onnx_texts import assert_agrees, floats, imported, model_of

import opgraph as og


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def test_branches_may_differ_in_size_and_hold_weights(exe, path):
    model = model_of("""(bool[1] flag, float[n, 2] x) => (float[m, 2] y) {
        y = If(flag) <
            then_branch = a() => (float[m, 2] t) <float[2] w = {2, 3}> { t = Mul(x, w) },
            else_branch = b() => (float[m, 2] t) { t = Concat<axis = 0>(x, x) }
        >
    }""")
    program, feeds = (
        imported(model, path),
        [{"flag": [f], "x": floats(3, 2)} for f in (True, False)],
    )
    assert_agrees(exe, program, model, *feeds)
    with og.program_guard(program):
        (gradient,) = og.gradients(og.sum(program.var("y")), program.parameters())
    np.testing.assert_allclose(exe.run(program, feeds[0], [gradient])[0], floats(3, 2).sum(0), 1e-5)


def test_a_branch_on_a_fixed_size_is_taken_at_once(path):
    model = model_of("""(float[n, 1] x) => (float[n] y) <int64[1] one = {1}> {
        last = Shape<start = 1>(x)
        single = Equal(last, one)
        y = If(single) <
            then_branch = a() => (float[n] t) { t = Squeeze(x, one) },
            else_branch = b() => (float[n, 1] t) { t = Identity(x) }
        >
    }""")
    assert [op.type for op in imported(model, path).global_block().ops] == ["reshape"]


LOOP = """(int64 most, bool start, float[n] x) => (float[n] y, float[k, n] ys)
    <float[1] w = {1.5}, float limit = {20}> {
    y, ys = Loop(%s, x) <body = step(int64 i, bool on, float[n] v)
            => (bool next, float[n] new, float[n] seen) {
        real = Cast<to = 1>(i)
        scaled = Mul(v, w)
        new = Add(scaled, real)
        seen = Tanh(v)
        total = ReduceSum<keepdims = 0>(new)
        next = %s
    }>
}"""


@pytest.mark.parametrize("inputs", ["most, start", 'most, ""', '"", start'])
def test_a_loop_that_decides_when_to_stop(exe, path, inputs):
    model = model_of(LOOP % (inputs, "Less(total, limit)"))
    x = np.float32([1, 2])
    feeds = [{"most": most, "start": True, "x": x} for most in (2, 2**63 - 1)]
    assert_agrees(exe, imported(model, path), model, *feeds)


def test_a_counted_loop_is_a_scan_and_may_take_no_trips(exe, path):
    model = model_of(LOOP % ("most, start", "Identity(on)"))
    program, x = imported(model, path), floats(2)
    assert "while_loop" not in [op.type for op in program.global_block().ops]
    assert_agrees(exe, program, model, {"most": 3, "start": True, "x": x})
    for most, start in [(0, True), (-1, True), (3, False)]:
        y, ys = exe.run(program, {"most": most, "start": start, "x": x}, ["y", "ys"])
        assert (y.tolist(), ys.shape) == (x.tolist(), (0, 2))


def test_a_loop_is_differentiated_and_saved(exe, path):
    program = imported(model_of(LOOP % ("most, start", "Less(total, limit)")), path)
    og.save(program, path.with_suffix(".opg"))
    with og.program_guard(og.load(path.with_suffix(".opg"))) as program:
        loss = og.sum(program.var("y")) + og.sum(program.var("ys"))
        gradients = og.gradients(loss, ["x", "w"])
    found = exe.run(program, {"most": 2, "start": True, "x": [1]}, gradients)
    slopes = 1 - np.tanh([1, 1.5]) ** 2  # of x w² + 1 + tanh(x) + tanh(x w)
    np.testing.assert_allclose(found, [[2.25 + slopes @ [1, 1.5]], [3 + slopes[1]]], 1e-5)


def test_scan_along_any_axis_in_any_direction(exe, path):
    model = model_of("""(float[2] first, float[2, n] x, float[n, 2] z)
        => (float[2] last, float[2, n] ys) {
        last, ys = Scan(first, x, z) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = step(float[2] v, float[2] a, float[2] b) => (float[2] w, float[2] y) {
                scaled = Mul(v, a)
                w = Add(scaled, b)
                y = Sub(w, first)
            }
        >
    }""")
    feed = {"first": floats(2), "x": floats(2, 5), "z": floats(5, 2)}
    assert_agrees(exe, imported(model, path), model, feed)


def recurrent(op, attributes, direction, inputs, layout=0):
    gates, count = {"RNN": 1, "GRU": 3, "LSTM": 4}[op], 1 + (direction == "bidirectional")
    state = f"float[n, {count}, 4]" if layout else f"float[{count}, n, 4]"
    outputs = "y, h, c" if op == "LSTM" else "y, h"
    text = f"""(float[{"n, t" if layout else "t, n"}, 3] x, int32[n] lengths, {state} h0)
        => ({", ".join(f"float[] {name}" for name in outputs.split(", "))}) {{
        c0 = Neg(h0)
        {outputs} = {op}<hidden_size = 4, direction = "{direction}", layout = {layout} {attributes}>
            (x, w, r {inputs})
    }}"""
    shapes = {"w": (4 * gates, 3), "r": (4 * gates, 4), "b": (8 * gates,), "p": (12,)}
    return model_of(text, **{name: floats(count, *shape) / 2 for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("op", "attributes", "direction", "inputs"),
    [
        ("LSTM", "", "forward", ""),
        ("LSTM", "", "bidirectional", ", b, lengths, h0, c0, p"),
        ("LSTM", ", clip = 0.4, input_forget = 1", "reverse", ', b, "", h0'),
        ("GRU", "", "reverse", ", b, lengths, h0"),
        ("GRU", ", linear_before_reset = 1", "bidirectional", ", b"),
        ("RNN", ', activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3]', "bidirectional",
         ", b, lengths"),
    ],
)  # fmt: skip
def test_recurrent_layers(path, op, attributes, direction, inputs):
    model, count = recurrent(op, attributes, direction, inputs), 1 + (direction == "bidirectional")
    feed = {"x": floats(5, 3, 3), "lengths": np.int32([5, 1, 3]), "h0": floats(count, 3, 4)}
    assert_agrees(og.Executor(), imported(model, path), model, feed)


def test_the_batch_may_come_first(path):
    exe, x, h0 = og.Executor(compile=False), floats(5, 3, 3), floats(2, 3, 4)
    results = []
    for layout in (0, 1):
        model = recurrent("LSTM", "", "bidirectional", ", b, lengths, h0, c0", layout)
        feed = {"x": x.swapaxes(0, layout), "lengths": [5, 1, 3], "h0": h0.swapaxes(0, layout)}
        results.append(exe.run(program := imported(model, path), feed, ["y", "c"]))
    np.testing.assert_array_equal(results[1][0], results[0][0].transpose(2, 0, 1, 3))
    np.testing.assert_array_equal(results[1][1], results[0][1].swapaxes(0, 1))
    with pytest.raises(og.RunError, match="length is 6, but there are 5 steps"):
        exe.run(program, feed | {"lengths": [6, 1, 3]}, ["y"])
