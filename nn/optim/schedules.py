"""Learning-rate schedules: callables that build the rate from the int64 count of updates so far."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ... import ops
from ...framework import Variable
from ...framework.errors import ArgumentError
from ...framework.hints import habits
from ...framework.hints.calls import Checked
from ...framework.types.dtypes import FLOAT64
from ..arguments import count, number, one_of


class RateFirst(Checked):
    """Explains a call that starts with an optimizer, as those of PyTorch's schedules do."""

    def __call__(cls, *args: Any, **kwargs: Any):
        if args and hasattr(args[0], "minimize"):
            raise ArgumentError(
                f"a schedule is an optimizer's learning rate: write Adam({cls.__name__}(lr, ...))"
            )
        return super().__call__(*args, **kwargs)


@habits.explains("a schedule", habits.SCHEDULE)
class _Schedule(metaclass=RateFirst):
    def __post_init__(self) -> None:
        """Each `int` field counts updates, from 1 up. Each `float` is a rate or a factor."""
        ours: Any = next(cls for cls in type(self).__mro__ if cls.__module__ == __name__)
        for field in fields(ours):  # Those that a user's subclass adds are its own to check.
            if field.type == "int":
                count(getattr(self, field.name), field.name)
            elif field.type == "float":
                number(getattr(self, field.name), field.name, 0)

    def _momentum(self) -> Callable[[Variable], Variable] | None:
        return None


def momentum_schedule(lr: object) -> Callable[[Variable], Variable] | None:
    """The schedule of the optimizer's momentum, where that of its rate brings one along."""
    return lr._momentum() if isinstance(lr, _Schedule) else None


def _real(step: Variable) -> Variable:
    return ops.cast(step, FLOAT64)


def _progress(step: Variable, total: int) -> Variable:
    """From 0 to 1 in `total` steps, and 1 from then on."""
    return _real(ops.minimum(step, total)) / total


@dataclass(frozen=True)
class StepLR(_Schedule):
    """`lr`, multiplied by `gamma` every `step_size` updates."""

    lr: float
    step_size: int
    gamma: float = 0.1

    def __call__(self, step: Variable) -> Variable:
        return self.lr * self.gamma ** _real(step // self.step_size)


@dataclass(frozen=True)
class MultiStepLR(_Schedule):
    """`lr`, multiplied by `gamma` at each of `milestones`."""

    lr: float
    milestones: Sequence[int]
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.milestones, Sequence) or not self.milestones:
            raise ArgumentError(f"milestones must be a list of steps, not {self.milestones!r}")
        for milestone in self.milestones:
            count(milestone, "a milestone", 0)

    def __call__(self, step: Variable) -> Variable:
        return self.lr * self.gamma ** ops.sum(_real(step >= list(self.milestones)))


@dataclass(frozen=True)
class ExponentialLR(_Schedule):
    """`lr`, multiplied by `gamma` at every update."""

    lr: float
    gamma: float

    def __call__(self, step: Variable) -> Variable:
        return self.lr * self.gamma ** _real(step)


@dataclass(frozen=True)
class LinearLR(_Schedule):
    """`lr` times a factor that goes from `start_factor` to `end_factor`, and stays there."""

    lr: float
    start_factor: float = 1 / 3
    end_factor: float = 1.0
    total_iters: int = 5

    def __call__(self, step: Variable) -> Variable:
        rise = self.end_factor - self.start_factor
        return self.lr * (self.start_factor + rise * _progress(step, self.total_iters))


@dataclass(frozen=True)
class PolynomialLR(_Schedule):
    """From `lr` down to 0 in `total_iters` updates, as a power of the share that is left."""

    lr: float
    total_iters: int = 5
    power: float = 1.0

    def __call__(self, step: Variable) -> Variable:
        return self.lr * (1 - _progress(step, self.total_iters)) ** self.power


