"""The optimizers, with PyTorch's formulas and keywords, and the learning-rate schedules."""

from __future__ import annotations

import math
from typing import Unpack

from ... import ops
from ...framework import Variable
from ...framework.errors import ArgumentError
from ...framework.types.dtypes import FLOAT64
from ..arguments import number
from .average import ExponentialMovingAverage
from .minimize import CommonOptions, LearningRate, Optimizer, Scalar, WeightDecay
from .plateau import ReduceLROnPlateau
from .schedules import (
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    LinearWarmup,
    MultiStepLR,
    OneCycleLR,
    PolynomialLR,
    StepLR,
    momentum_schedule,
)
from .update import Step, Update

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineAnnealingLR",
    "ExponentialLR",
    "ExponentialMovingAverage",
    "LinearLR",
    "LinearWarmup",
    "MultiStepLR",
    "OneCycleLR",
    "Optimizer",
    "PolynomialLR",
    "RMSProp",
    "RMSprop",
    "ReduceLROnPlateau",
    "StepLR",
]


def __dir__() -> list[str]:
    return __all__


class SGD(Optimizer):
    """Gradient descent, with momentum if asked. See `Optimizer` for the common options."""

    _takes_momentum = True

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: WeightDecay = 0.0,
        nesterov: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(lr, weight_decay, **options)
        self.momentum = number(momentum, "momentum", 0)
        self.dampening = number(dampening, "dampening", 0, 1)
        self.nesterov = bool(nesterov)
        if nesterov and (not momentum or dampening):
            raise ArgumentError("nesterov needs a momentum above 0, and no dampening")

    def skips_untouched_rows(self, weight_decay: float) -> bool:
        return self.is_plain_descent() and not weight_decay

    def is_plain_descent(self) -> bool:
        return not self.momentum and not momentum_schedule(self.lr)

    def scalars(self, step: Step, lr: Scalar) -> dict[str, Scalar]:
        scalars = {"lr": lr, **self._scheduled_momentum(step)}
        if self.is_plain_descent() or not self.dampening:
            return scalars
        # The first gradient goes into the buffer whole.
        return {**scalars, "share": 1 - self.dampening * ops.cast(step.done > 0, FLOAT64)}

    def rule(
        self,
        update: Update,
        gradient: Variable,
        lr: Scalar,
        share: Scalar | None = None,
        momentum: Scalar | None = None,
    ) -> Variable:
        if not self.is_plain_descent():
            momentum = self.momentum if momentum is None else momentum
            fresh = gradient if share is None else gradient * share
            buffer = update.get("momentum_buffer") * momentum + fresh
            update.set("momentum_buffer", buffer)
            gradient = gradient + momentum * buffer if self.nesterov else buffer
        return update.weight - lr * gradient


