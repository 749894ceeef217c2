"""Places temporary buffers in one arena. Two that are never needed at once may share bytes."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Mapping

from ..compiler.ir.loops import Buffer
from ..framework.runtime.allocation import ALIGNMENT

Lifetimes = Mapping[Buffer, tuple[int, int]]  # the first and the last step that need each


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def place_buffers(lives: Lifetimes, sizes: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer in `sizes`, and the arena's size. Each takes the tightest gap."""
    born: dict[int, list[Buffer]] = defaultdict(list)
    dying: dict[int, list[Buffer]] = defaultdict(list)
    for buffer in sizes:
        born[lives[buffer][0]].append(buffer)
        dying[lives[buffer][1]].append(buffer)
    gaps: list[tuple[int, int]] = [(0, 2**200)]  # as start and end, in order
    spans: dict[Buffer, tuple[int, int]] = {}
    for now in sorted(born.keys() | dying.keys()):
        for buffer in sorted(born[now], key=lambda buffer: -sizes[buffer]):
            size = aligned(max(sizes[buffer], 1))
            rooms = ((end - start, at) for at, (start, end) in enumerate(gaps))
            _, at = min(room for room in rooms if room[0] >= size)
            start, end = gaps[at]
            spans[buffer] = start, start + size
            gaps[at : at + 1] = [(start + size, end)] if start + size < end else []
        for buffer in dying[now]:
            _free(gaps, *spans[buffer])
    total = max((end for _, end in spans.values()), default=0)
    return {buffer: start for buffer, (start, _) in spans.items()}, total


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    first = last = bisect.bisect(gaps, (start, end))
    if first and gaps[first - 1][1] == start:
        first -= 1
        start = gaps[first][0]
    if gaps[last][0] == end:
        end = gaps[last][1]
        last += 1
    gaps[first:last] = [(start, end)]
