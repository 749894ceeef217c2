"""Common subexpression elimination: ops that compute the same values become one.

It works by value numbering. Two values get the same number if the same ops make them from the same
inputs, so the gradient's copy of a composite is found to equal the composite, and a loop its copy.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from ...framework import Block, CompositeOp, OperatorWithKernel, Variable
from ...framework.rewrite import copy_op, rewrite

LARGEST_COMPARED = 1 << 16  # in elements. Larger constants are equal only if they are one array.


class ValueNumbers:
    """The numbers of the variables of blocks, and of their ops."""

    def __init__(self) -> None:
        self._known: dict[Hashable, int] = {}
        self._blocks: dict[Block, dict[Hashable, int]] = {}

    def _number(self, *key: Hashable) -> int:
        return self._known.setdefault(key, len(self._known))

    def of_block(self, block: Block) -> dict[Hashable, int]:
        if block not in self._blocks:
            inputs = [self._number(at, x.type) for at, x in enumerate(block.inputs)]
            self._blocks[block] = self._follow(block, inputs, {})
        return self._blocks[block]

    def of_outputs(self, block: Block) -> tuple[int, ...]:
        return tuple(self.of_block(block)[x] for x in block.outputs)

    def _follow(
        self, block: Block, given: Sequence[int], sizes: dict[str, int]
    ) -> dict[Hashable, int]:
        """`sizes` has the number of the op that bound each dim."""
        numbers: dict[Hashable, int] = dict(zip(block.inputs, given, strict=True))
        for op in block.ops:
            inputs = tuple(numbers[x] for x in op.inputs)
            if isinstance(op, CompositeOp):
                inner = self._follow(op.body, inputs, sizes)
                results = [inner[x] for x in op.body.outputs]
            elif op.changes_nothing():
                results = inputs[:1]
            else:
                numbers[op] = whole = self._number(
                    op.type,
                    self._comparable(tuple(op.attributes.values())),
                    inputs,
                    op.absent,
                    tuple(sizes.get(name) for name in sorted(op.symbols)),
                    op.id if op.is_unique and not any(op.blocks()) else None,
                )
                sizes.update({op.binds: whole} if op.binds else {})
                results = [self._number("output", whole, at) for at in range(len(op.outputs))]
            numbers.update(zip(op.outputs, results, strict=True))
        return numbers

    def _comparable(self, value: object) -> Hashable:
        """Tells apart what `==` does not (0.0 and -0.0, 1 and True), and lets NaN equal itself."""
        if isinstance(value, tuple):
            return tuple(map(self._comparable, value))
        if isinstance(value, np.ndarray):
            content = value.tobytes() if value.size <= LARGEST_COMPARED else id(value)
            return value.dtype, value.shape, content
        if isinstance(value, Block):
            return self._number("block", self.of_outputs(value))
        return repr(value) if isinstance(value, (bool, float)) else (type(value), value)


def merge_equal_ops(source: Block, table: ValueNumbers | None = None) -> Block:
    """Compute each value once, and drop the ops that change nothing."""
    table = table or ValueNumbers()
    numbers = table.of_block(source)
    known: dict[int, Variable] = {}
    bound: set[int | None] = set()

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable]:
        known.update((numbers[old], new) for old, new in zip(op.inputs, inputs, strict=True))
        is_new = any(numbers[x] not in known for x in op.outputs)
        if is_new or op.has_effect or (op.binds and numbers.get(op) not in bound):
            bound.update([numbers[op]] if op in numbers else [])
            results = copy_op(op.with_blocks(lambda x: merge_equal_ops(x, table)), inputs, True)
            for old, new in zip(op.outputs, results, strict=True):
                known.setdefault(numbers[old], new)
        return [known[numbers[x]] for x in op.outputs]

    return rewrite(source, rule)
