"""Callbacks that watch and change gradients, and the GradientMonitor's logs."""

import csv
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgraph as og

RNG = np.random.default_rng(0)
FEED = {"x": RNG.normal(size=(6, 3))}
REFERENCE = og.Executor(compile=False)


class Hook(og.Callback):
    def __init__(self, function, every=1):
        self.function, self.every = function, every

    def on_after_backward(self, trainer, grads):
        self.function(trainer, grads)


def net(**options):
    with og.program_guard(og.Program(seed=1)) as program:
        x = og.dropout(og.data("x", ["batch", 3]), 0.3)
        x = og.nn.BatchNorm1d(4)(og.nn.Linear(3, 4, bias=False)(x))
        loss = og.mean((og.dropout(x, 0.5) - 1) ** 2).named("loss")
        schedule = og.optimizer.ExponentialLR(0.1, 0.5)
        og.optimizer.Adam(schedule, clip_grad_norm=0.01, **options).minimize(loss)
    return program


def state_of(program):
    return {x.name: program.scope[x] for x in program.states()} | {"": program.scope.step}


def assert_same_state(program, other):
    expected = state_of(other)
    for name, value in state_of(program).items():
        assert_allclose(value, expected[name], rtol=1e-5, atol=1e-7, err_msg=name)


def check_watched_steps(exe, **options):
    program, twin, seen = net(**options), net(**options), {}
    hook = Hook(lambda t, grads: seen.update({t.step: (dict(grads), state_of(t.program))}), 2)
    og.Trainer(program, [hook], executor=exe).fit([FEED], steps=5)
    names = [x.name for x in twin.parameters()]
    assert list(seen) == [0, 2, 4]
    for step in range(5):
        before = state_of(twin)
        fetched = REFERENCE.run(twin, FEED, [f"{name}@GRAD" for name in names])
        for name, gradient in zip(names, fetched, strict=True) if step in seen else ():
            assert_allclose(seen[step][0][name], gradient, rtol=1e-4, atol=1e-6)
            assert_allclose(seen[step][1][name], before[name], rtol=1e-5, atol=1e-7)
    assert_same_state(program, twin)


def test_a_hook_sees_the_steps_gradients_and_old_weights_and_changes_no_result(exe):
    check_watched_steps(exe)


def test_a_hook_comes_before_accumulation():
    check_watched_steps(REFERENCE, accumulate_steps=2)


def test_steps_with_no_hook_due_are_one_run():
    class Counting(og.Executor):
        def run(self, program, *arguments):
            steps.append(program.scope.step)
            return super().run(program, *arguments)

    steps, callbacks = [], [Hook(lambda *_: None, every=3), og.Callback()]
    og.Trainer(net(), callbacks, executor=Counting(compile=False)).fit([FEED], steps=5)
    assert steps == [0, 0, 1, 2, 3, 3, 4]


def test_a_changed_gradient_is_applied(exe):
    def change(trainer, grads):
        grads["a"] *= 2
        grads["c"] = [5, 6]

    with og.program_guard(og.Program()) as program:
        a, b, c = (og.create_parameter([2], name=name) for name in "abc")
        og.optimizer.SGD(1, clip_grad_value=5).minimize(og.sum((a + b + c) * og.data("x", [2])))
    og.Trainer(program, [Hook(change)], executor=exe).fit([{"x": [1, 2]}])
    assert [program.scope[name].tolist() for name in "abc"] == [[-2, -4], [-1, -2], [-5, -5]]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda t, grads: 1 / 0, ZeroDivisionError),
        (lambda t, grads: grads.popitem(), og.GradientError),
        (lambda t, grads: grads.update({"linear_0.weight": 0}), og.GradientError),
        (lambda t, grads: grads.update({"linear_0.weight": None}), og.GradientError),
    ],
)
def test_a_hook_that_fails_changes_nothing(function, error):
    program = net()
    with pytest.raises(error):
        og.Trainer(program, [Hook(function)], executor=REFERENCE).fit([FEED])
    assert_same_state(program, net())


def table(optimizer, sparse=True):
    with og.program_guard(og.Program()) as program:
        weight = og.create_parameter([6, 2], name="table")
        ids, source = og.data("ids", [4], "int64"), weight if sparse else weight.T.T
        loss = og.sum(source[ids] ** 2) + og.sum(og.embedding(ids[:2], source))
        optimizer.minimize(loss)
    assert ("table@GRAD.ids" in program.global_block().vars) == sparse
    return og.Program.parse_from_string(program.serialize_to_string())


@pytest.mark.parametrize(
    ("optimizer", "compiled"),
    [
        (og.optimizer.SGD(0.1), False),
        (og.optimizer.SGD(0.1, clip_grad_norm=1), False),
        (og.optimizer.SGD(0.1, clip_grad_value=0.7), False),
        (og.optimizer.Adagrad(0.1, clip_grad_norm=1), True),
        (og.optimizer.Adam(0.1, lazy_mode=True), False),
    ],
)
def test_a_sparse_update_takes_a_change_to_any_row(optimizer, compiled):
    def change(trainer, grads):
        grads["table"] *= 0.5
        grads["table"][4] = 3

    programs = table(optimizer), table(optimizer, sparse=False)
    for program, exe in zip(programs, [og.Executor(compile=compiled), REFERENCE], strict=True):
        og.Trainer(program, [Hook(change)], executor=exe).fit([{"ids": [1, 1, 0, 5]}], steps=2)
    assert_same_state(*programs)


