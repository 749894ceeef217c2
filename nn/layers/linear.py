"""The dense layer, and the weights that it and the convolutions start from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy.typing as npt

from ... import ops
from ...framework.declare import Initializer, create_parameter
from ...framework.types.dtypes import DTypeLike
from ...framework.variable import Parameter, Variable
from ..arguments import count
from ..initializer import Uniform
from .module import Module

__all__ = ["Linear"]

FirstValue: TypeAlias = "Initializer | npt.ArrayLike | None"


def scaled_parameter(
    shape: Sequence[int], fan_in: int, dtype: DTypeLike | None, initializer: FirstValue = None
) -> Parameter:
    """A parameter that by default is uniform within `1 / sqrt(fan_in)` of 0."""
    bound = 1 / math.sqrt(fan_in)
    chosen = Uniform(-bound, bound) if initializer is None else initializer
    return create_parameter(shape, dtype, initializer=chosen)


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
        shape = (self.out_features, self.in_features)
        self.weight = scaled_parameter(shape, in_features, dtype, weight_initializer)
        self.bias = (
            scaled_parameter(shape[:1], in_features, dtype, bias_initializer) if bias else None
        )

    def forward(self, x: Variable) -> Variable:
        return ops.linear(x, self.weight, self.bias)
