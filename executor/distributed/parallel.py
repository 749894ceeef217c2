"""A program on a mesh: `parallelize`, and the part that each rank runs of its result."""

from __future__ import annotations

import copy
import gc
import itertools
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...compiler.spmd.axis.placement import FIRST_ROW, OWN_ROWS
from ...compiler.spmd.layout import Layout
from ...compiler.spmd.mesh import DATA, Mesh
from ...compiler.spmd.scheme import Scheme, batch_of
from ...framework import Block, Data, Program, State, Variable
from ...framework.clone import stays_in_test
from ...framework.errors import ArgumentError
from ...framework.hints.calls import checked
from ...framework.program import require_original
from ...framework.rewrite import rewrite_ops
from ...framework.runtime.job import current_job
from ...framework.runtime.scope import Scope
from ...framework.types.dtypes import UINT8
from ...framework.types.shapes import TensorType
from .ranks import ranks
from .rows import Rows
from .state import Shares, collect, hand_out, make_room

if TYPE_CHECKING:
    from ...compiler.spmd.partition import Partition

SIZES = "@sizes"  # An input without elements, whose shape tells a run what its feeds cannot.
_numbers = itertools.count()


@checked
def parallelize(
    program: Program,
    mesh: Mapping[str, int],
    *,
    shard_parameters: bool = False,
    microbatches: int = 1,
) -> Program:
    """`program` on the ranks of a `mesh`, such as `{"data": 2, "model": 2}`. It acts as before.

    The marks of `shard` and `stage` say where a few values lie, and the rest follows. Ranks along
    "data" each feed their own rows, the others are fed alike, and all fetch whole values. With
    `shard_parameters`, the ranks along "data" divide the weights and the optimizer's state too.
    A run takes its rows in `microbatches` parts, which keeps the stages of a pipeline busy.
    """
    require_original(program, "parallelize")
    return ParallelProgram(program, Scheme.of(program, mesh, microbatches, shard_parameters))


@checked
def data_parallel(
    program: Program, *, batch_dim: str | None = None, shard_optimizer: bool = False
) -> Program:
    """`parallelize` with all ranks along "data". Together they act as `program` on all their rows.

    Each rank feeds its own rows, however many, and fetches whole values. The rows lie along
    `batch_dim`: by default "batch", or else the first dim of the inputs. With `shard_optimizer`,
    each rank keeps and updates only its share of the optimizer's state.
    """
    require_original(program, "data_parallel")
    mesh, batch = Mesh.of({DATA: current_job().size}), batch_of(program, batch_dim)
    return ParallelProgram(program, Scheme(mesh, batch, shard_optimizer=bool(shard_optimizer)))


def rows_of(program: Program) -> Rows:
    return program.rows if isinstance(program, ParallelProgram) else Rows()


def latest_dividing(program: Program, scope: Scope) -> ParallelProgram | None:
    """Of the parallel programs that would divide the weights in that scope, the last one made."""
    found = (x for x in program.family if isinstance(x, ParallelProgram) and x.scope is scope)
    return max((x for x in found if x.divides_state), key=lambda x: x.number, default=None)


