"""The dense layer, and the weights that it and the convolutions start from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy.typing as npt

from ... import ops
from ...framework import Parameter, Variable
from ...framework.declare import Initializer, create_parameter
from ...framework.types.dtypes import DTypeLike
from ..arguments import count
from ..initializer import Uniform
from .module import Module

FirstValue: TypeAlias = "Initializer | npt.ArrayLike | None"


def scaled_parameter(
    shape: Sequence[int], fan_in: int, dtype: DTypeLike | None, initializer: FirstValue = None
) -> Parameter:
    """A parameter that by default is uniform within `1 / sqrt(fan_in)` of 0."""
    bound = 1 / math.sqrt(fan_in)
    chosen = Uniform(-bound, bound) if initializer is None else initializer
    return create_parameter(shape, dtype, initializer=chosen)


def weight_and_bias(
    shape: Sequence[int], biases: int, dtype: DTypeLike | None, *initializers: FirstValue
) -> tuple[Parameter, Parameter | None]:
    """A weight of `shape`, and a vector of `biases` elements unless that is 0."""
    fan_in = math.prod(shape[1:])
    weight = scaled_parameter(shape, fan_in, dtype, initializers[0])
    return weight, scaled_parameter([biases], fan_in, dtype, initializers[1]) if biases else None


class Linear(Module):
    """`x @ weight.T + bias`, with a weight of `[out_features, in_features]`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
        weight_initializer: FirstValue = None,
        bias_initializer: FirstValue = None,
    ) -> None:
        self.in_features = count(in_features, "in_features")
        self.out_features = count(out_features, "out_features")
        shape, biases = (self.out_features, self.in_features), self.out_features if bias else 0
        initializers = weight_initializer, bias_initializer
        self.weight, self.bias = weight_and_bias(shape, biases, dtype, *initializers)

    def forward(self, x: Variable) -> Variable:
        return ops.linear(x, self.weight, self.bias)
