"""ReduceLROnPlateau, in a loop and under a Trainer. tests/peers compares its options."""

import numpy as np
import pytest

import opgraph as og
from opgraph.optimizer import SGD, LinearWarmup, ReduceLROnPlateau

PLAIN = og.Executor(compile=False)
DATA = {"x": np.arange(6.0)}  # three batches
FEEDS = [{"x": rows} for rows in DATA["x"].reshape(3, 2)]


def stuck(**options):
    """Its loss is the mean of x, whatever the weight. Each step lowers the weight by the rate."""
    with og.program_guard(og.Program()) as program:
        w = og.create_parameter([], name="w", initializer=0)
        schedule = ReduceLROnPlateau(1.0, **{"factor": 0.5, "patience": 0, **options})
        SGD(schedule).minimize(og.mean(og.data("x", ["batch"])) + (w - og.stop_gradient(w)))
    return program, schedule


def fit(program, *callbacks, data=DATA, **options):
    trainer = og.Trainer(program, callbacks, executor=PLAIN, progress=False)
    return trainer.fit(data, 2 if data is DATA else None, validation={"x": [7.0]}, **options)


def test_a_loop_steps_it_and_a_loaded_program_goes_on(exe, tmp_path):
    program, schedule = stuck(patience=1)
    for metric in 3, 2, 2:
        exe.run(program, DATA)
        schedule.step(metric)
    og.save(program, tmp_path / "m.opg")
    loaded = og.load(tmp_path / "m.opg")
    exe.run(loaded, DATA)
    ReduceLROnPlateau.of(loaded).step(np.float32(2))
    exe.run(loaded, DATA)
    assert (loaded.scope["w"], schedule.get_last_lr()) == (-4.5, [1])
    assert list(og.to_state_dict(loaded)) == ["w"]


def test_two_optimizers_may_share_it_and_a_warm_up_may_come_first(program):
    schedule = ReduceLROnPlateau(1.0, factor=0.5, patience=0)
    for lr in schedule, LinearWarmup(schedule, 1, 0.25):
        weight = og.create_parameter([])
        SGD(lr).minimize(weight * 1, [weight])
    for scope in og.Scope(), None:
        schedule.step(1, scope), schedule.step(1, scope)
        assert PLAIN.run(program, {}, ["sgd_0.lr", "sgd_1.lr"], scope=scope) == [0.5, 0.125]


@pytest.mark.parametrize(("monitor", "best"), [("val_loss", 7), ("loss", 2.5)])
def test_a_trainer_steps_it_once_for_each_whole_epoch(monitor, best):
    for fits in [{"epochs": 3}], [{"steps": 2}, {"steps": 3}, {"steps": 1}, {"steps": 3}]:
        program, schedule = stuck(monitor=monitor)
        for options in fits:
            fit(program, **options)
        assert (program.scope["w"], schedule.get_last_lr()) == (-7.5, [0.25])
        assert program.scope[f"sgd_0.plateau_0.best.{monitor}"] == best


def test_a_trainer_leaves_one_without_a_monitor_alone():
    program, schedule = stuck(monitor=None)
    fit(program, epochs=3)
    assert schedule.get_last_lr() == [1]


class CrashAfter(og.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, metrics):
        if trainer.step > self.step:
            raise KeyboardInterrupt


@pytest.mark.parametrize("data", [DATA, FEEDS], ids=["arrays", "feeds"])
@pytest.mark.parametrize("monitor", ["val_loss", "loss"])
@pytest.mark.parametrize(("every", "step"), [(None, 6), (1, 5), (1, 6)])
def test_a_resumed_fit_ends_as_one_that_went_through(tmp_path, data, monitor, every, step):
    whole, broken, resumed = (stuck(monitor=monitor)[0] for _ in range(3))
    fit(whole, data=data, epochs=4)
    with pytest.raises(KeyboardInterrupt):
        fit(broken, CrashAfter(step), og.Checkpoint(tmp_path / "m.opg", every), data=data, epochs=4)
    fit(resumed, data=data, epochs=4, resume=tmp_path / "m.opg")
    np.testing.assert_equal(dict(resumed.scope), dict(whole.scope))


def test_early_stopping_restores_the_best_epoch_s_rate():
    program, schedule = stuck()
    assert len(fit(program, og.EarlyStopping(patience=2, restore_best=True), epochs=9)) == 3
    assert (program.scope["w"], schedule.get_last_lr()) == (-3, [1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: stuck(factor=1), "factor must be below 1"),
        (lambda: stuck(mode="lowest"), "mode"),
        (lambda: stuck(patience=-1), "patience"),
        (lambda: stuck(monitor=3), "monitor is the name of a metric"),
        (lambda: ReduceLROnPlateau(SGD()), r"Adam\(ReduceLROnPlateau\("),
        (lambda: ReduceLROnPlateau(0.1).step(1), "in no program yet"),
        (lambda: ReduceLROnPlateau.of(og.Program()), "it has none"),
        (lambda: stuck()[1].step([1, 2]), "one number"),
        (lambda: stuck()[1].step("1"), "one number"),
        (lambda: stuck()[1].step(og.zeros([])), "fetch it"),
        (lambda: SGD(stuck()[1]).minimize(og.create_parameter([]) * 1), "make a new one"),
        (
            lambda: og.Trainer(stuck()[0]).fit(DATA),
            "watches 'val_loss', but this fit measures loss",
        ),
    ],
)
def test_mistakes(program, mistake, message):
    with pytest.raises(og.Error, match=message):
        mistake()
