"""Data parallelism: the pass, and the program that it makes for each rank."""

from __future__ import annotations

import copy
import warnings
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...compiler.passes.equal_dims import equal_dims, with_sizes
from ...compiler.spmd.placement import WHOLE, Batch, Placement, Rows
from ...compiler.spmd.shares import share_name, share_type, shareable, with_shares
from ...compiler.spmd.spreading import Spreader
from ...framework import Block, Data, Program, State, Variable
from ...framework.context import building_with
from ...framework.errors import ArgumentError, FeedError, ProgramError, suggest
from ...framework.hints.calls import checked
from ...framework.io.files import optimizer_state
from ...framework.operator import communicates
from ...framework.program import require_original
from ...framework.rewrite import prune
from ...framework.runtime.scope import Scope
from ...framework.types.dims import Dim, Size, format_shape, substitute, symbol, symbols_of
from ...framework.types.dtypes import UINT8
from ...framework.types.shapes import TensorType
from ..feeds import checked_feeds, is_on_gpu
from .ranks import ranks
from .state import collect, hand_out, set_on_any_rank

SIZES = "@sizes"  # An input without elements, whose shape tells a run what its feeds cannot.


@checked
def data_parallel(
    program: Program, *, batch_dim: str | None = None, shard_optimizer: bool = False
) -> Program:
    """This rank's part of `program`. The parts together act as it does on all their rows.

    Each rank feeds its own rows, however many, and fetches whole values. The rows lie along
    `batch_dim`: by default "batch", or else the first dim of the inputs. With `shard_optimizer`,
    each rank keeps and updates only its share of the optimizer's state.
    """
    require_original(program, "data_parallel")
    return ParallelProgram(program, batch_of(program, batch_dim), bool(shard_optimizer))


def batch_of(program: Program, name: str | None = None) -> Size:
    shapes = [x.shape for x in program.inputs() if x.ndim]
    names = [size.name for shape in shapes for size in shape if isinstance(size, Dim) and size.name]
    if name is not None and name not in names:
        raise ArgumentError(f"no input has a dim named {name!r}{suggest(str(name), names)}")
    if name is not None or "batch" in names:
        return symbol(name or "batch")
    firsts = [shape[0] for shape in shapes]
    for size in [*(x for x in firsts if x in names), *(x for x in firsts if isinstance(x, int))]:
        if size != 0:
            return size
    raise ProgramError("the program has no input with rows to divide among the ranks")


def row_axes(program: Program) -> Mapping[str, int]:
    """Where the rows lie, in each input of which a rank takes only its own."""
    return program.axes if isinstance(program, ParallelProgram) else {}


def review_batch(program: Program, feed: Mapping[Any, Any], what: str) -> None:
    """Warn unless the ranks have the same whole batch, and will divide all of its rows."""
    if not isinstance(program, ParallelProgram):
        return
    fed = checked_feeds(program.source, {k: x for k, x in feed.items() if not is_on_gpu(x)})
    checksums = ranks().meet(what, sum(zlib.crc32(x.tobytes()) for x in fed.values()))
    if ranks().rank:
        return
    if any(found != checksums[0] for found in checksums):
        warnings.warn(
            "the ranks were given different data, and each takes only its rows of its own; give "
            "all of it to every rank, and shuffle or split it with the same seed on each",
            stacklevel=1,
        )
    named = {x: a.shape[:1] for x, a in fed.items() if x.ndim and isinstance(x.shape[0], Dim)}
    rows = {length for x, length in named.items() if x.name in program.axes}
    for x, length in named.items():
        if length in rows and x.name not in program.axes:
            warnings.warn(
                f"the ranks divide the dim {program.batch}, so each computes on all of {x}; "
                "if that has the batch's rows too, declare the inputs with one name for them",
                stacklevel=1,
            )


