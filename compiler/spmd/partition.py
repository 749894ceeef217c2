"""From one device's program to the graph of each rank of a mesh.

    mark -> decompose -> assign stages -> spread along each axis -> unroll microbatches -> bucket

Up to there one graph serves all ranks. Then a rank's sizes are filled in, and its stage is cut out.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ...framework import Block, Program, Variable
from ...framework.context import warn_at_user_line, without_collector
from ...framework.errors import ProgramError, suggest
from ...framework.liveness import all_ops
from ...framework.operator import Composite, communicates
from ...framework.rewrite import prune
from ...framework.types.dims import Size, substitute
from ..passes.equal_dims import with_sizes
from ..passes.loop_merging import merge_loops
from ..passes.merging import merge_equal_ops
from ..passes.selection import decompose
from .axis.control import Spreader
from .axis.placement import WHOLE, Along, Placement, Split
from .axis.spreading import Value
from .buckets import bucket_collectives
from .deciding import Layouts
from .marking import with_gathers, with_marks
from .mesh import DATA, PIPELINE
from .mesh_ops import MICROBATCH, OnMesh
from .microbatches import unrolled
from .scheme import Scheme
from .stages import folded_stages, own_stage, stages_of


@dataclass
class Spread:
    """The graph of all ranks. Its inputs stand for the program's sources, and have their names."""

    graph: Block
    states: Collection[str]  # those for which no feed stands in
    axes: list[Along] = field(default_factory=list)  # along which it has been spread
    # For each variable of the program, by its name: what stands for it now, and how that lies.
    forms: dict[str, tuple[Variable, dict[str, Placement]]] = field(default_factory=dict)

    @property
    def state_inputs(self) -> list[Variable]:
        return [x for x in self.graph.inputs if x.name in self.states]

    def after_pass(self, graph: Block) -> None:
        """Go on with the result of a pass that keeps names."""
        forms = self.forms.items()
        self.forms = {k: (graph.vars[x.name], how) for k, (x, how) in forms if x.name in graph.vars}
        self.graph = graph

    def after_spreading(self, graph: Block, values: Mapping[Variable, Value], along: Along) -> None:
        forms, live = {}, set(graph.vars.values())
        for name, (x, how) in self.forms.items():
            placed = (*values[x].free.items(), *values[x].converted.items())
            for placement, own in [item for item in placed if item[1] in live][:1]:
                forms[name] = own, how | {along.name: placement}
        self.graph, self.forms = graph, forms
        self.axes.append(along)

    def sizes(self, index_along: Mapping[str, int]) -> dict[str, Size]:
        """What the mesh's dims are for one rank."""
        found: dict[str, Size] = {}
        for along in self.axes:
            own = along.sizes(index_along[along.name])
            found |= {name: substitute(size, found) for name, size in own.items()}
        return found


