"""Maps a row kernel onto a GPU: element by element, or with a team of threads for each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ....compiler.ir.expr import Expr, Reduction, walk
from ....compiler.ir.index import Index, Loaded, count_of
from ....compiler.ir.loops import CHUNK, Buffer, Kind, RowKernel, Sweep
from ....compiler.ir.sizes import typical
from ....compiler.target import Target
from ....framework.types import dims
from ....framework.types.dims import Size, ceil_divide
from .emitter import WARP, Emitter, Source
from .scalars import stored_type
from .sweeps import PACK, LoopSplit, Span, SweepWriter, Team, packs, reduces

THREADS = 256  # of a block
MOST_BLOCKS = 1 << 16  # Beyond these, each block takes several turns.
ENOUGH_THREADS = 1 << 17  # to fill a large GPU
FEW_ELEMENTS = 1 << 13  # With no more than these, each can have a warp for its reductions.
LOCAL_BYTES = 256  # the scratch of a thread that has a row to itself


def row_source(kernel: RowKernel) -> Source:
    """`kernel` must have been through `with_fitting_scratch`."""
    e = Emitter()
    if any(s.buffer.kind is Kind.STATE for sweep in kernel.sweeps for s in sweep.stores):
        e.line(f"if ({e.failure_flag()}) return;")
    first, *others = kernel.sweeps
    if others or kernel.prologue or reduces(first) or _scratch(kernel):
        return _by_rows(e, kernel)
    if not _is_flat(kernel) and kernel.row.extent != 1:
        first = replace(first, variables=(kernel.row, *first.variables))
    return _by_elements(e, first)


def _blocks(count: Size, per_block: int) -> Size:
    return dims.minimum(ceil_divide(count, per_block), MOST_BLOCKS)


def _by_elements(e: Emitter, sweep: Sweep) -> Source:
    """Nothing ties the elements of a row together, so the whole grid is one team."""
    count = count_of(LoopSplit.of(sweep).spread)
    nodes = walk(root for store in sweep.stores for root in store.roots)
    long_reductions = any(isinstance(x, Reduction) and typical(x.var.extent) >= WARP for x in nodes)
    e.shares_reductions = long_reductions and not sweep.ordered and typical(count) <= FEW_ELEMENTS
    per_block = THREADS // WARP if e.shares_reductions else THREADS
    rank = e.let("I", f"blockIdx.x * {per_block} + threadIdx.x / {THREADS // per_block}")
    team = Team(rank, f"(I)gridDim.x * {per_block}", 1)
    packed, owners = not long_reductions and packs(sweep, THREADS), _owners(sweep, count)
    SweepWriter(e, sweep, team, packed, owners=owners).write()
    blocks = _blocks(count * (owners[1] if owners else 1), per_block * (PACK if packed else 1))
    return e.finish(blocks, THREADS, communicates=e.shares_reductions)


def _owners(sweep: Sweep, count: Size) -> tuple[Expr, int] | None:
    """A scatter's position, and among how many threads to deal out its values.

    Each of them looks at all updates in order, so the sums need no atomics and never vary.
    """
    for atom in sweep.stores[0].index.terms:
        if isinstance(atom, Loaded) and not sweep.ordered.isdisjoint(atom.variables):
            steps = typical(count_of(sweep.ordered))
            wanted = min(ENOUGH_THREADS // max(typical(count), 1), typical(atom.size), steps)
            return (atom.value, 1 << wanted.bit_length() - 1) if wanted > 1 else None
    return None


def _is_flat(kernel: RowKernel) -> bool:
    return kernel.row in kernel.sweeps[0].variables


def _chunks(kernel: RowKernel) -> Size:
    """Only partial results tie rows together. Without them, each row is a chunk."""
    return kernel.chunks if kernel.prologue else kernel.row.extent


def _team_size(kernel: RowKernel) -> int:
    """One thread, a warp or a block."""
    counts = [count_of(LoopSplit.of(sweep).spread) for sweep in kernel.sweeps]
    widest = typical(kernel.rows_per_chunk) if _is_flat(kernel) else max(map(typical, counts))
    many = typical(_chunks(kernel)) >= 1024 and not kernel.prologue
    if widest <= 4:
        return 1
    if widest <= 64 or (many and widest <= 512):
        return WARP
    return 128 if widest <= 1024 else THREADS if many or widest <= 4096 else 512


def _scratch(kernel: RowKernel) -> list[Buffer]:
    return [buffer for buffer in dict.fromkeys(kernel.buffers()) if buffer.kind is Kind.SCRATCH]


def with_fitting_scratch(kernel: RowKernel, target: Target) -> RowKernel:
    """Give rows of scratch that may not fit on the chip their place in the arena back."""
    team = _team_size(kernel)
    shared = target.shared_memory * 3 // 4  # Reductions need the rest.
    room = LOCAL_BYTES if team == 1 else shared * team // max(team, THREADS // 2)
    spilled: dict[Buffer, tuple[Buffer, Index]] = {}
    for buffer in _scratch(kernel):
        size = buffer.size * buffer.dtype.itemsize
        if isinstance(size, int) and size <= room:
            room -= size
        else:
            all_rows = Buffer(buffer.name, buffer.dtype, buffer.size * kernel.row.extent)
            spilled[buffer] = all_rows, kernel.row.index * buffer.size
    return replace(kernel, sweeps=tuple(sweep.moved(spilled) for sweep in kernel.sweeps))


def _by_rows(e: Emitter, kernel: RowKernel) -> Source:
    size = _team_size(kernel)
    threads = max(size, THREADS // 2)
    teams = threads // size
    team = Team(e.let("I", f"threadIdx.x % {size}"), str(size), size)
    for buffer in _scratch(kernel):
        name, length = e.fresh("scratch"), max(int(buffer.size), 1)
        declared = f"__align__(16) {stored_type(buffer.dtype)} {name}"
        e.line(
            f"__shared__ {declared}[{teams}][{length}];" if size > 1 else f"{declared}[{length}];"
        )
        e.local[buffer] = f"{name}[threadIdx.x / {size}]" if size > 1 else name

    def run(sweeps: Sequence[Sweep], span: Span | None = None) -> None:
        for sweep in sweeps:
            with e.block():
                SweepWriter(e, sweep, team, size > 1 and packs(sweep, size), span).write()
            if size > 1:
                e.line("__syncwarp();" if size == WARP else "__syncthreads();")

    first = f"blockIdx.x * {teams} + threadIdx.x / {size}"
    with e.loop(first, e.size(_chunks(kernel)), f"(I)gridDim.x * {teams}") as chunk:
        if not kernel.prologue:
            e.know({kernel.row: chunk})
            run(kernel.sweeps)
        else:
            e.know({CHUNK: chunk})
            run(kernel.prologue)
            length, rows = e.size(kernel.rows_per_chunk), e.size(kernel.row.extent)
            start = e.let("I", f"{chunk} * {length}")
            stop = e.let("I", f"op_minimum<I>({start} + {length}, {rows})")
            if _is_flat(kernel):
                run(kernel.sweeps, Span(start, stop, kernel.rows_per_chunk))
            else:
                with e.loop(start, stop) as row:
                    e.know({kernel.row: row})
                    run(kernel.sweeps)
    return e.finish(_blocks(_chunks(kernel), teams), threads, communicates=True)
