"""Whole models train as on the CPU: the benchmark's, small enough for the emulator."""

import numpy as np
import pytest

import opgraph as og
from gpu.devices import drivers, executor_on
from gpu.models import MODELS


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_on_the_cpu(name):
    outcomes = []
    for exe in (og.Executor(compile=False), *map(executor_on, drivers())):
        program, loss, feeds = MODELS[name]()
        outcomes.append([exe.run(program, feed, [loss])[0] for feed in feeds])
    for found in outcomes[1:]:
        np.testing.assert_allclose(found, outcomes[0], 2e-2 if "16" in name else 2e-4)
    assert "decoding" in name or outcomes[0][1] < outcomes[0][0]
