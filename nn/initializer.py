"""Initializers: callables `(shape, dtype)` that build the ops for a first value."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .. import ops
from ..framework import Variable
from ..framework.errors import ArgumentError, ShapeError
from ..framework.hints.calls import Checked
from ..framework.types.dims import Shape, format_shape
from ..framework.types.dtypes import FLOAT64, DType
from .arguments import number, one_of

__all__ = [
    "Constant",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
]


def __dir__() -> list[str]:
    return __all__


_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


@dataclass(frozen=True)
class Constant(metaclass=Checked):
    """`value` in every element."""

    value: float = 0.0

    def __call__(self, shape: Shape, dtype: DType) -> Variable:
        return ops.full(shape, self.value, dtype)


@dataclass(frozen=True)
class Uniform(metaclass=Checked):
    """Uniform draws from `a` to `b`."""

    a: float = 0.0
    b: float = 1.0

    def __post_init__(self) -> None:
        number(self.b, "the upper bound b", number(self.a, "the lower bound a"))

    def __call__(self, shape: Shape, dtype: DType) -> Variable:
        return ops.rand(shape, dtype) * (self.b - self.a) + self.a


@dataclass(frozen=True)
class Normal(metaclass=Checked):
    """Normal draws."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        number(self.mean, "mean")
        number(self.std, "std", 0)

    def __call__(self, shape: Shape, dtype: DType) -> Variable:
        return ops.randn(shape, dtype=dtype) * self.std + self.mean


@dataclass(frozen=True)
class TruncatedNormal(metaclass=Checked):
    """Normal draws from `a` to `b`. As in PyTorch, these are values, not multiples of `std`."""

    mean: float = 0.0
    std: float = 1.0
    a: float = -2.0
    b: float = 2.0

    def __post_init__(self) -> None:
        number(self.mean, "mean")
        number(self.b, "the upper bound b", number(self.a, "the lower bound a"))
        if number(self.std, "std", 0) == 0:
            raise ArgumentError("std must be above 0; use Constant for one value")

    def __call__(self, shape: Shape, dtype: DType) -> Variable:
        # Probabilities are precise only in the lower tail, so an upper interval is mirrored.
        std = -self.std if self.a > self.mean else self.std
        ends = ((bound - self.mean) / std for bound in (self.a, self.b))
        low, high = sorted(math.erfc(-z / math.sqrt(2)) / 2 for z in ends)
        draws = _normal_quantile(Uniform(low, high)(shape, FLOAT64)) * std + self.mean
        return ops.cast(ops.minimum(ops.maximum(draws, self.a), self.b), dtype)


def _normal_quantile(p: Variable) -> Variable:
    """Formula 26.2.23 of Abramowitz and Stegun, which is within 4.5e-4."""
    t = ops.sqrt(-2 * ops.log(ops.maximum(ops.minimum(p, 1 - p), 1e-300)))
    above = 2.515517 + t * (0.802853 + t * 0.010328)
    below = 1 + t * (1.432788 + t * (0.189269 + t * 0.001308))
    distance = t - above / below
    return ops.where(p < 0.5, -distance, distance)


def _fans(shape: Shape) -> tuple[int, int]:
    """How many inputs and outputs a weight laid out as `[out, in, *window]` connects."""
    if len(shape) < 2:
        raise ShapeError(
            f"Xavier and Kaiming initializers need two axes or more, not {format_shape(shape)}"
        )
    outputs, inputs, *window = (int(size) for size in shape)
    return max(inputs * math.prod(window), 1), max(outputs * math.prod(window), 1)


def _uniform_with(std: float) -> Uniform:
    return Uniform(-math.sqrt(3) * std, math.sqrt(3) * std)


@dataclass(frozen=True)
class _Xavier(metaclass=Checked):
    gain: float = 1.0

    def __post_init__(self) -> None:
        number(self.gain, "gain", 0)

    def _std(self, shape: Shape) -> float:
        return self.gain * math.sqrt(2 / sum(_fans(shape)))


class XavierUniform(_Xavier):
    """Uniform draws with the variance `2 * gain**2 / (fan_in + fan_out)`."""

    def __call__(self, shape: Shape, dtype: DType) -> Variable:
        return _uniform_with(self._std(shape))(shape, dtype)


class XavierNormal(_Xavier):
    """Normal draws with the variance `2 * gain**2 / (fan_in + fan_out)`."""

    def __call__(self, shape: Shape, dtype: DType) -> Variable:
        return Normal(0, self._std(shape))(shape, dtype)


@dataclass(frozen=True)
class _Kaiming(metaclass=Checked):
    a: float = 0.0  # the negative slope of a leaky_relu
    mode: str = "fan_in"
    nonlinearity: str = "leaky_relu"

    def __post_init__(self) -> None:
        number(self.a, "the slope a")
        one_of(self.mode, "mode", ("fan_in", "fan_out"))
        one_of(self.nonlinearity, "nonlinearity", (*_GAINS, "leaky_relu"))

    def _std(self, shape: Shape) -> float:
        gain = _GAINS.get(self.nonlinearity, math.sqrt(2 / (1 + self.a**2)))
        fan_in, fan_out = _fans(shape)
        return gain / math.sqrt(fan_in if self.mode == "fan_in" else fan_out)


class KaimingUniform(_Kaiming):
    """Uniform draws with the variance that keeps a signal's scale through the nonlinearity."""

    def __call__(self, shape: Shape, dtype: DType) -> Variable:
        return _uniform_with(self._std(shape))(shape, dtype)


class KaimingNormal(_Kaiming):
    """Normal draws with the variance that keeps a signal's scale through the nonlinearity."""

    def __call__(self, shape: Shape, dtype: DType) -> Variable:
        return Normal(0, self._std(shape))(shape, dtype)
