"""What a Trainer calls as it goes: the base class, checkpoints and early stopping."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ...executor.distributed.ranks import ranks
from ...executor.distributed.state import own_form
from ...executor.saving import is_saved_together, save
from ...framework import Program, State
from ...framework.errors import ArgumentError, FileError, RunError
from ...framework.hints.calls import Checked
from ...framework.io.atomic import check_writable
from ...framework.io.files import PathLike, as_path
from ...framework.runtime.job import current_job
from ...framework.types.dtypes import Array
from ..arguments import count, number, one_of

if TYPE_CHECKING:
    from .trainer import Trainer


class Callback(metaclass=Checked):
    """The base of callbacks. Override the methods that you need."""

    every: int = 1  # `on_after_backward` is called where `trainer.step` is a multiple of this

    def on_fit_start(self, trainer: Trainer) -> None:
        """Before the first step, and after a resume."""

    def on_after_backward(self, trainer: Trainer, grads: dict[str, Array]) -> None:
        """Between the backward pass and the update: the weights are still the old ones.

        `grads` has each trained parameter's gradient by the parameter's name: dense, and before
        accumulation and clipping. What it holds afterwards is applied.
        """

    def on_step_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """After each update, with the batch's loss and metrics."""

    def on_epoch_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """After each epoch and its validation, with the means."""

    def on_fit_end(self, trainer: Trainer) -> None:
        """After the last step, or a stop. It is not called after an error."""

    def close(self) -> None:
        """Last of all, after an error too."""


def _written(program: Program) -> dict[State, State | None]:
    """The state that steps change, each with the form in which this rank has it, if it does."""
    written = (x for x in program.states() if x in program.global_block().writes)
    return {x: own_form(program.scope, x) for x in written}


def _sign_of(mode: str) -> int:
    return 1 if one_of(mode, "mode", ["min", "max"]) == "min" else -1


def _require_measured(watcher: Callback, monitor: str, trainer: Trainer) -> None:
    if monitor not in trainer.metric_names:
        raise ArgumentError(
            f"{type(watcher).__name__} watches {monitor!r}, but this fit measures "
            f"{', '.join(trainer.metric_names)}; name one of those, or give fit validation data"
        )


class Checkpoint(Callback):
    """Saves the program to a `.opg` file: every `every` steps or else each epoch, and at the end.

    With `monitor` it saves only after an epoch in which that metric is the best so far.
    State that training has made non-finite is an error, and is not saved.
    """

    def __init__(
        self,
        path: PathLike,
        every: int | None = None,
        *,
        monitor: str | None = None,
        mode: str = "min",
    ) -> None:
        if every is not None and monitor is not None:
            raise ArgumentError("a monitor is measured after each epoch; give it or every")
        self._monitor, self._sign = monitor, _sign_of(mode)
        self.path = as_path(path, "a checkpoint")
        if self.path.suffix.lower() != ".opg":
            raise FileError(f"cannot write a checkpoint to {self.path}: only .opg keeps state")
        self._interval = None if every is None else count(every, "every")
        self.saved_step: int | None = None
        self._exempt: set[str] = set()

    def on_fit_start(self, trainer: Trainer) -> None:
        if not current_job().rank:
            check_writable(self.path)
        self.saved_step = None
        self._exempt = set(self._not_finite(trainer))  # a running minimum, for one
        self._best = math.inf
        if self._monitor is not None:
            _require_measured(self, self._monitor, trainer)
            known = trainer._validate() if trainer._has_resumed else {}
            self._best = self._sign * known.get(self._monitor, self._sign * math.inf)

    def on_step_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if self._interval and trainer.step % self._interval == 0:
            self._save(trainer)

    def on_epoch_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if self._monitor is None:
            if not self._interval:
                self._save(trainer)
        elif (value := self._sign * metrics[self._monitor]) < self._best:
            self._best = value
            self._save(trainer)

    def on_fit_end(self, trainer: Trainer) -> None:
        if self._monitor is None:
            self._save(trainer)

    @staticmethod
    def _not_finite(trainer: Trainer) -> list[str]:
        written, scope = _written(trainer.program), trainer.program.scope
        own = [x is not None and not np.isfinite(scope.storage(x)).all() for x in written.values()]
        return [x.name for x in itertools.compress(written, ranks().on_any(own))]

    def _save(self, trainer: Trainer) -> None:
        # A finite loss can still have a gradient that is not.
        if spoilt := [x for x in self._not_finite(trainer) if x not in self._exempt]:
            raise RunError(
                f"{spoilt[0]} is not finite after {trainer.step:,} steps, so it is not saved"
            )
        trainer._collect_state()
        if not current_job().rank or is_saved_together(trainer.program.scope):
            save(trainer.program, self.path)
        self.saved_step = trainer.step


class EarlyStopping(Callback):
    """Stops once `monitor` has not improved by more than `min_delta` for `patience` epochs.

    With `restore_best`, the fit ends with the state and the step of the best epoch.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str = "min",
        restore_best: bool = False,
    ) -> None:
        self.monitor = monitor
        self.patience = count(patience, "patience")
        self.min_delta = number(min_delta, "min_delta", 0)
        self.restore_best = bool(restore_best)
        self._sign = _sign_of(mode)
        self._reset()

    def _reset(self) -> None:
        self.best = self._sign * math.inf
        self.best_step: int | None = None
        self._waited = 0
        self._state: dict[str, Array] = {}

    def on_fit_start(self, trainer: Trainer) -> None:
        _require_measured(self, self.monitor, trainer)
        self._reset()

    def on_epoch_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        value = metrics[self.monitor]
        if self._sign * (self.best - value) > self.min_delta:
            self.best, self.best_step, self._waited = value, trainer.step, 0
            if self.restore_best:
                held = (*_written(trainer.program).values(), *trainer._plateaus.states)
                self._state = {x.name: trainer.program.scope[x] for x in held if x is not None}
            return
        self._waited += 1
        if self._waited >= self.patience:
            trainer.stop()

    def on_fit_end(self, trainer: Trainer) -> None:
        if self.restore_best and self.best_step is not None:
            scope = trainer.program.scope
            scope.update(self._state)
            scope.step = self.best_step
            for state, own in _written(trainer.program).items():
                if own is not state:  # A checkpoint may have left a later value whole on rank 0.
                    scope.release(state)
