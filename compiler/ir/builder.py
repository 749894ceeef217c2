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
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ...framework import Block, OperatorWithKernel
from ...framework.lowering import Combiner, Indices
from ...framework.runtime import random
from ...framework.types.dims import Shape, Size, minimum, product, symbol
from ...framework.types.dtypes import (
    FLOAT64,
    INT32,
    INT64,
    Array,
    DType,
    computing_dtype,
    is_float,
    is_half,
)
from ...framework.types.shapes import replaced
from ...ops.reduce.collectives import Collective
from ...ops.tensor.views import flat_index
from ..target import Target
from . import expr
from .contracting import contract
from .expr import (
    Expr,
    Number,
    Position,
    Read,
    Rewriter,
    apply,
    cast,
    narrowed,
    number,
    reads_of,
    widened,
)
from .index import Index, Loaded, Var, as_index, fresh_indices, is_tangled, variables_of
from .loops import Buffer, ClaimedKernel, Kind, Strided, Template
from .stages import Choice, Definition, Item, KernelCall, Product, Region, Sorting, Stage

T = TypeVar("T")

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
        self._never_inlined: set[Stage] = set()
        self.key = Buffer("key", INT64, 1, Kind.KEY)
        self._key: Expr = self.source((), self.key)[()]
        self._first_trip = as_index(0)  # from which a loop counts its trips, for their draws

    # Scalars

    def position(self, index: Index | Size) -> Expr:
        return expr.position(as_index(index))

    def index(self, x: Expr, size: Size) -> Index:
        return Index({Loaded(x, size): 1})

    def within(self, bounds: Sequence[tuple[Index, Size]], x: Expr, otherwise: Expr) -> Expr:
        sides = [side for index, size in bounds for side in (index, size - 1 - index)]
        return expr.guard(map(as_index, sides), x, otherwise)

    def random_key(self, op_id: int) -> Expr:
        return self._scalar(_mix(self._key, _bits(op_id)))[()]

    # Values

    def stage(self, shape: Shape, dtype: DType, axes: tuple[Index, ...] = ()) -> Stage:
        name = self.op.outputs[0].name if self.op and self.op.outputs else "value"
        return Stage(shape, dtype, name, len(self.regions) - 1, axes)

    def add(self, item: Item, stage: Stage, reads: Sequence[Read]) -> Stage:
        """Put an item in the outermost region that it can run in, so that no loop repeats it."""
        stage.depth = max([self.regions[-1].floor, *(read.source.depth for read in reads)])
        self.regions[stage.depth].items.append(item)
        return stage

    def define(self, stage: Stage, value: Expr, **options: Any) -> Definition:
        variables = variables_of(stage.axes) + options.get("reduced", ())
        return Definition(stage, variables, stage.axes, value, self.op, **options)

    def source(self, shape: Shape, buffer: Buffer, order: Sequence[int] | None = None) -> Stage:
        stage = Stage(shape, buffer.dtype, buffer.name, len(self.regions) - 1)
        stage.lay_out(buffer, order)
        return stage

    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Stage:
        """A stage with memory of its own: row-major, or else to be read through a view."""
        buffer = Buffer(self.stage(shape, dtype).name, dtype, product(shape))
        stage = self.source(shape, buffer, order)
        self._never_inlined.update([] if order else [stage])
        return stage

    def fetch(self, x: Stage, output: Buffer) -> None:
        """Have `x` end up in `output`. What is stored anyway is stored there, and not copied."""
        element = x[x.axes]
        if isinstance(element, Read) and element.source in self._never_inlined:
            stored = element.source
            in_order = flat_index(element.at, stored.shape) == flat_index(x.axes, x.shape)
            if in_order and stored.size == x.size and not stored.depth:
                self._never_inlined.remove(stored)
                return stored.lay_out(output)
        self.copy(x, self.source(x.shape, output))

    def copy(self, x: Stage, target: Stage | None = None, commits: bool = False) -> Stage:
        target = target or self.empty(x.shape, x.dtype)
        self.regions[-1].items.append(self.define(target, x[target.axes], commits=commits))
        return target

    def compute(self, shape: Shape, element: Callable[[Indices], Expr]) -> Stage:
        axes = fresh_indices(shape)
        value = element(axes)
        stage = self.stage(shape, value.dtype, axes)
        stage.element = number(0, value.dtype) if 0 in shape else value
        plain = stage.element.height <= DEEPEST_VIEW and not is_tangled(stage.element.indices)
        stage.is_view = plain and isinstance(narrowed(stage.element), (Number, Position, Read))
        if stage.is_view:
            return stage
        return self.add(self.define(stage, value), stage, reads_of([value]))

    def defined(self, shape: Shape, element: Callable[[Indices], Expr], **options: Any) -> Stage:
        """Like `compute`, but never a view."""
        value = element(axes := fresh_indices(shape))
        stage = self.stage(shape, value.dtype, axes)
        stage.element = value
        return self.add(self.define(stage, value, **options), stage, reads_of([value]))

    def _scalar(self, value: Expr) -> Stage:
        return self.compute((), lambda _: value)

    def converted(self, x: Stage, dtype: DType) -> Stage:
        return x if x.dtype == dtype else self.compute(x.shape, lambda i: cast(x[i], dtype))

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, unless it was made under this key in this region or one around it."""
        known = next((region for region in self.regions if key in region.shared), None)
        return known.shared[key] if known else self.regions[-1].shared.setdefault(key, make())

    def literal(self, array: Array) -> Stage:
        if array.size == 1:
            return self.compute(array.shape, lambda _: number(array.item(), array.dtype))
        held = np.require(array, requirements=["C", "A"])
        buffer = Buffer("constant", array.dtype, array.size, Kind.LITERAL, held)
        return replace(self.source(array.shape, buffer), depth=0)

    def checked(self, x: Stage, valid: Callable[[Indices], Expr]) -> Stage:
        value = expr.checked(valid(x.axes), x[x.axes])
        if not isinstance(value, expr.Checked):
            return x

        def check() -> Stage:
            """Along an axis where it only repeats, as an expanded index does, once is enough."""
            repeats = [axis.variables.isdisjoint(value.variables) for axis in x.axes]
            shape = tuple(minimum(n, 1) if r else n for n, r in zip(x.shape, repeats, strict=True))
            stage = self.stage(shape, x.dtype)
            found = Rewriter(x.binding(stage.axes))(value)
            self.regions[-1].items.append(self.define(stage, found))
            return self.compute(
                x.shape, lambda i: stage[[0 if r else at for at, r in zip(i, repeats, strict=True)]]
            )

        # A gather and its gradient check the same indices.
        return self.shared(("check", value, x.shape), check)

    def reduce(
        self,
        combiner: Combiner,
        shape: Shape,
        extents: Shape,
        element: Callable[[Indices, Indices], Expr],
        join: Callable[[Expr, Expr], Expr] | None = None,
    ) -> Stage:
        """`join` may stand in for the combiner where the loop is unrolled."""
        axes, inner, count = fresh_indices(shape), fresh_indices(extents), product(extents)
        if is_half((value := element(axes, inner)).dtype):
            wide = self.reduce(combiner, shape, extents, lambda i, k: widened(element(i, k)))
            return self.converted(wide, value.dtype)
        if isinstance(count, int) and 0 < count <= UNROLLED:
            turns = list(itertools.product(*(map(as_index, range(size)) for size in extents)))
            join = functools.partial(apply, combiner) if join is None else join
            return self.compute(
                shape, lambda i: functools.reduce(join, [element(i, t) for t in turns])
            )
        if count == 0 or 0 in shape:
            return self.compute(shape, lambda _: expr.neutral(combiner, value.dtype))
        if combiner == "add" and isinstance(value, Number) and value.dtype == INT64:  # a count
            return self.compute(shape, lambda _: apply("multiply", value, self.position(count)))
        stage = self.stage(shape, value.dtype, axes)
        definition = self.define(stage, value, combiner=combiner, reduced=variables_of(inner))
        return self.add(definition, stage, reads_of([value]))

    def cumulate(self, combiner: Combiner, x: Stage, axis: int) -> Stage:
        if x.shape[axis] == 1 or 0 in x.shape:
            return x
        stage = self.stage(x.shape, FLOAT64 if is_float(x.dtype) else x.dtype)
        i = stage.axes
        start = expr.neutral(combiner, stage.dtype)
        before = expr.guard([i[axis] - 1], stage[replaced(i, axis, i[axis] - 1)], start)
        value = apply(combiner, before, cast(x[i], stage.dtype))
        self.regions[-1].items.append(self.define(stage, value, ordered=variables_of([i[axis]])))
        return self.compute(x.shape, lambda i: cast(stage[i], x.dtype))

    def concatenate(self, shape: Shape, values: Sequence[Stage], axis: int) -> Stage:
        stage, start = self.stage(shape, values[0].dtype), 0
        for x in values:
            i = fresh_indices(replaced(shape, axis, x.shape[axis]))
            target = replaced(i, axis, i[axis] + start)
            self.regions[-1].items.append(Definition(stage, variables_of(i), target, x[i], self.op))
            start = start + x.shape[axis]
        self._never_inlined.add(stage)
        return stage

    def contract(self, x: Stage, y: Stage, labels: tuple[str, str, str], shape: Shape) -> Stage:
        return contract(self, x, y, labels, shape)

    def product(self, stage: Stage, x: Expr, y: Expr, inner: tuple[Var, ...], **more: Any) -> Stage:
        item = Product(stage, x, y, inner, self.op, {}, **more)
        item.depths = {read.source: read.source.depth for read in item.reads()}
        return self.add(item, stage, item.reads())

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
            start, terms = (self.converted(x, computing_dtype(x.dtype)) for x in (base, updates))
            return self.converted(self.scatter(combiner, start, terms, ordered, target), base.dtype)
        stage, i = self.copy(base), fresh_indices(updates.shape)
        stage.overwrites = base
        in_order = variables_of(i[axis] for axis in ordered)
        patch = Definition(stage, variables_of(i), target(i), updates[i], self.op, combiner)
        patch.ordered, patch.scatters = in_order, True
        self.regions[-1].items.append(patch)
        return stage

    def argsort(self, x: Stage, descending: bool) -> Stage:
        keys = self.copy(self.compute(x.shape, lambda i: sort_key(x[i], descending)))
        stage = self.empty(x.shape, INT64)
        self.regions[-1].items.append(Sorting(stage, keys, self.op))
        return stage

    def bind(self, name: str, size: Stage) -> None:
        assert self.op is not None
        if any(name in region.bound for region in self.regions):  # Buffers already have that size.
            self.checked(size, lambda _: apply("equal", size[()], self.position(symbol(name))))
            return
        held, region = size if size.buffer else self.copy(size), self.regions[-1]
        kept = sum(len(outer.bound) for outer in self.regions)
        region.bound.add(name)
        region.items.append(KernelCall(self.op, [held], [], None, kept))
        region.floor = len(self.regions) - 1  # What follows may need the new dim.

    def call_kernel(self, op: OperatorWithKernel, inputs: Sequence[Stage]) -> list[Stage]:
        if isinstance(op, Collective) and op.in_place:
            (bucket,) = inputs
            bucket.lay_out(Buffer(bucket.name, bucket.dtype, bucket.size))
            self.regions[-1].items.append(KernelCall(op, [bucket], [bucket], None))
            return [bucket]
        held = [x if x.buffer else self.copy(x) for x in inputs]
        key = self.copy(self._scalar(self._key)) if op.random else None
        outputs = [self.empty(x.shape, x.dtype) for x in op.outputs]
        self.regions[-1].items.append(KernelCall(op, held, outputs, key))
        return outputs

    def kernel(
        self,
        template: Template,
        operands: Mapping[str, Expr],
        results: Mapping[str, Any],
        strided: Mapping[str, Strided] | None = None,
    ) -> None:
        """Run a claim's own loops. The `results` are elements of `empty` stages."""
        origins = (self.op,) if self.op else ()
        self.regions[-1].items.append(
            ClaimedKernel(template, operands, results, origins, strided or {})
        )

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
        yield self.regions[-1]
        self.regions.pop()

    def branch(
        self, condition: Stage, arms: tuple[Callable[[], list[Stage]], Callable[[], list[Stage]]]
    ) -> list[Stage]:
        flag, results, regions = self.copy(condition), [], []
        for arm in arms:
            with self._region(hoists=False) as region:
                values = arm()
                results = results or [self.empty(x.shape, x.dtype) for x in values]
                for x, result in zip(values, results, strict=True):
                    self.copy(x, result)
            regions.append(region)
        return self._close(Choice(flag, (regions[0], regions[1]), False, self.op), results)

    def loop(
        self,
        carries: Sequence[Stage],
        body: Callable[[Index, list[Stage]], tuple[list[Stage], list[Stage]]],
        until: Size | Callable[[list[Stage]], Stage],
        reverse: bool = False,
        start: Size = 0,
        span: Size = 0,
    ) -> tuple[list[Stage], list[Stage], Stage]:
        held = [self.copy(x) for x in (*carries, self._scalar(number(0, INT64)))]
        for stage in held:
            stage.depth += 1
        *carried, trips = held
        known = None if callable(until) else until
        count = MOST_TRIPS if known is None else known
        trip = self.index(trips[()], count)
        position = trip * -1 + count - 1 if reverse else trip
        outer = self._key, self._first_trip
        if span == 0:
            self._key = _mix(self._key, self.position(position + self._first_trip + start))
        self._first_trip = position * span
        with self._region(hoists=True) as test:
            in_range = apply("less", trips[()], self.position(count))
            flag = self.copy(until(carried) if callable(until) else self._scalar(in_range))
        with self._region(hoists=True) as step:
            results, slices = body(position, carried)
            stacks = [self._stack(x, position, count) for x in slices]
            for x, target in zip(results, carried, strict=True):
                self.copy(x, target, commits=True)
            self.copy(self._scalar(apply("add", trips[()], number(1, INT64))), trips, commits=True)
        self._key, self._first_trip = outer
        self._close(Choice(flag, (test, step), True, self.op, known), [*held, *stacks])
        return carried, stacks, trips

    def _stack(self, x: Stage, position: Index, count: Size) -> Stage:
        stack, i = self.empty((count, *x.shape), x.dtype), fresh_indices(x.shape)
        self.regions[-1].items.append(
            Definition(stack, variables_of(i), (position, *i), x[i], self.op)
        )
        return stack

    def _close(self, choice: Choice, results: list[Stage]) -> list[Stage]:
        self.regions[-1].items.append(choice)
        for stage in results:
            stage.depth = len(self.regions) - 1
        return results


def _bits(value: int) -> Expr:
    return number(random.signed(value), INT64)


def _mix(key: Expr, value: Expr) -> Expr:
    """`framework.random.mix`, as an expression."""
    step = apply("multiply", apply("add", value, _bits(1)), _bits(random.INCREMENT))
    key = apply("add", key, step)
    for shift, multiplier in random.ROUNDS:
        key = apply("bitwise_xor", key, apply("shift_right_logical", key, _bits(shift)))
        key = apply("multiply", key, _bits(multiplier))
    return key


def sort_key(x: Expr, descending: bool) -> Expr:
    """An int64 that sorts like `x`. Of floats, the two zeros are equal and NaN is the largest."""
    found = cast(x, INT64)
    if is_float(x.dtype):
        x, bits = widened(x), INT64 if x.dtype == FLOAT64 else INT32
        size = cast(apply("abs", x), bits, "bitcast")
        above_infinity = np.array(np.inf, x.dtype).view(bits).item() + 1
        size = apply("minimum", size, number(above_infinity, bits))
        is_negative = apply("less", x, number(0, x.dtype))
        found = cast(apply("where", is_negative, apply("negative", size), size), INT64)
    return apply("bitwise_not", found) if descending else found
