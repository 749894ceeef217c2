"""The GradientMonitor: statistics of each parameter's gradient, and flags for unhealthy ones."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...framework.io.files import PathLike, as_path
from ...framework.io.text import as_cell, printable
from ...framework.runtime.job import current_job
from ...framework.types.dtypes import Array
from ..arguments import count, number
from .callbacks import Callback
from .logs import CsvLog, EventLog

if TYPE_CHECKING:
    from .trainer import Trainer

COLUMNS = ("step", "parameter", "mean_abs", "norm", "flag", "min", "max", "histogram")
MOST_RECORDS = 20_000  # in memory, so that a long fit does not fill it. The logs hold all.


class GradientWarning(UserWarning):
    """A gradient that vanishes, explodes or is not finite."""


@dataclass(frozen=True, eq=False, slots=True)
class GradientRecord:
    """One parameter's gradient at one step. The histogram is of its finite elements."""

    step: int
    parameter: str
    mean_abs: float
    norm: float
    flag: str  # "vanishing", "exploding", "non-finite" or ""
    counts: Array
    edges: Array


class GradientMonitor(Callback):
    """Adds a record of each gradient to `records`, every `every` steps. It keeps the last 20,000.

    It writes them as TensorBoard events under `logdir`, with the losses and metrics, and as rows
    of the file `csv`. A gradient whose mean absolute value is below `vanishing`, whose norm is
    above `exploding`, or that is not finite is flagged, with a `GradientWarning` the first time.
    """

    def __init__(
        self,
        logdir: PathLike | None = None,
        csv: PathLike | None = None,
        every: int = 1,
        vanishing: float = 1e-8,
        exploding: float = 1e3,
        bins: int = 30,
    ) -> None:
        self.logdir = None if logdir is None else as_path(logdir, "a folder for logdir")
        self.csv = None if csv is None else as_path(csv, "a file for csv")
        self.every, self.bins = count(every, "every"), count(bins, "bins")
        self.vanishing = number(vanishing, "vanishing", 0)
        self.exploding = number(exploding, "exploding", 0)
        self.records: list[GradientRecord] = []
        self._warned: set[tuple[str, str]] = set()
        self._events: EventLog | None = None
        self._table: CsvLog | None = None

    def on_fit_start(self, trainer: Trainer) -> None:
        if current_job().rank:
            return
        self._events = self.logdir and EventLog(self.logdir, trainer.step)
        self._table = self.csv and CsvLog(self.csv, COLUMNS, trainer.step)

    def on_after_backward(self, trainer: Trainer, grads: dict[str, Array]) -> None:
        records = [self._record(trainer.step, name, x) for name, x in grads.items()]
        self.records += records
        del self.records[:-MOST_RECORDS]
        if self._table:
            self._table.write([_row(record) for record in records])
        if self._events:
            scalars = {f"gradient_mean_abs/{r.parameter}": r.mean_abs for r in records}
            scalars |= {f"gradient_norm/{r.parameter}": r.norm for r in records}
            histograms = {f"gradient/{r.parameter}": (r.counts, r.edges) for r in records}
            self._events.write(trainer.step, scalars, histograms)
        for record in () if current_job().rank else records:
            if record.flag and (record.parameter, record.flag) not in self._warned:
                self._warned.add((record.parameter, record.flag))
                warnings.warn(
                    f"at step {record.step:,}, the gradient of {printable(record.parameter)} is "
                    f"{record.flag} (mean absolute value {record.mean_abs:.3g}, "
                    f"norm {record.norm:.3g})",
                    GradientWarning,
                    stacklevel=1,
                )

    def _record(self, step: int, name: str, gradient: Array) -> GradientRecord:
        values = np.asarray(gradient, np.float64).ravel()
        finite = values[np.isfinite(values)]
        with np.errstate(over="ignore", invalid="ignore"):
            mean_abs = float(np.abs(values).sum() / max(values.size, 1))
            norm = float(np.sqrt(np.square(values).sum()))
        flag = ""
        if finite.size < values.size:
            flag = "non-finite"
        elif norm > self.exploding:
            flag = "exploding"
        elif values.size and mean_abs < self.vanishing:
            flag = "vanishing"
        return GradientRecord(step, name, mean_abs, norm, flag, *_histogram(finite, self.bins))

    def on_step_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if self._events and (trainer.step - 1) % self.every == 0:
            self._events.write(trainer.step - 1, metrics, {})

    def on_epoch_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if self._events:
            self._events.write(trainer.step - 1, {f"epoch/{k}": x for k, x in metrics.items()}, {})

    def close(self) -> None:
        logs, self._events, self._table = (self._events, self._table), None, None
        with ExitStack() as stack:
            for log in filter(None, logs):
                stack.callback(log.close)


def _histogram(values: Array, bins: int) -> tuple[Array, Array]:
    """Equal bins from the least value to the greatest, however close or far apart those are."""
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    shares = np.linspace(0, 1, bins + 1)
    edges = np.maximum.accumulate(np.clip(low * (1 - shares) + high * shares, low, high))
    return np.histogram(values, edges)[0], edges


def _row(record: GradientRecord) -> list[object]:
    name = as_cell(record.parameter)
    low, high, counts = *record.edges[[0, -1]].tolist(), " ".join(map(str, record.counts))
    return [record.step, name, record.mean_abs, record.norm, record.flag, low, high, counts]
