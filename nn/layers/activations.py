"""Activations that have weights."""

from __future__ import annotations

from ... import ops
from ...framework import Variable
from ...framework.declare import create_parameter
from ...framework.types.dtypes import DTypeLike
from ..arguments import count, number
from .module import Module


class PReLU(Module):
    """A leaky ReLU that learns its slope: one for all channels, or one for each."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, dtype: DTypeLike | None = None
    ) -> None:
        self.num_parameters = count(num_parameters, "num_parameters")
        self.init = number(init, "init")
        self.weight = create_parameter([self.num_parameters], dtype, initializer=self.init)

    def forward(self, x: Variable) -> Variable:
        return ops.prelu(x, self.weight)
