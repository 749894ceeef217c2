"""Running the body of an ONNX loop, whose variables may change size, as our loops, whose may not.

An axis whose size changes is padded to a capacity, and its true size is one more carry. The
capacity is the largest size of any trip. Unless that follows from a known number of equal steps, a
first loop measures it and counts the trips, and a scan then computes the results. The first loop is
cut down to the ops that decide the sizes or the end. It starts again with more room whenever an
axis outgrows its own.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..... import ops
from .....compiler.passes.trimming import trim
from .....framework import Block, Variable
from .....framework.block import trace
from .....framework.errors import ArgumentError
from .....framework.types import dims
from .....framework.types.dims import Size
from .....framework.types.dtypes import INT64
from .....framework.types.shapes import TensorType
from .....ops.control.blocks import drop_unused, share_captures
from .....ops.control.branches import outer_requirements
from .....ops.control.loops import Scan, WhileLoop
from .....ops.tensor.checks import BindDim, bind_dim
from .....ops.tensor.views import slice_axis
from ...importer.stacks import Stack, resized
from .bodies import Body

Axis: TypeAlias = tuple[int, int]  # the position of a tensor, and one of its axes

_GROWTH, _SLACK = 4, 32  # An axis that outgrows its room gets `_GROWTH * size + _SLACK`.


def traced(build: Callable[..., Sequence[Variable]], types: Sequence[TensorType]) -> Block:
    block = trace(build, [("carry", type) for type in types])
    drop_unused(block)
    return block


def guarded(
    loop: Scan | WhileLoop, inputs: Sequence[Variable], starts: Variable | None
) -> Sequence[Variable]:
    """The loop's outputs. Its body's conditions on sizes need to hold only if it `starts`."""
    if starts is None or not outer_requirements(loop.step):
        return loop(*inputs)
    outputs: list[Variable] = []

    def idle() -> list[Variable]:
        stacks = (ops.zeros(y.shape, y.dtype) for y in outputs[loop.carries :])
        return [*inputs[: loop.carries], *stacks]

    return ops.cond(starts, lambda: outputs.extend(loop(*inputs)) or outputs, idle)


@dataclass(frozen=True)
class _Extent:
    """Axes that have one size on each trip, which may differ from one trip to the next."""

    axes: list[Axis]  # among the body's outputs
    first: Size  # before any trip
    given: Size  # by a trip
    dim: Size  # that a trip starts with, for the axes of carries


class Trips:
    """A loop whose first two carries are the trip's number and whether to go on."""

    def __init__(
        self, body: Body, first: Sequence[Variable], limit: Variable | None, starts: Variable | None
    ) -> None:
        self.body = body  # gives the next carries, then the values to stack
        self.first = first
        self.limit = limit  # of the number of trips
        self.starts = starts  # whether there is a first trip, unless that is certain
        carried, stacked = [], []
        tensors = [*body.block.inputs[: len(first)], *body.outputs[len(first) :]]
        for position, x in enumerate(tensors):
            extents = carried if position < len(first) else stacked
            for axis, size in enumerate(x.shape):
                if same := next((extent for extent in extents if extent.dim == size), None):
                    same.axes.append((position, axis))
                elif body.is_local(size):
                    start = first[position].shape[axis] if extents is carried else 0
                    given = body.outputs[position].shape[axis]
                    extents.append(_Extent([(position, axis)], start, given, size))
        self.carried: list[_Extent] = carried
        self.extents: list[_Extent] = carried + stacked

    def run(self, length: Size | None) -> tuple[list[Variable], list[Stack]]:
        """The last carries and the stacked values. `length` is the number of trips, if known."""
        count, ends = len(self.first), self._steady_ends(length)
        if ends is None:
            trips, *peaks = self._measure()
            capacities = [bind_dim(peak, "capacity") for peak in peaks]
            length = bind_dim(trips, "computed") if length is None else length
        else:
            capacities = list(map(dims.maximum, (extent.first for extent in self.extents), ends))
        first, step = self._padded(capacities)
        if length is None:
            *last, trips = self._while(step, first, [])
            if len(step.outputs) == count:
                return last, []
            length = bind_dim(trips, "computed")  # Once they are counted, a scan can stack values.
        scan = Scan(step=step, carries=len(first), length=length)
        outputs = guarded(scan, [*first, *step.captures], self.starts)
        if ends is None:
            ends = [
                bind_dim(size, "computed") for size in outputs[count : count + len(self.carried)]
            ]
        return _with_sizes(outputs[:count], self.carried, ends), self._stacks(outputs[len(first) :])

    def _steady_ends(self, length: Size | None) -> list[Size] | None:
        """The last size of each extent, if each changes by the same amount on every trip."""
        changes = [extent.given - extent.dim for extent in self.carried]
        if not self.extents:
            return []
        if length is None or self.extents != self.carried or any(map(self.body.is_local, changes)):
            return None
        return [x.first + length * change for x, change in zip(self.carried, changes, strict=True)]

    def _stacks(self, stacked: Sequence[Variable]) -> list[Stack]:
        ys = stacked[: len(self.body.outputs) - len(self.first)]
        pairs = zip(self.extents[len(self.carried) :], stacked[len(ys) :], strict=True)
        sizes = {axis: size for extent, size in pairs for axis in extent.axes}
        return [
            Stack(y, tuple(sizes.get((position, axis)) for axis in range(y.ndim - 1)))
            for position, y in enumerate(ys, len(self.first))
        ]

    def _first_sizes(self) -> list[Variable]:
        return [ops.full((), extent.first, INT64) for extent in self.extents]

    def _padded(self, capacities: Sequence[Size]) -> tuple[list[Variable], Block]:
        """The first carries and the step of a loop in which each extent has a fixed capacity.

        The carries are the tensors, the sizes of their extents, and the peak size of every extent.
        The step's other outputs are the values to stack, and then the sizes of their extents.
        """
        count, carried, body = len(self.first), len(self.carried), self.body

        def trip(*carries: Variable) -> list[Variable]:
            for extent, size in zip(self.carried, carries[count:], strict=False):
                BindDim(name=str(extent.dim))(size)
            inputs = _with_sizes(carries[:count], self.carried, [x.dim for x in self.carried])
            tensors, sizes = body.call((body.outputs, [x.given for x in self.extents]), inputs)
            tensors = _with_sizes(tensors, self.extents, capacities, pads=True)
            peaks = map(ops.maximum, carries[count + carried :], sizes)
            return [*tensors[:count], *sizes[:carried], *peaks, *tensors[count:], *sizes[carried:]]

        sizes = self._first_sizes()
        padded = _with_sizes(self.first, self.carried, capacities, pads=True)
        first = [*padded, *sizes[:carried], *sizes]
        return first, traced(trip, [x.type for x in first])

    def _while(
        self, step: Block, first: Sequence[Variable], rooms: Sequence[Variable]
    ) -> Sequence[Variable]:
        """The last carries and the number of trips. It stops early if a size exceeds its room."""

        def goes_on(number: Variable, holds: Variable, *rest: Variable) -> list[Variable]:
            tests = [holds] if self.limit is None else [holds, number < self.limit]
            tests += map(operator.le, rest[len(rest) - len(self.extents) :], rooms)
            return [functools.reduce(operator.and_, tests)]

        condition = traced(goes_on, [x.type for x in first])
        captured = share_captures(step, condition)
        count = len(first)
        loop = WhileLoop(condition=condition, step=trim(step, range(count)), carries=count)
        return guarded(loop, [*first, *captured], self.starts)

    def _measure(self) -> Sequence[Variable]:
        """The number of trips, and the peak size of each extent."""
        count = len(self.extents)

        def attempt(_: Variable, __: Variable, *sizes: Variable) -> list[Variable]:
            rooms = sizes[count:]
            first, step = self._padded([bind_dim(room, "capacity") for room in rooms])
            *last, trips = self._while(step, first, rooms[: len(self.carried)])
            peaks = last[-count:]
            outgrown = list(map(operator.gt, peaks, rooms[: len(self.carried)]))
            larger = [
                ops.where(more, _GROWTH * peak + _SLACK, room)
                for more, peak, room in zip(outgrown, peaks, rooms, strict=False)
            ]
            again = functools.reduce(operator.or_, outgrown, ops.constant(False))
            return [again, trips, *peaks, *larger, *rooms[len(larger) :]]

        sizes = self._first_sizes()
        first = [ops.constant(True), ops.zeros((), INT64), *sizes, *sizes]
        types = [x.type for x in first]
        step, condition = traced(attempt, types), traced(lambda again, *_: [again], types)
        captured, step = share_captures(step, condition), trim(step)
        if any(op.random for op in step.ops):  # Each attempt would draw other numbers.
            raise ArgumentError(
                "its variables change size, and random draws decide the sizes or the number of "
                "trips; feed the random numbers as an input"
            )
        loop = WhileLoop(condition=condition, step=step, carries=len(first))
        return loop(*first, *captured)[1 : 2 + count]


def _with_sizes(
    tensors: Sequence[Variable],
    extents: Sequence[_Extent],
    sizes: Sequence[Size],
    pads: bool = False,
) -> list[Variable]:
    """The tensors, with each extent cut off at its one of `sizes`, or padded to it if `pads`."""
    tensors = list(tensors)
    for extent, size in zip(extents, sizes, strict=False):
        for position, axis in extent.axes:
            x = tensors[position]
            tensors[position] = resized(x, axis, size) if pads else slice_axis(x, axis, 0, size)
    return tensors
