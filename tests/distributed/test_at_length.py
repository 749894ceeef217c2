"""The jobs that take too long for `make test`."""

from distributed.jobs import run_checks

MESHES = "distributed.on_meshes"


def test_every_model_compiled(tmp_path):
    run_checks(
        2, "distributed.on_ranks", "every_model_compiled", "a_compiled_trainer_too", cwd=tmp_path
    )


def test_three_ranks(tmp_path):
    run_checks(
        3,
        "distributed.on_ranks",
        "terms_of_a_sum_of_halves_are_not_rounded",
        "every_model_uncompiled",
        "some_models_compiled_in_shares",
        "collectives_and_their_gradients",
        "each_rank_keeps_only_its_share",
        "a_trainer_stops_and_fails_on_all_ranks",
        cwd=tmp_path,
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
