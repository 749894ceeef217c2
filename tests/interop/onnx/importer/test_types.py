"""Imported ops on operands of mixed types, on halves that overflow, and on large integers."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_texts import assert_agrees, floats, imported, model_of

import opgraph as og

REFERENCE = og.Executor(compile=False)
half, single, double = np.float16, np.float32, np.float64


@pytest.fixture
def run(tmp_path):
    def result(body, opset=24, fixed=(), exe=REFERENCE, **inputs):
        """`y` of a graph. The `fixed` inputs are initializers."""
        model = model_of(f"() => (y) {{ {body} }}", opset, **{k: inputs.pop(k) for k in fixed})
        for name, x in inputs.items():
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, code, x.shape))
        return exe.run(imported(model, tmp_path / "m.onnx"), inputs, ["y"])[0]

    return result


def assert_rounds(found, exact, dtype):
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype(double), exact, 4 * np.finfo(dtype).eps)


def test_batch_norm_has_three_types(run, exe):
    body = "y = BatchNormalization(x, w, b, m, v)"
    affine = {"w": single([1e5]), "b": single([0])}
    y = run(body, exe=exe, x=half([[300], [-600]]), m=single([0]), v=single([9e14]), **affine)
    assert_rounds(y, [[1], [-2]], half)
    y = run(body, x=single([[1e8]]), m=double([1e8 - 1]), v=double([1e10]), **affine)
    assert_rounds(y, [[1]], single)
    body = "z, m2, y = BatchNormalization<training_mode = 1, momentum = 0.5>(x, w, b, m, v)"
    y = run(body, x=half([[1000], [-1000]]), m=single([0]), v=single([0]), **affine)
    assert_rounds(y, [5e5], single)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = LpNormalization(x)", 0.5),
        ("y = LpNormalization<p = 1>(x)", 0.25),
        ("y = Mean(x, x, x)", 4e4),
        ("n = Neg(x) y = Sum(x, x, n)", 4e4),
        ("y = ReduceLogSum(x)", np.log(16e4)),
        ("y = AveragePool<kernel_shape = [3], pads = [0, 1]>(x)", 4e4),
        ("m = Flatten(x) y = Gemm<transB = 1, alpha = 1e-9>(m, m)", 6.4),
        ("y = HardSigmoid<alpha = 1e-7, beta = 0.0>(x)", 4e-3),
        ('y = Einsum<equation = "abc,abc,abc,abc->abc">(x, x, tiny, tiny)', 4e4**2 / 2**28),
        ("n = Neg(x) y = Celu<alpha = 1e5>(n)", 1e5 * np.expm1(-0.4)),
        ("y = RMSNormalization(x, tiny)", 2**-14),
    ],
)
def test_halves_do_not_overflow_on_the_way(run, body, expected):
    x = np.full((1, 1, 4), 4e4, half)
    assert_rounds(run(body, 28, x=x, tiny=np.full_like(x, 2**-14)), expected, half)


def test_half_losses_ranges_and_moments(run):
    body = "y = NegativeLogLikelihoodLoss(x, ids)"
    assert_rounds(run(body, x=np.full((9000, 2), -9, half), ids=np.zeros(9000, int)), 9, half)
    bounds = {"a": half(-6e4), "b": half(6e4), "c": half(4e4)}
    assert_rounds(run("y = Range(a, b, c)", 27, **bounds), [-6e4, -2e4, 2e4], half)
    body = "y = MeanVarianceNormalization<axes = [0]>(x)"
    assert_rounds(run(body, 13, x=half([1000, 1002])), [-1, 1], half)


def test_a_half_softmax_may_have_a_sum_that_no_half_holds(run):
    assert (run("y = Softmax(x)", x=half(np.zeros((1, 2**17)))) == 2**-17).all()


def test_a_spelled_out_log_sum_exp_does_not_overflow(run):
    assert run("e = Exp(x) s = ReduceSum(e) y = Log(s)", x=single([100, 0])) == 100


@pytest.mark.parametrize("fixed", [(), ["e"]])
@pytest.mark.parametrize(
    ("x", "e", "expected"),
    [
        (single([-1]), np.int64(2**24 + 1), -1),
        (half([-1]), np.int32(2**24 + 1), -1),
        (np.int32([0]), np.int64(2**32), 0),
        (np.int64([3]), np.int8(39), 3**39),
        (single([2**100]), double(1 + 5e-8), single(2 ** (100 + 5e-6))),
    ],
)
def test_an_exponent_keeps_its_digits(run, x, e, expected, fixed):
    y = run("y = Pow(x, e)", fixed=fixed, x=x, e=e)
    np.testing.assert_array_equal(y, np.array([expected], x.dtype), strict=True)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = ReduceMean(x)", 2**62 + 2),
        ("n = Neg(x) y = ReduceMean(n)", -(2**62) - 2),
        ("y = Gemm<alpha = -1.0>(x, first)", -(2**62) - 1),
        ("s = Shrink<bias = 2.0>(x) y = MatMul(s, first)", 2**62 - 1),
    ],
)
def test_large_integers_stay_exact(run, body, expected):
    assert run(body, x=2**62 + np.int64([[1, 4]]), first=np.int64([[1], [0]])).item() == expected


def test_doubles_do_not_pass_through_float32(run):
    window = run("y = HannWindow<output_datatype = 11, periodic = 0>(n)", n=np.int64(8))
    np.testing.assert_allclose(window, np.hanning(8), 0, 1e-15)
    theta, size = double([[[1, 0, 0.1], [0, 1, 0]]]), np.int64([1, 1, 1, 3])
    grid = run("y = AffineGrid(theta, size)", fixed=["size"], theta=theta, size=size)
    assert_rounds(grid[0, 0, :, 0], [0.1 - 2 / 3, 0.1, 0.1 + 2 / 3], double)
    body = "y = GroupNormalization<num_groups = 1, epsilon = 0.0, stash_type = 11>(x, w, b)"
    y = run(body, x=single([[[2**24 - 1, 2**24]]]), w=single([1]), b=single([0]))
    assert_rounds(y, [[[-1, 1]]], single)


@pytest.mark.parametrize(("keys", "values"), [(double, double), (half, single)])
def test_attention_has_two_types(run, keys, values):
    q, v = floats(1, 1, 4, 3).astype(keys), abs(floats(1, 1, 4, 2)).astype(values)
    weights = np.exp(double(q) @ double(q).mT / 3**0.5)
    exact = weights / weights.sum(-1, keepdims=True) @ v
    assert_rounds(run("y = Attention(q, q, v)", q=q, v=v), exact, keys)


def test_dropout_scales_in_the_wider_type(run):
    y = run("y = Dropout(x, r, on)", x=np.ones(50), r=half(0.3), on=np.bool(True))
    assert_rounds(np.unique(y), [0, 1 / (1 - float(half(0.3)))], double)


@pytest.mark.parametrize("dtype", ["float", "int64"])
@pytest.mark.parametrize("op", ["Mean", "Sum", "Prod", "L1", "L2", "SumSquare"])
def test_a_reduction_of_nothing(tmp_path, op, dtype):
    model = model_of(f"({dtype}[n, 2] x) => ({dtype}[1, 2] y) {{ y = Reduce{op}(x, a) }}", a=[0])
    x = np.array([[3, 0], [4, -2]], single if dtype == "float" else dtype)
    assert_agrees(REFERENCE, imported(model, tmp_path / "m.onnx"), model, {"x": x[:0]}, {"x": x})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_resize_of_integers(run, exe, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max

    def resized(options, x, scale=2):
        body = f'y = Resize<{options}>(x, "", s)'
        y = run(body, exe=exe, fixed=["s"], x=np.array(x, dtype), s=single([scale]))
        assert y.dtype == dtype
        return y.tolist()

    assert resized('mode = "nearest"', [low, high]) == [low, low, high, high]
    assert resized('mode = "linear"', [0, 5]) == [0, 1, 3, 5]
    assert resized('mode = "linear"', [high] * 10, 1.7) == [high] * 17
    assert resized('mode = "linear", antialias = 1', [0, 5]) == [0, 1, 4, 5]
    assert resized('mode = "cubic"', [low, high])[::3] == [low, high]


def test_grid_sample_of_integers(run):
    x, grid = np.uint8([[[[10, 255]]]]), single([[[[0, 0], [1, 0]]]])
    y = run("y = GridSample<align_corners = 1>(x, grid)", x=x, grid=grid)
    np.testing.assert_array_equal(y, np.uint8([[[[132, 255]]]]), strict=True)


def test_attributes_of_tools_are_ignored(tmp_path):
    model = model_of("(float[2] x) => (y) { c = Constant<value_float = 2.0>() y = Mul(x, c) }")
    for node in model.graph.node:
        node.attribute.insert(0, helper.make_attribute("__origin", "layer 3"))
        onnx.checker.check_node(node)
    program = imported(model, tmp_path / "m.onnx")
    assert REFERENCE.run(program, {"x": [1, 2]}, ["y"])[0].tolist() == [2, 4]
