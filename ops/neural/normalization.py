"""Normalization: of layers, groups, instances and batches.

Variances take two passes, as `E[x²] - E[x]²` cancels. The rules compute the statistics again from
the inputs, which keeps them differentiable; the compiler merges them with the forward ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from ...framework import CompositeOp, Gradients, State, Variable, op_function, register
from ...framework.context import Role, building_with
from ...framework.errors import ArgumentError, ProgramError, ShapeError
from ...framework.types import dims
from ...framework.types.dims import Shape, Size, format_shape, product
from ...framework.types.dtypes import computing_dtype
from ...framework.types.shapes import ShapeLike, as_shape
from ..math.elementwise import where
from ..math.exponential import sqrt
from ..operands import Operand, require_dtype
from ..reduce.reduction import mean, sum
from ..tensor.creation import cast, constant
from ..tensor.state import chain_assign
from ..tensor.views import expand, reshape
from .options import as_count, as_real, float_inputs, given, require_shape
from .spatial import per_channel


def _times(x: Variable, factor: Variable | None) -> Variable:
    return x if factor is None else x * factor


def _plus(x: Variable, term: Variable | None) -> Variable:
    return x if term is None else x + term


class NormOp(CompositeOp):
    eps: float = 1e-5

    def inverse_deviation(self, variance: Variable) -> Variable:
        return 1 / sqrt(variance + as_real(self.eps, "eps", 0))


class TrailingNormOp(NormOp):
    """Normalizes over the last axes, whose sizes are `normalized_shape`."""

    centers: ClassVar[bool]
    normalized_shape: Shape

    def _average(self, x: Variable) -> Variable:
        return mean(x, range(-len(self.normalized_shape), 0), keepdims=True)

    def _standardized(self, x: Variable) -> tuple[Variable, Variable]:
        centered = x - self._average(x) if self.centers else x
        factor = self.inverse_deviation(self._average(centered * centered))
        return centered * factor, factor

    def decompose(self, x: Variable, weight: Variable | None, bias: Variable | None) -> Variable:
        shape = self.normalized_shape
        what = f"{self.type} needs an input that ends in {format_shape(shape)}, not {x}"
        if not 0 < len(shape) <= x.ndim:
            raise ShapeError(what)
        for size, wanted in zip(x.shape[-len(shape) :], shape, strict=True):
            self.require_equal(size, wanted, what)
        require_dtype(self.type, "f", *given(x, weight, bias))
        require_shape(self, weight, shape, "a weight")
        require_shape(self, bias, shape, "a bias")
        return _plus(_times(self._standardized(x)[0], weight), bias)

    def grad(self, g: Variable, out: Variable, x: Variable, *affine: Variable | None) -> Gradients:
        standard, factor = self._standardized(x)
        inner = _times(g, affine[0])
        free = inner - standard * self._average(inner * standard)
        if self.centers:
            free = free - self._average(inner)
        return free * factor, g * standard, g


@register
class LayerNorm(TrailingNormOp):
    """Mean 0 and variance 1 over the last axes, then a weight and a bias for each element."""

    type = "layer_norm"
    centers = True


@op_function
def layer_norm(
    x: Operand,
    normalized_shape: ShapeLike,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Variable:
    """Give the last axes, of `normalized_shape`, mean 0 and variance 1; then scale and shift."""
    op = LayerNorm(normalized_shape=as_shape(normalized_shape), eps=eps)
    return op(*float_inputs(x, weight, bias))


@register
class RmsNorm(TrailingNormOp):
    """A root mean square of 1 over the last axes, then a weight for each element."""

    type = "rms_norm"
    centers = False


@op_function
def rms_norm(
    x: Operand, normalized_shape: ShapeLike, weight: Operand | None = None, eps: float | None = None
) -> Variable:
    """Divide the last axes, of `normalized_shape`, by their root mean square; then scale.

    `eps` is by default the machine epsilon of the dtype, or for a half that of float32.
    """
    values, factors = float_inputs(x, weight)
    if eps is None:
        eps = float(np.finfo(computing_dtype(require_dtype("rms_norm", "f", values))).eps)
    return RmsNorm(normalized_shape=as_shape(normalized_shape), eps=eps)(values, factors, None)


class ChannelNormOp(NormOp):
    """Normalizes [batch, channels, ...], with a weight and a bias for each channel.

    A statistic is a sum for each channel, by `totals`, that `averaged` turns into a mean. All other
    arithmetic is done on those small tensors, and the input is never reshaped.
    """

    def totals(self, x: Variable) -> Variable:
        return sum(x, range(2, x.ndim), keepdims=True)

    def averaged(self, totals: Variable, x: Variable) -> Variable:
        return totals / self.count(x)

    def count(self, x: Variable) -> Size:
        """How many elements share a mean."""
        return product(x.shape[2:])

    def moments(self, x: Variable) -> tuple[Variable, Variable]:
        center = self.averaged(self.totals(x), x)
        centered = x - center
        return center, self.averaged(self.totals(centered * centered), x)

    def validate(self, x: Variable, **vectors: Variable | None) -> None:
        if x.ndim < 2:
            raise ShapeError(f"{self.type} needs an input [batch, channels, ...], not {x}")
        require_dtype(self.type, "f", *given(x, *vectors.values()))
        for role, vector in vectors.items():
            require_shape(self, vector, (x.shape[1],), f"a {role} for the channels of {x}")

    def normalized(
        self, x: Variable, moments: Sequence[Variable], *affine: Variable | None
    ) -> Variable:
        weight, bias = (None if v is None else per_channel(v, x) for v in affine)
        return _plus((x - moments[0]) * _times(self.inverse_deviation(moments[1]), weight), bias)

    def gradients(
        self, g: Variable, x: Variable, weight: Variable | None, fixed: Sequence[Variable] = ()
    ) -> list[Variable]:
        """The gradients of the input, weight and bias. `fixed` has the running moments, if used."""
        center, variance = fixed or self.moments(x)
        centered, factor = x - center, self.inverse_deviation(variance)
        scale = _times(factor, None if weight is None else per_channel(weight, x))
        plain, aligned = self.totals(g), self.totals(g * centered)
        through = g * scale
        if not fixed:
            slope = self.averaged(aligned * scale, x) * (factor * factor)
            through = through - (centered * slope + self.averaged(plain * scale, x))
        others = [0, *range(2, x.ndim)]
        return [through, sum(aligned * factor, others), sum(plain, others)]


@register
class GroupNorm(ChannelNormOp):
    """Mean 0 and variance 1 in each group of channels of each sample."""

    type = "group_norm"
    num_groups: int

    def count(self, x: Variable) -> Size:
        return super().count(x) * (x.shape[1] // self.num_groups)

    def averaged(self, totals: Variable, x: Variable) -> Variable:
        grouped = (x.shape[0], self.num_groups, x.shape[1] // self.num_groups)
        means = sum(reshape(totals, grouped), 2, keepdims=True) / self.count(x)
        return reshape(expand(means, grouped), totals.shape)

    def decompose(self, x: Variable, weight: Variable | None, bias: Variable | None) -> Variable:
        self.validate(x, weight=weight, bias=bias)
        as_count(self.num_groups, "num_groups")
        what = f"group_norm cannot divide the channels of {x} into {self.num_groups} groups"
        self.require_equal(x.shape[1], x.shape[1] // self.num_groups * self.num_groups, what)
        return self.normalized(x, self.moments(x), weight, bias)

    def grad(self, g: Variable, out: Variable, x: Variable, *affine: Variable | None) -> Gradients:
        return self.gradients(g, x, affine[0])


@op_function
def group_norm(
    x: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Variable:
    """Normalize each of `num_groups` groups of channels in each sample of `x`."""
    return GroupNorm(num_groups=num_groups, eps=eps)(*float_inputs(x, weight, bias))


class RunningNormOp(ChannelNormOp):
    """Uses its input's statistics in training, and the running ones otherwise."""

    training: bool = True

    def decompose(
        self,
        x: Variable,
        mean: Variable | None,
        variance: Variable | None,
        weight: Variable | None,
        bias: Variable | None,
    ) -> Variable:
        self.validate(x, running_mean=mean, running_var=variance, weight=weight, bias=bias)
        if (mean is None) != (variance is None) or (mean is None and not self.training):
            raise ArgumentError(
                f"{self.type} needs both running_mean and running_var, or in training neither"
            )
        if self.training:
            what = f"{self.type} needs more than one value a channel to train, but got {x}"
            self.require_at_most(2 * dims.minimum(self.count(x), 1), self.count(x), what)
        return self.normalized(x, self._fixed(x, mean, variance) or self.moments(x), weight, bias)

    def _fixed(self, x: Variable, *running: Variable | None) -> list[Variable]:
        return [] if self.training else [per_channel(vector, x) for vector in given(*running)]

    def grad(self, g: Variable, out: Variable, x: Variable, *others: Variable | None) -> Gradients:
        mean, variance, weight, _ = others
        through, *affine = self.gradients(g, x, weight, self._fixed(x, mean, variance))
        return through, None, None, *affine

    def test_form(self, x: Variable, mean: Variable | None, *others: Variable | None) -> Variable:
        return type(self)(eps=self.eps, training=mean is None)(x, mean, *others)

    def moves(
        self, x: Variable, momentum: float | Variable
    ) -> Iterator[Callable[[Variable], Variable]]:
        """For the running mean and then the variance, the function from old value to new."""
        rate = momentum if isinstance(momentum, Variable) else as_real(momentum, "momentum")

        def toward(statistic: Variable) -> Callable[[Variable], Variable]:
            new = mean(statistic, [0, *range(2, x.ndim)])
            seen = constant(product(x.shape)) > 0  # An empty batch has no statistics.
            return lambda old: where(
                seen, cast(cast(old, new.dtype) * (1 - rate) + new * rate, x.dtype), old
            )

        center, variance = self.moments(*self.for_computing([x]))
        yield toward(center)
        yield toward(variance * self.count(x) / (self.count(x) - 1))


