"""The workloads in opgraph."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import workloads
from workloads import WORKLOADS, Batch, Workload

import opgraph as og
from opgraph import Variable, nn

Feed = dict[str, np.ndarray]
VERSION = og.__version__


class Mlp(nn.Module):
    def __init__(self, sizes: workloads.Mlp) -> None:
        self.x = og.data("x", ["batch", sizes.widths[0]])
        self.layers = nn.ModuleList([nn.Linear(*layer) for layer in sizes.layers()])

    def forward(self, x: Variable) -> Variable:
        *hidden, head = self.layers
        for layer in hidden:
            x = og.relu(layer(x))
        return head(x)


class Cnn(nn.Module):
    def __init__(self, sizes: workloads.Cnn) -> None:
        self.x = og.data("x", ["batch", sizes.channels[0], sizes.side, sizes.side])
        self.convs = nn.ModuleList([nn.Conv2d(*layer, 3, padding=1) for layer in sizes.layers()])
        self.head = nn.Linear(sizes.features, sizes.classes)

    def forward(self, x: Variable) -> Variable:
        for conv in self.convs:
            x = og.max_pool2d(og.relu(conv(x)), 2)
        return self.head(og.flatten(x, 1))


class TransformerBlock(nn.Module):
    def __init__(self, sizes: workloads.Transformer) -> None:
        width, self.heads, self.gpt2 = sizes.width, sizes.heads, sizes.gpt2
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(sizes.hidden, width)

    def forward(self, x: Variable) -> Variable:
        query, key, value = (
            og.transpose(og.unflatten(part, -1, [self.heads, -1]), [0, 2, 1, 3])
            for part in og.chunk(self.qkv(self.norm1(x)), 3, -1)
        )
        mixed = og.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(og.flatten(og.transpose(mixed, [0, 2, 1, 3]), 2))
        raised = self.up(self.norm2(x))
        return x + self.down(og.gelu(raised, approximate="tanh") if self.gpt2 else og.glu(raised))


class Transformer(nn.Module):
    def __init__(self, sizes: workloads.Transformer) -> None:
        self.x = og.data("x", ["batch", sizes.length], "int64")
        self.tokens = nn.Embedding(sizes.classes, sizes.width)
        self.positions = og.create_parameter([sizes.length, sizes.width])
        self.blocks = nn.Sequential(*(TransformerBlock(sizes) for _ in range(sizes.depth)))
        self.norm = nn.LayerNorm(sizes.width)
        self.head = None if sizes.gpt2 else nn.Linear(sizes.width, sizes.classes)

    def forward(self, x: Variable) -> Variable:
        x = self.norm(self.blocks(self.tokens(x) + self.positions))
        return og.linear(x, self.tokens.weight) if self.head is None else self.head(x)


class Bags(nn.Module):
    def __init__(self, sizes: workloads.Bags) -> None:
        self.x = og.data("x", ["batch", sizes.bag], "int64")
        self.table = nn.EmbeddingBag(sizes.rows, sizes.width, mode="mean")
        self.hidden = nn.Linear(sizes.width, sizes.hidden)
        self.head = nn.Linear(sizes.hidden, sizes.classes)

    def forward(self, x: Variable) -> Variable:
        return self.head(og.relu(self.hidden(self.table(x))))


class Gates(nn.Module):
    def __init__(self, sizes: workloads.Gates) -> None:
        self.x = og.data("x", [sizes.rows, sizes.columns])  # Each row has a parameter of its own.
        self.row_scale = og.create_parameter([sizes.rows])
        self.bias = og.create_parameter([sizes.columns])
        self.floor = og.create_parameter([sizes.columns // 2])

    def forward(self, x: Variable) -> Variable:
        gated = og.glu(og.elementwise_mul(x, self.row_scale, axis=0) + self.bias)
        return og.mean(og.maximum(gated, self.floor) ** 2)


class Lstm(nn.Module):
    def __init__(self, sizes: workloads.Lstm) -> None:
        self.x = og.data("x", [sizes.length, "batch", sizes.features])
        self.lstm = nn.LSTM(sizes.features, sizes.hidden)
        self.head = nn.Linear(sizes.hidden, sizes.classes)

    def forward(self, x: Variable) -> Variable:
        _, (last, _) = self.lstm(x)
        return self.head(last[0])


class ConvNorm(nn.Module):
    """It gives the dtype that it gets, as it does under PyTorch's autocast."""

    def __init__(self, unit: workloads.Unit) -> None:
        self.conv = nn.Conv2d(*unit, unit.kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(unit.outputs)

    def forward(self, x: Variable) -> Variable:
        return og.cast(self.norm(self.conv(og.cast(x, "float32"))), x.dtype)


class ResidualBlock(nn.Module):
    def __init__(self, units: list[workloads.Unit], shortcut: workloads.Unit | None) -> None:
        self.units = nn.ModuleList([*map(ConvNorm, units)])
        self.shortcut = ConvNorm(shortcut) if shortcut else nn.Identity()

    def forward(self, x: Variable) -> Variable:
        first, *others = self.units
        y = first(x)
        for unit in others:
            y = unit(og.relu(y))
        return og.relu(y + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, sizes: workloads.ResNet) -> None:
        self.x = og.data("x", ["batch", 3, sizes.side, sizes.side])
        self.stem = ConvNorm(sizes.stem)
        self.blocks = nn.Sequential(*(ResidualBlock(*block) for block in sizes.blocks()))
        self.head = nn.Linear(sizes.features, sizes.classes)

    def forward(self, x: Variable) -> Variable:
        x = self.blocks(og.max_pool2d(og.relu(self.stem(x)), 3, 2, 1))
        return self.head(og.mean(og.cast(x, "float32"), [2, 3]))


class Burgers(Mlp):
    def forward(self, x: Variable) -> Variable:
        *hidden, head = self.layers
        u = x
        for layer in hidden:
            u = og.tanh(layer(u))
        u = head(u)[:, 0]
        (slopes,) = og.gradients([og.sum(u)], [x])
        (curves,) = og.gradients([og.sum(slopes[:, 0])], [x])
        residual = slopes[:, 1] + u * slopes[:, 0] - workloads.Burgers.viscosity * curves[:, 0]
        mismatch = (u + og.sin(np.pi * x[:, 0])) * (x[:, 1] < workloads.Burgers.start)
        return og.mean(residual**2 + mismatch**2)


class DecoderBlock(nn.Module):
    def __init__(self, sizes: workloads.Decoder) -> None:
        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, dtype="bfloat16")

        width, self.sizes = sizes.width, sizes
        self.norm1, self.norm2 = (nn.RMSNorm(width, 1e-5, dtype="bfloat16") for _ in range(2))
        self.qkv = linear(width, (sizes.heads + 2 * sizes.groups) * sizes.features)
        self.out = linear(width, width)
        self.up, self.down = linear(width, 2 * sizes.hidden), linear(sizes.hidden, width)

    def _cached(self, row: Variable, place: Variable) -> Variable:
        shape = self.sizes.groups, self.sizes.context, self.sizes.features
        cache = og.create_global_var(shape, 0, row.dtype, update_in_test=True)
        return og.assign(cache, og.scatter(cache, 1, og.expand(place, row.shape), row))

    def forward(self, x: Variable, place: Variable, turn: Variable, seen: Variable) -> Variable:
        def turned(x: Variable) -> Variable:
            (a, b), (cos, sin) = og.chunk(og.cast(x, "float32"), 2, -1), (turn[0], turn[1])
            return og.cast(og.concat([a * cos - b * sin, b * cos + a * sin], -1), x.dtype)

        heads, groups = self.sizes.heads, self.sizes.groups
        qkv = og.reshape(self.qkv(self.norm1(x)), [-1, 1, self.sizes.features])
        keys = self._cached(turned(qkv[heads:-groups]), place)
        values = self._cached(qkv[-groups:], place)
        query = turned(qkv[:heads])
        mixed = og.scaled_dot_product_attention(query, keys, values, seen, enable_gqa=True)
        x = x + self.out(og.reshape(mixed, x.shape))
        gate, raised = og.chunk(self.up(self.norm2(x)), 2, -1)
        return x + self.down(og.silu(gate) * raised)


