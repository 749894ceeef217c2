"""Splits a block into a forward block that also gives residuals, and blocks for its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....framework import Block, Variable
from ....framework.autodiff.backward import backpropagate, downstream
from ....framework.block import trace
from ....framework.context import current_block, without_collector
from ....framework.liveness import needed_ops
from ....framework.program import program_guard
from ....framework.rewrite import Values, replay_ops, rewrite_ops
from ....ops.control.blocks import read_in
from ....ops.control.residuals import Trip, decomposed, described
from ....ops.tensor.creation import StopGradient


@dataclass(frozen=True)
class _Joint:
    """A copy of the forward ops, followed by their gradient."""

    block: Block
    copies: Values
    cotangents: Sequence[Variable]
    gradients: Sequence[Variable | None]  # for each input of the forward block


class Split:
    """`forward` gives the source's outputs, and then the residuals: what its gradient reads.

    Residuals are outputs like any other. A second derivative sends cotangents to them, so a
    gradient must be able to start from them too.
    """

    def __init__(self, source: Block, wanted: Sequence[bool]) -> None:
        self._source = source
        self.forward = block = self._trace(lambda *xs: decomposed(source, xs), source.inputs)
        self._stopped = {
            x
            for op in block.ops
            for x in op.outputs
            if x.stop_gradient or isinstance(op, StopGradient)
        }
        asked = [x for x, want in zip(block.inputs, wanted, strict=True) if want]
        active = downstream(block.ops, asked, self._stopped)
        block.outputs += self._residuals([x in active for x in block.outputs], wanted)
        self.is_active = [x in active for x in block.outputs]

        ends = [*block.inputs, *block.outputs]
        widest, _ = self._gradient(ends, self.is_active, wanted)
        read = read_in(widest)
        self.saved = [at for at, x in enumerate(widest.inputs[: len(ends)]) if x in read]
        self._saved = [ends[at] for at in self.saved]

    def gradient(self, seeded: Sequence[bool], wanted: Sequence[bool]) -> tuple[Block, list[int]]:
        """A block from the `saved` values and the cotangents to gradients, and whose those are."""
        return self._gradient(self._saved, seeded, wanted)

    def _trace(self, build: Callable[..., Sequence[Variable]], inputs: Sequence[Variable]) -> Block:
        with without_collector(), program_guard(self._source.program):
            return trace(build, described(inputs), self._source.ids)

    def _joint(self, seeded: Sequence[bool], wanted: Sequence[bool]) -> _Joint:
        forward, copies, gradients = self.forward, Values(), []
        targets = [x for x, is_seeded in zip(forward.outputs, seeded, strict=True) if is_seeded]

        def build(*given: Variable) -> list[Variable]:
            block = current_block()
            copies.update(zip(forward.inputs, given, strict=False))
            rewrite_ops(block, forward.ops, copies, replayed=True)
            inputs = [x for x, want in zip(given, wanted, strict=False) if want]
            found = backpropagate(
                list(block.ops),
                [copies[x] for x in targets],
                given[len(wanted) :],
                inputs,
                {copies[x] for x in self._stopped},
            )
            gradients.extend(map(dict(zip(inputs, found, strict=True)).get, given[: len(wanted)]))
            return [x for x in found if x is not None]

        block = self._trace(build, [*forward.inputs, *targets])
        return _Joint(block, copies, block.inputs[len(wanted) :], gradients)

    def _residuals(self, seeded: Sequence[bool], wanted: Sequence[bool]) -> list[Variable]:
        """They are values of the forward ops alone, since those serve derivatives of any order."""
        joint = self._joint(seeded, wanted)
        originals = {copy: x for x, copy in joint.copies.items()}
        trip = Trip(joint.block, [], [x for x in joint.block.vars.values() if x not in originals])
        free = {joint.copies[x] for x in [*self.forward.inputs, *self.forward.outputs]}
        # A product reads its operands from memory, so to compute one again takes a pass of its own.
        products = (
            op
            for op in needed_ops(joint.block.ops, joint.block.outputs, originals)
            if op.is_product
        )
        operands = dict.fromkeys(_viewed(x) for op in products for x in op.inputs)
        kept = [x for x in operands if x in trip.varying and x in originals and x not in free]
        return [originals[x] for x in kept + trip.residuals(joint.block.outputs, {*free, *kept})]

    def _gradient(
        self, known: Sequence[Variable], seeded: Sequence[bool], wanted: Sequence[bool]
    ) -> tuple[Block, list[int]]:
        joint = self._joint(seeded, wanted)
        sources = [*(joint.copies[x] for x in known), *joint.cotangents]

        def build(*given: Variable) -> list[Variable]:
            values = dict(zip(sources[::-1], given[::-1], strict=True))  # An input, if it is both.
            return replay_ops(joint.block.ops, values, joint.block.outputs)

        reached = [at for at, x in enumerate(joint.gradients) if x is not None]
        return self._trace(build, sources), reached


def _viewed(x: Variable) -> Variable:
    while x.op and x.op.is_view:
        x = x.op.inputs[0]
    return x
