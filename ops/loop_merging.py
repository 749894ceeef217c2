"""A pass for the compiler: scans that take the same steps become one.

A scan's gradient has a twin of it that stacks more values. Twins are found by what they compute,
not by a mark, so a loaded program and the twins of higher derivatives are merged just the same.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from ..framework.backward import replay
from ..framework.block import Block, needed_ops
from ..framework.composite import CompositeOp
from ..framework.context import building_with
from ..framework.operator import OperatorWithKernel
from ..framework.variable import Variable
from .control import ControlFlowOp, block_like
from .creation import Identity
from .loops import Scan
from .trimming import trim
from .views import Reshape


def merge_loops(block: Block) -> Block:
    """`block` with one scan for each set of twins, and control flow that gives only what is read.

    The result has the same inputs and outputs, by position, and is for running, not for
    differentiating. Scans inside composites are not seen, so decompose first.
    """
    if not any(isinstance(op, ControlFlowOp) for op in block.ops):
        return block
    return trim(_merged(block, _Numbers()))


class _Numbers:
    """Gives two values the same number if the same ops make them from the same inputs."""

    def __init__(self) -> None:
        self.known: dict[Hashable, int] = {}
        self.blocks: dict[Block, dict[Variable, int]] = {}

    def number(self, *key: Hashable) -> int:
        return self.known.setdefault(key, len(self.known))

    def of_block(self, block: Block) -> dict[Variable, int]:
        if block not in self.blocks:
            sources = [*block.inputs, *(x for x in block.vars.values() if x.op is None)]
            numbers = {x: self.number(i, x.type) for i, x in enumerate(dict.fromkeys(sources))}
            self.blocks[block] = self._follow(block, numbers, {})
        return self.blocks[block]

    def of_outputs(self, block: Block) -> tuple[int, ...]:
        return tuple(self.of_block(block)[x] for x in block.outputs)

    def _follow(
        self, block: Block, numbers: dict[Variable, int], sizes: dict[str, int]
    ) -> dict[Variable, int]:
        for op in block.ops:
            inputs = tuple(numbers[x] for x in op.inputs)
            if isinstance(op, CompositeOp):
                inner = self._follow(op.body, dict(zip(op.body.inputs, inputs, strict=True)), sizes)
                results = [inner[x] for x in op.body.outputs]
            elif isinstance(op, (Identity, Reshape)) and op.inputs[0].type == op.outputs[0].type:
                results = inputs
            else:
                whole = self.number(
                    op.type,
                    self._attribute(tuple(op.attributes.values())),
                    inputs,
                    op.absent,
                    tuple(sizes.get(name) for name in sorted(op.symbols)),
                    op.id if op.is_unique and not isinstance(op, ControlFlowOp) else None,
                )
                if op.binds:
                    sizes[op.binds] = whole
                results = [self.number("output", whole, i) for i in range(len(op.outputs))]
            numbers.update(zip(op.outputs, results, strict=True))
        return numbers

    def _attribute(self, value: object) -> Hashable:
        if isinstance(value, tuple):
            return tuple(map(self._attribute, value))
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, Block):
            return self.number("block", self.of_outputs(value))
        return type(value), repr(value)  # Unlike ==, this tells -0.0 from 0.0, and NaN is itself.


def _merged(source: Block, table: _Numbers) -> Block:
    numbers, ops = table.of_block(source), needed_ops(source.ops, source.outputs)
    twins = _twins(ops, numbers, table)
    block, sources = block_like(source)
    values = {numbers[old]: new for old, new in sources.items()}
    bound: set[str | None] = {None}
    for op in ops:
        known = all(numbers[x] in values for x in op.outputs)
        if known and not op.writes_state and op.binds in bound:
            continue
        bound.add(op.binds)
        inputs = [values[numbers[x]] for x in op.inputs]
        if len(twins.get(op, ())) > 1:
            results = _join(twins[op], block, inputs, table)
        else:
            copy = op.with_blocks(lambda inner: _merged(inner, table)).copy_to(block, inputs)
            results = zip(op.outputs, copy.outputs, strict=True)
        for old, new in results:
            values.setdefault(numbers[old], new)
    block.outputs = [values[numbers[x]] for x in source.outputs]
    return block


def _twins(
    ops: Sequence[OperatorWithKernel], numbers: dict[Variable, int], table: _Numbers
) -> dict[OperatorWithKernel, list[Scan]]:
    """For each scan, all that compute the same carries from the same inputs, itself included."""
    groups: dict[Hashable, list[Scan]] = {}
    for op in ops:
        if isinstance(op, Scan):
            inputs = tuple(numbers[x] for x in op.inputs)
            carried = table.of_outputs(op.step)[: op.carries]
            groups.setdefault((inputs, carried, op.sequences, op.length, op.reverse), []).append(op)
    return {op: group for group in groups.values() for op in group}


def _join(
    twins: Sequence[Scan], block: Block, inputs: Sequence[Variable], table: _Numbers
) -> list[tuple[Variable, Variable]]:
    """Add one scan that stacks what any of `twins` does, and pair their outputs with its own."""
    first = twins[0]
    step, _ = block_like(first.step)
    ys: dict[int, Variable] = {}
    with building_with(block=step):
        for twin in twins:
            outputs = replay(twin.step, step.inputs)
            step.outputs = step.outputs or outputs[: first.carries]
            numbers = table.of_outputs(twin.step)
            ys.update(zip(numbers[first.carries :], outputs[first.carries :], strict=True))
    step.outputs += ys.values()
    joined = first.with_attributes(step=_merged(step, table))
    joined.attach(block, inputs)
    stacks = dict(zip(ys, joined.outputs[first.carries :], strict=True))
    pairs = []
    for twin in twins:
        own = [stacks[number] for number in table.of_outputs(twin.step)[first.carries :]]
        pairs += zip(twin.outputs, [*joined.outputs[: first.carries], *own], strict=True)
    return pairs
