"""The tiled attention kernels against the op's definition."""

import dataclasses

import numpy as np
import pytest
from fuzz.fences import strict_memory

import opgraph as og
from opgraph.compiler.ir.loops import ClaimedKernel
from opgraph.executor.cpu.claims import attention
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cpu.plan import NativePlan
from opgraph.executor.schedule import bytes_of

rng = np.random.default_rng(0)
LOWEST = np.finfo(np.float32).min


@pytest.fixture(autouse=True)
def short_sequences_in_tiles(monkeypatch):
    monkeypatch.setattr(attention, "FEWEST_KEYS", 8)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def heads(queries, keys, batch=(2,), features=16):
    return [normal(*batch, n, features) for n in (queries, keys, keys)]


def window(queries, keys, width):
    distance = np.arange(queries)[:, None] - np.arange(keys)
    return (distance >= 0) & (distance < width)


def built(arrays, named=False, **options):
    """A program that fetches attention and all its gradients, and a feed for it."""
    names = {size: f"n{size}" for size in (arrays[0].shape[-2], arrays[1].shape[-2]) if named}
    with og.program_guard(og.Program()) as program:
        xs = [
            og.data(f"x{i}", [names.get(n, n) for n in x.shape], x.dtype)
            for i, x in enumerate(arrays)
        ]
        y = og.scaled_dot_product_attention(*xs, **options)
        sources = [x for x in xs if x.dtype != bool][: 3 + (len(xs) > 3 and arrays[3].min() > -9)]
        fetches = [y, *og.gradients(y, sources, [og.data("g", y.shape)])]
    shape = [int(str(size).lstrip("n")) for size in y.shape]
    return program, dict(zip(xs, arrays, strict=True)) | {"g": normal(*shape)}, fetches


def kernels(plan):
    return [x.template.name for x in plan.loops.steps if isinstance(x, ClaimedKernel)]


def check(arrays, target=None, **options):
    program, feed, fetches = built(arrays, **options)
    plan = NativePlan(program, fetches, target or host_target(), 2)
    assert kernels(plan) == ["attention", "attention's adjoints"]
    found, program.runs = plan.run(feed, program.scope), 0
    with np.errstate(all="ignore"):
        expected = og.Executor(compile=False).run(program, feed, fetches)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)
    return found


