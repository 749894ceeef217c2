"""Cutting control flow down to the outputs that are read, and the inputs that those need."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..framework.block import Block
from ..framework.operator import OperatorWithKernel
from .branches import Cond
from .control import block_like, read_in, remove_inputs
from .loops import Scan, WhileLoop


class _Part(NamedTuple):
    """An op that stands for some of another's inputs and outputs, by position."""

    op: OperatorWithKernel
    inputs: Sequence[int]
    outputs: Sequence[int]


def trim(source: Block, outputs: Iterable[int] | None = None) -> Block:
    """A copy of `source` that computes only those `outputs`, by default all, from all inputs."""
    kept = source.outputs if outputs is None else [source.outputs[i] for i in outputs]
    live, symbols = set(kept), set[str]()
    needed: list[tuple[OperatorWithKernel, _Part | None]] = []
    for op in reversed(source.ops):
        read = [i for i, x in enumerate(op.outputs) if x in live]
        if read or op.writes_state or op.binds in symbols:
            part = _part(op, read)
            needed.append((op, part))
            live.update(op.inputs if part is None else (op.inputs[i] for i in part.inputs))
            symbols.discard(op.binds or "")
            symbols.update(op.symbols)
    block, values = block_like(source)
    for op, part in reversed(needed):
        if part is None:
            copy = op.copy_to(block, [values[x] for x in op.inputs])
            values.update(zip(op.outputs, copy.outputs, strict=True))
        else:
            part.op.attach(block, [values[op.inputs[i]] for i in part.inputs])
            values.update(zip((op.outputs[i] for i in part.outputs), part.op.outputs, strict=True))
    block.outputs = [values[x] for x in kept]
    return block


def _part(op: OperatorWithKernel, read: list[int]) -> _Part | None:
    if isinstance(op, Cond):
        if_true, if_false = trim(op.if_true, read), trim(op.if_false, read)
        inputs = _keep_inputs([if_true, if_false], ())
        part = op.with_attributes(if_true=if_true, if_false=if_false)
        return _Part(part, [0, *(i + 1 for i in inputs)], read)
    if isinstance(op, Scan):
        carries, step = _needed_carries(op, read, [i for i in read if i >= op.carries])
        inputs = _keep_inputs([step], carries)
        sequences = sum(op.carries <= i < op.carries + op.sequences for i in inputs)
        part = op.with_attributes(step=step, carries=len(carries), sequences=sequences)
        return _Part(part, inputs, sorted({*carries, *read}))
    if isinstance(op, WhileLoop):
        condition = trim(op.condition)
        carries, step = _needed_carries(op, [*read, *_read_inputs(condition)], [])
        inputs = _keep_inputs([step, condition], carries)
        part = op.with_attributes(step=step, condition=condition, carries=len(carries))
        return _Part(part, inputs, [*carries, op.carries])
    return None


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
