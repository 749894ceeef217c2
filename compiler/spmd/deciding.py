"""Decides the layout of each state: by its marks, and else by where its new value comes to lie."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ...framework import Block, Parameter, Program, State, Variable
from ...framework.block import Derivative
from ...framework.context import Role
from ...framework.io.files import optimizer_state
from ...framework.types.dims import estimate, product
from .axis.control import Spreader
from .axis.placement import Along, Split
from .layout import Cut, Layout
from .mesh import DATA
from .mesh_ops import Mark
from .scheme import Scheme
from .stages import stages_of


class Layouts:
    """Those of a program's states, by name. The `undecided` ones may yet change."""

    def __init__(self, program: Program, scheme: Scheme, known: Mapping[str, Layout]) -> None:
        self._program, self._scheme = program, scheme
        self.undecided = {x.name for x in program.states()} - known.keys()
        self.by_name = {**known, **dict.fromkeys(self.undecided, Layout())}
        # The weights that `shard_parameters` divides. A user's own mark comes first.
        weights = program.parameters() if scheme.shard_parameters else []
        self.sharded = {x.name for x in weights if _is_divisible(x) and DATA not in dict(x.shards)}

    def gradient_marks(self, axes: Sequence[str]) -> dict[str, list[Mark]]:
        """A gradient is split like its weight as soon as it is made, and so is never kept whole."""
        found, always = {}, [DATA] * (self._scheme.shard_parameters or self._scheme.shard_optimizer)
        for request in self._program.global_block().requests:
            for x, gradient in zip(request.subjects, request.results, strict=True):
                if request.kind is Derivative.GRAD and isinstance(x, Parameter):
                    own = [along for along in axes if along in (*dict(x.shards), *always)]
                    found[gradient.name] = [Mark(along=along, like=x.name) for along in own]
        return found

    def homes(
        self, graph: Block, states: Collection[Variable], places: Mapping[int, int]
    ) -> dict[Variable, int]:
        """The stage of each state that has one. A single number, such as a count, is on all."""
        found = {x: at for x in states if (at := self.by_name[x.name].stage) is not None}
        if homeless := {x for x in states if x.name in self.undecided and x.ndim}:
            stages_of(graph, places, found, homeless, states)
            self.by_name |= {x.name: Layout(stage=found.get(x)) for x in homeless}
        return found

    def splits(self, states: Sequence[Variable], along: Along) -> dict[Variable, Split]:
        cuts = ((x, self.by_name[x.name].cut_along(along.name)) for x in states)
        return {x: cut.split(x.shape, along) for x, cut in cuts if cut}

    def of_gradients(self, states: Sequence[Variable], along: Along) -> dict[str, Split]:
        """What `gradient_marks` mean. With `shard_optimizer` a whole weight's is split too."""
        shards = along.name == DATA and self._scheme.shard_optimizer
        found = {
            x: _even_cut(x, along).split(x.shape, along)
            for x in states
            if shards and _is_divisible(x)
        }
        return {x.name: split for x, split in (found | self.splits(states, along)).items()}

    def follow_marks(self, states: Sequence[Variable], spreader: Spreader) -> None:
        along = spreader.along
        for x in (x for x in states if x.name in self.undecided and 0 not in x.shape):
            if (axis := dict(self._program.var(x.name).shards).get(along.name)) is not None:
                cut = Cut.of(spreader.split_on(x, axis), x.shape, along)
                self._add(x, cut or Cut(along.name, axis))
            elif along.name == DATA and x.name in self.sharded:
                self._add(x, _even_cut(x, along))

    def follow_weights(self, states: Sequence[Variable], along: Along) -> None:
        """A table's moments are split like it, even if a sparse update writes only some rows."""
        block, by_name = self._program.global_block(), {x.name: x for x in states}
        for weight in (
            x for x in self._program.parameters() if x in block.writes and self.undecided
        ):
            if cut := self.by_name[weight.name].cut_along(along.name):
                for x in map(by_name.__getitem__, _moments_of(weight, block) & self.undecided):
                    if x.shape == by_name[weight.name].shape and not self.splits([x], along):
                        self._add(x, cut)

    def follow_writes(self, writes: Mapping[Variable, Split], along: Along) -> bool:
        """A state stays split if its new value is, as a split weight's moment. Tell if one does."""
        free, scheme = self.undecided, self._scheme
        if along.name == DATA and scheme.shard_optimizer and not scheme.shard_parameters:
            free = free & optimizer_state(self._program)
        whole = (x for x in writes if x.name in free and not self.splits([x], along))
        cuts = {x: cut for x in whole if (cut := Cut.of(writes[x], x.shape, along))}
        for x, cut in cuts.items():
            self._add(x, cut)
        return bool(cuts)

    def _add(self, x: Variable, cut: Cut) -> None:
        before = self.by_name[x.name]
        self.by_name[x.name] = before._replace(cuts=(*before.cuts, cut))


def _moments_of(weight: Variable, block: Block) -> set[str]:
    """The other state that its update reads, leaving out what comes through single numbers."""
    seen, unvisited = set[Variable](), [block.writes[weight].inputs[1]]
    while unvisited:
        if (x := unvisited.pop()).ndim and x not in seen:
            seen.add(x)
            unvisited += x.op.inputs if x.op and x.op.role is Role.UPDATE else ()
    return {x.name for x in seen if type(x) is State}


def _is_divisible(x: Variable) -> bool:
    return estimate(product(x.shape)) > 1


def _even_cut(x: Variable, along: Along) -> Cut:
    """On the first axis, whose parts are joined without a copy, unless that is short."""
    sizes = list(map(estimate, x.shape))
    return Cut(along.name, 0 if sizes[0] >= 4 * along.size else sizes.index(max(sizes)))