@dataclass(frozen=True)
class CosineAnnealingLR(_Schedule):
    """From `lr` down to `eta_min` in `T_max` updates along a cosine, which then rises again."""

    lr: float
    T_max: int
    eta_min: float = 0.0

    def __call__(self, step: Variable) -> Variable:
        height = (1 + ops.cos(_real(step) * (math.pi / self.T_max))) / 2
        return self.eta_min + (self.lr - self.eta_min) * height


@dataclass(frozen=True)
class OneCycleLR(_Schedule):
    """From `max_lr / div_factor` up to `max_lr`, and down to `final_div_factor` below the start.

    With `cycle_momentum`, the optimizer's momentum or first beta moves the other way. After
    `total_steps` updates, or `epochs * steps_per_epoch`, both keep their last values.
    """

    max_lr: float
    total_steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    pct_start: float = 0.3
    anneal_strategy: str = "cos"
    cycle_momentum: bool = True
    base_momentum: float = 0.85
    max_momentum: float = 0.95
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    three_phase: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._length()
        number(self.pct_start, "pct_start", 0, 1)
        one_of(self.anneal_strategy, "anneal_strategy", ["cos", "linear"])
        if not (self.div_factor and self.final_div_factor):
            raise ArgumentError("div_factor and final_div_factor must be above 0")
        if self.cycle_momentum and max(self.base_momentum, self.max_momentum) >= 1:
            raise ArgumentError("base_momentum and max_momentum must be below 1")

    def _length(self) -> int:
        if self.total_steps is not None:
            return count(self.total_steps, "total_steps")
        if self.epochs is None or self.steps_per_epoch is None:
            raise ArgumentError("OneCycleLR needs total_steps, or epochs and steps_per_epoch")
        return count(self.epochs, "epochs") * count(self.steps_per_epoch, "steps_per_epoch")

    def __call__(self, step: Variable) -> Variable:
        first = self.max_lr / self.div_factor
        return self._cycle(step, first, self.max_lr, first / self.final_div_factor)

    def _momentum(self) -> Callable[[Variable], Variable] | None:
        high, low = self.max_momentum, self.base_momentum
        return (lambda step: self._cycle(step, high, low, high)) if self.cycle_momentum else None

    def _cycle(self, step: Variable, first: float, middle: float, last: float) -> Variable:
        final, turn = self._length() - 1, self.pct_start * self._length() - 1
        corners = [(0, first), (turn, middle), *[(2 * turn, first)] * bool(self.three_phase)]
        *earlier, closing = itertools.pairwise([*corners, (final, last)])
        now = _real(ops.minimum(step, final))
        value = self._between(now, *closing)
        for start, end in reversed(earlier):
            value = ops.where(now <= end[0], self._between(now, start, end), value)
        return value

    def _between(
        self, now: Variable, start: tuple[float, float], end: tuple[float, float]
    ) -> Variable:
        """The value on the way from one (step, value) to another."""
        done = (now - start[0]) / (end[0] - start[0]) if end[0] > start[0] else ops.ones_like(now)
        left = (1 + ops.cos(math.pi * done)) / 2 if self.anneal_strategy == "cos" else 1 - done
        return end[1] + (start[1] - end[1]) * left


@dataclass(frozen=True)
class LinearWarmup(_Schedule):
    """Rises in `warmup_steps` updates to where `lr`, a number or a schedule, then starts."""

    lr: float | Callable[[Variable], Variable | float]
    warmup_steps: int
    start_factor: float = 0.0

    def __post_init__(self) -> None:
        if not callable(self.lr):
            number(self.lr, "lr", 0)
        number(self.start_factor, "start_factor", 0, 1)
        super().__post_init__()

    def _since(self, step: Variable) -> Variable:
        return ops.maximum(step - self.warmup_steps, 0)

    def _momentum(self) -> Callable[[Variable], Variable] | None:
        inner = momentum_schedule(self.lr)
        return None if inner is None else lambda step: inner(self._since(step))

    def __call__(self, step: Variable) -> Variable:
        lr = self.lr(self._since(step)) if callable(self.lr) else self.lr
        rise = (1 - self.start_factor) * _progress(step, self.warmup_steps)
        return lr * (self.start_factor + rise)
