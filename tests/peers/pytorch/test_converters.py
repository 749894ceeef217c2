"""The converters, where OpInfo has no samples: recurrences, decomposed graphs and far arguments."""

import math

import numpy as np
import pytest
import torch
from peers.pytorch.agreement import Calling, assert_agrees, assert_close, feed_for
from torch import nn, special
from torch.export import Dim

import opgraph as og

prims = torch.ops.prims


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def op_types(program):
    return [op.type for op in program.global_block().ops]


@pytest.mark.parametrize(
    ("kind", "options", "scans"),
    [
        (nn.LSTM, {}, 1),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 2}, 4),
        (nn.LSTM, {"bias": False, "proj_size": 2, "batch_first": True}, 1),
        (nn.GRU, {"num_layers": 2, "batch_first": True}, 2),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True, "bias": False}, 2),
    ],
)
def test_a_recurrent_layer_is_a_loop(kind, options, scans):
    program = assert_agrees(kind(3, 4, **options).eval(), (torch.randn(5, 6, 3),))
    assert op_types(program).count("scan") == scans


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_cell_takes_any_batch(kind):
    shapes, other = [{0: Dim("batch")}], (torch.randn(7, 3),)
    assert_agrees(kind(3, 4).eval(), (torch.randn(5, 3),), shapes, [other])


def test_a_recurrent_layer_drops_out_only_in_training():
    module, x = nn.GRU(3, 4, num_layers=2, dropout=0.5), torch.randn(5, 6, 3)
    program = og.from_torch(module, (x,))
    trained, tested = (
        og.Executor().run(p, {"input": x.numpy()}, ["output.0"])[0]
        for p in (program, program.clone(for_test=True))
    )
    assert_close(tested, module.eval()(x)[0])
    assert not np.allclose(trained, tested)


@pytest.mark.parametrize("training", [True, False])
def test_norms_arrive_whole_from_a_decomposed_graph(training):
    layers = nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(5), nn.InstanceNorm1d(4)
    module, x = nn.Sequential(*layers).train(training), torch.randn(3, 4, 5)
    program = og.from_torch(torch.export.export(module, (x,)).run_decompositions())
    assert {"batch_norm", "group_norm", "layer_norm"} <= set(op_types(program))
    assert "var" not in op_types(program)
    assert_close(og.Executor().run(program, feed_for(program, x), program.outputs())[0], module(x))
    for name, array in og.to_state_dict(program).items():
        assert_close(array, module.state_dict()[name], name)


def test_dropout_from_a_decomposed_graph_is_off_in_a_test_clone():
    x = torch.ones(4000)
    program = og.from_torch(torch.export.export(nn.Dropout(0.75), (x,)).run_decompositions())
    trained, tested = (
        og.Executor().run(p, {"input": x.numpy()}, ["output"])[0]
        for p in (program, program.clone(for_test=True))
    )
    assert set(trained) == {0, 4} and abs(trained.mean() - 1) < 0.15
    assert (tested == 1).all()


def test_prims():
    def function(x):
        wide = prims.broadcast_in_dim(x, [2, 5, 6], [0, 2])
        parts = prims.split_dim(prims.rev(wide, [2]), 2, 3)
        counted = prims.iota(
            4, start=-3, step=2, dtype=torch.int64, device="cpu", requires_grad=False
        )
        return (
            prims.sum(prims.collapse_view(parts, 0, 1), [0]),
            prims.convert_element_type(prims.var(x, [1], correction=0), torch.float64).float(),
            prims.div(counted, torch.full([4], 2)),
        )

    module, x = Calling(function).eval(), torch.randn(2, 6)
    program = og.from_torch(module, (x,))
    found = og.Executor().run(program, feed_for(program, x), program.outputs())
    for ours, theirs in zip(found, module(x), strict=True):
        assert_close(ours, theirs)


