"""Rewrites a graph of primitives for one rank of many, in the manner of OneFlow's SBP.

A value may be at hand in several placements at once: zeros are whole and a partial sum, and a rank
can cut its rows from a whole draw. Each op is built in all that cost nothing, and what goes unused
is pruned. A collective is added only where an op needs a placement that is not at hand.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, TypeAlias

from ... import ops
from ...framework import Block, OperatorWithKernel, Variable
from ...framework.context import Role, building_with, current_block
from ...framework.rewrite import close, rewrite_ops
from ...framework.runtime.job import current_job
from ...framework.types.dims import Size, product, symbols_of
from ...framework.types.dtypes import computing_dtype, is_half
from ...framework.types.shapes import TensorType, replaced
from ...ops.control.branches import Cond
from ...ops.control.loops import LoopOp, Scan, WhileLoop
from ...ops.linalg.contraction import Contract
from ...ops.reduce.collectives import AllGather, AllReduce, summable
from ...ops.reduce.reduction import ReduceOp
from ...ops.tensor.creation import Full
from ...ops.tensor.indexed import IndexedOp
from ...ops.tensor.views import Reshape, slice_axis
from ..ir.sizes import typical
from .placement import PARTIAL, WHOLE, Batch, Placement, Rows

Placed: TypeAlias = dict[Placement, Variable]  # one value, in each placement that is at hand


@dataclass(eq=False)
class Value:
    """What a variable of the source becomes."""

    source: Variable
    free: Placed = field(default_factory=dict)  # with no more communication
    converted: Placed = field(default_factory=dict)

    @property
    def rows(self) -> Rows | None:
        return next((x for x in self.free if isinstance(x, Rows)), None)


def gathered(x: Variable, length: Size) -> Variable:
    return AllGather(length=length).with_attributes(alike=True)(x)


class Spreader:
    """Builds into the current block."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def value(self, source: Variable, free: Placed) -> Value:
        value = Value(source, free)
        if WHOLE in free and not value.rows and (rows := self._batch.rows_of(source.shape)):
            free[rows] = self.placed(value, rows)
        return value

    def spread(self, source: Block, values: dict[Variable, Value]) -> None:
        """Add what the ops of `source` make of `values`, which has its inputs."""

        def rule(op: OperatorWithKernel, inputs: list[Value]) -> list[Value]:
            return list(map(self.value, op.outputs, self._op(op, inputs)))

        rewrite_ops(current_block(), source.ops, values, rule)

    # From one placement to another

    def placed(self, value: Value, wanted: Placement) -> Variable:
        known = value.converted | value.free
        if wanted in known:
            return known[wanted]
        if isinstance(wanted, Rows):
            result = self._own_rows(self.placed(value, WHOLE), wanted)
        elif rows := value.rows:
            result = self._all_rows(value.free[rows], value.source, rows)
        else:
            total = AllReduce().with_attributes(alike=True)(summable(value.free[PARTIAL]))
            result = ops.cast(total, value.source.dtype)
        value.converted[wanted] = result
        return result

    def _own_rows(self, x: Variable, rows: Rows) -> Variable:
        batch, (axis, inner) = self._batch, rows
        if (outer := batch.outer(x.shape, rows)) == 1:
            return slice_axis(x, axis, batch.start * inner, batch.own * inner)
        apart = Reshape(shape=replaced(x.shape, axis, outer, batch.total, inner))(x)
        own = slice_axis(apart, axis + 1, batch.start, batch.own)
        return Reshape(shape=batch.own_shape(x.shape, rows))(own)

    def _all_rows(self, x: Variable, source: Variable, rows: Rows) -> Variable:
        batch, (axis, inner) = self._batch, rows
        if (outer := batch.outer(source.shape, rows)) == 1 and axis == 0:
            return gathered(x, source.shape[0])
        apart = Reshape(shape=replaced(x.shape, axis, outer, batch.own, inner))(x)
        whole = gathered(ops.movedim(apart, axis + 1, 0), batch.total)
        return Reshape(shape=source.shape)(ops.movedim(whole, 0, axis + 1))

    # Ops

    def _type(self, x: Variable, where: Placement) -> TensorType:
        """A rank's terms of a sum of halves are not rounded, as they may cancel another's."""
        dtype = computing_dtype(x.dtype) if where is PARTIAL else x.dtype
        return TensorType(self._batch.own_shape(x.shape, where), dtype)

    def _copy(
        self,
        op: OperatorWithKernel,
        values: Sequence[Value],
        needs: Iterable[Placement],
        gives: Iterable[Placement],
        **changes: Any,
    ) -> list[Placed]:
        """It keeps its id, and its conditions on sizes, which speak of the whole batch."""
        block, batch = current_block(), self._batch
        results = list(zip(op.outputs, gives, strict=False))
        types = [self._type(x, where) for x, where in results]
        inputs = list(map(self.placed, values, needs))
        if any(where is PARTIAL for _, where in results) and not op.blocks():
            inputs = op.for_computing(inputs)
            if isinstance(op, Contract) and is_half(inputs[0].dtype):
                changes["unrounded"] = True
        if "shape" in op.attribute_names and isinstance(results[0][1], Rows):
            changes["shape"] = types[0].shape
        new = op.with_attributes(inputs=tuple(inputs), **changes)
        if op.part_of and op.part_of.requirements != op.requirements:
            new.requirements = tuple(dict.fromkeys([*op.part_of.requirements, *op.requirements]))
        new.symbols = op.symbols | symbols_of(size for x in types for size in x.shape)
        if op.blocks():
            new.symbols |= symbols_of([batch.own, batch.start])
        block.append(new, types, [block.free_name(x.name) for x in op.outputs])
        return [{where: x} for (_, where), x in zip(results, new.outputs, strict=True)]

    def _op(self, op: OperatorWithKernel, values: list[Value]) -> list[Placed]:
        if isinstance(op, Cond):
            return self._cond(op, values)
        if isinstance(op, LoopOp):
            return self._loop(op, values)
        is_whole = all(WHOLE in value.free for value in values)
        if _keeps_partial_sums(op) and all(PARTIAL in value.free for value in values):
            results = self._copy(op, values, repeat(PARTIAL), repeat(PARTIAL))
        else:
            results = self._by_rows(op, values, is_whole)
        # After a product the whole form is dropped, lest every rank go on with all the work.
        if results and (op.is_product or not is_whole):
            return results
        whole = self._copy(op, values, repeat(WHOLE), repeat(WHOLE))
        if isinstance(op, Full) and op.value == 0:
            whole[0][PARTIAL] = ops.cast(whole[0][WHOLE], computing_dtype(op.outputs[0].dtype))
        return [a | b for a, b in zip(results, whole, strict=True)] if results else whole

    def _by_rows(self, op: OperatorWithKernel, values: list[Value], is_whole: bool) -> list[Placed]:
        """The results, if the op can follow the rows of one of its inputs."""
        if isinstance(op, Reshape):
            rows, shape = values[0].rows, op.outputs[0].shape
            after = rows and self._batch.reshaped(rows, op.inputs[0].shape, shape)
            return self._copy(op, values, [rows], [after]) if rows and after else []
        if isinstance(op, IndexedOp) and op.role is Role.UPDATE:
            return []  # Each rank updates all rows of a table that the batch has looked up.
        for lead in sorted(values, key=lambda value: WHOLE in value.free):
            if lead.rows and (found := _follow(op, values, lead, lead.rows)):
                needs, rows = found
                if rows:
                    return self._copy(op, values, needs, repeat(rows))
                if op.is_product or not is_whole:
                    return self._combined(op, values, needs)
        return []

    def _combined(
        self, op: OperatorWithKernel, values: list[Value], needs: list[Placement]
    ) -> list[Placed]:
        """The results of an op that makes one of all rows."""
        labels = op.axis_labels()
        assert labels is not None
        if labels.combiner == "add":
            group = next(x for x in op.linear_inputs if any(needs[at] is not WHOLE for at in x))
            bases = [at for at in group if needs[at] is WHOLE]  # what the terms are added onto
            if bases:  # An embedding's gradient travels as rows if they are fewer than the table's.
                sizes = [typical(product(x.shape)) for x in op.inputs]
                fewer = sizes[group[-1]] < sizes[bases[0]]
                if fewer or any(PARTIAL not in values[at].free for at in bases):
                    return []
            needs = [PARTIAL if at in bases else need for at, need in enumerate(needs)]
            return self._copy(op, values, needs, [PARTIAL])
        if not isinstance(op, ReduceOp):
            return []
        changes = {"allow_empty": True} if "allow_empty" in op.attributes else {}
        own = self._copy(op, values, needs, [WHOLE], **changes)[0][WHOLE]
        each = gathered(ops.unsqueeze(own, 0), current_job().size)
        return [{WHOLE: type(op)(axes=(0,))(each)}]

    # Control flow. All ranks take one path, so its blocks may hold collectives.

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

    def _cond(self, op: Cond, values: list[Value]) -> list[Placed]:
        needs = [value.rows or WHOLE for value in values]
        (first, ones), (second, others) = (
            self._block(branch, needs[1:]) for branch in (op.if_true, op.if_false)
        )
        gives = [_common(*pair) for pair in zip(ones, others, strict=True)]
        if_true, if_false = self._close(first, ones, gives), self._close(second, others, gives)
        return self._copy(op, values, needs, gives, if_true=if_true, if_false=if_false)

    def _loop(self, op: LoopOp, values: list[Value]) -> list[Placed]:
        count, needs = op.carries, [value.rows or WHOLE for value in values]
        sequences = range(count, count + op.sequences) if isinstance(op, Scan) else ()
        for at, value in enumerate(values):
            if at < count and PARTIAL in value.free and not value.rows:
                needs[at] = PARTIAL
            elif at in sequences and value.rows and not value.rows.axis:
                needs[at] = WHOLE
        while True:  # A carry goes from partial to whole to split, until the step keeps it so.
            inner = [_shifted(x, -1) if at in sequences else x for at, x in enumerate(needs)]
            step, results = self._block(op.step, inner)
            carried = [*map(_next_carry, needs[:count], results)]
            if carried == needs[:count]:
                break
            needs[:count] = carried
        ys = [y.rows or (WHOLE if WHOLE in y.free else PARTIAL) for y in results[count:]]
        blocks = {"step": self._close(step, results, [*carried, *ys])}
        if isinstance(op, WhileLoop):
            blocks["condition"] = self._close(*self._block(op.condition, needs), [WHOLE])
            ys = [WHOLE]
        return self._copy(op, values, needs, [*carried, *(_shifted(y, 1) for y in ys)], **blocks)


