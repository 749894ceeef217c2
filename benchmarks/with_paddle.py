"""The workloads as Paddle's static programs."""

from __future__ import annotations

import os
from collections.abc import Callable

import numpy as np
import paddle
import workloads
from paddle import Tensor
from paddle.nn import functional
from workloads import Batch, Workload

VERSION = paddle.__version__
Feed = dict[str, np.ndarray]
TABLES = ("tokens.weight", "positions", "table.weight")

paddle.enable_static()
paddle.set_device("cpu")
# Paddle's BLAS takes one thread unless it is told otherwise.
paddle.base.core.set_num_threads(len(os.sched_getaffinity(0)))


def _transposed(name: str, rank: int) -> bool:
    """Paddle's linear weights are [inputs, outputs]."""
    return rank == 2 and name not in TABLES and not name.startswith("lstm.")


class Layers:
    """Layers that make their parameters at first use, and keep them by name."""

    def __init__(self, sizes: workloads.Model) -> None:
        self.shapes = {
            name: shape[::-1] if _transposed(name, len(shape)) else shape
            for name, shape, _, _ in sizes.weights()
        }
        self.weights: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.weights:
            zeros = paddle.nn.initializer.Constant(0.0)
            self.weights[name] = paddle.create_parameter(
                list(self.shapes[name]), "float32", default_initializer=zeros
            )
        return self.weights[name]

    def adopt(self, name: str, layer: paddle.nn.Layer) -> paddle.nn.Layer:
        self.weights.update(layer.named_parameters(name, remove_duplicate=False))
        return layer

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self[f"{name}.weight"], self[f"{name}.bias"])

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1], self[f"{name}.weight"], self[f"{name}.bias"])

    def conv_norm(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        kernel = self[f"{name}.conv.weight"]
        norm = self.adopt(f"{name}.norm", paddle.nn.BatchNorm2D(kernel.shape[0]))
        return norm(functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2))


def mlp(sizes: workloads.Mlp, net: Layers, x: Tensor) -> Tensor:
    *hidden, head = (f"layers.{index}" for index in range(len(sizes.layers())))
    for name in hidden:
        x = functional.relu(net.linear(name, x))
    return net.linear(head, x)


def cnn(sizes: workloads.Cnn, net: Layers, x: Tensor) -> Tensor:
    for name in (f"convs.{index}" for index in range(len(sizes.layers()))):
        x = functional.conv2d(x, net[f"{name}.weight"], net[f"{name}.bias"], padding=1)
        x = functional.max_pool2d(functional.relu(x), 2)
    return net.linear("head", x.flatten(1))


def transformer(sizes: workloads.Transformer, net: Layers, ids: Tensor) -> Tensor:
    x = functional.embedding(ids, net["tokens.weight"]) + net["positions"]
    mask = paddle.triu(paddle.full([sizes.length, sizes.length], -1e30), 1)
    for block in (f"blocks.{index}" for index in range(sizes.depth)):
        qkv = net.linear(f"{block}.qkv", net.layer_norm(f"{block}.norm1", x))
        heads = qkv.reshape([*ids.shape, 3 * sizes.heads, -1]).transpose([0, 2, 1, 3])
        query, key, value = paddle.split(heads, 3, 1)
        scores = paddle.matmul(query * query.shape[-1] ** -0.5, key, transpose_y=True)
        mixed = paddle.matmul(functional.softmax(scores + mask), value)
        x = x + net.linear(f"{block}.out", mixed.transpose([0, 2, 1, 3]).flatten(2))
        gated = functional.glu(net.linear(f"{block}.up", net.layer_norm(f"{block}.norm2", x)))
        x = x + net.linear(f"{block}.down", gated)
    return net.linear("head", net.layer_norm("norm", x))


def bags(sizes: workloads.Bags, net: Layers, ids: Tensor) -> Tensor:
    # Paddle 3.3 takes `sparse`, but a static program's gradient is dense all the same.
    means = functional.embedding(ids, net["table.weight"], sparse=True).mean(1)
    return net.linear("head", functional.relu(net.linear("hidden", means)))


def gates(sizes: workloads.Gates, net: Layers, x: Tensor) -> Tensor:
    gated = functional.glu(x * net["row_scale"].unsqueeze(1) + net["bias"])
    # Paddle's mean of all the elements at once is right to only three digits.
    return paddle.maximum(gated, net["floor"]).square().mean(1).mean()


def lstm(sizes: workloads.Lstm, net: Layers, x: Tensor) -> Tensor:
    layer = net.adopt("lstm", paddle.nn.LSTM(sizes.features, sizes.hidden, time_major=True))
    _, (last, _) = layer(x)
    return net.linear("head", last.squeeze(0))


def resnet(sizes: workloads.ResNet, net: Layers, x: Tensor) -> Tensor:
    x = functional.max_pool2d(functional.relu(net.conv_norm("stem", x, 2)), 3, 2, 1)
    for index, (units, shortcut) in enumerate(sizes.blocks()):
        block = f"blocks.{index}"
        skipped = net.conv_norm(f"{block}.shortcut", x, shortcut.stride) if shortcut else x
        for at, unit in enumerate(units):
            x = net.conv_norm(f"{block}.units.{at}", functional.relu(x) if at else x, unit.stride)
        x = functional.relu(x + skipped)
    return net.linear("head", x.mean([2, 3]))


MODELS = {
    workloads.Mlp: mlp,
    workloads.Cnn: cnn,
    workloads.Transformer: transformer,
    workloads.Bags: bags,
    workloads.Gates: gates,
    workloads.Lstm: lstm,
    workloads.ResNet: resnet,
}


def _optimizer(workload: Workload) -> paddle.optimizer.Optimizer:
    match workload.optimizer:
        case workloads.Adam(lr):
            return paddle.optimizer.Adam(lr)
        case workloads.Sgd(lr, momentum):
            return paddle.optimizer.Momentum(lr, momentum) if momentum else paddle.optimizer.SGD(lr)


def prepare(batch: Batch) -> Feed:
    return dict(zip(("x", "y"), batch, strict=False))


def training_step(workload: Workload) -> Callable[[Feed], float]:
    sizes, program, startup = workload.model, paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(program, startup):
        x, *labels = (
            paddle.static.data(name, values.shape, values.dtype)
            for name, values in prepare(workload.batch(0)).items()
        )
        net = Layers(sizes)
        loss = MODELS[type(sizes)](sizes, net, x)
        if labels:
            loss = functional.cross_entropy(loss.flatten(0, -2), labels[0].flatten())
        _optimizer(workload).minimize(loss)
    exe = paddle.static.Executor(paddle.CPUPlace())
    exe.run(startup)
    for name, values in workload.weights():
        stored = paddle.static.global_scope().find_var(net.weights[name].name).get_tensor()
        stored.set(values.T.copy() if _transposed(name, values.ndim) else values, exe.place)
    return lambda feed: float(exe.run(program, feed, [loss])[0])
