"""Spreads branches and loops. All ranks take one path, so their blocks may hold collectives."""

from __future__ import annotations

from collections.abc import Sequence

from ....framework import Block, OperatorWithKernel, Variable
from ....framework.context import building_with, current_block
from ....framework.liveness import all_ops
from ....framework.rewrite import close
from ....ops.control.branches import Cond
from ....ops.control.loops import LoopOp, Scan, WhileLoop
from ..mesh_ops import MICROBATCH, OnMesh
from .placement import PARTIAL, WHOLE, Placement, Split
from .spreading import OpSpreader, Placed, Value


class Spreader(OpSpreader):
    def _op(self, op: OperatorWithKernel, values: list[Value]) -> list[Value]:
        if isinstance(op, Cond | LoopOp):
            found = self._cond(op, values) if isinstance(op, Cond) else self._loop(op, values)
            if found is not None:
                return list(map(self.value, op.outputs, found))
        return super()._op(op, values)

    def _block(self, source: Block, placements: Sequence[Placement]) -> tuple[Block, list[Value]]:
        """A block that as yet has no outputs, and their values."""
        outer = current_block()
        block, values = Block(outer.program, outer.ids), {}
        with building_with(block=block):
            for x, placement in zip(source.inputs, placements, strict=True):
                type = self._type(x, placement)
                values[x] = self.value(x, {placement: block.add_input(x.name, type)})
            self.spread(source, values)
        return block, [values[x] for x in source.outputs]

    def _close(self, block: Block, results: list[Value], wanted: Sequence[Placement]) -> Block:
        with building_with(block=block):
            return close(block, map(self.placed, results, wanted))

    def _with_blocks(
        self,
        op: OperatorWithKernel,
        values: Sequence[Value],
        needs: Sequence[Placement],
        gives: Sequence[Placement],
        **blocks: Block,
    ) -> list[Placed] | None:
        """None if microbatches would have to meet inside it, which they cannot."""
        inner = all_ops(x for block in blocks.values() for x in block.ops)
        if any(isinstance(x, OnMesh) and x.along == MICROBATCH for x in inner):
            return None
        types = list(map(self._type, op.outputs, gives))
        found = self._copy(op, list(map(self.placed, values, needs)), types, **blocks)
        return [{where: x} for where, x in zip(gives, found, strict=True)]

    def _cond(self, op: Cond, values: list[Value]) -> list[Placed] | None:
        needs = [value.split or WHOLE for value in values]
        (first, ones), (second, others) = (
            self._block(branch, needs[1:]) for branch in (op.if_true, op.if_false)
        )
        gives = [_common(*pair) for pair in zip(ones, others, strict=True)]
        if_true, if_false = self._close(first, ones, gives), self._close(second, others, gives)
        return self._with_blocks(op, values, needs, gives, if_true=if_true, if_false=if_false)

    def _loop(self, op: LoopOp, values: list[Value]) -> list[Placed] | None:
        count, needs = op.carries, [value.split or WHOLE for value in values]
        sequences = range(count, count + op.sequences) if isinstance(op, Scan) else ()
        for at, value in enumerate(values):
            if at < count and PARTIAL in value.free and not value.split:
                needs[at] = PARTIAL
            elif at in sequences and value.split and not value.split.axis:
                needs[at] = WHOLE
        while True:  # A carry goes from partial to whole to split, until the step keeps it so.
            inner = [_shifted(x, -1) if at in sequences else x for at, x in enumerate(needs)]
            step, results = self._block(op.step, inner)
            carried = [*map(_next_carry, needs[:count], results, op.step.inputs)]
            if carried == needs[:count]:
                break
            needs[:count] = carried
        ys = [y.split or (WHOLE if WHOLE in y.free else PARTIAL) for y in results[count:]]
        blocks = {"step": self._close(step, results, [*carried, *ys])}
        gives = [*carried, *(_shifted(y, 1) for y in ys)]
        if isinstance(op, WhileLoop):
            blocks["condition"] = self._close(*self._block(op.condition, needs), [WHOLE])
            gives.append(WHOLE)
        return self._with_blocks(op, values, needs, gives, **blocks)


def _common(one: Value, other: Value) -> Placement:
    """A placement for the results of two branches."""
    if one.source.shape == other.source.shape and (split := one.split or other.split):
        return split
    both = one.free.keys() & other.free.keys()
    return PARTIAL if PARTIAL in both and WHOLE not in both else WHOLE


def _next_carry(placement: Placement, result: Value, carry: Variable) -> Placement:
    if result.source.shape != carry.shape:  # Only the run shows that they are equal.
        return WHOLE
    if isinstance(placement, Split) or (placement is PARTIAL and PARTIAL in result.free):
        return placement
    return result.split or WHOLE


def _shifted(placement: Placement, axes: int) -> Placement:
    return placement.on(placement.axis + axes) if isinstance(placement, Split) else placement
