"""Maps a sweep onto a whole grid, where nothing ties its elements together."""

from __future__ import annotations

from ....compiler.ir.expr import Read
from ....compiler.ir.index import Var, count_of
from ....compiler.ir.loops import Sweep
from ....compiler.ir.sizes import typical
from ....compiler.schedule.transposes import across_the_grain
from ....framework.types import dims
from ....framework.types.dims import Size, ceil_divide
from .emitter import WARP, Emitter, Source
from .scalars import stored_type, type_of
from .sweeps import LoopSplit, SweepWriter, Team, lanes_for, shares_reductions, unflattened

THREADS = 256  # of a block
MOST_BLOCKS = 1 << 16  # Beyond these, each block takes several turns.
ENOUGH_THREADS = 1 << 15  # With fewer, a thread takes no more elements than it must.
ENOUGH_BLOCKS = 256
TILE, MOST_TILES = WARP, 4


def blocks_for(count: Size, per_block: int) -> Size:
    return dims.minimum(ceil_divide(count, per_block), MOST_BLOCKS)


def threads_for(count: int, most: int = THREADS) -> int:
    """Those of a block, if there are so many in all. Small blocks reach more multiprocessors."""
    return min(max(count // WARP // ENOUGH_BLOCKS, 1) * WARP, most)


def by_elements(e: Emitter, sweep: Sweep) -> Source:
    if crossing := across_the_grain(sweep):
        return _by_tiles(e, sweep, crossing[0], crossing[1][:MOST_TILES])
    count, e.shares_reductions = count_of(LoopSplit.of(sweep).spread), shares_reductions(sweep)
    lanes = lanes_for(sweep, 4 if e.shares_reductions else typical(count) // ENOUGH_THREADS)
    each = WARP if e.shares_reductions else 1
    threads = threads_for(typical(count) * each // lanes)
    per_block = threads // each
    turns = 4 if lanes == 1 and typical(count) >= 32 * ENOUGH_THREADS else 1
    blocks = blocks_for(count, per_block * lanes * turns)
    rank = e.let("I", f"(I)blockIdx.x * {per_block} + threadIdx.x / {each}")
    team = Team(rank, dims.maximum(blocks, 1) * per_block, barrier="__syncwarp();")
    SweepWriter(e, sweep, team, lanes).write()
    return e.finish(blocks, threads, communicates=e.shares_reductions or not sweep.variables)


def _by_tiles(e: Emitter, sweep: Sweep, down: Var, reads: list[Read]) -> Source:
    """A block loads a square tile along `down`, and reads it back along the last loop."""
    last = sweep.variables[-1]
    corners = {var: Var(ceil_divide(var.extent, TILE)) for var in (down, last)}
    loops = [corners.get(var, var) for var in sweep.variables]
    blocks, tiles = blocks_for(count_of(loops), 1), {x: e.fresh("tile") for x in reads}
    for x, name in tiles.items():  # The spare column puts each column's elements in all banks.
        e.line(f"__shared__ {stored_type(x.dtype)} {name}[{TILE}][{TILE + 1}];")
    turns = ceil_divide(count_of(loops), dims.maximum(blocks, 1))
    with e.loop("blockIdx.x", e.size(count_of(loops)), "gridDim.x", turns) as at:
        e.know(places := unflattened(e, at, loops))
        for fast, slow in ((down, last), (last, down)):
            rows = THREADS // TILE
            e.line("#pragma unroll")
            with e.block(f"for (int turn = 0; turn < {TILE}; turn += {rows})", TILE // rows):
                within = {fast: f"threadIdx.x % {TILE}", slow: f"threadIdx.x / {TILE} + turn"}
                steps = {
                    x: e.let("I", f"{places[corners[x]]} * {TILE} + {within[x]}") for x in within
                }
                cell = f"[{within[last]}][{within[down]}]"
                with e.block(
                    f"if ({' && '.join(f'{steps[x]} < {e.size(x.extent)}' for x in steps)})"
                ):
                    e.know(steps)
                    e.across_threads = fast
                    if fast is down:
                        for x, name in tiles.items():
                            e.line(f"{name}{cell} = {e.element(x.source, x.at[0])};")
                    else:
                        e.know(
                            {x: e.let(type_of(x.dtype), name + cell) for x, name in tiles.items()}
                        )
                        SweepWriter(e, sweep, Team("0", 1)).body()
            e.line("__syncthreads();")
    return e.finish(blocks, THREADS, communicates=False)
