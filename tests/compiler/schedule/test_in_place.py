"""A cache is written in place, and a run that fails leaves it as it was."""

import numpy as np
import pytest

import opgraph as og
from opgraph.compiler.ir.loops import Kind, all_steps
from opgraph.executor.cpu.runtime.workspace import Workspace

SHAPE = 2, 500, 16
FIRST = np.random.default_rng(0).normal(size=SHAPE).astype("float32")


def written(cache, places, rows, mode="replace"):
    if mode == "add":
        return og.index_add(cache, 1, places, rows)
    return og.scatter(cache, 1, og.expand(places[:, None], rows.shape), rows)


def new_cache(name="cache"):
    return og.create_global_var(SHAPE, FIRST, name=name)


def whole_copies(plan):
    buffers = {x for step in all_steps(plan.loops.steps) for x in step.buffers()}
    return [x for x in buffers if x.kind is Kind.TEMPORARY and x.size == FIRST.size]


@pytest.fixture
def places(fed):
    return fed("n", array=[7, 3, 7], dtype="int64")


@pytest.fixture
def rows(fed):
    return fed(2, "n", 16, n=3)


@pytest.mark.parametrize("mode", ["replace", "add"])
def test_a_cache_that_is_read_after_its_write_is_not_copied(
    places, rows, agree, compile_plan, mode
):
    cache = new_cache()
    total = og.sum(og.assign(cache, written(cache, places, rows, mode)) ** 2, 1)
    agree(total, steps=3, tolerance=1e-4)
    assert not whole_copies(compile_plan(total))


def test_who_reads_the_old_value_or_fetches_the_new_still_gets_it(places, rows, agree):
    cache = new_cache()
    new = og.assign(cache, written(cache, places, rows))
    agree(og.amax(new - cache, 1), steps=2)
    agree(new, og.amax(new), steps=2)


def test_a_loop_writes_the_cache_that_it_carries_in_place(fed, agree, compile_plan):
    def step(cache, now):
        place, rows = now
        cache = written(cache, place, rows)
        return cache, og.amax(cache, 1)

    places = fed(array=[[4], [9], [4], [0]], dtype="int64")
    last, peaks = og.scan(step, fed(array=FIRST), (places, fed(4, 2, 1, 16) * 9))
    agree(peaks, last)
    assert len(whole_copies(compile_plan(peaks))) == 1


@pytest.fixture
def chain(places, rows, fed):
    """Two caches and a counter. The inputs that it gives can fail a run between and after those."""
    picks, x = [fed(1, array=[1], dtype="int64") for _ in range(2)], rows
    for at, pick in enumerate(picks):
        cache = new_cache(f"cache{at}")
        new = og.assign(cache, written(cache, places, x))
        late = pick + og.cast(og.amax(new) > 1e9, "int64")
        x = x + og.index_select(new, 1, late)
    count = og.create_global_var([], 0, name="count")
    og.assign(count, count + 1)
    return x, [places, *picks]


def assert_untouched(scope):
    for name in ("cache0", "cache1"):
        np.testing.assert_array_equal(scope[name], FIRST)
    assert (scope["count"], scope.step) == (0, 0)


@pytest.mark.parametrize("guarded", ["0", "1"])
@pytest.mark.parametrize("bad", range(3))
def test_a_failed_run_puts_the_rows_back(program, feed, agree, chain, monkeypatch, bad, guarded):
    monkeypatch.setenv("OPGRAPH_DEBUG_MEMORY", guarded)
    y, indices = chain
    name = indices[bad].name
    with pytest.raises(og.RunError, match=r"index 50[17] is out of range"):
        og.Executor().run(program, feed | {name: feed[name] + 500}, [y])
    assert_untouched(program.scope)
    agree(y, steps=2)


def test_an_interrupt_in_mid_run_puts_the_rows_back(
    program, feed, chain, compile_plan, monkeypatch
):
    plan, advance = compile_plan(og.masked_select(chain[0], chain[0] > 0)), Workspace.advance
    assert len(plan.loops.undo) == 2

    def interrupted(self, at, single):
        advance(self, at, single)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Workspace, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        plan.run(feed, program.scope)
    assert_untouched(program.scope)
    plan.run(feed, program.scope)
    assert program.scope["count"] == 1 and (program.scope["cache1"] != FIRST).any()
