"""The mixed-precision pass, and dynamic loss scaling."""

import re
from pathlib import Path

import numpy as np
import pytest
from instructions import modelled, with_unit
from op_table import integers, normal

import opgraph as og
from opgraph.executor.cpu import host
from opgraph.ops.tensor.indexed import Scatter

REFERENCE = og.Executor(compile=False)
IMAGES = {"x": normal(16, 2, 4, 4), "y": integers(0, 3, 16)}


def network():
    """A convolution, a norm with running statistics, attention, dropout and a dense layer."""
    with og.program_guard(og.Program(seed=1)) as program:
        x, y = og.data("x", ["n", 2, 4, 4]), og.data("y", ["n"], "int64")
        h = og.flatten(og.tanh(og.nn.BatchNorm2d(4)(og.nn.Conv2d(2, 4, 3, bias=False)(x))), 2)
        h = og.dropout(h + og.scaled_dot_product_attention(h, h, h), 0.1)
        logits = og.nn.Linear(16, 3)(og.flatten(h, 1)).named("logits")
        og.cross_entropy(logits, y).named("loss")
    return program


def trained(program, **options):
    with og.program_guard(program):
        og.optimizer.Adam(0.03, **options).minimize(program.var("loss"))
    return program


def losses(exe, program, steps):
    return [float(exe.run(program, IMAGES, ["loss"])[0]) for _ in range(steps)]


def state_of(program):
    return {x.name: program.scope[x].tobytes() for x in program.states()}


def products(ops):
    """The dtypes that the products among `ops`, and inside them, take."""
    inner = (products(block.ops) for op in ops for block in op.blocks())
    return {op.inputs[0].dtype.name for op in ops if op.is_product}.union(*inner)


def options_for(half, scale=256):
    return {"loss_scale": scale} if half == "float16" else {}


def test_training_tracks_float32(half):
    exact = losses(REFERENCE, trained(network()), 25)
    source = trained(network())
    text, mixed = str(source), og.amp(source, half, **options_for(half))
    found = losses(og.Executor(), mixed, 25)
    assert exact[-1] < exact[0] / 4 and found != exact
    np.testing.assert_allclose(found, exact, atol=2e-3 if half == "float16" else 2e-2)
    assert products(mixed.global_block().ops) == {half.name} and str(source) == text
    assert {x.dtype.name for x in mixed.states()} == {"float32", "int64"}
    (logits,) = REFERENCE.run(mixed.clone(for_test=True), IMAGES, ["logits"])
    assert logits.dtype == "float32" and np.array_equal(logits, logits.astype(half))


def test_before_or_after_minimize_or_a_file_is_the_same():
    half = "float16"
    loaded = og.Program.parse_from_string(trained(network()).serialize_to_string())
    programs = [
        trained(og.amp(network(), half)),
        og.amp(trained(network()), half),
        og.amp(loaded, half),
    ]
    first, *others = [(losses(REFERENCE, p, 6), state_of(p)) for p in programs]
    assert others == [first, first] and first[0][-1] < first[0][0]
    assert all(len(program.objectives) == 1 for program in programs)


def test_scaling_saves_small_gradients_and_is_not_seen(program, exe):
    x, w = og.data("x", [2, 2]), og.create_parameter([2, 2], name="w", initializer=1)
    hidden = (x @ w).named("hidden")
    og.gradients(og.sum(hidden @ x) * 2.0**-30, [w, hidden])
    for scale, unit in ((1, 0), (2**16, 2.0**-30)):
        mixed = og.amp(program, "float16", loss_scale=scale)
        for each in (mixed, mixed.clone(for_test=True)):
            found = exe.run(each, {"x": np.ones((2, 2))}, ["w@GRAD", "hidden@GRAD"])
            np.testing.assert_array_equal(found, np.full((2, 2, 2), [[[4 * unit]], [[2 * unit]]]))


