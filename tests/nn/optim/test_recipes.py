"""What people do around `minimize`: constraints, averages, and optimizers that take turns."""

import numpy as np
import pytest

import opgraph as og
from opgraph import nn

X = np.linspace(-1, 1, 8).reshape(4, 2)


def descending(program):
    """A weight that starts at [1, 2], and that each step lowers by 0.75."""
    weight = og.create_parameter([2], name="w", initializer=[1, 2])
    og.optimizer.SGD(0.75).minimize(og.sum(weight).named("loss"))
    return weight


def test_a_weight_is_constrained_and_then_averaged(program, exe, tmp_path):
    weight, average = descending(program), og.create_global_var([2], 0, name="average")
    og.assign(weight, og.clip(og.next_value(weight), min=0))
    og.assign(weight, og.clip(og.next_value(weight), max=1))
    og.assign(average, (average + og.next_value(weight)) / 2)
    exe.run(program)
    assert (program.scope["w"].tolist(), program.scope["average"].tolist()) == (
        [0.25, 1],
        [0.125, 0.5],
    )
    og.save(program, tmp_path / "m.opg")
    exe.run(loaded := og.load(tmp_path / "m.opg"))
    assert loaded.scope["w"].tolist() == [0, 0.25]
    assert "next_value" not in str(loaded.clone(for_test=True))


def test_a_constraint_may_hold_only_sometimes(program, exe):
    weight, due = descending(program), og.data("due", [], "bool")
    og.cond(due, lambda: og.assign(weight, og.next_value(weight) * 2), lambda: weight)
    exe.run(program, {"due": False})
    exe.run(program, {"due": True})
    assert program.scope["w"].tolist() == [-1, 1]


def test_a_second_assign_must_build_on_the_first(program, exe):
    weight = descending(program)
    stale = og.next_value(weight)
    with pytest.raises(og.ProgramError, match=r"assigned twice.*og\.next_value"):
        og.assign(weight, og.clip(weight, 0, 1))
    with pytest.raises(og.DTypeError):
        og.assign(weight, og.cast(stale, "float64"))
    og.assign(weight, stale + 1)
    with pytest.raises(og.ProgramError, match="assigned twice"):
        og.assign(weight, stale + 2)
    exe.run(program)
    assert program.scope["w"].tolist() == [1.25, 2.25]


def test_the_next_value_of_a_weight_is_not_known_before_minimize(program):
    with pytest.raises(og.ProgramError, match="after minimize"):
        og.next_value(og.create_parameter([2]))


def test_a_constrained_table_trains_under_a_hook_and_has_a_test_clone(program):
    table = nn.Embedding(4, 2, weight_initializer=1)
    og.optimizer.SGD(2.0).minimize(og.sum(table(og.data("ids", ["batch"], "int64"))))
    og.assign(table.weight, og.relu(og.next_value(table.weight)))
    trainer = og.Trainer(program, [og.GradientMonitor()], progress=False)
    trainer.fit({"ids": [1, 3]}, steps=1)
    assert program.scope[table.weight][:, 0].tolist() == [1, 0, 1, 0]
    assert trainer.evaluate({"ids": [0, 1]}) == {"loss": 2}


def rivals(in_one_program):
    """The program, and a program for each side's step."""
    with og.program_guard(og.Program()) as program:
        maker, judge = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
        score = og.mean(judge(maker(og.randn([4, 2]))))
        (score - og.mean(judge(og.data("real", ["batch", 2])))).named("judged")
        (-score).named("made")
    steps = [program, program] if in_one_program else [program.clone(), program.clone()]
    for step, loss, side in zip(steps, ("judged", "made"), (judge, maker), strict=True):
        with og.program_guard(step):
            og.optimizer.Adam(og.optimizer.StepLR(0.1, 2)).minimize(loss, side.parameters())
    return program, turns_of(program) if in_one_program else steps


def turns_of(program):
    return [program.clone(minimizing=loss) for loss in ("judged", "made")]


def play(exe, steps, rounds):
    for _ in range(rounds):
        exe.run(steps[0], {"real": X})
        exe.run(steps[0], {"real": -X})
        exe.run(steps[1])
    return dict(steps[0].scope)


def test_turns_in_one_program_equal_two_clones_and_resume_from_one_file(exe, tmp_path):
    expected = play(exe, rivals(False)[1], 4)
    assert (expected["adam_0.step"], expected["adam_1.step"]) == (8, 4)
    program, steps = rivals(True)
    play(exe, steps, 2)
    og.save(program, tmp_path / "gan.opg")
    np.testing.assert_equal(play(exe, turns_of(og.load(tmp_path / "gan.opg")), 2), expected)


@pytest.mark.parametrize("saved", [0, 1])
def test_saving_one_of_two_clones_keeps_the_other_optimizer(exe, tmp_path, saved):
    _, steps = rivals(False)
    play(exe, steps, 2)
    og.save(steps[saved], tmp_path / "gan.opg")
    _, again = rivals(False)
    og.load_state(again[saved], tmp_path / "gan.opg")
    np.testing.assert_equal(play(exe, again, 2), play(exe, steps, 2))
    assert len(og.load(tmp_path / "gan.opg").states()) == len(steps[saved].states())


def test_a_turn_keeps_the_assigns_that_are_its_own(exe):
    program, _ = rivals(True)
    with og.program_guard(program):
        runs, rows, moves = (og.create_global_var([], 0, name=name) for name in "abc")
        og.assign(runs, runs + 1)
        og.assign(rows, rows + og.sum(og.abs(program.var("real")) >= 0))
        og.assign(moves, moves + og.sum(og.isfinite(og.next_value(program.parameters()[1]))))
    state = play(exe, turns_of(program), 1)
    assert [state[name] for name in "abc"] == [3, 16, 2]
    with pytest.raises(og.ProgramError, match="minimizes judged, made"):
        program.clone(minimizing="real")
