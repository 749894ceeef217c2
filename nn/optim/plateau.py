"""A learning rate that falls when a metric stops improving."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from ...framework import Program, State, Variable
from ...framework.context import building, default_main_program
from ...framework.declare import create_global_var
from ...framework.errors import ArgumentError, NotFoundError, ProgramError, describe
from ...framework.hints.public import shows
from ...framework.io.files import scope_of
from ...framework.program import require_program
from ...framework.runtime.scope import Scope
from ...framework.types.dtypes import BOOL, FLOAT64, INT64
from ..arguments import count, number, one_of
from ..naming import unused_prefix
from .schedules import RateFirst

# The options are state too, so that a loaded program goes on without the script that built it.
_DTYPES = {
    **dict.fromkeys(["lr", "factor", "threshold", "min_lr", "eps"], FLOAT64),
    **dict.fromkeys(["patience", "cooldown", "num_bad_epochs", "cooldown_counter"], INT64),
    **dict.fromkeys(["maximizes", "is_relative"], BOOL),
    # A Trainer's sum of the metric, and the rows in it, since the last `step`.
    **{"epoch_sum": FLOAT64, "epoch_rows": INT64},
}
_BEST = re.compile(r"(.*?plateau_\d+\.)best(?:\.(.+))?")  # It ends in the name of its metric.


@shows("of", "step", "get_last_lr", "monitor")
class ReduceLROnPlateau(metaclass=RateFirst):
    """`lr`, multiplied by `factor` once a metric has not improved for more than `patience` epochs.

    Give it to an optimizer as its learning rate. A Trainer tells it the metric `monitor` after each
    epoch, unless that is None. In a loop of your own, call `step`.
    """

    def __init__(
        self,
        lr: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        eps: float = 1e-8,
        *,
        monitor: str | None = "val_loss",
    ) -> None:
        if number(factor, "factor", 0) >= 1:
            raise ArgumentError(f"factor must be below 1, not {factor}")
        if monitor is not None and not (isinstance(monitor, str) and monitor):
            raise ArgumentError(f"monitor is the name of a metric or None, not {describe(monitor)}")
        self._monitor = monitor
        self._first_values = {
            "lr": number(lr, "lr", 0),
            "maximizes": one_of(mode, "mode", ["min", "max"]) == "max",
            "factor": float(factor),
            "patience": count(patience, "patience", 0),
            "threshold": number(threshold, "threshold"),
            "is_relative": one_of(threshold_mode, "threshold_mode", ["rel", "abs"]) == "rel",
            "cooldown": count(cooldown, "cooldown", 0),
            "min_lr": number(min_lr, "min_lr", 0),
            "eps": number(eps, "eps", 0),
        }
        self._states: dict[str, State] = {}

    @classmethod
    def of(cls, program: Program, name: str | None = None) -> Self:
        """The one in a loaded program. Of several, `name` picks one, as "adam_0.plateau_0" does."""
        require_program(program, "ReduceLROnPlateau.of")
        found = cls._all_in(program)
        chosen = [x for key, x in found.items() if name in (None, key)]
        if len(chosen) != 1:
            raise NotFoundError(
                f"name one ReduceLROnPlateau of the program; it has {', '.join(found) or 'none'}"
            )
        return chosen[0]

    @classmethod
    def _all_in(cls, program: Program) -> dict[str, Self]:
        scalars, found = {x.name: x for x in program.states() if not x.ndim}, {}
        for match in filter(None, map(_BEST.fullmatch, scalars)):
            prefix, monitor = match.groups()
            if all(prefix + key in scalars for key in _DTYPES):
                plateau = found[prefix[:-1]] = cls(0, monitor=monitor)
                plateau._states = {key: scalars[prefix + key] for key in _DTYPES}
                plateau._states["best"] = scalars[match.group()]
        return found

    @property
    def monitor(self) -> str | None:
        return self._monitor

    def __call__(self, step: Variable) -> Variable:
        if not self._states:
            prefix = unused_prefix(default_main_program(), f"{building.name_scope}plateau")
            for key, dtype in _DTYPES.items():
                first = self._first_values.get(key, 0)
                self._states[key] = create_global_var([], first, dtype, prefix + key)
            worst = -math.inf if self._first_values["maximizes"] else math.inf
            name = f"{prefix}best" + (f".{self.monitor}" if self.monitor else "")
            self._states["best"] = create_global_var([], worst, FLOAT64, name)
        elif default_main_program().global_block().counterpart(self._states["lr"]) is None:
            raise ProgramError("this ReduceLROnPlateau is part of another program; make a new one")
        return self._states["lr"]

    def step(self, metrics: npt.ArrayLike, scope: Scope | None = None) -> None:
        """Take one epoch's value of the metric. The next run has the rate that follows from it."""
        given = np.asarray(metrics)
        if given.size != 1 or not np.can_cast(given.dtype, FLOAT64):
            raise ArgumentError(f"the metric must be one number, not {describe(metrics)}")
        state = {key: self._read(key, scope) for key in self._built()}
        changes = _after_epoch(state, float(given.item()))
        self._write({**changes, "epoch_sum": 0.0, "epoch_rows": 0}, scope)

    def get_last_lr(self, scope: Scope | None = None) -> list[float]:
        """The rate of the next run, in a list as PyTorch gives it."""
        return [self._read("lr", scope)]

    def _built(self) -> dict[str, State]:
        if not self._states:
            raise ProgramError(
                "this ReduceLROnPlateau is in no program yet; give it to an optimizer as its "
                "learning rate and call minimize, or take ReduceLROnPlateau.of(program)"
            )
        return self._states

    def _scope(self, scope: Scope | None) -> Scope:
        return scope_of(self._built()["lr"].program, scope)

    def _read(self, key: str, scope: Scope | None = None) -> Any:
        return self._scope(scope).storage(self._states[key]).item()

    def _write(self, values: Mapping[str, float], scope: Scope | None = None) -> None:
        self._scope(scope).update({self._states[key]: x for key, x in values.items()})


def _after_epoch(state: Mapping[str, Any], value: float) -> dict[str, float]:
    lr, best, cooling = state["lr"], state["best"], state["cooldown_counter"]
    margin = state["threshold"] if state["maximizes"] else -state["threshold"]
    bar = best * (1 + margin) if state["is_relative"] else best + margin
    improved = value > bar if state["maximizes"] else value < bar
    bad_epochs = 0 if improved or cooling else state["num_bad_epochs"] + 1
    cooling = max(cooling - 1, 0)
    if bad_epochs > state["patience"]:
        lower = max(lr * state["factor"], state["min_lr"])
        lr = lower if lr - lower > state["eps"] else lr
        bad_epochs, cooling = 0, state["cooldown"]
    best = value if improved else best
    return {"lr": lr, "best": best, "num_bad_epochs": bad_epochs, "cooldown_counter": cooling}
