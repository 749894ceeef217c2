"""The rules for which nests may be fused into one kernel, and the making of that kernel.

A `RowGroup` fuses two nests when both can be cut into the same rows, and row i of the second reads
only row i of the first. A softmax's maximum, sum and division qualify, so they become one kernel,
which finishes each row while that is in cache. An array that no other kernel uses is then dropped,
or shrinks to a *scratch* buffer that holds one row.

An `EpilogueGroup` fuses elementwise nests into the product whose result they read.

When a group refuses a nest it gives the reason, which `opgraph show --stage kernels` prints.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ...framework.types import dims
from ...framework.types.dims import Size, ceil_divide, exact_quotient
from ..ir import expr
from ..ir.index import Index, Var, count_of, flatten, unflatten
from ..ir.loops import CHUNK, Buffer, Contraction, Kind, Origins, RowKernel, Store, Sweep
from ..ir.sizes import few, typical
from ..target import Target
from .nests import Nest, merged_loops, sums_too_many, with_reads_replaced
from .splitting import starves
from .transposes import across_the_grain

MOST_MEMBERS = 24
TALLEST = 80  # Bounds an expression that forwarding makes, and with it every recursion over one.
SHORTEST_CHUNK = 8  # of a reduction, in rows. Each chunk costs a row of partial results.
LONGEST_SCRATCH = 1 << 18  # in bytes
BLOCK_COLUMNS = 256  # the most that a warp takes at once

# Why a group refuses a nest, as a listing says it. "It" is the nest.
FULL = f"that kernel is full, with {MOST_MEMBERS} loops"
ALONE = "one of them is a copy that rearranges an array, and runs best by itself"
FEW_ROWS = "their loops have too few rows in common to keep the threads busy"
CROSSES_ROWS = "a row of it needs other rows than its own, which other threads may be computing"
LONG_SUMS = "one of them sums over its rows in parts, and shared rows would make those too long"
OTHER_LOOPS = "they go through memory in different orders"
OTHER_ORDER = "it does not go through the product element by element, in the product's own order"

IsPrivate = Callable[[Buffer], bool]


def _conflicts(earlier: Nest, later: Nest) -> Iterable[tuple[Buffer, Index, Index]]:
    """The pairs of accesses to one buffer whose order matters."""
    for writer, reader in ((earlier, later), (later, earlier)):
        for buffer, index in reader.accesses:
            if buffer is writer.store.buffer:
                yield buffer, writer.store.index, index


def _origins(nests: Iterable[Nest]) -> Origins:
    return tuple(dict.fromkeys(op for nest in nests for op in nest.origins))


def _forwarded(store: Store, earlier: Sequence[Store]) -> Store:
    """Take what `earlier` stores write straight from their values, not from memory."""
    known = {expr.read(s.buffer, [s.index]): s.value for s in earlier if s.combiner is None}
    return with_reads_replaced(store, known)


class RowGroup:
    """Nests that are cut into the same rows. Row i of one reads only row i of those before it."""

    def __init__(self, first: Nest, target: Target) -> None:
        self.members, self._target = [first], target
        self._row = Var(self._rows_of(first))
        cut = first.for_row(self._row)
        assert cut is not None
        self._cuts = [cut]

    def _rows_of(self, nest: Nest) -> Size:
        return count_of(nest.variables[: nest.row_loops]) if self._target.shares_rows else nest.rows

    def add(self, nest: Nest) -> str | None:
        """Take the nest in and give None, or else say why not."""
        if len(self.members) >= MOST_MEMBERS:
            return FULL
        if nest.alone or self.members[0].alone:
            return ALONE
        partial_sums = [member.store.buffer for member in self.members if member.chunks]
        if any(buffer in partial_sums for buffer, _ in nest.accesses):
            return "it reads a reduction over all rows, which is whole only when that kernel ends"
        members = [*self.members, nest]
        small = all(member.is_small for member in members)
        coarser = [count_of(nest.parallel[:count]) for count in range(len(nest.parallel), -1, -1)]
        enough = self._target.fewest_rows
        fewest = min(enough, max(few(self._rows_of(member)) for member in members))
        if self._target.shares_rows and any(member.ordered for member in members):
            fewest = enough  # Alone, each of its columns gets a thread.
        reason = FEW_ROWS
        for rows in dict.fromkeys([self._row.extent, self._rows_of(nest), *coarser]):
            if small or few(rows) >= fewest:
                if not (refusal := self._add_with(nest, rows)):
                    return None
                reason = refusal if reason is FEW_ROWS else reason
        return reason

    def _add_with(self, nest: Nest, rows: Size) -> str | None:
        """Try to add it with all members cut into that many rows."""
        members, same = [*self.members, nest], rows == self._row.extent
        row = self._row if same else Var(rows)
        found = [*self._cuts, nest.for_row(row)] if same else [m.for_row(row) for m in members]
        if len(cuts := [cut for cut in found if cut]) < len(members):
            return FEW_ROWS
        if any(x.chunks and (rows == 1 or sums_too_many(_terms_per_row(x))) for x in cuts):
            return LONG_SUMS
        if self._target.shares_rows and (reason := self._refusal_of_teams(members, cuts, rows)):
            return reason
        if not all(
            _in_row(written, buffer, row) and _in_row(read, buffer, row)
            for at in range(len(cuts) - 1 if same else 1, len(cuts))
            for earlier in cuts[:at]
            for buffer, written, read in _conflicts(earlier, cuts[at])
        ):
            return CROSSES_ROWS
        self.members, self._row, self._cuts = members, row, cuts
        return None

    def _refusal_of_teams(
        self, members: Sequence[Nest], cuts: Sequence[Nest], rows: Size
    ) -> str | None:
        """What speaks against these rows where a team of threads takes each."""
        if any(_terms_per_row(cut) != 1 for cut in cuts):
            return LONG_SUMS
        pairs = [(nest, cut) for nest, cut in zip(members, cuts, strict=True) if not nest.is_small]
        if any(not cut.variables and _divisions(cut) > _divisions(nest) for nest, cut in pairs):
            return OTHER_LOOPS
        sweeps = (
            Sweep(nest.variables, (nest.store,)) for nest, _ in pairs if not nest.store.combiner
        )
        turns_tiles = any(map(across_the_grain, sweeps))
        if turns_tiles or any(starves(rows, _length(cut), self._target) for cut in cuts):
            first, *others = _sweeps(cuts)  # Only an elementwise kernel does without rows.
            if others or not _is_untied(first):
                return OTHER_LOOPS if turns_tiles else FEW_ROWS
        return None

    def kernel(self, is_private: IsPrivate, derived: dict[str, Size]) -> RowKernel:
        row = self._row
        sweeps = [merged_loops(s) for s in _without_private(_sweeps(self._cuts), row, is_private)]
        partials = [nest for nest in self.members if nest.chunks]
        multiple = 1
        if len(sweeps) == 1 and row.extent != 1 and not any(nest.ordered for nest in self.members):
            flat = merged_loops(replace(sweeps[0], variables=(row, *sweeps[0].variables)))
            if len(flat.variables) == 1:  # Nothing tells the rows apart, so one loop does it all.
                row, sweeps, multiple = flat.variables[0], [flat], 64
        shares = self._target.shares_rows
        by_columns = shares and multiple == 1 and len(sweeps) == 1 and _is_untied(sweeps[0])
        rows = (
            self._block_rows(row, sweeps, by_columns)
            if shares
            else self._thread_rows(row, multiple)
        )
        rows = ceil_divide(rows, multiple) * multiple
        chunks = ceil_divide(row.extent, rows)
        derived.update({nest.chunks: chunks for nest in partials if nest.chunks})
        prologue = tuple(_cleared(nest.store) for nest in partials)
        return RowKernel(
            row, rows, chunks, prologue, tuple(sweeps), _origins(self.members), by_columns
        )

    def _thread_rows(self, row: Var, multiple: int) -> Size:
        """The rows of a chunk that one thread runs."""
        work = sum(nest.work for nest in self.members)
        per_row = dims.maximum(dims.floor_divide(work, row.extent), 1)
        least, most = self._target.chunk_work, self._target.most_chunks
        rows = dims.maximum(ceil_divide(least, per_row), ceil_divide(row.extent, most))
        if multiple == 1 and any(nest.chunks for nest in self.members):
            terms = max(typical(_terms_per_row(cut)) for cut in self._cuts)
            longest = max(self._target.summed_rows // max(terms, 1), 1)
            rows = dims.minimum(dims.maximum(rows, SHORTEST_CHUNK), longest)
        return rows

    def _block_rows(self, row: Var, sweeps: Sequence[Sweep], by_columns: bool) -> Size:
        """The rows of a chunk that a block of threads shares. Its work is counted in elements."""
        least, most = self._target.chunk_work, self._target.most_chunks
        if any(row in sweep.variables for sweep in sweeps):
            return dims.maximum(least, ceil_divide(row.extent, most))
        width = max([1, *(typical(count_of(sweep.variables)) for sweep in sweeps)])
        if by_columns:
            chunks = ceil_divide(most, ceil_divide(width, BLOCK_COLUMNS))
            return dims.maximum(
                least // min(2 * width, BLOCK_COLUMNS), ceil_divide(row.extent, chunks)
            )
        rows = dims.minimum(ceil_divide(row.extent, most), self._target.summed_rows)
        return dims.maximum(rows, least // BLOCK_COLUMNS if width <= BLOCK_COLUMNS else 1)


def _length(cut: Nest) -> int:
    """That of its row, or more if each element reads many others."""
    return max(typical(cut.count) * max(len(cut.store.reads), 1), typical(cut.work) // 16)


def _divisions(nest: Nest) -> int:
    return sum(len(index.divisions()) for index in nest.store.indices)


def _is_untied(sweep: Sweep) -> bool:
    """Whether each of its iterations has elements of its own to write."""
    own = (store.index.variables.issuperset(sweep.variables) for store in sweep.stores)
    return bool(sweep.variables) and not sweep.ordered and all(own)


def _terms_per_row(cut: Nest) -> Size:
    """How many terms one row adds, one by one, to each of its chunk's partial results."""
    has_columns = len(cut.parallel) < len(cut.variables)
    return count_of(cut.parallel) if cut.chunks and has_columns else 1


