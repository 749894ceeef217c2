"""Batching: rewrites a block for one row into ops that take all rows at once.

A value that differs by row gets one more axis, in front, and one that all rows share stays as it
is. An op's family says how it takes such an axis, in `with_rows`, and composites are taken apart.

Rows may take different branches, and leave a loop at different times. Then all go through the same
ops, and each keeps only its own results. A dim that rows bind to different sizes, as the gradient
of a `while_loop` does with its trips, is *ragged*: it gets the largest size, and what lies beyond a
row's own is left out of every sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ... import ops
from ...framework import Block, CompositeOp, OperatorWithKernel, Variable
from ...framework.block import trace
from ...framework.context import building_with, current_block, warn_at_user_line
from ...framework.errors import ShapeError
from ...framework.liveness import all_ops, dependents
from ...framework.lowering import neutral
from ...framework.rewrite import copy_op, rebuild_op, replay, rewrite_ops
from ...framework.types.dims import Dim, Size, product, symbols_of
from ...framework.types.dtypes import INT64
from ...framework.types.shapes import Requirement, TensorType
from ...ops.control.blocks import share_captures
from ...ops.control.branches import Cond
from ...ops.control.loop_totals import Totals
from ...ops.control.loops import LoopOp, Scan, WhileLoop
from ...ops.control.residuals import Trip, described
from ...ops.families import has_rows, on_all_rows, rows_before, with_rows
from ...ops.reduce.reduction import Max, Min
from ...ops.tensor.checks import BindDim
from ...ops.tensor.creation import Full, iota
from ...ops.tensor.views import Reshape, along

Variables = Sequence[Variable]


def batched(
    block: Block, inputs: Variables, rows: Size, summed: int, same_draws: bool
) -> list[Variable]:
    """The block's outputs for all rows. The last `summed` of them are added up over the rows.

    A shared weight's gradient is such a sum. As for a loop's trips, it is found by one product over
    all rows, and no row's own gradient is ever made.
    """
    batcher = _Batcher(rows, same_draws)
    if not summed:
        return batcher.with_rows(batcher.call(block, inputs), block.outputs)
    mapped = [x for x, given in zip(block.inputs, inputs, strict=True) if has_rows(given, x)]
    flat = trace(partial(_flattened, block, mapped), described(block.inputs), current_block().ids)
    values = dict(zip(flat.inputs, inputs, strict=True))
    rewrite_ops(current_block(), flat.ops, values, batcher.rule, replayed=True)
    shared = [x for x in flat.inputs if not has_rows(values[x], x)]
    totals = Totals(Trip(flat, shared, ()), flat.outputs[-summed:])

    def stacks(singles: Variables) -> list[Variable]:
        return batcher.with_rows([values[x] for x in singles], singles)

    sums = {x: ops.sum(stacks([x])[0], 0) for x in totals.accumulated}
    sums = totals.build(
        rows, sums, dict(zip(totals.stacked, stacks(totals.stacked), strict=True)), values
    )
    return [*stacks(flat.outputs[:-summed]), *(sums[x] for x in flat.outputs[-summed:])]


def _flattened(block: Block, mapped: Variables, *inputs: Variable) -> list[Variable]:
    """A copy in which the composites that batching takes apart are taken apart already."""
    varying = dependents(block.ops, mapped)
    whole = {op for op in block.ops if varying.isdisjoint(op.inputs)}

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Variables | None:
        if isinstance(op, CompositeOp) and op not in whole and not hasattr(op, "with_rows"):
            return replay(op.body, inputs, rule)
        return None

    return replay(block, inputs, rule)


def _selected(chosen: Variable, x: Variable, other: Variable | float) -> Variable:
    """The rows of `x` that are `chosen`, and else those of `other`."""
    return ops.where(rows_before(chosen, x.ndim - 1), x, other)


class _Batcher:
    def __init__(self, rows: Size, same_draws: bool) -> None:
        self._rows, self._same_draws = rows, same_draws
        self._ragged: dict[str, Variable] = {}  # each row's own size, by the name of the dim

    def with_rows(self, values: Variables, singles: Variables) -> list[Variable]:
        return [with_rows(x, single, self._rows) for x, single in zip(values, singles, strict=True)]

    def call(self, block: Block, inputs: Variables) -> list[Variable]:
        outer, self._ragged = self._ragged, dict(self._ragged)
        outputs, self._ragged = replay(block, inputs, self.rule), outer
        return outputs

    def rule(self, op: OperatorWithKernel, inputs: Variables) -> Variables | None:
        is_ragged = not self._ragged.keys().isdisjoint(
            op.symbols | symbols_of(size for x in op.inputs for size in x.shape)
        )
        if not (is_ragged or self._differs(op, inputs)):
            return None
        match op:
            case Cond():
                return self._cond(op, *inputs)
            case Scan():
                return self._scan(op, inputs)
            case WhileLoop():
                return self._while_loop(op, inputs)
            case BindDim():
                self._ragged[op.name] = inputs[0]
                return copy_op(op, [ops.maximum(Max(axes=(0,), allow_empty=True)(inputs[0]), 0)])
            case CompositeOp():
                rule = None if is_ragged else getattr(op, "with_rows", None)
                found = rule and rule(self._rows, *op.arguments(inputs))
                return found or replay(op.body, inputs, self.rule)
            case Full(value=Dim(name=str(name))) if name in self._ragged:
                own = rows_before(ops.cast(self._ragged[name], op.dtype), len(op.shape))
                return [ops.expand(own, (self._rows, *op.shape))]
        inputs = self._without_padding(op, inputs) if is_ragged else inputs
        return self._primitive(op, inputs) if self._differs(op, inputs) else None

    def _differs(self, op: OperatorWithKernel, inputs: Variables) -> bool:
        return any(map(has_rows, inputs, op.inputs)) or (op.random and not self._same_draws)

    def _primitive(self, op: OperatorWithKernel, inputs: Variables) -> Variables:
        if rule := getattr(op, "with_rows", None):
            return rule(self._rows, *op.arguments(inputs))
        if op.is_elementwise:
            rank, pairs = op.outputs[0].ndim, zip(inputs, op.inputs, strict=True)
            return rebuild_op(op, [rows_before(x, rank) if has_rows(x, y) else x for x, y in pairs])
        if op.axis_labels():  # It has no attribute that counts axes from the front.
            return on_all_rows(op, self._rows, inputs)
        warn_at_user_line(
            f"vmap runs {op.type} for one row after another, since it is no og.CompositeOp"
        )

        def step(_: None, row: Variables) -> tuple[None, Variables]:
            return None, copy_op(op, row)

        return ops.scan(step, None, self.with_rows(inputs, op.inputs))[1]

    # Ragged dims

    def _without_padding(self, op: OperatorWithKernel, inputs: Variables) -> list[Variable]:
        """The inputs, with a neutral value wherever the op would combine or check the padding."""
        labels, found = op.axis_labels(), list(inputs)
        sizes = [x for x in op.attributes.values() if isinstance(x, Dim)]
        if any(self._is_ragged(size) for size in sizes) and (inputs or isinstance(op, Full)):
            raise _ragged_refusal(op)
        for at, single in enumerate(op.inputs):
            for axis, size in enumerate(single.shape):
                if not self._is_ragged(size) or _keeps_axis(op, axis):
                    continue
                label = labels and labels.inputs[at][axis]
                is_combined = labels is not None and label not in labels.output
                combiner = labels.combiner if labels and is_combined else "add"
                if label is None or combiner is None or not (isinstance(size, Dim) and size.name):
                    raise _ragged_refusal(op)
                if is_combined or op.can_fail:
                    x, is_own = with_rows(found[at], single, self._rows), self._is_own(size)
                    is_own = rows_before(along(is_own, x, axis + 1), single.ndim)
                    found[at] = ops.where(
                        is_own, x, ops.full((), neutral(combiner, x.dtype), x.dtype)
                    )
        return found

    def _is_ragged(self, size: Size) -> bool:
        return not self._ragged.keys().isdisjoint(symbols_of([size]))

    def _is_own(self, size: Dim) -> Variable:
        """For each row and each position along a ragged dim, whether the row has that position."""
        return iota(size) < ops.unsqueeze(self._ragged[str(size)], 1)

    # Control flow

    def _cond(self, op: Cond, predicate: Variable, *captured: Variable) -> Variables:
        branches = op.if_true, op.if_false
        if predicate.ndim:
            ones, others = (
                self._for_some(chosen, branch, captured, guard)
                for chosen, branch, guard in zip(
                    (predicate, ~predicate), branches, op.guards, strict=True
                )
            )
            return [_selected(predicate, *pair) for pair in zip(ones, others, strict=True)]
        blocks = [trace(partial(self.call, branch, captured), ()) for branch in branches]
        pairs = zip(op.outputs, *(block.outputs for block in blocks), strict=True)
        differs = [has_rows(one, y) or has_rows(other, y) for y, one, other in pairs]
        for block in blocks:
            with building_with(block=block):
                block.outputs = self._where(differs, block.outputs, op.outputs)
        changed = op.with_attributes(if_true=blocks[0], if_false=blocks[1])
        return rebuild_op(changed, [predicate, *share_captures(*blocks)])

    def _where(
        self, differs: Sequence[bool], values: Variables, singles: Variables
    ) -> list[Variable]:
        """The values, with rows for those that are marked."""
        triples = zip(differs, values, singles, strict=True)
        return [with_rows(x, single, self._rows) if mark else x for mark, x, single in triples]

    def _for_some(
        self, chosen: Variable, block: Block, inputs: Variables, guard: Sequence[Requirement] = ()
    ) -> list[Variable]:
        """The block's outputs, of which only the `chosen` rows count.

        The other rows must neither fail nor loop for ever, so they repeat one that is chosen.
        """
        if not (guard or any(x.can_fail or isinstance(x, WhileLoop) for x in all_ops(block.ops))):
            return self.with_rows(self.call(block, inputs), block.outputs)

        def taken() -> list[Variable]:
            rows = iota(self._rows)
            first = Min(axes=(0,), allow_empty=True)(ops.where(chosen, rows, self._rows))
            rows, pairs = ops.where(chosen, rows, first), zip(inputs, block.inputs, strict=True)
            outer = self._ragged
            self._ragged = {name: ops.index_select(x, 0, rows) for name, x in outer.items()}
            safe = [ops.index_select(x, 0, rows) if has_rows(x, y) else x for x, y in pairs]
            outputs, self._ragged = self.call(block, safe), outer
            return self.with_rows(outputs, block.outputs)

        blocks = (
            trace(taken, ()),
            trace(lambda: [ops.zeros((self._rows, *y.shape), y.dtype) for y in block.outputs], ()),
        )
        op = Cond(if_true=blocks[0], if_false=blocks[1]).with_attributes(guards=(tuple(guard), ()))
        return list(op(ops.any(chosen), *share_captures(*blocks)))

    def _traced_step(
        self,
        op: LoopOp,
        first: Variables,
        slices: Sequence[TensorType],
        step: Callable[..., Variables],
    ) -> tuple[Block, list[Variable]]:
        """The block of `step(*carries, *slices)`, and the first carries.

        A carry has rows from the start if any trip gives it some.
        """
        singles = op.step.inputs[: op.carries]
        while True:
            differs = list(map(has_rows, first, singles))

            def build(*values: Variable, differs: list[bool] = differs) -> list[Variable]:
                found = step(*values)
                return [*self._where(differs, found[: op.carries], singles), *found[op.carries :]]

            block = trace(build, [*described(first), *(("x", type) for type in slices)])
            if (after := list(map(has_rows, block.outputs, singles))) == differs:
                return block, list(first)
            first = self._where(after, first, singles)

    def _scan(self, op: Scan, inputs: Variables) -> Variables:
        (first, xs, captured), count = op.parts(inputs), op.carries
        pairs = zip(xs, op.parts(op.inputs)[1], strict=True)
        xs = [ops.swapaxes(x, 0, 1) if has_rows(x, single) else x for x, single in pairs]
        if is_ragged := self._is_ragged(op.length):
            if not (isinstance(op.length, Dim) and op.length.name):
                raise _ragged_refusal(op)
            xs.append(self._is_own(op.length).T)

        def step(*values: Variable) -> Variables:
            if not is_ragged:
                return self.call(op.step, [*values, *captured])
            return self._step_for_some(op, values[-1], [*values[:-1], *captured])

        slices = [TensorType(x.shape[1:], x.dtype) for x in xs]
        block, first = self._traced_step(op, first, slices, step)
        found = rebuild_op(op, [*first, *xs, *block.captures], step=block, sequences=len(xs))
        pairs = zip(found[count:], op.outputs[count:], strict=True)
        return [*found[:count], *(ops.swapaxes(y, 0, 1) if has_rows(y, z) else y for y, z in pairs)]

    def _step_for_some(self, op: LoopOp, chosen: Variable, inputs: Variables) -> list[Variable]:
        """A trip in which the rows that are not `chosen` keep their carries."""
        found = self._for_some(chosen, op.step, inputs)
        pairs = zip(found[: op.carries], inputs, strict=False)
        return [*(_selected(chosen, new, old) for new, old in pairs), *found[op.carries :]]

    def _while_loop(self, op: WhileLoop, inputs: Variables) -> Variables:
        first, captured = inputs[: op.carries], inputs[op.carries :]
        step, first = self._traced_step(
            op, first, (), lambda *x: self.call(op.step, [*x, *captured])
        )
        test = trace(lambda *x: self.call(op.condition, [*x, *captured]), described(first))
        if not test.outputs[0].ndim:
            return rebuild_op(op, [*first, *share_captures(step, test)], step=step, condition=test)

        # Two more carries tell of each row whether it is still going, and count its trips.
        def going(*carries: Variable) -> Variable:
            return (
                carries[-2]
                & self._for_some(carries[-2], op.condition, [*carries[:-2], *captured])[0]
            )

        def advance(*carries: Variable) -> list[Variable]:
            chosen = going(*carries)
            found = self._step_for_some(op, chosen, [*carries[:-2], *captured])
            return [*found, chosen, carries[-1] + ops.cast(chosen, INT64)]

        first = self.with_rows(first, op.step.inputs[: op.carries])
        first += [ops.ones([self._rows], "bool"), ops.zeros([self._rows], INT64)]
        step, test = (
            trace(advance, described(first)),
            trace(lambda *x: [ops.any(going(*x))], described(first)),
        )
        changes = {"step": step, "condition": test, "carries": len(first)}
        *carries, _, trips, _ = rebuild_op(op, [*first, *share_captures(step, test)], **changes)
        return [*carries, trips]


def _keeps_axis(op: OperatorWithKernel, axis: int) -> bool:
    """Whether it is a reshape that leaves this axis of its input as one axis."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    places = ((size, product(after[:at])) for at, size in enumerate(after))
    return isinstance(op, Reshape) and (before[axis], product(before[:axis])) in places


def _ragged_refusal(op: OperatorWithKernel) -> ShapeError:
    return ShapeError(
        "vmap cannot batch a size that differs from row to row, such as that of x[mask]; "
        "keep the full size, and hide elements with og.where",
        op.location,
    )
