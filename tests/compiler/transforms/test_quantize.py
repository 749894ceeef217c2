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
    low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
    step = high / np.float32(255) - low / np.float32(255)
    zero = np.rint(-low / step)
    return (np.clip(np.rint(x / step) + zero, 0, 255) - zero) * step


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
    assert "float32[19200]" not in str(plan.loops)
    (packed,) = (x for x in plan.loops.kept if x.size > 1000)
    assert packed.size * packed.dtype.itemsize < 1.1 * small.scope["w.codes"].nbytes
    assert "w.codes" not in [x.name for step in plan.loops.steps for x in step.buffers()]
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


def test_adapters_reach_into_loops_and_keep_no_wide_weight(program):
    layer, x = nn.Linear(64, 64).named("cell"), og.data("x", [4, 64])
    y = og.scan(lambda h, _: (og.tanh(layer(h)), ()), layer(x), length=3)[0]
    adapted = og.add_adapters(og.quantize(program, "int4"), rank=2)
    assert [x.name for x in adapted.parameters() if x.trainable] == [
        "cell.weight.lora_a",
        "cell.weight.lora_b",
    ]
    with og.program_guard(adapted):
        (slope,) = og.gradients(og.sum(adapted.var(y)), [adapted.var("cell.weight.lora_b")])
    feed, values = {x: normal(4, 64)}, []
    found = run(adapted, feed, slope)[5, 1]
    (plan,) = plans_of(adapted)
    assert max(x.size * x.dtype.itemsize for x in plan.loops.kept) == 64 * 64 // 2
    for step in -0.01, 0.01:
        adapted.scope["cell.weight.lora_b"] = np.outer(np.arange(64) == 5, [0, step])
        values.append(run(adapted, feed, y).sum(dtype=float))
    assert found == pytest.approx((values[1] - values[0]) / 0.02, rel=1e-2)


def test_parts_and_transposes_of_a_weight(program):
    x, weight = (
        og.data("x", [3, 40]),
        og.create_parameter([30, 40], initializer=representable(30, 40, "int8")),
    )
    y = og.linear(x, weight[:10]) + sum(x @ part.T for part in og.chunk(weight, 3)[1:])
    small, feed = og.quantize(program), {x: normal(3, 40)}
    assert small.parameters() == []
    np.testing.assert_allclose(run(small, feed, y), run(program, feed, y), atol=1e-5)


def test_calibration_covers_all_feeds_and_changes_no_state(program, exe):
    x, runs = og.data("x", ["n", 32]), og.create_global_var([], 0, "int64", "runs")
    runs.update_in_test = True
    og.assign(runs, runs + 1)
    y = og.linear(x, og.create_parameter([32, 32], initializer=np.eye(32)))
    feeds = ({x: np.full((n, 32), value)} for n, value in [(1, -55), (0, 999), (2, 200)])
    small = og.quantize(program, activations="int8", calibration=feeds)
    assert small.scope["runs"] == program.scope["runs"] == 0
    found = run(small, {x: np.resize([-56, -1.4, 7.6, 300], (1, 32))}, y, exe)
    np.testing.assert_allclose(found[0, :4], [-55, -1, 8, 200], 1e-6)


def test_each_image_has_its_own_range(program, exe):
    x, weight = og.data("x", [2, 4, 5, 5]), representable(6, 36, "int8").reshape(6, 4, 3, 3)
    y = og.conv2d(x, og.create_parameter(weight.shape, initializer=weight), padding=1)
    images = (normal(2, 100) * [[1], [0.01]]).astype("float32")
    found = run(og.quantize(program, activations="int8"), {x: images.reshape(x.shape)}, y, exe)
    np.testing.assert_allclose(
        found, run(program, {x: as_int8(images).reshape(x.shape)}, y), 1e-4, 1e-6
    )


@pytest.mark.parametrize(
    ("activations", "feeds", "message"),
    [
        (None, [], 'needs activations="int8"'),
        ("int8", [], "calibration has no feed"),
        ("int8", {"x": np.ones(32)}, "must be several feeds"),
        ("int8", [{"x": np.ones(32)}, {"x": np.full(32, np.nan)}], "not finite for feed 1"),
        ("int8", [{"x": np.ones(3)}], r"fed the shape \[3\]"),
    ],
)
def test_bad_calibration(program, activations, feeds, message):
    nn.Linear(32, 2)(og.data("x", [32]))
    with pytest.raises(og.Error, match=message):
        og.quantize(program, "int8", activations, feeds)


