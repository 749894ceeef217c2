"""The workloads, for every framework: shapes, seeded weights and data, and counts of work.

Weights have PyTorch's names and layouts, and images are [batch, channels, height, width].
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

Batch = tuple[np.ndarray, ...]  # the input, then the labels if the loss takes any
DEVICE_VARIABLE = "OPGRAPH_BENCH_DEVICE"  # tells each framework's process "cpu" or "cuda"


def on_gpu() -> bool:
    return os.environ.get(DEVICE_VARIABLE) == "cuda"


class Weight(NamedTuple):
    """A parameter that starts uniform within `bound` of `centre`."""

    name: str
    shape: tuple[int, ...]
    bound: float
    centre: float = 0.0


def _uniform(rng: Generator, shape: tuple[int, ...], bound: float = 3**0.5) -> np.ndarray:
    """Made in place, so that no temporary counts as a framework's memory. Variance 1 by default."""
    values = rng.random(shape, np.float32)
    values -= 0.5
    values *= 2 * bound
    return values


def _layer(name: str, *shape: int, bias: bool = True) -> Iterator[Weight]:
    bound = math.prod(shape[1:]) ** -0.5
    yield Weight(f"{name}.weight", shape, bound)
    if bias:
        yield Weight(f"{name}.bias", shape[:1], bound)


def _norm(name: str, width: int) -> Iterator[Weight]:
    yield Weight(f"{name}.weight", (width,), 0.1, centre=1.0)
    yield Weight(f"{name}.bias", (width,), 0.1)


def _training_flops(first: int, rest: int) -> int:
    """From forward multiply-adds. Each has two gradients, but the data needs none."""
    return 4 * first + 6 * rest


class Model:
    """The sizes of a model. Its loss is the cross-entropy over `classes`, unless that is 0."""

    classes: int = 10

    def weights(self) -> Iterator[Weight]:
        raise NotImplementedError

    def inputs(self, rng: Generator, batch: int) -> np.ndarray:
        raise NotImplementedError

    def label_shape(self, batch: int) -> tuple[int, ...]:
        return (batch,)

    def flops(self) -> int:
        """The work in matrix products and convolutions of training on one example."""
        raise NotImplementedError


@dataclass(frozen=True)
class Mlp(Model):
    widths: tuple[int, ...]  # the input's, then the hidden layers'
    classes: int = 10

    def layers(self) -> list[tuple[int, int]]:
        return list(pairwise((*self.widths, self.classes)))

    def weights(self) -> Iterator[Weight]:
        for index, (inputs, outputs) in enumerate(self.layers()):
            yield from _layer(f"layers.{index}", outputs, inputs)

    def inputs(self, rng: Generator, batch: int) -> np.ndarray:
        return _uniform(rng, (batch, self.widths[0]))

    def flops(self) -> int:
        first, *rest = map(math.prod, self.layers())
        return _training_flops(first, sum(rest))


@dataclass(frozen=True)
class Cnn(Model):
    """Padded 3x3 convolution, relu and 2x2 max-pool for each layer, then a linear head."""

    side: int
    channels: tuple[int, ...]

    def layers(self) -> list[tuple[int, int]]:
        return list(pairwise(self.channels))

    @property
    def features(self) -> int:
        return self.channels[-1] * (self.side >> len(self.layers())) ** 2

    def weights(self) -> Iterator[Weight]:
        for index, (inputs, outputs) in enumerate(self.layers()):
            yield from _layer(f"convs.{index}", outputs, inputs, 3, 3)
        yield from _layer("head", self.classes, self.features)

    def inputs(self, rng: Generator, batch: int) -> np.ndarray:
        return _uniform(rng, (batch, self.channels[0], self.side, self.side))

    def flops(self) -> int:
        first, *rest = (
            9 * inputs * outputs * (self.side >> index) ** 2
            for index, (inputs, outputs) in enumerate(self.layers())
        )
        return _training_flops(first, sum(rest) + self.features * self.classes)


