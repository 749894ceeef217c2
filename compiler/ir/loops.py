"""The loop IR: what the compiler hands to a back end. It is a list of steps over flat buffers.

Four kinds of step are kernels, for which a back end generates code or calls a library:

- A `RowKernel` does elementwise work and reductions. Its outer loop goes over *rows*, which are
  independent of each other, so that threads can take them in *chunks* of several. For each row it
  runs one or more *sweeps*, which are inner loops around stores. A softmax is one such kernel: a
  sweep finds the row's maximum, a second sums the exponentials, and a third divides.
- A `Contraction` is a matrix product or a convolution. Its *epilogue* is elementwise work, such as
  a bias and an activation, that is done on each piece of the result while that is still in cache.
- A `Sort` orders each row of keys.
- A `ClaimedKernel` has loops that a claim of the target writes itself, as for attention.

A `HostCall` runs an op in Python, and a `Control` is a branch or a loop around more steps. Sizes
may contain named dims, so one program serves every batch size.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeAlias

from ...framework import OperatorWithKernel
from ...framework.lowering import Combiner
from ...framework.types.dims import Shape, Size, exact_quotient, is_at_most
from ...framework.types.dtypes import Array, DType
from ..microkernel import Microkernel
from .expr import Checked, Expr, Read, Rewriter, loaded_values, read, reads_of, walk
from .index import Index, Var, flatten

Origins: TypeAlias = tuple[OperatorWithKernel, ...]

TILE = 8  # the most elements along a side of a transposing copy's tile
CHUNK = Var(2**62)  # the number of the chunk of rows that a thread works on


class Kind(enum.Enum):
    """Where a buffer's memory comes from."""

    TEMPORARY = "temporary"  # the plan's arena
    SCRATCH = "scratch"  # the thread that runs a kernel; it holds one row or one tile
    INPUT = "input"
    OUTPUT = "output"
    STATE = "state"
    LITERAL = "literal"
    KEY = "key"  # the run's random key


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    size: Size  # in elements
    kind: Kind = Kind.TEMPORARY
    array: Array | None = None  # of a literal


@dataclass(frozen=True, eq=False)
class Store:
    """`buffer[index] = value`, or with a combiner, the two combined.

    If it `starts`, the element is taken to be neutral when the loops that `index` ignores begin.
    """

    buffer: Buffer
    index: Index
    value: Expr
    combiner: Combiner | None = None
    starts: bool = False
    when: Expr | None = None  # Where this is false, nothing is computed or stored.

    @property
    def roots(self) -> list[Expr]:
        return [self.value, *loaded_values([self.index]), *filter(None, [self.when])]

    @cached_property
    def reads(self) -> list[Read]:
        return reads_of(self.roots)

    @cached_property
    def indices(self) -> list[Index]:
        return [self.index, *(index for x in walk(self.roots) for index in x.indices)]

    @cached_property
    def can_fail(self) -> bool:
        return any(isinstance(x, Checked) for x in walk(self.roots))

    def rewritten(self, rewrite: Rewriter) -> Store:
        when = self.when and rewrite(self.when)
        return replace(self, index=rewrite.index(self.index), value=rewrite(self.value), when=when)


@dataclass(frozen=True, eq=False)
class Sweep:
    """Nested loops around stores. An iteration computes all their values, and then stores them."""

    variables: tuple[Var, ...]  # outermost first
    stores: tuple[Store, ...]
    ordered: frozenset[Var] = frozenset()  # the loops whose iterations cannot run side by side
    # A copy whose source is contiguous along the first of two loops, and its target along the last.
    tiled: bool = False

    def rewritten(self, rewrite: Rewriter) -> Sweep:
        return replace(self, stores=tuple(store.rewritten(rewrite) for store in self.stores))

    def moved(self, places: Mapping[Buffer, tuple[Buffer, Index]]) -> Sweep:
        """The sweep with some buffers replaced, each by another and a shift of its indices."""

        def move(buffer: Buffer, at: Sequence[Index]) -> Read:
            new, shift = places.get(buffer, (buffer, None))
            return read(new, at if shift is None else [at[0] + shift])

        stores = self.rewritten(Rewriter({}, move if places else None)).stores
        targets = ((store, move(store.buffer, [store.index])) for store in stores)
        moved = (replace(store, buffer=x.source, index=x.at[0]) for store, x in targets)
        return replace(self, stores=tuple(moved))


def _buffers_of(stores: Iterable[Store]) -> Iterator[Buffer]:
    for store in stores:
        yield store.buffer
        yield from (x.source for x in store.reads)


@dataclass(frozen=True, eq=False)
class RowKernel:
    """Each chunk of rows runs `prologue`, and then `sweeps` for one row after another.

    Chunks may run side by side. A lone sweep that lists `row` among its own variables runs once for
    the whole chunk.
    """

    row: Var
    rows_per_chunk: Size
    chunks: Size
    prologue: tuple[Sweep, ...]
    sweeps: tuple[Sweep, ...]
    origins: Origins
    by_columns: bool = False  # Nothing ties a row's elements together, so chunks may be cut across.

    def buffers(self) -> Iterator[Buffer]:
        return _buffers_of(x for sweep in (*self.prologue, *self.sweeps) for x in sweep.stores)


