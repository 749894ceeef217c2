"""A pipeline's stages: which one runs each op, and what one rank runs of the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ... import ops
from ...framework import Block, OperatorWithKernel, Variable
from ...framework.context import Role, building_with
from ...framework.errors import ProgramError
from ...framework.liveness import dependents
from ...framework.rewrite import close, empty_like, rewrite_ops
from ...framework.types.dims import estimate, product, symbols_of
from .mesh import PIPELINE
from .mesh_ops import Receive, Reduce, Send, add_op, added


def folded_stages(block: Block, ranks: int) -> dict[int, int]:
    """The place along the pipeline of each marked stage. Neighbours share one if need be."""
    if ranks == 1:
        return {}
    marks = {op.pipeline_stage for op in block.ops if op.role is not Role.UPDATE}
    stages = sorted(x for x in marks if x is not None)
    if len(stages) < ranks:
        raise ProgramError(
            f"the mesh has {PIPELINE}={ranks}, but the program has "
            f"{f'only the stages {stages}' if stages else 'no stages'}; "
            "build its parts under `with og.distributed.stage(k):`, outside any branch or loop"
        )
    return {stage: at * ranks // len(stages) for at, stage in enumerate(stages)}


def stages_of(
    graph: Block,
    places: Mapping[int, int],
    homes: dict[Variable, int],
    homeless: Collection[Variable],
    states: Collection[Variable],
) -> dict[OperatorWithKernel, int | None]:
    """Each op's stage, or None if every stage that needs its result computes that itself.

    `homes` has the stages of `states`. A `homeless` one is added with the first that reads it.
    """
    stage, found = dict(homes), {}
    active = dependents(graph.ops, set(graph.inputs).difference(states))
    made_of = {x: {x} for x in homeless}  # for values that have no stage yet

    def stage_of(op: OperatorWithKernel, waiting: Collection[Variable]) -> int | None:
        def pull(x: Variable) -> tuple[bool, int]:
            """An op without a mark goes on with the forward pass, or else to its largest input."""
            return x in active, stage[x] if op.role is Role.FORWARD else estimate(product(x.shape))

        staged = [x for x in op.inputs if x in stage]
        if op.writes_state and op.inputs[0] not in waiting:
            return stage.get(op.inputs[0])
        if op.binds or not (staged or waiting):
            return None
        if op.pipeline_stage is not None and op.role is not Role.UPDATE:
            return places.get(op.pipeline_stage, max(places.values()))
        return stage[max(staged, key=pull)] if staged else None

    for op in graph.ops:
        waiting = {y for x in op.inputs for y in made_of.get(x, ()) if y not in homes}
        own = found[op] = stage_of(op, waiting)
        if own is None:
            made_of |= dict.fromkeys(op.outputs, waiting)
        else:
            homes |= dict.fromkeys(waiting, own)
            stage |= dict.fromkeys([*waiting, *op.outputs], own)
    return found


def own_stage(
    source: Block, homes: Mapping[str, int | None], group: tuple[int, ...], rank: int
) -> Block:
    """What `rank` runs, as one of the pipeline's `group`. Every stage gets the outputs.

    A value is sent as soon as it is made, and received just before it is used. All stages follow
    one order of the ops, and a sender never waits, so none can wait for ever.
    """
    index, (needs, runs) = group.index(rank), _demands(source, len(group))
    keys = {x: at for at, x in enumerate(source.vars.values())}
    graph, values = empty_like(source)

    def home(x: Variable) -> int | None:
        return x.op.pipeline_stage if x.op else homes.get(x.name)

    def send(variables: Sequence[Variable]) -> None:
        for x in (x for x in variables if home(x) == index):
            for other in sorted(needs[x] - {index}):
                add_op(
                    Send(along=PIPELINE, group=group, peer=group[other], key=keys[x]), [values[x]]
                )

    def receive(variables: Sequence[Variable]) -> None:
        for x in (x for x in variables if x not in values):
            op = Receive(along=PIPELINE, peer=group[home(x) or 0], key=keys[x])
            add_op(op, [], x.type)
            values[x] = op.outputs[0]

    values = {x: y for x, y in values.items() if home(x) in (None, index)}
    with building_with(block=graph):
        send(source.inputs)
        for op in (op for op in source.ops if index in runs[op]):
            with building_with(role=op.role, location=op.location):
                receive(op.inputs)
                rewrite_ops(graph, [op], values)
                send(op.outputs)
        receive(source.outputs)
        if not any(op.communicates for op in graph.ops):  # Then its updates wait for the others.
            added(
                Reduce(along=PIPELINE, group=(rank,)).with_attributes(has_effect=True),
                ops.zeros([0]),
            )
    return close(graph, [values[x] for x in source.outputs])


def _demands(
    graph: Block, count: int
) -> tuple[Mapping[object, set[int]], Mapping[OperatorWithKernel, set[int]]]:
    """The stages that need each value and each dim, and those that run each op."""
    needs: dict[object, set[int]] = defaultdict(set, {x: set(range(count)) for x in graph.outputs})
    runs = {}
    for op in reversed(graph.ops):
        for x in op.outputs:  # A stage must know the shape of what it receives.
            for name in symbols_of(x.shape):
                needs[name] |= needs[x]
        wanted = set(range(count * op.has_effect)).union(
            needs[op.binds], *(needs[x] for x in op.outputs)
        )
        runs[op] = wanted if op.pipeline_stage is None else {op.pipeline_stage}
        for key in (*op.inputs, *op.symbols):
            needs[key] |= runs[op]
    return needs, runs
