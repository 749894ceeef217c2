"""`og.quantize`, its kernels, and adapters on its result."""

import numpy as np
import pytest
from op_table import normal
from verifying import plans_of

import opgraph as og
from opgraph import nn
from opgraph.framework.types.dtypes import as_dtype

WAYS = [("float16", None), ("bfloat16", None)]
WAYS += [(weights, way) for weights in ("int8", "int4") for way in (None, "int8")]


def representable(rows, length, weights):
    """Weights that the format holds exactly, each row with a scale of its own."""
    top, random = 8 if weights == "int4" else 127, np.random.default_rng(rows)
    codes = random.integers(1 - top, top, (rows, length))
    codes[:, ::32] = -top
    return (codes * 2.0 ** random.integers(-9, -5, (rows, 1))).astype("float32")


def as_int8(x):
    step = abs(x).max(-1, keepdims=True) / np.float32(127)
    return np.rint(x / step) * step


def run(program, feed, fetch, exe=None):
    return (exe or og.Executor()).run(program, feed, [fetch])[0]


@pytest.mark.parametrize(("weights", "activations"), WAYS)
def test_dense_layers_of_any_size(program, exe, weights, activations):
    x, weight = og.data("x", ["n", 70]), representable(53, 70, weights)
    turned = og.create_parameter([70, 53], initializer=weight.T)
    y = og.linear(x, og.create_parameter([53, 70], initializer=weight), og.ones([53])) + x @ turned
    small = og.quantize(program, weights, activations)
    assert small.parameters() == []
    for count in 0, 1, 101:
        rows = normal(count, 70).astype("float32")
        expected = 2 * (as_int8(rows) if activations else rows).astype(float) @ weight.T + 1
        np.testing.assert_allclose(run(small, {x: rows}, y, exe), expected, atol=1e-4)


@pytest.mark.parametrize("isa", ["sse4", ""])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_the_largest_integers_do_not_saturate(program, monkeypatch, isa, weights):
    if isa and "x86" not in og.executor.cpu.host.host_target().triple:
        pytest.skip("it is for x86")
    monkeypatch.setenv("OPGRAPH_ISA", isa)
    y = og.linear(x := og.data("x", [1, 4096]), og.create_parameter([2, 4096], initializer=-1))
    found = run(og.quantize(program, weights, "int8"), {x: np.full((1, 4096), -1)}, y)
    np.testing.assert_allclose(found, 4096, rtol=1e-6)


@pytest.mark.parametrize(
    ("weights", "share"), [("int8", 1 / 254), ("int4", 1 / 8), ("float16", 2**-11)]
)
def test_the_error_of_a_weight_is_bounded_by_its_rows_largest(program, weights, share):
    value = normal(9, 100) * np.logspace(-3, 3, 9)[:, None] * (np.arange(9)[:, None] != 4)
    rows = og.embedding(og.arange(9), og.create_parameter([9, 100], initializer=value))
    error = abs(run(og.quantize(program, weights), {}, rows) - value)
    assert (error <= 1.04 * share * abs(value).max(1, keepdims=True)).all()


def test_rows_that_are_zero_or_not_finite(program, exe):
    y = nn.Linear(32, 2, bias=False)(x := og.data("x", [3, 32]))
    rows = np.zeros((3, 32))
    rows[1:, 5] = np.inf, np.nan
    found = run(og.quantize(program, activations="int8"), {x: rows}, y, exe)
    np.testing.assert_array_equal(found, [[0, 0], [np.nan] * 2, [np.nan] * 2])


