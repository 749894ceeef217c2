"""`torch.compile(backend="opgraph")` against eager PyTorch."""

import copy
import os
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peers.pytorch.agreement import assert_close, tensors_in
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import opgraph as og
from opgraph.interop.torch.backend import kernels
from opgraph.interop.torch.backend.dynamo import compile_graph


@pytest.fixture(autouse=True)
def fresh():
    """Nothing may be left to PyTorch unless a test says so."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "opgraph")
        yield


@pytest.fixture
def calls(monkeypatch):
    """The plans that have run, in order."""
    found, run = [], kernels._Plan.on_tensors
    monkeypatch.setattr(
        kernels._Plan, "on_tensors", lambda plan, *xs: found.append(plan) or run(plan, *xs)
    )
    return found


def compiled(function, **options):
    return torch.compile(function, backend=compile_graph, **options)


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(b, torch.Tensor):
            assert a.requires_grad == b.requires_grad
            assert_close(a.detach().numpy(), b)
        else:
            assert a == b


def derivatives(function, arguments, order):
    """The results, the arguments afterwards, and gradients up to `order` of a random mixture."""
    leaves = copy.deepcopy(arguments)
    given = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]
    results = tensors_in(function(*given))
    found = [*results, *given]
    sources = [x for x in tensors_in(leaves) if x.requires_grad]
    sources += function.parameters() if isinstance(function, nn.Module) else []
    generator = torch.Generator().manual_seed(1)
    for _ in range(order):
        terms = [x for x in results if x is not None and x.requires_grad]
        if not terms:
            break
        total = sum((x.sin() * torch.randn(x.shape, generator=generator)).sum() for x in terms)
        results = torch.autograd.grad(total, sources, create_graph=True, allow_unused=True)
        found += [x if x is None else x.detach() for x in results]
    return found


def assert_agrees(function, *arguments, order=2, others=(), **options):
    twin = copy.deepcopy(function)
    ours = compiled(twin, **options)
    for given in (arguments, *others):
        assert_same(derivatives(ours, given, order), derivatives(function, given, order))
    if isinstance(function, nn.Module):
        assert_same(twin.state_dict().values(), function.state_dict().values())


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def mlp(activation=nn.Tanh, inputs=3):
    layers = nn.Linear(inputs, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, 1)
    return nn.Sequential(*layers).double()


# Autograd


def test_the_back_end_is_found_by_name(calls):
    x = randn(3)
    assert_same([torch.compile(torch.cos, backend="opgraph")(x)], [x.cos()])
    assert len(calls) == 1


@pytest.mark.parametrize("activation", [nn.Tanh, nn.SiLU, nn.GELU, nn.Softplus, nn.ReLU])
def test_derivatives_of_any_order(activation):
    assert_agrees(mlp(activation), randn(5, 3), order=4 if activation is nn.Tanh else 2)


def test_pytorch_computes_nothing_of_a_second_derivative():
    model, x = compiled(mlp()), randn(5, 3)
    for _ in range(2):
        y = model(x)
        with Recorder() as recorder:
            (slope,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
            slope.backward(torch.ones_like(slope))
    assert recorder.names <= {"ones_like", "detach", "add", "add_", "lift_fresh"}


def count(plan, kind):
    return sum(op.type == kind for op in og.framework.liveness.all_ops(plan.ops))


def test_a_gradient_repeats_no_product_and_makes_only_what_is_asked_for(calls):
    model, x = compiled(mlp()), randn(5, 3)
    torch.autograd.grad(model(x).sum(), x)
    model(x).sum().backward()
    assert [count(plan, "contract") for plan in calls] == [3, 3, 3, 6]
    assert [count(plan, "tanh") for plan in calls] == [2, 0, 2, 0]


def test_cheap_values_are_computed_again_rather_than_kept():
    kept = []
    x, y = randn(50, 1), randn(1, 60)
    function = compiled(lambda x, y: ((x + y) * (x - y)).sum())
    function(x, y)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        function(x, y)
    assert sorted(kept) == [50, 60]


def test_a_gradient_with_respect_to_one_result_of_another():
    def energy(positions):
        vectors = (positions[1:] - positions[:-1]).tanh()
        return vectors, vectors.square().sum()

    positions = randn(4, 3)
    vectors, total = compiled(energy)(positions)
    assert_same(torch.autograd.grad(total, vectors), [2 * vectors.detach()])


def test_autograd_inside_the_compiled_function():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            u = self.net(x)
            (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
            (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
            return (slope[:, 1] + u[:, 0] * slope[:, 0] - bend[:, 0]).square().mean()

    assert_agrees(Residual(), randn(5, 3), order=1)


def test_training_with_an_optimizer_of_pytorch():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    theirs = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)).double()
    ours, x, y = copy.deepcopy(theirs), randn(5, 2, 6, 6).detach(), torch.tensor([0, 1, 2, 1, 0])
    for model in (compiled(ours), theirs):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert_same(ours.state_dict().values(), theirs.state_dict().values())


def test_a_transformer_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).double()
    assert_agrees(layer, randn(2, 5, 8), order=1, others=[(randn(3, 4, 8),)])


@pytest.mark.parametrize("length", [12, 200])
def test_the_gradient_of_attention_sees_its_dropout(length):
    x, value = (randn(2, 3, length, 8, dtype=torch.float32) for _ in range(2))
    y = compiled(lambda x, v: F.scaled_dot_product_attention(x, x, v, dropout_p=0.5))(x, value)
    (gradient,) = torch.autograd.grad(y.square().sum() / 2, value)  # `y` is linear in the values.
    torch.testing.assert_close((gradient * value).sum(), y.square().sum(), rtol=1e-5, atol=0)


def test_dropout_follows_the_seed_and_its_gradient_sees_its_mask():
    function, x = compiled(lambda x: F.dropout(x, 0.5)), randn(200)
    first, second = function(x), function(x)
    assert not torch.equal(first, second)
    assert_same(torch.autograd.grad(first.sum(), x), [2.0 * (first != 0).double()])
    torch.manual_seed(3)
    third = function(x)
    torch.manual_seed(3)
    assert torch.equal(third, function(x))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return -g


def test_a_function_keeps_its_own_backward():
    with pytest.warns(UserWarning, match="autograd_function_apply"):
        assert_agrees(lambda x: Reversed.apply(x.sin()).exp(), randn(4), order=1)


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale, scale, x.detach() + 1, x > 0


def hooked(x):
    y = x.sin()
    y.register_hook(lambda g: g * 3)
    return y.exp()


def broken(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y * x if y.sum() > 0 else y - x


def writes_its_input(x, y):
    z = x.exp()
    x[1:] *= y[:2]
    return z * x, x


def writes_a_view_across_a_break(x):
    y = x.sin()
    row = y[0]
    torch._dynamo.graph_break()
    row.mul_(2)
    return y * 3


def changes_a_shape(x):
    y = x * 2
    y.unsqueeze_(0)
    return y.cos(), y


def branches(x):
    first, second = lambda x: x.sin() * x, lambda x: x.exp()
    if torch.compiler.is_compiling():  # PyTorch's own cond has no second derivative.
        return torch.cond(x.sum() > 0, first, second, (x,))
    return first(x) if x.sum() > 0 else second(x)


def selects(x):
    y = x.sin()
    y[y > 0.5] = 0
    return y[x > 0].exp().sum() * x


FUNCTIONS = {
    without_gradient: [(4,)],
    broken: [(4,)],
    writes_its_input: [(3,), (3,)],
    writes_a_view_across_a_break: [(2, 3)],
    changes_a_shape: [(3,)],
    branches: [(3,)],
    selects: [(9,)],
    lambda x, y: (x * 2, x.data + y.sum(), x.shape[0]): [(3,), (2,)],
    lambda x, unused: x.split(2)[1].exp(): [(5,), (2,)],
    lambda x: x.exp().split(2): [(5,)],
    lambda x: x.max(0): [(3, 4)],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_functions(function, dynamic):
    assert_agrees(function, *(randn(*shape) for shape in FUNCTIONS[function]), dynamic=dynamic)


def test_sizes_that_depend_on_values_in_one_graph():
    assert_agrees(selects, randn(9), others=[(randn(9),)], fullgraph=True)


def test_a_hook_on_an_inner_value():
    assert_agrees(hooked, randn(4), order=1)


# Sizes and memory


def test_new_sizes_and_numbers_compile_nothing(calls):
    def function(x, shift, scale):
        return (x.mean(0) + shift).sin() * scale / x.shape[0]

    others = [(randn(5, 3), -2, 0.25), (randn(7, 3), 9, -3.5)]
    assert_agrees(function, randn(4, 3), 3, 1.5, others=others, order=1, dynamic=True)
    assert len(set(calls)) == 2


def test_results_share_memory_and_have_strides_as_in_pytorch():
    def function(x):
        y = x.t() * 2
        return x[0], x.contiguous(), y, y[1:], x.clone()

    x = torch.ones(3, 4)
    row, same, y, part, clone = found = compiled(function)(x)
    assert [t.stride() for t in found] == [t.stride() for t in function(x)]
    assert same is x
    row += 1
    part += 1
    assert (x.sum(), y.sum(), clone.sum()) == (16, 33, 12)


def test_tensors_pass_without_copies(monkeypatch):
    seen, launch = [], kernels._Plan._launch

    def watched(plan, workspace, ends):
        succeeded = launch(plan, workspace, ends)
        seen.extend(workspace.slots[plan._slots])
        return succeeded

    monkeypatch.setattr(kernels._Plan, "_launch", watched)
    x = torch.randn(8, 16, 32, 32).to(memory_format=torch.channels_last)
    y = compiled(torch.relu)(x)
    assert seen == [x.data_ptr(), y.data_ptr()]
    assert torch.equal(y, x.relu())


def test_tensors_whose_memory_is_not_their_values():
    x, values = randn(6), torch.arange(12.0, dtype=torch.float64)
    unaligned = torch.frombuffer(bytearray(49), dtype=torch.float64, offset=1).copy_(values[:6])
    zeros = torch._efficientzerotensor(6, dtype=torch.float64)
    y = compiled(torch.sin)(x)
    views = [values[:6], values[::2], values[3].expand(6), values[:6]._neg_view()]
    for g in (*views, unaligned, zeros):
        (found,) = torch.autograd.grad(y, x, g, retain_graph=True)
        torch.testing.assert_close(found, g.clone() * x.cos())


def test_a_weight_that_changes_its_dtype_before_backward_is_refused():
    model = mlp().double()
    loss = compiled(model)(randn(4, 3)).sum()
    loss.backward(retain_graph=True)
    model.float()
    with pytest.raises(og.Error, match=r"has become torch\.float32"):
        loss.backward()


def test_a_kernel_in_python_runs_between_the_others(monkeypatch):
    monkeypatch.setattr("opgraph.framework.runtime.kernels._kernels", {})
    og.register_kernel("exp")(lambda op, xp, x: x * 2)
    function = compiled(lambda x: (x.exp() + 1).exp())
    for x in torch.randn(2, 5):
        torch.testing.assert_close(function(x), (x * 2 + 1) * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_is_used_again_only_when_no_view_of_it_is_left(dtype):
    function, x = compiled(torch.neg), torch.ones(256, 256, dtype=dtype)
    row = function(x)[0]
    address, other = row.data_ptr(), function(x * 2)
    assert other.data_ptr() != address and (row == -1).all()
    del row
    assert function(x).data_ptr() == address


def test_arguments_that_come_to_overlap_are_refused():
    def function(x, y):
        x.add_(1)
        return x + y

    function, whole = compiled(function), torch.zeros(4)
    function(torch.zeros(3), torch.zeros(3))
    with pytest.raises(og.Error, match="overlaps"):
        function(whole[1:], whole[:3])
    assert not whole.any()


def test_autocast_and_inference_mode():
    model, x = mlp().float(), torch.randn(4, 3)
    with torch.inference_mode(), torch.autocast("cpu"):
        ours, theirs = compiled(model)(x), model(x)
    torch.testing.assert_close(ours, theirs, atol=2**-7, rtol=0)


def test_the_kernels_start_no_threads(calls):
    """They borrow PyTorch's."""
    x = torch.randn(512, 512)
    expected, function = (x @ x).tanh(), compiled(lambda x: (x @ x).tanh())
    function(x[:2, :2])
    before = len(os.listdir("/proc/self/task"))
    torch.testing.assert_close(function(x), expected, atol=1e-4, rtol=0)
    assert len(os.listdir("/proc/self/task")) == before
    assert calls[-1].team.parallel


