"""Starts a benchmark's job on this host, and times steps of one rank and of all in shuffled turns.

A change in the machine's speed then meets all alike. For a step of one rank, the others sleep.
"""

from __future__ import annotations

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from measure import LOSS_TOLERANCE

import opgraph as og

RANKS, WARM_UP = 2, 2
LOOPBACK = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
MPIEXEC = [str(Path(sys.executable).with_name("mpiexec")), *LOOPBACK]


class Contender(NamedTuple):
    step: Callable[[int], float | None]  # It takes the step's number, and gives a loss to compare.
    against: str | None = None  # the contender of one rank that it is held against, if it has more


def compare(contenders: Callable[[], Mapping[str, Contender]], rounds: int) -> None:
    """Run this script again as a job, unless it is one, and print the speed-ups."""
    if og.distributed.get_world_size() == 1:
        command = [
            *MPIEXEC,
            "-n",
            str(RANKS),
            "-bind-to",
            "core",
            sys.executable,
            "-P",
            sys.argv[0],
        ]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(subprocess.call([*command, folder], env=env))
    rank, store = og.distributed.get_rank(), f"file://{sys.argv[1]}/store"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    seconds = _measured(named := contenders(), rounds, rank)
    torch.distributed.destroy_process_group()
    if rank == 0:
        _report(named, seconds)


def _measured(named: Mapping[str, Contender], rounds: int, rank: int) -> dict[str, list[float]]:
    seconds = defaultdict(list)
    for index in range(WARM_UP + rounds):
        losses = []
        for name in random.Random(index).sample(list(named), len(named)):
            torch.distributed.barrier()
            if named[name].against or not rank:
                began, loss = time.perf_counter(), named[name].step(index)
                seconds[name] += [time.perf_counter() - began] * (index >= WARM_UP)
                losses += [] if loss is None else [loss]
        np.testing.assert_allclose(losses, losses[0], LOSS_TOLERANCE)
    return seconds


def _report(named: Mapping[str, Contender], seconds: Mapping[str, list[float]]) -> None:
    print(f"| | 1 rank, ms | {RANKS} ranks, ms | speed-up | its quartiles | of the fastest steps |")
    print("|---|--:|--:|--:|---|--:|")
    for name, (_, against) in named.items():
        if against:
            one, many = np.array(seconds[against]), np.array(seconds[name])
            low, gain, high = np.percentile(one / many, [25, 50, 75])
            times = f"{1e3 * np.median(one):.0f} | {1e3 * np.median(many):.0f}"
            spread = f"{low:.2f} to {high:.2f} | {one.min() / many.min():.2f}"
            print(f"| {name} | {times} | {gain:.2f} | {spread} |")
