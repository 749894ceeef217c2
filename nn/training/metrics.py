"""What a Trainer reports of an epoch: means of variables, and metrics computed in Python."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ...framework import Program, Variable
from ...framework.errors import ArgumentError
from ...framework.hints.calls import Checked
from ...framework.hints.public import shows
from ...framework.types.dtypes import Array

Metrics: TypeAlias = dict[str, float]


@shows()
class Metric(metaclass=Checked):
    """A number that `function` computes in Python, from all of an epoch's values of `variables`.

    It gets an array for each of them, in which the batches are joined along the first axis.
    """

    def __init__(self, function: Callable[..., Any], *variables: Variable | str) -> None:
        if not callable(function) or not variables:
            raise ArgumentError(
                'a Metric takes a function and what it reads, as in og.Metric(f1, "y", "logits")'
            )
        self.function, self.variables = function, variables


@dataclass(frozen=True)
class Measures:
    """By the names under which they are reported. Variables are given by their names."""

    means: Mapping[str, str]
    computed: Mapping[str, tuple[Callable[..., Any], Sequence[str]]]

    @staticmethod
    def of(program: Program, given: Any) -> Measures:
        """Those of a Trainer's argument `metrics`."""
        if not isinstance(given, Mapping):
            several = isinstance(given, Iterable) and not isinstance(given, (str, Variable))
            given = {_name_of(program, x): x for x in (given if several else [given])}
        means, computed = {}, {}
        for name, x in given.items():
            if isinstance(x, Metric):
                computed[str(name)] = x.function, [program.var(y).name for y in x.variables]
            else:
                means[str(name)] = _name_of(program, x)
        return Measures(means, computed)

    @property
    def names(self) -> list[str]:
        return [*self.means, *self.computed]

    @property
    def fetches(self) -> list[str]:
        return [*self.means.values(), *(x for _, read in self.computed.values() for x in read)]

    def within(self, variables: Collection[str]) -> Measures:
        """Those that need only these variables."""
        return Measures(
            {k: x for k, x in self.means.items() if x in variables},
            {k: x for k, x in self.computed.items() if all(y in variables for y in x[1])},
        )


def _name_of(program: Program, x: Any) -> str:
    if isinstance(x, Metric):
        return getattr(x.function, "__name__", "metric")
    if callable(x) and not isinstance(x, Variable):
        raise ArgumentError('say what a metric in Python reads: og.Metric(function, "y", "logits")')
    return program.var(x).name


class Tally:
    """Gathers the fetches of one batch after another. In a mean, each weighs as its rows do."""

    def __init__(self, measures: Measures) -> None:
        self._measures, self.rows, self._sums = measures, 0, [0.0] * len(measures.means)
        self._read: list[Sequence[Array]] = []

    def add(self, fetched: Sequence[Array], rows: int) -> Metrics:
        """Gives the batch's own means."""
        values = [mean_of(x) for x in fetched[: len(self._sums)]]
        self.rows += rows
        for at, value in enumerate(values if rows else ()):
            self._sums[at] += value * rows
        if self._measures.computed:
            self._read.append(fetched[len(values) :])
        return dict(zip(self._measures.means, values, strict=True))

    def result(self) -> Metrics:
        means = (total / self.rows if self.rows else math.nan for total in self._sums)
        found = dict(zip(self._measures.means, means, strict=True))
        batches = zip(*self._read, strict=True)
        for name, (function, read) in self._measures.computed.items():
            value = function(*[np.concatenate([*map(np.atleast_1d, next(batches))]) for _ in read])
            if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
                raise ArgumentError(f"the metric {name} must give one number, not {value!r:.60}")
            found[name] = float(value)
        return found


def mean_of(array: Array) -> float:
    return float(array.mean(dtype=np.float64) if array.ndim else array)
