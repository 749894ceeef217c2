"""The workloads in JAX: one jitted step with donated state, channels-last, and `lax.scan`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from jax import Array, lax
from workloads import Batch, Workload

VERSION = jax.__version__
Arrays = dict[str, Array]

jax.config.update("jax_platforms", "cuda" if workloads.on_gpu() else "cpu")
if workloads.on_gpu():
    jax.config.update("jax_default_matmul_precision", "float32")  # and not TF32
# Each step's loss is awaited, so handing the step to another thread only adds delay.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def _windows(x: Array, size: int, stride: int, padding: int, fill: float) -> list[Array]:
    """For each place in a window, what it holds in every window of the square images `x`."""
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)], constant_values=fill)
    spans = [slice(start, start + x.shape[1] - size + 1, stride) for start in range(size)]
    return [x[:, rows, columns] for rows in spans for columns in spans]


class Layers:
    """Layers that find their weights by name. Batch norm leaves its new statistics here."""

    def __init__(self, weights: Arrays, statistics: Arrays) -> None:
        self.weights, self.statistics = weights, dict(statistics)

    def linear(self, name: str, x: Array) -> Array:
        weight, bias = (
            self.weights[f"{name}.{part}"].astype(x.dtype) for part in ("weight", "bias")
        )
        return x @ weight + bias

    def conv(self, name: str, x: Array, stride: int = 1) -> Array:
        kernel = self.weights[f"{name}.weight"].astype(x.dtype)
        size = len(kernel)
        padding = [(size // 2, size // 2)] * 2
        if x.shape[1] // stride < size:  # XLA is far slower if the kernel exceeds the result.
            patches = jnp.concatenate(_windows(x, size, stride, size // 2, 0.0), -1)
            return patches @ kernel.reshape(-1, kernel.shape[-1])
        return lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    def _normalize(self, name: str, x: Array, mean: Array, variance: Array) -> Array:
        scale = lax.rsqrt(variance + 1e-5) * self.weights[f"{name}.weight"]
        return (x - mean) * scale + self.weights[f"{name}.bias"]

    def layer_norm(self, name: str, x: Array) -> Array:
        return self._normalize(name, x, x.mean(-1, keepdims=True), x.var(-1, keepdims=True))

    def conv_norm(self, name: str, x: Array, stride: int = 1) -> Array:
        dtype = x.dtype
        x, name = self.conv(f"{name}.conv", x, stride).astype(jnp.float32), f"{name}.norm"
        mean, variance, count = x.mean((0, 1, 2)), x.var((0, 1, 2)), x.size // x.shape[-1]
        found = jnp.stack([mean, variance * count / (count - 1)])
        self.statistics[name] = 0.9 * self.statistics[name] + 0.1 * found
        return self._normalize(name, x, mean, variance).astype(dtype)


def mlp(sizes: workloads.Mlp, net: Layers, x: Array) -> Array:
    *hidden, head = (f"layers.{index}" for index in range(len(sizes.layers())))
    for name in hidden:
        x = jax.nn.relu(net.linear(name, x))
    return net.linear(head, x)


def cnn(sizes: workloads.Cnn, net: Layers, x: Array) -> Array:
    for index in range(len(sizes.layers())):
        x = jax.nn.relu(net.conv(f"convs.{index}", x) + net.weights[f"convs.{index}.bias"])
        half = x.shape[1] // 2  # Windows that do not overlap pool fastest as a reshape.
        x = x[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, -1).max((2, 4))
    return net.linear("head", x.transpose(0, 3, 1, 2).reshape(len(x), -1))


def transformer(
    sizes: workloads.Transformer, net: Layers, ids: Array, dtype: Any = jnp.float32
) -> Array:
    def normed(name: str, x: Array) -> Array:
        return net.layer_norm(name, x).astype(dtype)

    flash = "cudnn" if workloads.on_gpu() and dtype == jnp.bfloat16 else None
    x = net.weights["tokens.weight"][ids] + net.weights["positions"]
    for block in (f"blocks.{index}" for index in range(sizes.depth)):
        qkv = net.linear(f"{block}.qkv", normed(f"{block}.norm1", x))
        parts = jnp.split(qkv.reshape(*ids.shape, 3 * sizes.heads, -1), 3, axis=2)
        mixed = jax.nn.dot_product_attention(*parts, is_causal=True, implementation=flash)
        x += net.linear(f"{block}.out", mixed.reshape(x.shape))
        raised = net.linear(f"{block}.up", normed(f"{block}.norm2", x))
        x += net.linear(f"{block}.down", jax.nn.gelu(raised) if sizes.gpt2 else jax.nn.glu(raised))
    x = normed("norm", x)
    logits = (
        x @ net.weights["tokens.weight"].astype(dtype).T if sizes.gpt2 else net.linear("head", x)
    )
    return logits.astype(jnp.float32)


def bags(sizes: workloads.Bags, net: Layers, means: Array) -> Array:
    """The layers after the table, which `_sparse_step` reads and updates."""
    return net.linear("head", jax.nn.relu(net.linear("hidden", means)))


def gates(sizes: workloads.Gates, net: Layers, x: Array) -> Array:
    gated = jax.nn.glu(x * net.weights["row_scale"][:, None] + net.weights["bias"])
    return jnp.mean(jnp.maximum(gated, net.weights["floor"]) ** 2)


def lstm(sizes: workloads.Lstm, net: Layers, x: Array) -> Array:
    def step(carry: tuple[Array, Array], projected: Array) -> tuple[tuple[Array, Array], None]:
        hidden, cell = carry
        mixed = projected + hidden @ net.weights["lstm.weight_hh_l0"]
        enter, keep, fresh, show = jnp.split(mixed, 4, -1)
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(enter) * jnp.tanh(fresh)
        return (jax.nn.sigmoid(show) * jnp.tanh(cell), cell), None

    bias = net.weights["lstm.bias_ih_l0"] + net.weights["lstm.bias_hh_l0"]
    zeros = jnp.zeros((x.shape[1], sizes.hidden))
    (last, _), _ = lax.scan(step, (zeros, zeros), x @ net.weights["lstm.weight_ih_l0"] + bias)
    return net.linear("head", last)


def resnet(sizes: workloads.ResNet, net: Layers, x: Array, dtype: Any = jnp.float32) -> Array:
    x = jax.nn.relu(net.conv_norm("stem", x.astype(dtype), 2))
    if workloads.on_gpu():
        padding = (0, 0), (1, 1), (1, 1), (0, 0)
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    else:  # The gradient of that max-pool is several times slower on a CPU.
        x = functools.reduce(jnp.maximum, _windows(x, 3, 2, 1, -jnp.inf))
    for index, (units, shortcut) in enumerate(sizes.blocks()):
        block = f"blocks.{index}"
        skipped = net.conv_norm(f"{block}.shortcut", x, shortcut.stride) if shortcut else x
        for at, unit in enumerate(units):
            x = net.conv_norm(f"{block}.units.{at}", jax.nn.relu(x) if at else x, unit.stride)
        x = jax.nn.relu(x + skipped)
    return net.linear("head", x.mean((1, 2))).astype(jnp.float32)


def burgers(sizes: workloads.Burgers, net: Layers, x: Array) -> Array:
    def solution(x: Array) -> tuple[Array, Array]:
        *hidden, head = (f"layers.{index}" for index in range(len(sizes.layers())))
        for name in hidden:
            x = jnp.tanh(net.linear(name, x))
        u = net.linear(head, x)[:, 0]
        return u.sum(), u

    def slopes(x: Array) -> tuple[Array, tuple[Array, ...]]:
        found, u = jax.grad(solution, has_aux=True)(x)
        return found[:, 0].sum(), (found[:, 0], found[:, 1], u)

    curves, (u_x, u_t, u) = jax.grad(slopes, has_aux=True)(x)
    residual = u_t + u * u_x - sizes.viscosity * curves[:, 0]
    mismatch = (u + jnp.sin(np.pi * x[:, 0])) * (x[:, 1] < sizes.start)
    return jnp.mean(residual**2 + mismatch**2)


def decoder(sizes: workloads.Decoder, net: Layers, ids: Array, dtype: Any) -> Array:
    """The caches and the count of steps are among the statistics."""

    def normed(name: str, x: Array) -> Array:
        x = x.astype(jnp.float32)
        return (x * lax.rsqrt(jnp.mean(x * x) + 1e-5) * weights[f"{name}.weight"]).astype(dtype)

    def turned(x: Array) -> Array:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(dtype)

    def cached(name: str, row: Array) -> Array:
        kept[name] = lax.dynamic_update_slice_in_dim(kept[name], row, place, 0)
        return kept[name]

    weights, kept, heads, groups = net.weights, net.statistics, sizes.heads, sizes.groups
    place, seen = kept["count"] % sizes.context, jnp.arange(sizes.context) <= kept["count"]
    x, (cos, sin) = weights["tokens.weight"][ids], jnp.asarray(sizes.rotations())[place]
    for block in (f"blocks.{index}" for index in range(sizes.depth)):
        qkv = normed(f"{block}.norm1", x) @ weights[f"{block}.qkv.weight"]
        qkv = qkv.reshape(1, -1, sizes.features)
        keys = cached(f"{block}.keys", turned(qkv[:, heads:-groups]))
        values = cached(f"{block}.values", qkv[:, -groups:])
        mixed = jax.nn.dot_product_attention(turned(qkv[:, :heads]), keys, values, mask=seen)
        x += mixed.reshape(x.shape) @ weights[f"{block}.out.weight"]
        gate, raised = jnp.split(normed(f"{block}.norm2", x) @ weights[f"{block}.up.weight"], 2, -1)
        x += (jax.nn.silu(gate) * raised) @ weights[f"{block}.down.weight"]
    kept["count"] += 1
    return (normed("norm", x) @ weights["tokens.weight"].T).astype(jnp.float32)


MODELS = {
    workloads.Mlp: mlp,
    workloads.Cnn: cnn,
    workloads.Transformer: transformer,
    workloads.Bags: bags,
    workloads.Gates: gates,
    workloads.Lstm: lstm,
    workloads.ResNet: resnet,
    workloads.Burgers: burgers,
    workloads.Decoder: decoder,
}
TABLES = ("tokens.weight", "positions", "table.weight")


def _loss(
    workload: Workload, weights: Arrays, statistics: Arrays, x: Array, labels: Array | None
) -> tuple[Array, Arrays]:
    sizes, net = workload.model, Layers(weights, statistics)
    out = MODELS[type(sizes)](sizes, net, x, *[jnp.bfloat16] * workload.bfloat16)
    if labels is not None:
        log_odds = jax.nn.log_softmax(out.reshape(-1, sizes.classes))
        out = -jnp.take_along_axis(log_odds, labels.reshape(-1, 1), -1).mean()
    return out, net.statistics


def _update(optimizer: workloads.Adam | workloads.Sgd, state: Any, gradients: Arrays) -> Any:
    weights, count = state["weights"], state["count"] + 1
    if isinstance(optimizer, workloads.Adam):
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["moments"][0], gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g**2, state["moments"][1], gradients)
        rate, scale = optimizer.lr / (1 - 0.9**count), lax.rsqrt(1 - 0.999**count)
        moves = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) * scale + 1e-8), first, second)
        moments = [first, second]
    elif momentum := optimizer.momentum:
        moves = jax.tree.map(lambda m, g: momentum * m + g, state["moments"][0], gradients)
        rate, moments = optimizer.lr, [moves]
    else:
        rate, moves, moments = optimizer.lr, gradients, []
    weights = jax.tree.map(lambda w, move: w - rate * move, weights, moves)
    return {**state, "weights": weights, "moments": moments, "count": count}


def _dense_step(workload: Workload, state: Any, x: Array, labels: Array | None = None) -> Any:
    (loss, statistics), gradients = jax.value_and_grad(_loss, 1, has_aux=True)(
        workload, state["weights"], state["statistics"], x, labels
    )
    return _update(workload.optimizer, {**state, "statistics": statistics}, gradients), loss


def _sparse_step(workload: Workload, state: Any, ids: Array, labels: Array) -> Any:
    """Plain SGD on the rows that were read: `jax.grad` of the table would be as large as it."""
    weights = dict(state["weights"])
    table = weights.pop("table.weight")
    (loss, _), (gradients, of_means) = jax.value_and_grad(_loss, (1, 3), has_aux=True)(
        workload, weights, {}, table[ids].mean(1), labels
    )
    state = _update(workload.optimizer, {**state, "weights": weights}, gradients)
    moves = of_means[:, None] * (-workload.optimizer.lr / ids.shape[1])
    state["weights"]["table.weight"] = table.at[ids].add(moves)
    return state, loss


def _own(values: np.ndarray) -> Array:
    """A copy in JAX's own memory, which can be donated. Unlike `jnp.array`, it compiles nothing."""
    return jax.device_put(values, may_alias=False).block_until_ready()


