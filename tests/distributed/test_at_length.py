"""The jobs that take too long for `make test`."""

from distributed.jobs import run_checks

MESHES = "distributed.on_meshes"


def test_every_model_compiled(tmp_path):
    run_checks(
        2, "distributed.on_ranks", "every_model_compiled", "a_compiled_trainer_too", cwd=tmp_path
    )


def test_meshes_of_two_ranks(tmp_path):
    trainers = "a_checkpoint_resumes_on_any_mesh", "callbacks_work_on_shares"
    run_checks(2, MESHES, *trainers, "a_compiled_gpt_too", "a_compiled_failure_too", cwd=tmp_path)


def test_meshes_of_three_ranks():
    checks = "a_gpt_trains_to_one_process_s_weights", "every_collective_carries_uneven_parts"
    run_checks(3, MESHES, *checks)


def test_meshes_of_four_ranks(tmp_path):
    run_checks(4, MESHES, "a_checkpoint_resumes_on_any_mesh", cwd=tmp_path)


def test_random_programs():
    run_checks(4, "distributed.random_programs", "search")
