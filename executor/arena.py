"""Places temporary buffers in one arena. Two that are never needed at once may share bytes."""

from __future__ import annotations

from collections.abc import Mapping

from ..compiler.ir.loops import Buffer
from ..framework.runtime.allocation import ALIGNMENT

Lifetimes = Mapping[Buffer, tuple[int, int]]  # the first and the last step that need each


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def place_buffers(lives: Lifetimes, sizes: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer in `sizes`, and the arena's size. Each takes the tightest gap."""
    # At each step, buffers are placed from the largest down, and only then are others freed.
    events = [(lives[buffer][ends], ends, buffer) for buffer in sizes for ends in (False, True)]
    events.sort(key=lambda event: (event[0], event[1], -sizes[event[2]]))
    gaps, offsets, total = {0: 2**200}, {}, 0  # Each gap's start gives its end.
    for _, ends, buffer in events:
        size = aligned(max(sizes[buffer], 1))
        if ends:  # Its bytes join the gaps on either side.
            start, end = offsets[buffer], offsets[buffer] + size
            start = next((before for before, stop in gaps.items() if stop == start), start)
            gaps[start] = gaps.pop(end, end)
        else:
            _, start = min((end - at, at) for at, end in gaps.items() if end - at >= size)
            offsets[buffer], total = start, max(total, start + size)
            if start + size < (end := gaps.pop(start)):
                gaps[start + size] = end
    return offsets, total