def test_the_report(program):
    x, first = og.data("x", ["n", 32]), representable(32, 32, "int4")
    hidden = og.linear(x, og.create_parameter([32, 32], name="exact", initializer=first))
    y = og.linear(hidden, og.create_parameter([2, 32], name="rounded"))
    small, feeds = og.quantize(program, "int4"), [{x: normal(n, 32)} for n in (3, 20)]
    report = og.quantization_report(program, small, feeds)
    exact, near = (
        np.concatenate([run(each, feed, y) for feed in feeds]) for each in (program, small)
    )
    error = np.linalg.norm(near - exact) / np.linalg.norm(exact)
    assert (report.before, report.after) == (34 * 32 * 4, 34 * (16 + 2))
    assert report.errors == pytest.approx({"exact": 0, "rounded": error}, abs=1e-6)
    assert str(report).endswith(f"{error:.2%}  rounded")
    assert str(og.quantization_report(program, small)) == "state: 612 bytes, from 4,352"


@pytest.mark.parametrize("activations", [None, "int8"])
def test_convolutions_in_four_bits_and_other_layers_keep_their_codes(program, activations):
    x, rows = og.data("x", [2, 64, 4, 4]), representable(64, 576, "int4").reshape(64, 3, 3, 64)
    weight = og.create_parameter([64, 64, 3, 3], initializer=rows.transpose(0, 3, 1, 2))
    mirrored = og.create_parameter([64, 64, 3, 3], initializer=rows.transpose(3, 0, 1, 2))
    left = og.create_parameter([64, 64], initializer=rows[:, 0, 0])
    y = og.conv2d(x, weight, padding=1) + og.conv_transpose2d(x, mirrored, padding=1)
    y += og.reshape(left @ og.flatten(x, 2), x.shape)
    feed = {x: np.resize([0, 255, 3, 1, 7], x.shape)}
    found = run(small := og.quantize(program, "int4", activations), feed, y)
    np.testing.assert_allclose(found, run(program, feed, y), 1e-5, 1e-3)
    assert [x.microkernel.nibbles for x in plans_of(small)[0].loops.steps if hasattr(x, "b")] == [
        True
    ] * 3


def test_a_model_of_halves(program, half):
    weight = og.create_parameter([40, 64], half, initializer=representable(40, 64, "int8"))
    y, feed = og.linear(og.data("x", [3, 64], half), weight), {"x": np.eye(3, 64)}
    found = run(small := og.quantize(program), feed, y)
    np.testing.assert_array_equal(found, run(program, feed, y), strict=True)
    assert [x.dtype for x in plans_of(small)[0].loops.kept] == ["int8"]
    with pytest.raises(og.DTypeError, match="only activations of float32"):
        og.quantize(program, activations="int8")


def test_calibration_that_saw_nothing_leaves_the_range_to_the_run(program):
    y, feed = nn.Linear(32, 2)(og.data("x", ["n", 32])), {"x": normal(3, 32) / 100}
    found, expected = (
        run(og.quantize(program, "int8", "int8", x), feed, y)
        for x in ([{"x": np.ones((0, 32))}], None)
    )
    np.testing.assert_array_equal(found, expected)


def test_the_report_names_weights_that_were_left(program):
    hidden = nn.Linear(32, 32)(og.data("x", [32]))
    og.einsum("i,oi->o", hidden, og.create_parameter([8, 32], name="mixer"))
    assert "left as they were: mixer" in str(og.quantization_report(program, og.quantize(program)))


def test_each_adapted_program_has_its_own_adapters(program):
    y, feed = nn.Linear(32, 2).named("head")(og.data("x", [32])), {"x": np.ones(32)}
    first, second = (og.add_adapters(program, ["tail.*", "head.*"], rank) for rank in (1, 2))
    for adapted in first, second:
        with og.program_guard(adapted):
            og.optimizer.Adam(0.1).minimize(og.sum(adapted.var(y)))
    before = run(first, feed, y)
    assert run(first, feed, y).sum() < before.sum()
    np.testing.assert_array_equal(run(second, feed, y), before)
    assert len(og.add_adapters(second.clone(for_test=True)).parameters()) == 2 + 4
    for bad in {"pattern": None}, {"alpha": "2"}, {"alpha": np.nan}:
        with pytest.raises(og.ArgumentError, match=f"{min(bad)} must be"):
            og.add_adapters(program, **bad)
