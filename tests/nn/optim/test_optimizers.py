"""Optimizers and schedules, against values worked out by hand. tests/peers has PyTorch's."""

import gc

import numpy as np
import pytest

import opgraph as og
from opgraph import nn
from opgraph.framework.context import Role
from opgraph.optimizer import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    LinearWarmup,
    MultiStepLR,
    PolynomialLR,
    RMSProp,
    StepLR,
)


def weights_after(exe, optimizer, gradients):
    """Where a weight that starts at 1 is after each of the given gradients."""
    with og.program_guard(og.Program()) as program:
        shape = np.shape(gradients[0])
        weight = og.create_parameter(shape, initializer=1)
        optimizer.minimize(og.sum(weight * og.data("gradient", shape)))
    found = []
    for gradient in gradients:
        exe.run(program, {"gradient": gradient})
        found.append(program.scope[weight])
    return found


@pytest.mark.parametrize(
    ("optimizer", "gradients", "expected"),
    [
        (SGD(0.5), [1, 2], [0.5, -0.5]),
        (SGD(0.5, maximize=True, weight_decay=0.5), [2], [1.75]),
        (SGD(1, momentum=0.5), [1, 2], [0, -2.5]),
        (SGD(1, momentum=0.5, dampening=0.5), [1, 2], [0, -1.5]),
        (SGD(1, momentum=0.5, nesterov=True), [1, 2], [-0.5, -3.75]),
        (Adam(0.5, (0.5, 0.5)), [2, 0], [0.5, 0.5 - 0.5 * (2 / 3) / np.sqrt(4 / 3)]),
        (Adam(0.5, (0.5, 0.5), amsgrad=True), [2, 0], [0.5, 0.5 - 0.5 * (2 / 3) / np.sqrt(8 / 3)]),
        (AdamW(0.5, weight_decay=0.5), [7], [0.25]),
        (Adagrad(1, lr_decay=1), [3, 4], [0, -0.4]),
        (RMSProp(1, 0.75), [4], [-1]),
        (RMSProp(1, 0.5, momentum=0.5, centered=True), [2, 0], [-1, -2]),
        (SGD(1, clip_grad_value=2), [[1, -3]], [[0, 3]]),
        (SGD(1, clip_grad_norm=1), [[3, 4], [0.3, 0]], [[0.4, 0.2], [0.1, 0.2]]),
        (SGD(StepLR(1, 1, 0.5), accumulate_steps=2), [1, 3, 2, 6], [1, -1, -1, -3]),
    ],
)
def test_formula(exe, optimizer, gradients, expected):
    np.testing.assert_allclose(weights_after(exe, optimizer, gradients), expected, 0, 1e-6)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (StepLR(8, 2, 0.5), [8, 8, 4, 4, 2]),
        (MultiStepLR(8, [1, 3], 0.5), [8, 4, 4, 2, 2]),
        (ExponentialLR(8, 0.5), [8, 4, 2, 1, 0.5]),
        (LinearLR(8, 0.5, 1, 2), [4, 6, 8, 8, 8]),
        (PolynomialLR(8, 2, 2), [8, 2, 0, 0, 0]),
        (CosineAnnealingLR(8, 3, 4), [8, 7, 5, 4, 5]),
        (LinearWarmup(8, 2, 0.5), [4, 6, 8, 8, 8]),
        (LinearWarmup(ExponentialLR(8, 0.5), 2), [0, 4, 8, 4, 2]),
        (lambda step: 12 / (step + 1), [12, 6, 4, 3, 2.4]),
    ],
)
def test_schedule(program, exe, schedule, expected):
    SGD(schedule).minimize(og.create_parameter([]) * 1)
    assert [exe.run(program, {}, ["sgd_0.lr"])[0] for _ in expected] == pytest.approx(expected)
    assert program.scope["sgd_0.step"].dtype == "int64"


def test_the_norm_is_global_and_the_rate_may_be_fed(program, exe):
    a, b = og.create_parameter([]), og.create_parameter([1], "float64")
    SGD(og.data("lr", []), clip_grad_norm=1).minimize(3 * a + 4 * og.sum(b))
    assert exe.run(program, {"lr": 10}, ["sgd_0.grad_norm"]) == [5]
    assert [program.scope[a], program.scope[b][0]] == pytest.approx([-6, -8])


def test_weight_decay_for_each_parameter(program, exe):
    layer = nn.Linear(1, 1, weight_initializer=1, bias_initializer=1)
    AdamW(1, weight_decay=lambda x: 0.25 * (x.ndim > 1)).minimize(0 * layer(og.ones([1])))
    exe.run(program)
    assert [value.item() for value in layer.state_dict().values()] == [0.75, 1]


