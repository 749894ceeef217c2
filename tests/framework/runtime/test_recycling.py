"""The memory of large results is used again."""

import numpy as np

import opgraph as og
from opgraph.framework.runtime import recycling


def test_a_fetch_keeps_its_memory_while_a_view_of_it_is_left(program):
    y, x = -og.data("x", [256, 256]), np.ones((256, 256), "float32")

    def run(x):
        return og.Executor().run(program, {"x": x}, [y])[0]

    row = run(x)[0]
    address, other = row.ctypes.data, run(x * 2)
    assert other.ctypes.data != address and (row == -1).all()
    del row
    assert run(x).ctypes.data == address


def test_spare_memory_is_bounded_and_follows_the_sizes(monkeypatch):
    monkeypatch.setattr(recycling, "MOST_SPARE", 4 << 20)
    recycler = recycling.Recycler()
    for size, spare in ((1 << 20, 4 << 20), (3 << 20, 3 << 20)):
        arrays = [recycler.empty((size,), np.dtype("uint8")) for _ in range(8)]
        del arrays
        assert recycler.spare_bytes == spare
