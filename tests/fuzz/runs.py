"""Interpreters that run a program in float64: plainly, with bounds, or shaken by its rounding."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

import opgraph as og
from opgraph.executor.cpu.claims import winograd
from opgraph.framework.runtime.interpreter import Run
from opgraph.framework.types.dtypes import FLOAT32
from opgraph.ops.control.blocks import ControlFlowOp

from .rounding import Ball, are_whole, in_float64, rule_for, unit, wide

_BALLS = SimpleNamespace(
    asarray=lambda value, dtype: Ball.of(np.asarray(value, dtype)),
    empty=lambda shape, dtype: Ball(wide(np.zeros(shape, dtype)), np.zeros(shape)),
)
_FLOAT64 = SimpleNamespace(
    asarray=np.asarray, empty=lambda shape, dtype: wide(np.zeros(shape, dtype))
)


@dataclass(frozen=True)
class Float64Run(Run):
    """Takes every float for a float64."""

    xp: object = field(default_factory=lambda: _FLOAT64)

    def apply(self, op, values):
        for requirement in op.requirements:
            requirement.check(self.sizes)
        with np.errstate(all="ignore"):
            if op.communicates:  # with one rank
                return values
            if op.type == "conv" and winograd.Winograd().refusal(op, [True] * 3) is None:
                return [self.blur(*op.run(self, values), self._winograd_error(op, values))]
            if rule := rule_for(op):
                found = self.compute(rule, op.bound(self.sizes), values)
                return found if op.gives_tuple else [found]
            if op.writes_state or isinstance(op, (og.CompositeOp, ControlFlowOp)):
                return op.run(self, values)
            return self.make(op, values)

    def _winograd_error(self, op, values):
        """The method's terms are each element of a window times each tap, at most four times."""
        x, w, *bias = (v if isinstance(v, Ball) else Ball.of(v) for v in values)
        taps = np.broadcast_to(w.size.sum((2, 3), keepdims=True), w.mid.shape)
        sizes = [x.size, 4 * taps, *(b.size for b in bias)]
        (size,) = Float64Run(self.key, self.sizes).call(op.body, sizes)
        exact = are_whole(x, w, *bias) and not (x.radius.any() or w.radius.any())
        return np.where(exact & (size < 2**22), 0, (w.mid.shape[1] + 12) * unit(FLOAT32) * size)

    def blur(self, value, radius):
        return value

    def compute(self, rule, op, arrays):
        return in_float64(op, *arrays)

    def make(self, op, arrays):
        return [wide(x) for x in Run(self.key, self.sizes).apply(op, arrays)]


@dataclass(frozen=True)
class BoundedRun(Float64Run):
    """Runs on balls."""

    xp: object = field(default_factory=lambda: _BALLS)

    def blur(self, ball, radius):
        return Ball.of(ball.mid, ball.radius + np.where(np.isfinite(ball.mid), radius, 0))

    def compute(self, rule, op, balls):
        return rule(op, *balls)

    def make(self, op, balls):
        return [Ball.of(x) for x in super().make(op, [x.certain() for x in balls])]


@dataclass(frozen=True)
class ShakenRun(Float64Run):
    """Moves each result up or down by all that its op may round. Unlike radii, the moves cancel."""

    generator: np.random.Generator | None = None

    def compute(self, rule, op, arrays):
        found = rule(op, *map(Ball.of, arrays))
        if op.gives_tuple or found.mid.dtype.kind != "f":
            return super().compute(rule, op, arrays)
        return self.blur(found.mid, found.radius)

    def blur(self, array, radius):
        shape = array.shape * (self.generator.random() < 0.5)  # Equal numbers round alike.
        return np.asarray(array + self.generator.choice([-1, 1], shape) * np.nan_to_num(radius))
