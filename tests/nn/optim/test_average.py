"""The moving average of weights. tests/peers compares it with PyTorch's."""

import numpy as np
import pytest

import opgraph as og
from opgraph.optimizer import SGD, ExponentialMovingAverage

PLAIN = og.Executor(compile=False)


def descending(name="w", dtype=None, **options):
    """A weight that starts at 0, and that each update lowers by 1."""
    weight = og.create_parameter([1], dtype, name, 0)
    SGD(1.0, **options).minimize(og.sum(weight).named(f"{name}_loss"), [weight])
    return weight


def following(decay=0.5, *parameters, **options):
    average = ExponentialMovingAverage(decay, **options)
    average.update(*parameters)
    return average


def averaged(average, program, name="w"):
    with average.apply():
        return og.to_state_dict(program)[name].item()


def test_the_averages_are_the_weights_for_a_while_or_for_good(program, exe):
    descending()
    program.scope["w"] = [1]
    average, test = following(), program.clone(for_test=True)
    assert averaged(average, program) == 1
    for _ in range(3):
        exe.run(program)
    assert exe.run(test, {}, ["w_loss"]) == [-2]
    with pytest.raises(KeyError), average.apply():
        assert exe.run(test, {}, ["w_loss"]) == [-1.25]
        raise KeyError
    assert og.to_state_dict(program) == {"w": [-2]}
    average.apply()
    assert exe.run(test, {}, ["w_loss"]) == [-1.25]


def test_a_loaded_program_goes_on_averaging_or_starts_to(program, tmp_path):
    descending(accumulate_steps=2)
    following()
    for _ in range(3):
        PLAIN.run(program)
    og.save(program, tmp_path / "m.opg")
    with og.program_guard(loaded := og.load(tmp_path / "m.opg")):
        late = following(0.875)
    for _ in range(4):
        PLAIN.run(loaded)
    assert averaged(ExponentialMovingAverage.of(loaded, "ema_0"), loaded) == -2.25
    assert averaged(late, loaded) == -2.125
    with pytest.raises(og.ProgramError, match="several averages; name one"):
        averaged(ExponentialMovingAverage.of(loaded), loaded)


def test_each_weight_s_average_moves_in_its_own_turns(program, exe):
    descending("a"), descending("b")
    average = following()
    for name in "aaabb":
        exe.run(program.clone(minimizing=f"{name}_loss"))
    assert [averaged(average, program, name) for name in "ab"] == [-2.25, -1.5]


def test_it_follows_a_constraint_and_only_the_listed_weights(program):
    weight, _ = descending(), descending("other")
    og.assign(weight, og.clip(og.next_value(weight), min=-1.5))
    average = following(0.5, [weight])
    PLAIN.run(program), PLAIN.run(program)
    assert (averaged(average, program), averaged(average, program, "other")) == (-1.25, -2)


def test_a_half_weight_s_average_keeps_small_changes(program, half):
    descending(dtype=half)
    average = following(0.9999)
    PLAIN.run(program), PLAIN.run(program)
    assert program.scope["ema_0.w.average"] == pytest.approx(-1.0001)
    assert averaged(average, program) == -1


@pytest.mark.parametrize("amp_first", [False, True])
def test_a_step_that_loss_scaling_skips_is_not_averaged(program, amp_first):
    weight = og.create_parameter([1, 1], name="w", initializer=0)
    SGD(1.0).minimize(og.sum(og.data("x", [1, 1]) @ weight))
    if not amp_first:
        following()
    with og.program_guard(scaled := og.amp(program, "float16", loss_scale=1024)):
        if amp_first:
            following()
    for x in 1000, 1, 1, 1000:
        PLAIN.run(scaled, {"x": [[x]]})
    assert averaged(ExponentialMovingAverage.of(scaled), scaled) == -1.5


def test_sparse_and_dense_updates_share_one_count_under_loss_scaling(program):
    model = og.nn.Sequential(og.nn.Embedding(4, 2), og.nn.BatchNorm1d(2), og.nn.Linear(2, 1))
    SGD().minimize(og.sum(model(og.data("ids", [3], "int64"))))
    with og.program_guard(scaled := og.amp(program, "float16")):
        following(use_buffers=True)
    floats = [name for name, x in model.state_dict().items() if x.dtype.kind == "f"]
    names = {x.name for x in scaled.states() if x.name.startswith("ema")}
    assert names == {"ema_0.n_averaged", *(f"ema_0.{name}.average" for name in floats)}


def test_a_trainer_averages_under_a_hook_too_and_resumes(tmp_path):
    def fit(steps, *callbacks, **options):
        with og.program_guard(og.Program()) as program:
            SGD(1.0).minimize(og.mean(og.create_parameter([], name="w") * og.data("x", ["batch"])))
            average = following()
        trainer = og.Trainer(program, callbacks, executor=PLAIN, progress=False)
        trainer.fit({"x": np.ones(2)}, steps=steps, validation={"x": [1]}, **options)
        with average.apply():
            return trainer.evaluate({"x": [1]})["loss"]

    assert fit(2, og.GradientMonitor(), og.Checkpoint(tmp_path / "m.opg")) == -1.5
    assert fit(3, resume=tmp_path / "m.opg") == -2.25


def test_mistakes(program):
    with pytest.raises(og.ArgumentError, match="decay"):
        ExponentialMovingAverage(1.5)
    with pytest.raises(og.ProgramError, match="call update after minimize"):
        following()
    with pytest.raises(og.ProgramError, match="no averages yet"):
        averaged(ExponentialMovingAverage(), program)
    with pytest.raises(og.NotFoundError, match="no moving average"):
        ExponentialMovingAverage.of(program)
    descending(), descending("other")
    with pytest.raises(og.ArgumentError, match="not a parameter"):
        following(0.5, ["w_loss"])
    with pytest.raises(og.ProgramError, match="several optimizers"):
        following(use_buffers=True)
    average = following()
    with pytest.raises(og.ProgramError, match="each run updates them"):
        average.update()
    PLAIN.run(program)
    with pytest.raises(og.ProgramError, match="those steps are lost"), average.apply():
        PLAIN.run(program)