@dataclass(frozen=True, eq=False)
class Contraction:
    """For each batch, row and column, the sum of `a * b` over `inner`, handed to `epilogue`.

    `a` is read in place, at an index whose terms each depend on one of the variables. `b` lies in
    panels of `panel_width` columns, at `b_start + panel * panel_stride + inner * inner_stride`.
    `inner` counts the steps of the `microkernel`, and `a` is the first element of a step.
    The sum is cut into parts of `inner_per_part`, and `epilogue` reads a part's sum from `total`.
    """

    part: Var
    batch: Var
    row: Var
    column: Var
    inner: Var
    inner_per_part: Size
    a: Read
    b: Buffer
    b_start: Index
    panel_width: int
    panel_stride: Size
    inner_stride: Size
    total: Buffer
    epilogue: tuple[Store, ...]
    origins: Origins
    microkernel: Microkernel
    scales: Buffer | None = None  # One for each column and step. They lie as the words of `b` do.
    b_rows: Buffer | None = None  # A matrix that has b's columns as its rows, if b is its copy.
    streams_b: bool = False  # No kernel of the run has just made it, so it comes from far memory.
    activation: str = ""  # that a library applies to what the epilogue stores

    @property
    def length(self) -> Size:
        """How many products each sum has."""
        return self.inner.extent * self.microkernel.depth

    def buffers(self) -> Iterator[Buffer]:
        yield from filter(None, [self.b, self.scales])
        yield from (x.source for x in reads_of([self.a, *loaded_values([self.b_start])]))
        yield from _buffers_of(self.epilogue)


@dataclass(frozen=True, eq=False)
class Sort:
    """Writes to `order` the stable order of each row of the int64 `keys`."""

    keys: Buffer
    order: Buffer
    rows: Size
    length: Size
    origins: Origins

    def buffers(self) -> Iterator[Buffer]:
        yield from (self.keys, self.order)


class Template(Protocol):
    """The loops of a claimed kernel. Only the back end that has the claim can emit them."""

    name: ClassVar[str]

    @property
    def extents(self) -> Shape:
        """The sizes to show in a listing."""
        ...

    @property
    def operations(self) -> Size: ...

    def emit(self, emitter: Any, kernel: ClaimedKernel) -> Any:
        """Both the emitter and what this gives are of the back end's own kind."""
        ...


@dataclass(frozen=True)
class Strided:
    """How a library wants an operand to lie in memory: densely in `order`, the slowest loop first.

    With a `multiple`, any other start and steps will do that are multiples of it, but for the last.
    """

    order: tuple[Var, ...]
    multiple: int = 0

    def fits(self, x: Expr) -> bool:
        loops = [var for var in self.order if var.extent != 1]
        if not isinstance(x, Read) or x.at[0].terms.keys() != set(loops):
            return False
        if not self.multiple:
            return x.at[0] == flatten(loops)
        *slow, fast = (x.at[0].terms[var] for var in loops)
        return fast == 1 and all(
            exact_quotient(n, self.multiple) is not None and is_at_most(0, n)
            for n in (*slow, x.at[0].offset)
        )


@dataclass(frozen=True, eq=False)
class ClaimedKernel:
    """It reads its `operands`, and writes every element of the buffers of its `results`.

    Both are formulas of the template's variables, so it works on arrays of any layout. An operand
    that is listed as `strided` is first copied, unless it lies as it should.
    """

    template: Template
    operands: Mapping[str, Expr]
    results: Mapping[str, Read]
    origins: Origins
    strided: Mapping[str, Strided]

    def buffers(self) -> Iterator[Buffer]:
        return (x.source for x in reads_of([*self.operands.values(), *self.results.values()]))


class Wait(OperatorWithKernel):
    """Ends the collectives that have been started. Its call holds on to their buffers.

    The `last` one comes before any update, and waits until all ranks know that they cannot fail.
    """

    type = "wait"
    communicates = True
    last: bool = False


@dataclass(frozen=True, eq=False)
class HostCall:
    """Runs an op's reference kernel on buffers in row-major order."""

    op: OperatorWithKernel
    inputs: tuple[tuple[Buffer, Shape], ...]
    outputs: tuple[tuple[Buffer, Shape], ...]
    key: Buffer | None
    overlaps: bool = False  # A collective is only started, and a later `Wait` ends it.
    dims_kept: int = 0  # If it binds a dim: how many that were bound before it are still in use.

    @property
    def origins(self) -> Origins:
        return (self.op,)

    def buffers(self) -> Iterator[Buffer]:
        yield from (buffer for buffer, _ in (*self.inputs, *self.outputs))
        yield from [self.key] if self.key else []


@dataclass(frozen=True, eq=False)
class Control:
    """A branch runs `first` if the bool in `condition` holds, else `second`.

    A loop runs `first`, and then for as long as `condition` holds, `second` and `first` again.
    """

    condition: Buffer
    first: tuple[Step, ...]
    second: tuple[Step, ...]
    repeats: bool
    trips: Size | None = None  # of a loop, if sizes alone decide them

    def buffers(self) -> Iterator[Buffer]:
        yield self.condition
        for step in (*self.first, *self.second):
            yield from step.buffers()


Kernel: TypeAlias = RowKernel | Contraction | Sort | ClaimedKernel
Step: TypeAlias = Kernel | HostCall | Control


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Control):
            yield from all_steps((*step.first, *step.second))


@dataclass(frozen=True, eq=False)
class LoopProgram:
    steps: tuple[Step, ...]
    inputs: tuple[Buffer, ...]  # one for each input of the graph
    outputs: tuple[Buffer, ...]
    key: Buffer
    derived: Mapping[str, Size]  # dims of the compiler's own, such as numbers of chunks
    kept: tuple[Buffer, ...] = ()  # temporaries that outlive a run, and so lie in no arena
    setup: LoopProgram | None = None  # fills those, from state that `steps` never write
    # Each puts back state that `steps` write early, once its temporaries have all been written.
    undo: tuple[Step, ...] = ()
    memory_limit: int | None = None  # for its arena, which the dims that a run binds add to

    def pinned(self) -> set[Buffer]:
        """The temporaries that more than `steps` use."""
        return {*self.kept, *(x for step in self.undo for x in step.buffers())}