def _in_row(index: Index, buffer: Buffer, row: Var) -> bool:
    """Whether the index stays in the row's own share of the buffer."""
    if row.extent == 1:
        return True
    share = exact_quotient(buffer.size, row.extent)
    return share is not None and (index - row.index * share).within(share)


def _cleared(partial: Store) -> Sweep:
    assert partial.combiner is not None
    column = Var(partial.index.terms[CHUNK])
    start = expr.neutral(partial.combiner, partial.buffer.dtype)
    return Sweep((column,), (Store(partial.buffer, flatten([CHUNK, column]), start),))


def _sweeps(cuts: Sequence[Nest]) -> list[Sweep]:
    """Put each nest into the first sweep that has its loops and that its inputs allow."""
    groups: list[list[Nest]] = []
    for nest in cuts:
        chosen = None
        for group in reversed(groups):
            aligned = _aligned(nest, group[0])
            if aligned and all(_can_share(member, aligned) for member in group):
                chosen = group, aligned
            if any(True for member in group for _ in _conflicts(member, nest)):
                break
        if chosen:
            chosen[0].append(chosen[1])
        else:
            groups.append([nest])
    sweeps = []
    for group in groups:
        stores: list[Store] = []
        for nest in group:
            if (store := _forwarded(nest.store, stores)).value.height > TALLEST and stores:
                sweeps.append(Sweep(group[0].variables, tuple(stores), group[0].ordered))
                store, stores = nest.store, []
            stores.append(store)
        sweeps.append(Sweep(group[0].variables, tuple(stores), group[0].ordered, group[0].tiled))
    return sweeps


