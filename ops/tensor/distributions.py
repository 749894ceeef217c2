"""Draws from distributions, all made of `rand`."""

from __future__ import annotations

import math

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.context import dtype_or_default
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dims import Shape, Size, is_at_most
from ...framework.types.dtypes import FLOAT32, FLOAT64, INT64, DType, DTypeLike, as_dtype
from ...framework.types.shapes import ShapeLike, SizeLike, as_shape, as_size
from ..math.exponential import log, sqrt
from ..math.trigonometry import cos
from ..operands import Operand, as_float, as_variable, promoted, require_dtype
from ..reduce.cumulative import cumsum
from ..reduce.ordering import argmax, argsort, topk
from ..reduce.reduction import max, sum
from ..reduce.searching import searchsorted
from .axes import unsqueeze
from .checks import check
from .creation import as_number, cast, zeros_like
from .random import rand
from .views import expand, slice_axis, stretched


class DrawOp(CompositeOp):
    random = True


@register
class Randn(DrawOp):
    """Standard normal draws, by the Box-Muller transform."""

    type = "randn"
    shape: Shape
    dtype: DType = FLOAT32

    def decompose(self) -> Variable:
        radius = sqrt(-2 * log(1 - rand(self.shape, self.dtype)))
        return radius * cos(2 * math.pi * rand(self.shape, self.dtype))


@op_function
def randn(shape: ShapeLike, dtype: DTypeLike | None = None) -> Variable:
    """Standard normal draws, new in each run."""
    return Randn(shape=as_shape(shape), dtype=dtype_or_default(dtype))()


@register
class Uniform(DrawOp):
    """Uniform draws between two numbers."""

    type = "uniform"
    shape: Shape
    low: float
    high: float
    dtype: DType = FLOAT32

    def decompose(self) -> Variable:
        if not -math.inf < self.low <= self.high < math.inf:
            raise ArgumentError(f"uniform cannot draw from {self.low} up to {self.high}")
        return rand(self.shape, self.dtype) * (self.high - self.low) + self.low


@op_function
def uniform(
    shape: ShapeLike, low: float = 0.0, high: float = 1.0, dtype: DTypeLike | None = None
) -> Variable:
    """Uniform draws between `low` and `high`."""
    return Uniform(shape=as_shape(shape), low=low, high=high, dtype=dtype_or_default(dtype))()


@register
class Normal(DrawOp):
    """Normal draws, one for each mean and deviation. As in PyTorch, their gradients are 0."""

    type = "normal"

    def decompose(self, mean: Variable, std: Variable) -> Variable:
        std = check(std, std >= 0, "a standard deviation cannot be {value}")
        return mean + std * randn(self.broadcast(mean, std), mean.dtype)

    def grad(self, g: Variable, out: Variable, mean: Variable, std: Variable) -> Gradients:
        return zeros_like(mean), zeros_like(std)


@op_function
def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Variable:
    """Normal draws in `shape`, by default that of `mean` and `std`.

    As in PyTorch, their gradients are 0; to train them, write `mean + std * og.randn(shape)`.
    """
    if dtype is None:
        both = promoted(mean, std, floating=True)
    else:
        both = [cast(mean, dtype), cast(std, dtype)]
    return Normal()(*(stretched(both) if shape is None else (expand(x, shape) for x in both)))


@register
class Randint(DrawOp):
    """Uniform draws of the integers from `low` up to but not including `high`."""

    type = "randint"
    shape: Shape
    low: Size
    high: Size
    dtype: DType = INT64

    def decompose(self) -> Variable:
        what = f"randint cannot draw from {self.low} up to {self.high}"
        self.require_at_most(self.low + 1, self.high, what)
        for bound in (self.low, self.high - 1):
            if isinstance(bound, int) and as_number(bound, self.dtype) != bound:
                raise ArgumentError(f"{what}: {self.dtype} cannot hold {bound}")
        span = self.high - self.low
        if not isinstance(span, int) or span <= 2**32:
            return cast(self._below(span) + self.low, self.dtype)
        if span >= 2**63:
            raise ArgumentError(f"{what}: they are too far apart")
        bits = self._below(2**31) << 32 | self._below(2**32)  # One float has too few.
        return cast(bits % span + self.low, self.dtype)

    def _below(self, span: Size) -> Variable:
        return cast(rand(self.shape, FLOAT64) * span, INT64)


