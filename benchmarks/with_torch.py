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
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, 3, stride)
        self.second = ConvNorm(outputs, outputs, 3, 1)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self, sizes: workloads.ResNet18) -> None:
        super().__init__()
        self.stem = ConvNorm(3, 64, 7, 2)
        self.blocks = nn.Sequential(*(BasicBlock(*block) for block in sizes.blocks()))
        self.head = nn.Linear(512, sizes.classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(functional.max_pool2d(self.stem(x).relu_(), 3, 2, 1))
        return self.head(x.mean((2, 3)))


MODELS = {
    workloads.Mlp: Mlp,
    workloads.Cnn: Cnn,
    workloads.Transformer: Transformer,
    workloads.Bags: Bags,
    workloads.Gates: Gates,
    workloads.Lstm: Lstm,
    workloads.ResNet18: ResNet18,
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
    optimizer = _optimizer(model, workload, fused=not compile_update)

    def loss_of(x: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            return model(x)
        with torch.autocast(DEVICE, torch.bfloat16) if workload.bfloat16 else nullcontext():
            return functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())

    mode = "reduce-overhead" if workloads.on_gpu() else None  # which means CUDA graphs
    forward = torch.compile(loss_of, mode=mode) if compile_loss else loss_of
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
