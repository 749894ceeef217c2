"""`og.from_torch`: what a module becomes, and that it computes and trains as in PyTorch."""

import collections
import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from peers.pytorch.agreement import Calling, assert_agrees, assert_close
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import opgraph as og


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def op_types(program):
    return collections.Counter(op.type for op in program.global_block().ops)


def line_of(thing, text):
    lines, start = inspect.getsourcelines(thing)
    return f"test_from_torch.py:{start + next(i for i, x in enumerate(lines) if text in x)}"


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.mix.bias.requires_grad_(False)
        self.register_buffer("positions", torch.randn(40, 8), persistent=False)

    def forward(self, ids, labels):
        x = self.norm(self.embed(ids) + self.positions[: ids.shape[1]])
        x = F.gelu(self.mix(F.scaled_dot_product_attention(x, x, x, is_causal=True)))
        logits = self.head(x)
        return {"logits": logits, "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def words(*shape):
    return torch.randint(11, shape), torch.randint(11, shape)


SIZES = [{0: Dim("batch"), 1: Dim("length", max=40)}] * 2


@pytest.fixture(scope="module")
def tagger():
    module = Tagger().eval()
    return module, og.from_torch(module, words(2, 5), SIZES)


def test_names_and_dims_are_the_modules(tagger):
    module, program = tagger
    assert [str(x) for x in program.inputs()] == [
        "ids int64[batch, length]",
        "labels int64[batch, length]",
    ]
    assert [x.name for x in program.outputs()] == ["logits", "loss"]
    assert og.to_state_dict(program).keys() == module.state_dict().keys()
    trainable = {x.name: x.trainable for x in program.parameters()}
    assert trainable == {name: x.requires_grad for name, x in module.named_parameters()}


def test_layers_arrive_whole(tagger):
    whole = {"layer_norm", "scaled_dot_product_attention", "gelu", "cross_entropy", "linear"}
    assert whole <= op_types(tagger[1]).keys()


def test_one_program_serves_every_size(exe):
    assert_agrees(Tagger().eval(), words(2, 5), SIZES, [words(1, 1), words(3, 40)], exe)


def test_a_size_beyond_the_dims_bounds_is_refused(tagger):
    ids, _ = words(2, 41)
    with pytest.raises(og.ShapeError, match="length"):
        og.Executor().run(tagger[1], {"ids": ids.numpy()}, ["logits"])


@pytest.mark.parametrize(
    ("test", "fitting", "other"),
    [
        (lambda rows, columns: rows % 2 == 0, (6, 1), (3, 5)),
        (lambda rows, columns: rows != 7, (1, 7), (7, 5)),
        (lambda rows, columns: rows < columns, (7, 8), (8, 7)),
        (lambda rows, columns: (rows < 5) | (columns < 3), (9, 2), (9, 3)),
    ],
)
def test_sizes_for_which_forward_takes_another_branch_are_refused(test, fitting, other):
    module = Calling(lambda x: x + 1 if test(*x.shape) else x - 1).eval()
    sizes = {"args": ([Dim.AUTO] * 2,)}
    program = assert_agrees(module, (torch.ones(4, 5),), sizes, [(torch.ones(fitting),)])
    with pytest.raises(og.ShapeError, match="the model was exported for"):
        og.Executor().run(program, {program.inputs()[0]: np.ones(other)}, ["output"])


def test_logits_need_no_labels_though_their_sizes_are_tied():
    module, (ids, labels) = Tagger().eval(), words(3, 4)
    program = og.from_torch(module, words(2, 5), [[Dim.AUTO] * 2] * 2)
    (logits,) = og.Executor().run(program, {"ids": ids.numpy()}, ["logits"])
    assert_close(logits, module(ids, labels)["logits"])


def test_the_program_has_its_own_weights():
    module = nn.Linear(2, 2)
    program, before = og.from_torch(module, (torch.ones(1, 2),)), module.weight.detach().clone()
    nn.init.zeros_(module.weight)
    assert_close(program.scope["weight"], before)


def test_a_saved_program_trains_without_pytorch(tagger, tmp_path):
    og.save(tagger[1], tmp_path / "tagger.opg")
    script = """if True:
        import sys
        sys.modules["torch"] = None
        import numpy as np, opgraph as og
        program = og.load("tagger.opg")
        assert [x.name for x in program.outputs()] == ["logits", "loss"]
        with og.program_guard(program):
            og.optimizer.Adam(0.05).minimize(program.var("loss"))
        feed = dict.fromkeys(["ids", "labels"], np.arange(10).reshape(2, 5))
        losses = [og.Executor().run(program, feed, ["loss"])[0] for _ in range(30)]
        assert losses[-1] < losses[0] / 5, losses
        og.save(program, "trained.opg")
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    arrays, module = og.to_state_dict(og.load(tmp_path / "trained.opg")), Tagger()
    module.load_state_dict({name: torch.from_numpy(x) for name, x in arrays.items()})
    assert not torch.equal(module.head.weight, tagger[0].head.weight)


def test_arguments_by_name_and_inside_containers():
    class Mixing(nn.Module):
        def forward(self, pair, scale=2, *, extra):
            return pair[0] * scale + pair[1], extra["shift"] + 1

    x = torch.randn(3)
    program = assert_agrees(Mixing(), {"pair": (x, x * 2), "scale": 3, "extra": {"shift": x}})
    assert [x.name for x in program.inputs()] == ["pair.0", "pair.1", "extra.shift"]
    assert [x.name for x in program.outputs()] == ["output.0", "output.1"]


def test_an_object_among_the_results_is_left_out_and_an_inputs_name_is_kept():
    class Caching(nn.Module):
        def forward(self, sample):
            return {"cache": collections.Counter(), "sample": sample + 1}

    with pytest.warns(UserWarning, match="leaves out the Counter"):
        program = assert_agrees(Caching(), (torch.ones(2),))
    assert [x.name for x in (*program.inputs(), *program.outputs())] == ["sample", "output.sample"]


def test_layer_drop_imports_only_where_chance_has_no_say():
    def skipping(chance):
        return Calling(lambda x: x * 2 if torch.rand([]) < chance else x.sin())

    for chance in (0.0, 1):
        assert_agrees(skipping(chance), (torch.ones(2),))
    with pytest.raises(og.ProgramError, match="LayerDrop"):
        og.from_torch(skipping(0.1), (torch.ones(2),))
    with pytest.raises(og.ProgramError, match=r"import module.eval\(\)"):
        og.from_torch(Calling(lambda x: x if torch.rand([]).sub_(1) < 0 else -x), (torch.ones(2),))


def test_a_grouped_product_for_any_routing(exe):
    """The last row is in no group. PyTorch leaves its result unset, and we give zeros."""

    class Experts(nn.Module):
        def forward(self, x, weights, ends):
            return F.grouped_mm(x, weights, offs=ends)

    weights, ends = torch.randn(4, 8, 16), torch.tensor([2, 4, 6, 8], dtype=torch.int32)
    halves = torch.ones(8, 8).bfloat16(), weights.bfloat16()  # It is traced only in bfloat16.
    program = og.from_torch(Experts(), (*halves, ends), [{0: Dim("rows")}, None, None])
    for counts in [(0, 0, 9, 0), (4, 4, 4, 0), (1, 1, 1, 13), (0, 1, 0, 0), (0, 0, 0, 0)]:
        x, weights = torch.randint(4, (sum(counts) + 1, 8)), torch.randint(4, (4, 8, 16))
        products = [rows @ w for rows, w in zip(x[:-1].split(counts), weights, strict=True)]
        feed = {"x": x.numpy(), "weights": weights.numpy(), "ends": np.cumsum(counts)}
        (found,) = exe.run(program, feed, ["output"])
        np.testing.assert_array_equal(found, torch.cat([*products, torch.zeros(1, 16)]))


def convnet():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(36, 3)
    )


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program(decomposed):
    module, x = convnet().eval(), torch.randn(2, 2, 5, 5)
    exported = torch.export.export(module, (x,), dynamic_shapes=[{0: Dim("rows")}])
    program = og.from_torch(exported.run_decompositions() if decomposed else exported)
    assert str(program.inputs()[0]) == "input float32[rows, 2, 5, 5]"
    assert_close(og.Executor().run(program, {"input": x[:1].numpy()}, ["output"])[0], module(x[:1]))


def test_training_moves_weights_and_statistics_as_in_pytorch(exe):
    module = convnet().double()
    batches = torch.randn(4, 6, 2, 5, 5, dtype=torch.float64)
    program = og.from_torch(module, (batches[0],))
    with og.program_guard(program):
        og.optimizer.SGD(0.1).minimize(og.mean(program.var("output") ** 2))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for x in batches:
        exe.run(program, {"input": x.numpy()})
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()
    (found,) = exe.run(program.clone(for_test=True), {"input": batches[0].numpy()}, ["output"])
    assert_close(found, module.eval()(batches[0]))
    arrays = og.to_state_dict(program)
    for name, tensor in module.state_dict().items():
        assert_close(arrays[name], tensor, name)


def test_dropout_draws_in_training_and_not_in_a_test_clone():
    program, feed = og.from_torch(nn.Dropout(0.25), (torch.ones(4000),)), {"input": np.ones(4000)}
    first, second = (og.Executor().run(program, feed, ["output"])[0] for _ in range(2))
    assert set(first) == {0, np.float32(4 / 3)} and 0.22 < np.mean(first == 0) < 0.28
    assert not np.array_equal(first, second)
    assert np.all(og.Executor().run(program.clone(for_test=True), feed, ["output"])[0] == 1)


def test_a_test_clone_takes_the_modules_own_branch_for_evaluation(tmp_path):
    class StochasticDepth(nn.Module):
        def forward(self, x):
            return x * x.new_empty(x.shape).bernoulli_(0.5) * 2 if self.training else x + 0.5

    module, feed = StochasticDepth(), {"x": np.ones(100)}
    og.save(og.from_torch(module, (torch.ones(100),)), tmp_path / "depth.opg")
    program = og.load(tmp_path / "depth.opg")
    assert module.training
    assert set(og.Executor().run(program, feed, ["output"])[0]) == {0, 2}
    assert set(og.Executor().run(program.clone(for_test=True), feed, ["output"])[0]) == {1.5}


def test_a_buffer_that_evaluation_writes_is_written_by_a_test_clone():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return x * self.calls.add_(1)

    program = og.from_torch(Counter().eval(), (torch.ones(()),)).clone(for_test=True)
    assert [og.Executor().run(program, {"x": 2}, ["output"])[0] for _ in range(3)] == [2, 4, 6]


def through_views(x):
    y = x * 1
    row, column = y[1], y[:, 2]
    row.mul_(3)
    y.t()[0, 1:] += column[:2]
    y.view(-1)[::5] = 7
    y.diagonal().sin_()
    return y, row * 1, column + 1


def copies_by_reshape(x):
    y = x * 1
    y.t().reshape(-1).zero_()  # a copy
    y.reshape(-1)[1] = 5  # a view
    return y


def unrecorded(x):
    y = x * 2
    with torch.no_grad():
        scale = x.abs().max()
        y[0] += 1
    return y / scale + x.detach() * x


def masked(x):
    y = x.clone()
    y[x > 0] = 0.5
    y[torch.tensor([2, 0]), 1:] = x[:2, :3]
    return y, x[x < 0].sum()


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0].abs() < 1)


def branching(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x * x, (x,))


def looping(x):
    def step(i, y):
        return i + 1, (y * x).tanh()

    return torch.while_loop(lambda i, y: i < 3, step, (torch.tensor(0), x * 1))[1]


@pytest.mark.parametrize(
    "function",
    [
        *(through_views, copies_by_reshape, unrecorded, masked, branching, looping),
        lambda x: StraightThrough.apply(x) * x,
        lambda x: x * x.max().item(),
        lambda x: (x.detach().histc(4), x.detach().histc(3, -1, 0.5), x.detach()[0, 0].histc(3)),
    ],
)
def test_side_effects_and_control_flow(function):
    x = torch.randn(3, 4, dtype=torch.float64)
    assert_agrees(function, (x,), others=[(-x,)])


def test_control_flow_becomes_ours():
    program = og.from_torch(Calling(lambda x: looping(branching(x))), (torch.ones(2),))
    assert {"cond", "while_loop"} <= op_types(program).keys()


def test_an_error_of_a_run_points_at_forward(tagger):
    with pytest.raises(og.RunError, match=line_of(Tagger, "self.embed(ids)")):
        og.Executor().run(tagger[1], {"ids": np.array([[11]])}, ["logits"])


@torch.library.custom_op("tests::first", mutates_args=())
def first(x: torch.Tensor) -> torch.Tensor:
    return x + 1


first.register_fake(torch.empty_like)


def test_every_missing_op_is_listed_with_its_line():
    def forward(x):
        y = first(first(x))
        return torch.fft.fft(y).real

    with pytest.raises(og.ProgramError) as caught:
        og.from_torch(Calling(forward), (torch.ones(4),))
    assert str(caught.value).count(f"tests.first at {line_of(forward, 'y = ')}") == 1
    assert f"aten.fft_fft at {line_of(forward, 'return')}" in str(caught.value)


def test_what_export_cannot_capture_is_named_with_its_line():
    class Deciding(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(og.ProgramError, match="cannot capture Deciding") as caught:
        og.from_torch(Deciding(), (torch.ones(2),))
    assert line_of(Deciding, "x.sum()") in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.relu, (torch.ones(1),)), "takes a torch.nn.Module or an ExportedProgram"),
        ((nn.ReLU(),), "needs an example"),
        ((nn.Linear(1, 1, device="meta"), (torch.ones(1, device="meta"),)), "meta device"),
        ((nn.Identity(), (torch.ones(1) * 1j,)), "input input: opgraph has no torch.complex64"),
        ((nn.ReLU(), (torch.ones(1),), [[Dim("rows")]]), "a size of at least 2"),
        (("model.pt2",), r"og.from_torch\(torch.export.load\('model.pt2'\)\)"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(og.Error, match=message):
        og.from_torch(*arguments)
