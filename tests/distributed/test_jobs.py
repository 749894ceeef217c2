"""Several ranks give one process's result, and a job never outlives one of its ranks."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import opgraph as og
from distributed import models
from distributed.jobs import TESTS, finished, mpiexec, run_checks, started, wait_for

CHECKS = "distributed.on_ranks"


def test_two_ranks(tmp_path):
    run_checks(
        2,
        CHECKS,
        "a_failure_on_one_rank_changes_nothing_on_any",
        "a_failure_after_the_last_collective_too",
        "a_rank_that_catches_an_error_hears_of_one_that_does_not",
        "ranks_that_differ_are_told",
        "ranks_that_take_different_branches_are_told",
        "data_that_is_not_divided_as_it_seems_is_reported",
        "state_that_a_script_changes_follows_rank_0",
        "buckets_leave_during_the_backward_pass",
        "a_trainer_gives_one_process_s_fit",
        "a_plateau_and_an_average_resume_as_in_one_process",
        "ranks_divide_the_cores",
        cwd=tmp_path,
    )


def test_meshes_of_two_ranks(tmp_path):
    run_checks(
        2,
        "distributed.on_meshes",
        "a_gpt_trains_to_one_process_s_weights",
        "every_collective_carries_uneven_parts",
        "a_failure_in_one_stage_changes_nothing_in_any",
        "ranks_of_one_row_must_be_fed_alike",
        "shares_follow_a_script",
        "shares_follow_renaming_and_a_write_on_rank_0",
        "a_split_table_is_averaged_saved_and_quantized",
        "no_rank_holds_the_whole_model",
        cwd=tmp_path,
    )


def test_the_example_splits_a_layer():
    done = mpiexec(2, TESTS.parent / "examples" / "split_layer.py")
    assert done.returncode == 0, done.stderr
    assert "2 ranks with 32 of the 64 hidden units each" in done.stdout


@pytest.fixture
def train(tmp_path):
    """The arguments that make Python train a saved model."""
    generator = np.random.default_rng(0)
    np.savez(
        tmp_path / "data.npz", x=generator.normal(size=(23, 6)), y=generator.integers(2, 4, 23)
    )
    og.save(models.built("weighted_classes_and_dropout")[0], tmp_path / "model.opg")
    words = "train model.opg --feed data.npz --batch-size 7 --no-compile --output out.opg --resume"
    return ["-m", "opgraph.tools", *words.split()]


def last_rank_of(job):
    """mpiexec starts a proxy, and that the ranks."""
    pid = job.pid
    for _ in range(2):
        pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[-1])
    return pid


def test_a_killed_job_resumes_on_other_numbers_of_ranks(tmp_path, train):
    endless = [*train, "--steps", "1000000", "--checkpoint-every", "3", "--shard-optimizer"]
    with started(3, *endless, cwd=tmp_path) as job:
        wait_for(tmp_path / "out.opg", job)
        os.kill(last_rank_of(job), signal.SIGKILL)
        killed = finished(job)
    assert killed.returncode and "BAD TERMINATION" in killed.stdout + killed.stderr
    step = og.load(tmp_path / "out.opg").scope.step
    assert step and step % 3 == 0

    resumed = mpiexec(2, *train, "--steps", step + 5, "--json", cwd=tmp_path)
    assert json.loads(resumed.stdout)["step"] == step + 5  # and so it was printed once
    assert resumed.stderr.count(f"resuming from out.opg, at step {step}") == 1

    def trained(**options):
        program, data = og.load(tmp_path / "model.opg"), dict(np.load(tmp_path / "data.npz"))
        trainer = og.Trainer(program, executor=og.Executor(compile=False), progress=False)
        trainer.fit(data, 7, steps=step + 8, **options)
        return program

    found, expected = trained(resume=tmp_path / "out.opg"), trained()
    expected.feeding = (saved := og.load(tmp_path / "out.opg")).feeding  # The command adds that.
    assert saved.serialize_to_string() == expected.serialize_to_string()
    for x in expected.states():
        np.testing.assert_allclose(found.scope[x.name], expected.scope[x.name], 1e-8, 1e-10)


def test_a_signal_to_one_rank_stops_all_and_saves(tmp_path, train):
    with started(2, *train, "--steps", "1000000", "--quiet", cwd=tmp_path) as job:
        wait_for(tmp_path / "out.opg", job)
        os.kill(last_rank_of(job), signal.SIGTERM)
        done = finished(job)
    assert done.returncode and done.stderr.count("stopped by SIGTERM") == 1
    assert f"Saved out.opg at step {og.load(tmp_path / 'out.opg').scope.step:,}," in done.stdout


def test_the_command_reports_another_rank_s_mistake_once(tmp_path, train):
    data = dict(np.load(tmp_path / "data.npz"))
    data["y"][13] = 9
    np.savez(tmp_path / "data.npz", **data)
    done = mpiexec(2, *train, "--steps", 5, "--no-shuffle", "--checkpoint-every", 1, cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.count("Error") == 1 and "Traceback" not in done.stderr
    assert "at step 1, rank 1 failed: the target 9 is not one of the 4 classes" in done.stderr
    assert "keeps the checkpoint of step 1" in done.stderr


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("run()", "raise SystemExit", "rank 1 has left the job; every rank must"),
        ("time.sleep(999)", "1 / 0", "rank 1 has failed, so the job ends"),
    ],
)
def test_a_rank_that_goes_ends_the_job(first, second, words):
    code = f"""
import time, opgraph as og, opgraph.executor.distributed.ranks
opgraph.executor.distributed.ranks.GRACE_SECONDS = 0.2
run = lambda: og.Executor(compile=False).run(og.default_main_program(), {{}}, og.all_reduce(1))
if og.distributed.get_rank():
    {second}
{first}
"""
    done = mpiexec(2, "-c", code)
    assert done.returncode and words in done.stderr


def test_a_rank_that_exits_before_it_imports_opgraph_ends_the_job():
    code = "import os\nif os.environ['PMI_RANK'] == '0':\n    import opgraph"
    done = mpiexec(2, "-c", code)
    assert done.returncode and "another rank on its host has exited" in done.stderr


def test_a_rank_that_is_stuck_is_named():
    code = """
import time, opgraph as og
from opgraph.executor.distributed.ranks import ranks
ranks()._watchdog.limit = 0.5
@og.register_kernel("exp")
def stuck(op, xp, x):
    time.sleep(999 * og.distributed.get_rank())
    return x
total = og.all_reduce(og.exp(og.ones([3])))
og.Executor(compile=False).run(og.default_main_program(), {}, [total])
"""
    done = mpiexec(2, "-c", code)
    told = "rank 0 has waited 0.5 s (OPGRAPH_RANK_TIMEOUT) for rank 1 at all_reduce of float32[3]"
    assert done.returncode and told in done.stderr