def _first_weights(workload: Workload) -> tuple[Arrays, Arrays]:
    weights, statistics = {}, {}
    for name, values in workload.weights():
        if values.ndim == 4:
            values = values.transpose(2, 3, 1, 0)
        elif name not in TABLES:
            values = values.T
        weights[name] = _own(np.ascontiguousarray(values))
        if name.endswith(".norm.bias"):
            running = np.stack([np.zeros_like(values), np.ones_like(values)])
            statistics[name.removesuffix(".bias")] = _own(running)
    return weights, statistics


def _first_state(workload: Workload) -> Any:
    (weights, statistics), optimizer = _first_weights(workload), workload.optimizer
    kept = 2 if isinstance(optimizer, workloads.Adam) else int(optimizer.momentum > 0)
    moments = [
        {name: _own(np.zeros(w.shape, w.dtype)) for name, w in weights.items()} for _ in range(kept)
    ]
    count = _own(np.zeros((), np.float32))
    return {"weights": weights, "statistics": statistics, "moments": moments, "count": count}


def prepare(batch: Batch) -> list[Array]:
    return [_own(x.transpose(0, 2, 3, 1).copy() if x.ndim == 4 else x) for x in batch]


def _decoding_step(workload: Workload) -> Callable[[list[Array]], float]:
    sizes, jitted = workload.model, jax.jit(functools.partial(_loss, workload), donate_argnums=1)
    weights = {name: x.astype(jnp.bfloat16) for name, x in _first_weights(workload)[0].items()}
    kept = {"count": jnp.zeros((), jnp.int32)} | {
        f"blocks.{index}.{name}": jnp.zeros(
            (sizes.context, sizes.groups, sizes.features), "bfloat16"
        )
        for index in range(sizes.depth)
        for name in ("keys", "values")
    }

    def step(batch: list[Array]) -> float:
        nonlocal kept
        loss, kept = jitted(weights, kept, *batch)
        return float(loss)

    return step


def training_step(workload: Workload) -> Callable[[list[Array]], float]:
    if not workload.optimizer:
        return _decoding_step(workload)
    advance = _sparse_step if isinstance(workload.model, workloads.Bags) else _dense_step
    jitted = jax.jit(functools.partial(advance, workload), donate_argnums=0)
    state = _first_state(workload)

    def step(batch: list[Array]) -> float:
        nonlocal state
        state, loss = jitted(state, *batch)
        return float(loss)

    return step


def matrix_product(a: np.ndarray, b: np.ndarray) -> Callable[[], object]:
    left, right = _own(a), _own(b)
    return lambda: (left @ right).block_until_ready()