# What is left to PyTorch


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda ctx, g: g * 2)


def test_an_op_that_we_lack_runs_in_pytorch_with_one_warning(calls):
    with pytest.warns(UserWarning, match="opgraph") as caught:
        assert_agrees(lambda x: doubled(doubled(x.sin()).exp()) * x, randn(4))
    assert [str(x.message) for x in caught] == [
        "opgraph lacks tests.doubled, so it runs in PyTorch"
    ]
    assert [count(plan, "sin") + count(plan, "exp") for plan in calls[:3]] == [1, 1, 0]


def test_complex_numbers_run_in_pytorch():
    with pytest.warns(UserWarning, match="opgraph has no torch.complex128"):
        assert_agrees(lambda x: torch.fft.rfft(x.sin()).abs().exp(), randn(6))


def test_a_graph_with_a_function_transform_runs_in_pytorch():
    with pytest.warns(UserWarning, match="it uses torch.func"):
        assert_agrees(lambda x: torch.func.grad(lambda y: y.sin().sum())(x), randn(3))


def test_a_bad_index_names_the_line():
    function = compiled(lambda x, i: F.embedding(i, x))
    with pytest.raises(og.Error, match=r"test_backend.py:\d+"):
        function(torch.ones(3, 2), torch.tensor([5]))


def test_options_are_refused():
    with pytest.raises(Exception, match="takes no mode"):
        compiled(torch.cos, mode="max-autotune")(torch.from_numpy(np.ones(2)))


def test_the_examples_of_the_manual():
    page = Path(og.__file__).with_name("docs") / "pytorch.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert len(blocks) >= 2
    exec("".join(blocks), {"__name__": "page"})
