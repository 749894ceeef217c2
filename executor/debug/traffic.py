"""What a step on a mesh would send, and where its values would lie. It needs no job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...compiler.spmd.axis.placement import FIRST_ROW, OWN_ROWS, PARTIAL, Placement, Split, bounds
from ...compiler.spmd.mesh import DATA, PIPELINE
from ...compiler.spmd.mesh_ops import OnMesh, Receive
from ...compiler.spmd.partition import Partition, Spread
from ...compiler.spmd.scheme import Scheme
from ...framework import Block, Program, Variable
from ...framework.types.dims import estimate, evaluate, product, substitute
from ...ops.control.loops import Scan


@dataclass(frozen=True)
class Traffic:
    """The collectives of one kind, as the first rank of a stage runs them in one step."""

    stage: int
    role: str
    along: str
    type: str
    count: int
    bytes: int  # that the rank sends


@dataclass(frozen=True)
class Report:
    placements: dict[str, dict[str, str]]  # of each variable that the step uses, by the mesh's axis
    traffic: list[Traffic]
    state_bytes: list[int]  # on the first rank of each stage


def mesh_report(
    program: Program, fetches: Sequence[Variable], scheme: Scheme, sizes: Mapping[str, int]
) -> Report:
    """`sizes` are those of the whole batch."""
    partition, mesh = Partition(program, scheme), scheme.mesh
    spread, traffic, held = partition.spread(fetches), [], []
    rows = 0 if scheme.batch is None else evaluate(scheme.batch, sizes)
    sizes = {**sizes, str(FIRST_ROW): 0, str(OWN_ROWS): int(bounds(rows, mesh.size(DATA), 0)[1])}
    for stage, rank in enumerate(mesh.group(0, PIPELINE)):
        counts, sent = Counter[tuple[str, str, str]](), Counter[tuple[str, str, str]]()
        for op, times in _collectives(partition.for_rank(spread, rank), sizes):
            counts[kind := (op.role.value, op.along, op.type)] += times
            sent[kind] += times * _bytes_sent(op, sizes)
        traffic += [Traffic(stage, *kind, counts[kind], sent[kind]) for kind in counts]
        layouts = ((x, partition.layouts.by_name[x.name]) for x in program.states())
        shares = (
            x.dtype.itemsize * product(how.share_shape(x.shape, mesh, rank))
            for x, how in layouts
            if how.is_on(mesh, rank)
        )
        held.append(sum(shares))
    return Report(dict(_placements(partition, spread)), traffic, held)


def _placements(partition: Partition, spread: Spread) -> Iterator[tuple[str, dict[str, str]]]:
    graph = partition.source.global_block()
    for name in (name for name in graph.vars if name in spread.forms):
        x, how = spread.forms[name]
        found = {along: _in_words(placement) for along, placement in how.items()}
        if partition.scheme.mesh.size(PIPELINE) > 1:
            layout = partition.layouts.by_name.get(name)
            stage = x.op.pipeline_stage if x.op else layout and layout.stage
            found[PIPELINE] = "any stage" if stage is None else f"stage {stage}"
        yield name, found


def _in_words(placement: Placement) -> str:
    if isinstance(placement, Split):
        return f"split({placement.axis})"
    return "partial" if placement is PARTIAL else "whole"


def _collectives(block: Block, sizes: Mapping[str, int]) -> Iterator[tuple[OnMesh, int]]:
    """Each with how often it runs. A branch and a `while_loop` are taken to run once."""
    for op in block.ops:
        if isinstance(op, OnMesh) and len(op.group) > 1 and not isinstance(op, Receive):
            yield op, 1
        trips = estimate(substitute(op.length, sizes)) if isinstance(op, Scan) else 1
        for inner in op.blocks():
            yield from ((x, times * trips) for x, times in _collectives(inner, sizes))


def _bytes_sent(op: OnMesh, sizes: Mapping[str, int]) -> int:
    """On a ring, each of n ranks passes on (n - 1) / n of an array, and twice that to sum it."""
    given, *made = (
        estimate(substitute(product(x.shape), sizes)) * x.dtype.itemsize
        for x in (*op.inputs, *op.outputs)
    )
    if not made:
        return given
    whole, ranks = made[0] if op.type == "all_gather" else given, len(op.group)
    return whole * (1 + (op.type == "all_reduce")) * (ranks - 1) // ranks
