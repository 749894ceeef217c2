"""Decides how a block shares out a row kernel's rows, and what its threads keep in registers.

A *team* takes one row at a time: a thread, a warp, or a whole block. Where rows are short enough,
each of its threads has the same few columns in every sweep and in every row. What one sweep leaves
for another then stays in registers, and so do the partial results of a sum over rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ....compiler.ir.index import Index, count_of, flatten
from ....compiler.ir.loops import CHUNK, Buffer, Kind, RowKernel, Store, Sweep
from ....compiler.ir.sizes import typical
from ....compiler.schedule.groups import BLOCK_COLUMNS
from ....compiler.target import Target
from ....framework.types.dims import Size
from .elements import THREADS, threads_for
from .emitter import WARP
from .sweeps import LoopSplit, lanes_for, shares_reductions

MANY_ROWS = 4096  # They fill the device even if each thread takes two turns.
SOME_ROWS, WARP_TURNS = 256, 4
SHORT_ROW, LONG_ROW = 16, 1 << 14
MOST_REGISTERS = 96  # for the columns of one thread
LOCAL_BYTES = 256  # the scratch of a thread that has a row to itself


def _up(count: int, unit: int) -> int:
    return -(-count // unit)


@dataclass(frozen=True)
class Teams:
    kernel: RowKernel

    @cached_property
    def is_flat(self) -> bool:
        """Whether its one sweep runs over the rows themselves."""
        return self.kernel.row in self.kernel.sweeps[0].variables

    @cached_property
    def shared(self) -> list[Sweep]:
        """The sweeps in which a whole warp computes each element."""
        kernel = self.kernel
        rows = 1 if self.is_flat else kernel.row.extent
        return [x for x in kernel.sweeps if not kernel.by_columns and shares_reductions(x, rows)]

    @cached_property
    def width(self) -> Size:
        return max((count_of(LoopSplit.of(x).spread) for x in self.kernel.sweeps), key=typical)

    @cached_property
    def _widest(self) -> list[Sweep]:
        plain = (x for x in self.kernel.sweeps if LoopSplit.of(x) == ((), x.variables, ()))
        return [
            x
            for x in plain
            if x.variables and count_of(x.variables) == self.width and x not in self.shared
        ]

    def most_lanes(self, sweep: Sweep) -> int:
        """As many as leave none of a warp's threads idle."""
        if sweep in self.shared:
            return 4
        return typical(count_of(LoopSplit.of(sweep).spread)) // WARP

    @cached_property
    def lanes(self) -> int:
        most = (8 if self.kernel.by_columns else self.most_lanes(x) for x in self._widest)
        return min(map(partial(lanes_for, whole=True), self._widest, most), default=1)

    @cached_property
    def size(self) -> int:
        kernel, width = self.kernel, typical(self.width)
        if self.is_flat:
            return THREADS
        if kernel.by_columns:
            return min(1 << max(_up(width, self.lanes) - 1, 0).bit_length(), WARP)
        many = typical(kernel.row.extent) >= MANY_ROWS
        has_columns = any(x.index != CHUNK.index for _, x in self._partial_stores())
        if width <= (SHORT_ROW if many else 4) and not self.shared and not has_columns:
            return 1
        turns = 2 if (width <= BLOCK_COLUMNS if has_columns else many) else 1
        if typical(kernel.row.extent) >= SOME_ROWS and not has_columns:  # A warp needs no barriers.
            turns = WARP_TURNS if width <= WARP_TURNS * WARP * self.lanes else turns
        warps = (_up(typical(count_of(x.variables)), lanes_for(x, 4)) for x in self.shared)
        threads = max(_up(width, self.lanes * turns), WARP * max(warps, default=0))
        return min(max(_up(threads, WARP), 1) * WARP, 1024 if width >= LONG_ROW else 512)

    @cached_property
    def count(self) -> int:
        """Of a block. Several must not add to the same partial results in memory."""
        if self.size > WARP or len(self.partials) < len(self.kernel.prologue):
            return 1
        if self.kernel.prologue:
            return THREADS // self.size
        return threads_for(typical(self.kernel.row.extent) * self.size, THREADS // 2) // self.size

    @cached_property
    def turns(self) -> int:
        """How many a thread takes in an `unrolled` sweep."""
        return 1 if self.kernel.by_columns else _up(typical(self.width), self.size * self.lanes)

    @cached_property
    def unrolled(self) -> list[Sweep]:
        if self.kernel.by_columns:
            return self._widest
        if self.is_flat or not isinstance(self.width, int):
            return []
        rows = {
            x.buffer
            for sweep in self._widest
            for x in sweep.stores
            if sweep.variables[-1] in x.index.variables
        }
        needed = rows & {*self._places, *(x.stores[0].buffer for x in self.kernel.prologue)}
        fits = self.turns * self.lanes * max(len(needed), 4) <= MOST_REGISTERS
        return self._widest if fits else []

    def _partial_stores(self) -> Iterator[tuple[Sweep, Store]]:
        pairs = ((sweep, x) for sweep in self.kernel.sweeps for x in sweep.stores)
        return ((sweep, x) for sweep, x in pairs if CHUNK in x.index.variables)

    @cached_property
    def partials(self) -> list[Store]:
        """The partial results that stay in registers until their chunk ends."""
        return [
            x
            for sweep, x in self._partial_stores()
            if x.index == CHUNK.index
            or (
                sweep in self.unrolled
                and x.index == CHUNK.index * self.width + flatten(sweep.variables)
            )
        ]

    @cached_property
    def _places(self) -> dict[Buffer, list[tuple[int, Index]]]:
        """For each buffer that it writes and reads: the sweep and the index of each read."""
        written = {x.buffer for sweep in self.kernel.sweeps for x in sweep.stores}
        found = defaultdict(list)
        for at, sweep in enumerate(self.kernel.sweeps):
            for x in (x for store in sweep.stores for x in store.reads if x.source in written):
                found[x.source].append((at, x.at[0]))
        return dict(found)

    @cached_property
    def held(self) -> dict[Buffer, bool]:
        """What each thread reads back only where it wrote it, and whether that is a whole row."""
        sweeps, found = self.kernel.sweeps, {}
        stores = [(at, x) for at, sweep in enumerate(sweeps) for x in sweep.stores]
        for buffer, reads in self._places.items():
            (first, store), *others = (pair for pair in stores if pair[1].buffer is buffer)
            sweep = sweeps[first]
            if (
                others
                or sweep.ordered
                or reads[0][0] <= first
                or (store.combiner and not store.starts)
            ):
                continue
            if store.index.variables.isdisjoint(sweep.variables):
                if (store.starts or not sweep.variables) and all(
                    x == store.index for _, x in reads
                ):
                    found[buffer] = False
            elif all(sweeps[at] in self.unrolled for at, _ in [(first, 0), *reads]):
                starts = {
                    x - flatten(sweeps[at].variables) for at, x in [(first, store.index), *reads]
                }
                if len(starts) == 1 and starts.pop().variables <= {self.kernel.row}:
                    found[buffer] = True
        return found

    @cached_property
    def communicates(self) -> bool:
        """Whether a thread may read or overwrite in memory what another has written."""
        stores = [x for sweep in self.kernel.sweeps for x in sweep.stores if x not in self.partials]
        is_rewritten = len({x.buffer for x in stores}) < len(stores)
        combines = any(x.combiner and not x.starts for x in stores)
        return is_rewritten or combines or self._places.keys() != self.held.keys()

    @cached_property
    def scratch(self) -> list[Buffer]:
        used = dict.fromkeys(self.kernel.buffers())
        return [x for x in used if x.kind is Kind.SCRATCH and x not in self.held]


def with_fitting_scratch(kernel: RowKernel, target: Target) -> RowKernel:
    """Give rows of scratch that may not fit on the chip their place in the arena back."""
    teams = Teams(kernel)
    shared = target.shared_memory // (8 if kernel.prologue and teams.count > 1 else 2)
    room = LOCAL_BYTES if teams.size == 1 else shared // teams.count  # Reductions need the rest.
    spilled: dict[Buffer, tuple[Buffer, Index]] = {}
    for buffer in teams.scratch:
        size = buffer.size * buffer.dtype.itemsize
        if isinstance(size, int) and size <= room:
            room -= _up(size, 16) * 16
        else:
            all_rows = Buffer(buffer.name, buffer.dtype, buffer.size * kernel.row.extent)
            spilled[buffer] = all_rows, kernel.row.index * buffer.size
    if not spilled:
        return kernel
    moved = replace(kernel, sweeps=tuple(sweep.moved(spilled) for sweep in kernel.sweeps))
    return with_fitting_scratch(moved, target)
