"""A large model's weights are neither parsed with its graph nor held by its program."""

import tempfile

import numpy as np
import onnx
import pytest
from onnx_texts import assert_agrees, floats, imported, model_of

import opgraph as og
from opgraph.framework.io import stored
from opgraph.interop.onnx.importer import source

FEED = {"x": floats(20, 200)}


@pytest.fixture(autouse=True)
def all_is_large(monkeypatch):
    monkeypatch.setattr(stored, "SMALLEST_KEPT_OPEN", 0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def two_layers(scale=1):
    first, second = floats(200, 200) * scale / 16, floats(200, 100) / 16
    return model_of("""(float[n, 200] x) => (float[n, 100] y) {
        h = Gemm(x, first, bias)
        y = MatMul(h, second)
    }""", first=first, bias=floats(200), second=second)  # fmt: skip


def result(program, **options):
    return og.Executor().run(program, FEED, ["y"], **options)[0]


@pytest.mark.parametrize("most_fields", [0, 5, 12, 1000])
def test_only_the_bytes_of_large_tensors_are_left_out(path, monkeypatch, most_fields):
    monkeypatch.setattr(source, "_MOST_FIELDS", most_fields)
    onnx.save(model := two_layers(), path)
    found, left_out = source.Source(path), []
    for tensor in found.proto.graph.initializer:
        if (raw := found.raw_data(tensor)) is not None:
            assert not tensor.raw_data
            tensor.raw_data = raw.tobytes()
            left_out.append(tensor.name)
    assert found.proto == model
    assert most_fields < 1000 or left_out == ["first", "second"]


def test_packed_weights_are_the_only_copy(exe, path):
    program = imported(model := two_layers(), path)
    result(program)
    assert set(program.scope._arrays) == {"bias"}
    assert_agrees(exe, program, model, FEED)


def test_the_program_outlives_an_export_over_its_file(exe, path):
    program = imported(model := two_layers(), path)
    onnx.save(two_layers(scale=2), path)
    assert_agrees(exe, program, model, FEED)
    np.testing.assert_array_equal(result(program, scope=og.Scope()), result(program))


def test_it_trains_and_saves(path):
    with og.program_guard(program := imported(two_layers(), path)):
        og.optimizer.SGD(0.01).minimize(og.mean(program.var("y") ** 2))
    before, after = (result(program) for _ in range(2))
    assert np.square(after).mean() < np.square(before).mean()
    og.save(program, path.with_suffix(".opg"))
    np.testing.assert_array_equal(result(og.load(path.with_suffix(".opg"))), result(program))


def test_without_a_temporary_folder_the_weights_are_held_in_memory(exe, path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(path.parent / "missing"))
    assert_agrees(exe, imported(model := two_layers(), path), model, FEED)


def test_a_size_may_come_from_a_large_tensor(exe, path):
    model = model_of("""(float[n, 200] x) => (float[] y) {
        shape = Gather(table, picks)
        y = Reshape(x, shape)
    }""", table=np.arange(1 << 18) - 1, picks=np.array([0, 51]))  # fmt: skip
    program = imported(model, path)
    assert program.var("y").shape[1] == 50
    assert_agrees(exe, program, model, FEED)


def test_damage_is_refused(path):
    content = (model := two_layers()).SerializeToString()
    for length in (len(content) // 2, len(content) - 100):
        path.write_bytes(content[:length])
        with pytest.raises(og.FileError, match="it is damaged"):
            og.from_onnx(path)
    model.graph.initializer[0].raw_data += bytes(4)
    with pytest.raises(og.FileError, match=r"'first' does not hold float32\[200, 200\]"):
        imported(model, path)
