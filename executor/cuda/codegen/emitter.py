"""Writes the loop IR's expressions and indices inside one CUDA kernel.

A thread may take several neighbouring elements at once, so that it can load them in one access.
They are its *lanes*. A value that differs between them is an array, whose name reads `v[k]`, and
each statement on it is an unrolled loop over `k`.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ....compiler.ir import expr
from ....compiler.ir.expr import Apply, Checked, Expr, Guard, Number, Position, Read, Reduction
from ....compiler.ir.index import Atom, Index, Loaded, Quotient, Var
from ....compiler.ir.loops import Buffer, Kind
from ....compiler.ir.sizes import typical
from ....framework.lowering import Combiner
from ....framework.types import dims
from ....framework.types.dims import Dim, Size, ceil_divide, exact_quotient
from ....framework.types.dtypes import INT64, DType
from . import scalars
from .scalars import stored_type, type_of

WARP = 32
FAILED = Buffer("failed", INT64, 1, Kind.KEY)  # 0 until a check of this run fails
LARGEST_NARROW = 2**30  # Below this, an index and one more step of its loop fit in 32 bits.
WIDEST_ACCESS, SECTOR = 16, 32  # in bytes. Memory is moved in whole sectors.


class Effort(NamedTuple):
    """What one thread does, one after another. A loop that may end early counts as one turn."""

    accesses: Size  # of elements in the device's memory
    scattered: Size = 0  # those of them that share no sector with the next thread's


@dataclass(frozen=True)
class Source:
    """A kernel. Its text names no buffer or dim, so kernels that are alike are one piece of code.

    Each parameter has 8 bytes: a buffer's address, or a size.
    """

    parameters: tuple[tuple[str, str], ...]  # the type and the name of each
    body: str
    arguments: tuple[Buffer | Size, ...]
    written: frozenset[Buffer]
    blocks: Size
    threads: int
    magnitudes: frozenset[Size]  # what its indices must be able to hold
    effort: Effort

    def text(self, wide: bool) -> str:
        """The definition of KERNEL, with indices `I` of 64 bits if `wide`, and else of 32."""
        signed, unsigned = ("i64", "u64") if wide else ("int", "unsigned")
        return (
            f'extern "C" __global__ void __launch_bounds__({self.threads})\n'
            f"KERNEL({', '.join(map(' '.join, self.parameters))}) {{\n"
            f"  typedef {signed} I;\n  typedef {unsigned} U;\n"
            f"  if (!earlier_kernels_have_ended()) return;\n{self.body}\n}}\n"
        )


class Lanes(NamedTuple):
    var: Var
    width: int


def is_packed(buffer: Buffer, index: Index, lanes: Lanes) -> bool:
    """Whether the lanes' elements lie side by side and aligned."""
    unit = min(lanes.width, WIDEST_ACCESS // buffer.dtype.itemsize)
    others = [index.offset, *(n for atom, n in index.terms.items() if atom is not lanes.var)]
    return index.stride(lanes.var) == 1 and all(exact_quotient(n, unit) is not None for n in others)


class Emitter:
    def __init__(self, gated: frozenset[Buffer] = frozenset()) -> None:
        self.gated = gated  # what must not be written once a check has failed
        self.local: dict[Buffer, str] = {}  # scratch, which the kernel declares by itself
        self.held: dict[Buffer, str] = {}  # buffers whose elements each thread has in registers
        self.written: set[Buffer] = set()
        self.shares_reductions = False  # A warp works on one element, and spreads its reductions.
        self.lanes: Lanes | None = None
        self.across_threads: Var | None = None  # the loop whose steps neighbouring threads take
        self._lines: list[str] = []
        self._depth = 1
        self._arguments: dict[Buffer | Dim, str] = {}
        self._magnitudes: set[Size] = set()
        self._known: ChainMap[Hashable, str] = ChainMap()
        self._numbers = itertools.count()
        self._turns: Size = 1  # of the loops that are open
        self._effort = Effort(0)

    def finish(self, blocks: Size, threads: int, communicates: bool) -> Source:
        """If threads read what others wrote, the compiler must not take a buffer for their own."""

        def declared(key: Buffer | Dim) -> str:
            if not isinstance(key, Buffer):
                return "i64"
            if key not in self.written:
                return f"const {stored_type(key.dtype)}* __restrict__"
            return f"{stored_type(key.dtype)}*{'' if communicates else ' __restrict__'}"

        return Source(
            tuple((declared(key), name) for key, name in self._arguments.items()),
            "\n".join(self._lines),
            tuple(self._arguments),
            frozenset(self.written.difference(self.local)),
            blocks,
            threads,
            frozenset(self._magnitudes),
            self._effort,
        )

    # Statements

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def each(self, statement: str, varies: bool = True) -> None:
        """A statement for each lane."""
        self.line(f"LANES({self.lanes.width}) {statement}" if self.lanes and varies else statement)

    def fresh(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def let(self, type_name: str, value: str, varies: bool = False) -> str:
        name = self.fresh()
        if not (self.lanes and varies):
            self.line(f"{type_name} {name} = {value};")
            return name
        count = self.lanes.width
        self.line(f"{type_name} {name}[{count}]; LANES({count}) {name}[k] = {value};")
        return f"{name}[k]"

    def varies(self, x: Expr | Index | Atom) -> bool:
        return self.lanes is not None and self.lanes.var in x.variables

    def know(self, values: Mapping[Var, str] | Mapping[Read, str]) -> None:
        self._known.update(values.items())

    @contextmanager
    def block(self, header: str = "", turns: Size = 1, end: str = "") -> Iterator[None]:
        """Braces. What is computed inside them is forgotten at their end."""
        self.line(f"{header} {{".lstrip())
        before = self._depth, self._known, self._turns, self.lanes, self.across_threads
        self._depth, self._known = self._depth + 1, self._known.new_child()
        self._turns = self._turns * turns
        yield
        self._depth, self._known, self._turns, self.lanes, self.across_threads = before
        self.line(f"}}{end}")

    @contextmanager
    def loop(
        self, start: str, stop: str, step: str, turns: Size, unrolled: int = 0
    ) -> Iterator[str]:
        at = self.fresh("at")  # Not "i", since `i64` is a type.
        if unrolled:
            self.line(f"#pragma unroll {unrolled}")
        with self.block(f"for (I {at} = {start}; {at} < {stop}; {at} += {step})", turns):
            yield at

    @contextmanager
    def over(self, var: Var) -> Iterator[None]:
        with self.loop("0", self.size(var.extent), "1", var.extent) as at:
            self.know({var: at})
            yield

    @contextmanager
    def _lane_by_lane(self, header: str = "") -> Iterator[None]:
        assert self.lanes
        with self.block(f"{header}LANES({self.lanes.width})", 0 if header else self.lanes.width):
            self.lanes = None
            yield

    # Indices

    def size(self, size: Size, type_name: str = "I") -> str:
        self._magnitudes.add(size)
        if isinstance(size, Dim):
            return f"({type_name}){self._arguments.setdefault(size, f'n{len(self._arguments)}')}"
        return str(size) if abs(size) < LARGEST_NARROW else scalars.literal(size, INT64)

    def index(self, index: Index, type_name: str = "I") -> str:
        terms = []
        for atom, scale in index.terms.items():
            value = self._atom(atom)
            if type_name != "I" or isinstance(atom, Loaded):
                value = f"({type_name}){value}"
            terms.append(value if scale == 1 else f"{value} * {self.size(scale, type_name)}")
        if index.offset != 0 or not terms:
            terms.append(self.size(index.offset, type_name))
        return " + ".join(terms)

    def _unbounded(self, index: Index) -> str:
        """An index that is no address, so that no buffer's size bounds it."""
        self._magnitudes.update(LARGEST_NARROW if x is None else x for x in index.bounds)
        return self.index(index)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Loaded):
            return self.value(atom.value)
        if isinstance(atom, Var):
            return "(I)0" if atom.extent == 1 else self._known[atom]
        if atom not in self._known:
            x, y = self._unbounded(atom.dividend), self.size(dims.maximum(atom.divisor, 1))
            divides = isinstance(atom, Quotient)
            if atom.dividend.at_least(0):
                found = f"(U)({x}) {'/' if divides else '%'} (U){y}"
            else:
                found = f"op_{'floor_divide' if divides else 'remainder'}<I>({x}, {y})"
            self._known[atom] = self.let("I", found, self.varies(atom))
        return self._known[atom]

    # Memory

    def element(self, buffer: Buffer, index: Index, writes: bool = False) -> str:
        self.written.update([buffer] * writes)
        self._magnitudes.add(buffer.size)
        if (name := self.local.get(buffer)) is None:
            name = self._arguments.setdefault(buffer, f"b{len(self._arguments)}")
            self._count_access(buffer, index)
        return f"{name}[{self.index(index)}]"

    def _count_access(self, buffer: Buffer, index: Index) -> None:
        lanes = self.lanes.width if self.lanes and self.varies(index) else 1
        step = self.across_threads and index.stride(self.across_threads)
        apart = step and abs(typical(step)) * buffer.dtype.itemsize >= SECTOR
        if apart and self.lanes and is_packed(buffer, index, self.lanes):
            apart = lanes * buffer.dtype.itemsize < WIDEST_ACCESS
        count, (accesses, scattered) = self._turns * lanes, self._effort
        self._effort = Effort(accesses + count, scattered + (count if apart else 0))

    def pack(self, buffer: Buffer, index: Index, writes: bool = False) -> tuple[str, str]:
        """The type of the lanes' elements together, and their place when `k` is 0."""
        assert self.lanes
        kind = f"Pack<{stored_type(buffer.dtype)}, {self.lanes.width}>"
        return kind, f"*({'' if writes else 'const '}{kind}*)&{self.element(buffer, index, writes)}"

    def failure_flag(self, writes: bool = False) -> str:
        return self.element(FAILED, Index({}), writes)

    # Expressions

    def value(self, x: Expr) -> str:
        if x not in self._known:
            self._known[x] = self._compute(x)
        return self._known[x]

    def _compute(self, x: Expr) -> str:
        match x:
            case Number():
                return scalars.literal(x.value, x.dtype)
            case Position():
                found = self.index(x.index, "i64")
            case Read():
                found = self._read(x)
            case Apply(function="cast"):
                found = scalars.cast(self.value(x.operands[0]), x.operands[0].dtype, x.dtype)
            case Apply(function="bitcast"):
                found = f"{scalars.BITCASTS[type_of(x.dtype)]}({self.value(x.operands[0])})"
            case Apply():
                operands = [self.value(operand) for operand in x.operands]
                found = scalars.apply(x.function, x.operands[-1].dtype, operands)
            case Guard():
                return self._guard(x)
            case Reduction():
                return self._reduction(x)
            case _:
                assert isinstance(x, Checked)
                valid, zero = self.value(x.valid), scalars.literal(0, x.dtype)
                self.each(f"if (!{valid}) {self.failure_flag(writes=True)} = 1;", self.varies(x))
                found = f"{valid} ? {self.value(x.value)} : {zero}"
        return self.let(type_of(x.dtype), found, self.varies(x))

    def _loads_pack(self, x: Expr) -> bool:
        lanes = self.lanes
        return bool(lanes and isinstance(x, Read) and is_packed(x.source, x.at[0], lanes))

    def _read(self, x: Read) -> str:
        if x.source in self.held:
            return self.held[x.source]
        if not self._loads_pack(x):
            return self.element(x.source, x.at[0])
        (kind, place), name = self.pack(x.source, x.at[0]), self.fresh()
        self.line(f"{kind} {name}; LANES(1) {name} = {place};")
        return f"{name}.at[k]"

    def _guard(self, x: Guard) -> str:
        varies = self.varies(x)
        result = self.let(type_of(x.dtype), self.value(x.otherwise), varies)
        tests = " && ".join(f"{self._unbounded(condition)} >= 0" for condition in x.conditions)

        def assign_if(holds: str) -> None:
            with self.block(f"if ({holds})"):
                self.each(f"{result} = {self.value(x.value)};", varies)

        if not any(map(self.varies, x.conditions)):
            assign_if(tests)
            return result
        if has_packs := any(map(self._loads_pack, expr.walk([x.value]))):
            everywhere = self.let("bool", "true")  # as for all but the lanes at an edge
            self.each(f"{everywhere} &= {tests};")
            assign_if(everywhere)
        with self._lane_by_lane("else " * has_packs):
            assign_if(tests)
        return result

    def _reduction(self, x: Reduction) -> str:
        assert not (x.proceeds and (self.varies(x.proceeds) or self.shares_reductions))
        shared, self.shares_reductions = self.shares_reductions, False
        varies, step = self.varies(x), WARP if shared else 1
        total = self.start(x.combiner, x.dtype, varies)
        first, stop = f"threadIdx.x % {WARP}" if shared else "0", self.size(x.var.extent)
        turns = 1 if x.proceeds else ceil_divide(x.var.extent, step)
        is_flat = not any(isinstance(inner, Reduction) for inner in expr.walk([x.value]))
        with self.loop(first, stop, str(step), turns, 8 if is_flat and not x.proceeds else 1) as at:
            self.know({x.var: at})
            self.across_threads = x.var if shared else self.across_threads
            if x.proceeds:
                self.line(f"if (!{self.value(x.proceeds)}) break;")
            self.each(f"{total} = op_{x.combiner}({total}, {self.value(x.value)});", varies)
        self.shares_reductions = shared
        if shared:
            self.each(f"{total} = {across(WARP, x.combiner, x.dtype, total)};", varies)
        return total

    def start(self, combiner: Combiner, dtype: DType, varies: bool = False) -> str:
        """A new variable for a running result."""
        return self.let(type_of(dtype), self.value(expr.neutral(combiner, dtype)), varies)


def combining(combiner: Combiner, dtype: DType) -> str:
    return f"[]({type_of(dtype)} x, {type_of(dtype)} y) {{ return op_{combiner}(x, y); }}"


def across(team: int, combiner: Combiner, dtype: DType, x: str) -> str:
    """`x` combined over a team of threads, all of which must get here."""
    return x if team == 1 else f"across<{team}>({x}, {combining(combiner, dtype)})"
