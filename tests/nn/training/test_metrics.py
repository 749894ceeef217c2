"""A Trainer's predictions, its metrics in Python, and the callbacks that watch those."""

import numpy as np
import pytest

import opgraph as og

DATA = {"x": np.arange(10.0), "y": 2 * np.arange(10.0)}


def trainer_of(*callbacks, batch="batch", **options):
    """Each epoch of one batch takes w a fifth of its way to 2: 0.4, 0.72, 0.976, 1.18 and so on."""
    with og.program_guard(og.Program(seed=3)) as program:
        x, y = og.data("x", [batch]), og.data("y", [batch])
        guess = (og.create_parameter([], name="w", initializer=0) * x).named("guess")
        og.optimizer.SGD(0.1 / 28.5).minimize(og.mse_loss(guess, y))
    return og.Trainer(program, callbacks, executor=og.Executor(compile=False), **options)


def off_one(guess, x):
    return abs(guess.sum() / x.sum() - 1)


@pytest.mark.parametrize(("batch", "rows"), [("batch", 0), ("batch", 10), (4, 3), (4, 10)])
def test_predictions_need_no_labels_and_change_nothing(batch, rows):
    trainer, x = trainer_of(batch=batch), np.arange(rows, dtype="float32")
    trainer.program.scope["w"] = 3
    (guess,) = trainer.predict({"x": x}, batch_size=4)
    np.testing.assert_array_equal(guess, 3 * x, strict=True)
    assert (trainer.step, trainer.program.scope["w"]) == (0, 3)


def test_predictions_are_of_test_mode(program):
    x = og.data("x", ["batch"])
    kept = og.dropout(x, 0.5)
    og.optimizer.SGD(0.1).minimize(loss := og.sum(kept * og.create_parameter([])))
    trainer = og.Trainer(program, executor=og.Executor(compile=False))
    assert trainer.predict({x: DATA["x"]}, [kept], 3)[0].tolist() == DATA["x"].tolist()
    with pytest.raises(og.ArgumentError, match="no single batch axis"):
        trainer.predict({x: DATA["x"]}, [loss], 3)


def test_a_metric_sees_all_rows_of_an_epoch_at_once():
    trainer = trainer_of(metrics=[og.Metric(np.median, "y"), "x"])
    (found,) = trainer.fit(DATA, 4, validation={k: x[:5] for k, x in DATA.items()})
    assert (found["median"], found["val_median"], found["val_x"]) == (9, 4, 2)
    assert trainer.evaluate(DATA, 3)["median"] == 9


def test_callbacks_watch_a_metric(tmp_path):
    best, stop = (
        og.Checkpoint(tmp_path / "best.opg", monitor="val_off"),
        og.EarlyStopping("val_off", 2),
    )
    trainer = trainer_of(best, stop, metrics={"off": og.Metric(off_one, "guess", "x")})
    assert len(trainer.fit(DATA, 10, 20, validation=DATA)) == 5
    assert og.load(best.path).scope["w"] == pytest.approx(0.976)
    resumed = trainer_of(best, metrics={"off": og.Metric(off_one, "guess", "x")})
    resumed.fit(DATA, 10, 5, validation=DATA, resume=best.path)
    assert (resumed.step, og.load(best.path).scope.step) == (5, 3)


def test_a_checkpoint_may_watch_for_the_highest(tmp_path):
    best = og.Checkpoint(tmp_path / "best.opg", monitor="loss", mode="max")
    trainer_of(best).fit(DATA, 10, 3)
    assert og.load(best.path).scope.step == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"metrics": [off_one]}, "say what a metric in Python reads"),
        (lambda: {"metrics": [og.Metric(np.sort, "x")]}, "sort must give one number"),
        (lambda: {"metrics": {"loss": og.Metric(np.sum, "x")}}, "the name of a loss"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(og.ArgumentError, match=message):
        trainer_of(**options()).fit(DATA)