class Partition:
    """It decides once where each state lies, since runs with any fetches share that."""

    @without_collector()
    def __init__(self, source: Program, scheme: Scheme, like: Partition | None = None) -> None:
        """State lies as it does in the partition `like`, of a program with the same scope."""
        _refuse_collectives(source)
        self.source, self.scheme, mesh = source, scheme, scheme.mesh
        block, self.row_axes = source.global_block(), scheme.row_axes(source)
        self._stages = like._stages if like else folded_stages(block, mesh.size(PIPELINE))
        self._axes = [x for x, size in mesh.axes if size > 1 and x not in (DATA, PIPELINE)]
        self._axes += [DATA] * (mesh.size(DATA) > 1)
        self.layouts = Layouts(source, scheme, like.layouts.by_name if like else {})
        variables = (x for op in all_ops(block.ops) for x in (*op.inputs, *op.outputs))
        marked = {along for x in (*block.sources(), *variables) for along, _ in x.shards}
        for name in () if like else sorted({*self._axes} - marked - {DATA}):
            warn_at_user_line(
                f"nothing is marked along {name!r}, so its ranks all do the same work; mark "
                f"weights with og.distributed.shard{suggest(name, [*marked, DATA, PIPELINE])}"
            )
        is_marked = bool(marked.intersection(self._axes) or self._stages)
        if self.layouts.undecided and (
            is_marked or scheme.shard_parameters or scheme.shard_optimizer
        ):
            self._on_mesh(source.outputs(), ())
        self.layouts.undecided = set()

    @without_collector()
    def spread(self, fetches: Sequence[Variable], fed: Collection[str] = ()) -> Spread:
        """The graph for the updates and `fetches`. Feeds stand in for the `fed` states."""
        found, mesh = self._on_mesh(fetches, fed), self.scheme.mesh
        if (count := self.scheme.microbatches) > 1:
            rows = found.axes[-1].batch if DATA in self._axes else None
            along = Along(MICROBATCH, count, rows.own if rows else self.scheme.batch)
            graph, values = Spreader(along, found.graph).run({}, self._rows(found.graph, along))
            whole = {x.known[WHOLE] for x in values.values() if WHOLE in x.known}
            found.graph = unrolled(graph, whole, along, mesh.size(PIPELINE))
        dims = (item for x in found.axes if x.name != DATA for item in x.sizes(0).items())
        fixed = {name for name, size in dims if isinstance(size, int)}
        keeps_order = count > 1 or self.scheme.shard_parameters
        found.graph = bucket_collectives(found.graph, mesh.size(DATA), fixed, keeps_order)
        return found

    @without_collector()
    def for_rank(self, spread: Spread, rank: int) -> Block:
        mesh = self.scheme.mesh
        graph = with_sizes(spread.graph, spread.sizes({x: mesh.index(rank, x) for x in self._axes}))
        for at, op in enumerate(all_ops(graph.ops)):
            if isinstance(op, OnMesh):  # Microbatches' copies must not pass for one another.
                op.id, op.group = at, mesh.group(rank, op.along)
        if not self._stages:
            return graph
        homes = {name: self.layouts.by_name[name].stage for name in spread.states}
        return own_stage(graph, homes, mesh.group(rank, PIPELINE), rank)

    def _on_mesh(self, fetches: Sequence[Variable], fed: Collection[str]) -> Spread:
        states = {x.name for x in self.source.states()}.difference(fed)
        found = Spread(graph := self._prepared(fetches, states), states)
        found.forms = {name: (x, {}) for name, x in graph.vars.items()}
        if self._stages:
            homes = self.layouts.homes(graph, found.state_inputs, self._stages)
            for op, stage in stages_of(graph, self._stages, homes, (), found.state_inputs).items():
                op.pipeline_stage = stage
        for name in self._axes:
            if name == DATA and (sharded := self.layouts.sharded & states):
                found.after_pass(with_gathers(found.graph, sharded))
            batch = self.scheme.batch if name == DATA else None
            self._spread_along(found, Along(name, self.scheme.mesh.size(name), batch, fed=True))
        return found

    def _prepared(self, fetches: Sequence[Variable], states: Collection[str]) -> Block:
        """The needed ops as primitives and marks, each value computed once."""
        block, gradients = self.source.global_block(), self.layouts.gradient_marks(self._axes)
        graph = prune(block, block.sources(), fetches)
        if aliases := self.scheme.aliases(self.source):
            graph = with_sizes(graph, aliases)
        for op in graph.ops:  # An error then speaks of the user's own variables.
            if op.can_fail or op.requirements:
                op.part_of = Composite(op.type, op.requirements, ", ".join(map(repr, op.inputs)))
        graph = decompose(with_marks(graph, self._axes, states, gradients))
        graph = merge_equal_ops(merge_loops(graph))
        for op in all_ops(graph.ops):  # A rank's plan must check the conditions of composites too.
            if inherited := op.part_of and op.part_of.requirements:
                op.requirements = tuple(dict.fromkeys([*inherited, *op.requirements]))
                op.symbols = op.symbols.union(*(x.symbols for x in inherited))
        return graph

    def _rows(self, graph: Block, along: Along) -> dict[Variable, Split]:
        axes = ((x, self.row_axes.get(x.name)) for x in graph.inputs)
        return {x: Split(axis, along.batch) for x, axis in axes if along.batch and axis is not None}

    def _spread_along(self, spread: Spread, along: Along) -> None:
        spreader, states, layouts = Spreader(along, spread.graph), spread.state_inputs, self.layouts
        layouts.follow_marks(states, spreader)
        layouts.follow_weights(states, along)
        while True:
            spreader.likes = layouts.of_gradients(states, along)
            result = spreader.run(layouts.splits(states, along) | self._rows(spread.graph, along))
            if not layouts.follow_writes(spreader.split_writes, along):
                return spread.after_spreading(*result, along)


def _refuse_collectives(program: Program) -> None:
    if op := next(filter(communicates, program.global_block().ops), None):
        raise ProgramError(
            f"{op.type} splits the program across ranks by hand, so it cannot be made parallel "
            "too; run it with an Executor",
            op.location,
        )
