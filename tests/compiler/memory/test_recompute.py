"""`recompute`, scans in chunks, and `memory_limit`: less memory, and the same results."""

import re
from collections import Counter
from functools import partial

import numpy as np
import pytest
from op_table import normal
from verifying import plans_of

import opgraph as og
from opgraph import nn

ROW = 256 * 32 * 4  # the bytes of one activation
calls = Counter()


def plain(fn, *args):
    return fn(*args)


def arena(program, **sizes):
    return plans_of(program)[-1].arena_bytes(sizes)


def network(call, inner=plain):
    with og.program_guard(og.Program(seed=3)) as program:
        h = og.data("x", ["batch", 32])
        last = [nn.BatchNorm1d(32), nn.ReLU()]

        def block(h):
            for _ in range(2):
                h = inner(
                    nn.Sequential(
                        nn.Linear(32, 32), nn.Dropout(0.2), nn.GELU(), nn.Linear(32, 32), nn.Tanh()
                    ),
                    h,
                )
            return h

        for _ in range(4):
            h = call(block, h)
        h = call(nn.Sequential(*last), h)
        og.optimizer.Adam(0.01).minimize(og.mean(og.dropout(h * h)).named("loss"))
    return program


def trained(program, executor, batch=256):
    losses = [executor.run(program, {"x": normal(batch, 32)}, ["loss"])[0] for _ in range(2)]
    return [x.tobytes() for x in (*losses, *(program.scope[x] for x in program.states()))]


@pytest.fixture(scope="module")
def usual():
    return trained(program := network(plain), og.Executor()), arena(program, batch=256)


def test_recompute_keeps_every_bit_in_less_memory_after_saving(usual, tmp_path):
    sizes = [usual[1]]
    for inner in (plain, og.recompute):
        og.save(network(og.recompute, inner), tmp_path / "m.opg")
        program = og.load(tmp_path / "m.opg")
        assert trained(program, og.Executor()) == usual[0]
        sizes.append(arena(program, batch=256))
    assert sizes[0] / 1.7 > sizes[1] > sizes[2]


def test_a_convolution_that_writes_the_next_calls_padded_input_keeps_it():
    def step(call):
        with og.program_guard(og.Program()) as program:
            h = x = og.data("x", [16, 8, 8, 8])
            block = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 1, 1))
            for _ in range(6):
                h = h + call(block, h)
            fetches = og.gradients(og.sum(h * h), block.parameters())
        found = og.Executor().run(program, {x: normal(*x.shape)}, fetches)
        return [x.tobytes() for x in found], arena(program)

    (expected, whole), (found, size) = step(plain), step(og.recompute)
    assert found == expected and size < 0.7 * whole


