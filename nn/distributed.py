"""Training across the processes that `mpiexec` starts. Without it there is one rank."""

from __future__ import annotations

from ..executor.distributed.parallel import data_parallel
from ..executor.distributed.ranks import join_early
from ..framework.hints.calls import checked
from ..framework.runtime.job import current_job
from ..ops.reduce.collectives import all_gather, all_reduce, broadcast, reduce_scatter

__all__ = [
    "all_gather",
    "all_reduce",
    "broadcast",
    "data_parallel",
    "get_rank",
    "get_world_size",
    "reduce_scatter",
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


join_early()
