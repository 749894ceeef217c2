"""What ONNX's node cases leave out of the rarer ops: named dims, old opsets, and gradients."""

import numpy as np
import pytest
from onnx_texts import assert_agrees, floats, imported, model_of

import opgraph as og

REFERENCE = og.Executor(compile=False)  # The node suite runs these converters compiled.
IMAGE = "(float[n, 2, h, w] x) => (float[a, b, c, d] y)"
IMAGES = [{"x": floats(1, 2, 5, 7)}, {"x": floats(2, 2, 10, 4)}]


@pytest.fixture
def agrees(tmp_path):
    def check(text, *feeds, opset=21, exe=REFERENCE, **initializers):
        model = model_of(text, opset, **initializers)
        program = imported(model, tmp_path / "m.onnx")
        assert_agrees(exe, program, model, *feeds)
        return program

    return check


def scales(*factors):
    return np.array([1, 1, *factors], np.float32)


@pytest.mark.parametrize(
    "transform",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_with_named_dims(agrees, mode, transform):
    op = f'Resize<mode = "{mode}", coordinate_transformation_mode = "{transform}">'
    agrees(f'{IMAGE} {{ y = {op}(x, "", by) }}', *IMAGES, by=scales(0.7, 2))
    agrees(f'{IMAGE} {{ y = {op[:-1]}, axes = [2, 3]>(x, "", "", to) }}', *IMAGES, to=[1, 8])


@pytest.mark.parametrize(
    "options",
    [
        'mode = "linear", antialias = 1',
        'mode = "cubic", antialias = 1, exclude_outside = 1, cubic_coeff_a = -0.5',
        'nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"',
        'mode = "linear", keep_aspect_ratio_policy = "not_larger"',
        'mode = "linear", keep_aspect_ratio_policy = "not_smaller"',
    ],
)
def test_resize_to_sizes_that_are_fed(agrees, options):
    text = f"""(float[n, 2, h, w] x, int64[2] to) => (float[a, b, c, d] y) {{
        y = Resize<axes = [2, 3], {options}>(x, "", "", to) }}"""
    agrees(text, {**IMAGES[0], "to": [15, 21]}, {**IMAGES[1], "to": [5, 2]})


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_resizes_by_fixed_and_fed_scales(agrees, op, opset, mode):
    body = f'{{ y = {op}<mode = "{mode}">(x, by) }}'
    by = scales(2, 1.5 if op == "Upsample" else 0.6)
    agrees(f"{IMAGE} {body}", *IMAGES, opset=opset, by=by)
    fed = IMAGE.replace(" x)", " x, float[4] by)")
    agrees(f"{fed} {body}", *({**feed, "by": by} for feed in IMAGES), opset=opset)


@pytest.mark.parametrize("scale", [2.1, 0.7, 1 / 3, 1.3, 4.7, 0.123456])
def test_a_scale_counts_as_written(agrees, scale):
    feeds = [{"x": floats(1, 1, 2, length)} for length in (10, 30, 90, 170)]
    for length, fitting in (("w", feeds), (30, feeds[1:2]), (90, feeds[2:3])):
        text = f'(float[1, 1, 2, {length}] x) => (float[a, b, c, d] y) {{ y = Resize(x, "", by) }}'
        agrees(text, *fitting, by=scales(1, scale))


@pytest.mark.parametrize("options", ["", ', auto_pad = "SAME_UPPER"', ", output_padding = [1, 0]"])
def test_conv_transpose_to_a_shape_from_named_lengths(agrees, exe, options):
    op = f"ConvTranspose<strides = [2, 2], output_shape = [10, 8]{options}>"
    feeds = ({"x": floats(1, 2, *size)} for size in ((5, 4), (7, 5), (4, 3)))
    weights = {"k": floats(2, 3, 3, 3), "bias": floats(3)}
    agrees(f"{IMAGE} {{ y = {op}(x, k, bias) }}", *feeds, exe=exe, **weights)


def test_an_average_pool_whose_divisor_is_disputed_is_refused(agrees):
    options = "kernel_shape = [2, 3], dilations = [2, 2], strides = [3, 2], pads = [1, 1, 0, 1]"
    op = f"AveragePool<{options}, ceil_mode = 1, count_include_pad = 1>"
    with pytest.raises(og.FileError, match="disagree on the divisor"):
        agrees(f"{IMAGE} {{ y = {op}(x) }}", *IMAGES)


def test_an_inverse_dft_to_complex_values(agrees):
    text = "(float[1, n, k] x) => (float[1, n, 2] y) { y = DFT<inverse = 1>(x) }"
    for parts in (1, 2):
        agrees(text.replace("k", str(parts)), {"x": floats(1, 6, parts)})


def test_a_whole_scale_only_repeats(agrees, exe):
    program = agrees(f'{IMAGE} {{ y = Resize(x, "", by) }}', *IMAGES, exe=exe, by=scales(2, 3))
    assert {op.type for op in program.global_block().ops} == {"repeat_interleave"}
    assert str(program.var("y").type) == "float32[n, 2, 2*h, 3*w]"


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(agrees, mode, padding, corners):
    text = f"""(float[n, 2, h, w] x, float[n, 3, k, 2] grid) => (float[a, b, c, d] y) {{
        y = GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}>
            (x, grid) }}"""
    agrees(text, *({**feed, "grid": floats(len(feed["x"]), 3, 4, 2)} for feed in IMAGES))


@pytest.mark.parametrize("options", ['mode = "avg"', 'mode = "max"', "sampling_ratio = 2"])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(agrees, options, opset):
    text = f"""(float[n, 2, h, w] x, float[k, 4] rois, int64[k] of) => (float[a, b, c, d] y) {{
        y = RoiAlign<output_height = 2, output_width = 3, {options}>(x, rois, of) }}"""
    rois = np.array([[0, 0, 4, 9.5], [1.2, 3, 1.5, 4], [-3, 6, 7, 14]], np.float32)
    agrees(text, {**IMAGES[1], "rois": rois, "of": [1, 0, 1]}, opset=opset)


def test_suppression_of_many_boxes_and_of_none(agrees, exe):
    text = """(float[n, k, 4] boxes, float[n, 3, k] scores) => (int64[m, 3] y)
        <int64 most = {6}, float overlap = {0.1}, float least = {-0.5}> {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    feeds = ({"boxes": floats(2, k, 4), "scores": floats(2, 3, k)} for k in (20, 1, 0))
    agrees(text, *feeds, exe=exe)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = DepthToSpace<blocksize = 2>(x)", 9),
        ('y = DepthToSpace<blocksize = 2, mode = "CRD">(x)', 13),
        ("y = SpaceToDepth<blocksize = 2>(x)", 13),
        ("y = Hardmax<axis = 2>(x)", 11),
        ("y = Hardmax<axis = 2>(x)", 13),
        ("y, z = TopK<axis = 2, k = 2>(x)", 9),
        ("y = CumSum<exclusive = 1, reverse = 1>(x, last)", 11),
        ("y = LRN<size = 3, alpha = 0.5>(x)", 13),
        ("y = LpPool<kernel_shape = [2, 3], pads = [1, 0, 0, 1], p = 3>(x)", 18),
        ("y = InstanceNormalization(x, four, four)", 9),
        ("y = GroupNormalization<num_groups = 2>(x, two, two)", 18),
        ("y = GroupNormalization<num_groups = 2>(x, four, four)", 21),
        ("y = LogSoftmax<axis = 1>(x)", 13),
        ("e = Exp(x) s = ReduceSum<axes = [1, 3]>(e) y = Log(s)", 11),
    ],
)
def test_an_op_on_images_of_any_size(agrees, body, opset):
    text = f"(float[n, 4, h, w] x) => (float[a, b, c, d] y) {{ {body} }}"
    feeds = {"x": floats(1, 4, 2, 6)}, {"x": floats(2, 4, 4, 4)}
    agrees(text, *feeds, opset=opset, last=-1, two=floats(2), four=floats(4))


def test_unique_rows_and_determinants_of_any_size(agrees, exe):
    text = """(float[n, k, k] x) => (float[a, k, k] y, int64[a] i, int64[n] j, int64[a] c,
        float[n] d) { y, i, j, c = Unique<axis = 0>(x) d = Det(x) }"""
    singular = np.array([[[0, 1], [0, 2]], [[0, 1], [3, 0]]], np.float32)
    agrees(text, {"x": floats(3, 4, 4)[[2, 0, 2, 1]]}, {"x": singular}, exe=exe)


def test_a_dynamically_quantized_layer(agrees, exe):
    text = """(float[n, 600] x) => (int32[n, 5] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, weight, zero, zeros) }"""
    weight = np.random.default_rng(0).integers(0, 256, (600, 5), np.uint8)
    agrees(text, {"x": abs(floats(3, 600))}, exe=exe, weight=weight, zeros=weight[0])


@pytest.mark.parametrize(
    "body",
    [
        'y = Resize<mode = "cubic", antialias = 1>(x, "", by)',
        'y = GridSample<mode = "cubic", padding_mode = "reflection">(x, x)',
        "y = GridSample(x, x)",
        "y = LogSoftmax(x)",
        "e = Exp(x) s = ReduceSum(e) y = Log(s)",
        "y = Det(x)",
    ],
)
def test_gradients_match_finite_differences(tmp_path, body):
    model = model_of(f"(double[1, 3, 2, 2] x) => (double y) {{ {body} }}", by=scales(1.5, 0.5))
    with og.program_guard(program := imported(model, tmp_path / "m.onnx")):
        y = program.var("y")
        loss = og.sum(y * floats(*y.shape))
        (gradient,) = og.gradients(loss, [program.var("x")])
    x = floats(1, 3, 2, 2).astype(np.float64)
    step = 1e-6 * floats(12).astype(np.float64).reshape(x.shape)
    above, below = (REFERENCE.run(program, {"x": x + d}, [loss])[0] for d in (step, -step))
    (found,) = REFERENCE.run(program, {"x": x}, [gradient])
    np.testing.assert_allclose(np.sum(found * step), (above - below) / 2, 1e-6)


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomUniformLike<low = 2.0, high = 5.0>(p)", 3.5, 0.75**0.5),
        ("y = RandomNormal<shape = [1, 8000], mean = 1.0, scale = 2.0>()", 1, 2),
        ("y = Bernoulli(p)", 0.2, 0.4),
        ("y = Multinomial<sample_size = 8000>(logits)", 0.8, 0.4),
    ],
)
def test_draws_have_their_distribution(tmp_path, body, mean, deviation):
    given = {"p": np.full((1, 8000), 0.2, np.float32), "logits": np.log([[1.0, 4.0]])}
    program = imported(model_of(f"() => (y) {{ {body} }}", **given), tmp_path / "m.onnx")
    (y,), (again,) = (REFERENCE.run(program, {}, ["y"]) for _ in range(2))
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.05 * deviation)
    assert y.shape == (1, 8000)
    assert not np.array_equal(y, again)


@pytest.mark.parametrize("index", [[0, 3], [1, -4], [2, 0]])
def test_scatter_nd_checks_each_axis(exe, tmp_path, index):
    model = model_of("""(float[2, 3] x, int64[2] at, float new) => (float[2, 3] y) {
        y = ScatterND(x, at, new) }""")
    program = imported(model, tmp_path / "m.onnx")
    with pytest.raises(og.RunError, match="is out of range for axis"):
        exe.run(program, {"x": floats(2, 3), "at": index, "new": 1}, ["y"])


@pytest.mark.parametrize(
    ("dtype", "node", "x"),
    [
        ("float", "Sign", np.float32([[[np.nan], [-2], [0]]])),
        ("int64", "Sign", np.int64([[[3], [-2], [0]]])),
        ("int64", "Shrink<lambd = 1.5, bias = 1.5>", np.int64([[[-3], [1], [4]]])),
        ("float", "Shrink<lambd = -1.0, bias = 0.5>", np.float32([[[-3], [0], [4]]])),
    ],
)
def test_nan_and_integers_in_elementwise_ops(agrees, dtype, node, x):
    agrees(f"({dtype}[1, 3, 1] x) => ({dtype}[1, 3, 1] y) {{ y = {node}(x) }}", {"x": x})


def test_instance_norm_takes_a_single_pixel(agrees):
    feeds = *IMAGES, {"x": floats(2, 2, 1, 1)}
    agrees(IMAGE + "{ y = InstanceNormalization(x, v, v) }", *feeds, v=np.float32([0.5, 2]))


def test_a_fed_scale_of_1_leaves_its_axis_alone(agrees):
    options = 'mode = "linear", coordinate_transformation_mode = "tf_half_pixel_for_nn"'
    text = f"""(float[1, 2, 5, 7] x, float[4] s) => (float[a, b, c, d] y) {{
        y = Resize<{options}>(x, r, s)
    }}"""
    agrees(text, IMAGES[0] | {"s": scales(2, 3)}, opset=11, r=np.float32([]))


@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("MaxPool<{}>(x)", [1]),
        ("AveragePool<{}>(x)", [1]),
        ("Conv<{}>(x, w)", [1]),
        ("ConvTranspose<{}>(x, w)", [1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0, 4, 0, 0, 0]),
    ],
)
def test_same_padding_is_never_negative_at_the_front(tmp_path, node, expected, side):
    node = node.format(f'kernel_shape = [1], strides = [4], auto_pad = "{side}"')
    text = f"(float[1, 1, n] x) => (float[1, 1, m] y) {{ y = {node} }}"
    program = imported(model_of(text, w=np.float32([[[1]]])), tmp_path / "m.onnx")
    assert REFERENCE.run(program, {"x": [[[1, 2, 3, 4]]]}, ["y"])[0].tolist() == [[expected]]