def _aligned(nest: Nest, other: Nest) -> Nest | None:
    """`nest` in the loops of `other`, if it has ones like them."""
    if nest.patches or other.patches:
        return None
    if [var.extent for var in nest.variables] != [var.extent for var in other.variables]:
        return None
    pairs = zip(nest.variables, other.variables, strict=True)
    return nest.rewritten(other.variables, {mine: theirs.index for mine, theirs in pairs})


def _can_share(earlier: Nest, later: Nest) -> bool:
    """Whether one iteration of each needs nothing but the same iteration of the other."""
    return all(
        written == read and earlier.store.combiner is None
        for _, written, read in _conflicts(earlier, later)
    )


def _without_private(sweeps: Sequence[Sweep], row: Var, is_private: IsPrivate) -> list[Sweep]:
    """Keep buffers that no other kernel uses out of memory: drop them, or hold one row of them."""
    loaded: set[Buffer] = set()

    def is_live(store: Store) -> bool:
        return store.buffer in loaded or store.can_fail or not is_private(store.buffer)

    for sweep in reversed(sweeps):  # What only dead stores read is dead too.
        for store in filter(is_live, reversed(sweep.stores)):
            loaded.update(read.source for read in store.reads)
    scratch: dict[Buffer, tuple[Buffer, Index]] = {}
    for buffer in filter(is_private, loaded if row.extent != 1 else ()):
        share = exact_quotient(buffer.size, row.extent)
        if share is not None and typical(share) * buffer.dtype.itemsize <= LONGEST_SCRATCH:
            one_row = Buffer(buffer.name, buffer.dtype, share, Kind.SCRATCH)
            scratch[buffer] = one_row, row.index * -share
    live = (replace(sweep, stores=tuple(filter(is_live, sweep.stores))) for sweep in sweeps)
    return [sweep.moved(scratch) for sweep in live if sweep.stores]


