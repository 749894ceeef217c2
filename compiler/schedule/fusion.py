"""Orders nests by their dependencies, and greedily groups them into kernels."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ...framework.context import Role
from ...framework.types.dims import Size
from ..ir.index import typical
from ..ir.loops import Buffer, Contraction, Control, HostCall, Kind, RowKernel, Sort, Step, Wait
from ..target import Target
from .buffering import Nested, Node
from .groups import EpilogueGroup, RowGroup
from .nests import SMALL, Nest

MOST_CANDIDATES = 32  # Keeps the pass linear where very many nests read one buffer.


@dataclass(frozen=True, eq=False)
class _Unit:
    """A step in the making, and the nodes that went into it."""

    group: RowGroup | EpilogueGroup | None
    nodes: list[Node]
    regions: tuple[list[_Unit], ...] = ()


Effects: TypeAlias = tuple[list[Buffer], list[Buffer]]  # what a node reads, and what it writes


def fuse(
    nodes: Sequence[Node], target: Target, kept: Sequence[Buffer] = ()
) -> tuple[tuple[Step, ...], dict[str, Size]]:
    """The steps, and the dims that count their chunks. Others use the `kept` buffers too."""
    if any(map(_communicates, nodes)):
        nodes = [*nodes, HostCall(Wait(last=True), (), (), None)]
    units = _Scheduler(nodes, target).run()
    users = Counter(buffer for unit in _all_units(units) for buffer in _own_buffers(unit))
    users.update(kept)
    derived: dict[str, Size] = {}

    def is_private(buffer: Buffer) -> bool:
        return buffer.kind is Kind.TEMPORARY and users[buffer] == 1

    def finish(unit: _Unit) -> Step:
        node = unit.nodes[0]
        if unit.group:
            return unit.group.kernel(is_private, derived)
        if isinstance(node, Nested):
            first, second = map(finish_all, unit.regions)
            return Control(node.condition, first, second, node.repeats, node.trips)
        assert isinstance(node, (Sort, HostCall, Contraction))
        return node

    def finish_all(units: Sequence[_Unit]) -> tuple[Step, ...]:
        return tuple(step for step in map(finish, units) if not _stores_nothing(step))

    return finish_all(units), derived


def _stores_nothing(step: Step) -> bool:
    """So it is when all reads of its results were simplified away."""
    if isinstance(step, Contraction):
        return not step.epilogue
    return isinstance(step, RowKernel) and not step.sweeps


def _all_units(units: Sequence[_Unit]) -> Iterator[_Unit]:
    for unit in units:
        yield unit
        for region in unit.regions:
            yield from _all_units(region)


def _own_buffers(unit: _Unit) -> set[Buffer]:
    if isinstance(unit.nodes[0], Nested):
        return {unit.nodes[0].condition}
    return {buffer for node in unit.nodes for side in effects(node) for buffer in side}


def effects(node: Node) -> Effects:
    match node:
        case Nest():
            return [buffer for buffer, _ in node.accesses], [node.store.buffer]
        case Contraction():
            written = node.epilogue[0].buffer
            return [b for b in node.buffers() if b not in (written, node.total)], [written]
        case Sort():
            return [node.keys], [node.order]
        case HostCall():
            reads, writes = ([b for b, _ in side] for side in (node.inputs, node.outputs))
            return [*reads, *filter(None, [node.key])], writes
    inner = [effects(child) for region in node.regions for child in region]
    written = [buffer for _, writes in inner for buffer in writes]
    return [node.condition, *(buffer for reads, _ in inner for buffer in reads)], written


def _can_stop(node: Node) -> bool:
    """Whether a run may end at this node: by an error, or by an interrupt."""
    return node.store.can_fail if isinstance(node, Nest) else isinstance(node, (HostCall, Nested))


def _communicates(node: Node) -> bool:
    if isinstance(node, Nested):
        return any(_communicates(inner) for region in node.regions for inner in region)
    return isinstance(node, HostCall) and node.op.communicates


def _is_last_wait(node: Node) -> bool:
    return isinstance(node, HostCall) and isinstance(node.op, Wait) and node.op.last


def _overlapped(nodes: Sequence[Node]) -> list[Node]:
    """The nodes, with each collective left to travel until something needs its buffers."""
    result: list[Node] = []
    started: list[HostCall] = []
    read, written = set[Buffer](), set[Buffer]()
    for node in [*nodes, None]:
        if started and (
            node is None
            or _is_last_wait(node)
            or (isinstance(node, HostCall) and node.op.binds)
            or not written.isdisjoint(effects(node)[0])
            or not read.isdisjoint(effects(node)[1])
        ):
            if result[-1] is started[-1]:  # Nothing would run beside it.
                result[-1] = replace(started[-1], overlaps=False)
            inputs = tuple(held for call in started for held in call.inputs)
            outputs = tuple(held for call in started for held in call.outputs)
            result.append(HostCall(Wait(), inputs, outputs, None))
            started, read, written = [], set(), set()
        if isinstance(node, HostCall) and node.op.communicates and node.outputs:
            started.append(node := replace(node, overlaps=True))
            read.add(node.inputs[0][0])
            written.add(node.outputs[0][0])
        result += [] if node is None else [node]
    return result


class _Scheduler:
    """Takes the ready node that comes first in the program, then all that can join its kernel."""

    def __init__(self, nodes: Sequence[Node], target: Target) -> None:
        nodes = _overlapped(nodes)
        self._nodes, self._target = nodes, target
        self._votes = bool(nodes) and _is_last_wait(nodes[-1])
        self._effects = [effects(node) for node in nodes]
        # One more node than there are: the point after which nothing can fail.
        self._safe = len(nodes)
        self._waits = [0] * (len(nodes) + 1)
        self._followers: list[list[int]] = [[] for _ in self._waits]
        self._link()
        self._heap: list[tuple[int, int]] = []
        self._ready_readers: dict[Buffer | None, dict[int, None]] = defaultdict(dict)
        self._done = [False] * len(nodes)

    def _link(self) -> None:
        writers: dict[Buffer, list[int]] = defaultdict(list)
        readers: dict[Buffer, list[int]] = defaultdict(list)
        barrier, collective = 0, []
        for at, (node, (reads, writes)) in enumerate(zip(self._nodes, self._effects, strict=True)):
            earlier = {n for buffer in reads for n in writers[buffer]}
            earlier.update(n for buffer in writes for n in readers[buffer])
            if isinstance(node, HostCall) and node.op.binds:  # Any later node may need the new dim.
                earlier.update(range(barrier, at))
                barrier = at
            elif isinstance(first := self._nodes[barrier], HostCall) and first.op.binds:
                earlier.add(barrier)
            if isinstance(node, Nest) and node.store.buffer.kind is Kind.STATE:
                earlier.add(self._safe)
            if _communicates(node):  # Every rank has them in the program's order.
                earlier.update(collective)
                collective = [at]
            if _is_last_wait(node):
                earlier.update(n for n in range(at) if _can_stop(self._nodes[n]))
            edges = [(n, at) for n in sorted(earlier)] + [(at, self._safe)] * _can_stop(node)
            for before, after in edges:
                self._followers[before].append(after)
                self._waits[after] += 1
            for table, buffers in ((readers, reads), (writers, writes)):
                for buffer in set(buffers):
                    table[buffer].append(at)

    def _keys(self, at: int) -> list[Buffer | None]:
        """What a nest has in common with those it is worth fusing with. None: being one number."""
        node, (reads, writes) = self._nodes[at], self._effects[at]
        if not isinstance(node, Nest):
            return list(writes)
        large = [buffer for buffer in reads if 4 * typical(buffer.size) > typical(node.count)]
        return [*large, *writes, *[None] * (node.count == 1)]

    def _release(self, at: int) -> None:
        if at == self._safe:
            self._finish(at)
            return
        node = self._nodes[at]
        # Small nests may be all that keeps a large one from joining a kernel, and updates free
        # their gradients while those are in cache.
        urgent = isinstance(node, Nest) and (
            typical(node.count) <= SMALL // 64 or any(op.role is Role.UPDATE for op in node.origins)
        )
        # Updates wait for the ranks' last meeting, and that for every check.
        holds_up = _is_last_wait(node) or (self._votes and urgent and _can_stop(node))
        heapq.heappush(self._heap, (-1 if holds_up else not urgent, at))
        if isinstance(node, Nest):
            for key in (*self._effects[at][0], *self._keys(at)):
                self._ready_readers[key][at] = None

    def _finish(self, at: int) -> None:
        for follower in self._followers[at]:
            self._waits[follower] -= 1
            if not self._waits[follower]:
                self._release(follower)

    def _take(self, at: int) -> None:
        self._done[at] = True
        for key in (*self._effects[at][0], *self._keys(at)):
            self._ready_readers[key].pop(at, None)
        self._finish(at)

    def run(self) -> list[_Unit]:
        for at in [at for at, waits in enumerate(self._waits) if not waits]:
            self._release(at)
        units = []
        while self._heap:
            _, at = heapq.heappop(self._heap)
            if self._done[at]:
                continue
            node = self._nodes[at]
            self._take(at)
            if isinstance(node, Nest):
                units.append(_Unit(group := RowGroup(node, self._target), self._grow(group, at)))
            elif isinstance(node, Contraction) and not self._target.is_gpu:
                units.append(_Unit(group := EpilogueGroup(node), self._grow(group, at)))
            else:
                regions = node.regions if isinstance(node, Nested) else ()
                inner = tuple(_Scheduler(region, self._target).run() for region in regions)
                units.append(_Unit(None, [node], inner))
        assert all(self._done)
        return units

    def _grow(self, group: RowGroup | EpilogueGroup, first: int) -> list[Node]:
        members, refused = [first], set()
        while len(refused) < MOST_CANDIDATES:
            keys = (key for member in members for key in self._keys(member))
            found = (
                next((n for n in self._ready_readers[key] if n not in refused), None)
                for key in keys
            )
            if (at := min((n for n in found if n is not None), default=None)) is None:
                break
            nest = self._nodes[at]
            assert isinstance(nest, Nest)
            # A failure is noticed only when its kernel has ended, so that kernel writes no state.
            unsafe = nest.store.buffer.kind is Kind.STATE and any(
                _can_stop(self._nodes[n]) for n in members
            )
            if not unsafe and group.add(nest):
                members.append(at)
                self._take(at)
            else:
                refused.add(at)
        return [self._nodes[n] for n in members]
