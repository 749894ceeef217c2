"""Fixtures that every folder of tests shares."""

import gc
import os
import tempfile

import pytest
from verifying import verify_every_pass

import opgraph as og
from opgraph.framework.types.dtypes import as_dtype

verify_every_pass()


def pytest_configure(config):
    """Keep compiled kernels in one temporary folder, which workers and subprocesses inherit."""
    if "OPGRAPH_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="opgraph-kernels-")
        config.add_cleanup(folder.cleanup)
        os.environ["OPGRAPH_CACHE_DIR"] = folder.name


def pytest_collection_finish():
    """Thousands of tests and their tables stay alive, and each full collection would walk them."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(params=[True, False], ids=["compiled", "uncompiled"])
def compiled(request):
    return request.param


@pytest.fixture
def exe(compiled):
    """An executor. A test that takes it runs once on each path."""
    return og.Executor(compile=compiled)


@pytest.fixture
def program():
    """A new program, which the test's ops go into."""
    with og.program_guard(og.Program()) as program:
        yield program


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    return as_dtype(request.param)
