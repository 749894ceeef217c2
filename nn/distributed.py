"""Training across the processes that `mpiexec` starts. Without it there is one rank."""

from __future__ import annotations

from contextlib import AbstractContextManager

from ..compiler.spmd.mesh import PIPELINE
from ..executor.distributed.parallel import data_parallel, parallelize
from ..executor.distributed.ranks import join_early
from ..framework import Variable
from ..framework.context import building_with
from ..framework.errors import ArgumentError, describe
from ..framework.hints.calls import checked
from ..framework.runtime.job import current_job
from ..framework.types.shapes import as_axis, as_int
from ..ops.reduce.collectives import all_gather, all_reduce, broadcast, reduce_scatter

__all__ = [
    "all_gather",
    "all_reduce",
    "broadcast",
    "data_parallel",
    "get_rank",
    "get_world_size",
    "parallelize",
    "reduce_scatter",
    "shard",
    "stage",
]


def __dir__() -> list[str]:
    return __all__


@checked
def get_rank() -> int:
    """This process's number in the job, from 0."""
    return current_job().rank


@checked
def get_world_size() -> int:
    """How many ranks the job has."""
    return current_job().size


@checked
def shard(variable: Variable, axis: int, along: str) -> Variable:
    """Mark that the ranks `along` an axis of the mesh divide the variable's `axis`, and return it.

    The mark is saved with the program. It changes nothing on a mesh that lacks that axis.
    """
    if not isinstance(variable, Variable):
        raise ArgumentError(
            f"shard marks a variable, such as layer.weight, not {describe(variable)}"
        )
    if not isinstance(along, str) or not along or along == PIPELINE:
        hint = "; og.distributed.stage places ops along that" * (along == PIPELINE)
        raise ArgumentError(
            f'shard needs an axis of the mesh, such as "model", not {along!r}{hint}'
        )
    marks = dict(variable.shards) | {along: as_axis(axis, variable.ndim)}
    variable.shards = tuple(marks.items())
    variable.block.revision += 1
    return variable


@checked
def stage(k: int) -> AbstractContextManager[None]:
    """Mark the ops of a `with` statement, and their gradients, as stage `k` of a pipeline."""
    if not 0 <= as_int(k, "a stage") < 2**32:
        raise ArgumentError(f"stages count from 0, so there is no stage {k}")
    return building_with(stage=int(k))


join_early()
