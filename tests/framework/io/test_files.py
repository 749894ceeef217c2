"""Saving and loading programs with their state."""

import errno
import json
import os
import stat
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import opgraph as og
from opgraph.framework.io import archive, serialize
from opgraph.framework.types import limits

FEED = {"x": np.random.default_rng(0).normal(size=(6, 4))}


def build(seed=0, width=3, train=True):
    with og.program_guard(og.Program(seed)) as program:
        hidden = og.nn.Linear(4, width)(og.data("x", ["batch", 4]))
        mean = og.create_global_var([width], 0, name="mean")
        variance = og.create_global_var([width], 1, name="variance")
        y = og.dropout(og.batch_norm(hidden, mean, variance, training=True), 0.25).named("y")
        loss = og.mean(og.exp(y)).named("loss")
        if train:
            og.optimizer.Adam(og.optimizer.StepLR(0.1, 2, 0.5)).minimize(loss)
    return program


def train(program, steps, exe=None):
    exe = exe or og.Executor(compile=False)
    return [exe.run(program, FEED, ["loss"])[0] for _ in range(steps)]


def snapshot(program):
    return dict(program.scope), program.scope.step


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.opg"


@pytest.fixture
def trained(path):
    """A program after two steps, saved at `path`."""
    program = build()
    train(program, 2)
    og.save(program, path)
    return program


def test_a_new_process_predicts_the_same(trained, path):
    (expected,) = og.Executor().run(trained.clone(for_test=True), FEED, ["y"])
    code = (
        f"import opgraph as og; test = og.load({str(path)!r}).clone(for_test=True); "
        f"print(og.Executor().run(test, {{'x': {FEED['x'].tolist()}}}, ['y'])[0].tolist())"
    )
    assert (
        json.loads(subprocess.check_output([sys.executable, "-P", "-c", code])) == expected.tolist()
    )


@pytest.mark.parametrize("rebuilt", [False, True], ids=["load", "load_state"])
def test_resuming_is_bit_equal(exe, path, rebuilt):
    whole, first = build(), build()
    losses = train(first, 3, exe)
    og.save(first, path)
    second = build() if rebuilt else og.load(path)
    if rebuilt:
        assert og.load_state(second, path) == ([], [])
    assert losses + train(second, 3, exe) == train(whole, 6, exe)
    assert_equal(snapshot(second), snapshot(whole))


def test_a_file_is_plain_safetensors_and_saves_again_alike(trained, path, tmp_path):
    tensors = load_file(path)
    assert tensors.pop("__program__").tobytes() == trained.serialize_to_string()
    assert_equal(tensors, dict(trained.scope))
    with safe_open(path, "np") as file:
        assert json.loads(file.metadata()["opgraph"])["step"] == 2
    og.save(og.load(path), tmp_path / "again.opg")
    assert (tmp_path / "again.opg").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt", ".PB"])
def test_a_graph_alone_starts_afresh(trained, tmp_path, suffix):
    og.save(trained, str(tmp_path / f"model{suffix}"))
    assert_equal(snapshot(og.load(tmp_path / f"model{suffix}")), snapshot(build()))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r"), ("utf-16", "\r\n")])
def test_text_survives_other_systems_editors(trained, tmp_path, encoding, newline):
    path = tmp_path / "model.pbtxt"
    path.write_text(serialize.to_text(trained), encoding, newline=newline)
    assert og.load(path).serialize_to_string() == trained.serialize_to_string()


def test_state_of_every_dtype_and_layout(program, path):
    grid = np.arange(6).reshape(2, 3).T
    values = {dtype: grid.astype(dtype) for dtype in ("bool", "uint8", "int16", "float64")}
    values |= {"scalar": np.array(2**62 + 1), "empty": np.ones((0, 2), "float32")}
    for name, value in values.items():
        og.create_global_var(value.shape, value, value.dtype, name)
    og.save(program, path)
    for name, value in dict(og.load(path).scope).items():
        np.testing.assert_array_equal(value, values.pop(name), strict=True)
    assert not values


def test_another_scope_is_saved_and_loaded(path):
    program, scope, target = build(), og.Scope(), og.Scope()
    og.Executor(compile=False).run(program, FEED, scope=scope)
    og.save(program, path, scope)
    og.load_state(program, path, scope=target)
    assert_equal((dict(target), target.step), (dict(scope), 1))
    assert_equal(snapshot(program), snapshot(build()))


def test_an_array_initializer_is_state(program, path, tmp_path):
    og.create_parameter([2], name="w", initializer=np.array([1, 2]))
    og.save(program, path)
    og.save(program, tmp_path / "graph.pb")
    run, loaded = og.Executor(compile=False).run, og.load(path)
    loaded.scope["w"] = [3, 4]
    assert run(loaded, {}, ["w"], og.Scope())[0].tolist() == [1, 2]
    og.save(loaded, path)
    with pytest.raises(og.FileError, match=r"w float32.*model\.opg, which has changed"):
        run(loaded, {}, ["w"], og.Scope())
    with pytest.raises(og.ProgramError, match=r"w float32.*only a \.opg file keeps"):
        run(og.load(tmp_path / "graph.pb"), {}, ["w"])


