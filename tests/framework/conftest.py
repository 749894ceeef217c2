"""Fixtures for the tests of the framework."""

import pytest

import opgraph as og
from opgraph.framework import registry


@pytest.fixture
def evaluate():
    """Fetches variables by their reference kernels, with feeds as keywords."""

    def run(*fetches, **feed):
        values = og.Executor(compile=False).run(fetches[0].program, feed, list(fetches))
        return values[0] if len(values) == 1 else values

    return run


@pytest.fixture(autouse=True)
def _forget_new_ops():
    """An op that a test registers is gone after it."""
    known = set(registry.registered_ops())
    yield
    for name in registry.registered_ops().keys() - known:
        del registry._classes[name]
