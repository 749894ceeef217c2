"""The workloads in PyTorch, eager or compiled: fused optimizers, channels-last, sparse tables."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
import workloads
from torch import Tensor, nn
from torch.nn import functional
from workloads import Batch, Workload

VERSION = str(torch.__version__)
DEVICE = "cuda" if workloads.on_gpu() else "cpu"

torch.backends.cudnn.allow_tf32 = False  # Convolutions would otherwise not be true float32.
torch.backends.cudnn.benchmark = True


class Mlp(nn.Module):
    def __init__(self, sizes: workloads.Mlp) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(*layer) for layer in sizes.layers()])

    def forward(self, x: Tensor) -> Tensor:
        *hidden, head = self.layers
        for layer in hidden:
            x = layer(x).relu_()
        return head(x)


class Cnn(nn.Module):
    def __init__(self, sizes: workloads.Cnn) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(*layer, 3, padding=1) for layer in sizes.layers()])
        self.head = nn.Linear(sizes.features, sizes.classes)

    def forward(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = functional.max_pool2d(conv(x).relu_(), 2)
        return self.head(x.flatten(1))


class TransformerBlock(nn.Module):
    def __init__(self, sizes: workloads.Transformer) -> None:
        super().__init__()
        width, self.heads, self.gpt2 = sizes.width, sizes.heads, sizes.gpt2
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(sizes.hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        raised = self.up(self.norm2(x))
        return x + self.down(
            functional.gelu(raised, approximate="tanh") if self.gpt2 else functional.glu(raised)
        )


class Transformer(nn.Module):
    def __init__(self, sizes: workloads.Transformer) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.classes, sizes.width)
        self.positions = nn.Parameter(torch.empty(sizes.length, sizes.width))
        self.blocks = nn.Sequential(*(TransformerBlock(sizes) for _ in range(sizes.depth)))
        self.norm = nn.LayerNorm(sizes.width)
        self.head = None if sizes.gpt2 else nn.Linear(sizes.width, sizes.classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.blocks(self.tokens(x) + self.positions))
        return functional.linear(x, self.tokens.weight) if self.head is None else self.head(x)


class Bags(nn.Module):
    def __init__(self, sizes: workloads.Bags) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(sizes.rows, sizes.width, mode="mean", sparse=True)
        self.hidden = nn.Linear(sizes.width, sizes.hidden)
        self.head = nn.Linear(sizes.hidden, sizes.classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(self.table(x)).relu_())


class Gates(nn.Module):
    def __init__(self, sizes: workloads.Gates) -> None:
        super().__init__()
        self.row_scale = nn.Parameter(torch.empty(sizes.rows))
        self.bias = nn.Parameter(torch.empty(sizes.columns))
        self.floor = nn.Parameter(torch.empty(sizes.columns // 2))

    def forward(self, x: Tensor) -> Tensor:
        gated = functional.glu(x * self.row_scale[:, None] + self.bias)
        return torch.maximum(gated, self.floor).square().mean()


class Lstm(nn.Module):
    def __init__(self, sizes: workloads.Lstm) -> None:
        super().__init__()
        self.lstm = nn.LSTM(sizes.features, sizes.hidden)
        self.head = nn.Linear(sizes.hidden, sizes.classes)

    def forward(self, x: Tensor) -> Tensor:
        _, (last, _) = self.lstm(x)
        return self.head(last[0])


class ConvNorm(nn.Module):
    def __init__(self, unit: workloads.Unit) -> None:
        super().__init__()
        self.conv = nn.Conv2d(*unit, unit.kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(unit.outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class ResidualBlock(nn.Module):
    def __init__(self, units: list[workloads.Unit], shortcut: workloads.Unit | None) -> None:
        super().__init__()
        self.units = nn.ModuleList(map(ConvNorm, units))
        self.shortcut = ConvNorm(shortcut) if shortcut else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        first, *others = self.units
        y = first(x)
        for unit in others:
            y = unit(y.relu_())
        return y.add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, sizes: workloads.ResNet) -> None:
        super().__init__()
        self.stem = ConvNorm(sizes.stem)
        self.blocks = nn.Sequential(*(ResidualBlock(*block) for block in sizes.blocks()))
        self.head = nn.Linear(sizes.features, sizes.classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(functional.max_pool2d(self.stem(x).relu_(), 3, 2, 1))
        return self.head(x.mean((2, 3)))


def _with_slopes(function: Callable[[Tensor], tuple], x: Tensor) -> tuple:
    """Its results, after the gradient of the sum of the first. Only `torch.func` can compile."""
    if torch.compiler.is_compiling():
        slopes, found = torch.func.grad(lambda x: ((y := function(x))[0].sum(), y), has_aux=True)(x)
        return slopes, *found
    found = function(x if x.requires_grad else (x := x.detach().requires_grad_()))
    return *torch.autograd.grad(found[0].sum(), x, create_graph=True), *found


class Burgers(Mlp):
    def _solution(self, x: Tensor) -> tuple[Tensor]:
        *hidden, head = self.layers
        for layer in hidden:
            x = layer(x).tanh()
        return (head(x)[:, 0],)

    def _slopes(self, x: Tensor) -> tuple[Tensor, ...]:
        slopes, u = _with_slopes(self._solution, x)
        return slopes[:, 0], slopes[:, 1], u

    def forward(self, x: Tensor) -> Tensor:
        curves, u_x, u_t, u = _with_slopes(self._slopes, x)
        residual = u_t + u * u_x - workloads.Burgers.viscosity * curves[:, 0]
        mismatch = (u + torch.sin(np.pi * x[:, 0])) * (x[:, 1] < workloads.Burgers.start)
        return (residual**2 + mismatch**2).mean()


class DecoderBlock(nn.Module):
    def __init__(self, sizes: workloads.Decoder) -> None:
        super().__init__()
        width, self.sizes = sizes.width, sizes
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, (sizes.heads + 2 * sizes.groups) * sizes.features, False)
        self.out = nn.Linear(width, width, False)
        self.up = nn.Linear(width, 2 * sizes.hidden, False)
        self.down = nn.Linear(sizes.hidden, width, False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, sizes.groups, sizes.context, sizes.features))

    def forward(self, x: Tensor, place: Tensor, turn: Tensor, seen: Tensor) -> Tensor:
        def turned(x: Tensor) -> Tensor:
            (a, b), (cos, sin) = x.float().chunk(2, -1), turn
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

        heads, groups = self.sizes.heads, self.sizes.groups
        qkv = self.qkv(self.norm1(x)).view(1, -1, 1, self.sizes.features)
        self.keys[:, :, place] = turned(qkv[:, heads:-groups])
        self.values[:, :, place] = qkv[:, -groups:]
        mixed = functional.scaled_dot_product_attention(
            turned(qkv[:, :heads]), self.keys, self.values, seen, enable_gqa=True
        )
        x = x + self.out(mixed.reshape(x.shape))
        gate, raised = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * raised)


class Decoder(nn.Module):
    def __init__(self, sizes: workloads.Decoder) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.classes, sizes.width)
        self.blocks = nn.ModuleList(DecoderBlock(sizes) for _ in range(sizes.depth))
        self.norm = nn.RMSNorm(sizes.width, 1e-5)
        self.bfloat16()
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("turns", torch.from_numpy(sizes.rotations()))

    def forward(self, x: Tensor) -> Tensor:
        place = self.count % len(self.turns)
        seen = torch.arange(len(self.turns), device=x.device)[None] <= self.count
        x, turn = self.tokens(x), self.turns[place][0]
        for block in self.blocks:
            x = block(x, place, turn, seen)
        self.count += 1
        return functional.linear(self.norm(x), self.tokens.weight).float()


MODELS = {
    workloads.Mlp: Mlp,
    workloads.Cnn: Cnn,
    workloads.Transformer: Transformer,
    workloads.Bags: Bags,
    workloads.Gates: Gates,
    workloads.Lstm: Lstm,
    workloads.ResNet: ResNet,
    workloads.Burgers: Burgers,
    workloads.Decoder: Decoder,
}


def _optimizer(model: nn.Module, workload: Workload, fused: bool) -> torch.optim.Optimizer:
    match workload.optimizer:
        case workloads.Adam(lr):
            return torch.optim.Adam(model.parameters(), lr, fused=fused)
        case workloads.Sgd(lr, momentum):
            dense = not any(getattr(layer, "sparse", False) for layer in model.modules())
            return torch.optim.SGD(model.parameters(), lr, momentum, fused=fused and dense)


def prepare(batch: Batch) -> list[Tensor]:
    tensors = (torch.from_numpy(x).to(DEVICE) for x in batch)
    return [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]


def training_step(
    workload: Workload, compile_loss: bool = False, compile_update: bool = False
) -> Callable[[list[Tensor]], float]:
    model = MODELS[type(workload.model)](workload.model).to(
        DEVICE, memory_format=torch.channels_last
    )
    for name, values in workload.weights():
        model.get_parameter(name).detach().copy_(torch.from_numpy(values))
    mixes = workload.bfloat16 and workload.optimizer

    def loss_of(x: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            return model(x)
        with torch.autocast(DEVICE, torch.bfloat16) if mixes else nullcontext():
            return functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())

    mode = "reduce-overhead" if workloads.on_gpu() else None  # which means CUDA graphs
    forward = torch.compile(loss_of, mode=mode) if compile_loss else loss_of
    if not workload.optimizer:
        return torch.no_grad()(lambda batch: forward(*batch).item())
    optimizer = _optimizer(model, workload, fused=not compile_update)
    update = torch.compile(optimizer.step) if compile_update else optimizer.step

    def step(batch: list[Tensor]) -> float:
        loss = forward(*batch)
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss.item()

    return step


def matrix_product(a: np.ndarray, b: np.ndarray) -> Callable[[], object]:
    left, right, out = torch.from_numpy(a), torch.from_numpy(b), torch.empty(len(a), b.shape[1])
    return lambda: torch.mm(left, right, out=out)
