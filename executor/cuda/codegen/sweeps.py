"""Writes a sweep as loops that a team of threads shares, so that its accesses coalesce."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ....compiler.ir.expr import Reduction, walk
from ....compiler.ir.index import Var, count_of
from ....compiler.ir.loops import Buffer, Kind, Store, Sweep
from ....compiler.ir.sizes import surely_at_most, typical
from ....framework.lowering import Combiner
from ....framework.types.dims import Size, ceil_divide, exact_quotient
from ....framework.types.dtypes import FLOAT32, FLOAT64, DType
from .emitter import WARP, Emitter, Lanes, across, is_packed
from .scalars import type_of

LONGEST_FLOAT32_SUM = 256  # A thread that may add more terms than this adds them in float64.
FEW_ELEMENTS = 1 << 13  # With no more than these, each can have a warp for its reductions.


@dataclass(frozen=True)
class Team:
    """The threads that share a sweep."""

    rank: str  # of this thread among them
    count: Size
    size: int = 1  # their count if they can combine results, which a whole grid cannot
    barrier: str = ""  # what they need between reading an element and writing it


class Span(NamedTuple):
    """The part of its one loop that a sweep runs through. It starts at a multiple of the lanes."""

    start: str
    stop: str
    longest: Size


class Running(NamedTuple):
    """A variable that a store's values are combined into, in place of memory."""

    name: str
    dtype: DType


class LoopSplit(NamedTuple):
    """How a sweep's loops are run. Each thread runs all of `outer` and `inner`."""

    outer: tuple[Var, ...]
    spread: tuple[Var, ...]  # as one loop, which the team shares
    inner: tuple[Var, ...]

    @staticmethod
    def of(sweep: Sweep) -> LoopSplit:
        """Spreads the last loops, as far as each store either moves with all or with none."""
        variables = sweep.variables
        if inner := tuple(var for var in variables if var in sweep.ordered):
            return LoopSplit((), tuple(var for var in variables if var not in inner), inner)
        moves = [[v in s.index.variables for s in sweep.stores if s.combiner] for v in variables]
        first = len(variables)
        while first and moves[first - 1] == moves[-1]:
            first -= 1
        return LoopSplit(variables[:first], variables[first:], ())


def reduces(sweep: Sweep) -> bool:
    return not sweep.ordered and any(
        store.combiner and not store.index.variables.issuperset(sweep.variables)
        for store in sweep.stores
    )


def _loops_in(sweep: Sweep) -> list[Reduction]:
    nodes = walk(root for store in sweep.stores for root in store.roots)
    return [x for x in nodes if isinstance(x, Reduction)]


def shares_reductions(sweep: Sweep, rows: Size = 1) -> bool:
    """Whether it has so few elements, and so long a loop for each, that each should get a warp."""
    loops = _loops_in(sweep)
    if sweep.ordered or any(x.proceeds for x in loops):
        return False
    is_few = typical(rows * count_of(sweep.variables)) <= FEW_ELEMENTS
    return is_few and any(typical(x.var.extent) >= WARP for x in loops)


def lanes_for(sweep: Sweep, most: int, whole: bool = False) -> int:
    """How many elements a thread should take at once. With `whole`, none may be left over."""
    _, spread, inner = LoopSplit.of(sweep)
    if inner or not spread:
        return 1
    var = spread[-1]
    if any(x.proceeds and var in x.proceeds.variables for x in _loops_in(sweep)):
        return 1
    stores = [(x.buffer, x.index) for x in sweep.stores if var in x.index.variables]
    accesses = [*stores, *((x.source, x.at[0]) for store in sweep.stores for x in store.reads)]
    for count in (count for count in (8, 4) if count <= most):
        lanes = Lanes(var, count)
        sizes = [buffer.dtype.itemsize for buffer, at in accesses if is_packed(buffer, at, lanes)]
        fits = exact_quotient(var.extent, count) is not None or not (whole or spread[1:])
        is_wanted = sizes and (count == 4 or min(sizes) < 4)
        if fits and is_wanted and all(is_packed(*store, lanes) for store in stores):
            return count
    return 1


def running_dtype(store: Store, terms: Size) -> DType:
    """That in which one thread should combine so many of its values."""
    is_long = store.combiner == "add" and not surely_at_most(terms, LONGEST_FLOAT32_SUM)
    return FLOAT64 if is_long and store.buffer.dtype == FLOAT32 else store.buffer.dtype


