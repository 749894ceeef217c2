"""Keywords of other frameworks are taken, or refused with ours as the remedy."""

import inspect

import numpy as np
import pytest

import opgraph as og
from opgraph import initializer, nn, optimizer
from opgraph.ops.control.blocks import call_back

VALUES = np.arange(1, 7, dtype="float32").reshape(2, 3)


@pytest.fixture
def x():
    with og.program_guard(og.Program()):
        yield og.data("x", [2, 3])


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: og.subtract(other=1, input=x), VALUES - 1),
        (lambda x: og.where(x > 2, other=0, input=x), np.where(VALUES > 2, VALUES, 0)),
        (lambda x: og.atan2(other=2, input=x), np.arctan2(VALUES, 2)),
        (lambda x: og.lerp(input=x, end=0, weight=0.25), VALUES * 0.75),
        (lambda x: og.mm(input=x, mat2=x.T), VALUES @ VALUES.T),
        (lambda x: og.dot(x[0], tensor=x[1]), 32),
        (lambda x: og.split(tensor=x, split_size_or_sections=1)[1], VALUES[1:]),
        (lambda x: og.permute(x, dims=[1, 0]), VALUES.T),
        (lambda x: og.dropout(input=x, p=0.0), VALUES),
        (lambda x: og.embedding(input=[1], weight=x, sparse=True), VALUES[1:]),
        (lambda x: og.full(size=[2], fill_value=3.0), [3, 3]),
        (lambda x: nn.Linear(3, 1, False, weight_initializer=1)(input=x), [[6], [15]]),
        (lambda x: nn.L1Loss(reduction="sum")(input=x, target=x * 2), 21),
    ],
)
def test_operands_take_pytorchs_names(x, exe, build, expected):
    (found,) = exe.run(x.program, {x: VALUES}, [build(x)])
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_the_learning_rate_takes_paddles_name():
    assert optimizer.AdamW(learning_rate=0.5, maximize=True).lr == 0.5
    assert optimizer.StepLR(learning_rate=0.5, step_size=2).lr == 0.5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: og.sum(x, dim=1), r"sum has no keyword 'dim'; did you mean 'axis'"),
        (lambda x: og.sum(x, keepdim=True), "did you mean 'keepdims'"),
        (lambda x: og.scatter(x, 0, [[0]], x, reduce="add"), r"use og\.scatter_reduce"),
        (lambda x: og.mse_loss(x, x, reduce=False), "did you mean 'reduction'"),
        (lambda x: og.sum(x, reduce=False), r"no keyword 'reduce'\n"),
        (lambda x: og.Executor(name="e"), r"no keyword 'name'\n"),
        (lambda x: og.save(x.program, "m.opg", inplace=1), r"no keyword 'inplace'\n"),
        (lambda x: x.program.var(name="x"), r"called as var\(key\)"),
        (lambda x: og.flip(x, dims=[0]), "did you mean 'axis'"),
        (lambda x: og.relu(x, name="y"), r"\.named"),
        (lambda x: og.relu(x, other=x), r"no keyword 'other'\n  it is called as relu\(x\)"),
        (lambda x: og.relu(x=x, input=x), "'x' twice"),
        (lambda x: og.relu(x, input=x), "multiple values"),
        (lambda x: og.transpose(x, 0, 1), r"(?s)too many.*transpose\(x, perm=None\)"),
        (lambda x: nn.Linear(3), "Linear .*missing.*'out_features'"),
        (lambda x: nn.LayerNorm(3, epsilon=1), "LayerNorm has no .*did you mean 'eps'"),
        (lambda x: nn.Embedding(3, 2, max_norm=1), "never changes its table"),
        (lambda x: nn.Linear(3, 2)(x, x), "Linear .*too many"),
        (lambda x: optimizer.AdamW(epsilon=1), "AdamW has no .*did you mean 'eps'"),
        (lambda x: optimizer.SGD(grad_clip=1), "SGD has no .*did you mean 'clip_grad_norm'"),
        (lambda x: optimizer.SGD(parameters=[]), "to minimize, as parameter_list"),
        (lambda x: initializer.Normal(stddev=1), "did you mean 'std'"),
        (lambda x: og.program_guard(x.program, og.Program()), r"program_guard\(program\)"),
    ],
)
def test_a_call_that_does_not_fit_is_explained(x, build, message):
    with pytest.raises(og.ArgumentError, match=message) as caught:
        build(x)
    assert isinstance(caught.value, TypeError)
    assert not x.program.global_block().ops


def test_a_type_error_in_the_users_code_is_left_alone_and_nothing_runs_twice(x):
    calls = []

    def branch():
        calls.append(1)
        raise TypeError("mine")

    with pytest.raises(TypeError, match=r"^mine$"):
        og.cond(x[0, 0] > 0, branch, branch)
    assert calls == [1]


def test_a_users_class_keeps_its_own_keywords():
    class Mine(nn.Module):
        def __init__(self, lr=0, **rest):
            self.given = lr, rest

    assert Mine(learning_rate=1).given == (0, {"learning_rate": 1})


def test_classes_show_their_parameters():
    assert list(inspect.signature(nn.Linear).parameters)[:2] == ["in_features", "out_features"]
    assert {"betas", "clip_grad_norm"} < set(inspect.signature(optimizer.AdamW).parameters)


def test_a_call_is_judged_by_its_arguments_and_not_by_where_it_failed():
    """A built-in function fails without a frame of its own, though it takes these arguments."""
    with pytest.raises(TypeError, match="len") as caught:
        call_back(len, [3], "usage")
    assert not isinstance(caught.value, og.Error)
    with pytest.raises(og.ArgumentError, match="usage, but"):
        call_back(len, [3, 4], "usage")
