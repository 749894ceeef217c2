"""Writes a sweep as loops that a team of threads shares, so that its accesses coalesce."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ....compiler.ir.expr import Expr, Guard, Read, Reduction
from ....compiler.ir.index import Index, Var, count_of
from ....compiler.ir.loops import Buffer, Store, Sweep
from ....compiler.ir.sizes import typical
from ....framework.lowering import Combiner
from ....framework.types.dims import Size, exact_quotient, is_at_most
from ....framework.types.dtypes import FLOAT32, FLOAT64, DType
from .emitter import WARP, Emitter
from .scalars import stored_type, type_of

PACK = 4  # the elements of one wide access
LONGEST_FLOAT32_SUM = 256  # A thread that may add more terms than this adds them in float64.


@dataclass(frozen=True)
class Team:
    """The threads that share a sweep."""

    rank: str  # of this thread among them
    stride: str  # their number
    size: int  # their number if they can combine results, which a whole grid cannot, and else 1


@dataclass(frozen=True)
class Span:
    """The part of its one loop that a sweep runs through. It starts at a multiple of PACK."""

    start: str
    stop: str
    longest: Size


@dataclass(frozen=True)
class LoopSplit:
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


def packs(sweep: Sweep, fewest: int) -> bool:
    """Whether a thread should take PACK elements at once, if `fewest` threads must have work."""
    split = LoopSplit.of(sweep)
    if split.inner or not split.spread or typical(count_of(split.spread)) < PACK * fewest:
        return False
    last = split.spread[-1]
    return exact_quotient(last.extent, PACK) is not None and all(
        _is_packed(store.buffer, store.index, last)
        for store in sweep.stores
        if last in store.index.variables
    )


def _is_packed(buffer: Buffer, index: Index, var: Var) -> bool:
    """Whether PACK steps of `var`, from a multiple of that, lie side by side and aligned."""
    others = [buffer.size, index.offset, *(n for atom, n in index.terms.items() if atom is not var)]
    return index.stride(var) == 1 and all(exact_quotient(n, PACK) is not None for n in others)


def _certain_reads(roots: Sequence[Expr]) -> list[Read]:
    """The reads that every iteration makes, and so may make early."""
    seen: dict[Expr, None] = {}
    stack = list(roots)
    while stack:
        if (x := stack.pop()) not in seen:
            seen[x] = None
            stack += () if isinstance(x, (Guard, Reduction)) else x.children
    return [x for x in seen if isinstance(x, Read)]


class SweepWriter:
    """`owners` threads share each spread element of a scatter: each takes the targets it owns."""

    def __init__(
        self,
        e: Emitter,
        sweep: Sweep,
        team: Team,
        packed: bool,
        span: Span | None = None,
        owners: tuple[Expr, int] | None = None,
    ) -> None:
        self._e, self._sweep, self._team, self._packed = e, sweep, team, packed
        self._span, self._owners = span, owners
        self._split = LoopSplit.of(sweep)
        self._totals: dict[Store, tuple[str, DType]] = {}  # of stores that ignore the open loops

    def write(self, depth: int = 0) -> None:
        e, outer = self._e, self._split.outer[depth:]
        loops = (*outer, *self._split.spread)
        begun: list[tuple[Store, Combiner]] = [
            (store, store.combiner)
            for store in self._sweep.stores
            if store.combiner and store not in self._totals and not self._split.inner
            if loops and store.index.variables.isdisjoint(loops)
        ]
        for store, combiner in begun:
            dtype = self._running_dtype(store, loops)
            self._totals[store] = e.start(combiner, dtype), dtype
        if outer:
            with e.over(outer[0]):
                self.write(depth + 1)
        else:
            self._spread()
        for store, combiner in begun:
            total, dtype = self._totals.pop(store)
            total = e.across(self._team.size, combiner, dtype, total)
            with e.block(f"if ({self._team.rank} == 0)"):
                target = e.element(store.buffer, store.index, writes=True)
                self._assign(store, target, f"({type_of(store.buffer.dtype)}){total}")

    def _running_dtype(self, store: Store, loops: Sequence[Var]) -> DType:
        terms = self._span.longest if self._span else count_of(loops)
        brief = is_at_most(terms, LONGEST_FLOAT32_SUM * self._team.size)
        dtype = store.buffer.dtype
        return FLOAT64 if dtype == FLOAT32 and store.combiner == "add" and not brief else dtype

    def _spread(self) -> None:
        e, team, spread = self._e, self._team, self._split.spread
        owners = self._owners[1] if self._owners else 1
        span, scaled = self._span, f" * {PACK}" if self._packed else ""
        start = f"{span.start} + {team.rank}" if span else team.rank
        stop = span.stop if span else e.size(count_of(spread) * owners)
        with e.loop(start + scaled, stop, team.stride + scaled) as at:
            positions = {}
            for var in reversed(spread):
                if var is spread[0] and owners == 1:
                    positions[var] = at
                else:
                    extent = e.size(var.extent)
                    positions[var] = e.let("I", f"(U){at} % (U){extent}")
                    at = e.let("I", f"(U){at} / (U){extent}")
            e.know(positions)
            if self._packed:
                self._pack(spread[-1], positions[spread[-1]])
                return
            with ExitStack() as stack:
                for var in self._split.inner:
                    stack.enter_context(e.over(var))
                if self._owners:
                    e.line(f"if (({e.value(self._owners[0])} & {owners - 1}) != {at}) continue;")
                self._body({})

    def _pack(self, var: Var, first: str) -> None:
        """Loads and stores PACK elements at once, around an unrolled loop over them."""
        e, stores = self._e, self._sweep.stores

        def pack(buffer: Buffer, index: Index, writes: bool = False) -> str:
            kind = f"{'' if writes else 'const '}Pack<{stored_type(buffer.dtype)}>"
            return f"*({kind}*)&{e.element(buffer, index, writes)}"

        reads = _certain_reads([root for store in stores for root in store.roots])
        loads = {
            read: e.let("auto", pack(read.source, read.at[0]))
            for read in reads
            if _is_packed(read.source, read.at[0], var)
        }
        results = {
            store: e.let(
                f"Pack<{stored_type(store.buffer.dtype)}>",
                pack(store.buffer, store.index) if store.combiner and not store.starts else "{}",
            )
            for store in stores
            if store not in self._totals
        }
        e.line("#pragma unroll")
        with e.block(f"for (int k = 0; k < {PACK}; ++k)"):
            e.know({var: e.let("I", f"{first} + k")})
            e.know({x: e.let(type_of(x.dtype), f"{name}.at[k]") for x, name in loads.items()})
            self._body({store: f"{name}.at[k]" for store, name in results.items()})
        for store, name in results.items():
            e.line(f"{pack(store.buffer, store.index, writes=True)} = {name};")

    def _body(self, targets: dict[Store, str]) -> None:
        e, stores = self._e, self._sweep.stores
        values = [e.value(store.value) for store in stores]
        for store in stores:
            if store not in self._totals and store not in targets:
                targets[store] = e.element(store.buffer, store.index, writes=True)
        with ExitStack() as stack:
            if e.shares_reductions:  # The whole warp has read before one thread of it writes.
                e.line("__syncwarp();")
                stack.enter_context(e.block(f"if (threadIdx.x % {WARP} == 0)"))
            for store, value in zip(stores, values, strict=True):
                if store in self._totals:
                    total, dtype = self._totals[store]
                    e.line(f"{total} = op_{store.combiner}({total}, ({type_of(dtype)}){value});")
                else:
                    self._assign(store, targets[store], value)

    def _assign(self, store: Store, target: str, value: str) -> None:
        if store.combiner and not store.starts:
            value = f"op_{store.combiner}(({type_of(store.buffer.dtype)}){target}, {value})"
        self._e.line(f"{target} = {value};")
