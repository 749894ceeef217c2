import pytest
from fuzz.fixtures import fed, feed, program  # noqa: F401

from gpu.devices import drivers, executor_on


@pytest.fixture
def device():
    """A driver: the GPU's, or an emulator that runs threads and independent calls backwards."""
    return drivers()[-1]


@pytest.fixture
def gpu(device):
    return executor_on(device)
