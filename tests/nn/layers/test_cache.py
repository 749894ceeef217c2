"""`KVCache` gives causal attention, in whatever pieces a text comes."""

import numpy as np
import pytest
from op_table import normal
from op_table.attention import attention
from verifying import plans_of

import opgraph as og
from opgraph.compiler.ir.loops import Kind

TEXT = [normal(2, heads, 60, 16, seed=seed) for seed, heads in enumerate((4, 2, 2))]
FLOATS = [x.astype("float32") for x in TEXT]


@pytest.fixture
def step(program):
    """Makes a cache, and a function that runs a part of `TEXT` through it."""

    def make(exe, dtype="float32"):
        inputs = [
            og.data(name, [2, x.shape[1], "n", 16]) for name, x in zip("qkv", TEXT, strict=True)
        ]
        mixed = og.nn.KVCache(2, 16, 70, 2, dtype=dtype).named("cache")(
            *inputs, og.data("at", ["n"], "int64")
        )

        def run(start, stop, shift=0):
            feed = {x: array[:, :, start:stop] for x, array in zip(inputs, TEXT, strict=True)}
            return exe.run(program, feed | {"at": np.arange(start, stop) + shift}, [mixed])[0]

        return run

    return make


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 3e-3)])
def test_a_prompt_and_then_single_tokens(program, exe, step, dtype, tolerance):
    run = step(exe, dtype)
    program.scope["cache.values"] = np.full((2, 2, 70, 16), np.inf)  # left by an earlier text
    found = [run(*piece) for piece in [(0, 33), (33, 34), (34, 37), (37, 37), (37, 59), (59, 60)]]
    expected = attention(*TEXT, is_causal=True, enable_gqa=True)
    np.testing.assert_allclose(np.concatenate(found, 2), expected, atol=tolerance)


def test_it_is_never_copied_and_a_full_one_is_left_as_it_was(program, step):
    run = step(og.Executor())
    run(0, 20), run(20, 21)
    for plan in plans_of(program):
        used = {x for kernel in plan.loops.steps for x in kernel.buffers()}
        assert not [x for x in used if x.kind is Kind.TEMPORARY and x.size == 2 * 2 * 70 * 16]
    before = program.scope["cache.keys"]
    with pytest.raises(og.RunError, match="position 70 lies outside a cache of 70 tokens"):
        run(21, 23, shift=48)
    np.testing.assert_array_equal(program.scope["cache.keys"], before)


def test_it_is_no_weight_and_refuses_other_heads(program):
    cache = og.nn.KVCache(2, 8, 5)
    assert cache.state_dict() == {}
    with pytest.raises(og.ShapeError, match="does not fit the cache"):
        cache(*[og.zeros([1, 3, 1, 8])] * 3, [0])


def by_scan(token, count):
    return og.scan(lambda _, at: (None, token(at)), None, og.arange(count))[1]


def by_while_loop(token, count):
    def body(at, all):
        return at + 1, og.where(og.arange(count)[:, None, None, None] == at, token(at), all)

    return og.while_loop(lambda at, _: at < count, body, [0, og.zeros([count, 2, 4, 16])])[1]


def by_nested_scans(token, count):
    pairs = by_scan(lambda pair: by_scan(lambda at: token(2 * pair + at), 2), count // 2)
    return og.flatten(pairs, 0, 1)


def by_branches_in_a_scan(token, count):
    return by_scan(lambda at: og.cond(at % 2 == 0, lambda: token(at), lambda: token(at)), count)


@pytest.mark.parametrize("prompt", [0, 5])
@pytest.mark.parametrize("loop", [by_scan, by_while_loop, by_nested_scans, by_branches_in_a_scan])
def test_a_loop_passes_it_from_trip_to_trip(program, exe, tmp_path, loop, prompt):
    cache, text = og.nn.KVCache(2, 16, 12, 2).named("cache"), [og.constant(x) for x in FLOATS]

    def attended(positions):
        return cache(*(x[:, :, positions] for x in text), positions)

    if prompt:
        attended(og.arange(prompt))
    # A plain read sees the state at the run's start, which is zeros.
    mixed = loop(lambda at: attended((prompt + at)[None])[:, :, 0] + og.sum(cache.keys), 6)
    og.save(program.clone(for_test=True), tmp_path / "loop.opg")
    loaded = og.load(tmp_path / "loop.opg")
    assert "= cached_attention(" in str(loaded)
    expected = attention(*TEXT, is_causal=True, enable_gqa=True)[:, :, prompt : prompt + 6]
    (found,) = exe.run(loaded, {}, [mixed.name])
    np.testing.assert_allclose(np.moveaxis(found, 0, 2), expected, atol=1e-5)
    filled = np.s_[:, :, : prompt + 6]
    np.testing.assert_array_equal(loaded.scope["cache.keys"][filled], FLOATS[1][filled])
