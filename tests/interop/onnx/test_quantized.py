"""Models that onnxruntime has quantized, held to onnxruntime, and ours on their way there."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from fused_nodes import Case, Fed
from onnx import TensorProto, helper
from onnx_texts import floats, imported, model_of
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from op_table import integers
from verifying import plans_of

import opgraph as og
from opgraph import nn
from opgraph.compiler.ir.loops import Contraction, all_steps

NETWORK = """(float[n, 32, 6, 6] x) => (float[n, 10] y) {
    first = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    bent = LeakyRelu(first)
    gate = Sigmoid(x)
    gated = Mul(bent, gate)
    sum = Add(gated, x)
    small = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(sum)
    high = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(sum)
    both = Concat<axis = 1>(small, high)
    mean = GlobalAveragePool(both)
    flat = Flatten(mean)
    hidden = MatMul(flat, w2)
    logits = Gemm<transB = 1>(hidden, w3, b3)
    y = Softmax(logits)
}"""
SHAPES = {"w1": (32, 32, 3, 3), "b1": (32,), "w2": (64, 32), "w3": (10, 32), "b3": (10,)}
FEED = {"x": floats(5, 32, 6, 6)}


def static(**options):
    def write(*paths):
        reader = SimpleNamespace(get_next=iter([FEED, None]).__next__)
        quantization.quantize_static(*paths, reader, **options)

    return write


WAYS = {
    "QDQ": static(per_channel=True),
    "QDQ, 4 bits": static(per_channel=True, weight_type=QuantType.QInt4),
    "QDQ of com.microsoft": static(extra_options={"UseQDQContribOps": True}),
    "QLinear": static(quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8),
    "dynamic": lambda *paths: quantization.quantize_dynamic(*paths, per_channel=True),
    "dynamic, unsigned": lambda *paths: quantization.quantize_dynamic(
        *paths, weight_type=QuantType.QUInt8
    ),
}


def in_onnxruntime(model, feed):
    """As the model is written, and without the saturation of its quickest kernels."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options).run(None, feed)


def products(program):
    (plan,) = plans_of(program)
    return [x.microkernel for x in all_steps(plan.loops.steps) if isinstance(x, Contraction)]


@pytest.mark.parametrize("way", WAYS)
def test_a_quantized_network_multiplies_integers(tmp_path, way):
    weights = {name: floats(*shape) / 8 for name, shape in SHAPES.items()}
    for name in weights:  # onnxruntime's quickest kernels saturate where weights are large.
        weights[name] *= np.arange(weights[name].size).reshape(SHAPES[name]) % 7 == 0
    onnx.save(model_of(NETWORK, **weights), wide := tmp_path / "wide.onnx")
    WAYS[way](wide, path := tmp_path / "small.onnx")
    (found,) = og.Executor().run(program := og.from_onnx(path), FEED, ["y"])
    np.testing.assert_allclose(found, in_onnxruntime(path, FEED)[0], atol=1.01 / 255)
    assert [x.sums for x in products(program)] == ["int32"] * 3


def test_an_lstm_and_a_table(tmp_path):
    text = """(int64[t, n] x) => (float[t, 2, n, 32] y) {
        words = Gather(table, x)
        y = LSTM<hidden_size = 32, direction = "bidirectional">(words, w, r)
    }"""
    weights = {"table": floats(50, 40), "w": floats(2, 128, 40) / 8, "r": floats(2, 128, 32) / 8}
    onnx.save(model_of(text, **weights), wide := tmp_path / "wide.onnx")
    quantization.quantize_dynamic(wide, small := tmp_path / "small.onnx", per_channel=True)
    feed = {"x": integers(0, 50, 4, 3)}
    for program in og.from_onnx(small), og.quantize(og.from_onnx(wide)):
        assert program.parameters() == []
        found = og.Executor().run(program, feed, ["y"])
        np.testing.assert_allclose(found, in_onnxruntime(wide, feed), atol=0.02)
        assert [x.b for x in products(program)] == ["int8"] * 4


def codes(*shape, dtype="uint8"):
    low, high = (0, 256) if dtype == "uint8" else (-60, 60)
    return integers(low, high, *shape, dtype=dtype)