class ParallelProgram(Program):
    """It has the graph and the scope of its `source`. A run is one of this rank's part of it."""

    is_part = True

    def __init__(
        self, source: Program, scheme: Scheme, like: ParallelProgram | None = None
    ) -> None:
        """State lies as it does for the program `like`, which has the same scope."""
        super().__init__(source.seed, source.default_dtype)
        self.source, self.scheme, self.scope = source, scheme, source.scope
        self.number = next(_numbers)
        self._ranks, self._started = ranks(), weakref.WeakSet[Scope]()
        if scheme.mesh.ranks != self._ranks.size:
            raise ArgumentError(
                f"the mesh {scheme.mesh} has {scheme.mesh.ranks} ranks, but this job has "
                f"{self._ranks.size}; start it with mpiexec -n {scheme.mesh.ranks}"
            )
        self._graph = source.clone()  # What is built into the source later is no part of this.
        self._block, self.objectives = self._graph.global_block(), self._graph.objectives
        self._partitioned(like and like._partition)
        self.family = source.family
        self.family.add(self)

    def _partitioned(self, like: Partition | None = None) -> None:
        from ...compiler.spmd.partition import Partition  # `import opgraph` does not load it.

        scheme, self._revision = self.scheme, self.revision
        self._partition: Partition = Partition(self._graph, scheme, like)
        self.rows = Rows(self._partition.row_axes, scheme.batch, scheme.mesh, self._ranks.rank)
        layouts = {k: x for k, x in self._partition.layouts.by_name.items() if x != Layout()}
        # If only the optimizer's state is divided, rank 0 gets all of it back after a fit.
        has_weights = any(x.name in layouts for x in self.parameters())
        self.divides_state = has_weights if scheme.shard_optimizer else bool(layouts)
        self._shares = {k: Shares(scheme.mesh, x, self.divides_state) for k, x in layouts.items()}
        used = {x.name for op in self._block.ops for x in op.inputs}
        used.update(layouts if self.divides_state else ())
        self._states = {x.name: x for x in self.states() if x.name in used}
        self._placed = list(map(self._shares.get, self._states))

    def _follow_renaming(self) -> None:
        if self._revision != self.revision:
            self._partitioned()

    def describe(self) -> str:
        digest = _digest(self._block, self.scheme)
        return f"the program {digest} of {len(self._block.ops):,} ops"

    def part_for(
        self, fetches: Sequence[Variable], fed: Collection[str] = ()
    ) -> tuple[Program, list[Variable]]:
        """What this rank runs for the updates and `fetches`, and its own variables for those."""
        self._follow_renaming()
        partition, rank = self._partition, self._ranks.rank
        graph = partition.for_rank(partition.spread(fetches, fed), rank)
        gc.collect(0)  # Each pass has left a graph behind, whose memory the compiler can now use.
        part = Program(self.seed, self.default_dtype)
        part.scope, part.is_part = self.scope, True
        part.takes_steps = not all(map(stays_in_test, self._block.writes))
        block, values = part.global_block(), {}
        block.ids, block.counters = graph.ids, graph.counters
        for original, x in zip(self._block.sources(), graph.inputs, strict=True):
            own = copy.copy(original)
            if isinstance(original, State) and x.name in self._shares and x.name not in fed:
                own = self._shares[x.name].own(original, rank)
            own.block, own.type, own.is_set_aside, values[x] = block, x.type, False, own
            block.declare(own)
        if self.scheme.batch is not None:
            sizes = TensorType((0, FIRST_ROW, OWN_ROWS, self.scheme.batch), UINT8)
            block.declare(Data(block, SIZES, sizes))
        rewrite_ops(block, graph.ops, values)
        return part, [values[x] for x in graph.outputs]

    # As a Program

    def clone(self, for_test: bool = False, *, minimizing: Variable | str | None = None) -> Program:
        self._follow_renaming()
        source = self.source.clone(for_test, minimizing=minimizing)
        return ParallelProgram(source, self.scheme, like=self)

    def serialize_to_string(self) -> bytes:
        return self.source.serialize_to_string()

    def __str__(self) -> str:
        return str(self.part_for([x.loss for x in self.objectives] or self.outputs())[0])

    # State

    def hand_out_state(self, scope: Scope) -> None:
        """Go on from rank 0's state, step and seed."""
        job = self._ranks
        self._follow_renaming()
        with job.together():
            what = f"the start of {self.describe()}"
            scope.step, self.seed = job.meet(what, scope.step, self.seed)[0]
            if self._shares:
                make_room(self)
            hand_out(scope, list(self._states.values()), self._shares)
        self._started.add(scope)

    def collect_state(self, scope: Scope) -> None:
        """Give rank 0 the whole state until the next run, if only the optimizer's is in shares."""
        if self._shares and not self.divides_state:
            with self._ranks.together():
                collect(scope, self.states())

    def prepare_save(self, scope: Scope) -> None:
        """Else rank 0 would make or read all first values at once."""
        if self.divides_state and scope not in self._started:
            self.hand_out_state(scope)
        self.collect_state(scope)

    # Running

    def begin(self, what: str, feed: Mapping[Any, Any], scope: Scope) -> Mapping[Any, Any]:
        """Meet the other ranks at the start of a run, and give the feed to run on."""
        if scope not in self._started or list(map(scope.shares.get, self._states)) != self._placed:
            self.hand_out_state(scope)
        feed = {self.var(k).name if isinstance(k, Variable) else k: x for k, x in feed.items()}
        count, checksum, described = self.rows.describe(self.source, feed)
        table = self._meet_in_one_state(f"{what}, on {described}", scope, count or 0, checksum)
        if count is None:
            return feed
        return feed | {SIZES: np.empty((0, *self.rows.place(*table)), UINT8)}

    def _meet_in_one_state(self, what: str, scope: Scope, *numbers: int) -> Sequence[Sequence[int]]:
        """Each number of every rank. Where a script has set state on any rank, rank 0's holds."""
        whole_again = (self._shares.keys() & self._states.keys()) - scope.released
        changed = whole_again | (scope.unshared & self._states.keys())
        table = self._ranks.meet(what, self.runs, scope.step, bool(changed), *numbers)
        (self.runs, *_), steps, have_changed, *columns = zip(*table, strict=True)
        if len(set(steps)) > 1:
            self.hand_out_state(scope)
        elif any(have_changed):
            flags = self._ranks.on_any([name in changed for name in self._states])
            hand_out(scope, list(itertools.compress(self._states.values(), flags)), self._shares)
        return columns


def _digest(block: Block, *options: object) -> str:
    """Of what the graph computes. Neither its first values nor its lines of source count."""

    def parts(value: object) -> Iterator[bytes]:
        if isinstance(value, Block):
            yield repr(([(x, x.shards) for x in value.sources()], value.outputs)).encode(
                errors="replace"
            )
            for op in value.ops:
                yield from parts((op.type, op.random and op.id, op.inputs, op.outputs))
                yield from parts(tuple(op.attributes.values()))
                yield from parts((op.pipeline_stage, [x.shards for x in op.outputs]))
        elif isinstance(value, tuple):
            yield from (part for item in value for part in parts(item))
        else:
            yield value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode()

    return f"{zlib.crc32(b''.join(parts((block, *options)))):08x}"
