"""Whole models, written once for both frameworks: 20 steps from the same weights track PyTorch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import opgraph as og

OURS = SimpleNamespace(nn=og.nn, reshape=og.reshape, arange=og.arange, constant=og.constant)
THEIRS = SimpleNamespace(
    nn=torch.nn, reshape=torch.reshape, arange=torch.arange, constant=torch.tensor
)
STEPS, BATCH, LENGTH, WORDS = 20, 8, 10, 30


def resnet(lib):
    nn = lib.nn

    def convolved(inputs, outputs, size, stride):
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

    class Residual(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.first = convolved(inputs, outputs, 3, stride)
            self.second = convolved(outputs, outputs, 3, 1)
            self.skip = convolved(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
            self.relu = nn.ReLU()

        def forward(self, x):
            return self.relu(self.second(self.relu(self.first(x))) + self.skip(x))

    return nn.Sequential(
        *(convolved(3, 8, 3, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(Residual(8, 8, 1), Residual(8, 16, 2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)),
    )


def gpt(lib):
    nn = lib.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(16)
            self.attn = nn.MultiheadAttention(16, 4, batch_first=True)
            self.mlp = nn.Sequential(
                nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)
            )

        def forward(self, x):
            h, later = self.norm(x), lib.constant(np.triu(np.ones((LENGTH, LENGTH), bool), 1))
            x = x + self.attn(h, h, h, attn_mask=later, is_causal=True, need_weights=False)[0]
            return x + self.mlp(x)

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(WORDS, 16), nn.Embedding(LENGTH, 16)
            self.blocks = nn.ModuleList([Block() for _ in range(2)])
            self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, WORDS, bias=False)
            self.head.weight = self.words.weight

        def forward(self, ids):
            x = self.words(ids) + self.places(lib.arange(LENGTH))
            for block in self.blocks:
                x = block(x)
            return lib.reshape(self.head(self.norm(x)), [-1, WORDS])

    return GPT()


def lstm(lib):
    class Tagger(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = lib.nn.Embedding(WORDS, 8)
            self.lstm = lib.nn.LSTM(8, 12, 2, batch_first=True, bidirectional=True)
            self.head = lib.nn.Linear(24, WORDS)

        def forward(self, ids):
            return lib.reshape(self.head(self.lstm(self.words(ids))[0]), [-1, WORDS])

    return Tagger()


def bag(lib):
    nn = lib.nn
    return nn.Sequential(nn.EmbeddingBag(WORDS, 8, padding_idx=0), nn.Tanh(), nn.Linear(8, 4))


def images(rng):
    labels = rng.integers(0, 4, BATCH)
    return (rng.standard_normal((BATCH, 3, 12, 12)) + labels[:, None, None, None]).astype(
        "f"
    ), labels


def texts(rng):
    ids = rng.integers(0, WORDS, (BATCH, LENGTH))
    return ids, (ids.ravel() + 1) % WORDS


def bags(rng):
    labels = rng.integers(0, 4, BATCH)
    return rng.integers(0, 9, (BATCH, LENGTH)) + 7 * labels[:, None], labels


@pytest.mark.parametrize(
    ("make", "batch", "name", "options"),
    [
        (resnet, images, "SGD", {"lr": 0.02, "momentum": 0.9, "weight_decay": 1e-3}),
        (gpt, texts, "AdamW", {"lr": 1e-2}),
        (lstm, texts, "Adam", {"lr": 2e-2}),
        (bag, bags, "Adagrad", {"lr": 0.1}),
    ],
    ids=["resnet", "gpt", "lstm", "bag"],
)
def test_losses_track_pytorch(exe, tmp_path, make, batch, name, options):
    torch.manual_seed(0)
    peer, rng = make(THEIRS), np.random.default_rng(0)
    batches = [batch(rng) for _ in range(STEPS)]
    program, first = og.Program(), batches[0][0]
    with og.program_guard(program):
        logits = make(OURS)(og.data("x", ["batch", *first.shape[1:]], first.dtype))
        loss = og.cross_entropy(logits, og.data("y", [None], "int64"))
        getattr(og.optimizer, name)(**options).minimize(loss)
    # A published file holds a tied weight once, under its first name.
    weights = dict([*peer.named_parameters(), *peer.named_buffers()])
    save_file(weights, tmp_path / "model.safetensors")
    og.load_state(program, tmp_path / "model.safetensors")

    optimizer = getattr(torch.optim, name)(peer.parameters(), **options)
    found, expected = [], []
    for x, y in batches:
        found += exe.run(program, {"x": x, "y": y}, [loss])
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(peer(torch.tensor(x)), torch.tensor(y))
        value.backward()
        optimizer.step()
        expected.append(value.item())
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert expected[-1] < 0.9 * expected[0]

    (scores,) = exe.run(program.clone(for_test=True), {"x": first}, [logits])
    wanted = peer.eval()(torch.tensor(first)).detach().numpy()
    np.testing.assert_allclose(scores, wanted, atol=1e-3 * np.abs(wanted).max())
