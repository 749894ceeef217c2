"""An exported model fails on the sizes that its program refuses, and agrees on the others."""

import numpy as np
import onnx
import pytest
from op_table.exported import Exported

import opgraph as og
from opgraph.ops.tensor.checks import bind_dim, check


def in_branch(x, y):
    return og.cond(og.sum(x) > 3, lambda: og.sum(x + y), lambda: og.sum(y))


def in_loop(x, y):
    return og.scan(lambda total, _: (total + og.sum(x * y), total), 0.0, og.zeros([2]))[0]


def by_one_bool(x, y):
    return check(x, og.constant(y.shape[0]) == 1, "the axis cannot be squeezed") * og.sum(y)


def on_a_bound_dim_in_a_loop(x, y):
    def step(total):
        return [total + og.sum(og.masked_select(x, x > 1) + y)]

    return og.while_loop(lambda total: total < 5, step, [0.0])[0]


def negative_size(x, y):
    count = bind_dim(og.cast(og.sum(x) - og.sum(y), "int64"), "count")
    return og.sum(og.narrow(og.ones([9]), 0, 0, count))


# What is built of x[n] and y[m], lengths that it takes, and lengths that it refuses.
CASES = {
    "broadcast": (lambda x, y: x + y, [(3, 3), (1, 1), (0, 0)], [(3, 1), (1, 3), (0, 1)]),
    "small output": (lambda x, y: og.sum(x - y), [(2, 2)], [(2, 1)]),
    "fixed size": (lambda x, y: x * og.ones([3]) + og.sum(y), [(3, 2)], [(1, 2)]),
    "narrow": (lambda x, y: og.narrow(x, 0, 1, y.shape[0]), [(3, 2), (4, 1)], [(3, 3)]),
    "index": (lambda x, y: og.sum(y) + x[2:3] + x[2], [(3, 1)], [(2, 1)]),
    "reshape": (lambda x, y: og.reshape(x, [y.shape[0], 2]) + og.sum(y), [(4, 2)], [(6, 2)]),
    "empty maximum": (lambda x, y: og.max(x) + og.sum(y), [(1, 0)], [(0, 1)]),
    "unread input": (lambda x, y: og.zeros_like(x) + og.zeros_like(y), [(2, 2)], [(2, 1)]),
    "branch": (in_branch, [(3, 3), (2, 1), (1, 4)], [(3, 1)]),
    "loop": (in_loop, [(2, 2)], [(2, 1)]),
    "scan": (
        lambda x, y: og.scan(lambda t, v: (t + v[0] * v[1], t), 0.0, (x, y))[0],
        [(2, 2)],
        [(2, 3)],
    ),
    "bound dim": (lambda x, y: og.masked_select(x, x > 1) + y, [(3, 2)], [(3, 1)]),
    "bound dim in a loop": (on_a_bound_dim_in_a_loop, [(3, 2)], [(3, 1)]),
    "negative size": (negative_size, [(2, 1)], [(1, 2)]),
    "one bool": (by_one_bool, [(2, 1), (0, 2)], [(2, 2)]),
}


def assert_agrees(build, good, bad, names=("n", "m")):
    with og.program_guard(og.Program()) as program:
        fetches = [build(og.data("x", [names[0]]), og.data("y", [names[1]]))]
    exported, exe = Exported(program, fetches), og.Executor(compile=False)
    for lengths in (*good, *bad):
        feed = {name: np.arange(1.0, n + 1) for name, n in zip("xy", lengths, strict=True)}
        if lengths in good:
            found, expected = (one.run(program, feed, fetches)[0] for one in (exported, exe))
            np.testing.assert_array_equal(found, expected, strict=True)
            continue
        with pytest.raises(og.Error):
            exe.run(program, feed, fetches)
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            exported.run(program, feed, fetches)
    return exported.model


@pytest.mark.parametrize("name", CASES)
def test_a_model_refuses_what_its_program_does(name):
    assert_agrees(*CASES[name])


def test_a_dim_has_one_size_in_all_inputs():
    assert_agrees(og.add, [(2, 2)], [(2, 1), (1, 2)], ("n", "n"))


def test_a_check_that_must_fail_does_so_only_in_a_branch_that_is_taken():
    def build(x, y):
        total = og.sum(y)
        return og.cond(og.sum(x) > 1, lambda: check(total, og.constant(False), "no"), lambda: total)

    assert_agrees(build, [(1, 2)], [(2, 2)])


def test_the_failure_says_what_is_wrong_and_survives_an_import(tmp_path):
    with og.program_guard(og.Program()) as program:
        part = og.narrow(og.data("x", ["n"]), 0, 0, 3).named("part")
    exported = Exported(program, [part])
    with pytest.raises(Exception, match="goes beyond axis 0"):
        exported.run(program, {"x": [1, 2]}, [part])
    onnx.save(exported.model, tmp_path / "m.onnx")
    imported, exe = og.from_onnx(tmp_path / "m.onnx"), og.Executor()
    assert exe.run(imported, {"x": [1, 2, 3, 4]}, ["part"])[0].tolist() == [1, 2, 3]
    with pytest.raises(og.Error):
        exe.run(imported, {"x": [1, 2]}, ["part"])


def test_only_the_smallest_end_is_copied_and_without_conditions_nothing_is():
    with og.program_guard(og.Program()) as program:
        x = og.data("x", ["n", 3])
        wide = og.nn.Linear(3, 500)(x)
        plain, bounded = og.relu(wide).named("plain"), og.narrow(wide, 0, 0, 200).named("bounded")

    def nodes(fetch, kind):
        return [n for n in Exported(program, [fetch]).model.graph.node if n.op_type == kind]

    assert nodes(plain, "Gather") == nodes(plain, "Shape") == []
    assert [node.input[0] for node in nodes(bounded, "Unsqueeze")] == ["x"]


def test_the_windows_of_a_network_are_one_condition():
    def build(x, y):
        x = og.reshape(x, [1, 1, -1])
        for _ in range(3):
            x = og.max_pool1d(x, 3, 2)
        return x + og.sum(y)

    model = assert_agrees(build, [(15, 1), (40, 1)], [(14, 1), (2, 1)])
    assert [node.op_type for node in model.graph.node].count("LessOrEqual") == 1


def test_an_imported_branch_of_another_rank_fails_in_the_export_too(tmp_path):
    graph = """g (float[B, T] x) => (float[B] y) <int64[1] one = {1}> {
        length = Shape<start = 1>(x)  is_one = Equal(length, one)
        h = If(is_one) <then_branch = a () => (s) { s = Squeeze(x, one) },
                        else_branch = b () => (k) { k = Identity(x) }>
        y = Relu(h) }"""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {graph}')
    onnx.save(model, tmp_path / "m.onnx")
    exported = Exported(og.from_onnx(tmp_path / "m.onnx"), ["y"])
    assert exported.run(None, {"x": [[-1], [2]]}, ["y"])[0].tolist() == [0, 2]
    with pytest.raises(Exception, match="out of data bounds"):
        exported.run(None, {"x": [[1, 2], [3, 4]]}, ["y"])
