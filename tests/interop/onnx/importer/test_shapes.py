"""Shape arithmetic, broadcasting and opsets in imported models, against onnxruntime."""

import itertools

import numpy as np
import pytest
from onnx_texts import assert_agrees, floats, imported, model_of

import opgraph as og

MOST = 2**63 - 1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def types_of(program):
    return [op.type for op in program.global_block().ops]


def test_shape_arithmetic_leaves_only_dims(exe, path):
    model = model_of("""(float[batch, length, 6] x) => (float[a, b, c] y)
        <int64 zero = {0}, int64[1] first = {0}, int64[1] two = {2}, int64[1] rest = {-1}> {
        shape = Shape(x)
        n = Gather(shape, zero)
        front = Unsqueeze(n, first)
        width = Slice(shape, rest, end)
        half = Div(width, two)
        wanted = Concat<axis = 0>(front, rest, half)
        y = Reshape(x, wanted)
    }""", end=[MOST])  # fmt: skip
    program = imported(model, path)
    assert types_of(program) == ["reshape"]
    assert str(program.var("y").type) == "float32[batch, 2*length, 3]"
    assert_agrees(exe, program, model, {"x": floats(2, 3, 6)}, {"x": floats(1, 5, 6)})


def test_the_idiom_for_expand_with_minus_one(exe, path):
    model = model_of("""(float[1, n] x, float[batch] z) => (float[a, b] y) <int64[1] keep = {-1}> {
        front = Shape(z)
        asked = Concat<axis = 0>(front, keep)
        rank = Shape(asked)
        ones = ConstantOfShape<value = int64[1] {1}>(rank)
        kept = Equal(asked, keep)
        wanted = Where(kept, ones, asked)
        y = Expand(x, wanted)
    }""")
    program = imported(model, path)
    assert types_of(program) == ["expand"]
    assert program.var("y").shape == ("batch", "n")
    assert_agrees(exe, program, model, {"x": floats(1, 4), "z": floats(3)})


def test_sizes_as_values(exe, path):
    model = model_of("""(float[n, m] x) => (float[n, m] y, int64[k] steps, int64 count)
        <int64 one = {1}, int64 back = {-2}> {
        shape = Shape(x)
        m = Gather(shape, one)
        real = Cast<to = 1>(m)
        scale = Sqrt(real)
        y = Div(x, scale)
        count = ReduceProd<keepdims = 0>(shape)
        steps = Range(count, m, back)
    }""")
    program = imported(model, path)
    assert "bind_dim" not in types_of(program)
    assert_agrees(exe, program, model, {"x": floats(3, 5)}, {"x": floats(1, 2)})


def test_slices_of_a_named_dim(path):
    bounds = [-MOST - 1, -4, -1, 0, 2, MOST]
    for start, end, step in itertools.product(bounds, bounds, [1, 2, -1, -3]):
        if (end, step < 0) == (MOST, True):
            continue  # Against the standard, onnxruntime takes this end for the other one.
        text = "(float[n] x) => (float[m] y) { y = Slice(x, start, end, axes, step) }"
        model = model_of(text, start=[start], end=[end], axes=[0], step=[step])
        feeds = [{"x": floats(n)} for n in (1, 3, 6)]
        assert_agrees(og.Executor(compile=False), imported(model, path), model, *feeds)


def test_sizes_that_depend_on_data(exe, path):
    model = model_of("""(float[n, 6] x, int64[2] shape, int64[1] end) => (float[a, b] y) {
        rows = Reshape(x, shape)
        y = Slice(rows, start, end)
    }""", start=[1])  # fmt: skip
    cases = ([3, 4], 2), ([-1, 2], -1), ([0, -1], MOST)
    feeds = [{"x": floats(2, 6), "shape": shape, "end": [end]} for shape, end in cases]
    assert_agrees(exe, imported(model, path), model, *feeds)


def test_axes_that_depend_on_data_are_refused(path):
    model = model_of("(float[2, 3] x, int64[1] axes) => (float[a, b] y) { y = ReduceSum(x, axes) }")
    with pytest.raises(og.FileError, match=r"node 1 \(ReduceSum\): it needs the value of axes"):
        imported(model, path)


def test_a_named_dim_that_is_1_broadcasts(exe, path):
    model = model_of("""(float[a, 2, 2] x, float[b, 2, 2] z) => (float[c, 2, 2] y) {
        sum = Add(x, z)
        y = MatMul(sum, x)
    }""")
    program = imported(model, path)
    feeds = [{"x": floats(a, 2, 2), "z": floats(b, 2, 2)} for a, b in [(1, 3), (3, 1), (2, 2)]]
    assert_agrees(exe, program, model, *feeds)
    with og.program_guard(program):
        (gradient,) = og.gradients(og.sum(program.var("sum")), ["x"])
    np.testing.assert_array_equal(exe.run(program, feeds[0], [gradient])[0], np.full((1, 2, 2), 3))
    with pytest.raises(og.ShapeError, match=r"a = 2, b = 3\)\n.*m\.onnx:1"):
        exe.run(program, {"x": floats(2, 2, 2), "z": floats(3, 2, 2)}, ["y"])


