"""The kernel cache on disk."""

import contextlib
import dataclasses
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opgraph.executor.cache import DiskCache
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cpu.runtime import jit
from opgraph.executor.cpu.runtime.jit import cache_key

# Prints its result, and how many kernels it had to compile.
SCRIPT = """
from unittest import mock
import opgraph as og
from opgraph.executor.cpu.runtime import jit
with mock.patch.object(jit, "object_code", wraps=jit.object_code) as compiler:
    y = og.sum(og.data("x", [3], "float32") * 2)
    print(*og.Executor().run(og.default_main_program(), {"x": [1, 2, 3]}, [y]), compiler.call_count)
"""


def compile_counts(folder, processes=1):
    command = [sys.executable, "-P", "-c", SCRIPT]
    environment = os.environ | {"OPGRAPH_CACHE_DIR": str(folder)}
    started = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(processes)
    ]
    printed = [process.communicate(timeout=120)[0].split() for process in started]
    assert [process.returncode for process in started] == [0] * processes
    assert [result for result, _ in printed] == [b"12.0"] * processes
    return [int(count) for _, count in printed]


def test_processes_share_a_cache_and_mend_it(tmp_path):
    assert max(compile_counts(tmp_path, processes=2)) > 0
    entry = min(tmp_path.iterdir())
    entry.write_bytes(entry.read_bytes()[:100])
    assert compile_counts(tmp_path) == [1]
    assert compile_counts(tmp_path) == [0]


def test_a_run_goes_on_without_a_cache_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    assert compile_counts(tmp_path / "file" / "cache")[0] > 0


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    cache = DiskCache(tmp_path)
    cache.put("key", b"code")
    assert cache.get("key") == b"code"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("key") is None


def test_an_entry_under_another_key_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("one", b"code")
    (tmp_path / "one.kernel").rename(tmp_path / "other.kernel")
    assert cache.get("other") is None


def test_another_source_compiler_code_model_or_linker_has_other_keys(monkeypatch):
    keys = {cache_key("text", host_target()), cache_key("other", host_target())}
    ours = [f"{jit.__name__}.{name}" for name in ("_PIPELINE", "_CODE_MODEL", "_USE_JIT_LINK")]
    for name in ("llvmlite.__version__", *ours):
        monkeypatch.setattr(name, "other")
        keys.add(cache_key("text", host_target()))
    assert len(keys) == 6


@pytest.mark.parametrize(
    "change", [{"processor": "other"}, {"features": "-fma"}, {"triple": "other"}]
)
def test_another_processor_has_other_keys(change):
    host = host_target()
    assert cache_key("text", host) != cache_key("text", dataclasses.replace(host, **change))


def test_a_new_folder_is_private(tmp_path):
    DiskCache(tmp_path / "cache")
    assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("mode", [0o777, 0o770])
def test_a_folder_that_others_may_write_is_not_used(tmp_path, mode):
    DiskCache(tmp_path).put("old", b"code")
    tmp_path.chmod(mode)
    cache = DiskCache(tmp_path)
    cache.put("new", b"code")
    assert cache.get("old") is None
    assert [path.name for path in tmp_path.iterdir()] == ["old.kernel"]


def test_a_folder_that_vanishes_does_no_harm(tmp_path):
    cache = DiskCache(tmp_path / "cache")
    (tmp_path / "cache").rmdir()
    cache.put("key", b"code")
    assert cache.get("key") is None


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch, step, failure):
    def fail(draft, _):
        draft.touch()
        raise failure

    monkeypatch.setattr(Path, step, fail)
    with contextlib.suppress(KeyboardInterrupt):
        DiskCache(tmp_path).put("key", b"code")
    assert list(tmp_path.iterdir()) == []


def test_the_entries_that_were_used_longest_ago_go_first(tmp_path):
    roomy = DiskCache(tmp_path)
    for age, key in enumerate("abcd"):
        roomy.put(key, b"code")
        os.utime(tmp_path / f"{key}.kernel", (0, 1000 - age))
    (tmp_path / "notes.txt").touch()
    roomy.get("d")
    DiskCache(tmp_path, most_bytes=3 * 4096).put("e", b"code")
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "d", "e", "notes"]