class EpilogueGroup:
    """A contraction, and elementwise nests that run on each tile of its result, in cache."""

    def __init__(self, head: Contraction) -> None:
        self._head, self._cuts = head, [Nest((), head.epilogue[0], head.origins)]

    def add(self, nest: Nest) -> str | None:
        """Take the nest in and give None, or else say why not."""
        head, flat = self._head, self._cuts[0].store.index
        if len(self._cuts) > MOST_MEMBERS:
            return FULL
        if nest.alone:
            return ALONE
        if nest.store.combiner or nest.ordered or nest.count != self._cuts[0].store.buffer.size:
            return "only an elementwise loop over the whole of a product can join it"
        if sum(cut.store.value.height for cut in (*self._cuts, nest)) > TALLEST:
            return "together their expressions would be too deep"
        if nest.store.buffer in {head.b, *(read.source for read in expr.reads_of([head.a]))}:
            return "it overwrites an operand that the product is still reading"
        if nest.store.can_fail:
            return "it checks its values, which a product's kernel cannot do"
        # It reads the product, or else an array that the epilogue goes through anyway.
        dense = {cut.store.buffer for cut in self._cuts if cut.store.index == flat}
        if dense.isdisjoint(buffer for buffer, _ in nest.accesses):
            dense = {buffer for cut in self._cuts for buffer, at in cut.accesses if at == flat}
        index = next((index for buffer, index in nest.accesses if buffer in dense), None)
        steps = {} if index is None else index.terms
        order = sorted(nest.variables, key=lambda var: -typical(steps.get(var, 0)))
        if flatten(order) != index:
            return OTHER_ORDER
        cut = nest.rewritten((), unflatten(flat, order))
        strides = [index.stride(head.column) for index in cut.store.indices]
        if strides[0] != 1 or None in strides or not all(_can_share(m, cut) for m in self._cuts):
            return OTHER_ORDER
        self._cuts.append(cut)
        return None

    def kernel(self, is_private: IsPrivate, derived: dict[str, Size]) -> Contraction:
        stores: list[Store] = []
        for cut in self._cuts:
            stores.append(_forwarded(cut.store, stores))
        kept = tuple(store for store in stores if not is_private(store.buffer))
        return replace(self._head, epilogue=kept, origins=_origins(self._cuts))
