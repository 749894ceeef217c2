"""`og.to_onnx`: what a model holds, what is refused, and how its files are written."""

import errno
import os
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from op_table import normal
from op_table.exported import run_session, session_of
from op_table.harness import assert_all_close

import opgraph as og
from opgraph import nn
from opgraph.framework import registry
from opgraph.framework.runtime.job import Job
from opgraph.interop.onnx.exporter import writer


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with og.program_guard(og.Program(seed=3)) as program:
        yield program


@pytest.fixture
def own_ops(monkeypatch):
    """What a test registers is forgotten after it."""
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))


def assert_matches(program, fetches, *feeds):
    og.to_onnx(program, "m.onnx", fetches)
    session, clone = session_of("m.onnx"), program.clone(for_test=True)
    for feed in feeds:
        expected = og.Executor(compile=False).run(clone, feed, fetches)
        assert_all_close(list(run_session(session, feed).values()), expected, "output")
    return onnx.load("m.onnx").graph


def declared(values):
    shapes = {x.name: x.type.tensor_type.shape.dim for x in values}
    return {name: [d.dim_param or d.dim_value for d in shape] for name, shape in shapes.items()}


def kinds(graph):
    return Counter(node.op_type for node in graph.node if node.op_type != "Constant")


def test_names_and_dims_are_kept(program):
    x, spare = og.data("x", ["batch", "length"]), og.data("Constant", [2])
    og.data("unused", ["batch"])
    sized = og.data("sized", ["count"])
    fetches = [
        og.concat([x, x], 1).named("twice"),
        og.ones(sized.shape).named("ones"),
        og.identity(x).named("same"),
        og.concat([x, x], 1).named("again"),
        og.create_parameter([1], name="w", initializer=2),
        spare,
    ]
    feeds = [{"x": normal(n, 3), "sized": normal(n + 1), "Constant": normal(2)} for n in (0, 2)]
    graph = assert_matches(program, fetches, *feeds)
    assert declared(graph.input) == {"x": ["batch", "length"], "Constant": [2], "sized": ["count"]}
    assert list(declared(graph.output)) == [x.name for x in fetches]
    assert declared(graph.output)["twice"] == ["batch", "2*length"]


def test_a_training_program_exports_its_test_clone_and_is_left_alone(program):
    x, y = og.data("x", ["batch", 4]), og.data("y", ["batch"], "int64")
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 3))
    logits = model(x).named("logits")
    (saliency,) = og.gradients(logits[:, 0], x)
    og.optimizer.Adam(0.1).minimize(og.cross_entropy(logits, y))
    og.Executor(compile=False).run(program, {"x": normal(5, 4), "y": [0, 1, 2, 0, 1]})

    def snapshot():
        state = {x.name: program.scope[x].tobytes() for x in program.states()}
        return state, program.scope.step, program.serialize_to_string()

    before, feed = snapshot(), {"x": normal(2, 4)}
    graph = assert_matches(program, [logits, saliency], feed, feed)
    assert snapshot() == before
    assert list(declared(graph.input)) == ["x"]
    assert len(graph.initializer) == 8
    assert {x.name for x in graph.initializer} > {x.name for x in program.parameters()}


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_program_in_mixed_precision_exports(program, half):
    x = og.data("x", ["length", "batch", 4])
    y = nn.Linear(6, 2)(nn.GRU(4, 6)(x)[0])
    scores = og.cast(y, "float32").named("scores")
    og.optimizer.SGD(0.1).minimize(og.mean(scores**2))
    mixed, feed = og.amp(program, half), {"x": normal(3, 2, 4)}
    og.to_onnx(mixed, "m.onnx", ["scores"])
    (expected,) = og.Executor(compile=False).run(mixed.clone(for_test=True), feed, ["scores"])
    found = run_session(session_of("m.onnx"), feed)["scores"]
    np.testing.assert_allclose(found, expected, rtol=2**-7)


def test_layers_become_one_node_each(program):
    images = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d(2))
    head = nn.Sequential(nn.Flatten(), nn.Linear(16, 5), nn.GELU(), nn.LayerNorm(5), nn.Softmax(1))
    y = head(images(og.data("x", ["batch", 2, 6, 6])))
    graph = assert_matches(program, [y], {"x": normal(3, 2, 6, 6)})
    assert list(kinds(graph).elements()) == [
        *("Conv", "BatchNormalization", "Relu", "AveragePool", "Reshape"),
        *("Gemm", "Gelu", "LayerNormalization", "Softmax"),
    ]


def test_a_second_gradient_goes_through_loops_and_branches(program):
    x, rate = og.data("x", ["n", 2]), og.data("rate", [])

    def step(carry, row):
        new = og.cond(row[0] > 0, lambda: og.sin(carry + row), lambda: carry * row * rate)
        return new, new

    _, states = og.scan(step, og.ones([2]), x, reverse=True)
    (energy,) = og.while_loop(lambda e: e < 9, lambda e: e * rate + 1, [og.sum(states**2) / 9])
    (force,) = og.gradients(energy, x)
    fetches = [energy, force, *og.gradients(og.sum(force**2), [x, rate])]
    assert_matches(program, fetches, *({"x": normal(n, 2), "rate": 1.2} for n in (0, 1, 5)))