CASES = {
    "plain": (heads(20, 33), {}),
    "several blocks": (heads(400, 1201, (1,)), {"named": True}),
    "causal": (heads(610, 610, (1,)), {"is_causal": True}),
    "causal with few keys": (heads(50, 9), {"is_causal": True, "scale": -0.3}),
    "sliding": ([*heads(700, 700, ()), window(700, 700, 40)], {"named": True}),
    "blind rows": ([*heads(30, 20), window(30, 20, 3)], {}),
    "padding": ([*heads(17, 40, (2, 3)), np.arange(40) < [[[[40]]], [[[5]]]]], {"is_causal": True}),
    "lowest": ([*heads(60, 50), np.where(window(60, 50, 4), 0, LOWEST).astype("f")], {}),
    "lowest and causal": (
        [*heads(40, 40), np.where(np.arange(40) > 20, 0, LOWEST).astype("f")],
        {"is_causal": True},
    ),
    "bias": ([*heads(19, 23, (2, 3)), normal(3, 19, 23)], {"is_causal": True}),
    "bias of keys": ([*heads(19, 23), normal(2, 1, 23)], {}),
    "grouped": (
        [normal(2, 6, 13, 24), normal(2, 2, 9, 24), normal(2, 2, 9, 10)],
        {"enable_gqa": True},
    ),
    "broadcast": ([normal(3, 13, 8), normal(1, 9, 8), normal(2, 1, 9, 72)], {"dropout_p": 0.3}),
    "dropout": (heads(200, 45), {"dropout_p": 0.5, "named": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    arrays, options = CASES[case]
    with strict_memory():
        check(arrays, **options)


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_other_machines(vector_bytes):
    target = dataclasses.replace(
        host_target(), vector_bytes=vector_bytes, registers=32, second_cache=1 << 16
    )
    with strict_memory():
        check([*heads(210, 421, (1,), 20), window(210, 421, 150)], target)


@pytest.mark.parametrize("odd", [np.nan, np.inf])
@pytest.mark.parametrize("which", range(3))
def test_a_hidden_value_that_is_not_finite_spreads_as_in_the_definition(which, odd):
    arrays = heads(64, 64)
    arrays[which][0, 50, 3] = odd
    assert np.isnan(check(arrays, is_causal=True)[1]).any()


def test_scores_far_apart():
    query, key, value = heads(16, 1300, ())
    key *= np.linspace(0, 8, 1300, dtype="f")[:, None]  # The peak keeps rising.
    program, feed, (y, *_) = built([query, key, value])
    found, expected = (og.Executor(compile=x).run(program, feed, [y]) for x in (True, False))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_empty_and_short_sequences():
    program, _, fetches = built(heads(20, 30), named=True, is_causal=True)
    for queries, keys in [(0, 5), (3, 0), (1, 1), (1, 40)]:
        feed = dict(zip(["x0", "x1", "x2"], heads(queries, keys), strict=True))
        feed["g"] = normal(2, queries, 16)
        runs = (og.Executor(compile=x).run(program, feed, fetches) for x in (True, False))
        for ours, theirs in zip(*runs, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_the_same_bits_on_any_number_of_threads():
    program, feed, fetches = built(heads(600, 600, (1,)), is_causal=True)
    first, second = (og.Executor(threads=n).run(program, feed, fetches) for n in (1, 3))
    assert all(map(np.array_equal, first, second))


def test_no_buffer_holds_the_scores():
    program, _, fetches = built(heads(2048, 2048, (8,), 64), is_causal=True)
    plan = NativePlan(program, fetches, host_target(), 1)
    buffers = {buffer for step in plan.loops.steps for buffer in step.buffers()}
    assert max(bytes_of(buffers, {}).values()) < 2048 * 2048 * 4 / 3


@pytest.mark.parametrize(
    ("keys", "named", "count"), [(64, False, 0), (64, True, 2), (256, False, 2)]
)
def test_only_sequences_that_may_be_long_get_tiles(monkeypatch, keys, named, count):
    monkeypatch.undo()
    program, _, fetches = built(heads(keys, keys), named)
    assert len(kernels(NativePlan(program, fetches, host_target(), 1))) == count


def test_a_second_derivative():
    program, feed, (_, *gradients) = built(heads(12, 12), is_causal=True, dropout_p=0.2)
    with og.program_guard(program):
        fetches = og.gradients(sum(og.sum(x * x) for x in gradients), ["x0", "x1", "x2"])
    found, program.runs = og.Executor().run(program, feed, fetches), 0
    np.testing.assert_allclose(
        found, og.Executor(compile=False).run(program, feed, fetches), atol=1e-4
    )


@og.register
class Layer(og.CompositeOp):
    type = "attention_layer"

    def decompose(self, query, value):
        return dropped(query, value)


def dropped(query, value):
    return og.scaled_dot_product_attention(query, query, value, dropout_p=0.5)


SETTINGS = {
    "plain": dropped,
    "twice": lambda x, value: dropped(x, dropped(x, value)),
    "composite": lambda x, value: Layer()(x, Layer()(x, value)),
    "branch": lambda x, value: og.cond(og.sum(x * x) > 0, lambda: dropped(x, value), lambda: value),
    "loop": lambda x, value: og.scan(lambda h, _: (dropped(x, h), None), value, length=3)[0],
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_adjoints_see_the_draws_of_their_attention(program, exe, tmp_path, setting):
    """The result is linear in the values, so with equal draws both sums are the same."""
    x, value, g = (og.data(name, ["batch", 12, 8]) for name in ("x", "value", "g"))
    loss = og.sum(SETTINGS[setting](x, value) * g).named("loss")
    og.sum(og.gradients(loss, value)[0] * value).named("adjoint")
    feed = {name: abs(normal(2, 12, 8)) for name in ("x", "value", "g")}
    og.save(program, tmp_path / "model.opg")
    for copy in (program, og.load(tmp_path / "model.opg"), og.distributed.data_parallel(program)):
        first, second = (exe.run(copy, feed, ["loss", "adjoint"]) for _ in range(2))
        np.testing.assert_allclose(*first, rtol=1e-5)
        assert first[0] != second[0]


def test_a_test_clone_has_the_gradients_without_dropout():
    arrays = heads(12, 12)
    (program, feed, fetches), (plain, _, others) = (built(arrays, dropout_p=p) for p in (0.5, 0))
    feed = {getattr(x, "name", x): array for x, array in feed.items()}
    found = og.Executor().run(program.clone(for_test=True), feed, [x.name for x in fetches])
    np.testing.assert_array_equal(found, og.Executor().run(plain, feed, others))
