"""Ops that pass values on unchanged, and decide what a gradient or a test clone makes of them."""

from __future__ import annotations

from collections.abc import Sequence

from ...framework import Block, CompositeOp, Variable, register
from ...framework.errors import ProgramError
from ...framework.rewrite import replay
from ..tensor.creation import identity, zeros_like


@register
class ByMode(CompositeOp):
    """The first input, but in a test clone the second."""

    type = "by_mode"

    def decompose(self, training: Variable, testing: Variable) -> Variable:
        if training.type != testing.type:
            raise ProgramError(f"by_mode needs one type, but got {training} and {testing}")
        return identity(training)

    def test_form(self, training: Variable, testing: Variable) -> Variable:
        return testing


@register
class CustomGradient(CompositeOp):
    """Its first `results` inputs, as if they were computed from the inputs that follow.

    The block `rule` gives the gradients of those. It takes a cotangent for each result, and then
    all of the op's inputs.
    """

    type = "custom_gradient"
    rule: Block
    results: int

    def decompose(self, *inputs: Variable) -> list[Variable]:
        results, types = inputs[: self.results], [x.type for x in inputs]
        taken, given = ([x.type for x in xs] for xs in (self.rule.inputs, self.rule.outputs))
        if taken != types[: self.results] + types or given != types[self.results :][: len(given)]:
            raise ProgramError(f"the rule of custom_gradient does not fit its inputs {inputs}")
        return [identity(x) for x in results]

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        pairs = zip(cotangents, self.outputs, strict=True)
        seeds = [zeros_like(x) if g is None else g for g, x in pairs]
        # The rule reads the outputs, so that a second derivative comes back through it.
        found = replay(self.rule, [*seeds, *self.outputs, *self.inputs[self.results :]])
        return [*[None] * self.results, *found, *[None] * len(wanted)][: len(wanted)]
