"""Loop fusion: puts the nodes in an order in which they can run, and merges nests into kernels.

It is greedy list scheduling. A node is *ready* when all that it depends on has been placed. The
scheduler starts a kernel with a ready node, and offers that kernel every ready nest that shares an
array with it. `groups` decides whether the nest can join. Each one that does may make more nests
ready, and when none is left to offer, the next kernel is started.

Beside reads and writes, three rules order the nodes. State that has no undo log is written only
after every step that can fail, so a failed run changes nothing. Nothing moves across the binding of
a dim, since any later node may need its size. And collectives keep the program's order, which is
the same on every rank.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import TopologicalSorter
from typing import TypeAlias

from ...framework.context import Role
from ...framework.types.dims import Size
from ..ir.loops import (
    Buffer,
    ClaimedKernel,
    Contraction,
    Control,
    HostCall,
    Kind,
    RowKernel,
    Sort,
    Step,
    Wait,
)
from ..ir.sizes import typical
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
    users = Counter([*_uses(units), *kept])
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
        assert not isinstance(node, Nest)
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


def _uses(units: Sequence[Unit]) -> Iterator[Buffer]:
    """Each buffer, once for every unit that uses it."""
    for unit in units:
        if isinstance(first := unit.nodes[0], ControlNode):
            yield from (first.condition, *(x for region in unit.regions for x in _uses(region)))
        else:
            yield from {buffer for node in unit.nodes for side in effects(node) for buffer in side}


def effects(node: Node) -> Effects:
    match node:
        case Nest():
            return [buffer for buffer, _ in node.accesses], [node.store.buffer]
        case Contraction():
            written = node.epilogue[0].buffer
            return [b for b in node.buffers() if b not in (written, node.total)], [written]
        case Sort():
            return [node.keys], [node.order]
        case ClaimedKernel():
            written = [x.source for x in node.results.values()]
            return [b for b in node.buffers() if b not in written], written
        case HostCall():
            reads, writes = ([b for b, _ in side] for side in (node.inputs, node.outputs))
            return [*reads, *filter(None, [node.key])], writes
    inner = [effects(child) for region in node.regions for child in region]
    written = [buffer for _, writes in inner for buffer in writes]
    return [node.condition, *(buffer for reads, _ in inner for buffer in reads)], written


def _can_stop(node: Node) -> bool:
    """Whether a run may end at this node: by an error, or by an interrupt."""
    checks = isinstance(node, Nest) and node.store.can_fail
    return checks or isinstance(node, (HostCall, ControlNode))


def updates_state(node: Node) -> bool:
    """For good. What is written early can be undone."""
    return isinstance(node, Nest) and node.commits and node.store.buffer.kind is Kind.STATE


def _communicates(node: Node) -> bool:
    if isinstance(node, ControlNode):
        return any(_communicates(inner) for region in node.regions for inner in region)
    return isinstance(node, HostCall) and node.op.communicates


def _is_last_wait(node: Node) -> bool:
    return isinstance(node, HostCall) and isinstance(node.op, Wait) and node.op.last


def _must_wait(node: Node, started: Sequence[HostCall]) -> bool:
    if _is_last_wait(node) or (isinstance(node, HostCall) and node.op.binds):
        return True
    reads, writes = effects(node)
    touched = [effects(call) for call in started]
    return any(out in reads or not set(given).isdisjoint(writes) for given, (out,) in touched)


def _overlapped(nodes: Sequence[Node]) -> list[Node]:
    """The nodes, with each collective left to travel until something needs its buffers."""
    result: list[Node] = []
    started: list[HostCall] = []
    for node, following in itertools.zip_longest(nodes, nodes[1:]):
        if isinstance(node, HostCall) and node.op.communicates and node.outputs:
            started.append(node := replace(node, overlaps=True))
        result.append(node)
        if started and (following is None or _must_wait(following, started)):
            if node is started[-1]:  # Nothing would run beside it.
                result[-1] = replace(started[-1], overlaps=False)
            inputs = tuple(held for call in started for held in call.inputs)
            outputs = tuple(held for call in started for held in call.outputs)
            result.append(HostCall(Wait(), inputs, outputs, None))
            started = []
    return result


class Scheduler:
    """Takes the ready node that comes first in the program, then all that can join its kernel."""

    def __init__(self, nodes: Sequence[Node], target: Target) -> None:
        self._nodes, self._target = _overlapped(nodes), target
        self._positions = {node: at for at, node in enumerate(self._nodes)}
        self._effects = {node: effects(node) for node in self._nodes}
        self._heap: list[tuple[int, int]] = []
        self._ready_readers: dict[Buffer | None, dict[Nest, None]] = defaultdict(dict)
        self.unit_of: dict[Node, Unit] = {}  # for the nodes that have been placed
        self.needs = dict(self._dependencies())  # leaving out the checks before an update
        # None is one more node: the point after which nothing can fail.
        self._order = TopologicalSorter[Node | None](dict.fromkeys([*self._nodes, None], ()))
        for node, earlier in self.needs.items():
            self._order.add(node, *earlier, *[None] * updates_state(node))
            self._order.add(None, *[node] * _can_stop(node))

    def _dependencies(self) -> Iterator[tuple[Node, list[Node]]]:
        """Each node, with those that it must follow."""
        writers: dict[Buffer, list[int]] = defaultdict(list)
        readers: dict[Buffer, list[int]] = defaultdict(list)
        binding, collective = [], []  # the last of each so far
        for at, (node, (reads, writes)) in enumerate(self._effects.items()):
            earlier = {n for buffer in reads for n in writers[buffer]}
            earlier.update((n for buffer in writes for n in readers[buffer]), binding)
            if isinstance(node, HostCall) and node.op.binds:  # Any later node may need the new dim.
                earlier.update(range(max(binding, default=0), at))
                binding = [at]
            if _communicates(node):  # Every rank has them in the program's order.
                earlier.update(collective)
                collective = [at]
            if _is_last_wait(node):
                earlier.update(n for n in range(at) if _can_stop(self._nodes[n]))
            yield node, [self._nodes[n] for n in sorted(earlier)]
            for table, buffers in ((readers, reads), (writers, writes)):
                for buffer in set(buffers):
                    table[buffer].append(at)

    def _keys(self, node: Node) -> list[Buffer | None]:
        """The buffers by which it finds nests to fuse with. Those of one element share None."""
        reads, writes = self._effects[node]
        if not isinstance(node, Nest):
            return list(writes)
        large = [buffer for buffer in reads if 4 * typical(buffer.size) > typical(node.count)]
        return [*large, *writes, *[None] * (node.count == 1)]

    def _note_ready(self) -> None:
        for node in self._order.get_ready():
            if node is None:
                self._order.done(node)
                self._note_ready()
                continue
            heapq.heappush(self._heap, (self._priority(node), self._positions[node]))
            if isinstance(node, Nest):
                for key in (*self._effects[node][0], *self._keys(node)):
                    self._ready_readers[key][node] = None

    def _priority(self, node: Node) -> int:
        is_small = isinstance(node, Nest) and typical(node.count) <= SMALL // 64
        updates = isinstance(node, Nest) and any(op.role is Role.UPDATE for op in node.origins)
        if _is_last_wait(self._nodes[-1]):
            # Writes wait for the ranks' last meeting, and that for every check. An update that ran
            # before it would have to store its new values, and then copy them.
            if _is_last_wait(node) or ((is_small or updates) and _can_stop(node)):
                return -1
            if updates and not is_small:
                return 2
        # Small nests may be all that keeps a large one from joining a kernel, and updates free
        # their gradients while those are in cache.
        return not (is_small or updates)

    def _place(self, node: Node, unit: Unit) -> None:
        unit.nodes.append(node)
        self.unit_of[node] = unit
        if isinstance(node, Nest):
            for key in (*self._effects[node][0], *self._keys(node)):
                self._ready_readers[key].pop(node, None)
        self._order.done(node)
        self._note_ready()

    def run(self) -> list[Unit]:
        units: list[Unit] = []
        self._order.prepare()
        self._note_ready()
        while self._heap:
            if (node := self._nodes[heapq.heappop(self._heap)[1]]) in self.unit_of:
                continue
            units.append(unit := Unit([], self, len(units)))
            self._place(node, unit)
            if isinstance(node, Nest):
                self._grow(unit, RowGroup(node, self._target))
            elif isinstance(node, Contraction) and not self._target.product_library:
                self._grow(unit, EpilogueGroup(node))
            elif isinstance(node, ControlNode):
                unit.regions = tuple(Scheduler(x, self._target).run() for x in node.regions)
        return units

    def _grow(self, unit: Unit, group: RowGroup | EpilogueGroup) -> None:
        """Offer the group each ready nest that shares data with one of its members."""
        unit.group = group
        while len(unit.refused) < MOST_CANDIDATES:
            queues = (self._ready_readers[key] for x in unit.nodes for key in self._keys(x))
            heads = (next((x for x in queue if x not in unit.refused), None) for queue in queues)
            if not (
                nest := min(filter(None, heads), key=self._positions.__getitem__, default=None)
            ):
                break
            # A failure is noticed only when its kernel has ended, so that kernel writes no state.
            unsafe = updates_state(nest) and any(map(_can_stop, unit.nodes))
            if reason := AFTER_CHECKS if unsafe else group.add(nest):
                unit.refused[nest] = reason
            else:
                self._place(nest, unit)

    @cached_property
    def last_check(self) -> int:
        """The turn of the last unit at which a run may fail."""
        return max((x.turn for node, x in self.unit_of.items() if _can_stop(node)), default=-1)