@register
class BatchNorm(RunningNormOp):
    """Mean 0 and variance 1 in each channel, over the whole batch."""

    type = "batch_norm"

    def totals(self, x: Variable) -> Variable:
        return sum(x, [0, *range(2, x.ndim)], keepdims=True)

    def count(self, x: Variable) -> Size:
        return x.shape[0] * super().count(x)


def _normalize_and_track(
    op: RunningNormOp, inputs: Sequence[Operand | None], momentum: float | Variable
) -> Variable:
    x, running_mean, running_var, *affine = float_inputs(*inputs)
    result = op(x, running_mean, running_var, *affine)
    if not op.training or running_mean is None:
        return result
    for running in (running_mean, running_var):
        if not isinstance(running.block.origin(running), State):
            raise ProgramError(
                f"{op.type} cannot update {running} in training; make it with og.create_global_var"
            )
    with building_with(role=Role.UPDATE):
        for running, move in zip((running_mean, running_var), op.moves(x, momentum), strict=True):
            chain_assign(running, move)
    return result


@op_function
def batch_norm(
    x: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float | Variable = 0.1,
    eps: float = 1e-5,
) -> Variable:
    """Normalize each channel of `x` [batch, channels, ...] over all other axes.

    With `training` it uses the batch's statistics, and moves the running ones, which are global
    variables or None, toward them by `momentum`. Without, and in a test clone, it uses the running
    ones. They get no gradient.
    """
    op = BatchNorm(eps=eps, training=bool(training))
    return _normalize_and_track(op, (x, running_mean, running_var, weight, bias), momentum)


@register
class InstanceNorm(RunningNormOp):
    """Mean 0 and variance 1 in each channel of each sample."""

    type = "instance_norm"


@op_function
def instance_norm(
    x: Operand,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    use_input_stats: bool = True,
    momentum: float | Variable = 0.1,
    eps: float = 1e-5,
) -> Variable:
    """Normalize each channel of each sample. Running statistics work as in `batch_norm`."""
    op = InstanceNorm(eps=eps, training=bool(use_input_stats))
    return _normalize_and_track(op, (x, running_mean, running_var, weight, bias), momentum)
