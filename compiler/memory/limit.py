"""Chooses what to drop, so that a run's temporary buffers fit into so many bytes.

The *level* of a step is the bytes of all buffers that are in use while it runs. Buffers that are
held across the highest level are dropped, those first whose repeat costs least for each byte that
it frees, until no level is above the aim. No step is repeated twice.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeAlias

from ...framework.types.dims import Size
from ..ir.loops import Buffer, Control, HostCall, Kind, RowKernel, Step
from ..ir.sizes import UNKNOWN
from ..ir.work import work_of
from .repeats import Dropped, Repeats

DEEPEST = 6  # how many steps back one choice may reach, for inputs that would not be kept anyway
CLOSE_ENOUGH = 1.02  # the search for the least memory ends within this factor

Steps: TypeAlias = tuple[Step, ...]
Group: TypeAlias = tuple[int, ...]


class Fitting:
    """`value` gives a size's number, or None, and `measure` the arena that some steps need."""

    def __init__(
        self,
        steps: Steps,
        pinned: Collection[Buffer],
        value: Callable[[Size], int | None],
        measure: Callable[[Steps], int],
    ) -> None:
        self._steps, self._repeats, self._measure = steps, Repeats(steps, pinned), measure
        self._bytes = {
            x: max(value(x.size) or 0, 0) * x.dtype.itemsize for x in self._repeats.users
        }
        self._outside = {x for x in self._bytes if x.kind is not Kind.TEMPORARY}.union(pinned)
        self._costs = [_cost(step, value) for step in steps]

    def within(self, limit: int) -> tuple[Steps, int]:
        """The steps and their arena. If that is above the limit, it is the least that was found."""
        if (best := (self._steps, self._measure(self._steps)))[1] <= limit:
            return best
        if (found := self._attempt(limit))[1] <= limit:
            return found
        low = 0  # This search ignores the limit, so that any limit from its result up is met.
        while best[1] > CLOSE_ENOUGH * low + 1:
            middle = (low + best[1]) // 2
            found = self._attempt(middle)
            low = middle if found[1] > middle else low
            best = min(best, found, key=lambda pair: pair[1])
        return best

    def _attempt(self, limit: int) -> tuple[Steps, int]:
        """The arena has gaps between its buffers, so the aim is lowered until those fit too."""
        aim = limit
        while True:
            dropped, level = self._chosen(aim)
            steps = tuple(step for _, _, step in self._repeats.steps_for(dropped))
            if (size := self._measure(steps)) <= limit or level > aim:
                return steps, size
            aim = level - max((size - limit) // 2, limit // 100, 1)

    def _chosen(self, aim: int) -> tuple[Dropped, int]:
        """What to drop, and the highest level that is left."""
        dropped: dict[Buffer, int] = {}
        levels, ends = self._levels(dropped)
        while max(levels, default=0) > max(aim, 0):
            peak, count = levels.index(max(levels)), len(dropped)
            for _, more in sorted(self._choices(dropped, ends, peak), key=lambda pair: pair[0]):
                if levels[peak] <= aim:
                    break
                if more.keys() <= dropped.keys():
                    continue
                found = self._levels(more | dropped)
                pairs = zip(found[0][peak + 1 :], levels[peak + 1 :], strict=True)
                if found[0][peak] < levels[peak] and all(
                    new <= max(old, aim) for new, old in pairs
                ):
                    dropped, (levels, ends) = more | dropped, found
            if len(dropped) == count:
                break
        return dropped, max(levels, default=0)

    def _levels(self, dropped: Dropped) -> tuple[list[int], dict[Buffer, int]]:
        """The level at each position, repeats included, and where each original is last used."""
        turns = list(self._repeats.turns(dropped))
        originals: dict[Buffer, list[int]] = defaultdict(list)  # the turns that use each
        copies: dict[Buffer, list[int]] = defaultdict(list)
        for number, turn in enumerate(turns):
            for x in self._repeats.buffers[turn.step]:
                if x in turn.copies:
                    copies[x].append(number)
                elif x not in self._outside:
                    originals[x].append(number)
        changes, levels = [0] * (len(turns) + 1), [0] * len(self._costs)
        for x, uses in (*originals.items(), *copies.items()):
            changes[uses[0]] += self._bytes[x]
            changes[uses[-1] + 1] -= self._bytes[x]
        for turn, level in zip(turns, itertools.accumulate(changes), strict=False):
            levels[turn.before] = max(levels[turn.before], level)
        return levels, {x: turns[uses[-1]].before for x, uses in originals.items()}

    def _choices(
        self, dropped: Dropped, ends: Mapping[Buffer, int], peak: int
    ) -> Iterator[tuple[float, dict[Buffer, int]]]:
        """Sets of buffers to drop before the peak, each with its cost for a byte that it frees.

        A repeat keeps its inputs alive, unless the steps that made them are repeated too.
        """
        repeats = self._repeats

        def droppable(group: Group) -> dict[Buffer, int]:
            made = repeats.made_by(group) if group[-1] < peak else ()
            users = ((x, repeats.users[x]) for x in made if x not in dropped)
            return {x: at[bisect.bisect(at, peak) - 1] for x, at in users if peak not in at}

        for group in dict.fromkeys(repeats.groups.values()):
            more, cost, front = {}, 0, [group]
            for _ in range(DEEPEST if any(ends[x] > peak for x in droppable(group)) else 0):
                cost += sum(self._costs[at] for own in front for at in own)
                more = more | {x: at for own in front for x, at in droppable(own).items()}
                groups = dict.fromkeys(repeats.groups[repeats.writers[x][0]] for x in more)
                read = dict.fromkeys(x for own in groups for at in own for x in repeats.buffers[at])
                revived = [
                    x
                    for x in read
                    if ends.get(x, peak) < peak and x not in more and x not in dropped
                ]
                freed = sum(self._bytes[x] for x in more if ends[x] > peak)
                if (freed := freed - sum(map(self._bytes.__getitem__, revived))) > 0:
                    yield cost / freed, more
                makers = dict.fromkeys(repeats.groups[repeats.writers[x][0]] for x in revived)
                if not (front := [own for own in makers if own not in groups and droppable(own)]):
                    break


def _cost(step: Step, value: Callable[[Size], int | None]) -> int:
    """Roughly its time, in the operations that a matrix product would do meanwhile."""
    if isinstance(step, Control):
        trips = (value(step.trips or UNKNOWN.typical) or UNKNOWN.typical) if step.repeats else 1
        return trips * sum(_cost(x, value) for x in (*step.first, *step.second))
    operations, moved = (value(count) or 0 for count in work_of(step)[:2])
    if isinstance(step, HostCall):  # Its work is unknown.
        return 256 * moved
    return operations * (4 if isinstance(step, RowKernel) else 1) + 4 * moved
