"""The ops that onnxruntime's optimizers leave in a model, held to onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from fused_nodes import Case, Fed
from numpy.testing import assert_allclose
from onnx_texts import assert_agrees, floats, imported, model_of

import opgraph as og

X, NARROW, IMAGES = Fed("b s 8"), Fed("b s 4"), Fed("b 4 total 6")
IDS = Fed("b s", [[1, 4, 2], [0, 3, 3]])
PADDED = Fed("b s", [[1, 1, 1], [1, 1, 0]])
SCORE_BIAS, PAST = Fed("1 2 s total"), Fed("b 2 past 4")
TABLES = np.cos(floats(9, 8) * 3), np.sin(floats(9, 8) * 3)
POSITIONS = Fed("b s", [[0, 1, 2], [7, 4, 5]], "int64")
ALL_NORM_OUTPUTS, WITH_CACHE = "y mean factor sum", "y keys values"


def attention(*inputs, **options):
    return Case("Attention", X, (8, 24), (24,), *inputs, num_heads=2, **options)


def multi_head(*inputs, **options):
    return Case("MultiHeadAttention", *inputs, num_heads=2, **options)


def grouped(last, total, *inputs, s=3, past=0, packed=False, **options):
    """`last` is each sample's seqlens_k. Without a `past` it has no cache as an input."""
    new = (Fed("b s 128"), None, None) if packed else (Fed("b s 64"), *[Fed("b s 32")] * 2)
    cache = [None if past is None else Fed("b 2 past 16")] * 2
    lengths = Fed("b", last), Fed("", total)
    options |= {"num_heads": 4, "kv_num_heads": 2, "outputs": WITH_CACHE}
    sizes = {"b": len(last), "s": s, "past": past, "total": total}
    return Case("GroupQueryAttention", *new, *cache, *lengths, *inputs, sizes=sizes, **options)


def fused_gemm(activation, **settings):
    settings = {f"activation_{name}": value for name, value in settings.items()}
    inputs = Fed("b 8"), (5, 8), (5,)
    return Case("FusedGemm", *inputs, transB=1, alpha=2.0, activation=activation, **settings)


def fused_conv(activation, *settings):
    options = {"activation_params": settings} if settings else {}
    return Case("FusedConv", IMAGES, (3, 4, 3, 3), (3,), activation=activation, **options)