def test_draws_are_new_in_each_run_and_trip_but_their_gradient_sees_the_same(program):
    x = og.data("x", [2000])
    _, noisy = og.scan(lambda carry, _: (carry, x * og.rand_like(x)), x, length=2)
    og.to_onnx(program, "m.onnx", [noisy, *og.gradients(noisy, x)])
    session = session_of("m.onnx")
    (first, slope), (second, _) = (
        run_session(session, {"x": np.ones(2000)}).values() for _ in "12"
    )
    np.testing.assert_array_equal(slope, first[0] + first[1])
    assert np.corrcoef([*first, *second]) == pytest.approx(np.eye(4), abs=0.1)
    assert first.mean() == pytest.approx(0.5, abs=0.03)


def test_checks_of_elements_are_left_out_but_an_index_past_the_end_still_fails(program):
    rows = og.embedding(og.data("ids", ["n"], "int64"), np.float32([[1], [2]])).named("rows")
    og.to_onnx(program, "m.onnx", [rows])
    assert run_session(session_of("m.onnx"), {"ids": [-1]})["rows"] == 2
    with pytest.raises(Exception, match="out of data bounds"):
        run_session(session_of("m.onnx"), {"ids": [2]})


def test_own_composites_export_and_all_own_kernels_are_listed(program, own_ops):
    class Kernel(og.OperatorWithKernel):
        def infer(self, x):
            return x.type

        def kernel(self, xp, x):
            return x

    first, second = (og.register(type(name, (Kernel,), {"type": name})) for name in ("one", "two"))

    @og.register
    class Mish(og.CompositeOp):
        type = "own_mish"

        def decompose(self, x):
            return x * og.tanh(og.softplus(x))

    x = og.data("x", [3])
    y = og.cond(x[0] > 0, lambda: second()(x), lambda: first()(x)) + first()(x)
    assert_matches(program, [Mish()(x)], {"x": normal(3)})
    before = Path("m.onnx").read_bytes()
    with pytest.raises(
        og.ProgramError, match=r"test_form.*\n  two, built at .*\n  one, built at .*$"
    ):
        og.to_onnx(program, "m.onnx", [y])
    assert Path("m.onnx").read_bytes() == before


def test_a_collective_is_refused_among_other_ranks(program, monkeypatch):
    monkeypatch.setattr("opgraph.interop.onnx.exporter.movement.current_job", lambda: Job(0, 2))
    with pytest.raises(og.ProgramError, match="all_reduce, which needs other ranks"):
        og.to_onnx(program, "m.onnx", [og.all_reduce(og.data("x", [2]))])


@pytest.mark.parametrize(
    ("path", "fetches", "message"),
    [
        ("m.onnx", [], "fetch_list is empty"),
        ("m.onnx", ["nothing"], "no variable named 'nothing'"),
        ("m.onnx", ["sizeless"], "no input of the program has the dim n"),
        ("m.onnx", ["deep"], "more than 30 deep"),
        (".", ["x"], "no regular file"),
        (None, ["x"], "path"),
    ],
)
def test_a_mistake_writes_nothing(program, path, fetches, message):
    def nested(depth):
        return og.cond(x > 0, lambda: nested(depth - 1), lambda: x) if depth else -x

    x = og.data("x", [])
    og.ones(["n"]).named("sizeless")
    nested(31).named("deep")
    with pytest.raises(og.Error, match=message):
        og.to_onnx(program, path, fetches)
    assert os.listdir() == []


@pytest.fixture
def large(program, monkeypatch):
    """The fetches of a program that is too large for one file, with a constant in a branch."""
    monkeypatch.setattr(writer, "LARGEST_FILE", 20_000)
    hidden = nn.Linear(50, 60)(og.data("x", ["batch", 50]))
    return [
        og.cond(
            og.sum(hidden) < 1e9, lambda: hidden @ normal(60, 70), lambda: og.pad(hidden, [0, 10])
        )
    ]


def test_large_weights_go_beside_the_model_and_leave_with_it(program, large, monkeypatch):
    feed = {"x": normal(2, 50)}
    for scale in (1, 2):
        program.scope[program.parameters()[0]] = normal(60, 50) / 9 * scale
        assert_matches(program, large, feed)
        assert sorted(path.suffix for path in Path().iterdir()) == [".data", ".onnx"]
        assert Path("m.onnx").stat().st_size < 2000
    monkeypatch.setattr(writer, "LARGEST_FILE", 40_000)
    assert_matches(program, large, feed)
    assert os.listdir() == ["m.onnx"]


@pytest.mark.parametrize("failing", [".data", ".onnx"])
@pytest.mark.parametrize("scale", [1, 2])
def test_a_failed_export_leaves_the_older_files_whole(program, large, monkeypatch, failing, scale):
    def replace(source, target):
        if target.suffix == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        os.replace(source, target)

    og.to_onnx(program, "m.onnx", large)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    weight = program.parameters()[0]
    program.scope[weight] = program.scope[weight] * scale
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(og.FileError, match="No space left"):
        og.to_onnx(program, "m.onnx", large)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
