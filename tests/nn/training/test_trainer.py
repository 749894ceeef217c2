"""The Trainer: batches, metrics, callbacks, checkpoints and resuming."""

import io
import sys
import tracemalloc

import numpy as np
import pytest

import opgraph as og

DATA = {"x": np.arange(10.0), "y": 2 * np.arange(10.0)}


def line(lr=0.001, batch="batch"):
    with og.program_guard(og.Program(seed=3)) as program:
        x, y = og.data("x", [batch]), og.data("y", [batch])
        w = og.create_parameter([], name="w", initializer=0)
        og.sum(2**x).named("rows")  # a bit for each row of the batch
        og.optimizer.SGD(lr).minimize(og.mean((w * x - y) ** 2).named("mse"))
    return program


def trainer_of(program, *callbacks, **options):
    return og.Trainer(program, callbacks, executor=og.Executor(compile=False), **options)


class Rows(og.Callback):
    def __init__(self):
        self.batches = []

    def on_step_end(self, trainer, metrics):
        self.batches.append([row for row in range(10) if int(metrics["rows"]) >> row & 1])


def batches_of(program, **options):
    trainer_of(program, rows := Rows(), metrics=["rows"]).fit(DATA, 4, **options)
    return rows.batches


def test_each_epoch_has_each_row_once_in_an_order_of_its_own():
    batches = batches_of(line(), epochs=2)
    assert list(map(len, batches)) == [4, 4, 2] * 2
    assert (
        sorted(np.concatenate(batches[:3])) == sorted(np.concatenate(batches[3:])) == [*range(10)]
    )
    assert batches[:3] != batches[3:]
    assert batches == batches_of(line(), epochs=2) != batches_of(line(), epochs=2, seed=4)
    assert batches_of(line(), shuffle=False, drop_last=True) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_steps_carry_on_within_an_epoch_and_epochs_are_whole():
    program = line()
    assert batches_of(program, steps=2) + batches_of(program, steps=5) == batches_of(
        line(), steps=7
    )
    assert sorted(np.concatenate(batches_of(program, epochs=1))) == [*range(10)]
    assert program.scope.step == 10


def test_a_fit_takes_the_executors_own_steps_and_leaves_the_graph_alone(exe):
    program, twin = line(), line()
    feeds = [{name: x[at : at + 5] for name, x in DATA.items()} for at in (0, 5)]
    history = og.Trainer(program, executor=exe).fit(feeds, epochs=2)
    losses = [exe.run(twin, feed, ["mse"])[0] for feed in feeds * 2]
    assert program.scope["w"] == twin.scope["w"] != 0
    assert [x["loss"] for x in history] == pytest.approx([np.mean(losses[:2]), np.mean(losses[2:])])
    assert program.serialize_to_string() == twin.serialize_to_string()


def test_means_are_weighted_by_rows_and_shown_as_lines(capsys):
    trainer = trainer_of(line(lr=0), metrics={"input": "x"})
    history = trainer.fit(DATA, 4, validation={"x": [1, 2, 3, 4, 5], "y": [1, 1, 1, 1, 6]})
    assert history == [pytest.approx({"loss": 114, "input": 4.5, "val_loss": 8, "val_input": 3})]
    assert trainer.evaluate(DATA, 3) == pytest.approx({"loss": 114, "input": 4.5})
    assert capsys.readouterr().err == (
        "epoch 1  step 3/3  loss 114  input 4.5  val_loss 8  val_input 3\n"
    )


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    trainer_of(line(lr=0), metrics={"[bold]": "x"}).fit(DATA, 4, 2)
    assert "epoch 2  step 6/6  loss 114  [bold] 4.5" in terminal.getvalue()
    assert "\x1b[?25h" in terminal.getvalue()  # The cursor is back.


def test_a_generator_is_read_no_further_than_needed():
    feeds = ({"x": [at], "y": [0]} for at in range(5))
    trainer = trainer_of(line())
    trainer.fit(feeds, steps=2)
    assert next(feeds)["x"] == [2]
    with pytest.raises(og.FeedError, match="no feeds left at step 4"):
        trainer.fit(feeds, steps=3)


def test_a_fed_rate_goes_to_each_step_whole():
    with og.program_guard(og.Program()) as program:
        w = og.create_parameter([], name="w", initializer=0)
        loss = og.sum(og.data("x", [2, 1]) * og.data("scale", [3]) * w)
        og.optimizer.SGD(og.data("rate", [])).apply_gradients(og.append_backward(loss))
    trainer_of(program).fit({"x": np.ones((4, 1)), "scale": [1, 2, 3], "rate": 0.5})
    assert (program.scope.step, program.scope["w"]) == (2, -12)