def _keeps_partial_sums(op: OperatorWithKernel) -> bool:
    """Whether a rank can apply it to its own terms, and lose no digits and gain no work by that.

    Scaling does not qualify: with an infinite factor, a rank's 0 would make the sum NaN.
    """
    if not op.is_additive:
        return False
    x, out = op.inputs[0], op.outputs[0]
    rounds = out.dtype != x.dtype and out.dtype.itemsize <= x.dtype.itemsize
    return not rounds and not op.repeats_elements


def _follow(
    op: OperatorWithKernel, values: list[Value], lead: Value, rows: Rows
) -> tuple[list[Placement], Rows | None] | None:
    """What each input must be for the op to follow the `rows` of `lead`, and where they end up."""
    if (labels := op.axis_labels()) is None:
        return None
    inputs, result = labels.inputs, labels.output
    if (label := inputs[values.index(lead)][rows.axis]) is None:
        return None
    found = [Rows(x.index(label), rows.inner) if label in x else None for x in (*inputs, result)]
    shapes = [x.shape for x in (*op.inputs, op.outputs[0])]
    if len({shape[x.axis] for x, shape in zip(found, shapes, strict=True) if x}) > 1:
        return None
    return [x or WHOLE for x in found[:-1]], found[-1]


def _common(one: Value, other: Value) -> Placement:
    """A placement for the results of two branches."""
    if one.source.shape == other.source.shape and (rows := one.rows or other.rows):
        return rows
    both = one.free.keys() & other.free.keys()
    return PARTIAL if PARTIAL in both and WHOLE not in both else WHOLE


def _next_carry(placement: Placement, result: Value) -> Placement:
    if isinstance(placement, Rows) or (placement is PARTIAL and PARTIAL in result.free):
        return placement
    return result.rows or WHOLE


def _shifted(placement: Placement, axes: int) -> Placement:
    if isinstance(placement, Rows):
        return Rows(placement.axis + axes, placement.inner)
    return placement
