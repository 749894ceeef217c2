"""How much faster two single-threaded ranks train a GPT that they divide, beside DTensor."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.extend(map(str, Path(__file__).parents[:2]))  # `python -P` leaves these folders out.

import gpt
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from turns import RANKS, Contender, compare

import opgraph as og

SIZES, ROWS, ROUNDS = gpt.Sizes(layers=4, width=512, heads=8, words=256, length=128), 16, 12

Step = Callable[[int], float]


def opgraph_step(**scheme: Any) -> Step:
    program, exe = gpt.training_program(SIZES), og.Executor(threads=1)
    if scheme:
        program = og.distributed.parallelize(program, **scheme)
    parts, rank = scheme.get("mesh", {}).get("data", 1), og.distributed.get_rank()

    def step(index: int) -> float:
        rows = {
            k: x.reshape(parts, -1, x.shape[1])[rank % parts]
            for k, x in gpt.batch(SIZES, ROWS, index).items()
        }
        return float(exe.run(program, rows, ["loss"])[0])

    return step


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed, shape = self.first_norm(x), (-1, SIZES.width // SIZES.heads)
        heads = (f(normed).unflatten(2, shape).transpose(1, 2) for f in (self.q, self.k, self.v))
        seen = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second_norm(x))))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(SIZES.words, SIZES.width)
        self.places = nn.Embedding(SIZES.length, SIZES.width)
        self.layers = nn.Sequential(*(Layer(SIZES.width) for _ in range(SIZES.layers)))
        self.norm, self.head = nn.LayerNorm(SIZES.width), nn.Linear(SIZES.width, SIZES.words)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.layers(self.words(tokens) + self.places.weight)))


def torch_step(ranks: int) -> Step:
    model, first = GPT(), gpt.training_program(SIZES)
    model.load_state_dict({x.name: torch.from_numpy(first.scope[x]) for x in first.parameters()})
    mesh = init_device_mesh("cpu", (ranks,)) if ranks > 1 else None
    for layer in model.layers if mesh else ():
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        parallelize_module(
            layer, mesh, plan | {name: RowwiseParallel() for name in ("out", "down")}
        )
    kinds = (
        [x for x in model.parameters() if isinstance(x, DTensor) == is_split]
        for is_split in (False, True)
    )
    optimizer = torch.optim.Adam([{"params": x} for x in kinds if x], gpt.RATE, fused=True)

    def step(index: int) -> float:
        tokens, targets = map(torch.from_numpy, gpt.batch(SIZES, ROWS, index).values())
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def contenders() -> dict[str, Contender]:
    schemes: dict[str, dict[str, Any]] = {
        "tensor parallelism": {"mesh": {"model": RANKS}},
        "a pipeline of 8 microbatches": {"mesh": {"pipeline": RANKS}, "microbatches": 8},
        "sharded weights": {"mesh": {"data": RANKS}, "shard_parameters": True},
    }
    return {
        "one": Contender(opgraph_step()),
        **{name: Contender(opgraph_step(**scheme), "one") for name, scheme in schemes.items()},
        "one of PyTorch": Contender(torch_step(1)),
        "PyTorch's DTensor, on gloo": Contender(torch_step(RANKS), "one of PyTorch"),
    }


if __name__ == "__main__":
    compare(contenders, ROUNDS)