def test_a_last_batch_that_cannot_run_is_refused_at_the_start():
    with og.program_guard(og.Program()) as program:
        og.optimizer.SGD(1).minimize(og.sum(og.nn.BatchNorm1d(2)(og.data("x", ["batch", 2]))))
    trainer, data = trainer_of(program), {"x": np.ones((5, 2))}
    with pytest.raises(og.Error, match=r"the last batch, of 1, cannot run.*drop the last batch"):
        trainer.fit(data, 2)
    trainer.fit(data, 2, steps=2)
    assert trainer.step == 2


def test_a_memory_map_streams(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (8192, 1024))
    with og.program_guard(og.Program()) as program:
        og.optimizer.SGD(1).minimize(og.sum(og.nn.Linear(512, 1)(og.data("x", ["batch", 512]))))
    trainer = trainer_of(program)
    tracemalloc.start()
    trainer.fit({"x": rows[:, ::2]}, steps=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 16


def test_early_stopping_saves_the_best_epoch(tmp_path):
    stopping = og.EarlyStopping(patience=2, restore_best=True)
    trainer = trainer_of(line(0.003), og.Checkpoint(tmp_path / "best.opg"), stopping)
    held_out = {"x": [1.0], "y": [1.0]}  # The weight passes 1 on its way to 2.
    losses = [x["val_loss"] for x in trainer.fit(DATA, 10, 50, validation=held_out)]
    best = og.load(tmp_path / "best.opg")
    assert (len(losses), np.argmin(losses), best.scope.step) == (6, 3, 4)
    assert trainer_of(best).evaluate(held_out) == {"loss": min(losses)}


@pytest.mark.parametrize("data", [DATA, [{"x": [at], "y": [1]} for at in range(3)]])
def test_a_resumed_fit_has_the_same_end(data, tmp_path):
    class Crash(og.Callback):
        def on_step_end(self, trainer, metrics):
            if trainer.step == 5:
                raise KeyboardInterrupt

    def fit(path, *callbacks):
        trainer = trainer_of(line(), og.Checkpoint(path, every=2), *callbacks)
        return trainer.fit(data, 4 if data is DATA else None, 3, resume=path)

    fit(tmp_path / "whole.opg")
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken.opg", Crash())
    assert og.load(tmp_path / "broken.opg").scope.step == 4
    assert len(fit(tmp_path / "broken.opg")) == 2
    assert (tmp_path / "broken.opg").read_bytes() == (tmp_path / "whole.opg").read_bytes()


@pytest.mark.parametrize("watched", [False, True])
def test_a_loss_that_is_not_finite_changes_nothing(exe, watched):
    program, twin = line(), line()
    feeds = [{"x": [1], "y": [1]}, {"x": [1], "y": [np.nan]}]
    hook = og.Callback()
    if watched:
        hook.on_after_backward = lambda trainer, grads: None
    with pytest.raises(og.RunError, match="at step 1, the loss is nan"):
        og.Trainer(program, [hook], executor=exe).fit(feeds)
    exe.run(twin, feeds[0])
    assert (program.scope.step, program.scope["w"]) == (1, twin.scope["w"])


def test_weights_that_a_finite_loss_spoilt_are_not_saved(tmp_path):
    with og.program_guard(og.Program()) as program:
        w = og.create_parameter([], name="w", initializer=1)
        og.optimizer.SGD(0.5).minimize(og.sqrt(og.sum(w * og.data("x", ["batch"]))))
    trainer = trainer_of(program, og.Checkpoint(tmp_path / "last.opg", every=1))
    with pytest.raises(og.RunError, match="w is not finite after 2 steps"):
        trainer.fit({"x": [1, 0]}, 1, shuffle=False)
    assert og.load(tmp_path / "last.opg").scope["w"] == 0.75


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda t: t.fit({"x": [1, 2], "y": [1]}), "x has 2, y has 1"),
        (lambda t: t.fit({"x": [], "y": []}), "no rows"),
        (lambda t: t.fit({"x": [1], "z": [1]}), "'z' is not an input"),
        (lambda t: t.fit({"x": [1]}), "needs a feed for y"),
        (lambda t: t.fit({"x": [[1]], "y": [1]}), r"cannot take data of the shape \[1, 1\]"),
        (lambda t: t.fit(DATA, resume="a\0.opg"), "the path of a checkpoint"),
        (lambda t: t.fit(DATA, 0), "batch_size must be at least 1"),
        (lambda t: t.fit(DATA, 11, drop_last=True), "fill no batch"),
        (lambda t: t.fit([DATA], drop_last=True), "drop_last cuts arrays"),
        (lambda t: t.fit(DATA, epochs=1, steps=1), "not both"),
        (lambda t: t.fit(DATA, epoch=1), "epoch"),
        (lambda t: t.fit(DATA, validation={"x": [1]}), "validation data, this run needs a feed"),
        (lambda t: t.fit(np.ones(3)), "must map the names"),
        (lambda t: t.fit([(1, 2)]), "must map the names"),
        (lambda t: t.fit([]), "no feeds"),
        (lambda t: t.fit(iter([DATA]), epochs=2), "only once"),
        (lambda t: t.fit([DATA], 4), "each feed of an iterable is one batch"),
        (lambda t: trainer_of(t.program, og.EarlyStopping()).fit(DATA), "give fit validation"),
        (lambda t: trainer_of(t.program, og.Callback).fit(DATA), "an instance of og.Callback"),
        (lambda t: trainer_of(t.program, og.Checkpoint("no/a.opg")).fit(DATA), "no folder"),
        (lambda t: trainer_of(t.program.clone(for_test=True)), "trains nothing"),
        (lambda t: trainer_of(line(batch=4)).fit(DATA), "takes exactly 4 rows"),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(fit, message):
    trainer = trainer_of(line())
    with pytest.raises(og.Error, match=message):
        fit(trainer)
    assert trainer.step == 0


