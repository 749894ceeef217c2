"""Connectionist temporal classification: the loss of labels that are not aligned with time.

A *path* gives each time step a class. It spells a target if that is left once repeats are merged
and blanks dropped. The paths that do so walk through the *states* blank, label 0, blank, label 1,
..., blank. In each step they stay, go on by one, or skip a blank between two different labels.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ShapeError
from ...framework.types.dims import Size, minimum
from ...framework.types.dtypes import Number
from ...framework.types.shapes import as_int
from ..control.loops import scan
from ..math.arithmetic import maximum
from ..math.elementwise import where
from ..math.exponential import exp, log
from ..operands import Operand, as_indices, as_variable, require_dtype
from ..reduce.cumulative import cumsum
from ..reduce.reduction import max, mean, sum
from ..tensor.axes import flatten
from ..tensor.checks import bind_dim, check
from ..tensor.creation import iota, stop_gradient, zeros
from ..tensor.indexed import gather, index_select
from ..tensor.joining import stack
from ..tensor.padding import pad
from ..tensor.views import expand, pad_axis, reshape, slice_axis
from .options import require_choice, require_shape

Lengths: TypeAlias = "Operand | Sequence[Any]"


def _log_sum(*terms: Variable) -> Variable:
    """`log(sum(exp(terms)))`. Where all are -inf, its derivatives are 0 and not NaN."""
    peak = stop_gradient(functools.reduce(maximum, terms))
    unreached = peak == -math.inf
    shift = where(unreached, 0, peak)
    total = functools.reduce(operator.add, (exp(term - shift) for term in terms))
    return log(where(unreached, 1, total)) + peak


def _from_earlier_state(x: Variable, distance: int, fill: Number = -math.inf) -> Variable:
    return pad(x, (distance, -distance), value=fill)


def _within(lengths: Variable, most: Size, what: str) -> Variable:
    valid = (lengths >= 0) & (lengths <= most)
    return check(lengths, valid, f"the {what} length {{value}} is not from 0 to {{0}}", most)


def _dim_of_longest(lengths: Variable, name: str) -> Size:
    """A dim that the run binds. It is 0 if there are no lengths."""
    return bind_dim(max(pad(lengths, (0, 1))), name)


def _up_to_longest(x: Variable, axis: int, lengths: Variable) -> Variable:
    """Without the padding that all examples have."""
    longest = _dim_of_longest(flatten(lengths), "longest")
    return slice_axis(x, axis, 0, minimum(longest, x.shape[axis]))


@register
class CtcLoss(CompositeOp):
    """For each padded target, the negated logarithm of the summed chances of its paths."""

    type = "ctc_loss"
    blank: int = 0

    def decompose(
        self, x: Variable, targets: Variable, input_lengths: Variable, target_lengths: Variable
    ) -> Variable:
        self._validate(x, targets, input_lengths, target_lengths)
        input_lengths = _within(input_lengths, x.shape[0], "input")[:, None]
        target_lengths = _within(target_lengths, targets.shape[1], "target")[:, None]
        x, targets = _up_to_longest(x, 0, input_lengths), _up_to_longest(targets, 1, target_lengths)
        states = self._states(targets, target_lengths, x.shape[2])
        may_skip = states != _from_earlier_state(states, 2, self.blank)

        def step(totals: Variable, now: Sequence[Variable]) -> tuple[Variable, None]:
            time, scores = now
            skipped = where(may_skip, _from_earlier_state(totals, 2), -math.inf)
            reached = _log_sum(totals, _from_earlier_state(totals, 1), skipped) + scores
            return where(time < input_lengths, reached, totals), None

        first = where(iota(states.shape[1]) == 0, zeros(states.shape, x.dtype), -math.inf)
        scores = gather(x, 2, expand(states, (x.shape[0], *states.shape)))
        totals, _ = scan(step, first, (iota(x.shape[0]), scores))
        ends = (gather(v, 1, 2 * target_lengths) for v in (totals, _from_earlier_state(totals, 1)))
        return -flatten(_log_sum(*ends))

    def _validate(self, x: Variable, targets: Variable, *lengths: Variable) -> None:
        require_dtype(self.type, "f", x)
        require_dtype(self.type, "i", targets, *lengths)
        if x.ndim != 3 or targets.ndim != 2:
            raise ShapeError(
                "ctc_loss needs log_probs [time, batch, classes] and targets [batch, labels], "
                f"not {x} and {targets}"
            )
        require_shape(self, targets, (x.shape[1], targets.shape[1]), f"targets for {x}")
        for given, role in zip(lengths, ("input_lengths", "target_lengths"), strict=True):
            require_shape(self, given, (x.shape[1],), f"{role} for {x}")
        what = f"the blank {self.blank} is not one of the classes of {x}"
        self.require_at_most(0, as_int(self.blank, "blank"), what)
        self.require_at_most(self.blank + 1, x.shape[2], what)

    def _states(self, targets: Variable, lengths: Variable, classes: Size) -> Variable:
        """The class of each state. The padding of a target may hold anything."""
        labels = where(iota(targets.shape[1]) < lengths, targets, self.blank)
        message = "the target {value} is not one of the {0} classes"
        labels = check(labels, (labels >= 0) & (labels < classes), message, classes)
        return pad_axis(labels, 1, 1, 2 * targets.shape[1] + 1, step=2, value=self.blank)

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        """PyTorch adds `exp(x)` to the derivative, which a `log_softmax` before it cancels."""
        derivative, *others = super().backward(cotangents, wanted)
        given = [derivative, cotangents[0], self.outputs[0], self.inputs[0]]
        derivative, g, losses, x = self.for_computing(given)
        g = where((losses == math.inf) & (g != 0), math.nan, g)
        is_used = iota(x.shape[0])[:, None, None] < self.inputs[2][:, None]
        return derivative + where(is_used, g[:, None] * exp(where(is_used, x, 0)), 0), *others


def _as_lengths(lengths: Lengths, what: str) -> Variable:
    """A vector. A list may hold dims and variables."""
    if isinstance(lengths, (list, tuple)) and not all(isinstance(n, Integral) for n in lengths):
        lengths = stack([as_variable(n) for n in lengths])
    return flatten(as_indices(lengths, what))


def _longest(given: Lengths, lengths: Variable) -> Size:
    """A number if the lengths were given as numbers, and else a dim that the run binds."""
    if isinstance(given, (list, tuple, np.ndarray)) and all(isinstance(n, Integral) for n in given):
        return int(np.max(np.asarray(given), initial=0))
    return _dim_of_longest(lengths, "labels")


def _padded(targets: Variable, lengths: Variable, longest: Size) -> Variable:
    """Targets that follow each other in a vector, as rows."""
    total = sum(_within(lengths, targets.shape[0], "target"))
    message = "the target lengths add up to {value}, but there are {0} labels"
    total = check(total, total == targets.shape[0], message, targets.shape[0])
    places = (cumsum(lengths, 0) - lengths)[:, None] + iota(longest)
    return index_select(targets, 0, where(places < total, places, 0))


@op_function
def ctc_loss(
    log_probs: Operand,
    targets: Operand,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Variable:
    """The connectionist temporal classification loss of `log_probs` [time, batch, classes].

    `targets` is [batch, labels] with any padding, or all targets in one vector. The "mean" divides
    each loss by its target's length first. A target that cannot fit has an infinite loss, or 0 with
    `zero_infinity`. As in PyTorch, the gradient is right only behind a `log_softmax`.
    """
    require_choice(reduction, "reduction", "mean", "sum", "none")
    x, targets = as_variable(log_probs), as_indices(targets, "targets")
    frames = _as_lengths(input_lengths, "input_lengths")
    labels = _as_lengths(target_lengths, "target_lengths")
    if is_single := x.ndim == 2:
        x, targets = x[:, None], targets[None] if targets.ndim == 1 else targets
    elif targets.ndim == 1:
        targets = _padded(targets, labels, _longest(target_lengths, labels))
    losses = CtcLoss(blank=blank)(x, targets, frames, labels)
    losses = where(losses == math.inf, 0, losses) if zero_infinity else losses
    if reduction == "none":
        return reshape(losses, ()) if is_single else losses
    return sum(losses) if reduction == "sum" else mean(losses / maximum(labels, 1))
