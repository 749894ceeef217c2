"""This process's place among those that a launcher such as `mpiexec` has started."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

# The variables for the rank and the size: in the job, and on this host. Slurm comes last, since
# an mpiexec may run inside one of its steps.
_LAUNCHERS = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
)
# Set by a rank, it tells the processes that it starts that they are none.
JOINED = "OPGRAPH_RANK_PID"


@dataclass(frozen=True)
class Job:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks on this host
    local_size: int = 1


def current_job() -> Job:
    """What the environment says. It imports no MPI."""
    own = str(os.getpid())
    if os.environ.get("OPGRAPH_MPI") == "0" or os.environ.get(JOINED, own) != own:
        return Job()
    found = [[_number(name) for name in names] for names in _LAUNCHERS]
    rank, size = next(((r, n) for r, n, *_ in found if 0 <= r < n), (0, 1))
    local = next(((r, n) for *_, r, n in found if 0 <= r < n <= size), (0, 1))
    return Job(rank, size, *local)


def _number(name: str) -> int:
    """Its value, or -1. Of a list such as Slurm's `4(x2),3` for three hosts, this host's."""
    text = os.environ.get(name, "")
    if text.isdecimal():
        return int(text)
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text) if name.endswith("PER_NODE") else []
    counts = [int(count) for count, hosts in runs for _ in range(int(hosts or 1))]
    host = _number("SLURM_NODEID") if counts else -1
    return counts[host] if 0 <= host < len(counts) else -1
