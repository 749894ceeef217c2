"""`opgraph train`, with crashes, signals and a full disk."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import opgraph as og

TRAIN = "train model.opg --feed x=x.npy y=y.npy --no-compile --output out.opg"
JOB = "train job.opg --feed job.npz --batch-size 8 --checkpoint-every 3 --resume --quiet"


@pytest.fixture
def job():
    """Dropout, batch norm, Adam and a schedule, on 13 batches of which the last is short."""
    with og.program_guard(og.Program(seed=2)) as program:
        x = og.nn.BatchNorm1d(8)(og.nn.Linear(4, 8, bias=False)(og.data("x", ["batch", 4])))
        logits = og.nn.Linear(8, 3)(og.dropout(og.relu(x), 0.2))
        loss = og.cross_entropy(logits, og.data("y", ["batch"], "int64"))
        og.optimizer.Adam(og.optimizer.CosineAnnealingLR(0.01, 500)).minimize(loss)
    program.scope.step = 5
    og.save(program, "job.opg")
    rng = np.random.default_rng(0)
    np.savez("job.npz", x=rng.normal(size=(100, 4)), y=rng.integers(3, size=100))


def saved_step():
    return og.load("out.opg").scope.step if os.path.exists("out.opg") else 0


def interrupt(line, number, delay):
    """Send a signal to a process `delay` seconds after its first save. Gives its exit status."""
    before, command = saved_step(), [sys.executable, "-P", "-m", "opgraph.tools", *line.split()]
    with subprocess.Popen(command) as process:
        try:
            while saved_step() == before:
                assert process.poll() is None
                time.sleep(0.01)
            time.sleep(delay)
            process.send_signal(number)
            return process.wait(60)
        finally:
            process.kill()


def test_a_run_that_is_killed_at_random_moments_ends_as_an_unbroken_one(job, opgraph):
    endless = f"{JOB} --epochs 1000000 --output out.opg"  # No process ends before its signal.
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        status = interrupt(endless, number, random.uniform(0, 0.03))
        assert status == (-number if number == signal.SIGKILL else 128 + number)
    epochs = saved_step() // 13 + 2
    assert opgraph(f"{JOB} --epochs {epochs} --output out.opg").exit_code == 0
    assert opgraph(f"{JOB} --epochs {epochs} --output whole.opg").exit_code == 0
    assert saved_step() == 5 + 13 * epochs
    assert Path("out.opg").read_bytes() == Path("whole.opg").read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_and_saves(number, opgraph, monkeypatch):
    def run(self, program, *arguments):
        if program.scope.step == 2:
            signal.raise_signal(number)
        return original(self, program, *arguments)

    original, handler = og.Executor.run, signal.getsignal(number)
    monkeypatch.setattr(og.Executor, "run", run)
    result = opgraph(f"{TRAIN} --steps 9 --checkpoint-every 100")
    assert (result.exit_code, saved_step()) == (128 + number, 3)
    assert "--resume carries on" in result.stderr
    assert signal.getsignal(number) == handler


def test_a_full_disk_leaves_the_old_checkpoint_whole(opgraph):
    opgraph(f"{TRAIN} --steps 2")
    old, files = Path("out.opg").read_bytes(), sorted(os.listdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2, limits[1]))  # Writes fail halfway.
    try:
        result = opgraph(f"{TRAIN} --steps 4 --resume")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 1
    assert "cannot write out.opg" in result.stderr
    assert (Path("out.opg").read_bytes(), sorted(os.listdir())) == (old, files)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(opgraph):
    np.save("x.npy", np.ones((6, 2)))
    np.save("y.npy", [1, 1, 1, np.nan, 1, 1])
    result = opgraph(f"{TRAIN} --epochs 1 --batch-size 1 --no-shuffle --checkpoint-every 2")
    assert (result.exit_code, saved_step()) == (1, 2)
    assert "at step 3, the loss is nan" in result.stderr
    assert "out.opg keeps the checkpoint of step 2" in result.stderr
    assert np.isfinite(og.load("out.opg").scope["w"]).all()


def test_it_trains_as_the_trainer_does_and_reports_json(opgraph, model):
    options = "--batch-size 1 --epochs 3 --seed 7 --metric scores --validate x=x.npy y=y.npy"
    result = json.loads(opgraph(f"{TRAIN} {options} --json").stdout)
    data = {name: np.load(f"{name}.npy") for name in "xy"}
    trainer = og.Trainer(model, metrics=["scores"], executor=og.Executor(compile=False))
    history = trainer.fit(data, 1, 3, seed=7, validation=data)
    assert result == {
        "output": "out.opg",
        "first_step": 0,
        "step": 6,
        "finished": True,
        "history": history,
    }
    assert og.load("out.opg").scope["w"].tolist() == model.scope["w"].tolist()


def test_steps_count_on_from_the_models_own(job, opgraph):
    line = "--feed job.npz --batch-size 8 --no-compile"
    opgraph(f"train job.opg {line} --steps 10 --output half.opg")
    result = opgraph(f"train half.opg {line} --steps 10 --output half.opg")
    opgraph(f"train job.opg {line} --steps 20 --output whole.opg")
    assert "Saved half.opg at step 25, after 10 steps" in result.stdout
    assert Path("half.opg").read_bytes() == Path("whole.opg").read_bytes()


def test_a_forward_only_program_gets_an_optimizer_and_resumes(opgraph, model):
    og.save(model.clone(for_test=True), "model.opg")
    assert "--loss NAME" in opgraph(f"{TRAIN} --steps 1").stderr
    line = f"{TRAIN} --loss loss --optimizer SGD --resume"
    assert opgraph(f"{line} --lr 0.5 --steps 1").exit_code == 0
    assert opgraph(f"{line} --lr 0.5 --steps 3").exit_code == 0
    assert og.load("out.opg").scope["w"].tolist() == [13, 4]
    assert "another optimizer" in opgraph(f"{line} --optimizer adam --steps 5").stderr
    assert "it is at step 3" in opgraph(f"{line} --lr 0.5 --steps 2").stderr


def test_tensorboard_reads_the_logs(opgraph):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert opgraph(f"{TRAIN} --steps 5 --logdir logs/a --log-every 2").exit_code == 0
    events = EventAccumulator("logs/a").Reload()
    assert [x.step for x in events.Scalars("gradient_norm/w")] == [0, 2, 4]
    assert len(Path("logs/a/gradients.csv").read_text().splitlines()) == 4


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (TRAIN, 2, "either --epochs or --steps"),
        (f"{TRAIN} --steps 1 --epochs 1", 2, "either --epochs or --steps"),
        (f"{TRAIN} --steps 1 --optimizer sgd", 1, "an optimizer of its own"),
        (f"{TRAIN} --steps 1 --output out.pb", 1, "only .opg keeps state"),
        (f"{TRAIN} --steps 1 --output none/out.opg", 1, "there is no folder"),
        (f"{TRAIN} --steps 1 --output model.opg --resume", 1, "other than MODEL"),
        (f"{TRAIN} --steps 1 --metric score", 1, "scores"),
        ("train model.opg --steps 1 --output out.opg", 1, "no data to train on"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(line, status, message, opgraph):
    files = {name: Path(name).read_bytes() for name in os.listdir()}
    result = opgraph(line)
    assert result.exit_code == status
    assert message in result.stderr
    assert {name: Path(name).read_bytes() for name in os.listdir()} == files