CASES = {
    "gelu": Case("Gelu", X),
    "bias_gelu": Case("BiasGelu", X, (8,)),
    "fast_gelu": Case("FastGelu", X),
    "fast_gelu_bias": Case("FastGelu", X, (8,)),
    "quick_gelu": Case("QuickGelu", X),
    "quick_gelu_as_silu": Case("QuickGelu", X, alpha=1.0),
    "matmul": Case("FusedMatMul", X, (5, 8), transB=1, alpha=0.5),
    "matmul_vector": Case("FusedMatMul", (8,), Fed("b 8 s"), transA=1),
    "matmul_batches": Case(
        "FusedMatMul", Fed("s b 2 8"), Fed("k b 2 8"), transBatchA=1, transBatchB=1, transB=1
    ),
    "matmul_batch_and_matrix": Case(
        "FusedMatMul", Fed("8 b s"), Fed("8 b k"), transBatchA=1, transBatchB=1, transA=1
    ),
    "transpose_matmul": Case("TransposeMatMul", Fed("b 8 s"), (8, 5), transA=1),
    **{f"gemm_{name}": fused_gemm(name) for name in ("Relu", "Tanh", "Softplus", "Softsign")},
    **{
        f"gemm_{name}": fused_gemm(name, alpha=0.3)
        for name in ("LeakyRelu", "Elu", "ThresholdedRelu")
    },
    **{
        f"gemm_{name}": fused_gemm(name, alpha=0.3, beta=0.6)
        for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
    },
    "gemm_Selu": fused_gemm("Selu", alpha=1.5, gamma=1.25),
    "conv_Sigmoid": fused_conv("Sigmoid"),
    "conv_HardSwish": fused_conv("HardSwish"),
    "conv_LeakyRelu": fused_conv("LeakyRelu", 0.2),
    "conv_Clip": fused_conv("Clip", -0.5, 1.0),
    "conv_HardSigmoid": fused_conv("HardSigmoid", 0.3, 0.4),
    "conv_skip": Case(
        "FusedConv", IMAGES, (4, 2, 3, 3), None, IMAGES, group=2, pads=[1] * 4, activation="Relu"
    ),
    "conv_same": Case(
        "FusedConv", IMAGES, (3, 4, 2, 3), strides=[2, 2], auto_pad="SAME_UPPER", activation="Tanh"
    ),
    "layer_norm": Case("LayerNormalization", X, (8,), (8,), outputs="y mean factor"),
    "layer_norm_axes": Case("LayerNormalization", Fed("b 3 8"), (3, 8), axis=1, epsilon=0.1),
    "rms_norm": Case("SimplifiedLayerNormalization", X, (8,), outputs="y factor", epsilon=0.1),
    "rms_norm_axes": Case("SimplifiedLayerNormalization", Fed("b 3 8"), (8,), axis=1),
    "skip_norm": Case("SkipLayerNormalization", X, X, (8,), (8,), (8,), outputs=ALL_NORM_OUTPUTS),
    "skip_norm_shared": Case("SkipLayerNormalization", X, Fed("s 8"), (8,), epsilon=0.1),
    "skip_norm_rows": Case("SkipLayerNormalization", Fed("b 8"), Fed("b 8"), (8,), None, (8,)),
    "skip_rms": Case(
        "SkipSimplifiedLayerNormalization", X, X, (8,), (8,), outputs=ALL_NORM_OUTPUTS
    ),
    "skip_rms_shared": Case(
        "SkipSimplifiedLayerNormalization", X, Fed("1 s 8"), (8,), outputs="y - - sum"
    ),
    "embed": Case(
        "EmbedLayerNormalization",
        IDS,
        PADDED,
        (5, 8),
        (6, 8),
        (2, 8),
        (8,),
        (8,),
        PADDED,
        outputs="y lengths sum",
    ),
    "embed_bare": Case(
        "EmbedLayerNormalization", IDS, None, (5, 8), (6, 8), None, (8,), (8,), outputs="y lengths"
    ),
    "embed_positions": Case(
        "EmbedLayerNormalization",
        IDS,
        None,
        (5, 8),
        (6, 8),
        None,
        (8,),
        (8,),
        None,
        Fed("1 s", [[5, 2, 3]]),
        outputs="y lengths",
    ),
    "rotary": Case("RotaryEmbedding", Fed("b s 32"), POSITIONS, *TABLES),
    "rotary_offset": Case(
        "RotaryEmbedding", Fed("b 2 s 16"), Fed("1", [4], "int64"), *TABLES, interleaved=1
    ),
    "rotary_part": Case(
        "RotaryEmbedding", Fed("b s 40"), POSITIONS, *TABLES, num_heads=2, rotary_embedding_dim=16
    ),
    "attention": attention(scale=0.3),
    "attention_lengths": attention(Fed("b", [3, 1])),
    "attention_left_padding": attention(Fed("ends", [3, 2, 1, 0])),
    "attention_offsets": attention(Fed("ends", [3, 2, 0, 3, 6, 0, 3, 6])),
    "attention_mask": attention(PADDED, mask_filter_value=-2.0),
    "attention_mask_3d": attention(Fed("b s s", floats(2, 3, 3) > -0.5), mask_filter_value=-3.0),
    "attention_causal": attention(unidirectional=1, outputs="y present"),
    "attention_causal_soft_mask": attention(
        Fed("b s", [[0, 1, 1], [1, 1, 0]]), unidirectional=1, mask_filter_value=-2.0
    ),
    "attention_past": attention(
        Fed("b total", [[1, 1, 1, 1, 1], [0, 1, 1, 1, 1]]),
        Fed("2 b 2 past 4"),
        unidirectional=1,
        outputs="y present",
    ),
    "attention_bias": attention(PADDED, None, Fed("b 1 s s")),
    "attention_sizes": Case(
        "Attention", X, (8, 14), (14,), num_heads=2, qkv_hidden_sizes=[4, 4, 6]
    ),
    "multi_head": multi_head(X, Fed("b k 8"), Fed("b k 6"), (22,), Fed("b", [4, 2]), scale=0.3),
    "multi_head_cached": multi_head(X, Fed("b 2 k 4"), Fed("b 2 k 4"), (24,)),
    "multi_head_mask": multi_head(X, X, X, None, PADDED, unidirectional=1, outputs=WITH_CACHE),
    "multi_head_causal_cross": multi_head(X, Fed("b k 8"), Fed("b k 8"), unidirectional=1),
    "multi_head_lone_query": multi_head(
        X, Fed("b k 8"), Fed("b k 8"), unidirectional=1, sizes={"s": 1}
    ),
    "multi_head_past": multi_head(
        X, X, X, (24,), None, SCORE_BIAS, PAST, PAST, unidirectional=1, outputs=WITH_CACHE
    ),
    "multi_head_scores": multi_head(
        X, X, X, None, PADDED, Fed("b 2 s s"), outputs=f"{WITH_CACHE} qk"
    ),
    "grouped_no_cache": grouped([2, 2], 3, past=None, scale=0.1),
    "grouped_padded_prompt": grouped([2, 0], 3, *TABLES, do_rotary=1),
    "grouped_step": grouped([4, 2], 5, *TABLES, s=1, past=4, do_rotary=1),
    "grouped_chunk": grouped(
        [4], 5, *TABLES, past=2, packed=True, do_rotary=1, rotary_interleaved=1
    ),
    "grouped_roomy_prompt": grouped([2, 1], 3, past=7),
    "grouped_roomy_step": grouped([4, 2], 5, None, None, None, Fed("b 1 s total"), s=1, past=7),
    "grouped_window": grouped([4, 2], 5, s=5, local_window_size=2),
    "grouped_window_softcap": grouped([4, 4], 5, s=5, local_window_size=2, softcap=0.5),
    "grouped_window_step": grouped([4, 1], 5, s=1, past=4, local_window_size=3),
    "grouped_softcap": grouped([2, 1], 3, None, None, None, Fed("1 4 s total"), softcap=0.5),
    "grouped_smooth": grouped([2, 1], 3, smooth_softmax=1),
    "grouped_sink": grouped([4, 2], 5, None, None, None, None, (4,), s=1, past=4),
    "grouped_both_ways": grouped([2, 1], 3, causal=0),
    "grouped_positions": grouped(
        [4, 2], 5, *TABLES, Fed("b s", [[7], [1]], "int64"), s=1, past=4, do_rotary=1
    ),
    "grouped_prompt_positions": grouped([2, 2], 3, *TABLES, POSITIONS, do_rotary=1),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def results(case, path, exe=None, dtype="float32"):
    model, feed = case.build(dtype)
    return (exe or og.Executor(compile=False)).run(imported(model, path), feed, case.fetches)


@each_case
def test_values(case, path, exe):
    for ours, theirs in zip(results(case, path, exe), case.expected(), strict=True):
        assert_allclose(ours, theirs, 1e-5, 1e-5, strict=True)


@each_case
def test_float16(case, path):
    found = results(case, path, dtype="float16")
    assert found[0].dtype == "float16"
    for ours, theirs in zip(found, case.expected(), strict=True):
        assert_allclose(ours, theirs, 5e-3, 5e-3)


@each_case
def test_weights_are_parameters_and_gradients_match_differences(case, path):
    (model, feed), rng = case.build("float64"), np.random.default_rng(1)
    program, exe = imported(model, path), og.Executor(compile=False)
    assert [x.name for x in program.parameters() if x.trainable] == case.weights
    starts = case.arrays("float64")
    names = [*case.weights, *(name for name, x in feed.items() if x.dtype == "float64")]
    with og.program_guard(program):
        y = program.var("y")
        loss = og.sum(y * og.data("cotangent", y.shape, "float64"))
        gradients = og.gradients(loss, [program.var(name) for name in names])
    feed["cotangent"] = rng.normal(size=case.expected()[0].shape)

    def loss_at(name, value):
        if name in case.weights:
            program.scope[name] = value
        return exe.run(program, feed | ({name: value} if name in feed else {}), [loss])[0]

    for name, gradient in zip(names, exe.run(program, feed, gradients), strict=True):
        step = rng.normal(size=gradient.shape) * 1e-6
        above, below, _ = (loss_at(name, starts[name] + step * sign) for sign in (1, -1, 0))
        assert_allclose(np.sum(gradient * step), (above - below) / 2, 1e-5, 1e-12)


# onnxruntime has no CPU kernel for what follows, so each is held to ops that mean the same.

SPELLED_OUT = {
    "bias_add": (Case("BiasAdd", X, (8,), X), "h = Add(in0, in1) y = Add(h, in2)"),
    "copy": (Case("MemcpyFromHost", IDS, outputs="lengths"), "lengths = Identity(in0)"),
    "gemm_fast_gelu": (
        Case("GemmFastGelu", X, (8, 5), (5,)),
        'h = MatMul(in0, in1) z = Add(h, in2) y = Gelu<approximate = "tanh">(z)',
    ),
    "bias_split_gelu": (
        Case("BiasSplitGelu", X, (8,)),
        "h = Add(in0, in1) v, g = Split<axis = 2, num_outputs = 2>(h) z = Gelu(g) y = Mul(v, z)",
    ),
    "channels_last_conv": (
        Case("NhwcConv", Fed("b total 6 4"), (3, 2, 3, 4), (3,), strides=[1, 2]),
        """x = Transpose<perm = [0, 3, 1, 2]>(in0) w = Transpose<perm = [0, 3, 1, 2]>(in1)
        h = Conv<strides = [1, 2]>(x, w, in2) y = Transpose<perm = [0, 2, 3, 1]>(h)""",
    ),
    "group_norm": (
        Case("GroupNorm", IMAGES, (4,), (4,), groups=2, activation=1, channels_last=0),
        "h = GroupNormalization<num_groups = 2>(in0, in1, in2) s = Sigmoid(h) y = Mul(h, s)",
    ),
    "skip_group_norm": (
        Case(
            "SkipGroupNorm",
            Fed("b s k 4"),
            (4,),
            (4,),
            Fed("b 4"),
            (4,),
            groups=2,
            activation=0,
            outputs="y sum",
        ),
        """axes = Constant<value_ints = [1, 2]>() skip = Unsqueeze(in3, axes)
        sum = Sum(in0, skip, in4)
        x = Transpose<perm = [0, 3, 1, 2]>(sum) h = GroupNormalization<num_groups = 2>(x, in1, in2)
        y = Transpose<perm = [0, 2, 3, 1]>(h)""",
    ),
    "packed_qkv": (
        multi_head(Fed("b s 2 3 4"), None, None, (24,)),
        """a, b, c = Split<axis = 3, num_outputs = 3>(in0) flat = Constant<value_ints = [0, 0, 8]>()
        q = Reshape(a, flat) k = Reshape(b, flat) v = Reshape(c, flat)
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, in3)""",
    ),
    "packed_kv": (
        multi_head(X, Fed("b k 2 2 4")),
        """b, c = Split<axis = 3, num_outputs = 2>(in1) flat = Constant<value_ints = [0, 0, 8]>()
        k = Reshape(b, flat) v = Reshape(c, flat)
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(in0, k, v)""",
    ),
    "square_mask": (
        attention(Fed("b 1 7 7", floats(2, 1, 7, 7) > -0.5), Fed("2 b 2 past 4")),
        """starts = Constant<value_ints = [0, 0, 2, 0]>()
        ends = Constant<value_ints = [2, 1, 5, 5]>()
        part = Slice(in3, starts, ends) shape = Constant<value_ints = [2, 3, 5]>()
        mask = Reshape(part, shape)
        y, present = com.microsoft.Attention<num_heads = 2>(in0, in1, in2, mask, in4)""",
    ),
    "attention_rotary": (  # Two pairs turn, by 1 and by 10000 ** -0.5 for each position.
        attention(None, Fed("2 b 2 past 4"), do_rotary=1),
        """h = MatMul(in0, in1) z = Add(h, in2) q, k, v = Split<axis = 2, num_outputs = 3>(z)
        angles = Constant<value = float[5, 2] {0, 0, 1, 0.01, 2, 0.02, 3, 0.03, 4, 0.04}>()
        cos = Cos(angles) sin = Sin(angles) at = Constant<value_ints = [2]>()
        rq = com.microsoft.RotaryEmbedding(q, at, cos, sin)
        rk = com.microsoft.RotaryEmbedding(k, at, cos, sin)
        zero = Constant<value_int = 0>() one = Constant<value_int = 1>() pk = Gather(in4, zero)
        pv = Gather(in4, one)
        y, keys, values = com.microsoft.MultiHeadAttention<num_heads = 2>(
            rq, rk, v, "", "", "", pk, pv)""",
    ),
    "grouped_norms": (
        grouped([2, 1], 3, *[None] * 7, (16,), (16,), k_norm_epsilon=0.5),
        """heads = Constant<value_ints = [0, 0, -1, 16]>()
        flat = Constant<value_ints = [0, 0, -1]>()
        a = Reshape(in0, heads) b = SimplifiedLayerNormalization<epsilon = 1e-6>(a, in14)
        q = Reshape(b, flat)
        c = Reshape(in1, heads) d = SimplifiedLayerNormalization<epsilon = 0.5>(c, in15)
        k = Reshape(d, flat)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            q, k, in2, in3, in4, in5, in6)""",
    ),
}


@pytest.mark.parametrize(("case", "text"), SPELLED_OUT.values(), ids=SPELLED_OUT)
def test_ops_without_a_cpu_kernel(case, text, path, exe):
    model, feed = case.build()
    program = imported(model, path)
    assert [x.name for x in program.parameters()] == case.weights
    del model.graph.node[:]
    model.graph.node.extend(onnx.parser.parse_graph(f"g () => () {{ {text} }}").node)
    model.opset_import[0].version = 21
    assert_agrees(exe, program, model, feed)


REFUSED = {
    "past_sequence_length": multi_head(X, X, X, None, None, None, PAST, PAST, Fed("1", [1])),
    "past_present_share_buffer": attention(past_present_share_buffer=1),
    "k_scale": grouped([2], 3, *[None] * 5, (1,), (1,)),
    "query_seqlens": grouped([2], 3, *[None] * 9, Fed("b", [2])),
    "sliding_window_cache": grouped([2], 3, sliding_window_cache=1),
    "qk_output": grouped([2], 3, qk_output=1),
    "cos_cache": grouped([2], 3, do_rotary=1),
    "past_value": multi_head(X, X, X, None, None, None, PAST),
    "segment_embedding": Case(
        "EmbedLayerNormalization", IDS, IDS, (5, 8), (6, 8), None, (8,), (8,), outputs="y lengths"
    ),
    "is_packed_batching": Case(
        "RotaryEmbedding", Fed("b s 32"), POSITIONS, *TABLES, is_packed_batching=1
    ),
    "turns 16 pairs": Case("RotaryEmbedding", Fed("b s 64"), POSITIONS, *TABLES, num_heads=2),
    "Mish": fused_conv("Mish"),
    "Clip takes 2": fused_conv("Clip", 1.0),
    "novelty": Case("FastGelu", X, novelty=1),
    "com.microsoft.BeamSearch": Case("BeamSearch", X),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_supported_is_refused_by_name(name, path):
    with pytest.raises(og.FileError, match=name):
        imported(REFUSED[name].build()[0], path)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (grouped([5], 5, s=1, past=4), "seqlens_k is 5"),
        (grouped([4], 5, s=1, past=2), "seqlens_k is 4"),
        (grouped([1], 5, past=2), "seqlens_k is 1"),
        (grouped([9], 10, *TABLES, s=1, past=9, do_rotary=1), "9 is out of range"),
        (attention(Fed("ends", [3, 2, 1])), "not 3 for 2"),
    ],
)
def test_lengths_that_do_not_fit_fail_the_run(case, message, path, exe):
    with pytest.raises(og.RunError, match=message):
        results(case, path, exe)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_queries_that_see_only_padding(unidirectional, path, exe):
    """The optimizer copies this filter value from models of `transformers`."""
    mask, lowest = Fed("b s", [[0, 1, 1], [0, 0, 0]]), float(np.finfo("float32").min)
    case = attention(mask, unidirectional=unidirectional, mask_filter_value=lowest)
    assert_allclose(results(case, path, exe), case.expected(), 1e-5, 1e-5)


