"""The optimizers and schedules against PyTorch's, step by step."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import opgraph as og

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "dampening": 0.3, "maximize": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.0, 0.5), "eps": 1e-2, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.3, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.5}),
    ("Adagrad", {"weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]
EXTRAS = [
    {},
    {"clip_grad_norm": 0.7},
    {"clip_grad_value": 0.3, "clip_grad_norm": 0.7, "accumulate_steps": 3},
]


@pytest.mark.parametrize("extras", EXTRAS, ids=str)
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizer(exe, name, options, extras):
    rng = np.random.default_rng(0)
    first = [rng.standard_normal((6, 3)), rng.standard_normal(3)]
    program = og.Program()
    with og.program_guard(program):
        table, scale = (og.create_parameter(x.shape, "float64", initializer=x) for x in first)
        loss = og.sum(og.sin(og.embedding(og.data("ids", [4], "int64"), table) * scale))
        schedule = og.optimizer.ExponentialLR(0.1, 0.9)
        getattr(og.optimizer, name)(schedule, **options, **extras).minimize(loss)

    peers = [torch.tensor(x, requires_grad=True) for x in first]
    optimizer = getattr(torch.optim, name)(peers, 0.1, **options)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
    period = extras.get("accumulate_steps", 1)
    for run, ids in enumerate(rng.integers(0, 6, (10, 4)), 1):
        exe.run(program, {"ids": ids})
        (torch.sin(peers[0][ids] * peers[1]).sum() / period).backward()
        if run % period == 0:
            torch.nn.utils.clip_grad_value_(peers, extras.get("clip_grad_value", np.inf))
            torch.nn.utils.clip_grad_norm_(peers, extras.get("clip_grad_norm", np.inf))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        for ours, peer in zip((table, scale), peers, strict=True):
            np.testing.assert_allclose(program.scope[ours], peer.detach().numpy(), 1e-9, 1e-12)


def test_lazy_adam_is_sparse_adam(exe):
    rng = np.random.default_rng(0)
    peer = torch.nn.Embedding(9, 2, sparse=True).double()
    program = og.Program()
    with og.program_guard(program):
        first = peer.weight.detach().numpy()
        layer = og.nn.Embedding.from_pretrained(first, freeze=False, dtype="float64")
        loss = og.sum(og.sin(layer(og.data("ids", [4], "int64"))))
        # SparseAdam adds eps before its bias correction, so the two agree only where eps is tiny.
        og.optimizer.Adam(0.1, eps=1e-20, lazy_mode=True).minimize(loss)
    optimizer = torch.optim.SparseAdam(peer.parameters(), 0.1, eps=1e-20)
    for ids in rng.integers(0, 9, (8, 4)):
        exe.run(program, {"ids": ids})
        optimizer.zero_grad()
        torch.sin(peer(torch.tensor(ids))).sum().backward()
        optimizer.step()
    np.testing.assert_allclose(program.scope[layer.weight], peer.weight.detach().numpy(), 1e-9)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("StepLR", (3, 0.5)),
        ("MultiStepLR", ([2, 5, 5], 0.5)),
        ("ExponentialLR", (0.8,)),
        ("LinearLR", ()),
        ("LinearLR", (1.0, 0.1, 7)),
        ("PolynomialLR", (6, 2.0)),
        ("CosineAnnealingLR", (5, 0.01)),
    ],
)
def test_schedule(exe, name, arguments):
    program = og.Program()
    with og.program_guard(program):
        schedule = getattr(og.optimizer, name)(0.3, *arguments)
        og.optimizer.SGD(schedule).minimize(og.create_parameter([]) * 2)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.3)
    scheduler = getattr(lr_scheduler, name)(optimizer, *arguments)
    for _ in range(12):
        (lr,) = exe.run(program, fetch_list=["sgd_0.lr"])
        assert lr == pytest.approx(scheduler.get_last_lr()[0], rel=1e-12, abs=1e-15)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("name", "options", "cycle"),
    [
        ("SGD", {}, {}),
        ("SGD", {"momentum": 0.5, "nesterov": True}, {"three_phase": True, "pct_start": 0.25}),
        ("SGD", {"dampening": 0.3}, {"anneal_strategy": "linear", "base_momentum": 0.5}),
        ("SGD", {"momentum": 0.5}, {"cycle_momentum": False, "pct_start": 0.0}),
        ("Adam", {}, {"div_factor": 5.0, "final_div_factor": 10.0, "max_momentum": 0.9}),
        ("AdamW", {}, {"three_phase": True, "pct_start": 0.7}),
        ("RMSprop", {}, {"pct_start": 1.0}),
        ("Adagrad", {}, {"cycle_momentum": False}),
    ],
    ids=str,
)
def test_one_cycle(program, exe, name, options, cycle):
    weight = og.create_parameter([3], "float64", initializer=[1, 2, 3])
    schedule = og.optimizer.OneCycleLR(0.3, 12, **cycle)
    getattr(og.optimizer, name)(schedule, **options).minimize(og.sum(og.sin(weight)))
    peer = torch.tensor([1.0, 2, 3], dtype=torch.float64, requires_grad=True)
    optimizer = getattr(torch.optim, name)([peer], **options)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.3, 12, **cycle)
    for step in range(12):
        if step:
            scheduler.step()
        (lr,) = exe.run(program, fetch_list=[f"{name.lower()}_0.lr"])
        assert lr == pytest.approx(scheduler.get_last_lr()[0], rel=1e-12, abs=1e-15)
        optimizer.zero_grad()
        torch.sin(peer).sum().backward()
        optimizer.step()
        np.testing.assert_allclose(program.scope[weight], peer.detach().numpy(), 1e-9)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    "options",
    [
        {"patience": 2},
        {"patience": 0, "factor": 0.5, "cooldown": 2, "min_lr": 0.01},
        {"patience": 1, "threshold": 0.3, "eps": 1e-3},
        {"patience": 1, "threshold": 0.5, "threshold_mode": "abs", "factor": 0.8},
    ],
    ids=str,
)
def test_reduce_on_plateau(program, mode, options):
    schedule = og.optimizer.ReduceLROnPlateau(0.3, mode, **options)
    og.optimizer.SGD(schedule).minimize(og.create_parameter([]) * 2)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.3)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, mode, **options)
    falling = np.linspace(2, -2, 40) + np.random.default_rng(0).normal(0, 0.4, 40)
    falling[[0, 9, 20]] = np.nan, np.inf, np.nan
    for metric in falling if mode == "min" else -falling:
        schedule.step(metric)
        scheduler.step(metric)
        rates = og.Executor(compile=False).run(program, fetch_list=["sgd_0.lr"])
        assert rates == schedule.get_last_lr() == scheduler.get_last_lr()
    assert rates[0] < 0.3


@pytest.mark.parametrize("period", [1, 3])
@pytest.mark.parametrize("use_buffers", [False, True])
def test_moving_average(program, exe, use_buffers, period):
    torch.manual_seed(0)
    peer = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).double()
    layers = og.nn.Linear(3, 2, dtype="float64"), og.nn.BatchNorm1d(2, dtype="float64")
    model = og.nn.Sequential(*layers)
    model.load_state_dict({name: x.numpy() for name, x in peer.state_dict().items()})
    y = model(og.data("x", [5, 3], "float64"))
    og.optimizer.SGD(0.1, accumulate_steps=period).minimize(og.sum(og.sin(y)))
    average = og.optimizer.ExponentialMovingAverage(0.8, use_buffers=use_buffers)
    average.update()
    test = program.clone(for_test=True)

    optimizer, rule = torch.optim.SGD(peer.parameters(), 0.1), swa_utils.get_ema_multi_avg_fn(0.8)
    averaged = swa_utils.AveragedModel(peer, multi_avg_fn=rule, use_buffers=use_buffers).eval()
    for run, x in enumerate(torch.randn(9, 5, 3, dtype=torch.float64), 1):
        exe.run(program, {"x": x.numpy()})
        (torch.sin(peer(x)).sum() / period).backward()
        if run % period == 0:
            optimizer.step()
            optimizer.zero_grad()
            averaged.update_parameters(peer)
            with average.apply():
                (found,) = exe.run(test, {"x": x.numpy()}, [y])
            np.testing.assert_allclose(found, averaged(x).detach().numpy(), 1e-9)