def test_minimize_records_what_it_does():
    with og.program_guard(og.Program()) as program:
        a, b, c = (og.create_parameter([], name=name) for name in "abc")
        loss = a * b * c
    optimizer = Adam()
    pairs = optimizer.minimize(loss, [a, "b"], no_grad_set={"b"})
    optimizer.minimize(loss, [c])
    assert [(x.name, g.name) for x, g in pairs] == [("a", "a@GRAD")]
    assert program.objectives[0].loss is loss
    assert program.objectives[0].gradients == tuple(pairs)
    assert {"adam_0.a.exp_avg", "adam_1.c.exp_avg_sq", "adam_1.step"} < set(program.scope)
    ops = program.global_block().ops
    assert {op.role for op in ops if op.name_scope.startswith("adam_")} == {Role.UPDATE}
    assert not any(op.role is Role.UPDATE for op in program.clone(True).global_block().ops)


def test_bias_corrections_are_computed_once(program):
    layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    Adam().minimize(og.sum(layers(og.ones([2]))))
    ops = [op for op in program.global_block().ops if op.role is Role.UPDATE and op.outputs]
    assert [op.outputs[0].dtype for op in ops if op.type == "exp"] == ["float64"] * 2
    for costly in ("sqrt", "divide"):
        assert sum(op.type == costly and op.outputs[0].ndim > 0 for op in ops) == 6


def test_clones_may_each_have_an_optimizer(program, exe):
    weight = og.create_parameter([])
    loss, clones = weight * 1, []
    for lr in (1, 10):
        with og.program_guard(program.clone()) as clone:
            Adam(lr).minimize(loss)
        clones.append(clone)
    for clone in clones:
        exe.run(clone)
    assert program.scope[weight] == pytest.approx(-11)
    assert program.scope["adam_0.step"] == program.scope["adam_1.step"] == 1


def test_an_optimizer_never_takes_state_that_a_dropped_clone_left(program):
    loss = og.create_parameter([]) * 1
    for _ in range(2):
        with og.program_guard(program.clone()):
            Adam().minimize(loss)
        gc.collect()
    assert {"adam_0.step", "adam_1.step"} < set(program.scope)


def regression():
    with og.program_guard(og.Program()) as program:
        model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        x = og.constant(np.arange(12.0).reshape(6, 2), "float32")
        og.mean(model(x) ** 2).named("loss")
    return program


def test_a_loaded_program_trains_and_resumes_to_the_bit(exe, tmp_path):
    optimizer = AdamW(CosineAnnealingLR(0.1, 6), clip_grad_norm=1, accumulate_steps=2)
    straight = regression()
    og.save(straight, tmp_path / "model.opg")
    resumed = og.load(tmp_path / "model.opg")
    for program in (straight, resumed):
        optimizer.minimize(program.var("loss"))
        for _ in range(3):
            exe.run(program)
    og.save(resumed, tmp_path / "model.opg")
    resumed = og.load(tmp_path / "model.opg")
    for _ in range(3):
        assert exe.run(straight, {}, ["loss"]) == exe.run(resumed, {}, ["loss"])
    for name in straight.scope:
        np.testing.assert_array_equal(resumed.scope[name], straight.scope[name])
    assert not np.array_equal(resumed.scope["0.weight"], regression().scope["0.weight"])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda w: SGD(-1), "lr must be at least 0"),
        (lambda w: Adam([w], lr=0.1), "learning rate comes first"),
        (lambda w: SGD(1, nesterov=True), "nesterov needs a momentum"),
        (lambda w: Adam(betas=(0.9, 1)), "below 1"),
        (lambda w: Adam(lazy_mode=True, accumulate_steps=2), "cannot go with"),
        (lambda w: SGD(accumulate_steps=0), "at least 1"),
        (lambda w: StepLR(0.1, 0), "step_size must be at least 1"),
        (lambda w: SGD().minimize(w * og.ones([2])), "must be one number"),
        (lambda w: SGD().minimize(w * 2, no_grad_set=[w]), "no trainable parameter"),
        (lambda w: SGD(og.ones([2])).minimize(w * 2), "learning rate must be one number"),
        (lambda w: [SGD().minimize(w * 2) for _ in range(2)], "already has an update"),
        (lambda w: SGD().apply_gradients([(w, og.ones([2]))]), "cannot be the gradient"),
        (lambda w: og.cond(w > 0, lambda: SGD().minimize(w), lambda: w), "inside a branch"),
    ],
)
def test_mistakes_are_named_and_add_no_update(program, attempt, message):
    with pytest.raises(og.Error, match=message):
        attempt(og.create_parameter([]))
    assert len(program.global_block().writes) == len(program.objectives)
