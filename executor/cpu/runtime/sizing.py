"""Works out all that follows from a run's dims: sizes, conditions on them, tilings and the arena.

These functions are translated to native code. They read a plan's tables, and fill its slots.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from ...arena import LIMIT, Arena, Room, place

FITS, TOO_LARGE = -1, -2  # what `work_out` gives, unless that is the number of a false condition
CHUNKS_PER_THREAD = 8
WIDE = 16  # A chunk is cut this much wider than high: long rows stream best through an epilogue.


class Operation(enum.IntEnum):
    """An instruction is four words: one of these, the slot of its result, and two of operands."""

    ADD, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM = range(5)
    REQUIRE_EQUAL, REQUIRE_AT_MOST = 5, 6  # These have their number in place of a result.


@dataclass
class Tiles:
    """How a contraction is cut into chunks. It changes no bit, so it may depend on the threads."""

    # The slots of its extents
    groups: int
    rows: int
    columns: int
    inner: int
    depth: int  # of a block of the inner loop
    # The slots of the results: a chunk's rows and columns, and how many chunks there are
    height: int
    breadth: int
    down: int
    across: int
    chunks: int
    # Numbers
    strip: int  # the rows that the microkernel takes at once
    panel: int  # and its columns
    most_strips: int  # in a chunk
    most_panels: int
    block_bytes: int  # of `b`, for one chunk
    streamed_bytes: int  # If `b` comes from memory: the most of those for each row.
    step_bytes: int  # of a panel, in one step of the inner loop
    step_work: int
    chunk_work: int  # that pays for handing a chunk to another thread


@dataclass
class Section:
    code: list[int]
    results: list[int]  # the slots that kernels read
    tilings: list[Tiles]
    arena: Arena


def work_out(section: Section, slots: list[int], room: Room, threads: int) -> int:
    """Fill the slots. A buffer's gets its offset in the arena, whose size is left in `room`."""
    code = section.code
    for at in range(0, len(code), 4):
        operation, left, right = code[at], slots[code[at + 2]], slots[code[at + 3]]
        if operation < Operation.REQUIRE_EQUAL:
            slots[code[at + 1]] = _applied(operation, left, right)
        elif left > right or (left < right and operation == Operation.REQUIRE_EQUAL):
            return code[at + 1]
    for slot in section.results:
        if abs(slots[slot]) == LIMIT:
            return TOO_LARGE
    for tiles in section.tilings:
        _cut(tiles, slots, threads)
    place(section.arena, slots, room)
    return FITS


def relocate(section: Section, slots: list[int], start: int) -> None:
    """Turn the buffers' offsets into addresses."""
    for slot in section.arena.offsets:
        slots[slot] += start


def _applied(operation: int, x: int, y: int) -> int:
    """A result that would overflow stops at the limit."""
    if operation == Operation.ADD:
        return x + (min(y, LIMIT - x) if x > 0 else max(y, -LIMIT - x))
    if operation == Operation.MULTIPLY:
        return times(x, y)
    if operation == Operation.DIVIDE:
        return x // y
    return min(x, y) if operation == Operation.MINIMUM else max(x, y)


def times(x: int, y: int) -> int:
    if (abs(x) | abs(y)) >> 31 and x and abs(y) > LIMIT // abs(x):
        return LIMIT if (x > 0) == (y > 0) else -LIMIT
    return x * y


def _parts(count: int, length: int) -> int:
    return -(-count // length)


def _cut(t: Tiles, slots: list[int], threads: int) -> None:
    groups, rows, columns = slots[t.groups], slots[t.rows], slots[t.columns]
    strips, panels = _parts(rows, t.strip), _parts(columns, t.panel)
    budget = (
        min(t.block_bytes, times(rows, t.streamed_bytes)) if t.streamed_bytes else t.block_bytes
    )
    widest = min(max(budget // (slots[t.depth] * t.step_bytes), 1), t.most_panels)
    down, across = max(_parts(strips, t.most_strips), 1), max(_parts(panels, widest), 1)
    work = times(times(groups, rows), times(columns, slots[t.inner] * t.step_work))
    wanted = min(CHUNKS_PER_THREAD * threads, work // t.chunk_work) if threads > 1 else 1
    while times(groups, times(down, across)) < wanted and (down < strips or across < panels):
        if across < panels and (down >= strips or columns * down > WIDE * rows * across):
            across += 1
        else:
            down += 1
    slots[t.height] = max(_parts(strips, down), 1) * t.strip
    slots[t.breadth] = max(_parts(panels, across), 1) * t.panel
    slots[t.down], slots[t.across] = (
        _parts(rows, slots[t.height]),
        _parts(columns, slots[t.breadth]),
    )
    slots[t.chunks] = groups * slots[t.down] * slots[t.across]
