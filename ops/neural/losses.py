"""Losses that compare a prediction with a target of the same shape, element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ...framework import Variable, op_function, register
from ...framework.errors import ArgumentError
from ...framework.types.dims import Size, product
from ..math.arithmetic import maximum
from ..math.elementwise import where
from ..math.exponential import exp, log, log1p
from ..math.piecewise import sign
from ..operands import Operand, promoted, require_dtype
from ..reduce.reduction import sum
from ..tensor.checks import check
from ..tensor.views import expand
from .activations import logsigmoid, sigmoid
from .class_losses import LossOp
from .options import as_real, given, require_broadcast, require_shape

_LEAST_VARIANCE = float(np.float32(1e-12))  # PyTorch's, for every dtype


class PointwiseLossOp(LossOp):
    """Weights and reduces `loss(x, target, *more)`, whose derivative in `x` is `slope`.

    The target has the prediction's shape or is one number. It never broadcasts otherwise, since
    [N, 1] against [N] would compare every pair, and train without a sign of the mistake.
    """

    mean_by_weight: ClassVar[bool] = False  # a mean divides by the sum of the weights

    if TYPE_CHECKING:
        loss: ClassVar[Callable[..., Variable]]
        slope: ClassVar[Callable[..., Variable]]

    def count(self, x: Variable, weight: Variable | None) -> Variable | Size:
        if weight is not None and self.mean_by_weight:
            return sum(expand(weight, x.shape))
        return product(x.shape)

    def decompose(
        self, x: Variable, target: Variable, weight: Variable | None, *more: Variable | None
    ) -> Variable:
        require_dtype(self.type, "f", *given(x, target, weight, *more))
        if target.ndim:
            require_shape(self, target, x.shape, f"a target like {x}")
        for factor in given(weight, *more):
            require_broadcast(self, factor, x.shape, "weights")
        losses = self.loss(x, target, *more)
        return self.reduced(losses if weight is None else losses * weight, self.count(x, weight))

    def input_gradient(self, g: Variable, x: Variable, *others: Variable | None) -> Variable:
        target, weight, *more = others
        g = self.averaged(g, self.count(x, weight))
        return expand(self.slope(x, target, *more) * (g if weight is None else g * weight), x.shape)


@register
class MseLoss(PointwiseLossOp):
    """The squared error."""

    type = "mse_loss"
    mean_by_weight = True

    def loss(self, x: Variable, target: Variable) -> Variable:
        error = x - target
        return error * error

    def slope(self, x: Variable, target: Variable) -> Variable:
        return 2 * (x - target)


def _in_one_dtype(x: Operand, target: Operand, *weights: Operand | None) -> list[Variable | None]:
    """Promoted together, so that targets may be integers or bools. Absent weights stay None."""
    x, target, *rest = promoted(x, target, *(w for w in weights if w is not None))
    return [x, target, *(None if w is None else rest.pop(0) for w in weights)]


@op_function
def mse_loss(
    x: Operand, target: Operand, *, reduction: str = "mean", weight: Operand | None = None
) -> Variable:
    """The squared error: its "mean", its "sum", or with "none" that of each element.

    As in all losses, `target` has the shape of `x` or is one number; it never broadcasts otherwise.
    With `weight`, the mean divides by the sum of the weights.
    """
    return MseLoss(reduction=reduction)(*_in_one_dtype(x, target, weight))


@register
class L1Loss(PointwiseLossOp):
    """The absolute error."""

    type = "l1_loss"
    mean_by_weight = True

    def loss(self, x: Variable, target: Variable) -> Variable:
        return abs(x - target)

    def slope(self, x: Variable, target: Variable) -> Variable:
        return sign(x - target)


@op_function
def l1_loss(
    x: Operand, target: Operand, *, reduction: str = "mean", weight: Operand | None = None
) -> Variable:
    """The absolute error. With `weight`, the mean divides by the sum of the weights."""
    return L1Loss(reduction=reduction)(*_in_one_dtype(x, target, weight))


def _huber(error: Variable, delta: float) -> Variable:
    inner = _clipped(error, delta)
    return inner * (error - 0.5 * inner)


def _clipped(error: Variable, delta: float) -> Variable:
    return where(error < -delta, -delta, where(error > delta, delta, error))


@register
class HuberLoss(PointwiseLossOp):
    """Half the squared error up to `delta`, and growing linearly beyond."""

    type = "huber_loss"
    delta: float = 1.0

    def loss(self, x: Variable, target: Variable) -> Variable:
        if as_real(self.delta, "delta") <= 0:
            raise ArgumentError(f"delta must be positive, not {self.delta}")
        return _huber(x - target, self.delta)

    def slope(self, x: Variable, target: Variable) -> Variable:
        return _clipped(x - target, self.delta)


@op_function
def huber_loss(
    x: Operand,
    target: Operand,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Operand | None = None,
) -> Variable:
    """Half the squared error where that error is within `delta`, and growing linearly beyond."""
    return HuberLoss(reduction=reduction, delta=delta)(*_in_one_dtype(x, target, weight))


@register
class SmoothL1Loss(PointwiseLossOp):
    """The Huber loss divided by its `delta`, here called `beta`. For 0 that is the L1 loss."""

    type = "smooth_l1_loss"
    beta: float = 1.0

    def loss(self, x: Variable, target: Variable) -> Variable:
        beta = as_real(self.beta, "beta", 0)
        return _huber(x - target, beta) / beta if beta else abs(x - target)

    def slope(self, x: Variable, target: Variable) -> Variable:
        return _clipped(x - target, self.beta) / self.beta if self.beta else sign(x - target)


@op_function
def smooth_l1_loss(
    x: Operand, target: Operand, *, reduction: str = "mean", beta: float = 1.0
) -> Variable:
    """`huber_loss` with `delta=beta`, divided by `beta`. For 0 that is `l1_loss`."""
    return SmoothL1Loss(reduction=reduction, beta=beta)(*_in_one_dtype(x, target, None))


def _probability(x: Variable, role: str) -> Variable:
    message = f"binary_cross_entropy needs {role} from 0 to 1, not {{value}}"
    return check(x, (x >= 0) & (x <= 1), message)


@register
class BinaryCrossEntropy(PointwiseLossOp):
    """The cross-entropy of probabilities. Logarithms stop at -100, so that it stays finite."""

    type = "binary_cross_entropy"

    def loss(self, x: Variable, target: Variable) -> Variable:
        x, target = _probability(x, "predictions"), _probability(target, "targets")
        return (target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100)

    def slope(self, x: Variable, target: Variable) -> Variable:
        x, target = _probability(x, "predictions"), _probability(target, "targets")
        return (x - target) / maximum((1 - x) * x, _LEAST_VARIANCE)


@op_function
def binary_cross_entropy(
    x: Operand, target: Operand, weight: Operand | None = None, *, reduction: str = "mean"
) -> Variable:
    """The cross-entropy of the probabilities `x`. Prefer the form on logits to a sigmoid."""
    return BinaryCrossEntropy(reduction=reduction)(*_in_one_dtype(x, target, weight))


@register
class BinaryCrossEntropyWithLogits(PointwiseLossOp):
    """The cross-entropy of `sigmoid(x)`, exact in both tails."""

    type = "binary_cross_entropy_with_logits"

    def loss(self, x: Variable, target: Variable, pos_weight: Variable | None) -> Variable:
        logs = logsigmoid(x)
        if pos_weight is not None:
            logs = logs * (1 + (pos_weight - 1) * target)
        return (1 - target) * x - logs

    def slope(self, x: Variable, target: Variable, pos_weight: Variable | None) -> Variable:
        if pos_weight is None:
            return sigmoid(x) - target
        return sigmoid(x) * (1 + (pos_weight - 1) * target) - pos_weight * target


@op_function
def binary_cross_entropy_with_logits(
    x: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Operand | None = None,
) -> Variable:
    """The cross-entropy of `sigmoid(x)`. `pos_weight` scales the term of the positive class."""
    op = BinaryCrossEntropyWithLogits(reduction=reduction)
    return op(*_in_one_dtype(x, target, weight, pos_weight))


@register
class KlDiv(PointwiseLossOp):
    """The Kullback-Leibler divergence `target * (log(target) - x)`, of log-probabilities `x`."""

    type = "kl_div"
    reductions = ("mean", "batchmean", "sum", "none")
    log_target: bool = False

    def count(self, x: Variable, weight: Variable | None) -> Size:
        return product(x.shape[:1] if self.reduction == "batchmean" else x.shape)

    def loss(self, x: Variable, target: Variable) -> Variable:
        if self.log_target:
            return exp(target) * (target - x)
        return where(target == 0, 0, target * log(target)) - target * x

    def slope(self, x: Variable, target: Variable) -> Variable:
        return -(exp(target) if self.log_target else target)


@op_function
def kl_div(
    x: Operand, target: Operand, *, reduction: str = "mean", log_target: bool = False
) -> Variable:
    """`target * (log(target) - x)`, for log-probabilities `x`. With `log_target` both are logs.

    The reduction "batchmean" divides by the batch size, and gives the mean divergence.
    """
    return KlDiv(reduction=reduction, log_target=bool(log_target))(*_in_one_dtype(x, target, None))
