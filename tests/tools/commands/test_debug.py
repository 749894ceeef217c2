"""`opgraph debug`, and `compare_executors` beneath it."""

import json
from pathlib import Path

import numpy as np
import pytest

import opgraph as og

FEEDS = "--feed x=x.npy y=y.npy"
REFERENCE = og.Executor(compile=False)


def test_a_sound_step_passes_and_changes_nothing(opgraph):
    before = Path("model.opg").read_bytes()
    result = opgraph(f"debug model.opg {FEEDS} --json")
    assert result.exit_code == 0
    assert json.loads(result.stdout) == {"not_finite": None, "divergence": None}
    assert Path("model.opg").read_bytes() == before


def test_it_names_the_op_of_a_nan_in_the_backward_pass(opgraph):
    with og.program_guard(og.Program()) as program:
        w = og.create_parameter([2], name="w")
        og.optimizer.SGD(0.1).minimize(og.sum(og.sqrt(w * w)))
    og.save(program, "nan.opg")
    result = opgraph("debug nan.opg")
    assert result.exit_code == 1
    assert "a NaN that reaches the new w" in result.stdout
    assert "\n  w is 0\n" in result.stdout
    found = json.loads(opgraph("debug nan.opg --json").stdout)["not_finite"]
    assert (found["op"], found["role"], found["inputs"][1]) == ("multiply", "backward", "w")
    assert found["location"].startswith("test_debug.py:")


class Faulty(og.Executor):
    """Runs a twin of the program that has another `middle`, or does so unless that is fetched."""

    def __init__(self, middle, only_if_fused=False):
        super().__init__(compile=False)
        self.twin, self.only_if_fused = build(middle), only_if_fused

    def run(self, program, feed, fetch_list, scope):
        names = [x.name for x in fetch_list]
        twin = program if self.only_if_fused and "middle" in names else self.twin
        return super().run(twin, {x.name: array for x, array in feed.items()}, names, scope)


def build(middle):
    with og.program_guard(og.Program()) as program:
        w = og.create_parameter([2], name="w", initializer=1)
        made = middle(og.abs(og.data("x", [2])).named("start")).named("middle")
        og.assign(w, og.floor(made).named("end"))
    return program


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (Faulty(og.exp), ("middle", "op", (1,))),
        (Faulty(og.exp, only_if_fused=True), ("w", "fusion", (1,))),
        (Faulty(og.round), ("end", "rounding", (0,))),
    ],
)
def test_it_finds_where_executors_part(second, expected):
    program = build(og.relu)
    found = og.compare_executors(REFERENCE, second, program, {"x": [0.99999, 3]})
    assert (found.variable.name, found.cause, found.index) == expected
    assert "test_debug.py:" in str(found)
    assert (program.scope.step, program.scope["w"].tolist()) == (0, [1, 1])


def test_adam_on_a_gradient_of_mere_rounding_is_no_fault():
    with og.program_guard(og.Program()) as program:
        shifted = og.data("x", [50, 4]) + og.create_parameter([4], name="bias", initializer=0.3)
        og.optimizer.Adam(0.1).minimize(og.mean(og.exp(shifted - og.mean(shifted, 0))))
    feed = {"x": np.random.default_rng(0).normal(size=(50, 4))}
    assert og.compare_executors(REFERENCE, og.Executor(), program, feed).cause == "rounding"


def test_both_sides_draw_alike_and_leave_the_counter():
    with og.program_guard(og.Program()) as program:
        drawn = og.nonzero(og.rand([50]) > 0.5)
    assert og.compare_executors(REFERENCE, REFERENCE, program, {}, [drawn]) is None
    assert program.runs == 0


def test_the_command_reports_a_kernel_that_disagrees(opgraph, monkeypatch):
    with og.program_guard(og.Program()) as program:
        y = og.data("y", [2])
        og.sum(og.exp(y * 2).named("odd"))
    og.save(program, "odd.opg")
    monkeypatch.setattr(np, "exp", np.exp2)
    result = opgraph("debug odd.opg --feed y=y.npy --json")
    found = json.loads(result.stdout)["divergence"]
    assert (result.exit_code, found["variable"], found["cause"]) == (1, "odd", "op")
    assert (found["reference"], found["compiled"]) == (4, pytest.approx(np.e**2))


def test_a_sum_that_cancels_is_no_fault():
    """So is the gradient of a bias before a batch norm."""
    with og.program_guard(og.Program()) as program:
        total = og.sum(og.data("x", [4000, 16]), 0)
    x = np.random.default_rng(0).normal(size=(4000, 16))
    executors = og.Executor(compile=False), og.Executor()
    found = og.compare_executors(*executors, program, {"x": x - x.mean(0)}, [total])
    assert (found.variable, found.cause) == (total, "rounding")