def events_in(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), {"histograms": 0}).Reload()


def rows_in(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Uncompiled(og.Executor):
    def __init__(self):
        super().__init__(compile=False)


def test_the_manuals_examples_log_the_fetched_gradients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("opgraph.nn.training.trainer.Executor", Uncompiled)
    page = (Path(__file__).parents[3] / "docs" / "training.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    feed = {"x": RNG.normal(size=(32, 64)), "y": RNG.integers(10, size=32)}
    ours, theirs = {"xs": feed["x"], "ys": feed["y"]}, {}
    exec(blocks[0], ours)
    exec(blocks[0], theirs)
    exec(next(block for block in blocks if "on_after_backward" in block), ours)

    names = [x.name for x in theirs["program"].parameters()]
    fetches = [theirs["loss"], *(f"{name}@GRAD" for name in names)]
    runs = [REFERENCE.run(theirs["program"], feed, fetches) for _ in range(30)][::10]
    events, rows = events_in("logs"), rows_in("gradients.csv")
    assert [x.value for x in events.Scalars("loss")] == pytest.approx(
        [run[0].item() for run in runs]
    )
    for at, name in enumerate(names, 1):
        means = pytest.approx([abs(run[at]).mean() for run in runs], rel=1e-5)
        norms = pytest.approx([np.linalg.norm(run[at]) for run in runs], rel=1e-5)
        assert [ours["means"].logged[step][name] for step in (0, 10, 20)] == means
        assert [x.mean_abs for x in ours["monitor"].records if x.parameter == name] == means
        assert [float(x["norm"]) for x in rows if x["parameter"] == name] == norms
        assert [x.value for x in events.Scalars(f"gradient_mean_abs/{name}")] == means
        assert [x.value for x in events.Scalars(f"gradient_norm/{name}")] == norms
        last = events.Histograms(f"gradient/{name}")[-1]
        assert last.step == 20
        assert_array_equal(last.histogram_value.bucket, np.histogram(runs[2][at], 30)[0])


def test_unhealthy_gradients_are_flagged_once(tmp_path):
    scales = {"fine": 1, "=faint": 1e-12, "huge": 1e30, "lost": np.inf}
    with og.program_guard(og.Program()) as program:
        terms = [og.sum(og.create_parameter([2], name=name)) for name in scales]
        og.optimizer.SGD(0).minimize(sum(terms))
    scaling = Hook(lambda t, grads: grads.update({k: x * scales[k] for k, x in grads.items()}))
    zeroing = Hook(lambda t, grads: grads["lost"].fill(0))
    monitor = og.GradientMonitor(tmp_path, tmp_path / "log.csv")
    with pytest.warns(og.GradientWarning) as warned:
        og.Trainer(program, [scaling, monitor, zeroing], executor=REFERENCE).fit([{}, {}])
    flags = [("fine", ""), ("'=faint", "vanishing"), ("huge", "exploding"), ("lost", "non-finite")]
    assert [(x["parameter"], x["flag"]) for x in rows_in(tmp_path / "log.csv")] == flags * 2
    assert len(warned) == 3
    assert [x.counts.sum() for x in monitor.records[:4]] == [2, 2, 2, 0]


def test_a_resumed_fit_supersedes_what_was_logged_after_its_checkpoint(tmp_path):
    program, log = net(), tmp_path / "log.csv"
    trainer = og.Trainer(program, [og.GradientMonitor(tmp_path, log)], executor=REFERENCE)
    trainer.fit([FEED], steps=4)
    program.scope.step = 2
    trainer.fit([FEED], steps=3)
    assert [int(x["step"]) for x in rows_in(log)[::3]] == [0, 1, 2, 3, 4]
    assert [x.step for x in events_in(tmp_path).Scalars("loss")] == [0, 1, 2, 3, 4]


def test_a_log_that_cannot_be_written_is_refused(tmp_path, monkeypatch):
    (other := tmp_path / "data.csv").write_text("a,b\n")
    with pytest.raises(og.FileError, match="holds something else"):
        og.Trainer(net(), [og.GradientMonitor(csv=other)]).fit(FEED)
    assert other.read_text() == "a,b\n"
    with pytest.raises(og.FileError, match="cannot write"):
        og.Trainer(net(), [og.GradientMonitor(other)]).fit(FEED)
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(og.FileError, match=r"pip install \"\.\[tensorboard\]\""):
        og.Trainer(net(), [og.GradientMonitor(tmp_path)]).fit(FEED)


def test_the_monitor_keeps_only_its_last_records(monkeypatch):
    monkeypatch.setattr("opgraph.nn.training.monitor.MOST_RECORDS", 4)
    monitor = og.GradientMonitor(vanishing=0)
    og.Trainer(net(), callbacks=[monitor], executor=REFERENCE).fit(FEED, steps=3)
    assert [record.step for record in monitor.records] == [1, 2, 2, 2]
