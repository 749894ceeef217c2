"""Gives each stored stage a buffer, and turns its definition into loops that fill that buffer.

The stages that `inlining` chose are substituted into their readers here. A new buffer gets the
order of axes of the largest array that its formula reads, so that both are walked from front to
back. The result is a list of *nodes*, which `fusion` takes: mostly nests, and also products, sorts,
host calls, branches and loops.

A *commit* overwrites state, or a value that a loop carries to its next trip. Commits are put last,
since everything else must still see the old values.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ...framework.types.dims import Size, product
from ...framework.types.shapes import COMPILERS_DIMS
from ..ir import expr
from ..ir.expr import Expr, Read, Rewriter, reads_of
from ..ir.index import Index, Var, combine, count_of, flatten
from ..ir.loops import Buffer, ClaimedKernel, Contraction, HostCall, Origins, Sort, Store, Strided
from ..ir.stages import Choice, Definition, KernelCall, Product, Region, Sorting, Stage
from ..target import Target
from .in_place import write_in_place
from .inlining import choose_inlining
from .layouts import choose_layouts
from .nests import (
    Nest,
    in_stripes,
    memory_order,
    reduction_nests,
    with_borders_apart,
    without_divisions,
)
from .products import lower_product
from .scatters import side_by_side
from .splitting import in_two_steps
from .transposes import with_the_grain


@dataclass(frozen=True, eq=False)
class ControlNode:
    """A branch or a loop whose regions are not yet fused."""

    condition: Buffer
    regions: tuple[list[Node], list[Node]]
    repeats: bool
    trips: Size | None
    origins: Origins


Node: TypeAlias = Nest | Contraction | Sort | ClaimedKernel | HostCall | ControlNode


def to_nodes(top: Region, target: Target) -> list[Node]:
    write_in_place(top, target)
    return _Buffering(top, target).region(top)


class _Buffering:
    def __init__(self, top: Region, target: Target) -> None:
        self._layouts = choose_layouts(top, target)
        self._inlining = choose_inlining(top, target)
        self._target = target
        self._reads: dict[tuple[Stage, tuple[Index, ...]], Expr] = {}
        self._open: list[list[Node]] = []  # the nodes of the enclosing regions so far
        self._numbers = itertools.count()

    def _read(self, stage: Stage, indices: Sequence[Index]) -> Expr:
        key = (stage, tuple(indices))
        if key not in self._reads:
            if stage in self._inlining.inlined and stage.element:
                self._reads[key] = Rewriter(stage.binding(indices), self._read)(stage.element)
            else:
                self._reads[key] = expr.read(stage.buffer, [_address(stage, indices)])
        return self._reads[key]

    def region(self, region: Region) -> list[Node]:
        nodes: list[Node] = []
        commits: list[Nest] = []
        copies: dict[Hashable, Buffer] = {}
        self._open.append(nodes)
        for item in (item for item in region.items if item in self._inlining.live):
            match item:
                case Definition():
                    for nest in self._definition(item, copies):
                        (commits if nest.commits else nodes).append(nest)
                case Product():
                    self._product(item, region)
                case Sorting():
                    *rows, length = item.stage.shape
                    keys, order = _buffer(item.keys), _buffer(item.stage)
                    origins = (item.origin,) if item.origin else ()
                    nodes.append(Sort(keys, order, product(rows), length, origins))
                case ClaimedKernel():
                    rewrite = Rewriter({}, self._read)
                    operands, results = (
                        {name: rewrite(x) for name, x in side.items()}
                        for side in (item.operands, item.results)
                    )
                    for name, wanted in item.strided.items():
                        if not wanted.fits(operands[name]):
                            operands[name] = _copied(operands[name], wanted, item, copies, nodes)
                    nodes.append(replace(item, operands=operands, results=results))
                case KernelCall():
                    inputs, outputs = (
                        tuple((_buffer(x), x.shape) for x in side)
                        for side in (item.inputs, item.outputs)
                    )
                    key = item.key and item.key.buffer
                    nodes.append(HostCall(item.op, inputs, outputs, key, dims_kept=item.dims_kept))
                case Choice():
                    first, second = map(self.region, item.regions)
                    course = item.repeats, item.trips, (item.origin,) if item.origin else ()
                    nodes.append(ControlNode(_buffer(item.condition), (first, second), *course))
        self._open.pop()
        nodes += _safe_commits(commits, in_loop=bool(self._open))
        if not self._target.shares_rows:
            return nodes
        return [
            x for node in nodes for x in (side_by_side(node) if isinstance(node, Nest) else [node])
        ]

    def _definition(self, item: Definition, copies: dict[Hashable, Buffer]) -> list[Nest]:
        stage, rewrite = item.stage, Rewriter({}, self._read)
        if stage.buffer is None and item.ordered:  # It reads itself, so it needs its memory first.
            stage.lay_out(Buffer(stage.name, stage.dtype, stage.size))
        value, order = rewrite(item.value), list(item.variables)
        if stage.buffer is None:
            order = memory_order(order, reads_of([value]))
            axes = self._layouts.axis_order(stage, _axis_order(item, order))
            stage.lay_out(Buffer(stage.name, stage.dtype, stage.size), axes)
        index = _address(stage, [rewrite.index(index) for index in item.target])
        if not (item.reduced or item.ordered or item.scatters):
            order = memory_order(order, [expr.read(stage.buffer, [index])])
        if any(var.extent == 0 for var in order):
            return []
        store = Store(_buffer(stage), index, value, item.combiner)
        origins = tuple(dict.fromkeys(reversed(self._inlining.origins[item])))
        nest = without_divisions(
            Nest(tuple(order), store, origins, frozenset(item.ordered), item.commits, item.scatters)
        )
        if item.is_brief:
            nest = replace(nest, is_brief=True)
        if item.undoes:
            return [replace(nest, undoes=True, alone=True)]
        if item.reduced:
            return self._reduction(nest)
        if nest.patches:
            return [nest if self._target.shares_rows else in_stripes(nest, self._target.cache_line)]
        if not self._target.vector_bytes:
            return [nest]
        nest, *borders = with_borders_apart(nest) if stage in self._layouts.channels else [nest]
        return [*with_the_grain(nest, copies), *borders]

    def _reduction(self, nest: Nest) -> list[Nest]:
        if self._target.shares_rows and (steps := in_two_steps(nest, self._target)):
            return [x for step in steps for x in self._reduction(step)]
        return reduction_nests(nest, f"{COMPILERS_DIMS}{next(self._numbers)}", self._target)

    def _product(self, item: Product, region: Region) -> None:
        rewrite, convolution = Rewriter({}, self._read), self._layouts.convolutions.get(item)
        x, y, scales = rewrite(item.x), rewrite(item.y), item.scales and rewrite(item.scales)
        assert isinstance(x, Read) and isinstance(y, Read)
        copies, nodes = lower_product(item, x, y, scales, self._target, convolution)
        depths = {stage.buffer: depth for stage, depth in item.depths.items()}
        for nest in copies:  # Weights are packed once, outside the loops that use them.
            own = [depths[read.source] for read in nest.store.reads] or [len(self._open)]
            depth = max(region.floor, *own)
            self._open[min(depth, len(self._open) - 1)].append(without_divisions(nest))
        self._open[-1] += nodes


def _copied(
    x: Expr,
    wanted: Strided,
    reader: ClaimedKernel,
    copies: dict[Hashable, Buffer],
    nodes: list[Node],
) -> Read:
    """A read of a dense copy of `x`, which it adds to `nodes` unless `copies` has one."""
    loops = tuple(var for var in wanted.order if var.extent != 1)
    anywhere = Rewriter({var: _place(at, var.extent).index for at, var in enumerate(loops)})
    if (key := (anywhere(x), *(var.extent for var in loops))) not in copies:
        copies[key] = Buffer("operand", x.dtype, count_of(loops))
        nodes.append(
            without_divisions(Nest(loops, Store(copies[key], flatten(loops), x), reader.origins))
        )
    return expr.read(copies[key], [flatten(loops)])


@functools.lru_cache(maxsize=1024)
def _place(depth: int, extent: Size) -> Var:
    """The same variable for all loops of one depth and extent, to compare their formulas by."""
    return Var(extent)


def _buffer(stage: Stage) -> Buffer:
    assert stage.buffer is not None
    return stage.buffer


def _address(stage: Stage, indices: Sequence[Index]) -> Index:
    return combine(zip(indices, stage.strides, strict=True))


def _axis_order(item: Definition, loops: Sequence[object]) -> list[int]:
    """The order of the stage's axes in which `loops` write it from front to back."""
    place = {axis: [*map(loops.index, x.variables)] for axis, x in enumerate(item.target)}
    moving = iter(sorted((axis for axis in place if place[axis]), key=place.__getitem__))
    return [next(moving) if place[axis] else axis for axis in place]


def _safe_commits(commits: list[Nest], in_loop: bool) -> list[Nest]:
    """All commits must see the old values, so one that could see a new one goes through a buffer.

    A loop's last commit counts its trips, which the others may read since they come before it.
    """
    written = {nest.store.buffer for nest in (commits[:-1] if in_loop else commits)}
    staged, final = [], []
    for nest in commits:
        store = nest.store
        own = None if nest.patches else expr.read(store.buffer, [store.index])
        if store.value is own:
            continue
        if any(read.source in written and read is not own for read in store.reads):
            held = Buffer(f"{store.buffer.name}.next", store.value.dtype, nest.count)
            index = flatten(nest.variables)
            staged.append(Nest(nest.variables, Store(held, index, store.value), nest.origins))
            nest = replace(nest, store=replace(store, value=expr.read(held, [index])))
        final.append(nest)
    return [*staged, *final]