@dataclass(frozen=True)
class Transformer(Model):
    """Learned positions, pre-norm causal layers with a GLU of 4 widths, a last norm and a head."""

    width: int
    heads: int
    length: int
    depth: int = 4
    classes: int = 1024
    gpt2: bool = False  # Then a GELU replaces the GLU, and the head is the table of tokens.

    @property
    def hidden(self) -> int:
        return self.width * (4 if self.gpt2 else 2)

    def weights(self) -> Iterator[Weight]:
        width = self.width
        bound = 0.035 if self.gpt2 else 1.0
        yield Weight("tokens.weight", (self.classes, width), bound)
        yield Weight("positions", (self.length, width), bound)
        for block in (f"blocks.{index}" for index in range(self.depth)):
            yield from _norm(f"{block}.norm1", width)
            yield from _layer(f"{block}.qkv", 3 * width, width)
            yield from _layer(f"{block}.out", width, width)
            yield from _norm(f"{block}.norm2", width)
            yield from _layer(f"{block}.up", 4 * width, width)
            yield from _layer(f"{block}.down", width, self.hidden)
        yield from _norm("norm", width)
        if not self.gpt2:
            yield from _layer("head", self.classes, width)

    def inputs(self, rng: Generator, batch: int) -> np.ndarray:
        return rng.integers(self.classes, size=(batch, self.length))

    def label_shape(self, batch: int) -> tuple[int, ...]:
        return batch, self.length

    def flops(self) -> int:
        """Attention counts in full, though a causal kernel may skip half of it."""
        block = (8 * self.width + self.hidden + 2 * self.length) * self.width
        return _training_flops(0, self.length * (self.depth * block + self.width * self.classes))


@dataclass(frozen=True)
class Bags(Model):
    """The mean of each bag's rows, then an MLP with one hidden layer."""

    rows: int
    width: int
    bag: int
    hidden: int

    def weights(self) -> Iterator[Weight]:
        yield Weight("table.weight", (self.rows, self.width), 3**0.5)
        yield from _layer("hidden", self.hidden, self.width)
        yield from _layer("head", self.classes, self.hidden)

    def inputs(self, rng: Generator, batch: int) -> np.ndarray:
        return rng.integers(self.rows, size=(batch, self.bag))

    def flops(self) -> int:
        return _training_flops(0, self.hidden * (self.width + self.classes))


