"""Dropout and random draws: PyTorch's distributions, from our generator."""

from __future__ import annotations

import math
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.types.dtypes import FLOAT64
from ..table import Result, convert_each, converts


@converts("dropout")
def dropout(x: Variable, p: float, training: bool) -> Variable:
    return ops.dropout(x, p) if training and p else x


@converts("native_dropout")
def native_dropout(x: Variable, p: float, training: bool | None) -> tuple[Variable, Variable]:
    factors = dropout(ops.ones_like(x), p, training is not False)
    return x * factors, factors != 0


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


@converts("randint_like.default", "randint_like.low_dtype")
def randint_like(x: Variable, *bounds: Any, result: Result) -> Variable:
    return randint(*bounds, x.shape, result=result)


@converts("normal")
def normal(mean: Any, std: Any, shape: Any = None, *, result: Result) -> Variable:
    return ops.normal(mean, std, shape, result.dtype)


@converts("geometric")
def geometric(x: Variable, p: float) -> Variable:
    """The number of trials up to the first success."""
    return ops.floor(ops.log1p(-ops.rand(x.shape, FLOAT64)) / math.log1p(-p)) + 1


@converts("rrelu")
def rrelu(x: Variable, low: float, high: float, training: bool) -> Variable:
    if not training:
        return ops.leaky_relu(x, (low + high) / 2)
    return x * ops.where(x <= 0, ops.uniform(x.shape, low, high, x.dtype), 1)


convert_each(
    {
        "rand": lambda shape, *, result: ops.rand(shape, result.dtype),
        "randn": lambda shape, *, result: ops.randn(shape, result.dtype),
        "rand_like": lambda x, *, result: ops.rand(x.shape, result.dtype),
        "randn_like": lambda x, *, result: ops.randn(x.shape, result.dtype),
        "randperm": lambda n, *, result: ops.randperm(n, result.dtype),
        "uniform": lambda x, low, high: ops.uniform(x.shape, low, high, x.dtype),
        "normal_ normal_functional": lambda x, mean, std: ops.normal(mean, std, x.shape, x.dtype),
        "multinomial": ops.multinomial,
    }
)
