"""The gradient of a scan, made of two more scans.

The forward scan repeats the original's trips, and stacks the values that the gradient needs from
each. The compiler's `merge_loops` later joins it with the original, so nothing runs twice. The
backward scan takes the trips in reverse, and carries the cotangents from one to the next. Both are
ordinary scans of the original inputs, so the result can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...framework import Block, Variable
from ...framework.autodiff.backward import backpropagate
from ...framework.block import trace
from ...framework.context import OF_GRADIENT, current_block
from ...framework.rewrite import replay_ops
from ...framework.types.dtypes import is_float
from ..tensor.creation import zeros
from ..tensor.views import in_shape
from .blocks import read_in, remove_inputs
from .loop_totals import Totals
from .residuals import Trip, decomposed, described, is_cheap

if TYPE_CHECKING:
    from .loops import LoopOp, Scan


@dataclass(frozen=True)
class _Joint:
    """A step and its gradient in one block, which takes the step's inputs and then cotangents."""

    block: Block
    inputs: Sequence[Variable]  # the step's
    carried: Sequence[Variable]  # the step's next carries
    cotangents: Mapping[int, Variable]  # by the position of the step's output
    gradients: Mapping[int, Variable]  # by the position of the step's input


def scan_gradients(
    loop: Scan, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
) -> list[Variable | None]:
    """A gradient for each input of `loop` that is `wanted` and reached."""
    joint = _differentiate_step(loop, cotangents, active_inputs(loop, wanted))
    _, sequences, captured = loop.parts(range(len(loop.inputs)))
    trip = Trip(joint.block, [joint.inputs[i] for i in captured], [*joint.cotangents.values()])
    summed = [joint.gradients[i] for i in captured if i in joint.gradients]
    totals = Totals(trip, summed, may_stack=loop.span == 0)

    # Both map a variable of one trip to one around the loop: `outside` to a value that is the same
    # on every trip, and `stacks` to the values of all trips along a new first axis.
    outside = {joint.inputs[i]: loop.inputs[i] for i in captured}
    moved = [x for op in trip.ops for x in op.outputs if x in trip.outside]
    outside.update(zip(moved, replay_ops(trip.ops, outside, moved), strict=True))
    stacks = {joint.inputs[i]: loop.inputs[i] for i in sequences}
    for i, x in joint.cotangents.items():
        if i >= loop.carries and (given := cotangents[i]) is not None:
            stacks[x] = given

    carries = [i for i in joint.cotangents if i < loop.carries]
    sliced = [joint.gradients[i] for i in sequences if i in joint.gradients]
    to_stack = [x for x in dict.fromkeys([*totals.stacked, *sliced]) if x not in stacks]
    forward = [x for x in to_stack if x not in trip.backward]
    ys = [x for x in to_stack if x in trip.backward]
    results = [*(joint.gradients[i] for i in carries), *totals.accumulated, *ys]
    if loop.span == 0:
        forward += trip.residuals(results, {*stacks, *forward})
    else:  # A chunk of steps is taken again from its first carries.
        forward += [x for x in joint.inputs[: loop.carries] if x not in set(forward)]
    stacks.update(zip(forward, _forward_scan(loop, joint, forward), strict=True))

    first = {joint.cotangents[i]: cotangents[i] for i in carries}
    outputs = iter(_backward_scan(loop, trip, first, totals.accumulated, results, stacks, outside))
    found = {i: next(outputs) for i in carries}
    sums = {x: next(outputs) for x in totals.accumulated}
    stacks.update(zip(ys, outputs, strict=True))
    sums = totals.build(loop.length, sums, stacks, outside)
    for i, x in joint.gradients.items():
        if i >= loop.carries:
            found[i] = (stacks if i in sequences else sums)[x]
    return [found.get(i) if want else None for i, want in enumerate(wanted)]


def active_inputs(loop: LoopOp, wanted: Sequence[bool]) -> list[bool]:
    """The inputs of the step that change with the `wanted` ones, on some trip."""
    step = loop.step
    active = {x for x, want in zip(step.inputs, wanted, strict=True) if want}
    while True:
        changing = set(active)
        for op in step.ops:
            if not changing.isdisjoint(op.inputs):
                changing.update(x for x in op.outputs if is_float(x.dtype))
        more = {step.inputs[i] for i in range(loop.carries) if step.outputs[i] in changing}
        if more <= active:
            return [x in active for x in step.inputs]
        active |= more


