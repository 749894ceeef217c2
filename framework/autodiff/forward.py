"""Forward mode: carries tangents from inputs to targets, by the ops' gradient rules.

A gradient rule is linear in its cotangent: it multiplies that by the transposed Jacobian. So the
gradient of the rule, for the cotangent, multiplies by the Jacobian itself. The rule of `exp` builds
`g * out`, and the gradient of that product takes a tangent `t` to `t * out`. The cotangent is a
placeholder that the result does not read, so the rule's own ops are pruned.

That would work for a loop too, but would store all of its trips. So an op that runs blocks has a
method `push_tangents`, which lets them carry the tangents beside the values.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from ..block import Block
from ..context import building, building_with, current_block
from ..errors import Error
from ..liveness import needed_ops
from ..registry import op_function_named
from ..variable import Variable
from .backward import backpropagate, copy_block, downstream, fitted

if TYPE_CHECKING:
    from ..operator import OperatorWithKernel

Tangents = Sequence[Variable | None]  # None stands for zeros


def push_forward(
    ops: Sequence[OperatorWithKernel],
    inputs: Sequence[Variable],
    tangents: Tangents,
    targets: Sequence[Variable],
    stopped: Collection[Variable] = (),
) -> list[Variable | None]:
    """Walk `ops` from `inputs` on, and give the tangent of each of `targets`."""
    ops = needed_ops([op for op in ops if not op.writes_state], targets)
    read = {x for op in ops for x in op.inputs}.union(targets)
    active = downstream(ops, inputs, stopped) & read
    totals: dict[Variable, Variable] = {}

    def contribute(variables: Sequence[Variable], found: Tangents) -> None:
        for x, tangent in zip(variables, found, strict=True):
            if tangent is not None and x in active:
                totals[x] = totals[x] + tangent if x in totals else tangent

    contribute(inputs, tangents)
    with building_with(location=None, name_scope="", stage=None):
        for op in ops:
            if totals.keys().isdisjoint(op.inputs) or active.isdisjoint(op.outputs):
                continue
            building.location, building.name_scope = op.location, op.name_scope
            building.stage = op.pipeline_stage
            incoming, wanted = list(map(totals.get, op.inputs)), [x in active for x in op.outputs]
            try:
                push = getattr(type(op), "push_tangents", transposed_rule)
                contribute(op.outputs, push(op, incoming, wanted))
            except Error as error:
                op.blame(error)
                raise
    return [totals.get(x) for x in targets]


def transposed_rule(op: OperatorWithKernel, tangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    """The tangent of each output that is `wanted`, from the op's gradient rule."""
    block, zeros = current_block(), op_function_named("zeros_like")
    places = [zeros(x) if want else None for x, want in zip(op.outputs, wanted, strict=True)]
    start, found = len(block.ops), op.backward(places, [t is not None for t in tangents])
    triples = zip(op.inputs, found, tangents, strict=True)
    pairs = [(fitted(g, x), t) for x, g, t in triples if g is not None and t is not None]
    gradients, seeds = [g for g, _ in pairs], [t for _, t in pairs]
    asked = [x for x in places if x is not None]
    results = iter(backpropagate(block.ops[start:], gradients, seeds, asked))
    return [next(results) if want else None for want in wanted]


def push_through_block(
    block: Block, inputs: Sequence[Variable], tangents: Tangents, wanted: Sequence[bool]
) -> tuple[list[Variable], Tangents]:
    """Copy a closed block onto `inputs`. Gives its outputs, and the `wanted` ones' tangents."""
    uses, ops, outputs, stopped = copy_block(block, inputs)
    targets = [x for x, want in zip(outputs, wanted, strict=True) if want]
    results = iter(push_forward(ops, uses, tangents, targets, stopped))
    return outputs, [next(results) if want else None for want in wanted]
