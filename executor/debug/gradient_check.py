"""Checking gradient rules against finite differences."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...framework import OperatorWithKernel, Program, Variable
from ...framework.autodiff.derivatives import gradients
from ...framework.declare import data
from ...framework.errors import ArgumentError, DTypeError, GradientError
from ...framework.hints.calls import checked
from ...framework.liveness import needed_ops
from ...framework.op_functions import variables_in
from ...framework.program import program_guard
from ...framework.registry import op_function_named
from ...framework.runtime.random import run_key
from ...framework.types.dtypes import FLOAT64, Array, is_float
from ...framework.types.shapes import as_int
from ..distributed.ranks import RunOnRanks

_ELEMENTS = 32  # of one input that are moved one by one; a random direction covers the others
_ORDINALS = {1: "gradient", 2: "second gradient"}


@checked
def check_gradients(
    function: Callable[..., Any],
    inputs: Sequence[Any] | Array,
    order: int = 2,
    *,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
    seed: int = 0,
) -> None:
    """Raise a `GradientError` unless the gradients of `function` match finite differences.

    `function` is an op, or builds ops from one variable for each of the sample arrays `inputs`.
    Floats are run as float64, and each is checked up to `order`, with random cotangents. Choose
    samples away from kinks, where finite differences mean nothing.
    """
    if isinstance(function, type) and issubclass(function, OperatorWithKernel):
        function = function()
    samples = [inputs] if isinstance(inputs, np.ndarray) else inputs
    if not callable(function) or not isinstance(samples, (list, tuple)):
        raise ArgumentError("check_gradients takes an op or a function, and a list of arrays")
    if as_int(order, "the order") < 1 or not step > 0:
        raise ArgumentError(f"the order and the step must be positive, not {order} and {step}")
    check = _Check(Program(seed), {}, np.random.default_rng(abs(seed)), step, rtol, atol)
    with program_guard(check.program):
        arguments = [None if x is None else check.declare(x) for x in samples]
        labels = {
            x: f"input {position}{_parameter_name(function, position)}"
            for position, x in enumerate(arguments)
            if x is not None and is_float(x.dtype)
        }
        targets = [x for x in variables_in([function(*arguments)]) if is_float(x.dtype)]
        _require_checkable(labels, targets)
        name = getattr(function, "type", getattr(function, "__name__", "the function"))
        for level in range(1, order + 1):
            what = f"the {_ORDINALS.get(level, f'gradient of order {level}')} of {name}"
            # The next order also differentiates for this scale, since a rule is a function of its
            # cotangent too.
            scale = check.declare(1.0)
            targets = check.compare(targets, scale, labels, what)
            labels[scale] = "its cotangent"


def _parameter_name(function: Callable[..., Any], position: int) -> str:
    if isinstance(function, OperatorWithKernel):
        function = getattr(function, "decompose", function.infer)
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return ""
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return f" ({named[position]})" if position < len(named) else ""


def _require_checkable(inputs: dict[Variable, str], outputs: Sequence[Variable]) -> None:
    if not inputs or not outputs:
        missing = "output" if inputs else "input"
        raise ArgumentError(f"there is no gradient to check: no {missing} is a float")
    for x in outputs:
        if x.dtype != FLOAT64:
            raise DTypeError(
                f"finite differences need float64, but float64 inputs give {x}; "
                "let the output's dtype follow the inputs'"
            )


@dataclass
class _Check:
    program: Program
    feed: dict[Variable, Array]
    generator: np.random.Generator
    step: float
    rtol: float
    atol: float

    def declare(self, sample: Any) -> Variable:
        if isinstance(sample, Variable):
            raise ArgumentError(f"check_gradients takes sample arrays, not the variable {sample}")
        array = np.asarray(sample)
        array = array.astype(FLOAT64) if is_float(array.dtype) else array
        variable = data(f"input_{len(self.feed)}", array.shape, array.dtype)
        self.feed[variable] = array
        return variable

    def evaluate(self, outputs: Sequence[Variable], changed: dict[Variable, Array]) -> list[Array]:
        """Every evaluation has the same key, so that random ops draw the same."""
        readers = [op for op in self.program.global_block().ops if not op.writes_state]
        ops = needed_ops(readers, outputs)
        values = {x: self.program.scope.storage(x) for x in self.program.states()}
        run = RunOnRanks(run_key(self.program.seed, 0))
        return run.evaluate(ops, {**values, **self.feed, **changed}, outputs)

    def compare(
        self, targets: Sequence[Variable], scale: Variable, labels: dict[Variable, str], what: str
    ) -> list[Variable]:
        """Check the gradients of a random weighted sum of `targets`, and give them."""
        build = op_function_named
        weights = [(build("rand")(x.shape, FLOAT64) * 2 - 0.5) * scale for x in targets]
        found = gradients(targets, list(labels), weights)
        found = [
            build("full")(x.shape, 0, FLOAT64) if g is None else g
            for x, g in zip(labels, found, strict=True)
        ]
        terms = [x * weight for x, weight in zip(targets, weights, strict=True)]
        for (x, label), gradient in zip(labels.items(), self.evaluate(found, {}), strict=True):
            self._compare_input(terms, x, gradient, f"{what} for {label}")
        return found

    def _compare_input(
        self, terms: Sequence[Variable], x: Variable, gradient: Array, what: str
    ) -> None:
        mismatches = []
        for where, direction in self._directions(gradient.shape):
            expected, noise = self._slope(terms, x, direction)
            if not np.isfinite(expected):
                raise GradientError(
                    f"{what} cannot be checked: the values near the sample are not finite{where}"
                )
            given = float(np.sum(gradient[direction != 0] * direction[direction != 0]))
            gap = abs(given - expected)
            if not gap <= self.atol + self.rtol * abs(expected) + noise:
                mismatches.append((gap if np.isfinite(gap) else np.inf, where, given, expected))
        if mismatches:
            gap, where, given, expected = max(mismatches)
            raise GradientError(
                f"{what} is off by {gap:.3g}{where}: the rules give {given:.6g}, "
                f"and finite differences {expected:.6g}"
            )

    def _directions(self, shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
        size = int(np.prod(shape))
        for flat in self.generator.permutation(size)[:_ELEMENTS]:
            direction = np.zeros(shape)
            direction.flat[flat] = 1
            index = [int(i) for i in np.unravel_index(flat, shape)]
            yield f" at {index}" if shape else "", direction
        if size > _ELEMENTS:
            yield " along a random direction", self.generator.standard_normal(shape)

    def _slope(
        self, terms: Sequence[Variable], x: Variable, direction: Array
    ) -> tuple[float, float]:
        """The central difference of the sum of `terms`, and how much of it may be rounding."""
        after, before = (
            self.evaluate(terms, {x: np.asarray(self.feed[x] + distance * direction)})
            for distance in (self.step, -self.step)
        )
        if [a.shape for a in after] != [b.shape for b in before]:
            raise GradientError("an output changes its size at the sample; choose another")
        with np.errstate(invalid="ignore"):
            pairs = [(a[a != b], b[a != b]) for a, b in zip(after, before, strict=True)]
            change = sum(float(np.sum(a - b)) for a, b in pairs)
        size = sum(float(np.sum(np.abs(a[np.isfinite(a)]))) for a in after)
        return change / (2 * self.step), 8 * float(np.finfo(FLOAT64).eps) * size / self.step
