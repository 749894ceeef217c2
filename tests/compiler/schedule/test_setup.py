"""Work on state that a program never updates runs once, until the scope changes that state."""

import copy
import threading

import numpy as np
import pytest
from verifying import plans_of

import opgraph as og
from opgraph.compiler.ir.loops import Contraction
from opgraph.executor.cpu.runtime.setup import SetupResults

rng = np.random.default_rng(0)
X = rng.normal(size=(5, 40)).astype("float32")


def weights():
    return rng.normal(size=(200, 40)).astype("float32")


def expected(w):
    return pytest.approx(X @ np.tanh(w).T, abs=1e-4)


@pytest.fixture
def model():
    program = og.Program()
    with og.program_guard(program):
        w = og.create_parameter([200, 40], name="w", initializer=weights())
        (og.data("x", ["n", 40]) @ og.transpose(og.tanh(w), [1, 0])).named("y")
    return program


@pytest.fixture
def setups(monkeypatch):
    """Gets an entry whenever a plan's setup runs."""
    run, found = SetupResults._run, []

    def counting(results, *arguments):
        found.append(results._setup.program)
        run(results, *arguments)

    monkeypatch.setattr(SetupResults, "_run", counting)
    return found


def predict(program, **options):
    return og.Executor().run(program, {"x": X}, ["y"], **options)[0]


def test_only_the_product_is_left_for_each_run(model, setups):
    for _ in range(3):
        assert predict(model) == expected(model.scope["w"])
    og.Executor().run(model, {"x": X[:2]}, ["y"])
    (plan,) = plans_of(model)
    assert setups == [plan.loops.setup]
    assert [type(step) for step in plan.loops.steps] == [Contraction]


def test_setting_a_weight_runs_the_setup_again(model):
    predict(model)
    model.scope["w"] = w = weights()
    assert predict(model) == expected(w)


def test_another_programs_update_runs_the_setup_again(model, exe):
    evaluation = model.clone(for_test=True)
    with og.program_guard(model):
        og.assign(model.var("w"), model.var("w") * 0.5)
    for _ in range(3):
        assert predict(evaluation) == expected(model.scope["w"])
        exe.run(model)


def test_a_program_that_borrows_the_scope_lets_go_of_a_renamed_weight(model, exe):
    other = og.Program()
    with og.program_guard(other):
        w = og.create_parameter([200, 40], name="w", initializer=1)
        og.assign(w, w * 0.5)
    exe.run(other, scope=model.scope)
    kept = model.scope[model.var("w").named("v")]
    predict(model)
    exe.run(other, scope=model.scope)
    assert (model.scope["w"] == 0.5).all() and (model.scope["v"] == kept).all()
    assert predict(model) == expected(kept)


def test_no_second_scope_shares_the_arrays(model):
    with pytest.raises(og.Error, match=r"dict\(scope\) copies its values"):
        copy.copy(model.scope)
    dict(model.scope)["w"][:] = 0
    assert model.scope["w"].any()


def test_loading_state_runs_the_setup_again(model, tmp_path):
    og.save(model, tmp_path / "first.opg")
    first, model.scope["w"] = model.scope["w"], weights()
    predict(model)
    og.load_state(model, tmp_path / "first.opg")
    assert predict(model) == expected(first)


def test_training_a_head_does_not_repeat_the_setup_of_frozen_weights(model, setups):
    model.var("w").trainable = False
    with og.program_guard(model):
        og.optimizer.SGD(0.1).minimize(og.mean(og.nn.Linear(200, 1)(model.var("y"))))
    for _ in range(3):
        assert predict(model) == expected(model.scope["w"])
    assert len(setups) == 1


def test_each_scope_has_its_own(model, setups):
    other = og.Scope()
    other["w"] = w = weights()
    for _ in range(2):
        assert predict(model) == expected(model.scope["w"])
        assert predict(model, scope=other) == expected(w)
    assert len(setups) == 2


def test_threads_share_one_copy(model, setups):
    predict(model)
    model.scope["w"] = w = weights()
    found = []
    threads = [threading.Thread(target=lambda: found.append(predict(model))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [expected(w)] * 4 and len(setups) == 2


def test_what_depends_on_a_dim_or_a_draw_is_not_in_the_setup():
    program, exe = og.Program(), og.Executor()
    with og.program_guard(program):
        x, w = og.data("x", ["n", 40]), og.create_parameter([40, 200], initializer=1.0)
        scaled, dropped = x @ (w * x.shape[0]), x @ og.dropout(w, 0.5)
    runs = [exe.run(program, {"x": np.ones((n, 40))}, [scaled, dropped]) for n in (1, 2)]
    assert [run[0][0, 0] for run in runs] == [40, 80]
    assert not np.array_equal(runs[0][1][0], runs[1][1][0])


def test_a_long_reduction_of_a_weight_is_in_the_setup(setups):
    program = og.Program()
    with og.program_guard(program):
        w = og.create_parameter([300, 400], initializer=0.5)
        y = og.data("x", ["n"]) * og.sum(w)
    assert og.Executor().run(program, {"x": [1.0, 2.0]}, [y])[0].tolist() == [60_000, 120_000]
    (plan,) = plans_of(program)
    assert setups == [plan.loops.setup] and len(plan.loops.steps) == 1
