"""Compiles a plan's sizes, its conditions on them and its arena into tables for `work_out`.

The first section follows from the feeds' dims. Each binding of a late dim has one more.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce

from .....compiler.ir.loops import Buffer, HostCall
from .....framework.types.dims import Dim, Factor, Size, symbol, symbols_of
from ....arena import LIMIT, arena_of
from ....execution import Condition
from ...runtime.driver import NEEDED_SCRATCH
from ...runtime.sizing import Operation, Section, Tiles
from ..assembler import Assembly, Formula
from ..products.contraction import CHUNK_WORK, MOST_COLUMNS, MOST_ROWS, STREAMED_BYTES, Tiling

_CALLS = {"floordiv": Operation.DIVIDE, "min": Operation.MINIMUM, "max": Operation.MAXIMUM}
_RELATIONS = {"==": Operation.REQUIRE_EQUAL, "<=": Operation.REQUIRE_AT_MOST}


class Sections:
    """It adds slots to the assembly, and first values for those that hold constants."""

    def __init__(
        self,
        assembly: Assembly,
        conditions: Sequence[Condition] = (),
        outputs: Sequence[Buffer] = (),
    ) -> None:
        """The `outputs` lie in an arena too, up to the end."""
        self._assembly, self._code = assembly, list[int]()
        self._known = ChainMap[Hashable, int]()  # the slot of each value that has been computed
        self.conditions = conditions
        self._lives = {x: life for x, life in assembly.lifetimes.items() if x in assembly.slots}
        self._lives |= dict.fromkeys(outputs, (0, len(assembly.steps)))
        self.derived = {k: assembly.slot(symbol(k)) for k in assembly.program.derived}
        items = [
            *((x, () if isinstance(x[1], int) else x[1].symbols) for x in assembly.formulas),
            *((x, symbols_of([x.size])) for x in self._lives),
            *((at, x.requirement.symbols) for at, x in enumerate(self.conditions)),
        ]
        late = {item: assembly.late_sources(symbols) for item, symbols in items}
        self.derived = {k: x for k, x in self.derived.items() if not assembly.late_sources([k])}
        self.buffers: dict[tuple[str, ...], list[Buffer]] = {}  # by the late dims that are bound
        self.by_bound: dict[tuple[str, ...], Section] = {}
        self.by_bound[()] = self._section((), [x for x, names in late.items() if not names])
        self.bound_at: dict[int, tuple[str, ...]] = {}  # after each step that binds one
        by_dim, bound, first = assembly.by_late_dim(late.items()), (), self._known
        for at, step in enumerate(assembly.steps):
            if isinstance(step, HostCall) and step.op.binds:
                bound = self.bound_at[at] = (*bound[: step.dims_kept], step.op.binds)
                own = [x for x in by_dim[step.op.binds] if late[x].issubset(bound)]
                self._known = first.new_child()
                self.by_bound[bound] = self._section(bound, own)

    def dim(self, name: str) -> int:
        """The slot in which a run puts the size of a named dim."""
        return self._assembly.reserve(name)

    def _section(self, bound: tuple[str, ...], items: Sequence[Formula | Buffer | int]) -> Section:
        self._code, tilings, results = [], [], []
        for number in (x for x in items if isinstance(x, int)):
            x = self.conditions[number].requirement
            self._code += _RELATIONS[x.relation], number, self._size(x.left), self._size(x.right)
        for slot, formula in (x for x in items if isinstance(x, tuple)):
            if isinstance(formula, Tiling):
                tilings.append(self._tiles(formula))
            else:
                results.append(self._set(slot, formula))
        buffers = self.buffers[bound] = [x for x in items if isinstance(x, Buffer)]
        sizes, offsets = list(map(self._bytes, buffers)), list(map(self._assembly.slot, buffers))
        arena = arena_of([self._lives[x] for x in buffers], sizes, offsets)
        return Section(self._code, results, tilings, arena)

    def _set(self, slot: int, size: Size) -> int:
        if slot == NEEDED_SCRATCH:  # All kernels share the scratch, so it fits the largest.
            self._code += Operation.MAXIMUM, slot, slot, self._size(size)
        elif (source := self._size(size)) != slot:
            self._code += Operation.MAXIMUM, slot, source, source
        return slot

    def _tiles(self, tiling: Tiling) -> Tiles:
        how, width = tiling.microkernel, tiling.panel_width
        results = ("height", "breadth", "down", "across", "chunks")
        return Tiles(
            *map(self._size, (*tiling.extents, tiling.depth)),
            *(self._assembly.reserve((tiling, name)) for name in results),
            strip=how.rows,
            panel=width,
            most_strips=MOST_ROWS // how.rows,
            most_panels=MOST_COLUMNS // width,
            block_bytes=tiling.block_bytes,
            streamed_bytes=STREAMED_BYTES * tiling.streams_b,
            step_bytes=width * how.words * how.word.itemsize,
            step_work=how.depth // how.neighbours,
            chunk_work=CHUNK_WORK,
        )

    def _bytes(self, buffer: Buffer) -> int:
        """A count is negative only in a branch that is not taken."""
        if isinstance(buffer.size, int):
            return self._size(max(buffer.size, 0) * buffer.dtype.itemsize)
        count = self._apply(Operation.MAXIMUM, self._size(buffer.size), self._size(0))
        return self._apply(Operation.MULTIPLY, count, self._size(buffer.dtype.itemsize))

    def _size(self, size: Size) -> int:
        if size not in self._known:
            self._known[size] = self._sum(size) if isinstance(size, Dim) else self._number(size)
        return self._known[size]

    def _number(self, value: int) -> int:
        slot = self._assembly.reserve(value)
        self._assembly.constants[slot] = max(min(value, LIMIT), -LIMIT)
        return slot

    def _sum(self, size: Dim) -> int:
        def term(monomial: Sequence[Factor], coefficient: int) -> int:
            scale = [self._size(coefficient)] if coefficient != 1 or not monomial else []
            return self._all(Operation.MULTIPLY, [*map(self._factor, monomial), *scale])

        return self._all(Operation.ADD, [term(*x) for x in size.terms])

    def _factor(self, factor: Factor) -> int:
        if not isinstance(factor, str):
            return self._apply(
                _CALLS[factor.function], self._size(factor.left), self._size(factor.right)
            )
        derived: Mapping[str, Size] = self._assembly.program.derived
        return self._size(derived[factor]) if factor in derived else self.dim(factor)

    def _all(self, operation: Operation, slots: Sequence[int]) -> int:
        return reduce(lambda x, y: self._apply(operation, x, y), slots)

    def _apply(self, operation: Operation, left: int, right: int) -> int:
        if (key := (operation, left, right)) not in self._known:
            self._known[key] = self._assembly.reserve(key)
            self._code += operation, self._known[key], left, right
        return self._known[key]