def _differentiate_step(
    loop: Scan, cotangents: Sequence[Variable | None], active: Sequence[bool]
) -> _Joint:
    """The step with its gradient, taking cotangents for only those carries that ever have one."""
    seeded = {
        i for i, g in enumerate(cotangents) if g is not None and (i >= loop.carries or active[i])
    }
    while True:
        joint = _trace_joint(loop, sorted(seeded), active)
        reached = {i for i in joint.gradients if i < loop.carries}
        if reached <= seeded:
            return joint
        seeded |= reached


def _trace_joint(loop: Scan, seeded: Sequence[int], active: Sequence[bool]) -> _Joint:
    step, count, ids = loop.step, len(loop.inputs), current_block().ids
    reached: list[int] = []

    def build(*values: Variable) -> list[Variable]:
        outputs = decomposed(step, values[:count])
        ops = list(current_block().ops)
        stopped = {x for op in ops for x in op.outputs if x.stop_gradient}
        asked = {i: values[i] for i in range(count) if active[i]}
        targets = [outputs[i] for i in seeded]
        found = backpropagate(ops, targets, values[count:], [*asked.values()], stopped)
        gradients = {i: g for i, g in zip(asked, found, strict=True) if g is not None}
        for i in seeded:  # A carry that the step overwrites still has to hand something back.
            if i < loop.carries and i not in gradients:
                gradients[i] = zeros(values[i].shape, values[i].dtype)
        reached.extend(gradients)
        return [*outputs[: loop.carries], *gradients.values()]

    like = [*step.inputs[: loop.carries], *step.outputs[loop.carries :]]
    inputs = [*described(step.inputs), *(("cotangent", like[i].type) for i in seeded)]
    rough = trace(build, inputs, ids)
    block = trace(lambda *xs: decomposed(rough, xs), inputs, ids)  # The rules call composites.
    return _Joint(
        block,
        block.inputs[:count],
        block.outputs[: loop.carries],
        dict(zip(seeded, block.inputs[count:], strict=True)),
        dict(zip(reached, block.outputs[loop.carries :], strict=True)),
    )


def _forward_scan(loop: Scan, joint: _Joint, values: Sequence[Variable]) -> Sequence[Variable]:
    """The forward `values` of all trips, from a scan that takes the same steps as `loop`."""

    def step(*inputs: Variable) -> list[Variable]:
        given = dict(zip(joint.inputs, inputs, strict=True))
        return replay_ops(joint.block.ops, given, [*joint.carried, *values])

    block = trace(step, described(joint.inputs), current_block().ids)
    return loop.with_attributes(step=block)(*loop.inputs)[loop.carries :]


def _backward_scan(
    loop: Scan,
    trip: Trip,
    first: Mapping[Variable, Variable | None],
    accumulated: Sequence[Variable],
    results: Sequence[Variable],
    stacks: Mapping[Variable, Variable],
    outside: Mapping[Variable, Variable],
) -> Sequence[Variable]:
    """The scan that runs the trips in reverse, starting from the `first` cotangents.

    Each trip computes `results`: the cotangents for the trip before, then the terms to add to the
    `accumulated` sums, and then the values to stack.
    """
    carried = [*first, *accumulated]
    start = [
        zeros(x.shape, x.dtype) if g is None else in_shape(g, x.shape)
        for x, g in [*first.items(), *((x, None) for x in accumulated)]
    ]

    def step(*inputs: Variable) -> list[Variable]:
        given = {x: value for x, value in outside.items() if not (x.op and is_cheap(x.op))}
        given.update(zip(first, inputs, strict=False))
        given.update(zip(stacks, inputs[len(carried) :], strict=True))
        outputs = replay_ops(trip.ops, given, results)
        for position in range(len(first), len(carried)):
            outputs[position] = inputs[position] + outputs[position]
        return outputs

    block = trace(step, described([*carried, *stacks]))
    offered = dict(zip(block.inputs[len(carried) :], stacks.values(), strict=False))
    remove_inputs(block, offered.keys() - read_in(block))
    xs = [offered[x] for x in block.inputs if x in offered]
    for op in block.ops:  # These are the repeats that `recompute` asked for.
        op.recomputed_in = (OF_GRADIENT,) * bool(op.recomputed_in)
    return loop.with_attributes(
        step=block, carries=len(carried), sequences=len(xs), reverse=not loop.reverse
    )(*start, *xs, *block.captures)
