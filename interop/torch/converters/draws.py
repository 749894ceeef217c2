"""Dropout and random draws: PyTorch's distributions, from our generator."""

from __future__ import annotations

from typing import Any

from .... import ops
from ....framework import Variable
from ..table import Result, convert_each, converts


@converts("dropout")
def dropout(x: Variable, p: float, training: bool) -> Variable:
    return ops.dropout(x, p) if training and p else x


@converts("feature_dropout")
def feature_dropout(x: Variable, p: float, training: bool) -> Variable:
    if not (training and p):
        return x
    return x * ops.dropout(ops.ones([*x.shape[:2], *[1] * (x.ndim - 2)], x.dtype), p)


@converts("bernoulli")
def bernoulli(x: Variable, p: Any = None) -> Variable:
    return ops.stop_gradient(ops.rand(x.shape) < (x if p is None else p))


@converts("randint.default", "randint.low", "randint.generator", "randint.low_generator")
def randint(*arguments: Any, result: Result) -> Variable:
    *_, low, high, shape = 0, *arguments
    return ops.randint(low, high, shape, result.dtype)


convert_each(
    {
        "rand": lambda shape, *, result: ops.rand(shape, result.dtype),
        "randn": lambda shape, *, result: ops.randn(shape, result.dtype),
        "rand_like": lambda x, *, result: ops.rand(x.shape, result.dtype),
        "randn_like": lambda x, *, result: ops.randn(x.shape, result.dtype),
        "randint_like.default randint_like.low_dtype": lambda x, *bounds, result: randint(
            *bounds, x.shape, result=result
        ),
        "randperm": lambda n, *, result: ops.randperm(n, result.dtype),
        "uniform": lambda x, low, high: ops.uniform(x.shape, low, high, x.dtype),
        "normal_ normal_functional": lambda x, mean, std: ops.normal(mean, std, x.shape, x.dtype),
        "multinomial": ops.multinomial,
    }
)
