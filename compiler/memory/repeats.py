"""Repeating kernels, so that what they wrote need not be kept until its last reader.

A buffer is *dropped* at some position in the list of steps. Whoever reads it after that reads a
copy, for which the steps that wrote it run again, just before. This comes after fusion: no pass can
merge a repeat with its original, and both are the same code, so they give the same bits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from ..ir.loops import Buffer, HostCall, Kind, Step, all_steps
from ..ir.renaming import on_buffers, written_by

Dropped: TypeAlias = Mapping[Buffer, int]  # the last position that may read each of the originals


class Turn(NamedTuple):
    """One run of a step."""

    step: int  # its position in the original list
    before: int  # the position of the next original step, which may be this one
    copies: Collection[Buffer]  # those of its buffers for which it takes the copy


class Repeats:
    """What it takes to repeat each of `steps`. The `pinned` buffers are used outside them too.

    If they are a loop's body, the `outer` buffers have values from before it, as its carries do. A
    step that writes one is never repeated, since it may have overwritten what it has read.
    """

    def __init__(
        self, steps: Sequence[Step], pinned: Collection[Buffer], outer: Container[Buffer] = ()
    ) -> None:
        self.steps, self._outer = steps, outer
        self.buffers = [
            [x for x in dict.fromkeys(step.buffers()) if x.kind is not Kind.SCRATCH]
            for step in steps
        ]
        self.writes = [
            [x for x in dict.fromkeys(written_by(step)) if x.kind is not Kind.SCRATCH]
            for step in steps
        ]
        self.users: dict[Buffer, list[int]] = defaultdict(list)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        for at in range(len(steps)):
            for table, buffers in ((self.users, self.buffers), (self.writers, self.writes)):
                for x in buffers[at]:
                    table[x].append(at)
        once = (x for step in steps if _is_once(step) for x in step.buffers())
        self._pinned = {*pinned, *once}  # A collective holds its buffers until it is waited for.
        self.groups: dict[int, tuple[int, ...]] = {}
        self._latest: dict[tuple[int, ...], int] = {}
        for at in (at for at in range(len(steps)) if at not in self.groups):
            group = self._group_of(at)
            self.groups.update(dict.fromkeys(group, group))
            self._latest[group] = self._latest_repeat(group)

    def _group_of(self, at: int) -> tuple[int, ...]:
        """Steps that write parts of one buffer are repeated together."""
        found = [at]
        for member in found:
            found += {n for x in self.writes[member] for n in self.writers[x]}.difference(found)
        return tuple(sorted(found))

    def _latest_repeat(self, group: Sequence[int]) -> int:
        """The position of the first step that overwrites what the group reads."""
        written = [x for at in group for x in self.writes[at]]
        if any(_is_once(self.steps[at]) for at in group) or any(
            x.kind is Kind.STATE or x in self._outer for x in written
        ):
            return 0
        later = (n for at in group for x in self.buffers[at] for n in self.writers[x] if n > at)
        return min((n for n in later if n not in group), default=len(self.steps))

    def made_by(self, group: Sequence[int]) -> list[Buffer]:
        """The buffers of the group that may be dropped."""
        if self._latest[tuple(group)] <= group[-1] + 1:
            return []
        written = dict.fromkeys(x for at in group for x in self.writes[at])
        return [x for x in written if x.kind is Kind.TEMPORARY and x not in self._pinned]

    def _times(self, dropped: Dropped) -> dict[tuple[int, ...], int]:
        """For each group that is repeated, the position before which it is."""
        times: dict[tuple[int, ...], int] = {}
        wanted = [(x, at) for x, last in dropped.items() for at in self.users[x] if at > last]
        wanted.sort(key=lambda pair: -pair[1])
        while wanted:
            x, at = wanted.pop()
            group = self.groups[self.writers[x][0]]
            if (at := min(at, self._latest[group])) < times.get(group, len(self.steps)):
                times[group] = at
                wanted += [
                    (y, at) for n in group for y in self.buffers[n] if at > dropped.get(y, at)
                ]
        return times

    def turns(self, dropped: Dropped) -> Iterator[Turn]:
        """All runs of steps, in order. No group is repeated before its last step has run."""
        dropped = {x: max(at, self.groups[self.writers[x][0]][-1]) for x, at in dropped.items()}
        due: dict[int, list[int]] = defaultdict(list)
        for group, at in self._times(dropped).items():
            due[at] += group
        for at in range(len(self.steps)):
            fresh: set[Buffer] = set()
            for n in (*sorted(due.get(at, ())), at):
                fresh = fresh.union(self.writes[n]) if n < at else set()
                yield Turn(
                    n, at, [x for x in self.buffers[n] if x in fresh or at > dropped.get(x, at)]
                )

    def steps_for(self, dropped: Dropped) -> Iterator[tuple[Turn, dict[Buffer, Buffer], Step]]:
        """Each turn, with its copies by their originals, and its step on those."""
        copies: dict[Buffer, Buffer] = {}
        for turn in self.turns(dropped):
            for x in (x for x in turn.copies if x not in copies):
                copies[x] = replace(x, name=f"{x.name}.again", kind=Kind.TEMPORARY)
            own = {x: copies[x] for x in turn.copies}
            yield turn, own, on_buffers(self.steps[turn.step], own)


def _is_once(step: Step) -> bool:
    """A collective involves other ranks, and to bind a dim forgets those that were bound later."""
    calls = (x.op for x in all_steps([step]) if isinstance(x, HostCall))
    return any(op.communicates or op.binds for op in calls)