@dataclass(frozen=True)
class Gates(Model):
    """The loss is `mean(maximum(glu(x * row_scale + bias), floor) ** 2)`."""

    rows: int
    columns: int
    classes: int = 0

    def weights(self) -> Iterator[Weight]:
        yield Weight("row_scale", (self.rows,), 0.5, centre=1.0)
        yield Weight("bias", (self.columns,), 0.5)
        yield Weight("floor", (self.columns // 2,), 0.5)

    def inputs(self, rng: Generator, batch: int) -> np.ndarray:
        return _uniform(rng, (batch, self.columns))

    def flops(self) -> int:
        return 0


@dataclass(frozen=True)
class Lstm(Model):
    """One layer over [length, batch, features], and a linear head on its last output."""

    features: int
    hidden: int
    length: int

    def weights(self) -> Iterator[Weight]:
        gates, bound = 4 * self.hidden, self.hidden**-0.5
        yield Weight("lstm.weight_ih_l0", (gates, self.features), bound)
        yield Weight("lstm.weight_hh_l0", (gates, self.hidden), bound)
        yield Weight("lstm.bias_ih_l0", (gates,), bound)
        yield Weight("lstm.bias_hh_l0", (gates,), bound)
        yield from _layer("head", self.classes, self.hidden)

    def inputs(self, rng: Generator, batch: int) -> np.ndarray:
        return _uniform(rng, (self.length, batch, self.features))

    def flops(self) -> int:
        gates = self.length * 4 * self.hidden
        return _training_flops(gates * self.features, (gates + self.classes) * self.hidden)


class Unit(NamedTuple):
    """A padded convolution, and a batch norm."""

    inputs: int
    outputs: int
    kernel: int
    stride: int = 1

    def weights(self, name: str) -> Iterator[Weight]:
        shape = self.outputs, self.inputs, self.kernel, self.kernel
        yield from _layer(f"{name}.conv", *shape, bias=False)
        yield from _norm(f"{name}.norm", self.outputs)

    def products(self, side: int) -> int:
        return math.ceil(side / self.stride) ** 2 * self.inputs * self.outputs * self.kernel**2


@dataclass(frozen=True)
class ResNet(Model):
    """The ImageNet architecture of 18 or 50 layers: a 7x7 stem, a max-pool, and residual blocks."""

    side: int
    depth: int = 18
    classes: int = 1000
    stem = Unit(3, 64, 7, 2)

    @property
    def features(self) -> int:
        return 512 if self.depth == 18 else 2048

    def blocks(self) -> Iterator[tuple[list[Unit], Unit | None]]:
        """The units of each, and the one that projects its shortcut if the shape changes."""
        inputs = 64
        for stage, count in enumerate((2, 2, 2, 2) if self.depth == 18 else (3, 4, 6, 3)):
            width, outputs = 64 << stage, self.features >> 3 - stage
            for stride in (2 if stage else 1, *[1] * (count - 1)):
                basic = [Unit(inputs, width, 3, stride), Unit(width, width, 3)]
                middle = Unit(width, width, 3, stride)
                bottleneck = [Unit(inputs, width, 1), middle, Unit(width, outputs, 1)]
                shortcut = Unit(inputs, outputs, 1, stride) if inputs != outputs else None
                yield basic if self.depth == 18 else bottleneck, shortcut
                inputs = outputs

    def weights(self) -> Iterator[Weight]:
        yield from self.stem.weights("stem")
        for index, (units, shortcut) in enumerate(self.blocks()):
            for at, unit in enumerate(units):
                yield from unit.weights(f"blocks.{index}.units.{at}")
            yield from shortcut.weights(f"blocks.{index}.shortcut") if shortcut else ()
        yield from _layer("head", self.classes, self.features)

    def inputs(self, rng: Generator, batch: int) -> np.ndarray:
        return _uniform(rng, (batch, 3, self.side, self.side))

    def flops(self) -> int:
        """Products with padding count, though a kernel may skip them."""
        side, rest = math.ceil(self.side / 4), self.features * self.classes
        for units, shortcut in self.blocks():
            rest += shortcut.products(side) if shortcut else 0
            for unit in units:
                rest, side = rest + unit.products(side), math.ceil(side / unit.stride)
        return _training_flops(self.stem.products(self.side), rest)


@dataclass(frozen=True)
class Burgers(Mlp):
    """A physics-informed net of tanh layers for u_t + u u_x = u_xx / (100 pi), on points (x, t).

    The loss is the mean of the squared residual, plus that of `u + sin(pi x)` where t < `start`.
    """

    classes: int = 0
    viscosity = 0.01 / math.pi
    start = -1.5

    def layers(self) -> list[tuple[int, int]]:
        return list(pairwise((*self.widths, 1)))


@dataclass(frozen=True)
class Decoder(Model):
    """One step of a Llama in bfloat16, with a cache of keys and values that it fills in a ring.

    The sizes are those of SmolLM2-135M. The loss is that of the next token, and nothing is trained.
    """

    width: int = 576
    depth: int = 30
    heads: int = 9
    groups: int = 3  # of heads that share their keys and values
    hidden: int = 1536
    context: int = 512
    classes: int = 49152

    @property
    def features(self) -> int:
        return self.width // self.heads

    def rotations(self) -> np.ndarray:
        """For each position, the cosines and the sines that turn each pair of features."""
        rates = 1e5 ** -np.linspace(0, 1, self.features // 2, endpoint=False)
        angles = np.outer(np.arange(self.context), rates)
        return np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)

    def weights(self) -> Iterator[Weight]:
        width, joined = self.width, (self.heads + 2 * self.groups) * self.features
        yield Weight("tokens.weight", (self.classes, width), 0.1)
        for block in (f"blocks.{index}" for index in range(self.depth)):
            yield Weight(f"{block}.norm1.weight", (width,), 0.1, centre=1.0)
            yield from _layer(f"{block}.qkv", joined, width, bias=False)
            yield from _layer(f"{block}.out", width, width, bias=False)
            yield Weight(f"{block}.norm2.weight", (width,), 0.1, centre=1.0)
            yield from _layer(f"{block}.up", 2 * self.hidden, width, bias=False)
            yield from _layer(f"{block}.down", width, self.hidden, bias=False)
        yield Weight("norm.weight", (width,), 0.1, centre=1.0)

    def inputs(self, rng: Generator, batch: int) -> np.ndarray:
        return rng.integers(self.classes, size=batch)


@dataclass(frozen=True)
class Adam:
    lr: float = 1e-3


@dataclass(frozen=True)
class Sgd:
    lr: float
    momentum: float = 0.0


@dataclass(frozen=True)
class Workload:
    """A model in training, and by how much opgraph must, and aims to, beat the fastest peer."""

    model: Model
    batch_size: int
    optimizer: Adam | Sgd | None
    must: float | None = None
    aim: float | None = None
    batches: int = 8  # how many different ones the steps rotate through
    bfloat16: bool = False  # for the products and a ResNet's images; all else stays float32

    @property
    def flops(self) -> int:
        return self.batch_size * self.model.flops()

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """Names and first values, made one at a time so that no process holds the model twice."""
        rng = np.random.default_rng(0)
        for weight in self.model.weights():
            values = _uniform(rng, weight.shape, weight.bound)
            values += weight.centre
            yield weight.name, values

    def batch(self, index: int, size: int | None = None) -> Batch:
        rng, size = np.random.default_rng([1, index]), size or self.batch_size
        x = self.model.inputs(rng, size)
        if not self.model.classes:
            return (x,)
        return x, rng.integers(self.model.classes, size=self.model.label_shape(size))


STANDARD = {
    "tiny": Workload(Mlp((64, 128)), 32, Adam(), must=4, aim=10),
    "mlp": Workload(Mlp((784, 512, 512)), 128, Adam(), must=1.5, aim=2.3),
    "cnn": Workload(Cnn(32, (3, 32, 64, 128)), 64, Adam(), must=1.3, aim=2.3),
    "transformer": Workload(Transformer(256, 4, 128), 8, Adam(), must=1.6, aim=2.5),
    # These batches touch 96% of the table's rows, so that the rows do not stay in cache.
    "bags": Workload(Bags(200_000, 64, 20, 128), 512, Sgd(1.0), must=3, aim=8, batches=64),
    # The gradients are small: at a usual rate, a wrong one would not show in the next loss.
    "gates": Workload(Gates(4096, 2048), 4096, Sgd(10.0), must=3, aim=8, batches=3),
    "lstm": Workload(Lstm(128, 256, 64), 32, Adam(), must=1),
    "resnet18": Workload(ResNet(64), 32, Sgd(1e-3, momentum=0.9), must=1),
}
# Sizes that fill no tile or vector.
ODD = {
    "mlp-odd": Workload(Mlp((777, 500, 300), classes=13), 100, Adam()),
    "cnn-odd": Workload(Cnn(28, (3, 24, 40, 72)), 50, Adam()),
    "transformer-odd": Workload(Transformer(200, 5, 100, classes=1001), 6, Adam()),
    "gates-odd": Workload(Gates(3001, 2002), 3001, Sgd(10.0), batches=3),
    "lstm-odd": Workload(Lstm(75, 190, 45), 27, Adam()),
}
# For a CPU that has instructions for bfloat16.
MIXED = {"transformer-amp": replace(STANDARD["transformer"], bfloat16=True, must=1.2, aim=None)}
GPT2_SMALL = Transformer(768, 12, 1024, depth=12, classes=50257, gpt2=True)
GPU_SMALL = STANDARD | {"physics": Workload(Burgers((2, 64, 64, 64, 64)), 4096, Adam())}
GPU_LARGE = {
    "gpt2": Workload(GPT2_SMALL, 8, Adam(1e-4), bfloat16=True),
    "resnet50": Workload(ResNet(224, 50), 128, Sgd(1e-3, momentum=0.9), batches=2, bfloat16=True),
    "decoding": Workload(Decoder(), 1, None, bfloat16=True),
}
GPU = GPU_SMALL | GPU_LARGE
GPU_MUST = dict.fromkeys(GPU, 1.0) | {"decoding": 2.0}
GPU_MUST |= dict.fromkeys(("tiny", "mlp", "bags", "gates", "physics"), 1.5)
WORKLOADS = GPU | ODD | MIXED
