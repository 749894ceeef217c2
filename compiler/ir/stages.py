"""Stages: a graph's values as formulas of their indices, before any has been given a buffer.

A `Stage` stands for one array. The *items* of a `Region` say how the stages get their values: a
`Definition` by a formula, a `Product` by a matrix product, a `Sorting` by a sort, a `KernelCall` by
a call into Python, a `ClaimedKernel` by a target's own loops, and a `Choice` by a branch or a loop,
which has regions of its own.

A transpose, a slice or a broadcast needs no item. Its stage is a *view*: reading an element of it
gives a read of its source at other indices.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ...framework import OperatorWithKernel
from ...framework.lowering import Combiner
from ...framework.types.dims import Shape, Size, product
from ...framework.types.dtypes import DType
from ..microkernel import Microkernel
from .expr import Expr, Read, Rewriter, loaded_values, read, reads_of
from .index import Index, Var, as_index, fresh_indices
from .loops import Buffer, ClaimedKernel, Kind


@dataclass(frozen=True)
class Codes:
    """A value as `(code - zero) * scale`, or 0 where one of the `bounds` is negative."""

    code: Expr
    zero: Expr | None = None
    scale: Expr | None = None
    bounds: tuple[Index, ...] = ()

    @property
    def settings(self) -> list[Expr]:
        return [x for x in (self.zero, self.scale) if x]

    def rewritten(self, rewrite: Rewriter) -> Codes:
        zero, scale = (x and rewrite(x) for x in (self.zero, self.scale))
        return Codes(rewrite(self.code), zero, scale, tuple(map(rewrite.index, self.bounds)))


@dataclass(eq=False)
class Stage:
    """A value. The compiler gives it a `buffer`, or inlines it into those that read it."""

    shape: Shape
    dtype: DType
    name: str
    depth: int = 0  # of the innermost region in which it changes
    axes: tuple[Index, ...] = ()
    element: Expr | None = None  # at `axes`, if one expression says it all
    is_view: bool = False  # so cheap that reads see straight through it
    buffer: Buffer | None = None
    strides: tuple[Size, ...] = ()
    overwrites: Stage | None = None  # it is this stage with some elements changed
    codes: Codes | None = None  # at `axes`, if it is dequantized

    def __post_init__(self) -> None:
        self.axes = self.axes or fresh_indices(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def is_fetched(self) -> bool:
        return self.buffer is not None and self.buffer.kind is Kind.OUTPUT

    def binding(self, indices: Sequence[Index]) -> dict[Var, Index]:
        pairs = zip(self.axes, indices, strict=True)
        return {var: index for axis, index in pairs for var in axis.variables}

    def __getitem__(self, indices: Sequence[Index | Size]) -> Expr:
        pairs = zip(self.shape, indices, strict=True)
        at = [as_index(0 if size == 1 else index) for size, index in pairs]
        if self.is_view and self.element:
            return Rewriter(self.binding(at))(self.element)
        return read(self, at)

    def lay_out(self, buffer: Buffer, order: Sequence[int] | None = None) -> None:
        """Store it densely in `buffer`, with its axes in `order`, the slowest first."""
        order = range(len(self.shape)) if order is None else order
        sizes = [self.shape[axis] for axis in order]
        found = {axis: product(sizes[at + 1 :]) for at, axis in enumerate(order)}
        self.buffer, self.strides = buffer, tuple(found[axis] for axis in range(len(self.shape)))


@dataclass(eq=False)
class Definition:
    """For all values of `variables`: `stage[target] = value`, or combined with it."""

    stage: Stage
    variables: tuple[Var, ...]
    target: tuple[Index, ...]
    value: Expr
    origin: OperatorWithKernel | None
    combiner: Combiner | None = None
    reduced: tuple[Var, ...] = ()  # with these, the stage starts from the neutral value
    ordered: tuple[Var, ...] = ()  # steps of these may touch one element, so they go in order
    scatters: bool = False  # changes some elements of what an earlier definition gave
    commits: bool = False  # overwrites state or a carry, after all else in its region has read it
    undoes: bool = False  # runs only after a failure, to put back state that was written early
    is_brief: bool = False  # too large to keep, so each run makes it even if it never changes

    def reads(self) -> list[Read]:
        return reads_of([self.value, *loaded_values(self.target)])


@dataclass(eq=False)
class Product:
    """`stage` is the sum of `x * y` over the `inner` variables, plus a library's `bias`."""

    stage: Stage
    x: Expr
    y: Expr
    inner: tuple[Var, ...]
    origin: OperatorWithKernel | None
    depths: dict[Stage, int]  # of what it reads, kept since a carry's changes when its loop ends
    bias: Expr | None = None  # a dense vector along the last axis
    activation: str = ""  # that the library applies last
    microkernel: Microkernel | None = None  # if the operands are narrow. It takes `y` as its `b`.
    scales: Expr | None = None  # for its steps, which then go along the last of `inner`

    def reads(self) -> list[Read]:
        return reads_of(filter(None, [self.x, self.y, self.bias, self.scales]))


@dataclass(eq=False)
class Sorting:
    """`stage` is the stable order of each row of the int64 `keys`."""

    stage: Stage
    keys: Stage
    origin: OperatorWithKernel | None


@dataclass(eq=False)
class KernelCall:
    """An op that runs its reference kernel."""

    op: OperatorWithKernel
    inputs: list[Stage]
    outputs: list[Stage]
    key: Stage | None
    dims_kept: int = 0  # See `HostCall.dims_kept`.


@dataclass(eq=False)
class Choice:
    """A branch runs one of `regions`. A loop runs the first, and while `condition` holds, both."""

    condition: Stage
    regions: tuple[Region, Region]
    repeats: bool
    origin: OperatorWithKernel | None
    trips: Size | None = None


Item: TypeAlias = Definition | Product | Sorting | KernelCall | ClaimedKernel | Choice


@dataclass(eq=False)
class Region:
    """Items that run together, in an order in which they can."""

    floor: int  # the depth of the outermost region into which its items may be hoisted
    items: list[Item] = field(default_factory=list)
    # What later items, here or further in, need not make again:
    shared: dict[Hashable, Any] = field(default_factory=dict)
    bound: set[str] = field(default_factory=set)  # dims

    def walk(self) -> Iterator[tuple[Region, Item]]:
        for item in self.items:
            if isinstance(item, Choice):
                for region in item.regions:
                    yield from region.walk()
            yield self, item
