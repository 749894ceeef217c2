"""Lowers a graph of primitives to stages, by calling each op's `lower` method.

That method is handed the `StageBuilder` below, and describes its result through it: `compute` for
a formula of the indices, `reduce` for a sum or a maximum, `contract` for a matrix product, and so
on. `framework/lowering.py` documents these calls for those who write ops.

The builder records each result in a region: the top level, or the body of a loop or a branch. A
value that is the same on every trip of a loop is recorded outside that loop, so it is computed
once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...framework import Block, OperatorWithKernel
from ...framework.lowering import Combiner, Indices
from ...framework.runtime import random
from ...framework.types.dims import Dim, Shape, Size, product, symbol
from ...framework.types.dtypes import (
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    computing_dtype,
    is_float,
    is_half,
)
from ...framework.types.shapes import replaced
from ...ops.reduce.collectives import AllReduce
from ..target import Target
from . import expr
from .expr import Expr, Number, Position, Read, apply, cast, narrowed, number, reads_of, widened
from .index import Index, Loaded, as_index, fresh_indices, is_tangled, variables_of
from .loops import Buffer, Kind
from .stages import Choice, Definition, Item, KernelCall, Product, Region, Sorting, Stage

UNROLLED = 9  # A reduction of up to a 3 x 3 window is written out as an elementwise expression.
MOST_TRIPS = 2**62
DEEPEST_VIEW = 4  # in indices that are loaded by indices that are loaded


class StageBuilder:
    number = staticmethod(number)
    apply = staticmethod(apply)
    cast = staticmethod(cast)

    def __init__(self, target: Target) -> None:
        self.target = target
        self.regions = [Region(0)]
        self.op: OperatorWithKernel | None = None
        self.key = Buffer("key", INT64, 1, Kind.KEY)
        self._key: Expr = self.source((), self.key)[()]
        self._checks: list[dict[Expr, Stage]] = [{}]
        self._bound: list[set[str]] = [set()]  # the dims that each open region has bound
        self._wide_copies: list[dict[Stage, Stage]] = [{}]

    # Scalars

    def position(self, index: Index | Size) -> Expr:
        return expr.position(as_index(index))

    def index(self, x: Expr, size: Size) -> Index:
        return Index({Loaded(x, size): 1})

    def within(self, bounds: Sequence[tuple[Index, Size]], x: Expr, otherwise: Expr) -> Expr:
        sides = [side for index, size in bounds for side in (index, size - 1 - index)]
        return expr.guard(map(as_index, sides), x, otherwise)

    def random_key(self, op_id: int) -> Expr:
        return self.compute((), lambda _: _mix(self._key, number(random.signed(op_id), INT64)))[()]

    # Values

    def _stage(self, shape: Shape, dtype: DType, axes: tuple[Index, ...] = ()) -> Stage:
        name = self.op.outputs[0].name if self.op and self.op.outputs else "value"
        return Stage(shape, dtype, name, len(self.regions) - 1, axes)

    def _add(self, item: Item, stage: Stage, reads: Sequence[Read]) -> Stage:
        """Put an item in the outermost region that it can run in, so that no loop repeats it."""
        stage.depth = max([self.regions[-1].floor, *(read.source.depth for read in reads)])
        self.regions[stage.depth].items.append(item)
        return stage

    def _define(self, stage: Stage, value: Expr, **options: Any) -> Definition:
        variables = variables_of(stage.axes) + options.get("reduced", ())
        return Definition(stage, variables, stage.axes, value, self.op, **options)

    def source(self, shape: Shape, buffer: Buffer) -> Stage:
        stage = Stage(shape, buffer.dtype, buffer.name, len(self.regions) - 1)
        stage.lay_out(buffer)
        return stage

    def _empty(self, shape: Shape, dtype: DType) -> Stage:
        """A stage with memory of its own, in row-major order."""
        return self.source(shape, Buffer(self._stage(shape, dtype).name, dtype, product(shape)))

    def copy(self, x: Stage, target: Stage | None = None, commits: bool = False) -> Stage:
        target = target or self._empty(x.shape, x.dtype)
        self.regions[-1].items.append(self._define(target, x[target.axes], commits=commits))
        return target

    def compute(self, shape: Shape, element: Callable[[Indices], Expr]) -> Stage:
        axes = fresh_indices(shape)
        value = element(axes)
        stage = self._stage(shape, value.dtype, axes)
        stage.element = number(0, value.dtype) if 0 in shape else value
        plain = stage.element.height <= DEEPEST_VIEW and not is_tangled(stage.element.indices)
        stage.is_view = plain and isinstance(narrowed(stage.element), (Number, Position, Read))
        if stage.is_view:
            return stage
        return self._add(self._define(stage, value), stage, reads_of([value]))

    def _cast(self, x: Stage, dtype: DType) -> Stage:
        return x if x.dtype == dtype else self.compute(x.shape, lambda i: cast(x[i], dtype))

    def _widened(self, x: Stage) -> Stage:
        return self._cast(x, computing_dtype(x.dtype))

    def _from_wide_copy(self, x: Expr) -> Expr:
        """A read of halves as one of a stored float32 copy, which later products share."""
        if not isinstance(x, Read) or not is_half(x.dtype):
            return x
        copy = next((known[x.source] for known in self._wide_copies if x.source in known), None)
        if copy is None:
            copy = self._wide_copies[-1][x.source] = self._stage(x.source.shape, FLOAT32)
            copy.element = widened(x.source[copy.axes])
            self._add(self._define(copy, copy.element), copy, [x])
        return copy[x.at]

    def literal(self, array: Array) -> Stage:
        if array.size == 1:
            return self.compute(array.shape, lambda _: number(array.item(), array.dtype))
        held = np.require(array, requirements=["C", "A"])
        buffer = Buffer("constant", array.dtype, array.size, Kind.LITERAL, held)
        stage = self.source(array.shape, buffer)
        stage.depth = 0
        return stage

    def checked(self, x: Stage, valid: Callable[[Indices], Expr]) -> Stage:
        value = expr.checked(valid(x.axes), x[x.axes])
        if not isinstance(value, expr.Checked):
            return x
        for known in self._checks:  # A gather and its gradient check the same indices.
            if value in known and known[value].shape == x.shape:
                return known[value]
        stage = self._checks[-1][value] = self._stage(x.shape, x.dtype, x.axes)
        self.regions[-1].items.append(self._define(stage, value))
        return stage

    def reduce(
        self,
        combiner: Combiner,
        shape: Shape,
        extents: Shape,
        element: Callable[[Indices, Indices], Expr],
    ) -> Stage:
        dtype = element(fresh_indices(shape), fresh_indices(extents)).dtype
        wide = self._reduce(combiner, shape, extents, lambda i, k: widened(element(i, k)))
        return self._cast(wide, dtype)

    def _reduce(
        self,
        combiner: Combiner,
        shape: Shape,
        extents: Shape,
        element: Callable[[Indices, Indices], Expr],
    ) -> Stage:
        count = product(extents)
        if isinstance(count, int) and 0 < count <= UNROLLED:
            turns = list(itertools.product(*(map(as_index, range(size)) for size in extents)))
            join = functools.partial(apply, combiner)
            return self.compute(
                shape, lambda i: functools.reduce(join, [element(i, t) for t in turns])
            )
        axes, inner = fresh_indices(shape), fresh_indices(extents)
        value = element(axes, inner)
        if count == 0 or 0 in shape:
            return self.compute(shape, lambda _: expr.neutral(combiner, value.dtype))
        if combiner == "add" and isinstance(value, Number) and value.dtype == INT64:  # a count
            return self.compute(shape, lambda _: apply("multiply", value, self.position(count)))
        stage = self._stage(shape, value.dtype, axes)
        definition = self._define(stage, value, combiner=combiner, reduced=variables_of(inner))
        return self._add(definition, stage, reads_of([value]))

    def cumulate(self, combiner: Combiner, x: Stage, axis: int) -> Stage:
        if x.shape[axis] == 1 or 0 in x.shape:
            return x
        stage = self._stage(x.shape, FLOAT64 if is_float(x.dtype) else x.dtype)
        i = stage.axes
        start = expr.neutral(combiner, stage.dtype)
        before = expr.guard([i[axis] - 1], stage[replaced(i, axis, i[axis] - 1)], start)
        value = apply(combiner, before, cast(x[i], stage.dtype))
        self.regions[-1].items.append(self._define(stage, value, ordered=variables_of([i[axis]])))
        return self.compute(x.shape, lambda i: cast(stage[i], x.dtype))

    def concatenate(self, shape: Shape, values: Sequence[Stage], axis: int) -> Stage:
        stage, start = self._stage(shape, values[0].dtype), 0
        for x in values:
            i = fresh_indices(replaced(shape, axis, x.shape[axis]))
            target = replaced(i, axis, i[axis] + start)
            self.regions[-1].items.append(Definition(stage, variables_of(i), target, x[i], self.op))
            start = start + x.shape[axis]
        return stage

    def contract(self, x: Stage, y: Stage, labels: tuple[str, str, str], shape: Shape) -> Stage:
        first, second, result = labels
        sizes = dict(zip(first, x.shape, strict=True))
        summed = [label for label in first if label not in result]
        extents = tuple(sizes[label] for label in summed)

        def factors(outer: Indices, inner: Indices) -> tuple[Expr, Expr]:
            at = dict(zip([*result, *summed], outer + inner, strict=True))
            return x[[at[label] for label in first]], y[[at[label] for label in second]]

        axes, inner = fresh_indices(shape), fresh_indices(extents)
        left, right = map(narrowed, factors(axes, inner))
        own = [
            set(variables_of(axes)) & (a.variables - b.variables)
            for a, b in ((left, right), (right, left))
        ]
        dense = all(isinstance(side, Read) for side in (left, right)) and 0 not in shape + extents
        if not (dense and is_float(x.dtype) and all(own) and variables_of(inner)):
            # With a vector on one side no element is used twice, so tiles would gain nothing.
            sums = self._reduce(
                "add", shape, extents, lambda i, k: apply("multiply", *map(widened, factors(i, k)))
            )
            return self._cast(sums, x.dtype)
        if not self.target.multiplies(left.dtype) or left.dtype != right.dtype:
            left, right = map(self._from_wide_copy, (left, right))
        stage = self._stage(shape, computing_dtype(x.dtype), axes)
        reads = reads_of([left, right])
        depths = {read.source: read.source.depth for read in reads}
        item = Product(stage, left, right, variables_of(inner), self.op, depths)
        return self._cast(self._add(item, stage, reads), x.dtype)

    def scatter(
        self,
        combiner: Combiner | None,
        base: Stage,
        updates: Stage,
        ordered: Sequence[int],
        target: Callable[[Indices], Indices],
    ) -> Stage:
        if 0 in updates.shape:
            return base
        if combiner and is_half(base.dtype):
            start, terms = map(self._widened, (base, updates))
            return self._cast(self.scatter(combiner, start, terms, ordered, target), base.dtype)
        stage, i = self.copy(base), fresh_indices(updates.shape)
        stage.overwrites = base
        in_order = variables_of(i[axis] for axis in ordered)
        patch = Definition(stage, variables_of(i), target(i), updates[i], self.op, combiner)
        patch.ordered, patch.scatters = in_order, True
        self.regions[-1].items.append(patch)
        return stage

    def argsort(self, x: Stage, descending: bool) -> Stage:
        def key(i: Indices) -> Expr:
            found = _float_order(x[i]) if is_float(x.dtype) else cast(x[i], INT64)
            return apply("bitwise_not", found) if descending else found

        keys, stage = self.copy(self.compute(x.shape, key)), self._empty(x.shape, INT64)
        self.regions[-1].items.append(Sorting(stage, keys, self.op))
        return stage

    def bind(self, name: str, size: Stage) -> None:
        assert self.op is not None
        if any(name in bound for bound in self._bound):  # Buffers already have that size.
            self.checked(size, lambda _: apply("equal", size[()], self.position(symbol(name))))
            return
        held, kept = size if size.buffer else self.copy(size), sum(map(len, self._bound))
        self._bound[-1].add(name)
        self.regions[-1].items.append(KernelCall(self.op, [held], [], None, kept))
        self.regions[-1].floor = len(self.regions) - 1  # What follows may need the new dim.

    def call_kernel(self, op: OperatorWithKernel, inputs: Sequence[Stage]) -> list[Stage]:
        if isinstance(op, AllReduce) and op.in_place:
            (bucket,) = inputs
            bucket.lay_out(Buffer(bucket.name, bucket.dtype, bucket.size))
            self.regions[-1].items.append(KernelCall(op, [bucket], [bucket], None))
            return [bucket]
        held = [x if x.buffer else self.copy(x) for x in inputs]
        key = self.copy(self.compute((), lambda _: self._key)) if op.random else None
        outputs = [self._empty(x.shape, x.dtype) for x in op.outputs]
        self.regions[-1].items.append(KernelCall(op, held, outputs, key))
        return outputs

    # Control flow

    def call(self, block: Block, inputs: Sequence[Stage]) -> list[Stage]:
        values, outer = dict(zip(block.inputs, inputs, strict=True)), self.op
        for op in block.ops:
            self.op, operands = op, [values[x] for x in op.inputs]
            if op.writes_state:
                self.copy(operands[1], operands[0], commits=True)
            elif hasattr(op, "lower"):
                found = op.lower(self, *op.arguments(operands))
                values.update(zip(op.outputs, found if op.gives_tuple else [found], strict=True))
            else:
                values.update(zip(op.outputs, self.call_kernel(op, operands), strict=True))
        self.op = outer
        return [values[x] for x in block.outputs]

    @contextmanager
    def _region(self, hoists: bool) -> Iterator[Region]:
        self.regions.append(Region(self.regions[-1].floor if hoists else len(self.regions)))
        self._checks.append({})
        self._bound.append(set())
        self._wide_copies.append({})
        yield self.regions[-1]
        self.regions.pop()
        self._checks.pop()
        self._bound.pop()
        self._wide_copies.pop()

    def branch(
        self, condition: Stage, arms: tuple[Callable[[], list[Stage]], Callable[[], list[Stage]]]
    ) -> list[Stage]:
        flag, results, regions = self.copy(condition), [], []
        for arm in arms:
            with self._region(hoists=False) as region:
                values = arm()
                results = results or [self._empty(x.shape, x.dtype) for x in values]
                for x, result in zip(values, results, strict=True):
                    self.copy(x, result)
            regions.append(region)
        return self._close(Choice(flag, (regions[0], regions[1]), repeats=False), results)

    def loop(
        self,
        carries: Sequence[Stage],
        body: Callable[[Index, list[Stage]], tuple[list[Stage], list[Stage]]],
        until: Size | Callable[[list[Stage]], Stage],
        reverse: bool = False,
    ) -> tuple[list[Stage], list[Stage], Stage]:
        held = [self.copy(x) for x in (*carries, self.compute((), lambda _: number(0, INT64)))]
        for stage in held:
            stage.depth += 1
        *carried, trips = held
        known = until if isinstance(until, (int, Dim)) else None
        count = MOST_TRIPS if known is None else known
        trip = self.index(trips[()], count)
        position = trip * -1 + count - 1 if reverse else trip
        outer_key, self._key = self._key, _mix(self._key, self.position(position))
        with self._region(hoists=True) as test:
            if isinstance(until, (int, Dim)):
                goes_on = self.compute((), lambda _: apply("less", trips[()], self.position(count)))
            else:
                goes_on = until(carried)
            flag = self.copy(goes_on)
        with self._region(hoists=True) as step:
            results, slices = body(position, carried)
            stacks = [self._stack(x, position, count) for x in slices]
            for x, target in zip(results, carried, strict=True):
                self.copy(x, target, commits=True)
            following = self.compute((), lambda _: apply("add", trips[()], number(1, INT64)))
            self.copy(following, trips, commits=True)
        self._key = outer_key
        self._close(Choice(flag, (test, step), repeats=True, trips=known), [*held, *stacks])
        return carried, stacks, trips

    def _stack(self, x: Stage, position: Index, count: Size) -> Stage:
        stack, i = self._empty((count, *x.shape), x.dtype), fresh_indices(x.shape)
        self.regions[-1].items.append(
            Definition(stack, variables_of(i), (position, *i), x[i], self.op)
        )
        return stack

    def _close(self, choice: Choice, results: list[Stage]) -> list[Stage]:
        self.regions[-1].items.append(choice)
        for stage in results:
            stage.depth = len(self.regions) - 1
        return results


def _mix(key: Expr, value: Expr) -> Expr:
    """`framework.random.mix`, as an expression."""

    def constant(bits: int) -> Expr:
        return number(random.signed(bits), INT64)

    step = apply("multiply", apply("add", value, constant(1)), constant(random.INCREMENT))
    key = apply("add", key, step)
    for shift, multiplier in random.ROUNDS:
        key = apply("bitwise_xor", key, apply("shift_right_logical", key, constant(shift)))
        key = apply("multiply", key, constant(multiplier))
    return key


def _float_order(x: Expr) -> Expr:
    """An int64 that sorts like the float, with the two zeros equal and NaN last."""
    highest = number(2**63 - 1, INT64)
    size = cast(apply("abs", cast(x, FLOAT64)), INT64, "bitcast")
    signed = apply("where", apply("less", x, number(0, x.dtype)), apply("negative", size), size)
    return apply("where", apply("not_equal", x, x), highest, signed)
