"""The benchmark's workloads build in opgraph, and its check of the losses can fail."""

import math
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from measure import Comparison, Figures
from with_opgraph import build, prepare, training_program
from workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_builds_and_gives_every_parameter_its_value(name):
    workload = WORKLOADS[name]
    program, loss = training_program(workload)
    assert loss.shape == ()
    declared = sorted(weight.shape for weight in workload.model.weights())
    assert sorted(parameter.shape for parameter in program.parameters()) == declared
    for key, values in prepare(workload.batch(0)).items():
        assert (program.var(key).ndim, program.var(key).dtype) == (values.ndim, values.dtype)


def test_tiny_trains_as_in_pytorch(exe):
    program, loss, feeds = build("tiny")
    losses = [exe.run(program, feeds[index], [loss])[0] for index in (0, 0, 0, 1)]
    assert losses == pytest.approx([2.356713, 2.293537, 2.231601, 2.389895], rel=1e-5)


@pytest.mark.parametrize(("loss", "count"), [(2.0001, 0), (2.01, 1), (math.nan, 1)])
def test_a_peer_with_other_losses_is_reported(loss, count):
    found = Comparison({"opgraph": Figures([3.0, 2.0]), "jax": Figures([3.0, loss])})
    assert len(found.disagreements()) == count
