"""`opgraph profile`."""

import json
from pathlib import Path

import numpy as np

import opgraph as og
from opgraph.executor.debug.profile import profile


def test_it_lists_kernels_with_their_ops_and_writes_a_trace(opgraph):
    before = Path("model.opg").read_bytes()
    result = opgraph("profile model.opg --batch-size 5 --runs 2 --trace trace.json")
    title, header, *rows, _ = result.stdout.splitlines()
    assert f"in {len(rows)} kernels" in title
    assert header.split() == ["ms", "share", "calls", "GFLOP/s", "GB/s", "kernel", "ops"]
    assert any("dropout" in row and "conftest.py:" in row for row in rows)
    assert "made up x float32[5, 2]" in result.stderr
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert len(events) == len(rows)
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
    assert Path("model.opg").read_bytes() == before


def test_it_counts_the_operations_bytes_and_calls_of_a_product_in_a_loop():
    program = og.Program()
    with og.program_guard(program):
        xs, w = og.data("xs", [3, "batch", 20]), og.data("w", [20, 16])
        _, ys = og.scan(lambda carry, x: (carry, x @ w), None, xs)
    feed = {"xs": np.ones((3, 7, 20), "float32"), "w": np.ones((20, 16), "float32")}
    (product,) = [k for k in profile(program, feed, [ys], runs=1).kernels if "product" in k.kind]
    assert (product.kind, product.calls) == ("product 7x16x20", 3)
    assert product.operations == 3 * 2 * 7 * 16 * 20
    assert product.bytes == 3 * (4 * (7 * 20 + 20 * 16 + 7 * 16) + 8)  # and the trip's number


def test_it_totals_the_layers_forward_and_backward(opgraph):
    with og.program_guard(og.Program()) as program:
        x = og.data("x", ["batch", 2, 9, 9])
        for name in ("stem.first", "stem.second", "head"):
            with og.name_scope(name):
                x = og.nn.Conv2d(2, 2, 2)(x)
        og.optimizer.SGD(0.1).minimize(og.sum(x * x))
    og.save(program, "net.pb")
    found = json.loads(opgraph("profile net.pb --runs 1 --depth 1 --json").stdout)
    products = {x["layer"].rpartition(".")[0] for x in found["kernels"] if "product" in x["kind"]}
    assert products == {"stem.first", "stem.second", "head"}
    stem = [x["seconds"] for x in found["kernels"] if x["layer"].startswith("stem.")]
    assert {"layer": "stem", "seconds": sum(stem), "kernels": len(stem)} in found["layers"]
    assert "stem.second" in opgraph("profile net.pb --runs 1").stdout.partition("By layer")[2]