@op_function
def randint(
    low: SizeLike,
    high: ShapeLike | None = None,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = "int64",
) -> Variable:
    """Integers from `low` up to but not including `high`. `randint(high, shape)` starts at 0."""
    if shape is None:
        high, shape = None, high
    if shape is None:
        raise ArgumentError(
            "randint needs a shape: randint(high, shape) or randint(low, high, shape)"
        )
    first, stop = map(as_size, (0, low) if high is None else (low, high))
    return Randint(shape=as_shape(shape), low=first, high=stop, dtype=as_dtype(dtype))()


@register
class Bernoulli(DrawOp):
    """1 with each element's probability, else 0."""

    type = "bernoulli"

    def decompose(self, p: Variable) -> Variable:
        message = "a probability lies between 0 and 1, and {value} does not"
        p = check(p, (p >= 0) & (p <= 1), message)
        return cast(rand(p.shape, p.dtype) < p, p.dtype)

    def grad(self, g: Variable, out: Variable, p: Variable) -> Gradients:
        return zeros_like(p)


@op_function
def bernoulli(p: Operand) -> Variable:
    """1 with each probability in `p`, else 0, in the dtype of `p`."""
    return Bernoulli()(as_float(p))


@register
class Randperm(DrawOp):
    """The integers below `size` in random order."""

    type = "randperm"
    size: Size

    def decompose(self) -> Variable:
        return argsort(rand(self.size, FLOAT64))


@op_function
def randperm(n: SizeLike, dtype: DTypeLike = "int64") -> Variable:
    """The numbers below `n` in random order."""
    return cast(Randperm(size=as_size(n))(), dtype)


@register
class Multinomial(DrawOp):
    """Positions along the last axis, drawn in proportion to their weights.

    Each position waits for an exponential time whose rate is its weight, and the first ones win.
    With `searches`, draws with replacement are looked up in the running sum of the weights instead,
    which is quicker for more than one. The two ways give other draws.
    """

    type = "multinomial"
    count: Size
    replacement: bool = False
    searches: bool = False

    def decompose(self, weights: Variable) -> Variable:
        require_dtype(self.type, "f", weights)
        if not weights.ndim:
            raise ShapeError(f"multinomial needs an axis of weights, not {weights}")
        valid = (weights >= 0) & (weights < math.inf)
        weights = check(weights, valid, "a weight cannot be {value}")
        needed = 1 if self.replacement else self.count
        enough = sum(weights > 0, -1, keepdims=True) >= needed
        weights = check(weights, enough, "a row has fewer than {0} weights above 0", needed)
        if self.replacement and self.searches:
            weights = cast(weights, FLOAT64)
            sums = cumsum(weights / max(weights, -1, keepdims=True), -1)
            total = slice_axis(sums, sums.ndim - 1, sums.shape[-1] - 1, 1)
            draws = rand((*sums.shape[:-1], self.count), FLOAT64)
            return searchsorted(sums, draws * total, right=True)
        if self.replacement:
            shape = (*weights.shape[:-1], self.count, weights.shape[-1])
            weights = expand(unsqueeze(weights, -2), shape)
        speeds = weights / -log(rand(weights.shape, FLOAT64))
        return argmax(speeds, -1) if self.replacement else topk(speeds, self.count).indices


@op_function
def multinomial(weights: Operand, num_samples: SizeLike, replacement: bool = False) -> Variable:
    """`num_samples` positions along the last axis, drawn in proportion to `weights`."""
    count = as_size(num_samples)
    searches = bool(replacement) and not is_at_most(count, 1)
    op = Multinomial(count=count, replacement=bool(replacement), searches=searches)
    return op(as_variable(weights))


@op_function
def rand_like(x: Operand, dtype: DTypeLike | None = None) -> Variable:
    """`rand` in the shape and dtype of `x`."""
    x = as_variable(x)
    return rand(x.shape, x.dtype if dtype is None else dtype)


@op_function
def randn_like(x: Operand, dtype: DTypeLike | None = None) -> Variable:
    """`randn` in the shape and dtype of `x`."""
    x = as_variable(x)
    return randn(x.shape, x.dtype if dtype is None else dtype)


@op_function
def randint_like(
    x: Operand, low: SizeLike, high: SizeLike | None = None, dtype: DTypeLike | None = None
) -> Variable:
    """`randint` in the shape and dtype of `x`. Given one bound, it draws from 0 up to that."""
    x = as_variable(x)
    return randint(low, high, x.shape, x.dtype if dtype is None else dtype)
