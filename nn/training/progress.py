"""A fit's progress on stderr: a bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...framework.io.text import printable
from .callbacks import Callback

if TYPE_CHECKING:
    from .trainer import Trainer

BAR_SECONDS, LINE_SECONDS = 0.2, 30.0  # between reports within an epoch


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{printable(name)} {value:.4g}" for name, value in metrics.items())


def _position(trainer: Trainer) -> str:
    end = "" if trainer.last_step is None else f"/{trainer.last_step:,}"
    return f"epoch {trainer.epoch + 1}  step {trainer.step:,}{end}"


class Lines(Callback):
    """A line for each epoch, and now and then within a long one."""

    def on_fit_start(self, trainer: Trainer) -> None:
        self._due = time.monotonic() + LINE_SECONDS

    def on_step_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if time.monotonic() >= self._due:
            self.on_epoch_end(trainer, metrics)

    def on_epoch_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        print(f"{_position(trainer)}  {format_metrics(metrics)}", file=sys.stderr, flush=True)
        self._due = time.monotonic() + LINE_SECONDS


class Bar(Callback):
    """It is drawn between steps, since a thread would take a core from the kernels."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.BarColumn(20),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._due = 0.0

    def on_fit_start(self, trainer: Trainer) -> None:
        self._task = self._bar.add_task("", total=trainer.last_step, completed=trainer.step)
        self._bar.start()

    def on_step_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + BAR_SECONDS
            self._update(
                trainer, trainer.history[-1] | dict(metrics) if trainer.history else metrics
            )
            self._bar.refresh()

    def on_epoch_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        self._update(trainer, metrics)

    def _update(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        text = f"{_position(trainer)}  {format_metrics(metrics)}"
        self._bar.update(self._task, completed=trainer.step, description=text)

    def close(self) -> None:
        self._bar.stop()


def progress_callback() -> Callback:
    return Bar() if sys.stderr.isatty() else Lines()