@pytest.mark.parametrize("weights", ["int8", "int4", "bfloat16"])
def test_a_tied_table_in_a_loop_is_never_widened_in_memory(program, tmp_path, weights):
    table = og.create_parameter([300, 64], name="w", initializer=representable(300, 64, "int8"))

    def step(token, _):
        logits = og.linear(og.embedding(token, table), table)
        return og.argmin(logits, -1), logits

    og.scan(step, og.data("first", [1], "int64"), length=3)[1].named("logits")
    og.save(og.quantize(program, weights), tmp_path / "small.opg")
    small = og.load(tmp_path / "small.opg")
    found, expected = (run(x, {"first": [7]}, "logits") for x in (small, program))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert small.var("w.codes").dtype == as_dtype("int8" if "int" in weights else weights)
    (plan,) = plans_of(small)
    assert "float32[19200]" not in str(plan.loops) and plan.loops.setup is None
    with pytest.raises(og.RunError, match="id 300 is out of range"):
        run(small, {"first": [300]}, "logits")


def test_a_trained_program_loses_its_optimizer_and_keeps_its_own_state(program, exe):
    x = og.data("x", [2, 4, 5, 5])
    weight = og.create_parameter([3, 4, 3, 3], name="w")
    program.scope["w"] = representable(3, 36, "int8").reshape(3, 4, 3, 3)
    y = og.dropout(og.conv2d(x, weight, og.create_parameter([3], name="b", initializer=2)), 0.5)
    (slope,) = og.gradients(og.sum(y * y), [x])
    og.optimizer.Adam(0.1).minimize(og.sum(y))
    small, feed = og.quantize(program), {x: normal(2, 4, 5, 5)}
    assert [x.name for x in small.states()] == ["b", "w.codes", "w.scales"]
    expected = exe.run(program.clone(for_test=True), feed, [y, slope])
    exe.run(program, feed)
    for found, value in zip(exe.run(small, feed, [y, slope]), expected, strict=True):
        np.testing.assert_allclose(found, value, 1e-4, 1e-4)
    program.var("b").named("bias")
    np.testing.assert_array_equal(small.scope["bias"], 2)


@pytest.mark.parametrize(
    ("length", "value", "options", "message"),
    [
        (31, 1, {}, "nothing to quantize"),
        (32, np.nan, {}, "int8 cannot hold the weight w .* nan"),
        (32, 1e5, {"weights": "float16"}, "float16 cannot hold the weight w"),
        (32, 1, {"weights": "int3"}, "weights must be one of"),
        (32, 1, {"weights": "float16", "activations": "int8"}, "with int8 or int4 weights"),
    ],
)
def test_refusals(program, length, value, options, message):
    og.linear(og.data("x", [length]), og.create_parameter([2, length], None, "w", value))
    with pytest.raises(og.Error, match=message):
        og.quantize(program, **options)


@pytest.mark.parametrize("way", [None, ("int4",), ("int4", "int8")])
def test_adapters_start_as_nothing_and_are_all_that_trains(program, way):
    x = og.data("x", ["n", 32])
    y = nn.Linear(32, 2).named("head")(og.tanh(nn.Linear(32, 32).named("body")(x)))
    base, feed = og.quantize(program, *way) if way else program, {x: normal(16, 32)}
    before = {x.name: base.scope[x] for x in base.states()}
    adapted = og.add_adapters(base, "body.*", rank=4, alpha=8)
    np.testing.assert_allclose(run(adapted, feed, y), run(base, feed, y), atol=1e-6)
    with og.program_guard(adapted):
        loss = og.mean((adapted.var(y) - og.tanh(adapted.var(x)[:, :2]) / 2) ** 2)
        og.optimizer.Adam(0.01).minimize(loss)
    losses = [run(adapted, feed, loss) for _ in range(100)]
    assert losses[-1] < losses[0] / 50
    trained = [x.name for x in adapted.parameters() if x.trainable]
    assert trained == ["body.weight.lora_a", "body.weight.lora_b"]
    for name, value in before.items():
        np.testing.assert_array_equal(adapted.scope[name], value)
    with pytest.raises(og.NotFoundError, match=r"'tail'.* body\.weight, head\.weight"):
        og.add_adapters(base, "tail")
