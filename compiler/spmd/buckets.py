"""Joins small collectives into buckets, and orders them so that kernels run while they travel."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.context import building_with
from ...framework.operator import communicates
from ...framework.rewrite import close, empty_like, rewrite_ops
from ...framework.types.dims import product
from ...framework.types.dtypes import DType
from ...ops.reduce.collectives import AllGather
from ...ops.tensor.joining import concat, split_axis
from ...ops.tensor.views import reshape
from .shares import element_count

BUCKET_BYTES = 4 << 20


class _Kind(NamedTuple):
    """What the collectives of one bucket have in common."""

    type: str
    dtype: DType
    copies: int  # of the input's size, in the output
    urgent: bool  # More is to be reduced after it, as after a batch norm's statistics.


def _kinds(ops: Sequence[OperatorWithKernel]) -> dict[OperatorWithKernel, _Kind]:
    """The collectives that may be moved and joined."""
    kinds, awaited = {}, set[Variable]()
    for op in reversed(ops):
        urgent = not awaited.isdisjoint(op.outputs)
        if urgent or (communicates(op) and not isinstance(op, AllGather)):
            awaited.update(op.inputs)
        if op.alike and not op.symbols:
            (x,), (out,) = op.inputs, op.outputs
            if isinstance(size := product(x.shape), int) and size:
                kinds[op] = _Kind(op.type, x.dtype, element_count(out) // size, urgent)
    return kinds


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
            heapq.heappush(ready, (ops[at] not in kinds, at))
        if not ready:
            urgent = True in sent or any(kind.urgent for kind in filling)
            yield from [send(kind) for kind in list(filling) if kind.urgent == urgent]
            order.done(*sent.pop(urgent))
        elif kind := kinds.get(ops[at := heapq.heappop(ready)[1]]):
            filling[kind].append(at)
            filled[kind] += element_count(ops[at].outputs[0]) * kind.dtype.itemsize
            yield from [send(kind)] if filled[kind] >= BUCKET_BYTES else []
        else:
            yield [ops[at]]
            order.done(at)


def _joined(ops: Sequence[OperatorWithKernel], xs: list[Variable], copies: int) -> list[Variable]:
    """The results of several collectives, from one."""
    first, counts = ops[0], [element_count(x) for x in xs]
    with building_with(role=first.role, location=first.location):
        flat = concat([reshape(x, [count]) for x, count in zip(xs, counts, strict=True)])
        if isinstance(first, AllGather):
            first = first.with_attributes(length=copies * sum(counts))
        else:
            first = first.with_attributes(in_place=True)
        parts = split_axis(reshape(first(flat), [copies, sum(counts)]), 1, counts)
        return [reshape(x, op.outputs[0].shape) for x, op in zip(parts, ops, strict=True)]


def bucket_collectives(source: Block) -> Block:
    """Start those of `data_parallel` as early as they can, in buckets. A user's own stay put."""
    if not any(op.communicates for op in source.ops) or not (kinds := _kinds(source.ops)):
        return source
    graph, values = empty_like(source)
    for ops in _in_buckets(source.ops, kinds):
        if len(ops) > 1:
            with building_with(block=graph):
                results = _joined(ops, [values[op.inputs[0]] for op in ops], kinds[ops[0]].copies)
            values.update(zip((op.outputs[0] for op in ops), results, strict=True))
        else:
            rewrite_ops(graph, ops, values)
    return close(graph, [values[x] for x in source.outputs])