class Decoder(nn.Module):
    def __init__(self, sizes: workloads.Decoder) -> None:
        self.x, self.sizes = og.data("x", [1], "int64"), sizes
        self.tokens = nn.Embedding(sizes.classes, sizes.width, dtype="bfloat16")
        self.blocks = nn.ModuleList([DecoderBlock(sizes) for _ in range(sizes.depth)])
        self.norm = nn.RMSNorm(sizes.width, 1e-5, dtype="bfloat16")

    def forward(self, x: Variable) -> Variable:
        count = og.create_global_var([], 0, "int64", update_in_test=True)
        og.assign(count, count + 1)
        place, seen = count % self.sizes.context, og.arange(self.sizes.context) <= count
        x, turn = self.tokens(x), og.constant(self.sizes.rotations())[place]
        for block in self.blocks:
            x = block(x, place, turn, seen)
        return og.cast(og.linear(self.norm(x), self.tokens.weight), "float32")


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


def training_program(workload: Workload) -> tuple[og.Program, Variable]:
    """The program of one step, holding the workload's first weights, and its loss."""
    program = og.Program()
    with og.program_guard(program):
        model = MODELS[type(workload.model)](workload.model)
        rounds = workload.bfloat16 and model.x.dtype == "float32"
        loss = model(og.cast(model.x, "bfloat16") if rounds else model.x)
        if workload.model.classes:
            labels = og.data("y", loss.shape[:-1], "int64")
            loss = og.cross_entropy(og.flatten(loss, 0, -2), og.flatten(labels))
        match workload.optimizer:
            case workloads.Adam(lr):
                og.optimizer.Adam(lr).minimize(loss.named("loss"))
            case workloads.Sgd(lr, momentum):
                og.optimizer.SGD(lr, momentum).minimize(loss.named("loss"))
    parameters = dict(model.named_parameters())
    for name, values in workload.weights():
        program.scope[parameters[name]] = values.astype(parameters[name].dtype, copy=False)
    return og.amp(program) if workload.bfloat16 else program, loss


def prepare(batch: Batch) -> Feed:
    if workloads.on_gpu():
        import cupy

        batch = tuple(map(cupy.asarray, batch))
    return dict(zip(("x", "y"), batch, strict=False))


def build(name: str) -> tuple[og.Program, Variable, list[Feed]]:
    """A workload's program, loss and feeds, for use with a profiler."""
    workload = WORKLOADS[name]
    feeds = [prepare(workload.batch(index)) for index in range(workload.batches)]
    return *training_program(workload), feeds


def training_step(workload: Workload) -> Callable[[Feed], float]:
    program, loss = training_program(workload)
    exe = og.Executor(og.CUDAPlace(0) if workloads.on_gpu() else og.CPUPlace())
    return lambda feed: float(exe.run(program, feed, [loss])[0])


def matrix_product(a: np.ndarray, b: np.ndarray) -> Callable[[], object]:
    program, exe = og.Program(), og.Executor()
    with og.program_guard(program):
        product = og.data("a", a.shape) @ og.data("b", b.shape)
    return lambda: exe.run(program, {"a": a, "b": b}, [product])