def test_inputs_with_rows_of_their_own_go_to_each_step_whole():
    with og.program_guard(og.Program()) as program:
        inside, edge = og.data("inside", ["n"]), og.data("edge", ["m"])
        w = og.create_parameter([], initializer=0)
        og.optimizer.SGD(0.1).minimize(og.mean((w - inside) ** 2) + og.mean((w - edge) ** 2))
        metrics = {"rows": og.sum(2**inside), "edge": og.sum(edge)}
    data = {"inside": np.arange(10.0), "edge": [1, 2, 4]}
    trainer = trainer_of(program, rows := Rows(), metrics=metrics)
    assert trainer.fit(data, 4, validation=data)[0]["val_edge"] == 7
    assert sorted(np.concatenate(rows.batches)) == [*range(10)]


@pytest.mark.parametrize("dims", [{"x": "n", "grid": "m"}, {"grid": "m", "x": "batch"}])
def test_the_batch_dim_decides_what_is_cut(dims):
    with og.program_guard(og.Program()) as program:
        inputs = {name: og.data(name, [dim]) for name, dim in dims.items()}
        y = og.data("y", ["k"]) * og.data("weights", ["j"])
        error = og.mean(og.create_parameter([], initializer=0) * inputs["x"] * y)
        og.optimizer.SGD(0.1).minimize(error + og.sum(inputs["grid"]))
    trainer, losses = trainer_of(program), []
    for rows in (12, 8, 4):
        data = dict.fromkeys(["x", "y", "weights"], np.ones(rows)) | {"grid": np.ones(8)}
        losses.append(trainer.evaluate(data, 2)["loss"])
    assert losses == [8, 2, 8]  # Inputs with equally many rows are all cut.


def test_inputs_that_an_op_pairs_need_equal_rows_whatever_their_dims_are_named():
    with og.program_guard(og.Program()) as program:
        x, y = og.data("x", [None]), og.data("y", [None])
        og.optimizer.SGD(0.1).minimize(og.mean(og.create_parameter([]) * x - y))
    with pytest.raises(og.FeedError, match="x has 8, y has 4"):
        trainer_of(program).fit({"x": np.ones(8), "y": np.ones(4)}, 4)


def test_a_program_without_inputs_needs_no_data():
    with og.program_guard(og.Program()) as program:
        w = og.create_parameter([], initializer=0)
        og.optimizer.SGD(0.25).minimize((w - 8) ** 2)
    trainer = trainer_of(program)
    assert [x["loss"] for x in trainer.fit(steps=2) + trainer.fit({}, epochs=1)] == [64, 16, 4]
    assert trainer.evaluate({}) == {"loss": 1}
