"""Joins small collectives into buckets, and orders them so that kernels run while they travel."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence, Set
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.context import Role, building_with
from ...framework.liveness import all_ops
from ...framework.rewrite import close, empty_like, rewrite_ops
from ...framework.types.dims import estimate, product, symbols_of
from ...framework.types.dtypes import DType
from ...ops.tensor.joining import concat, split_axis
from ...ops.tensor.views import reshape
from .mesh import DATA
from .mesh_ops import Gather, Reduce, Scatter, added

BUCKET_BYTES = 4 << 20


class _Kind(NamedTuple):
    """What the collectives of one bucket have in common."""

    type: type[OperatorWithKernel]
    along: str
    dtype: DType
    stage: int | None
    urgent: bool  # More is to be reduced after it, as after a batch norm's statistics.


def _kinds(ops: Sequence[OperatorWithKernel], fixed: Set[str]) -> dict[OperatorWithKernel, _Kind]:
    """The collectives that may be moved and joined."""
    kinds, awaited = {}, set[Variable]()
    for op in reversed(ops):
        urgent = not awaited.isdisjoint(op.outputs)
        if urgent or any(
            isinstance(x, Reduce | Scatter) and x.along == DATA for x in all_ops([op])
        ):
            awaited.update(op.inputs)
        if isinstance(op, Reduce | Gather) and _can_move(op, fixed):
            kinds[op] = _Kind(type(op), op.along, op.inputs[0].dtype, op.pipeline_stage, urgent)
    return kinds


def _can_move(op: Reduce | Gather, fixed: Set[str]) -> bool:
    """Sums over the rows may, and the update's own: of the gradients' norms, or new weights."""
    shape, is_update = op.inputs[0].shape, op.role is Role.UPDATE
    fits = (
        (op.along == DATA or is_update)
        if isinstance(op, Reduce)
        else (op.along == DATA and is_update)
    )
    return fits and 0 not in shape and symbols_of(shape) <= fixed


def _eager(
    ops: Sequence[OperatorWithKernel], moved: Container[OperatorWithKernel]
) -> set[OperatorWithKernel]:
    """Those that run as soon as they can: collectives that free a gradient, and views for them."""
    found, sent = set(), set[Variable]()
    for op in reversed(ops):
        leads = (
            len(op.inputs) == 1
            and (op.is_view or op.is_elementwise)
            and not sent.isdisjoint(op.outputs)
        )
        if leads or op in moved or (isinstance(op, Scatter) and op.along == DATA):
            found.add(op)
            sent.update(op.inputs)
    return found


def _in_buckets(
    ops: Sequence[OperatorWithKernel], kinds: dict[OperatorWithKernel, _Kind]
) -> Iterator[list[OperatorWithKernel]]:
    """The ops in a new order: each alone, or in a bucket.

    A bucket leaves as soon as it is full, and what reads it waits until nothing else can run.
    """
    makers: dict[Variable | str | None, int] = {}
    order = TopologicalSorter[int]()
    for at, op in enumerate(ops):
        order.add(at, *{makers[key] for key in (*op.inputs, *op.symbols) if key in makers})
        makers.update(dict.fromkeys((*op.outputs, op.binds), at))
    eager = _eager(ops, kinds)
    ready: list[tuple[bool, int]] = []
    filling: dict[_Kind, list[int]] = defaultdict(list)
    filled = Counter[_Kind]()  # in bytes
    sent: dict[bool, list[int]] = defaultdict(list)  # by whether they are urgent

    def send(kind: _Kind) -> list[OperatorWithKernel]:
        del filled[kind]
        sent[kind.urgent] += filling[kind]
        return [ops[at] for at in filling.pop(kind)]

    order.prepare()
    while order.is_active():
        for at in order.get_ready():
            heapq.heappush(ready, (ops[at] not in eager, at))
        if not ready:
            urgent = True in sent or any(kind.urgent for kind in filling)
            yield from [send(kind) for kind in list(filling) if kind.urgent == urgent]
            order.done(*sent.pop(urgent))
        elif kind := kinds.get(ops[at := heapq.heappop(ready)[1]]):
            filling[kind].append(at)
            filled[kind] += estimate(product(ops[at].outputs[0].shape)) * kind.dtype.itemsize
            yield from [send(kind)] if filled[kind] >= BUCKET_BYTES else []
        else:
            yield [ops[at]]
            order.done(at)


def _joined(ops: Sequence[Any], xs: list[Variable], ranks: int) -> list[Variable]:
    """The results of several collectives, from one."""
    first, counts = ops[0], [product(x.shape) for x in xs]
    with building_with(role=first.role, location=first.location, stage=first.pipeline_stage):
        flat = concat([reshape(x, [count]) for x, count in zip(xs, counts, strict=True)])
        if isinstance(first, Gather):
            table = added(Gather(along=DATA), reshape(flat, [1, *flat.shape]), (ranks, *flat.shape))
        else:
            table = added(Reduce(along=first.along).with_attributes(in_place=True), flat)
        parts = split_axis(table, table.ndim - 1, counts)
        return [reshape(x, op.outputs[0].shape) for x, op in zip(parts, ops, strict=True)]


def bucket_collectives(source: Block, ranks: int, fixed: Set[str], keeps_order: bool) -> Block:
    """Start collectives as early as they can, in buckets.

    The dims in `fixed` are the same in each run, and on all `ranks` along the rows.
    If it `keeps_order`, only those move that nothing but the end of the step waits for.
    """
    kinds = {op: x for op, x in _kinds(source.ops, fixed).items() if not (keeps_order and x.urgent)}
    if not kinds and not any(isinstance(op, Scatter) for op in source.ops):
        return source
    graph, values = empty_like(source)
    for ops in _in_buckets(source.ops, kinds):
        if len(ops) > 1:
            with building_with(block=graph):
                results = _joined(ops, [values[op.inputs[0]] for op in ops], ranks)
            values.update(zip((op.outputs[0] for op in ops), results, strict=True))
        else:
            rewrite_ops(graph, ops, values)
    return close(graph, [values[x] for x in source.outputs])
