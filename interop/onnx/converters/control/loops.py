"""Loop: finding the forms and the dims that its variables have on every trip."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from onnx import GraphProto

from ..... import ops
from .....framework import Variable
from .....framework.context import current_block
from .....framework.errors import ArgumentError, DTypeError, ShapeError
from .....framework.types.dims import Size
from .....framework.types.dtypes import INT64
from .....framework.types.shapes import TensorType, as_shape
from .....ops.control.blocks import as_predicate
from .....ops.control.trees import leaves, tree_like
from ...importer.known_values import KnownValues
from ...importer.node import Node, converter
from ...importer.ordering import reads
from ...importer.stacks import Passed, Stack, in_common_form, only_tensors
from .bodies import Body
from .trips import Axis, Trips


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
    variables = [[] if i in lists else x for i, x in enumerate(first)]
    carries, early = [ops.zeros((), INT64), holds, *variables], []
    try:
        body, carries = _settled(node, carries, lists)
    except _RankChanges as error:  # As that of a sum which starts as one 0 does.
        why = f"{error.message}. So it was imported for at least one trip, and this run makes none"
        node.graph.assume(_goes_on(carries, limit), why)
        once, count = _trip(node, carries, [], lists), len(carries)
        results = once.call(once.results, leaves(carries))
        (body, carries), early = _settled(node, results[:count], lists), results[count:]
    starts = _goes_on(carries, limit)
    trips = Trips(body, leaves(carries), limit, None if node.constant(starts) else starts)
    last, stacks = trips.run(_length(node, trips))
    for position, y in enumerate(leaves(early)):
        stacks[position] = Stack.of([y], stacks[position])
    results = tree_like(carries, last)[2:]
    for (i, before), items in zip(lists.items(), stacks, strict=False):
        results[i] = Stack.of(before, items)
    return [*results, *(y.stacked() for y in stacks[len(lists) :])]


def _goes_on(carries: Sequence[Passed], limit: Variable | None) -> Variable:
    number, holds = leaves(carries[:2])
    return holds if limit is None else ops.logical_and(holds, number < limit)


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
        inputs = [*scalars, *tree_like(first, tensors)[2:]]
        goes_on, *results = node.graph.run(node, "body", inputs)
        count = len(first) - 2
        if len(results) < count:
            raise ArgumentError(f"its body gives fewer than its {count} loop variables")
        carries = [[] if i in lists else x for i, x in enumerate(results[:count])]
        ys = [*leaves([results[i] for i in lists]), *only_tensors(results[count:])]
        return [tensors[0] + 1, as_predicate(goes_on, "its condition"), *carries, *ys]

    return Body.of(build, [type_of(*x) for x in enumerate(leaves(first))], names.values())


def _changing_axes(body: Body, first: Sequence[Passed]) -> list[list[Axis]]:
    """In groups that start with one size and change alike, as the layers of a cache do."""
    for position, pair in enumerate(zip(first[2:], body.results[2:], strict=False)):
        for x, y in zip(*map(leaves, pair), strict=False):
            what = f"loop variable {position} starts as {x.type}, and the body gives {y.type}"
            if x.dtype != y.dtype:
                raise DTypeError(f"{what}, but it must keep its type")
            if x.ndim != y.ndim:
                raise _RankChanges(f"{what}, but a program's ranks are fixed")
    groups = defaultdict(list)
    carries = body.outputs[: len(leaves(first))]
    for position, (x, y) in enumerate(zip(body.block.inputs, carries, strict=False)):
        for axis, (before, after) in enumerate(zip(x.shape, y.shape, strict=True)):
            if before != after or body.is_local(before):
                groups[before, after].append((position, axis))
    return list(groups.values())


def _length(node: Node, trips: Trips) -> Size | None:
    """The number of trips, if the body cannot end the loop and a scan would be of use."""
    body = trips.body
    again = KnownValues({body.block.inputs[1]: np.array(True)}).value(body.outputs[1])
    if trips.limit is None or again is None or again.tolist() is not True:
        return None
    counted = ops.where(
        trips.first[1], ops.maximum(trips.limit, trips.first[0]) - trips.first[0], 0
    )
    stacks = len(body.outputs) > len(trips.first)
    if stacks or trips.extents or node.graph.model.constants.value(counted) is not None:
        return node.sizes(counted)[0]
    return None
