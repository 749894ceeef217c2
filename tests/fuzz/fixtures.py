"""Fixtures that run a small program on both paths, or show what it is compiled to."""

import numpy as np
import pytest

import opgraph as og
from fuzz.fences import fenced_copy, strict_memory
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cpu.plan import NativePlan


@pytest.fixture
def program():
    """A new program, which is the one that ops are added to."""
    with og.program_guard(made := og.Program()):
        yield made


@pytest.fixture
def feed():
    return {}


@pytest.fixture
def fed(program, feed):
    """Declares an input, and feeds it normal numbers or the given array."""
    generator = np.random.default_rng(0)

    def declare(*shape, array=None, dtype="float32", **sizes):
        if array is None:
            array = generator.standard_normal([sizes.get(size, size) for size in shape])
        array = np.asarray(array, dtype)
        name = f"input{len(feed)}"
        feed[name] = fenced_copy(array)
        return og.data(name, shape or array.shape, dtype)

    return declare


@pytest.fixture
def agree(program, feed):
    """Checks that both paths give the same fetches and state, and gives the compiled fetches."""

    def check(*fetches, steps=1, tolerance=1e-5):
        outcomes = []
        for compiled in (False, True):
            exe, scope, program.runs = og.Executor(compile=compiled), og.Scope(), 0
            with strict_memory():
                results = [exe.run(program, feed, fetches, scope) for _ in range(steps)][-1]
            outcomes.append([*results, *(scope[name] for name in sorted(scope))])
        for expected, found in zip(*outcomes, strict=True):
            np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)
        return outcomes[1][: len(fetches)]

    return check


@pytest.fixture
def compile_plan(program):
    return lambda *fetches: NativePlan(program, fetches, host_target(), 1)
