"""Writes the loop IR's expressions and indices inside one CUDA kernel."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from ....compiler.ir import expr
from ....compiler.ir.expr import Apply, Checked, Expr, Guard, Number, Position, Read, Reduction
from ....compiler.ir.index import Atom, Index, Loaded, Quotient, Var
from ....compiler.ir.loops import Buffer, Kind
from ....framework.lowering import Combiner
from ....framework.types import dims
from ....framework.types.dims import Dim, Size
from ....framework.types.dtypes import INT64, DType
from . import scalars
from .scalars import stored_type, type_of

WARP = 32
FAILED = Buffer("failed", INT64, 1, Kind.KEY)  # 0 until a check of this run fails
LARGEST_NARROW = 2**30  # Below this, an index and one more step of its loop fit in 32 bits.


@dataclass(frozen=True)
class Source:
    """A kernel. Its text names no buffer or dim, so kernels that are alike are one piece of code.

    Each parameter has 8 bytes: a buffer's address, or a size.
    """

    parameters: str
    body: str
    arguments: tuple[Buffer | Size, ...]
    written: frozenset[Buffer]
    blocks: Size
    threads: int
    magnitudes: frozenset[Size]  # what its indices must be able to hold

    def text(self, wide: bool) -> str:
        """The definition of KERNEL, with indices `I` of 64 bits if `wide`, and else of 32."""
        signed, unsigned = ("i64", "u64") if wide else ("int", "unsigned")
        return (
            f'extern "C" __global__ void __launch_bounds__({self.threads})\n'
            f"KERNEL({self.parameters}) {{\n"
            f"  typedef {signed} I;\n  typedef {unsigned} U;\n{self.body}\n}}\n"
        )


class Emitter:
    def __init__(self) -> None:
        self.local: dict[Buffer, str] = {}  # scratch, which the kernel declares by itself
        self.written: set[Buffer] = set()
        self.shares_reductions = False  # A warp works on one element, and spreads its reductions.
        self._lines: list[str] = []
        self._depth = 1
        self._arguments: dict[Buffer | Dim, str] = {}
        self._magnitudes: set[Size] = set()
        self._known: ChainMap[Hashable, str] = ChainMap()
        self._numbers = itertools.count()

    def finish(self, blocks: Size, threads: int, communicates: bool) -> Source:
        """If threads read what others wrote, the compiler must not take a buffer for their own."""

        def parameter(key: Buffer | Dim, name: str) -> str:
            if not isinstance(key, Buffer):
                return f"i64 {name}"
            if key not in self.written:
                return f"const {stored_type(key.dtype)}* __restrict__ {name}"
            return f"{stored_type(key.dtype)}* {'' if communicates else '__restrict__ '}{name}"

        return Source(
            ", ".join(itertools.starmap(parameter, self._arguments.items())),
            "\n".join(self._lines),
            tuple(self._arguments),
            frozenset(self.written.difference(self.local)),
            blocks,
            threads,
            frozenset(self._magnitudes),
        )

    # Statements

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def fresh(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def let(self, type_name: str, value: str) -> str:
        self.line(f"{type_name} {(name := self.fresh())} = {value};")
        return name

    def know(self, values: Mapping[Var, str] | Mapping[Read, str]) -> None:
        self._known.update(values.items())

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        """Braces. What is computed inside them is forgotten at their end."""
        self.line(f"{header} {{".lstrip())
        self._depth, self._known = self._depth + 1, self._known.new_child()
        yield
        self._depth, self._known = self._depth - 1, self._known.parents
        self.line("}")

    @contextmanager
    def loop(self, start: str, stop: str, step: str = "1") -> Iterator[str]:
        at = self.fresh("at")  # Not "i", since `i64` is a type.
        with self.block(f"for (I {at} = {start}; {at} < {stop}; {at} += {step})"):
            yield at

    @contextmanager
    def over(self, var: Var) -> Iterator[None]:
        with self.loop("0", self.size(var.extent)) as at:
            self.know({var: at})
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
            self._known[atom] = self.let("I", found)
        return self._known[atom]

    # Memory

    def element(self, buffer: Buffer, index: Index, writes: bool = False) -> str:
        self.written.update([buffer] * writes)
        self._magnitudes.add(buffer.size)
        if (name := self.local.get(buffer)) is None:
            name = self._arguments.setdefault(buffer, f"b{len(self._arguments)}")
        return f"{name}[{self.index(index)}]"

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
                found = self.element(x.source, x.at[0])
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
                self.line(f"if (!{valid}) {self.failure_flag(writes=True)} = 1;")
                found = f"{valid} ? {self.value(x.value)} : {zero}"
        return self.let(type_of(x.dtype), found)

    def _guard(self, x: Guard) -> str:
        result = self.let(type_of(x.dtype), self.value(x.otherwise))
        tests = " && ".join(f"{self._unbounded(condition)} >= 0" for condition in x.conditions)
        with self.block(f"if ({tests})"):
            self.line(f"{result} = {self.value(x.value)};")
        return result

    def _reduction(self, x: Reduction) -> str:
        shared, self.shares_reductions = self.shares_reductions, False
        total = self.start(x.combiner, x.dtype)
        first, step = (f"threadIdx.x % {WARP}", str(WARP)) if shared else ("0", "1")
        with self.loop(first, self.size(x.var.extent), step) as at:
            self.know({x.var: at})
            self.line(f"{total} = op_{x.combiner}({total}, {self.value(x.value)});")
        self.shares_reductions = shared
        return self.across(WARP, x.combiner, x.dtype, total) if shared else total

    def start(self, combiner: Combiner, dtype: DType) -> str:
        """A new variable for a running result."""
        return self.let(type_of(dtype), self.value(expr.neutral(combiner, dtype)))

    def across(self, team: int, combiner: Combiner, dtype: DType, x: str) -> str:
        """`x` combined over a team of threads, all of which must get here."""
        if team == 1:
            return x
        name = type_of(dtype)
        combine = f"[]({name} x, {name} y) {{ return op_{combiner}(x, y); }}"
        return self.let(name, f"across<{team}>({x}, {combine})")