def test_weights_do_not_count_towards_the_message_limit(program, path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_GRAPH_BYTES", 2000)
    og.create_parameter([1000], name="w", initializer=np.arange(1000))
    og.save(program, path)
    assert og.load(path).scope["w"][-1] == 999
    og.constant(np.arange(1000))
    with pytest.raises(og.ProgramError, match=r"protobuf's limit.*create_global_var"):
        og.save(program, path)


def test_large_state_is_not_held_twice(program, path):
    size = 8 * 2**20
    for _ in range(8):
        program.scope[og.create_parameter([size // 8 // 4])]
    og.save(program, path)  # imports
    tracemalloc.start()
    try:
        og.save(program, path)
        while_saving = tracemalloc.get_traced_memory()[1]
        og.load(path)
        while_loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert while_saving < 0.1 * size
    assert size < while_loading < 1.4 * size


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(OSError(errno.ENOSPC, "No space left"), og.FileError), (KeyboardInterrupt(), BaseException)],
)
def test_a_failed_save_leaves_the_old_file(trained, path, monkeypatch, failure, seen):
    def fail_halfway(tensors, temporary, metadata):
        save_file(tensors, temporary, metadata)
        os.truncate(temporary, 100)
        raise failure

    before = snapshot(trained)
    train(trained, 1)
    monkeypatch.setattr(archive, "save_file", fail_halfway)
    with pytest.raises(seen):
        og.save(trained, path)
    assert_equal(snapshot(og.load(path)), before)
    assert list(path.parent.iterdir()) == [path]


def test_a_save_keeps_links_and_permissions(trained, path, tmp_path):
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    link = tmp_path / "latest.opg"
    link.symlink_to(path)
    path.chmod(0o640)
    train(trained, 1)
    og.save(trained, link)
    assert link.is_symlink()
    assert (og.load(path).scope.step, stat.S_IMODE(path.stat().st_mode)) == (3, 0o640)


def test_every_truncation_and_every_flipped_byte_is_refused(program, path):
    og.create_parameter([2], name="w", initializer=np.ones(2))
    og.save(program, path)
    data = path.read_bytes()
    for position, byte in enumerate(data):
        for rest in (b"", bytes([byte ^ 1]) + data[position + 1 :]):
            path.write_bytes(data[:position] + rest)
            with pytest.raises(og.FileError, match=r"cannot load .*model\.opg: "):
                og.load(path)


def test_a_newer_archive_is_refused(path):
    save_file({}, path, {"opgraph": '{"format_version": 2}'})
    with pytest.raises(og.FileError, match=r"version 2.*upgrade"):
        og.load(path)


def test_a_backup_loads_under_any_name(trained, path):
    assert og.load(path.rename(path.with_suffix(".opg.bak"))).scope.step == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [("model.pkl", "use .opg"), ("no/model.opg", "no folder"), ("folder.pb", "no regular file")],
)
def test_bad_paths(tmp_path, name, cause):
    (tmp_path / "folder.pb").mkdir()
    with pytest.raises(og.FileError, match=f"cannot write .*{name}: .*{cause}"):
        og.save(og.Program(), tmp_path / name)
    with pytest.raises(og.FileError, match=f"cannot load .*{name}: "):
        og.load(tmp_path / name)


def test_swapped_arguments_are_refused(path):
    with pytest.raises(og.ArgumentError, match="takes a Program"):
        og.save(path, og.Program())


def test_a_reserved_name_is_refused(program, path):
    og.create_parameter([1], name="__program__")
    with pytest.raises(og.FileError, match="reserves '__program__'"):
        og.save(program, path)


def test_a_mismatch_lists_names_and_changes_nothing(trained, path):
    other = build(seed=1)
    other.var("mean").named("average")
    before = snapshot(other)
    with pytest.raises(og.FileError, match=r"missing from the file: average\n.*extra.*: mean\n"):
        og.load_state(other, path)
    assert_equal(snapshot(other), before)
    assert og.load_state(other, path, strict=False) == (["average"], ["mean"])
    assert_equal(other.scope["variance"], trained.scope["variance"])
    assert other.scope.step == 0


def test_a_checkpoint_loads_into_a_program_without_an_optimizer(trained, path):
    program = build(seed=1, train=False)
    assert og.load_state(program, path) == ([], [])
    assert_equal(dict(program.scope), {name: trained.scope[name] for name in program.scope})
    og.optimizer.SGD(0.1).minimize(program.var("loss"))
    with pytest.raises(og.FileError, match=r"extra in the file: adam_0\."):
        og.load_state(program, path)


def test_one_wrong_shape_changes_nothing(tmp_path):
    program, path = build(train=False), tmp_path / "weights.safetensors"
    before = snapshot(program)
    save_file({name: x + 1 for name, x in before[0].items()} | {"variance": np.ones(5)}, path)
    with pytest.raises(og.FileError, match=r"variance float32\[3\] cannot take .* shape \[5\]"):
        og.load_state(program, path)
    assert_equal(snapshot(program), before)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_published_weights_load_into_a_program_with_an_optimizer(tmp_path, dtype):
    program, path = build(), tmp_path / "weights.safetensors"
    weights = {x.name: np.full(x.shape, 1.5, dtype) for x in build(train=False).states()}
    save_file(weights, path, {"format": "pt"})
    og.load_state(program, path)
    assert all((program.scope[name] == 1.5).all() for name in weights)
    with pytest.raises(og.FileError, match=r"no program.*load_state"):
        og.load(path)
    del weights["mean"]
    save_file(weights, path)
    with pytest.raises(og.FileError, match="missing from the file: mean\n"):
        og.load_state(program, path)
