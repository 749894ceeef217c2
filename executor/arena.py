"""Places temporary buffers in one arena. Two that are never needed at once may share bytes.

`place` also runs as native code, so it keeps to the subset of Python that can be translated.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..compiler.ir.loops import Buffer
from ..framework.runtime.allocation import ALIGNMENT

LIMIT = 2**63 - 1  # of a size. One that would be larger is this.

Life = tuple[int, int]  # the first and the last step that need a buffer


@dataclass
class Arena:
    """Each list but the first has an entry for each buffer."""

    events: list[int]  # in their order: n where buffer n is first needed, and ~n after its last use
    born: list[int]  # the step that first needs it
    sizes: list[int]  # the slot that has its bytes
    offsets: list[int]  # the slot that gets its offset


@dataclass
class Room:
    """Memory for `place` to work in. Each list has two entries for each buffer, and one more."""

    events: list[int]
    starts: list[int]  # of the gaps
    ends: list[int]
    gaps: int = 0
    total: int = 0  # the size of the arena


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def arena_of(lives: Sequence[Life], sizes: list[int], offsets: list[int]) -> Arena:
    """At each step, buffers are placed, and only then are others freed."""
    events = sorted((life[ends], ends, at) for at, life in enumerate(lives) for ends in (0, 1))
    return Arena(
        [~at if ends else at for _, ends, at in events], [x[0] for x in lives], sizes, offsets
    )


def place_buffers(
    lives: Mapping[Buffer, Life], sizes: Mapping[Buffer, int]
) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer in `sizes`, and the arena's size."""
    count, slots = len(sizes), [*sizes.values(), *[0] * len(sizes)]
    arena = arena_of([lives[x] for x in sizes], [*range(count)], [*range(count, 2 * count)])
    events, starts, ends = ([0] * (2 * count + 1) for _ in range(3))
    place(arena, slots, room := Room(events, starts, ends))
    return dict(zip(sizes, slots[count:], strict=True)), room.total


def place(arena: Arena, slots: list[int], room: Room) -> None:
    """Each buffer takes the tightest gap."""
    _order(arena, slots, room.events)
    room.starts[0], room.ends[0], room.gaps, room.total = 0, LIMIT, 1, 0
    for at in range(len(arena.events)):
        event = room.events[at]
        buffer = max(event, -1 - event)
        size = aligned(min(max(slots[arena.sizes[buffer]], 1), LIMIT - ALIGNMENT), ALIGNMENT)
        if event < 0:
            _free(room, slots[arena.offsets[buffer]], slots[arena.offsets[buffer]] + size)
        elif (gap := _tightest(room, size)) >= 0:
            slots[arena.offsets[buffer]] = room.starts[gap]
            room.starts[gap] += size
            room.total = max(room.total, room.starts[gap])
        else:
            room.total = LIMIT
            return


def _order(arena: Arena, slots: list[int], events: list[int]) -> None:
    """Copy the events, with the buffers that one step first needs from the largest down."""
    for count in range(len(arena.events)):
        event, at = arena.events[count], count
        while at > 0 and min(event, events[at - 1]) >= 0:
            other = events[at - 1]
            is_smaller = slots[arena.sizes[other]] < slots[arena.sizes[event]]
            if not is_smaller or arena.born[other] != arena.born[event]:
                break
            events[at], at = other, at - 1
        events[at] = event


def _tightest(room: Room, size: int) -> int:
    best, least = -1, LIMIT
    for gap in range(room.gaps):
        spare = room.ends[gap] - room.starts[gap] - size
        if spare >= 0 and (
            spare < least or (spare == least and room.starts[gap] < room.starts[best])
        ):
            best, least = gap, spare
    return best


def _free(room: Room, start: int, end: int) -> None:
    """The bytes join the gaps on either side. Gaps that are used up go too."""
    kept = 0
    for gap in range(room.gaps):
        if room.ends[gap] == start:
            start = room.starts[gap]
        elif room.starts[gap] == end:
            end = room.ends[gap]
        elif room.starts[gap] < room.ends[gap]:
            room.starts[kept], room.ends[kept] = room.starts[gap], room.ends[gap]
            kept += 1
    room.starts[kept], room.ends[kept], room.gaps = start, end, kept + 1