@dataclass(eq=False)
class SweepWriter:
    """With `turns`, its loop is unrolled, so that each thread's elements can lie in registers."""

    e: Emitter
    sweep: Sweep
    team: Team
    lanes: int = 1
    span: Span | None = None
    turns: int = 0
    partials: Mapping[Buffer, Running] = field(default_factory=dict)  # of a whole chunk

    def __post_init__(self) -> None:
        self._split = LoopSplit.of(self.sweep)
        self._totals: dict[Store, Running] = {}  # of stores that ignore the open loops

    def write(self, depth: int = 0) -> None:
        e, team, outer = self.e, self.team, self._split.outer[depth:]
        loops = (*outer, *self._split.spread)
        begun: list[tuple[Store, Combiner]] = [
            (store, store.combiner)
            for store in self.sweep.stores
            if store.combiner and store not in self._totals and store.buffer not in self.partials
            if loops and store.index.variables.isdisjoint(loops) and not self._split.inner
        ]
        for store, combiner in begun:
            terms = self.span.longest if self.span else count_of(loops)
            dtype = running_dtype(store, ceil_divide(terms, team.count))
            self._totals[store] = Running(e.start(combiner, dtype), dtype)
        if outer:
            with e.over(outer[0]):
                self.write(depth + 1)
        else:
            self._spread()
        for store, combiner in begun:
            total, dtype = self._totals.pop(store)
            total = e.let(type_of(store.buffer.dtype), across(team.size, combiner, dtype, total))
            if store.buffer in e.held:
                e.line(f"{e.held[store.buffer]} = {total};")
            if self._reaches_memory(store):
                with e.block(f"if ({team.rank} == 0)"):
                    write_store(e, store, total)

    def _spread(self) -> None:
        e, team, lanes, count = self.e, self.team, self.lanes, count_of(self._split.spread)
        if not self._split.spread and not self._split.inner:  # All compute it, and one stores it.
            return self.body(
                f"{team.rank} == 0" + f" && threadIdx.x % {WARP} == 0" * e.shares_reductions
            )
        start, stop, longest = self.span or Span("0", e.size(count), count)
        first, step = f"{start} + {team.rank} * {lanes}", f"{e.size(team.count)} * {lanes}"
        if self.turns:
            e.line("#pragma unroll")
            with e.block(f"for (int turn = 0; turn < {self.turns}; ++turn)", self.turns):
                at = e.let("I", f"{first} + turn * {step}")
                is_full = count == self.turns * team.count * lanes
                with e.block("" if is_full else f"if ({at} < {stop})"):
                    self._iteration(at, lanes)
            return None
        turns = ceil_divide(longest, team.count * lanes)
        has_tail = exact_quotient(count, lanes) is None
        end = e.let("I", f"{stop} - {stop} % {lanes}") if has_tail else stop
        with e.loop(first, end, step, turns, self._unrolling(typical(turns))) as at:
            self._iteration(at, lanes)
        if has_tail:
            with e.loop(f"{end} + {team.rank}", stop, e.size(team.count), 0, 1) as at:
                self._iteration(at, 1)
        return None

    def _unrolling(self, turns: int) -> int:
        """Enough to have several loads under way at once."""
        return max(min(turns, 4, 16 // self.lanes), 1) if not self._split.inner else 1

    def _iteration(self, at: str, lanes: int) -> None:
        e, spread = self.e, self._split.spread
        positions = unflattened(e, at, spread)
        if lanes > 1:
            e.lanes = Lanes(spread[-1], lanes)
            positions[spread[-1]] = f"({positions[spread[-1]]} + k)"
        e.know(positions)
        e.across_threads = spread[-1] if spread and not e.shares_reductions else e.across_threads
        with ExitStack() as stack:
            for var in self._split.inner:
                stack.enter_context(e.over(var))
            self.body(f"threadIdx.x % {WARP} == 0" if e.shares_reductions else "")

    def body(self, writer: str = "") -> None:
        """If several threads compute the same iteration, `writer` holds for one of them."""
        e, stores = self.e, self.sweep.stores
        with self._where(e.value(stores[0].when) if stores[0].when else ""):
            values = {store: e.value(store.value) for store in stores}
            for store, value in values.items():
                e.index(store.index)  # It may load what a store changes.
                if store.buffer in e.held and store not in self._totals:
                    e.each(f"{e.held[store.buffer]} = {value};")
            if writer and (barrier := "__syncwarp();" if self._split.spread else self.team.barrier):
                e.line(barrier)
            with self._where(writer):
                for store, value in values.items():
                    if running := self._totals.get(store) or self.partials.get(store.buffer):
                        name, value = running.name, f"({type_of(running.dtype)}){value}"
                        e.each(f"{name} = op_{store.combiner}({name}, {value});")
                    elif self._reaches_memory(store):
                        write_store(e, store, value)

    @contextmanager
    def _where(self, condition: str) -> Iterator[None]:
        with ExitStack() as stack:
            if condition:
                stack.enter_context(self.e.block(f"if ({condition})"))
            yield

    def _reaches_memory(self, store: Store) -> bool:
        is_private = store.buffer in self.e.held and store.buffer.kind is Kind.SCRATCH
        return not is_private and store.buffer not in self.partials


def write_store(e: Emitter, store: Store, value: str) -> None:
    combines = store.combiner and not store.starts
    gate = "if (!failed) " * (store.buffer in e.gated)

    def updated(target: str) -> str:
        old = f"({type_of(store.buffer.dtype)}){target}"
        return f"{target} = {f'op_{store.combiner}({old}, {value})' if combines else value};"

    if not e.lanes:
        return e.line(gate + updated(e.element(store.buffer, store.index, writes=True)))
    (kind, place), name = e.pack(store.buffer, store.index, writes=True), e.fresh()
    e.line(f"{kind} {name};" + (f" LANES(1) {name} = {place};" if combines else ""))
    e.each(updated(f"{name}.at[k]"))
    return e.line(f"{gate}LANES(1) {place} = {name};")


def unflattened(e: Emitter, at: str, variables: Sequence[Var]) -> dict[Var, str]:
    """The steps of nested loops, from the number of an iteration."""
    positions = {}
    for var in reversed(variables[1:]):
        extent = e.size(var.extent)
        positions[var] = e.let("I", f"(U){at} % (U){extent}")
        at = e.let("I", f"(U){at} / (U){extent}")
    return positions | dict.fromkeys(variables[:1], at)
