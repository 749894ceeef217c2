"""Binding a dim redoes only what depends on it, and leaves nothing stale."""

import numpy as np

import opgraph as og
from opgraph.executor import execution, schedule


def test_the_work_of_a_run_grows_as_the_number_of_its_dims(monkeypatch):
    evaluated, value_of = [], execution.value_of

    def counting(size, sizes):
        evaluated.append(size)
        return value_of(size, sizes)

    for module in (execution, schedule):
        monkeypatch.setattr(module, "value_of", counting)

    def work(count):
        with og.program_guard(og.Program()) as program:
            x = og.data("x", [8])
            fetches = [og.masked_select(x, x > n % 2) for n in range(count)]
        for _ in range(2):
            evaluated.clear()
            found = og.Executor().run(program, {"x": np.arange(8, dtype="float32")}, fetches)
        assert [len(y) for y in found] == [7 - n % 2 for n in range(count)]
        return len(evaluated)

    few, more, most = map(work, (4, 8, 12))
    assert 0 < most - more == more - few


def test_a_size_of_two_dims_follows_either_from_trip_to_trip(fed, agree):
    def step(total, row):
        a, b = (og.masked_select(part, part > 0) for part in og.chunk(row, 2, 0))
        return total + og.sum(og.cumsum(og.outer(a, b), 0)), None

    rows = [[1, 0, 2, 0], [1, 0, 2, 3], [4, 5, 2, 3], [4, 5, 2, 3], [0, 0, 1, 1], [1, 2, 3, 0]]
    xs = fed(array=rows)
    kept = og.masked_select(xs, xs > 2)
    agree(og.scan(step, 0.0, xs)[0] * kept, steps=2)