@pytest.mark.parametrize("minimize_first", [True, False])
def test_only_the_gradient_of_a_loss_is_scaled(program, minimize_first):
    x, feed = og.data("x", ["n", 3]), {"x": normal(4, 3)}
    net = og.nn.Sequential(og.nn.Linear(3, 8), og.nn.Tanh(), og.nn.Linear(8, 1))
    curvature = og.vmap(lambda row: og.hessian(net(row)[0], row))(x)
    loss = og.mean(curvature**2) + og.mean(net(x) ** 2) / 64
    fetches = [*og.gradients(net(x), [x, net[0].weight]), og.jacobian(net(x), x), curvature, loss]
    exact, before = REFERENCE.run(program, feed, fetches), program.scope[net[0].weight]
    mixed = program if minimize_first else og.amp(program, "float16")
    with og.program_guard(mixed):
        og.optimizer.SGD(0.1).minimize(loss)
    mixed = og.amp(program, "float16") if minimize_first else mixed
    for pair in zip(REFERENCE.run(mixed, feed, fetches), exact, strict=True):
        np.testing.assert_allclose(*pair, atol=2e-3)
    assert not np.array_equal(mixed.scope[net[0].weight], before)


def test_a_derivative_of_a_scaled_gradient_does_not_underflow(program):
    x, w = og.data("x", [1, 1]), og.create_parameter([1, 1], initializer=1)
    (slope,) = og.gradients(og.sum((x @ w) ** 2) / 8, w)
    fetches = og.gradients(slope * 2.0**-12, x)
    assert REFERENCE.run(og.amp(program, "float16"), {x: [[1]]}, fetches) == [2.0**-13]


def test_an_overflow_changes_only_the_scale():
    mixed = og.amp(trained(network(), clip_grad_norm=1), "float16", loss_scale=2**40)
    before = state_of(mixed)
    assert not REFERENCE.run(mixed, IMAGES, ["amp.finite"])[0]
    assert state_of(mixed) == before | {"amp.loss_scale": np.float32(2**39).tobytes()}


def test_the_scale_falls_and_grows(program, exe):
    x, w = og.data("x", [1, 1]), og.create_parameter([1, 1], name="w", initializer=0)
    og.optimizer.SGD(1.0).minimize(og.sum(x @ w))
    mixed, seen = og.amp(program, "float16", growth_interval=2), []
    for value in (1, 1, 1, 1, 1, np.nan, 1, 1):
        exe.run(mixed, {"x": [[value]]})
        seen.append((mixed.scope["w"].item(), int(np.log2(mixed.scope["amp.loss_scale"]))))
    assert seen == [(0, 15), (-1, 15), (-2, 16), (-2, 15), (-3, 15), (-3, 14), (-4, 14), (-5, 15)]
    mixed.scope["amp.loss_scale"] = 2.0**-24
    exe.run(mixed, {"x": [[np.nan]]})
    assert mixed.scope["amp.loss_scale"] == 2.0**-24


def test_it_resumes_bit_for_bit(tmp_path):
    mixed = og.amp(trained(network()), "float16", loss_scale=2**20, growth_interval=3)
    losses(REFERENCE, mixed, 7)
    og.save(mixed, tmp_path / "model.opg")
    loaded = og.load(tmp_path / "model.opg")
    assert losses(REFERENCE, loaded, 7) == losses(REFERENCE, mixed, 7)
    assert state_of(loaded) == state_of(mixed)
    assert og.load_state(network(), tmp_path / "model.opg") == ([], [])


def test_two_optimizers_skip_together(program):
    x = og.data("x", [1, 1])
    v, w = (og.create_parameter([1, 1], name=name, initializer=0) for name in "vw")
    small, large = og.sum(x @ v) / 4, og.sum(x @ w)
    with og.program_guard(og.amp(program, "float16")) as mixed:
        og.optimizer.SGD(1.0).minimize(large, [w])
        og.optimizer.SGD(1.0).minimize(small, [v])
    for expected in ([0, 0], [-0.25, -1]):
        REFERENCE.run(mixed, {"x": [[1]]})
        assert [mixed.scope[name].item() for name in "vw"] == expected


@pytest.mark.parametrize("optimizer", [og.optimizer.SGD(0.1), og.optimizer.Adagrad(0.1)])
def test_a_sparse_update_stays_sparse(program, optimizer):
    table = og.create_parameter([6, 4], name="table")
    rows = og.embedding(og.data("ids", ["n"], "int64"), table)
    optimizer.minimize(og.mean(og.tanh(og.nn.Linear(4, 2)(rows))))
    feed, scope = {"ids": [1, 4, 1]}, og.Scope()
    mixed = og.amp(program, "float16", loss_scale=2**19)
    assert isinstance(mixed.global_block().writes[mixed.var(table)].inputs[1].op, Scatter)
    before = mixed.scope["table"]
    assert not REFERENCE.run(mixed, feed, ["amp.finite"])[0]
    assert mixed.scope["table"].tobytes() == before.tobytes()
    mixed.scope["amp.loss_scale"] = 256
    REFERENCE.run(mixed, feed)
    REFERENCE.run(program, feed, scope=scope)
    np.testing.assert_allclose(mixed.scope["table"] - before, scope["table"] - before, 5e-3, 1e-5)


