"""Emits the loop IR's expressions and indices inside one kernel, on scalars or on vectors."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ....compiler.ir import expr
from ....compiler.ir.expr import Apply, Checked, Expr, Guard, Number, Position, Read, Reduction
from ....compiler.ir.index import Atom, Division, Index, Loaded, Quotient, Var
from ....compiler.ir.loops import Buffer, Kind
from ....compiler.target import Target
from ....framework.types import dims
from ....framework.types.dims import Dim, Size
from ....framework.types.dtypes import INT64, is_half
from ..runtime.driver import FAILED
from . import arithmetic, halves
from .functions.expansions import expansion_of, needs_library
from .llvm import Function, Value, constant, element_of, stored_element, vector


@dataclass(frozen=True)
class Lanes:
    """The loop that runs as a vector. Its variable stands for the first lane."""

    var: Var | None = None
    count: int = 1
    mask: Value | None = None


class Emitter:
    """Builds `kernel(slots, arguments, chunk, scratch)`.

    `arguments` lists the slots that hold its addresses and sizes, so the text names no buffer or
    dim, and kernels that are alike are one piece of code.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.f = Function("kernel", ["ptr", "ptr", "i64", "ptr"])
        self._slots, self._table, self.chunk, self._scratch = self.f.parameters
        self.arguments: dict[Hashable, Value] = {}
        self.addresses: dict[Buffer, Value] = {}  # of buffers that the kernel places by itself
        self.written: dict[Buffer, None] = {}  # by `store`, in order
        self.lanes = Lanes()
        self._known: ChainMap[Hashable, Value] = ChainMap()
        self._bound: frozenset[Var] = frozenset()

    def argument(self, key: Hashable, element: str = "i64") -> Value:
        if key not in self.arguments:
            with self.f.at_entry():
                slot = self.f.word(self._table, len(self.arguments))
                if isinstance(key, Buffer) and key.kind is Kind.SCRATCH:
                    value = self.f.offset(self._scratch, "i8", self.f.word(self._slots, slot))
                else:
                    value = self.f.word(self._slots, slot, element)
            self.arguments[key] = value
        return self.arguments[key]

    def size(self, size: Size) -> Value:
        return self.argument(size) if isinstance(size, Dim) else constant(size)

    def limit(self, size: Size) -> Value | int:
        return self.argument(size) if isinstance(size, Dim) else size

    @contextmanager
    def scope(
        self, values: Mapping[Any, Value] | None = None, lanes: Lanes | None = None
    ) -> Iterator[None]:
        """Give values to variables or expressions. What is computed meanwhile is forgotten."""
        before = self._known, self._bound, self.lanes
        self._known = self._known.new_child(dict((values or {}).items()))
        self._bound, self.lanes = self._bound.union(values or ()), lanes or self.lanes
        yield
        self._known, self._bound, self.lanes = before

    def hoist(self, roots: Iterable[Expr], indices: Iterable[Index] = ()) -> None:
        """Before a loop, compute all that does not depend on it."""
        seen: set[tuple[Expr, bool]] = set()
        stack = [(x, False) for x in roots]
        self._hoist_divisions(indices)
        while stack:
            x, guarded = stack.pop()
            if (x, guarded) in seen:
                continue
            seen.add((x, guarded))
            if x.variables <= self._bound and not guarded:
                self.value(x)
            else:
                self._hoist_divisions(x.indices)
                stack += [(child, guarded or isinstance(x, Guard)) for child in x.children]

    def _hoist_divisions(self, indices: Iterable[Index]) -> None:
        for atom in (atom for index in indices for atom in index.atoms()):
            divides = isinstance(atom, Division) and atom.variables <= self._bound
            if divides and not expr.loaded_values([Index({atom: 1})]):
                self._atom(atom)

    # Indices

    def _varies(self, x: Expr | Index | Atom) -> bool:
        return self.lanes.count > 1 and self.lanes.var in x.variables

    def first_lane(self, index: Index) -> Value:
        """A scalar: the index, in which the vector's variable may appear only as a plain term."""
        total = self.size(index.offset)
        # Terms that move slowest come first, so that LLVM can take their sum out of the loop.
        terms = sorted(index.terms.items(), key=lambda term: self.lanes.var in term[0].variables)
        for atom, scale in terms:
            total = self.f.add(total, self.f.mul(self._atom(atom), self.limit(scale)))
        return total

    def index(self, index: Index) -> Value:
        """A scalar if it is the same in all lanes, else a vector."""
        if not self._varies(index):
            return self.first_lane(index)
        f, count = self.f, self.lanes.count
        moving = index.part(self._varies)
        total = f.splat(self.first_lane(index - moving), count)
        for atom, scale in moving.terms.items():
            value = f.splat(self._atom(atom), count)
            if atom is self.lanes.var:
                value = f.add(value, vector(range(count), "i64"))
            if scale != 1:
                value = f.mul(value, f.splat(self.size(scale), count))
            total = f.add(total, value)
        return total

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Loaded):
            return self.value(atom.value)
        if isinstance(atom, Var):
            return constant(0) if atom.extent == 1 else self._known[atom]
        if atom not in self._known:
            dividend = self.index(atom.dividend)
            # A size of 0 means that no loop runs, but a division hoisted out of one still does.
            divisor = self.f.splat(self.size(dims.maximum(atom.divisor, 1)), dividend.lanes)
            divides = isinstance(atom, Quotient)
            if atom.dividend.at_least(0):
                found = self.f.binary("udiv" if divides else "urem", dividend, divisor)
            else:
                name = "floor_divide" if divides else "remainder"
                found = arithmetic.apply(self.f, name, INT64, [dividend, divisor])
            self._known[atom] = found
        return self._known[atom]

    def not_negative(self, index: Index) -> Value:
        """Whether an index is at least 0. Neighbouring lanes are compared in 32 bits."""
        f, count, stride = self.f, self.lanes.count, self._stride(index)
        if stride not in (1, -1):
            return f.compare("sge", self.index(index), 0)
        first = f.max(f.min(self.first_lane(index), count), constant(-count))
        steps = vector([-lane if stride == 1 else lane for lane in range(count)])
        return f.compare("sge", f.splat(f.convert("trunc", first, "i32"), count), steps)

    # Memory

    def address(self, buffer: Buffer, offset: Value) -> Value:
        start = self.addresses.get(buffer) or self.argument(buffer, "ptr")
        return self.f.offset(start, stored_element(buffer.dtype), offset)

    def _stride(self, index: Index) -> Size | None:
        return index.stride(self.lanes.var) if self.lanes.var and self._varies(index) else 0

    def _start(self, buffer: Buffer, index: Index) -> Value:
        """The first lane's address if the others follow it or equal it, and else all of theirs."""
        adjacent = self._stride(index) in (0, 1)
        return self.address(buffer, self.first_lane(index) if adjacent else self.index(index))

    def load(self, buffer: Buffer, index: Index) -> Value:
        f, count, mask, stride = self.f, self.lanes.count, self.lanes.mask, self._stride(index)
        element, alignment = stored_element(buffer.dtype), buffer.dtype.itemsize
        if stride == 0 or (stride == 1 and not mask):
            loaded = f.load(self._start(buffer, index), element, count if stride else 1, alignment)
        elif stride == 2 and not mask:  # The two loads overlap, to end at the last lane's element.
            start = self.address(buffer, self.first_lane(index))
            low, high = (
                f.load(f.offset(start, element, n), element, count, alignment)
                for n in (0, count - 1)
            )
            loaded = f.shuffle(low, high, [at + (at >= count) for at in range(0, 2 * count, 2)])
        elif mask:
            how, zeros = "load" if stride == 1 else "gather", constant(0, element, count)
            loaded = arithmetic.masked(f, how, self._start(buffer, index), mask, zeros, like=zeros)
        else:
            addresses = self._lane_addresses(buffer, index)
            loaded = f.pack([f.load(address, element, 1, alignment) for address in addresses])
        return f.compare("ne", loaded, 0) if buffer.dtype.kind == "b" else loaded

    def store(self, buffer: Buffer, index: Index, value: Value) -> None:
        f, mask, stride = self.f, self.lanes.mask, self._stride(index)
        alignment, self.written[buffer] = buffer.dtype.itemsize, None
        value = f.convert("zext", value, "i8") if buffer.dtype.kind == "b" else value
        value = f.splat(value, self.lanes.count) if stride != 0 else value
        if stride == 0 or (stride == 1 and not mask):
            # LLVM would turn `x = where(c, x, y)` into a masked store, which can be very slow.
            is_update = expr.read(buffer, [index]) in self._known
            f.store(value, self._start(buffer, index), alignment, volatile=is_update)
        elif mask:
            how = "store" if stride == 1 else "scatter"
            arithmetic.masked(f, how, value, self._start(buffer, index), mask, like=value)
        else:
            for lane, address in enumerate(self._lane_addresses(buffer, index)):
                f.store(f.extract(value, lane), address, alignment)

    def _lane_addresses(self, buffer: Buffer, index: Index) -> list[Value]:
        lanes, stride = range(self.lanes.count), self._stride(index)
        if stride is None:
            offsets = self.index(index)
            return [self.address(buffer, self.f.extract(offsets, lane)) for lane in lanes]
        start, element = self.address(buffer, self.first_lane(index)), stored_element(buffer.dtype)
        return [
            self.f.offset(start, element, self.f.mul(self.size(stride), lane)) for lane in lanes
        ]

    # Expressions

    def value(self, x: Expr) -> Value:
        """A scalar if it is the same in all lanes, else a vector."""
        if (found := self._known.get(x)) is None:
            found = self._known[x] = self._compute(x)
        return found

    def _widened(self, x: Expr, like: Expr) -> Value:
        return self.f.splat(self.value(x), self.lanes.count if self._varies(like) else 1)

    def _compute(self, x: Expr) -> Value:
        match x:
            case Number() if is_half(x.dtype):
                return halves.number(x.value, x.dtype)
            case Apply(function="cast") if is_half(x.dtype):
                return halves.narrow(self.f, self.target, self.value(x.operands[0]), x.dtype)
            case Apply(function="cast", arguments=[half]) if is_half(half.dtype):
                return halves.widen(self.f, self.target, self.value(half), half.dtype)
            case Number():
                return constant(x.value, element_of(x.dtype))
            case Position():
                return self.index(x.index)
            case Read():
                return self.load(x.source, x.at[0])
            case Apply(function="cast", arguments=[source]):
                return arithmetic.cast(self.f, self.value(source), source.dtype, x.dtype)
            case Apply(function="bitcast"):
                return self.f.convert("bitcast", self.value(x.operands[0]), element_of(x.dtype))
            case Apply():
                if expansion := expansion_of(x):
                    return self._expanded(x, expansion)
                operands = [self._widened(operand, x) for operand in x.operands]
                return arithmetic.apply(self.f, x.function, x.operands[-1].dtype, operands)
            case Guard():
                return self._guard(x)
            case Reduction():
                return self._reduction(x)
        assert isinstance(x, Checked)
        return self._checked(x)

    def _expanded(self, x: Apply, expansion: Expr) -> Value:
        f, found = self.f, self._widened(expansion, x)
        if (condition := needs_library(x)) is None:
            return found
        result, is_beyond = f.cell(found), self._widened(condition, x)
        operands = [self._widened(operand, x) for operand in x.operands]
        with f.when(f.any(is_beyond)):
            result.set(
                f.select(is_beyond, arithmetic.apply(f, x.function, x.dtype, operands), found)
            )
        return result.get()

    def _guard(self, x: Guard) -> Value:
        f, otherwise = self.f, self._widened(x.otherwise, x)
        uniform, mask = constant(1, "i1"), self.lanes.mask
        for test in map(self.not_negative, x.conditions):
            if test.lanes == 1:
                uniform = f.binary("and", uniform, test)
            else:
                mask = f.binary("and", mask, test) if mask else test
        result = f.cell(otherwise)
        if mask is None or mask is self.lanes.mask:
            with f.when(uniform), self.scope():
                result.set(self._widened(x.value, x))
            return result.get()
        # With no lane left, even an index that is the same in all lanes may be out of range.
        is_needed = f.binary("and", uniform, f.any(mask))
        with f.when(is_needed), self.scope(lanes=replace(self.lanes, mask=mask)):
            result.set(f.select(mask, self._widened(x.value, x), otherwise))
        return result.get()

    def _reduction(self, x: Reduction) -> Value:
        total = self.f.cell(self._widened(expr.neutral(x.combiner, x.dtype), x))
        self.hoist([x.value])
        with self.f.loop(0, self.limit(x.var.extent)) as step, self.scope({x.var: step}):
            operands = [total.get(), self._widened(x.value, x)]
            total.set(arithmetic.apply(self.f, x.combiner, x.dtype, operands))
        return total.get()

    def _checked(self, x: Checked) -> Value:
        f, valid = self.f, self._widened(x.valid, x)
        invalid = f.binary("xor", valid, 1)
        if self.lanes.mask and invalid.lanes > 1:
            invalid = f.binary("and", invalid, self.lanes.mask)
        with f.when(f.any(invalid)):
            f.store(constant(1), f.offset(self._slots, "i64", FAILED), 8)
        return f.select(valid, self._widened(x.value, x), 0)