class ParallelProgram(Program):
    """It shares the scope of its `source`, and stands for that in fetches and files."""

    is_part = True

    def __init__(self, source: Program, batch: Size, shards: bool) -> None:
        from ...compiler.passes.selection import decompose  # `import opgraph` does not load it.

        super().__init__(source.seed, source.default_dtype)
        self.source, self.batch, self.shards, self.scope = source, batch, shards, source.scope
        self._ranks, self._started = ranks(), weakref.WeakSet[Scope]()
        self.family = source.family
        self.family.add(self)
        block, sources = source.global_block(), source.global_block().sources()
        for op in filter(communicates, block.ops):
            raise ProgramError(
                f"{op.type} splits the program across ranks by hand, so it cannot be made "
                "data-parallel too; run it with an Executor",
                op.location,
            )
        self._name = f"the program {_digest(block, batch, shards)} of {len(block.ops):,} ops"
        self._aliases = _aliases(source, batch)
        variables = list(block.vars.values())
        graph = with_sizes(decompose(prune(block, sources, variables)), self._aliases)
        shared = shareable(graph, optimizer_state(source)) if shards else []
        self._shared = {x.name for x in shared}
        graph = with_shares(graph, set(shared)) if shared else graph
        read = {x for op in block.ops for x in op.inputs}
        self._read = [x for x in source.states() if x in read]
        self._read_names = {x.name for x in self._read}
        self._spreader = Spreader(rows := Batch(batch, symbol("@own_rows"), symbol("@first_row")))
        self.axes: dict[str, int] = {}  # of the rows, in each input that has some
        with building_with(block=self._block, name_scope=""):
            values = {
                x: self._spreader.value(x, self._declare(original, x, rows))
                for original, x in zip(sources, graph.inputs, strict=True)
            }
            sizes = (0, rows.start, rows.own, batch, *map(symbol, self._aliases))
            self._block.declare(Data(self._block, SIZES, TensorType(sizes, UINT8)))
            self._spreader.spread(graph, values)
        self._values = {x.lineage: values[y] for x, y in zip(variables, graph.outputs, strict=True)}
        own = self._block
        own.keep_only([x for value in self._values.values() for x in value.free.values()])
        for value in self._values.values():
            value.converted = {k: x for k, x in value.converted.items() if x.name in own.vars}

    def _declare(self, original: Variable, x: Variable, rows: Batch) -> dict[Placement, Variable]:
        own, placement = copy.copy(original), WHOLE
        own.block = self._block
        if x.name in self._shared:
            assert isinstance(own, State)
            own._name, own.type, own.initializer = share_name(x.name), share_type(original), None
        elif isinstance(own, Data):
            if self.batch in x.shape[: None if isinstance(self.batch, Dim) else 1]:
                placement = Rows(self.axes.setdefault(x.name, x.shape.index(self.batch)))
            own.type = replace(x.type, shape=rows.own_shape(x.shape, placement))
        self._block.declare(own)
        return {placement: own}

    # As a Program

    def var(self, key: str | Variable) -> Variable:
        """The whole value of a variable of the source."""
        if isinstance(key, Variable) and key.block is self._block:
            return key
        x = self.source.var(key)
        if x.lineage not in self._values:
            raise ProgramError(f"{x} was built after data_parallel was applied; apply it again")
        revision = self._block.revision
        with building_with(block=self._block, name_scope=""):
            whole = self._spreader.placed(self._values[x.lineage], WHOLE)
        self._block.revision = revision  # No plan has changed.
        return whole

    def inputs(self) -> list[Data]:
        return [x for x in super().inputs() if x.name != SIZES]

    def states(self) -> list[State]:
        return self.source.states()

    def clone(self, for_test: bool = False, *, minimizing: Variable | str | None = None) -> Program:
        source = self.source.clone(for_test, minimizing=minimizing)
        return ParallelProgram(source, self.batch, self.shards)

    def serialize_to_string(self) -> bytes:
        return self.source.serialize_to_string()

    # State

    def hand_out_state(self, scope: Scope) -> None:
        """Go on from rank 0's state, step and seed."""
        job = self._ranks
        with job.together():
            scope.step, self.seed = job.meet(f"the start of {self._name}", scope.step, self.seed)[0]
            self._hand_out(scope, self._read)
        self._started.add(scope)

    def _hand_out(self, scope: Scope, states: Sequence[State]) -> None:
        for name in self._shared:
            scope.declare(self._block.vars[share_name(name)])  # pyright: ignore[reportArgumentType]
        hand_out(scope, states, self._shared)

    def collect_state(self, scope: Scope) -> None:
        """Give rank 0 the whole state, until the next run."""
        if self.shards:
            with self._ranks.together():
                collect(scope, self.states())

    # Running

    def begin(
        self, collectives: str, fetches: Sequence[Variable], feed: Mapping[Any, Any], scope: Scope
    ) -> Mapping[Any, Any]:
        """Meet the other ranks at the start of a run, and give the feed to run on."""
        if scope not in self._started:
            self.hand_out_state(scope)
        feed = {key.name if isinstance(key, Variable) else key: x for key, x in feed.items()}
        count, described = self._describe(feed)
        names = ", ".join(x.name for x in fetches) or "nothing"
        what = f"a run of {self._name} that fetches {names} by {collectives}, on {described}"
        counts = self._meet_in_one_state(what, count or 0, scope)
        if count is None:
            return feed
        if isinstance(self.batch, int) and sum(counts) != self.batch:
            raise FeedError(f"the inputs take {self.batch} rows in all, but were fed {[*counts]}")
        start, totals = sum(counts[: self._ranks.rank]), [sum(counts)] * (1 + len(self._aliases))
        return {**feed, SIZES: np.empty((0, start, count, *totals), UINT8)}

    def _meet_in_one_state(self, what: str, count: int, scope: Scope) -> Sequence[int]:
        """Every rank's count. Where a script has changed the state on any rank, rank 0's holds."""
        has_whole = not self._shared <= scope.released
        has_set = not scope.unshared.isdisjoint(self._read_names)
        table = self._ranks.meet(what, count, self.runs, scope.step, has_set, has_whole)
        counts, (self.runs, *_), steps, have_set, have_whole = zip(*table, strict=True)
        if len(set(steps)) > 1:
            self.hand_out_state(scope)
            return counts
        if any(have_set):
            self._hand_out(scope, set_on_any_rank(scope, self._read))
        if have_whole[0]:
            self._hand_out(scope, [x for x in self._read if x.name in self._shared])
        return counts

    def _describe(self, feed: Mapping[Any, Any]) -> tuple[int | None, str]:
        """The number of rows, and all else of the feeds, which must be the same on every rank."""
        count, parts = None, []
        for name, value in feed.items():
            axis, note = self.axes.get(name), ""
            if not is_on_gpu(value) and (axis is None or not isinstance(value, np.ndarray)):
                (value,) = checked_feeds(self.source, {name: value}).values()
                note = f" (checksum {zlib.crc32(value.tobytes()):08x})" if axis is None else ""
            shape = list(value.shape)
            if axis is not None and axis < len(shape):
                count, shape[axis] = shape[axis], "rows"
            parts.append(f"{name}{format_shape(shape)}{note}")
        return count, ", ".join(sorted(parts)) or "no feeds"


def _aliases(program: Program, batch: Size) -> dict[str, Size]:
    """The inputs' other names for the batch, as `None` in two shapes makes them."""
    fed = symbols_of(size for x in program.inputs() for size in x.shape)
    known = equal_dims(program.global_block().ops, fed)
    same = [name for name in sorted(fed) if known.get(name, name) == substitute(batch, known)]
    return {name: batch for name in same if name != batch}


def _digest(block: Block, *options: object) -> str:
    """Of what the graph computes. Neither its first values nor its lines of source count."""

    def parts(value: object) -> Iterator[bytes]:
        if isinstance(value, Block):
            yield repr((value.sources(), value.outputs)).encode(errors="replace")
            for op in value.ops:
                yield from parts((op.type, op.random and op.id, op.inputs, op.outputs))
                yield from parts(tuple(op.attributes.values()))
        elif isinstance(value, tuple):
            yield from (part for item in value for part in parts(item))
        else:
            yield value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode()

    return f"{zlib.crc32(b''.join(parts((block, *options)))):08x}"