def test_control_flow_and_second_gradients(program, half):
    xs, w = og.data("xs", [3, 4, 4]), og.create_parameter([4, 4])

    def step(h, x):
        return og.cond(og.sum(x) > 0, lambda: og.tanh(h @ w + x), lambda: h * x), None

    h, _ = og.scan(step, xs[0], xs)
    _, h = og.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, og.sin(h @ w)), [0, h])
    (slope,) = og.gradients(og.sum(h), xs)
    fetches = [h, slope, *og.gradients(og.sum(slope * slope), w)]
    mixed = og.amp(program, half, **options_for(half, 16))
    mixed = og.Program.parse_from_string(mixed.serialize_to_string())
    assert products(mixed.global_block().ops) == {half.name}
    feed = {"xs": normal(3, 4, 4) + np.reshape([1, -1, 1], (3, 1, 1))}
    found = REFERENCE.run(mixed, feed, [x.name for x in fetches])
    found += og.Executor().run(mixed, feed, [h.name, slope.name])
    exact = REFERENCE.run(program, feed, [*fetches, h, slope])
    for one, other in zip(found, exact, strict=True):
        limit = np.abs(other).max() * (5e-3 if half == "float16" else 4e-2)
        assert 0 < np.abs(one - other).max() < limit


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p: og.amp("model.opg"), "takes a Program, not str"),
        (lambda p: og.amp(p, "float32"), "bfloat16 or float16, not in float32"),
        (lambda p: og.amp(p, loss_scale=8), "takes no loss scaling"),
        (lambda p: og.amp(p, "float16", loss_scale=1000), "power of 2"),
        (lambda p: og.amp(p, "float16", loss_scale="big"), "power of 2"),
        (lambda p: og.amp(p, "float16", growth_interval=0), "at least 1"),
        (lambda p: og.amp(og.amp(p, "float16")), "in mixed precision already"),
    ],
)
def test_a_bad_call_is_refused(program, call, words):
    with pytest.raises(og.Error, match=words):
        call(program)


def test_the_page_runs():
    page = (Path(__file__).parents[3] / "docs" / "precision.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), found := {})
    assert found["value"] < 0.01
    assert 1 <= found["scale"] <= 2**16


@pytest.mark.parametrize("loss_scale", [2.0**10, 2.0**40], ids=["fits", "overflows"])
def test_a_hook_sees_unscaled_gradients_and_changes_no_step(loss_scale):
    seen = []

    class Watch(og.Callback):
        def on_after_backward(self, trainer, grads):
            seen.append({name: gradient.copy() for name, gradient in grads.items()})

    watched, plain = (og.amp(trained(network()), "float16", loss_scale=loss_scale) for _ in "ab")
    for program, callbacks in ((watched, [Watch()]), (plain, [])):
        og.Trainer(program, callbacks, executor=REFERENCE, progress=False).fit([IMAGES] * 2)
    assert state_of(watched) == state_of(plain)
    (exact,) = REFERENCE.run(trained(network()), IMAGES, ["linear_0.weight@GRAD"])
    if loss_scale < 65504:
        np.testing.assert_allclose(seen[0]["linear_0.weight"], exact, atol=2e-3)
    else:
        assert not np.isfinite(seen[0]["linear_0.weight"]).all()


@pytest.mark.parametrize("unit", ["avx2", "amx"])
def test_it_says_when_the_cpu_gains_nothing(program, monkeypatch, recwarn, unit):
    target = with_unit(host.host_target(), unit)
    monkeypatch.setattr(host, "host_target", lambda: target)
    weight = og.create_parameter([20, 40], initializer=0.5)
    (slope,) = og.gradients(og.sum(og.linear(og.data("x", [9, 40]), weight) ** 2), [weight])
    with modelled():
        (found,) = og.Executor().run(og.amp(program), {"x": np.ones((9, 40))}, [slope])
    np.testing.assert_array_equal(found, 9 * 2 * 20)
    said = [
        str(x.message) for x in recwarn if "no instructions to multiply bfloat16" in str(x.message)
    ]
    assert len(said) == (unit == "avx2")
