"""Joins scans that take the same steps into one.

The gradient of a scan starts with a twin of that scan, which stacks the values that the way back
needs. Twins are found by what they compute and not by a mark, so those of a loaded program and of
higher derivatives are joined just the same.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.context import building_with
from ...framework.liveness import needed_ops
from ...framework.rewrite import Values, close, empty_like, rebuild_op, replay, rewrite
from ...ops.control.blocks import ControlFlowOp
from ...ops.control.loops import Scan
from .merging import ValueNumbers


def merge_loops(source: Block) -> Block:
    """The result is for running, not for differentiating. Scans inside composites are not seen."""
    if not any(isinstance(op, ControlFlowOp) for op in source.ops):
        return source
    table, joined = ValueNumbers(), Values()
    twins = _twins(source, table)

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if len(twins.get(op, ())) < 2:
            return None
        if op is twins[op][0]:
            joined.update(_join(twins[op], inputs, table))
        return [joined[x] for x in op.outputs]

    return rewrite(source, rule, merge_loops)


def _twins(source: Block, table: ValueNumbers) -> dict[OperatorWithKernel, list[Scan]]:
    """For each scan, all that compute the same carries from the same inputs, itself included."""
    numbers, groups = table.of_block(source), dict[Hashable, list[Scan]]()
    for op in needed_ops(source.ops, source.outputs):
        if isinstance(op, Scan):
            inputs = tuple(numbers[x] for x in op.inputs)
            carried = table.of_outputs(op.step)[: op.carries]
            course = op.sequences, op.length, op.reverse, op.start, op.span
            groups.setdefault((inputs, carried, course), []).append(op)
    return {op: group for group in groups.values() for op in group}


def _join(twins: Sequence[Scan], inputs: Sequence[Variable], table: ValueNumbers) -> Values:
    """Add one scan that stacks what any of `twins` does, and pair their outputs with its own."""
    count, (step, _) = twins[0].carries, empty_like(twins[0].step)
    with building_with(block=step):
        results = [replay(twin.step, step.inputs) for twin in twins]
    numbers = [table.of_outputs(twin.step)[count:] for twin in twins]
    ys = {
        n: y
        for own, found in zip(numbers, results, strict=True)
        for n, y in zip(own, found[count:], strict=True)
    }
    step = merge_loops(close(step, [*results[0][:count], *ys.values()]))
    outputs = rebuild_op(twins[0], inputs, step=step)
    stacks = dict(zip(ys, outputs[count:], strict=True))
    return {
        old: new
        for twin, own in zip(twins, numbers, strict=True)
        for old, new in zip(
            twin.outputs, [*outputs[:count], *map(stacks.__getitem__, own)], strict=True
        )
    }
