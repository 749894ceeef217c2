"""Time Jacobians, per-sample gradients and a Gaussian process, beside jitted JAX and torch.func.

Each problem is written once, for a module with NumPy's names, and all three must agree on it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # `python -P` leaves that folder out.

from worker import in_turns

import opgraph as og

jax.config.update("jax_enable_x64", True)
RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Kit:
    """What differs between the frameworks. Derivatives are for a function's first argument."""

    math: Any
    vmap: Callable[..., Any]
    grad: Callable[..., Any]
    value_and_grad: Callable[..., Any]
    jacobian: Callable[..., Any]
    hessian: Callable[..., Any]
    log_softmax: Callable[[Any], Any]
    cholesky_solve: Callable[[Any, Any], Any]
    prepare: Callable[[Callable[..., Any], Sequence[Any]], Callable[[], Any]]


def _by_opgraph(derive: Callable[..., Any]) -> Callable[..., Any]:
    return lambda f: lambda x, *rest: derive(f(x, *rest), x)


def _jitted(f: Callable[..., Any], arrays: Sequence[Any]) -> Callable[[], Any]:
    f, arrays = jax.jit(f), jax.device_put(arrays)
    return lambda: jax.block_until_ready(f(*arrays))


def _eager(f: Callable[..., Any], arrays: Sequence[Any]) -> Callable[[], Any]:
    tensors = jax.tree.map(torch.from_numpy, arrays)
    return lambda: f(*tensors)


def _traced(f: Callable[..., Any], arrays: Sequence[Any]) -> Callable[[], Any]:
    f = og.function(f)
    return lambda: f(*arrays)


KITS = {
    "opgraph": Kit(
        og,
        og.vmap,
        _by_opgraph(og.gradients),
        _by_opgraph(lambda y, x: (y, *og.gradients(y, x))),
        _by_opgraph(og.jacobian),
        _by_opgraph(og.hessian),
        og.log_softmax,
        og.linalg.cholesky_solve,
        _traced,
    ),
    "JAX": Kit(
        jax.numpy,
        jax.vmap,
        jax.grad,
        jax.value_and_grad,
        jax.jacfwd,
        jax.hessian,
        jax.nn.log_softmax,
        lambda b, factor: jax.scipy.linalg.cho_solve((factor, True), b),
        _jitted,
    ),
    "torch.func": Kit(
        torch,
        torch.func.vmap,
        torch.func.grad,
        lambda f: lambda *xs: torch.func.grad_and_value(f)(*xs)[::-1],
        torch.func.jacrev,
        torch.func.hessian,
        lambda x: torch.log_softmax(x, -1),
        torch.cholesky_solve,
        _eager,
    ),
}


def layers(*widths: int) -> list[np.ndarray]:
    shapes = [s for m, n in pairwise(widths) for s in ((m, n), (n,))]
    return [(RANDOM.normal(size=s) / s[0] ** 0.5).astype("float32") for s in shapes]


def mlp(kit: Kit, weights: Sequence[Any], x: Any) -> Any:
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = kit.math.tanh(x @ weight + bias)
    return x @ weights[-2] + weights[-1]


def per_sample(kit: Kit, weights: Any, xs: Any, labels: Any) -> Any:
    def loss(weights: Any, x: Any, label: Any) -> Any:
        return -kit.math.sum(kit.log_softmax(mlp(kit, weights, x)) * label)

    return kit.vmap(kit.grad(loss), (None, 0, 0))(weights, xs, labels)


def hessian_of_a_network(kit: Kit, x: Any, weights: Any) -> Any:
    return kit.hessian(lambda x: kit.math.sum(mlp(kit, weights, x) ** 2))(x)


def hessian_of_rosenbrock(kit: Kit, x: Any) -> Any:
    def valley(x: Any) -> Any:
        return kit.math.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return kit.hessian(valley)(x)


def jacobian(kit: Kit, x: Any, weights: Any) -> Any:
    return kit.jacobian(lambda x: mlp(kit, weights, x))(x)


def gaussian_process(kit: Kit, logs: Any, x: Any, y: Any) -> Any:
    """The negative log likelihood, with a squared exponential kernel."""
    m = kit.math

    def loss(logs: Any) -> Any:
        scale, length, noise = m.exp(logs[0]), m.exp(logs[1]), m.exp(logs[2])
        distances = m.sum((x[:, None] - x[None]) ** 2, -1)
        kernel = scale * m.exp(-0.5 * distances / length**2) + noise * m.eye(
            y.shape[0], dtype=y.dtype
        )
        factor = m.linalg.cholesky(kernel)
        return m.sum(y * kit.cholesky_solve(y, factor)) / 2 + m.sum(m.log(m.diagonal(factor)))

    return kit.value_and_grad(loss)(logs)


def normal(*shape: int, dtype: str = "float32") -> np.ndarray:
    return RANDOM.normal(size=shape).astype(dtype)


LABELS = np.eye(10, dtype="float32")[RANDOM.integers(10, size=64)]
PROBLEMS = {
    "per-sample gradients, MLP 64-128-10, batch 64": (
        per_sample,
        [layers(64, 128, 10), normal(64, 64), LABELS],
    ),
    "Hessian of an MLP 200-200-10": (hessian_of_a_network, [normal(200), layers(200, 200, 10)]),
    "Hessian of Rosenbrock's function, 200 inputs": (hessian_of_rosenbrock, [normal(200)]),
    "Jacobian of an MLP 64-64-64-64": (jacobian, [normal(64), layers(64, 64, 64, 64)]),
    "Gaussian process, 500 points, float64": (
        gaussian_process,
        [np.array([0.1, 0.2, -2]), *(normal(500, n, dtype="float64") for n in (3, 1))],
    ),
}


def main() -> None:
    print(f"| a call, in ms | {' | '.join(KITS)} | faster peer / ours |\n|---|--:|--:|--:|--:|")
    for name, (problem, arrays) in PROBLEMS.items():
        calls = [
            kit.prepare(lambda *xs, kit=kit, f=problem: f(kit, *xs), arrays)
            for kit in KITS.values()
        ]
        ours, *theirs = (jax.tree.leaves(call()) for call in calls)
        for found, *others in zip(ours, *theirs, strict=True):
            for other in others:
                np.testing.assert_allclose(found, other, 1e-4, 1e-5 * abs(found).max())
        times = in_turns(calls)
        cells = " | ".join(f"{1e3 * seconds:.3g}" for seconds in times)
        print(f"| {name} | {cells} | {min(times[1:]) / times[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
