"""float16 and bfloat16 through casts, feeds, scopes, files and the command."""

import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import opgraph as og
from opgraph.executor.cpu.host import host_target
from opgraph.tools.main import main


def assert_same_bits(found, expected):
    """But for those of a NaN."""
    with np.errstate(invalid="ignore"):
        nan = np.isnan(expected)
        assert found.dtype == expected.dtype and np.array_equal(np.isnan(found), nan)
    np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}")[~nan] for x in (found, expected)))


@pytest.mark.parametrize("level", ["", "avx2", "sse4"])
def test_every_bit_pattern_through_the_casts(program, half, level, monkeypatch):
    monkeypatch.setenv("OPGRAPH_ISA", level)
    try:
        host_target()
    except og.DeviceError as error:
        pytest.skip(str(error))
    halves = np.arange(2**16 + 3).astype("uint16").view(half)
    # Each float32 that is a half or a tie between two, the ones next to it, and a ragged tail.
    near = np.arange(2**20, dtype="uint32")[:, None] * 2**12 + np.uint32([0, 1, 2**12 - 1])
    floats = near.ravel()[:-1].view("float32")
    casts = [og.cast(og.data("h", ["n"], half), "float32"), og.cast(og.data("f", ["m"]), half)]
    wide, narrow = og.Executor().run(program, {"h": halves, "f": floats}, casts)
    with np.errstate(all="ignore"):
        assert_same_bits(wide, halves.astype("float32"))
        assert_same_bits(narrow, floats.astype(half))


def test_casts_to_and_from_other_dtypes(program, exe, half):
    x, n = og.data("x", [3], half), og.data("n", [3], "int64")
    other = "bfloat16" if half == "float16" else "float16"
    fetches = [*(og.cast(x, dtype) for dtype in ("bool", "int8", "float64", other))]
    fetches += [og.cast(n, half), og.cast(n > 0, half), og.argsort(x)]
    found = exe.run(program, {"x": [2.5, 0, -1.5], "n": [4097, 0, -3]}, fetches)
    assert [value.astype(float).tolist() for value in found] == [
        [1, 0, 1],
        [2, 0, -1],
        *[[2.5, 0, -1.5]] * 2,
        [4096, 0, -3],
        [1, 0, 0],
        [2, 1, 0],
    ]


def test_feeds_round_floats_but_no_integer(program, exe, half):
    x, n = og.data("x", [1], half), og.data("n", [1], "int64")
    found = exe.run(program, {"x": [1 + 2**-12], "n": np.array([3], half)}, [x, n])
    assert [value.item() for value in found] == [1, 3]
    for feed in ({"x": [2049], "n": [0]}, {"x": [0], "n": np.array([0.5], half)}):
        with pytest.raises(og.FeedError, match="without changing them"):
            exe.run(program, feed, [x, n])


@pytest.fixture
def model(program, half):
    w = og.create_parameter([2], half, "w", initializer=1.5)
    (og.data("x", [2], half) * w + og.constant(np.array([0.25, -3], half))).named("y")
    program.scope["w"] = [2, 4]
    return program


@pytest.mark.parametrize(
    ("suffix", "y"), [("opg", [2.25, 5]), ("pb", [1.75, 0]), ("pbtxt", [1.75, 0])]
)
def test_files_hold_them(model, half, tmp_path, suffix, y):
    og.save(model, tmp_path / f"model.{suffix}")
    loaded = og.load(tmp_path / f"model.{suffix}")
    (found,) = og.Executor(compile=False).run(loaded, {"x": [1, 2]}, ["y"])
    np.testing.assert_array_equal(found, np.array(y, half), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_load_state_converts(model, tmp_path, dtype):
    og.save(model, tmp_path / "model.opg")
    with og.program_guard(og.Program()) as other:
        w = og.create_parameter([2], dtype, "w")
    og.load_state(other, tmp_path / "model.opg")
    np.testing.assert_array_equal(other.scope["w"], np.array([2, 4], w.dtype), strict=True)


def test_the_command_prints_and_writes_them(model, half, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    og.save(model, "model.opg")
    np.save("x.npy", [1.0, 2.0])
    line = ["run", "model.opg", "--feed", "x=x.npy", "--fetch", "y"]
    assert f"y: {half}[2]\n[2.25 5.  ]" in CliRunner().invoke(main, line).output
    assert CliRunner().invoke(main, [*line, "--output", "y.npy"]).exit_code == 0
    written = np.array([2.25, 5], "float16" if half == "float16" else "float32")
    np.testing.assert_array_equal(np.load("y.npy"), written, strict=True)


def test_a_new_process_loads_bfloat16(program, tmp_path):
    og.create_parameter([1], "bfloat16", "w", initializer=3)
    og.save(program, tmp_path / "model.opg")
    code = "import sys, opgraph; print(opgraph.load(sys.argv[1]).scope['w'].dtype)"
    line = [sys.executable, "-P", "-c", code, tmp_path / "model.opg"]
    assert subprocess.check_output(line, text=True) == "bfloat16\n"


def test_a_half_parameter_has_float32_moments(program, exe, half):
    w = og.create_parameter([2], half, "w", initializer=1)
    og.optimizer.Adam(0.25, clip_grad_norm=1).minimize(og.sum(w * np.array([2.0**-14, 0])))
    exe.run(program)
    np.testing.assert_array_equal(program.scope["w"], np.array([0.75, 1], half), strict=True)
    assert program.scope["adam_0.w.exp_avg_sq"].dtype == "float32"
