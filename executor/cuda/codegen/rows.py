"""Maps a row kernel onto a GPU: element by element, or with a team of threads for each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ....compiler.ir.index import Index, Var, count_of
from ....compiler.ir.loops import CHUNK, Buffer, Kind, RowKernel, Store, Sweep
from ....compiler.schedule.nests import split_loops
from ....framework.types import dims
from ....framework.types.dims import Size, ceil_divide
from .elements import blocks_for, by_elements
from .emitter import WARP, Emitter, Lanes, Source, across, combining
from .scalars import stored_type, type_of
from .sweeps import Running, Span, SweepWriter, Team, lanes_for, reduces, running_dtype, write_store
from .teams import Teams


def row_source(kernel: RowKernel, gated: frozenset[Buffer] = frozenset()) -> Source:
    """`kernel` must have been through `with_fitting_scratch`. For `gated`, see `Emitter`."""
    e, (first, *others) = Emitter(gated), kernel.sweeps
    if any(store.buffer in gated for sweep in kernel.sweeps for store in sweep.stores):
        e.line(f"const bool failed = {e.failure_flag()};")
    has_scratch = any(buffer.kind is Kind.SCRATCH for buffer in kernel.buffers())
    if others or kernel.prologue or reduces(first) or has_scratch:
        return _RowWriter(e, Teams(kernel)).write()
    if kernel.row not in first.variables and kernel.row.extent != 1:
        first = replace(first, variables=(kernel.row, *first.variables))
    return by_elements(e, split_loops(first))


class _RowWriter:
    def __init__(self, e: Emitter, teams: Teams) -> None:
        self._e, self._teams, self._kernel = e, teams, teams.kernel
        self._number = e.let("I", f"threadIdx.x / {teams.size}")  # of the team, in its block
        barrier = "__syncwarp();" if teams.size == WARP else "__syncthreads();"
        needed = teams.communicates and teams.size > 1 and not self._kernel.by_columns
        rank = e.let("I", f"threadIdx.x % {teams.size}")
        self._team = Team(rank, teams.size, teams.size, barrier * needed)
        self._partials: dict[Buffer, Running] = {}
        self._one_lane = "[k]" if teams.lanes > 1 else "[0]"

    def write(self) -> Source:
        e, kernel, teams = self._e, self._kernel, self._teams
        self._declare()
        strips: Size = (
            ceil_divide(teams.width, teams.size * teams.lanes) if kernel.by_columns else 1
        )
        count, per_block = (
            (kernel.chunks * strips, 1) if kernel.prologue else (kernel.row.extent, teams.count)
        )
        blocks = blocks_for(count, per_block)
        first = f"(I)blockIdx.x * {per_block}" + f" + {self._number}" * (per_block > 1)
        turns = ceil_divide(count, dims.maximum(blocks, 1) * per_block)
        with e.loop(first, e.size(count), f"(I)gridDim.x * {per_block}", turns, 1) as at:
            if kernel.prologue:
                self._chunk(at, strips)
            else:
                self._row(at)
        return e.finish(blocks, teams.size * teams.count, teams.communicates)

    def _declare(self) -> None:
        e, teams = self._e, self._teams
        for buffer, is_row in teams.held.items():
            name = e.fresh("held")
            e.line(f"{type_of(buffer.dtype)} {name}{f'[{teams.turns}][{teams.lanes}]' * is_row};")
            e.held[buffer] = name + f"[turn]{self._one_lane}" * is_row
        for buffer in teams.scratch:
            name, unit = e.fresh("scratch"), 16 // buffer.dtype.itemsize
            length = max(ceil_divide(buffer.size, unit), 1) * unit
            declared = f"__align__(16) {stored_type(buffer.dtype)} {name}"
            if teams.size == 1:
                e.line(f"{declared}[{length}];")
            else:
                e.line(f"__shared__ {declared}[{teams.count}][{length}];")
            e.local[buffer] = name if teams.size == 1 else f"{name}[{self._number}]"

    def _row(self, at: str) -> None:
        self._e.know({self._kernel.row: at})
        if self._teams.size == 1:
            self._e.across_threads = self._kernel.row
        self._run(self._kernel.sweeps)

    def _run(self, sweeps: Sequence[Sweep], span: Span | None = None) -> None:
        e, teams = self._e, self._teams
        for sweep in sweeps:
            team, e.shares_reductions = self._team, sweep in teams.shared
            lanes, turns = teams.lanes, teams.turns
            if sweep not in teams.unrolled:
                lanes, turns = lanes_for(sweep, teams.most_lanes(sweep)), 0
            if e.shares_reductions:
                team = replace(team, rank=f"({team.rank} / {WARP})", count=teams.size // WARP)
            with e.block():
                SweepWriter(e, sweep, team, lanes, span, turns, self._partials).write()
            if team.barrier:
                e.line(team.barrier)

    def _chunk(self, at: str, strips: Size) -> None:
        """A block takes a chunk, or a strip of its columns. Its teams take turns at the rows."""
        e, kernel, teams = self._e, self._kernel, self._teams
        if kernel.by_columns:
            strip = f"(I)((U){at} % (U){e.size(strips)}) * {teams.size}"
            self._team = Team(e.let("I", f"{strip} + {self._team.rank}"), strips * teams.size)
            at = e.let("I", f"(U){at} / (U){e.size(strips)}")
        e.know({CHUNK: at})
        names = {store: self._start(store) for store in teams.partials}
        self._run([x for x in kernel.prologue if x.stores[0].buffer not in self._partials])
        length = kernel.rows_per_chunk
        start = e.let("I", f"{at} * {e.size(length)}")
        stop = e.let("I", f"op_minimum<I>({start} + {e.size(length)}, {e.size(kernel.row.extent)})")
        if teams.is_flat:
            self._run(kernel.sweeps, Span(start, stop, length))
        else:
            turns, unrolled = ceil_divide(length, teams.count), 2 if kernel.by_columns else 1
            with e.loop(
                f"{start} + {self._number}", stop, str(teams.count), turns, unrolled
            ) as row:
                self._row(row)
        for store, name in names.items():
            self._finish(store, name)

    def _start(self, store: Store) -> str:
        """The name of the registers for a partial result."""
        assert store.combiner
        e, teams, name = self._e, self._teams, self._e.fresh("partial")
        is_total, terms = store.index == CHUNK.index, self._kernel.rows_per_chunk
        if is_total and not teams.is_flat:
            terms *= count_of(next(x for x in self._kernel.sweeps if store in x.stores).variables)
        threads = teams.count * (teams.size if is_total else 1)
        dtype = running_dtype(store, ceil_divide(terms, threads))
        first = e.start(store.combiner, dtype)
        if is_total:
            self._partials[store.buffer] = Running(first, dtype)
            return first
        e.line(f"{type_of(dtype)} {name}[{teams.turns}][{teams.lanes}];")
        each = f"{name}[k / {teams.lanes}][k % {teams.lanes}]"
        e.line(f"LANES({teams.turns * teams.lanes}) {each} = {first};")
        self._partials[store.buffer] = Running(f"{name}[turn]{self._one_lane}", dtype)
        return name

    def _finish(self, store: Store, name: str) -> None:
        """Combine the teams' partial results, and store them."""
        assert store.combiner
        e, teams, dtype = self._e, self._teams, self._partials[store.buffer].dtype
        if store.index == CHUNK.index:
            total = e.let("auto", across(teams.size * teams.count, store.combiner, dtype, name))
            e.line(f"if (threadIdx.x == 0) {e.element(store.buffer, store.index, True)} = {total};")
            return
        column, combine = Var(teams.width), combining(store.combiner, dtype)
        e.line("#pragma unroll")
        with e.block(f"for (int turn = 0; turn < {teams.turns}; ++turn)", teams.turns):
            if teams.count > 1:
                e.line(f"across_teams<{teams.size}, {teams.count}>({name}[turn], {combine});")
            first = e.let("I", f"({self._team.rank} + turn * {teams.size}) * {teams.lanes}")
            with e.block(f"if ({self._number} == 0 && {first} < {e.size(teams.width)})"):
                e.know({column: f"({first} + k)" if teams.lanes > 1 else first})
                e.lanes = Lanes(column, teams.lanes) if teams.lanes > 1 else None
                whole = Store(store.buffer, Index({CHUNK: teams.width, column: 1}), store.value)
                write_store(e, whole, self._partials[store.buffer].name)