class Adam(Optimizer):
    """Adam. See `Optimizer` for the common options.

    With `lazy_mode`, a step changes only those rows of an embedding, and of its moments, that the
    batch looked up.
    """

    _takes_momentum = True

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: WeightDecay = 0.0,
        amsgrad: bool = False,
        *,
        lazy_mode: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(lr, weight_decay, **options)
        if not isinstance(betas, (list, tuple)) or len(betas) != 2:
            raise ArgumentError(f"betas must be two numbers, not {betas!r}")
        self.betas = tuple(number(beta, "each of betas", 0, 1) for beta in betas)
        if 1 in self.betas:
            raise ArgumentError(f"each of betas must be below 1, not {betas}")
        self.eps = number(eps, "eps", 0)
        self.amsgrad = bool(amsgrad)
        self.lazy_mode = bool(lazy_mode)
        if lazy_mode and self.accumulate_steps > 1:
            raise ArgumentError("lazy_mode cannot go with accumulate_steps, whose sums are dense")

    def skips_untouched_rows(self, weight_decay: float) -> bool:
        return self.lazy_mode

    def scalars(self, step: Step, lr: Scalar) -> dict[str, Scalar]:
        t = ops.cast(step.done + 1, FLOAT64)
        first, second = (
            1 - ops.exp(t * (math.log(beta) if beta else -math.inf)) for beta in self.betas
        )
        if scheduled := self._scheduled_momentum(step):
            first = 1 - scheduled["momentum"] ** t
        return {"step_size": lr / first, "correction": 1 / ops.sqrt(second), **scheduled}

    def rule(
        self,
        update: Update,
        gradient: Variable,
        step_size: Scalar,
        correction: Scalar,
        momentum: Scalar | None = None,
    ) -> Variable:
        beta1, beta2 = self.betas[0] if momentum is None else momentum, self.betas[1]
        mean = update.set("exp_avg", _average(update.get("exp_avg"), gradient, beta1))
        square = _average(update.get("exp_avg_sq"), gradient * gradient, beta2)
        update.set("exp_avg_sq", square)
        if self.amsgrad:
            square = update.set("max_exp_avg_sq", ops.maximum(update.get("max_exp_avg_sq"), square))
        return update.weight - step_size * mean / (ops.sqrt(square) * correction + self.eps)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, and not through the gradient."""

    decoupled_decay = True

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: WeightDecay = 1e-2,
        amsgrad: bool = False,
        *,
        lazy_mode: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, lazy_mode=lazy_mode, **options)


class Adagrad(Optimizer):
    """Steps divided by the root of all squared gradients so far. `Optimizer` has the options."""

    def __init__(
        self,
        lr: LearningRate = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: WeightDecay = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(lr, weight_decay, **options)
        self.lr_decay = number(lr_decay, "lr_decay", 0)
        self.initial_accumulator_value = number(
            initial_accumulator_value, "initial_accumulator_value", 0
        )
        self.eps = number(eps, "eps", 0)

    def skips_untouched_rows(self, weight_decay: float) -> bool:
        return not weight_decay

    def scalars(self, step: Step, lr: Scalar) -> dict[str, Scalar]:
        if not self.lr_decay:
            return {"lr": lr}
        return {"lr": lr / (1 + ops.cast(step.done, FLOAT64) * self.lr_decay)}

    def rule(self, update: Update, gradient: Variable, lr: Scalar) -> Variable:
        total = update.get("sum", self.initial_accumulator_value) + gradient * gradient
        update.set("sum", total)
        return update.weight - lr * gradient / (ops.sqrt(total) + self.eps)


class RMSProp(Optimizer):
    """Steps divided by the root of a running mean square. See `Optimizer` for the options."""

    _takes_momentum = True

    def __init__(
        self,
        lr: LearningRate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: WeightDecay = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(lr, weight_decay, **options)
        self.alpha = number(alpha, "alpha", 0, 1)
        self.eps = number(eps, "eps", 0)
        self.momentum = number(momentum, "momentum", 0)
        self.centered = bool(centered)

    def scalars(self, step: Step, lr: Scalar) -> dict[str, Scalar]:
        return {"lr": lr, **self._scheduled_momentum(step)}

    def rule(
        self, update: Update, gradient: Variable, lr: Scalar, momentum: Scalar | None = None
    ) -> Variable:
        square = _average(update.get("square_avg"), gradient * gradient, self.alpha)
        update.set("square_avg", square)
        if self.centered:
            mean = update.set("grad_avg", _average(update.get("grad_avg"), gradient, self.alpha))
            square = square - mean * mean
        direction = gradient / (ops.sqrt(square) + self.eps)
        if self.momentum or momentum is not None:
            momentum = self.momentum if momentum is None else momentum
            direction = update.get("momentum_buffer") * momentum + direction
            update.set("momentum_buffer", direction)
        return update.weight - lr * direction


RMSprop = RMSProp


def _average(running: Variable, fresh: Variable, decay: Scalar) -> Variable:
    return running * decay + fresh * (1 - decay)
