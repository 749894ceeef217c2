"""Loop and Scan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from onnx import GraphProto

from ..... import ops
from .....framework.context import current_block
from .....framework.errors import ArgumentError, DTypeError, ShapeError
from .....framework.types.dims import Size
from .....framework.types.dtypes import INT64
from .....framework.types.shapes import TensorType, as_shape
from .....framework.variable import Variable
from .....ops.control.blocks import as_predicate
from .....ops.control.loops import Scan
from ...importer.known_values import Folder
from ...importer.node import Node, converter
from ...importer.ordering import reads
from ...importer.stacks import Passed, Stack, in_common_form, only_tensors, tensors_of, values_like
from .bodies import Body, traced
from .trips import Axis, Trips, guarded


class _RankChanges(ShapeError):
    """Of a loop variable, which is possible only on the first trip."""


@converter("Loop")
def loop(
    node: Node, most: Variable | None, condition: Variable | None, *first: Passed
) -> Sequence[Passed]:
    holds = as_predicate(True if condition is None else condition, "its condition")
    limit = None if most is None else ops.reshape(most, ())
    # A list that only gains an item on each trip need not be carried. The items are stacked.
    lists = {
        i: x
        for i, x in enumerate(first)
        if not isinstance(x, Variable) and _is_appended_to(node["body"], i)
    }
    variables = [() if i in lists else x for i, x in enumerate(first)]
    carries, early = [ops.zeros((), INT64), holds, *variables], []
    try:
        body, carries = _settled(node, carries, lists)
    except _RankChanges as error:  # As that of a sum which starts as one 0 does.
        why = f"{error.message}. So it was imported for at least one trip, and this run makes none"
        node.graph.assume(_goes_on(carries, limit), why)
        once, count = _trip(node, carries, [], lists), len(carries)
        results = values_like(once.results, once.call(*tensors_of(carries)))
        (body, carries), early = _settled(node, results[:count], lists), results[count:]
    trips = Trips(body, tensors_of(carries), limit, _unless_certain(node, _goes_on(carries, limit)))
    last, stacks = trips.run(_length(node, trips))
    for position, y in enumerate(tensors_of(early)):
        stacks[position] = Stack.of((y,), stacks[position])
    results = values_like(carries, last)[2:]
    for (i, before), items in zip(lists.items(), stacks, strict=False):
        results[i] = Stack.of(before, items)
    return [*results, *(y.stacked() for y in stacks[len(lists) :])]


def _goes_on(carries: Sequence[Passed], limit: Variable | None) -> Variable:
    number, holds = tensors_of(carries[:2])
    return holds if limit is None else ops.logical_and(holds, number < limit)


def _unless_certain(node: Node, holds: Variable) -> Variable | None:
    return None if node.constant(holds) else holds


def _is_appended_to(body: GraphProto, position: int) -> bool:
    """Whether all that the body does with a loop variable is to append one item."""
    if position + 2 >= len(body.input) or position + 1 >= len(body.output):
        return False
    readers = defaultdict(list)
    for node in body.node:
        for name in reads(node):
            readers[name].append(node)
    name, appended = body.input[position + 2].name, 0
    outputs = [x.name for x in body.output]
    while name not in outputs:
        match readers.pop(name, []):
            case [node] if node.op_type in ("Identity", "SequenceInsert") and node.output:
                if node.domain or any(node.input[2:]):
                    return False
                name, appended = node.output[0], appended + (node.op_type != "Identity")
            case _:
                return False
    is_own = outputs.count(name) == 1 and outputs[position + 1] == name
    return appended == 1 and is_own and not readers[name]


def _settled(node: Node, first: list[Passed], lists: Collection[int]) -> tuple[Body, list[Passed]]:
    """The body and the first carries, in forms and with dims that hold for every trip.

    The body is traced again whenever it shows that a sequence's length or an axis's size changes.
    """
    varying: list[list[Axis]] = []
    while True:
        body = _trip(node, first, varying, lists)
        general = [
            in_common_form(x, y, body.local) for x, y in zip(first, body.results, strict=False)
        ]
        if any(x is not y for x, y in zip(first, general, strict=True)):
            first, varying = general, []
            continue
        body.generalize(first, set())
        if (groups := _changing_axes(body, first)) == varying:
            return body, first
        varying = groups


def _trip(
    node: Node, first: Sequence[Passed], varying: list[list[Axis]], lists: Collection[int]
) -> Body:
    """A body that gives the next carries, the new items of `lists`, and the scan outputs."""
    names: dict[Axis, str] = {}
    for group in varying:
        names |= dict.fromkeys(group, f"varying.{current_block().ids.take() % 10**9}")

    def type_of(position: int, x: Variable) -> TensorType:
        sizes = [names.get((position, axis), size) for axis, size in enumerate(x.shape)]
        return TensorType(as_shape(sizes), x.dtype)

    def build(*tensors: Variable) -> list[Passed]:
        ranks = [len(info.type.tensor_type.shape.dim) for info in node["body"].input[:2]]
        scalars = [ops.reshape(x, (1,) * rank) for x, rank in zip(tensors, ranks, strict=False)]
        inputs = [*scalars, *values_like(first, tensors)[2:]]
        goes_on, *results = node.graph.run(node, "body", inputs)
        count = len(first) - 2
        if len(results) < count:
            raise ArgumentError(f"its body gives fewer than its {count} loop variables")
        carries = [() if i in lists else x for i, x in enumerate(results[:count])]
        ys = [*tensors_of(results[i] for i in lists), *only_tensors(results[count:])]
        return [tensors[0] + 1, as_predicate(goes_on, "its condition"), *carries, *ys]

    body = Body.of(build, [type_of(*entry) for entry in enumerate(tensors_of(first))])
    body.varying = frozenset(names.values())
    return body


def _changing_axes(body: Body, first: Sequence[Passed]) -> list[list[Axis]]:
    """In groups that start with one size and change alike, as the layers of a cache do."""
    for position, pair in enumerate(zip(first[2:], body.results[2:], strict=False)):
        for x, y in zip(*(tensors_of([value]) for value in pair), strict=False):
            what = f"loop variable {position} starts as {x.type}, and the body gives {y.type}"
            if x.dtype != y.dtype:
                raise DTypeError(f"{what}, but it must keep its type")
            if x.ndim != y.ndim:
                raise _RankChanges(f"{what}, but a program's ranks are fixed")
    groups = defaultdict(list)
    carries = body.outputs[: len(tensors_of(first))]
    for position, (x, y) in enumerate(zip(body.block.inputs, carries, strict=False)):
        for axis, (before, after) in enumerate(zip(x.shape, y.shape, strict=True)):
            if before != after or body.is_local(before):
                groups[before, after].append((position, axis))
    return list(groups.values())


def _length(node: Node, trips: Trips) -> Size | None:
    """The number of trips, if the body cannot end the loop and a scan would be of use."""
    body = trips.body
    again = Folder({body.block.inputs[1]: np.array(True)}).value(body.outputs[1])
    if trips.limit is None or again is None or again.tolist() is not True:
        return None
    counted = ops.where(
        trips.first[1], ops.maximum(trips.limit, trips.first[0]) - trips.first[0], 0
    )
    stacks = len(body.outputs) > len(trips.first)
    if stacks or trips.extents or node.graph.model.constants.value(counted) is not None:
        return node.sizes(counted)[0]
    return None


@converter("Scan", since=9)
def scan(node: Node, *inputs: Variable) -> Sequence[Variable]:
    count = len(inputs) - node["num_scan_inputs"]
    if not 0 <= count < len(inputs):
        raise ArgumentError(f"it cannot scan {node['num_scan_inputs']} of {len(inputs)} inputs")

    def layouts(side: str, values: Sequence[Variable]) -> list[tuple[Variable, int, int]]:
        lists = [node.get(f"scan_{side}_{x}") or [0] * len(values) for x in ("axes", "directions")]
        if any(len(given) != len(values) for given in lists):
            raise ArgumentError(f"it needs an axis and a direction for each scanned {side}")
        return list(zip(values, *lists, strict=True))

    xs = [
        ops.movedim(ops.flip(x, axis) if backward else x, axis, 0)
        for x, axis, backward in layouts("input", inputs[count:])
    ]
    types = [*(x.type for x in inputs[:count]), *(TensorType(x.shape[1:], x.dtype) for x in xs)]
    step = traced(lambda *values: only_tensors(node.graph.run(node, "body", values)), types)
    op = Scan(step=step, carries=count, sequences=len(xs), length=xs[0].shape[0])
    starts = _unless_certain(node, ops.constant(op.length) > 0)
    outputs = guarded(op, [*inputs[:count], *xs, *step.captures], starts)
    ys = [
        ops.movedim(ops.flip(y, 0) if backward else y, 0, axis)
        for y, axis, backward in layouts("output", outputs[count:])
    ]
    return [*outputs[:count], *ys]
