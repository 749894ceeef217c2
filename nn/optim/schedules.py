"""Learning-rate schedules: callables that build the rate from the int64 count of updates so far."""

from __future__ import annotations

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
from ..arguments import count, number


class _RateFirst(Checked):
    """Explains a call that starts with an optimizer, as those of PyTorch's schedules do."""

    def __call__(cls, *args: Any, **kwargs: Any):
        if args and hasattr(args[0], "minimize"):
            raise ArgumentError(
                f"a schedule is an optimizer's learning rate: write Adam({cls.__name__}(lr, ...))"
            )
        return super().__call__(*args, **kwargs)


@habits.explains("a schedule", habits.SCHEDULE)
class _Schedule(metaclass=_RateFirst):
    def __post_init__(self) -> None:
        """Each `int` field counts updates, from 1 up. Each `float` is a rate or a factor."""
        ours: Any = next(cls for cls in type(self).__mro__ if cls.__module__ == __name__)
        for field in fields(ours):  # Those that a user's subclass adds are its own to check.
            if field.type == "int":
                count(getattr(self, field.name), field.name)
            elif field.type == "float":
                number(getattr(self, field.name), field.name, 0)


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

    def __call__(self, step: Variable) -> Variable:
        lr = self.lr(ops.maximum(step - self.warmup_steps, 0)) if callable(self.lr) else self.lr
        rise = (1 - self.start_factor) * _progress(step, self.warmup_steps)
        return lr * (self.start_factor + rise)
