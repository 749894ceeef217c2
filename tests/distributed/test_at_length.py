"""The jobs that take too long for `make test`."""

from distributed.jobs import run_checks


def test_every_model_compiled(tmp_path):
    run_checks(
        2, "distributed.on_ranks", "every_model_compiled", "a_compiled_trainer_too", cwd=tmp_path
    )


def test_random_programs():
    run_checks(3, "distributed.random_programs", "search")