def test_a_sum_of_halves_is_normalized_before_it_overflows(path, exe):
    x = Fed("b 2", [[6e4, 4e4]], "float32")
    case = Case("SkipLayerNormalization", x, x, np.ones(2))
    assert results(case, path, exe, "float16")[0].tolist() == [[1, -1]]


@pytest.mark.parametrize("op_type", ["LayerNormalization", "SimplifiedLayerNormalization"])
@pytest.mark.parametrize(("source", "result"), [("float16", "float"), ("float", "float16")])
def test_a_norm_has_the_type_of_its_weight(op_type, source, result, path, exe):
    dtype = {"float": "float32", "float16": "float16"}
    text = f"({source}[1, 2] x) => ({result}[1, 2] y) {{ y = {op_type}(x, gain) }}"
    model = model_of(text, 14, gain=np.array([2, 3], dtype[result]))
    x = np.array([[1e5, -1e5]] if source == "float" else [[300, -300]], dtype[source])
    (y,) = exe.run(imported(model, path), {"x": x}, ["y"])
    assert_allclose(y, np.array([[2, -3]], dtype[result]), 1e-6, strict=True)


def optimized(model, path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path)


def test_a_network_as_the_optimizer_saves_it(path, exe):
    model = model_of(
        """(float[b, 4, h, w] x) => (float[b, 5] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, kernel) r = LeakyRelu(c) p = GlobalAveragePool(r)
        f = Flatten(p) g = Gemm(f, hidden) e = Elu(g) s = Sigmoid(e) m = Mul(e, s)
        t = Transpose(m) z = MatMul(head, t) y = Transpose(z) }""",
        kernel=floats(6, 4, 3, 3),
        hidden=floats(6, 7),
        head=floats(5, 7),
    )
    fused = optimized(model, path, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
    assert {"FusedConv", "FusedGemm", "QuickGelu"} <= {node.op_type for node in fused.graph.node}
    program = og.from_onnx(path)
    assert len(program.parameters()) == 3
    assert_agrees(exe, program, model, {"x": floats(2, 4, 5, 6)}, {"x": floats(1, 4, 3, 3)})


def test_constants_that_the_optimizer_made_initializers_are_not_trained(path):
    model = model_of(
        """(float[b, 2] x) => (float[b, 2] y) {
        eps = Constant<value = float {0.1}>()
        "/rotary/Constant_1_output_0" = Constant<value_floats = [1.0, 0.1]>()
        h = Mul(x, "/rotary/Constant_1_output_0") z = MatMul(h, weight) y = Add(z, eps) }""",
        weight=floats(2, 2),
    )
    model.producer_name = "pytorch"
    fused = optimized(model, path, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC)
    assert len(fused.graph.initializer) == 3
    assert [x.name for x in og.from_onnx(path).parameters()] == ["weight"]


def test_a_layout_for_one_processor_is_refused_with_the_remedy(path):
    model = model_of("(float[1, 8, 2, 2] x) => (y) { y = com.microsoft.nchwc.ReorderInput(x) }")
    with pytest.raises(og.FileError, match=r"nchwc\.ReorderInput.*ORT_ENABLE_EXTENDED"):
        imported(model, path)
