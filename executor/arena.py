"""Plans where temporary buffers lie in one arena, so that they share memory over time."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ..compiler.ir.loops import Buffer, Control, Kind, Step
from ..framework.runtime.allocation import ALIGNMENT
from ..framework.types import dims
from ..framework.types.dims import Size

Lifetimes = dict[Buffer, tuple[int, int]]


def lifetimes(steps: Sequence[Step]) -> Lifetimes:
    """The first and the last step that need each temporary buffer."""
    found: Lifetimes = {}
    loops: list[tuple[int, int, set[Buffer]]] = []
    clock = itertools.count()

    def use(buffers: Sequence[Buffer], first: int, last: int) -> None:
        for buffer in buffers:
            if buffer.kind is Kind.TEMPORARY:
                born, dies = found.get(buffer, (first, last))
                found[buffer] = min(born, first), max(dies, last)

    def visit(steps: Sequence[Step]) -> None:
        for step in steps:
            now = next(clock)
            if not isinstance(step, Control):
                use(list(step.buffers()), now, now)
                continue
            visit(step.first if step.repeats else ())
            tested = next(clock)
            use([step.condition], tested, tested)
            visit(step.second if step.repeats else (*step.first, *step.second))
            loops.extend([(now, next(clock), set(step.buffers()))] * step.repeats)

    visit(steps)
    for start, end, used in loops:  # What a loop shares with the outside lives through all trips.
        shared = [b for b in found if b in used and not start <= found[b][0] <= found[b][1] <= end]
        use(shared, start, end)
    return found


def with_derived(derived: Mapping[str, Size], sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, and those of the compiler's own dims that follow from them."""
    known = dict(sizes)
    for name, size in derived.items():
        if isinstance(count := dims.substitute(size, known), int):
            known[name] = count
    return known


def resized_by(
    name: str, buffers: Iterable[Buffer], derived: Mapping[str, Size], sizes: Mapping[str, int]
) -> dict[Buffer, int]:
    """The buffers that binding a dim gives a size, with their numbers of elements."""
    changed = {name, *(n for n, count in derived.items() if name in dims.symbols_of([count]))}
    found = {}
    for buffer in buffers:
        needs = dims.symbols_of([buffer.size])
        if not needs.isdisjoint(changed) and needs <= sizes.keys():
            # It is negative only in a branch that is not taken, or a run that will be refused.
            found[buffer] = max(dims.evaluate(buffer.size, sizes), 0)
    return found


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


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
