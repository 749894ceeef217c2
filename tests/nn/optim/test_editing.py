"""Changing the rate of a loaded program's optimizer, and freezing its parameters."""

import numpy as np
import pytest

import opgraph as og
from opgraph.nn.optim.editing import with_frozen, with_rate

O = og.optimizer  # noqa: E741
OPTIMIZERS = {
    "sgd": O.SGD,
    "nesterov": lambda lr: O.SGD(lr, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda lr: O.Adam(lr, weight_decay=0.1),
    "lazy adam": lambda lr: O.Adam(lr, lazy_mode=True),
    "adamw": lambda lr: O.AdamW(lr, weight_decay=0.25),
    "accumulating": lambda lr: O.Adam(lr, accumulate_steps=2),
    "adagrad": O.Adagrad,
    "decaying": lambda lr: O.Adagrad(lr, lr_decay=0.5),
    "rmsprop": lambda lr: O.RMSProp(lr, momentum=0.5),
    "clipped": lambda lr: O.SGD(lr, clip_grad_norm=0.1, maximize=True),
}


def saved(optimizer, frozen=()):
    with og.program_guard(og.Program(seed=1)) as program:
        table, w = (
            og.create_parameter(x, name=k, initializer=np.linspace(1, 2, np.prod(x)).reshape(x))
            for k, x in {"table": [5, 2], "w": [2]}.items()
        )
        for name in frozen:
            program.var(name).trainable = False
        rows = og.embedding(og.data("ids", ["batch"], "int64"), table)
        optimizer.minimize(og.sum(og.tanh(rows @ w / 4)))
    og.save(program, "m.opg")
    return og.load("m.opg")


def trained(program):
    for ids in ([0, 3, 3], [1, 3], [4]):
        og.Executor(compile=False).run(program, {"ids": np.array(ids)}, [])
    return np.append(program.scope["table"], program.scope["w"])


@pytest.fixture(params=OPTIMIZERS)
def make(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return OPTIMIZERS[request.param]


@pytest.mark.parametrize("old", [0.5, 1, 1e-3, O.StepLR(0.5, 1)])
def test_a_new_rate_trains_as_if_it_had_been_built_in(make, old):
    expected = trained(saved(make(0.125)))
    np.testing.assert_array_equal(trained(with_rate(saved(make(old)), 0.125)), expected)


@pytest.mark.parametrize("name", ["table", "w"])
def test_freezing_trains_as_if_it_had_been_built_in(make, name):
    expected = trained(saved(make(0.125), [name]))
    np.testing.assert_array_equal(trained(with_frozen(saved(make(0.125)), [name])), expected)


def test_a_rate_that_cannot_be_set_is_refused(program):
    O.AdamW(0).minimize(og.sum(og.create_parameter([2])))
    with pytest.raises(og.ProgramError, match="rate of 0, which hides its weight decay"):
        with_rate(program, 0.5)


def test_an_update_by_hand_has_no_rate(program):
    O.SGD(0.1).minimize(og.sum(og.create_parameter([2])))
    w = og.create_parameter([2], name="w")
    og.assign(w, w - 0.1 * w)
    with pytest.raises(og.ProgramError, match=r"updates w float32\[2\], so it has no rate"):
        with_rate(program, 0.5)