def test_a_squeeze_without_axes_refuses_a_named_dim_that_is_1(exe, path):
    model = model_of("""(float[n, 1, 3] x) => (float[n, 3] y) {
        rows = Squeeze(x)
        y = Softmax<axis = 0>(rows)
    }""")
    program = imported(model, path)
    assert_agrees(exe, program, model, {"x": floats(2, 1, 3)})
    with pytest.raises(og.Error, match="n is 1, so a Squeeze without axes would drop it"):
        exe.run(program, {"x": floats(1, 1, 3)}, ["y"])


def test_an_output_has_the_shape_that_its_ops_give(path):
    program = imported(model_of("(float[n, 3] x) => (float[1, 3] y) { y = Relu(x) }"), path)
    assert program.var("y").shape == ("n", 3)


def test_a_slice_as_long_as_a_dim_needs_no_stretching(path):
    model = model_of("""(float[n] x) => (float[n] y) {
        n = Shape(x)
        part = Slice(table, start, n)
        y = Add(part, x)
    }""", table=floats(8), start=[0])  # fmt: skip
    program = imported(model, path)
    assert (types_of(program), program.var("y").shape) == (["slice", "add"], ("n",))


@pytest.mark.parametrize(("opset", "axes"), [(11, (1, 2)), (13, 1)])
def test_softmax_means_what_its_opset_says(exe, path, opset, axes):
    model = model_of("(float[n, 3, 4] x) => (float[n, 3, 4] y) { y = Softmax<axis = 1>(x) }", opset)
    x = floats(2, 3, 4)
    (y,) = exe.run(imported(model, path), {"x": x}, ["y"])
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(axes, keepdims=True), 1e-5)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "y = Slice<starts = [1, -3], ends = [9, -1], axes = [3, 2]>(x)"),
        (9, "y = Pad<pads = [0, 0, 1, 0, 0, 0, -1, 2], value = 3.0>(x)"),
        (9, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect">(x)'),
        (9, "y = Clip<min = -0.5>(x)"),
        (9, "y = Dropout<ratio = 0.5>(x)"),
        (9, "y = LogSoftmax(x)"),
        (9, "y = BatchNormalization<epsilon = 0.1>(x, v, v, v, v)"),
        (11, "a, y = Split<axis = 1, split = [1, 1]>(x)"),
        (11, "a = Unsqueeze<axes = [0, -1]>(x)\n y = Squeeze<axes = [0, 5]>(a)"),
        (12, "y = ReduceSum<axes = [-1]>(x)"),
        (13, "y = ReduceSum<noop_with_empty_axes = 1>(x)"),
        (17, "y = ReduceMean<axes = [0, 2]>(x)"),
        (18, "a, y = Split<axis = 2, num_outputs = 2>(x)"),
        (18, "y = Mish(x)"),
        (11, 'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w, v)'),
        (11, 'y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)'),
        (11, "y = ConvTranspose<strides = [2, 3], output_padding = [1, 0], group = 2>(x, w)"),
        (12, 'y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3, 2], strides = [2, 2]>(x)'),
        (22, "y = MaxPool<kernel_shape = [3, 3], strides = [3, 2], pads = [0, 2, 1, 0], "
             "ceil_mode = 1>(x)"),
        (22, "y = AveragePool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 0, 1], "
             "ceil_mode = 1, count_include_pad = 1>(x)"),
        (19, "y = AveragePool<kernel_shape = [2, 2], dilations = [2, 1], pads = [1, 1, 1, 0]>(x)"),
    ],
)  # fmt: skip
def test_ops_on_images_of_any_size(path, opset, nodes):
    text = f"(float[n, 2, height, width] x) => (float[p, q, r, s] y) {{ {nodes} }}"
    model = model_of(text, opset, w=floats(2, 2, 3, 3), v=np.float32([0.5, 2]))
    feeds = [{"x": floats(2, 2, 5, 6)}, {"x": floats(1, 2, 8, 7)}]
    assert_agrees(og.Executor(), imported(model, path), model, *feeds)


def test_local_functions_take_attributes_and_nest(exe, path):
    model = model_of("""(float[n] x) => (float[n] y) { y = local.Twice<slope = 0.25>(x) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice<slope>(a) => (c) {
            b = local.Leak<alpha: float = @slope>(a)
            c = local.Leak(b)
        }
        <domain: "local", opset_import: ["": 21]>
        Leak<alpha: float = 3.0>(a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }
    """)
    assert exe.run(imported(model, path), {"x": [-4, 2]}, ["y"])[0].tolist() == [-3, 2]


def test_sequences_of_a_fixed_length(exe, path):
    model = model_of("""(float[n, 5] x) => (float[n, k] y, float[] stacked, int64 count) {
        parts = SplitToSequence<axis = 1>(x, two)
        last = SequenceAt(parts, back)
        more = SequenceInsert(parts, last, two)
        fewer = SequenceErase(more, zero)
        y = ConcatFromSequence<axis = 1>(fewer)
        columns = SplitToSequence<axis = -1, keepdims = 0>(x)
        stacked = ConcatFromSequence<axis = 0, new_axis = 1>(columns)
        count = SequenceLength(columns)
    }""", two=2, back=-1, zero=0)  # fmt: skip
    assert_agrees(exe, imported(model, path), model, {"x": floats(3, 5)})
