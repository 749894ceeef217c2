"""Loop fusion: puts the nodes in an order in which they can run, and merges nests into kernels.

It is greedy list scheduling. A node is *ready* when all that it depends on has been placed. The
scheduler starts a kernel with a ready node, and offers that kernel every ready nest that shares an
array with it. `groups` decides whether the nest can join. Each one that does may make more nests
ready, and when none is left to offer, the next kernel is started.

Beside reads and writes, three rules order the nodes. State is written only after every step that
can fail, so a failed run changes nothing. Nothing moves across the binding of a dim, since any
later node may need its size. And collectives keep the program's order, which is the same on every
rank.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from ...framework.context import Role
from ...framework.types.dims import Size
from ..ir.index import typical
from ..ir.loops import Buffer, Contraction, Control, HostCall, Kind, RowKernel, Sort, Step, Wait
from ..target import Target
from .buffering import ControlNode, Node
from .groups import EpilogueGroup, RowGroup
from .nests import SMALL, Nest

MOST_CANDIDATES = 32  # Keeps the pass linear where very many nests read one buffer.
AFTER_CHECKS = "it updates state, which has to wait until no check can fail"


@dataclass(eq=False)
class Unit:
    """A step in the making, and the nodes that went into it."""

    nodes: list[Node]
    region: Scheduler  # that of the list of steps which it belongs to
    turn: int  # its place in that list
    group: RowGroup | EpilogueGroup | None = None
    refused: dict[Node, str] = field(default_factory=dict)  # nests that could not join, and why
    regions: tuple[list[Unit], ...] = ()  # of a branch or a loop


Effects: TypeAlias = tuple[list[Buffer], list[Buffer]]  # what a node reads, and what it writes


def fuse(
    nodes: Sequence[Node],
    target: Target,
    kept: Sequence[Buffer] = (),
    made_of: dict[Step, Unit] | None = None,
) -> tuple[tuple[Step, ...], dict[str, Size]]:
    """The steps, and the dims that count their chunks. Others use the `kept` buffers too.

    If `made_of` is given, it gets each step's unit, from which `boundaries` explains the result.
    """
    if any(map(_communicates, nodes)):
        nodes = [*nodes, HostCall(Wait(last=True), (), (), None)]
    units = Scheduler(nodes, target).run()
    users = Counter(buffer for unit in _all_units(units) for buffer in _own_buffers(unit))
    users.update(kept)
    derived: dict[str, Size] = {}

    def is_private(buffer: Buffer) -> bool:
        return buffer.kind is Kind.TEMPORARY and users[buffer] == 1

    def finish(unit: Unit) -> Step:
        node = unit.nodes[0]
        if unit.group:
            return unit.group.kernel(is_private, derived)
        if isinstance(node, ControlNode):
            first, second = map(finish_all, unit.regions)
            return Control(node.condition, first, second, node.repeats, node.trips)
        assert isinstance(node, (Sort, HostCall, Contraction))
        return node

    def finish_all(units: Sequence[Unit]) -> tuple[Step, ...]:
        steps = {step: unit for unit in units if not _stores_nothing(step := finish(unit))}
        if made_of is not None:
            made_of.update(steps)
        return tuple(steps)

    return finish_all(units), derived


def _stores_nothing(step: Step) -> bool:
    """So it is when all reads of its results were simplified away."""
    if isinstance(step, Contraction):
        return not step.epilogue
    return isinstance(step, RowKernel) and not step.sweeps


def _all_units(units: Sequence[Unit]) -> Iterator[Unit]:
    for unit in units:
        yield unit
        for region in unit.regions:
            yield from _all_units(region)


def _own_buffers(unit: Unit) -> set[Buffer]:
    if isinstance(unit.nodes[0], ControlNode):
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
    return (
        node.store.can_fail if isinstance(node, Nest) else isinstance(node, (HostCall, ControlNode))
    )


def _communicates(node: Node) -> bool:
    if isinstance(node, ControlNode):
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


class Scheduler:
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
        self._units: list[Unit] = []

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
        """The buffers by which it finds nests to fuse with. Those of one element share None."""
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

    def run(self) -> list[Unit]:
        for at in [at for at, waits in enumerate(self._waits) if not waits]:
            self._release(at)
        while self._heap:
            _, at = heapq.heappop(self._heap)
            if self._done[at]:
                continue
            node = self._nodes[at]
            self._take(at)
            self._units.append(unit := Unit([node], self, len(self._units)))
            if isinstance(node, Nest):
                self._grow(unit, RowGroup(node, self._target), at)
            elif isinstance(node, Contraction) and not self._target.product_library:
                self._grow(unit, EpilogueGroup(node), at)
            elif isinstance(node, ControlNode):
                unit.regions = tuple(Scheduler(x, self._target).run() for x in node.regions)
        assert all(self._done)
        return self._units

    def _grow(self, unit: Unit, group: RowGroup | EpilogueGroup, first: int) -> None:
        """Offer the group each ready nest that shares data with one of its members."""
        unit.group, members, nodes = group, [first], self._nodes
        while len(unit.refused) < MOST_CANDIDATES:
            keys = (key for member in members for key in self._keys(member))
            found = (
                next((n for n in self._ready_readers[key] if nodes[n] not in unit.refused), None)
                for key in keys
            )
            if (at := min((n for n in found if n is not None), default=None)) is None:
                break
            nest = nodes[at]
            assert isinstance(nest, Nest)
            # A failure is noticed only when its kernel has ended, so that kernel writes no state.
            unsafe = nest.store.buffer.kind is Kind.STATE and any(map(_can_stop, unit.nodes))
            if reason := AFTER_CHECKS if unsafe else group.add(nest):
                unit.refused[nest] = reason
            else:
                members.append(at)
                unit.nodes.append(nest)
                self._take(at)

    # For explaining the result

    @cached_property
    def unit_of(self) -> dict[Node, Unit]:
        return {node: unit for unit in self._units for node in unit.nodes}

    @cached_property
    def needs(self) -> dict[Node, list[Node]]:
        """The nodes that each one must follow, leaving out the checks before an update."""
        found: dict[Node, list[Node]] = defaultdict(list)
        for node, followers in zip(self._nodes, self._followers, strict=False):
            for at in (at for at in followers if at != self._safe):
                found[self._nodes[at]].append(node)
        return found

    @cached_property
    def last_check(self) -> int:
        """The turn of the last unit at which a run may fail."""
        return max((x.turn for x in self._units if any(map(_can_stop, x.nodes))), default=-1)
