"""The GPT of the benchmarks of meshes, with its weights and its stages marked."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

import opgraph as og
from opgraph import nn
from opgraph.nn.distributed import shard, stage

RATE = 1e-4


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    heads: int
    words: int
    length: int


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.heads, width = sizes.heads, sizes.width
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        for linear in (self.q, self.k, self.v, self.up):
            shard(linear.weight, 0, "model")
        for linear in (self.out, self.down):
            shard(linear.weight, 1, "model")

    def forward(self, x: og.Variable) -> og.Variable:
        normed, shape = self.first_norm(x), [*x.shape[:2], self.heads, -1]
        heads = (og.swapaxes(og.reshape(f(normed), shape), 1, 2) for f in (self.q, self.k, self.v))
        seen = og.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(og.reshape(og.swapaxes(seen, 1, 2), x.shape))
        return x + self.down(og.gelu(self.up(self.second_norm(x))))


class GPT(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.words = nn.Embedding(sizes.words, sizes.width)
        self.places = nn.Embedding(sizes.length, sizes.width)
        self.layers = nn.ModuleList([Layer(sizes) for _ in range(sizes.layers)])
        self.norm, self.head = nn.LayerNorm(sizes.width), nn.Linear(sizes.width, sizes.words)
        for table in (self.words, self.head):
            shard(table.weight, 0, "model")

    def forward(self, tokens: og.Variable) -> og.Variable:
        x = self.words(tokens) + self.places(og.arange(tokens.shape[1]))
        for number, layer in enumerate(self.layers):
            with stage(number):
                x = layer(x)
        return self.head(self.norm(x))


def training_program(sizes: Sizes) -> og.Program:
    with og.program_guard(og.Program()) as program:
        tokens, targets = (
            og.data(x, ["batch", sizes.length], "int64") for x in ("tokens", "targets")
        )
        logits = og.reshape(GPT(sizes)(tokens), [-1, sizes.words])
        og.optimizer.Adam(RATE).minimize(
            og.cross_entropy(logits, og.flatten(targets)).named("loss")
        )
    return program


def batch(sizes: Sizes, rows: int, seed: int) -> dict[str, np.ndarray]:
    text = np.random.default_rng(seed).integers(0, sizes.words, (rows, sizes.length + 1))
    return {"tokens": text[:, :-1].copy(), "targets": text[:, 1:].copy()}
