"""OneCycleLR, and the momentum that it sets. tests/peers compares whole cycles."""

import numpy as np
import pytest

import opgraph as og
from opgraph.optimizer import SGD, Adagrad, LinearWarmup, OneCycleLR

CYCLE = OneCycleLR(1.0, None, 2, 3, 0.5, "linear", True, 0.2, 0.8, 5.0, 2.0)
RATES, MOMENTA = [0.2, 0.6, 1, 0.7, 0.4, 0.1], [0.8, 0.5, 0.2, 0.4, 0.6, 0.8]


def course(program, runs):
    exe = og.Executor(compile=False)
    return np.transpose([exe.run(program, {}, ["sgd_0.lr", "sgd_0.momentum"]) for _ in range(runs)])


def test_it_goes_on_in_a_loaded_program_and_then_keeps_its_last_values(program, tmp_path):
    SGD(CYCLE).minimize(og.create_parameter([], name="w") * 1)
    np.testing.assert_allclose(course(program, 2), [RATES[:2], MOMENTA[:2]])
    assert program.scope["w"] == pytest.approx(-0.2 - 0.6 * 1.5)
    og.save(program, tmp_path / "m.opg")
    found = course(og.load(tmp_path / "m.opg"), 6)
    np.testing.assert_allclose(found, [[*RATES[2:], 0.1, 0.1], [*MOMENTA[2:], 0.8, 0.8]])


def test_the_momentum_waits_for_a_warm_up_and_counts_updates(program):
    SGD(LinearWarmup(CYCLE, 2), accumulate_steps=2).minimize(og.create_parameter([]) * 1)
    np.testing.assert_allclose(course(program, 16)[1], np.repeat([0.8, 0.8, *MOMENTA], 2))


def test_its_momentum_moves_the_rows_of_a_table_that_a_batch_leaves_out(program, exe):
    table = og.create_parameter([2, 1], initializer=0)
    SGD(CYCLE).minimize(og.sum(og.embedding(og.data("ids", [1], "int64"), table)))
    for ids in [0], [1]:
        exe.run(program, {"ids": ids})
    np.testing.assert_allclose(program.scope[table], [[-0.5], [-0.6]], 1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: OneCycleLR(0.1, epochs=3), "needs total_steps, or epochs and steps_per_epoch"),
        (lambda: OneCycleLR(0.1, 0), "total_steps"),
        (lambda: OneCycleLR(0.1, 9, pct_start=30), "pct_start"),
        (lambda: OneCycleLR(0.1, 9, anneal_strategy="cosine"), "anneal_strategy"),
        (lambda: OneCycleLR(0.1, 9, div_factor=0), "above 0"),
        (lambda: OneCycleLR(0.1, 9, max_momentum=1), "below 1"),
        (lambda: OneCycleLR(SGD(), 0.1, 9), r"Adam\(OneCycleLR\("),
        (lambda: Adagrad(CYCLE), "cycle_momentum=False"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(og.ArgumentError, match=message):
        mistake()