def test_as_strided_follows_the_memory_of_its_input():
    def function(x):
        y = (x * 2).permute(2, 0, 1)[..., None]
        y.as_strided([3], [5], 1).mul_(3)
        return y.as_strided([4, 3], [2, 1], 3), x[1].as_strided([2, 2], [1, 2], 13)

    assert_agrees(function, (torch.randn(2, 3, 4),))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[:, :2].as_strided([4], [1]), "gaps or repeats"),
        (lambda x: x[1].as_strided([6], [1]), "outside of its input"),
    ],
)
def test_as_strided_refuses_memory_that_is_not_its_inputs(function, reason):
    with pytest.raises(og.ProgramError, match=f"aten.as_strided.*{reason}"):
        og.from_torch(Calling(function).eval(), (torch.randn(3, 4),))


def test_a_result_that_a_converter_lacks_is_refused():
    module = Calling(lambda *xs: torch.embedding_bag(*xs)[2] + 1).eval()
    with pytest.raises(og.ProgramError, match=r"embedding_bag.*its result 2"):
        og.from_torch(module, (torch.randn(3, 2), torch.tensor([0, 2]), torch.tensor([0])))


def test_masked_scatter_takes_a_source_of_any_length():
    x, mask = torch.randn(3), torch.tensor([True, False, True])
    none = x, torch.zeros(3, dtype=torch.bool), torch.randn(0)
    shapes = [(None, None, {0: Dim.DYNAMIC})]
    assert_agrees(torch.masked_scatter, (x, mask, torch.randn(2)), shapes, [none])


def test_running_extremes_at_ties_and_nan():
    x = torch.tensor([-math.inf, -math.inf, 1, 1, 0, math.inf, math.nan, 5, math.nan])
    assert_agrees(lambda x: (x.cummax(0), x.cummin(0)), (x,))


REALS = [0.0, 1e-9, 0.3, 1.0, 2.0, 9.9, 10.1, 12.5, 19.9, 20.1, 24.3, 300.7]
REALS += [-x - 0.25 for x in REALS[:-1]]
SHARES = [0.0, 1e-300, 1e-12, 0.004, 0.02, 0.25, 0.5, 0.5 + 1e-4, 0.75, 1 - 1e-12, 1.0, 1.5]
SPECIAL = {
    "lgamma": (torch.lgamma, [*REALS, 1e30, -2.0, math.inf]),
    "digamma": (torch.digamma, [*REALS, 1e30, math.inf]),
    "polygamma": (lambda x: torch.polygamma(3, x), [*REALS, 1e30]),
    "erfcx": (special.erfcx, [*REALS, math.inf]),
    "log_ndtr": (special.log_ndtr, [*REALS, -300.0]),
    "erfinv": (torch.erfinv, [*SHARES, *(-x for x in SHARES)]),
    "ndtri": (special.ndtri, SHARES),
    "i0": (torch.i0, REALS),
    "i1e": (special.i1e, REALS),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_far_and_near(name):
    function, points = SPECIAL[name]
    x = torch.tensor([*points, math.nan], dtype=torch.float64, requires_grad=True)
    program = og.from_torch(Calling(function).eval(), (x,))
    with og.program_guard(program):
        fetches = [*program.outputs(), *og.gradients(program.outputs(), program.inputs())]
    values, slopes = og.Executor().run(program, feed_for(program, x), fetches)
    expected = function(x)
    np.testing.assert_allclose(values, expected.detach(), rtol=1e-11)
    # PyTorch's own slopes lose digits, to a short series for trigamma and to cancellation.
    (theirs,), finite = torch.autograd.grad(expected.sum(), x), np.isfinite(x.detach().numpy())
    np.testing.assert_allclose(slopes[finite], theirs[finite], rtol=1e-7)


def test_digamma_has_no_value_at_a_pole_and_an_infinite_slope():
    program = og.from_torch(Calling(torch.digamma).eval(), (torch.zeros(1),))
    with og.program_guard(program):
        fetches = [*program.outputs(), *og.gradients(program.outputs(), program.inputs())]
    found = og.Executor().run(program, feed_for(program, torch.tensor([-2.0])), fetches)
    np.testing.assert_equal(found, [[np.nan], [np.inf]])
