"""Cuts branches and loops down to the outputs that are read, and the inputs that those need."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence, Set

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.liveness import needed_ops
from ...framework.rewrite import empty_like, rebuild_op, rewrite_ops
from ...ops.control.blocks import ControlFlowOp, read_in, remove_inputs
from ...ops.control.branches import Cond
from ...ops.control.loops import Scan, WhileLoop


def trim_control_flow(source: Block) -> Block:
    return trim(source) if any(isinstance(op, ControlFlowOp) for op in source.ops) else source


def trim(source: Block, outputs: Iterable[int] | None = None) -> Block:
    """A copy of `source` that computes only those `outputs`, by default all, from all inputs."""

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        return rebuild_op(op, inputs) if isinstance(op, ControlFlowOp) else None

    kept = source.outputs if outputs is None else [source.outputs[i] for i in outputs]
    block, values = empty_like(source)
    rewrite_ops(block, needed_ops(source.ops, kept, narrow=_narrowed), values, rule)
    block.outputs = [values[x] for x in kept]
    return block


def _narrowed(op: OperatorWithKernel, live: Set[Variable]) -> OperatorWithKernel:
    """An op that stands for some of this one's inputs and outputs."""
    read = [i for i, x in enumerate(op.outputs) if x in live]
    if isinstance(op, Cond):
        changes = {"if_true": trim(op.if_true, read), "if_false": trim(op.if_false, read)}
        inputs = [0, *(i + 1 for i in _keep_inputs(list(changes.values()), ()))]
    elif isinstance(op, Scan):
        carries, step = _needed_carries(op, read, [i for i in read if i >= op.carries])
        inputs, read = _keep_inputs([step], carries), sorted({*carries, *read})
        sequences = sum(op.carries <= i < op.carries + op.sequences for i in inputs)
        changes = {"step": step, "carries": len(carries), "sequences": sequences}
    elif isinstance(op, WhileLoop):
        condition = trim(op.condition)
        carries, step = _needed_carries(op, [*read, *_read_inputs(condition)], [])
        inputs, read = _keep_inputs([step, condition], carries), [*carries, op.carries]
        changes = {"step": step, "condition": condition, "carries": len(carries)}
    else:
        return op
    taken, given = tuple(op.inputs[i] for i in inputs), tuple(op.outputs[i] for i in read)
    return op.with_attributes(inputs=taken, outputs=given, **changes)


def _needed_carries(
    loop: Scan | WhileLoop, read: Iterable[int], ys: Sequence[int]
) -> tuple[list[int], Block]:
    """The carries among `read` and those that they or `ys` depend on, and the step for those."""
    carries = sorted({i for i in read if i < loop.carries})
    while True:
        step = trim(loop.step, [*carries, *ys])
        more = {i for i in _read_inputs(step) if i < loop.carries}.difference(carries)
        if not more:
            return carries, step
        carries = sorted([*carries, *more])


def _read_inputs(block: Block) -> list[int]:
    read = read_in(block)
    return [i for i, x in enumerate(block.inputs) if x in read]


def _keep_inputs(blocks: Sequence[Block], always: Collection[int]) -> list[int]:
    """Drop the inputs that none of these new blocks reads, and give the positions of the rest."""
    kept = set(always).union(*map(_read_inputs, blocks))
    for block in blocks:
        remove_inputs(block, [x for i, x in enumerate(block.inputs) if i not in kept])
    return sorted(kept)