def nbits(*more, bits=4, block=32):
    blocks = -(-72 // block)
    inputs = Fed("b s 72"), codes(20, blocks, block * bits // 8), floats(20 * blocks) / 64
    return Case("MatMulNBits", *inputs, *more, K=72, N=20, bits=bits, block_size=block)


X, SCALE, ZERO = Fed("b s 8", codes(2, 3, 8), "uint8"), np.array(0.01), np.array(100, "uint8")
IDS, WEIGHT, SCALES = (
    Fed("b s", [[1, 4, 2], [0, 3, -1]]),
    codes(8, 24, dtype="int8"),
    floats(24) / 64,
)
NODES = {
    "nbits": nbits(),
    "nbits_zeros_and_bias": nbits(codes(20 * 3), None, floats(20), block=16),
    "nbits_float_zeros": nbits(floats(20, 3) + 8),
    "nbits_of_8": nbits(bits=8, block=64),
    "gather": Case("GatherBlockQuantized", codes(5, 24), IDS, floats(5, 3), block_size=16),
    "gather_zeros": Case(
        "GatherBlockQuantized", codes(5, 24), IDS, floats(5, 3), codes(5, 2), block_size=16
    ),
    "dynamic_matmul": Case("DynamicQuantizeMatMul", Fed("b s 8"), WEIGHT, SCALES, None, floats(24)),
    "integer_to_float": Case(
        "MatMulIntegerToFloat", X, codes(8, 24), SCALE, SCALES, ZERO, codes(24)
    ),
    "gemm_to_float": Case(
        *("QGemm", Fed("8 b", codes(8, 2), "uint8"), SCALE, ZERO, WEIGHT, SCALES),
        *(np.zeros(24, "int8"), integers(-99, 99, 24, dtype="int32")),
        transA=1,
        alpha=0.5,
    ),
    "attention": Case("QAttention", X, WEIGHT, floats(24), SCALE, SCALES, None, ZERO, num_heads=2),
    "embeddings": Case(
        *("QEmbedLayerNormalization", Fed("b s", [[1, 4, 2], [0, 3, 3]]), None),
        *(codes(5, 8), codes(6, 8), None, codes(8), codes(8)[::-1], None),
        *(SCALE, SCALE, None, SCALE, SCALE, ZERO, ZERO, None, ZERO, ZERO),
        outputs="y lengths",
    ),
}


@pytest.mark.parametrize("case", NODES.values(), ids=NODES)
def test_a_node_of_com_microsoft(case, tmp_path, exe):
    model, feed = case.build()
    (found,) = exe.run(imported(model, tmp_path / "m.onnx"), feed, ["y"])
    np.testing.assert_allclose(found, case.expected()[0], 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(("kind", "columns"), [(TensorProto.INT4, 18), (TensorProto.UINT4, 17)])
def test_weights_of_four_bits_in_blocks(tmp_path, kind, columns, raw):
    text = """(float[n, 39] x) => (float[n, m] y, float[n, 39] rounded) {
        weight = DequantizeLinear<axis = 0, block_size = 16>(codes, scales)
        y = MatMul(x, weight)
        small = QuantizeLinear(x, step, zero)
        rounded = DequantizeLinear(small, step, zero)
    }"""
    model = model_of(text, scales=floats(3, columns), step=np.float32(0.1))
    values = integers(0, 16, 39, columns) - 8 * (kind == TensorProto.INT4)
    tensor = helper.make_tensor("codes", kind, values.shape, values)
    tensor = (
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), "codes") if raw else tensor
    )
    model.graph.initializer.extend([tensor, helper.make_tensor("zero", kind, [], [3])])
    program, feed = imported(model, tmp_path / "m.onnx"), {"x": floats(4, 39)}
    found = og.Executor().run(program, feed, ["y", "rounded"])
    for ours, theirs in zip(found, in_onnxruntime(tmp_path / "m.onnx", feed), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5)
    assert [x.nibbles for x in products(program)] == [kind == TensorProto.INT4]


def test_four_bits_are_only_for_codes(tmp_path):
    model = model_of("(float[1] x) => (float[1] y) { y = CastLike(x, codes) }")
    model.graph.initializer.append(helper.make_tensor("codes", TensorProto.INT4, [1], [3]))
    with pytest.raises(og.FileError, match="int4 is not supported"):
        imported(model, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("options", "kind", "count"),
    [
        (("int8",), "DequantizeLinear", 3),
        (("int8", "int8"), "MatMulInteger", 2),
        (("int8", "int8", [FEED]), "QuantizeLinear", 3),
        (("int4",), "MatMulNBits", 2),
        (("float16",), "Cast", 3),
    ],
)
def test_ours_export_and_come_back(program, tmp_path, options, kind, count):
    images = og.relu(nn.Conv2d(32, 40, 3)(og.data("x", ["n", 32, 6, 6])))
    nn.Linear(64, 64)(og.mean(images, [2, 3]) @ og.create_parameter([40, 64])).named("y")
    og.to_onnx(small := og.quantize(program, *options), path := tmp_path / "m.onnx", ["y"])
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert [x.op_type for x in model.graph.node].count(kind) == count
    assert path.stat().st_size < 0.6 * 4 * (32 * 40 * 9 + 40 * 64 + 64 * 64)
    back = og.from_onnx(path)
    expected, found = (og.Executor().run(x, FEED, ["y"]) for x in (small, back))
    optimized = onnxruntime.InferenceSession(path).run(None, FEED)
    np.testing.assert_allclose([found, in_onnxruntime(path, FEED)], [expected] * 2, atol=1e-5)
    np.testing.assert_allclose(optimized, expected, atol=2e-3)  # It rounds a bias too.
    assert [x.bits for x in products(back)][1:] == [x.bits for x in products(small)][1:]


def test_a_weight_that_is_used_both_ways_exports(program, tmp_path):
    weight, feed = og.create_parameter([32, 32]), {"x": floats(3, 32)}
    (og.linear(og.data("x", [3, 32]), weight) @ weight).named("y")
    og.to_onnx(small := og.quantize(program, "int8", "int8", [feed]), tmp_path / "m.onnx", ["y"])
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feed)
    np.testing.assert_allclose(found, og.Executor().run(small, feed, ["y"]), atol=1e-5)