def test_a_limit_is_kept_with_every_bit(usual):
    program = network(plain)
    assert trained(program, og.Executor(memory_limit=usual[1] * 2 // 3)) == usual[0]
    assert usual[1] / 2 < arena(program, batch=256) <= usual[1] * 2 // 3


def test_a_run_that_cannot_fit_says_what_would(usual):
    program = network(plain)
    with pytest.raises(og.DeviceError, match="memory_limit is 1000") as caught:
        trained(program, og.Executor(memory_limit=1000))
    assert (caught.type, program.scope.step) == (og.DeviceError, 0)
    least = int(re.search(r"at least (\d+) bytes", str(caught.value))[1])
    assert trained(program, og.Executor(memory_limit=least)) == usual[0]
    assert arena(program, batch=256) <= least < usual[1] / 2


def test_a_larger_batch_recomputes_more(program):
    h = x = og.data("x", ["batch", 32])
    for _ in range(12):
        h = og.tanh(nn.Linear(32, 32)(h))
    fetches, executor, kernels = og.gradients(h * h, x), og.Executor(memory_limit=18 * ROW), []
    for batch in (256, 512):
        executor.run(program, {x: normal(batch, 32)}, fetches)
        assert arena(program, batch=batch) <= 18 * ROW
        kernels.append(len(plans_of(program)[-1].loops.steps))
    assert kernels[0] < kernels[1]


@og.register
class Counted(og.OperatorWithKernel):
    type = "counted_exp"

    def infer(self, x):
        return og.TensorType(x.shape, x.dtype)

    def kernel(self, xp, x):
        calls[self.type] += 1
        return xp.exp(x)

    def grad(self, g, out, x):
        return g * out


@pytest.mark.parametrize("where", ["top", "scan", "vmap"])
def test_merging_equal_ops_does_not_undo_it(program, where):
    x = og.data("x", [1, 64, 64])
    function = partial(og.recompute, lambda x: og.sum(Counted()(x) @ x, 0))
    if where == "vmap":
        y = og.vmap(lambda scale: og.recompute(lambda: og.sum(Counted()(x[0]) @ x[0] * scale, 0)))(
            og.ones([3])
        )
    else:
        y = (
            function(x[0])
            if where == "top"
            else og.scan(lambda _, x: (None, function(x)), None, x)[1]
        )
    calls.clear()
    og.Executor().run(program, {x: normal(1, 64, 64)}, [y, *og.gradients(og.sum(y) ** 2, x)])
    assert calls["counted_exp"] == 2


def test_the_cheapest_value_is_recomputed_first(program):
    x = og.data("x", [256, 32])
    costly, cheap = Counted()(x), og.sin(x)
    h = (costly * cheap) @ normal(32, 32).astype("float32")
    for _ in range(3):
        h = Counted()(h / 9) @ normal(32, 32).astype("float32")
    fetches, feed = og.gradients(og.sum(h) ** 2, x), {x: normal(256, 32)}
    og.Executor().run(program, feed, fetches)
    limit, kernels = arena(program) - ROW // 2, len(plans_of(program)[-1].loops.steps)
    calls.clear()
    og.Executor(memory_limit=limit).run(program, feed, fetches)
    assert calls["counted_exp"] == 4
    assert len(plans_of(program)[-1].loops.steps) > kernels


def recurrence(length, **options):
    with og.program_guard(og.Program(default_dtype="float64")) as program:
        xs, first = og.data("xs", [length]), og.data("first", [40, 8])
        w = og.create_parameter([8, 8], initializer=normal(8, 8) / 3)

        def step(h, x):
            h = og.dropout(og.tanh(h @ w + x), 0.1) + h / 2
            return h, og.sum(h)

        last, ys = og.scan(step, first, xs, **options)
        loss = og.sum(og.sin(ys)) + og.sum(og.dropout(last))
        return program, [last, ys, *og.gradients(loss, [first, xs, w])]


@pytest.mark.parametrize(("length", "reverse"), [("t", False), (23, True), (16, False)])
def test_a_scan_in_chunks_gives_the_same(exe, length, reverse):
    both = [recurrence(length, reverse=reverse, recompute=flag) for flag in (False, True)]
    for count in [length] if length != "t" else [0, 1, 14]:
        feed = {"xs": normal(count), "first": normal(40, 8)}
        (*expected, total), (*found, chunked) = (exe.run(p, feed, fetches) for p, fetches in both)
        np.testing.assert_allclose(chunked, total, 1e-11)  # It is summed chunk by chunk.
        for pair in zip(found, expected, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("by_limit", [False, True], ids=["asked", "by_limit"])
def test_a_scan_in_chunks_keeps_about_the_root_of_its_steps(by_limit):
    steps, feed, step_bytes = 2500, {"xs": normal(2500), "first": normal(40, 8)}, 40 * 8 * 8
    (whole, fetches), (chunked, names) = recurrence("t"), recurrence("t", recompute=not by_limit)
    expected = og.Executor().run(whole, feed, fetches[:2])
    executor = og.Executor(memory_limit=10 * 50 * step_bytes if by_limit else None)
    np.testing.assert_array_equal(executor.run(chunked, feed, names)[1], expected[1])
    assert arena(chunked, t=steps) <= 10 * 50 * step_bytes
    assert chunked.runs == 1


def test_chunks_have_second_derivatives():
    found = []
    for flag in (False, True):
        program, fetches = recurrence(11, recompute=flag)
        with og.program_guard(program):
            again = [og.hessian(og.sum(fetches[0]), "xs"), *og.gradients(fetches[-1] ** 2, "first")]
        found.append(
            og.Executor(compile=False).run(
                program, {"xs": normal(11), "first": normal(40, 8)}, again
            )
        )
    for pair in zip(*found, strict=True):
        np.testing.assert_allclose(*pair, 1e-9)


def test_a_dim_that_the_run_binds_counts_too(program):
    x, executor = og.data("x", [1000]), og.Executor(memory_limit=100_000)
    chosen = x[x > 0]
    y = og.sum(og.cumsum(chosen[:, None] * chosen, 0))
    with pytest.raises(og.DeviceError, match="is 1000, but memory_limit is 100000"):
        executor.run(program, {x: np.ones(1000)}, [y])
    assert executor.run(program, {x: np.arange(1000) < 2}, [y]) == [6]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory_limit": "1GB"}, "in bytes"),
        ({"memory_limit": -1}, "negative"),
        ({"memory_limit": 9, "compile": False}, "compile=True"),
    ],
)
def test_bad_limits(options, words):
    with pytest.raises(og.ArgumentError, match=words):
        og.Executor(**options)
