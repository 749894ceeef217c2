"""Ops in the forms that they had before opset 9, and those that the standard dropped."""

import numpy as np
import pytest
from onnx_texts import assert_agrees, floats, imported, model_of

import opgraph as og

REFERENCE = og.Executor(compile=False)
X, CHANNELS, IMAGE = floats(2, 3, 4, 5), abs(floats(3)), abs(floats(3, 4, 5))


def of_images(body, opset):
    text = f"(float[n, 3, 4, 5] x) => (float[a, b, c, d] y) {{ {body} }}"
    return model_of(text, opset, v=CHANNELS, image=IMAGE, m=floats(5, 2), one=[1], two=[2])


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize(
    "body",
    [
        "y = Upsample<scales = [1.0, 1.0, 2.0, 2.1]>(x)",
        'y = Upsample<mode = "linear", scales = [1.0, 1.0, 1.5, 2.0]>(x)',
        "y = BatchNormalization(x, v, v, v, v)",
        "y = BatchNormalization<spatial = 0>(x, image, image, image, image)",
        "g = Greater(x, image) y = Cast<to = 1>(g)",
        "p = PRelu(x, image) y = MatMul(p, m)",
        "p = MaxPool<kernel_shape = [2, 2]>(x) d = Dropout(p) y = Max(p, d)",
        "y = ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(x)",
        "y = Affine<alpha = 2.0, beta = 0.5>(x)",
        "y = Scale<scale = 3.0>(x)",
        "y = ScaledTanh<alpha = 2.0, beta = 0.5>(x)",
        "y = ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)",
        "y = ThresholdedRelu<alpha = 0.5>(x)",
        "y = MeanVarianceNormalization(x)",
        "y = MeanVarianceNormalization<across_channels = 1, normalize_variance = 0>(x)",
        "y = Crop<border = [1, 0, 2, 1]>(x)",
        "y = Crop<border = [1, 2, 0, 0], scale = [2, 3]>(x)",
        "y = DynamicSlice(x, one, two, two)",
    ],
)
def test_an_op_agrees_with_onnxruntime(tmp_path, body, opset):
    model = of_images(body, opset)
    assert_agrees(REFERENCE, imported(model, tmp_path / "m.onnx"), model, {"x": X})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Sub<broadcast = 1, axis = 1>(x, v)", X - CHANNELS[:, None, None]),
        ("y = Pow<broadcast = 1, axis = 0>(image, v)", IMAGE ** CHANNELS[:, None, None]),
        ("y = Mul<broadcast = 1>(x, image)", X * IMAGE),
        ("y = PRelu(x, v)", np.where(X > 0, X, X * CHANNELS[:, None, None])),
        ("y = Dropout<is_test = 1>(x)", X),
        ("z, a, b, y, d = BatchNormalization(x, v, v, v, v)", X.mean((0, 2, 3))),
        ("y = Clip<min = 0.0>(x)", np.maximum(X, 0)),
        ("y = AveragePool<kernel_shape = [4, 5]>(x)", X.mean((2, 3), keepdims=True)),
    ],
)
@pytest.mark.parametrize("opset", [1, 6])
def test_forms_that_onnxruntime_lacks(tmp_path, body, expected, opset):
    program = imported(of_images(body, opset), tmp_path / "m.onnx")
    np.testing.assert_allclose(REFERENCE.run(program, {"x": X}, ["y"])[0], expected, 1e-5, 1e-6)


def test_a_scan_of_a_batch_with_lengths_and_directions(exe, tmp_path):
    text = """(int64[n] lengths, float[n, 2] first, float[n, t, 2] x)
        => (float[n, 2] last, float[n, t, 2] y) {
        last, y = Scan<num_scan_inputs = 2, directions = [0, 1],
            body = step (float[2] s, float[2] a, float[2] b) => (float[2] new, float[2] out) {
                scaled = Mul(s, a) new = Add(scaled, b) out = Neg(new) }>(lengths, first, x, x) }"""
    model, feed = model_of(text, 8), {"first": floats(3, 2), "x": floats(3, 4, 2)}
    program = imported(model, tmp_path / "m.onnx")
    assert_agrees(exe, program, model, {"lengths": [4, 1, 3], **feed})
