"""How much faster two single-threaded ranks train the transformer than one, beside PyTorch's DDP.

One job on this host takes a step of each in shuffled turns, on the same global batch, so that a
change in the machine's speed meets all alike. For a step of one rank, the other sleeps. Two
ranks that each train a model of their own on half the batch show the most that the machine allows.
"""

from __future__ import annotations

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent))  # `python -P` leaves this folder out.

import torch
import with_opgraph
import with_torch
from measure import LOSS_TOLERANCE
from workloads import WORKLOADS, Batch

import opgraph as og

WORKLOAD, RANKS, WARM_UP, ROUNDS, MUST = WORKLOADS["transformer"], 2, 2, 30, 1.7
LOOPBACK = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
SHARDED, SILENT = "opgraph, `shard_optimizer`", "opgraph's ranks sending nothing"

Step = Callable[[Batch], float]


def opgraph_step(ranks: int, shards: bool = False) -> Step:
    (program, loss), exe = with_opgraph.training_program(WORKLOAD), og.Executor(threads=1)
    if ranks > 1:
        program = og.distributed.data_parallel(program, shard_optimizer=shards)
    return lambda batch: float(exe.run(program, with_opgraph.prepare(batch), [loss])[0])


def torch_step(ranks: int) -> Step:
    model = with_torch.Transformer(WORKLOAD.model)
    for name, values in WORKLOAD.weights():
        model.get_parameter(name).detach().copy_(torch.from_numpy(values))
    if ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), WORKLOAD.optimizer.lr, fused=True)

    def step(batch: Batch) -> float:
        x, labels = with_torch.prepare(batch)
        loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if ranks > 1:
            torch.distributed.all_reduce(loss.detach())
        return loss.item() / ranks

    return step


def measure(rank: int) -> dict[tuple[str, int], list[float]]:
    """The seconds of each step, by the framework and its number of ranks."""
    steps = {("opgraph", n): opgraph_step(n) for n in (1, RANKS)}
    steps |= {(SHARDED, RANKS): opgraph_step(RANKS, shards=True), (SILENT, RANKS): opgraph_step(1)}
    steps |= {("PyTorch", n): torch_step(n) for n in (1, RANKS)}
    seconds = defaultdict(list)
    for index in range(WARM_UP + ROUNDS):
        batch, losses = WORKLOAD.batch(index), []
        for (name, ranks), step in random.Random(index).sample(list(steps.items()), len(steps)):
            torch.distributed.barrier()
            if rank < ranks:
                own, began = tuple(np.split(x, ranks)[rank] for x in batch), time.perf_counter()
                loss = step(own)
                if name == SILENT:
                    torch.distributed.barrier()
                else:
                    losses.append(loss)
                seconds[name, ranks] += [time.perf_counter() - began] * (index >= WARM_UP)
        np.testing.assert_allclose(losses, losses[0], LOSS_TOLERANCE)
    return seconds


def report(seconds: dict[tuple[str, int], list[float]]) -> None:
    print(f"| | 1 rank, ms | {RANKS} ranks, ms | speed-up | its quartiles | of the fastest steps |")
    print("|---|--:|--:|--:|---|--:|")
    gains = {}
    for name in ("opgraph", SHARDED, SILENT, "PyTorch"):
        alone = name if name == "PyTorch" else "opgraph"
        one, many = np.array(seconds[alone, 1]), np.array(seconds[name, RANKS])
        low, gains[name], high = np.percentile(one / many, [25, 50, 75])
        times = f"{1e3 * np.median(one):.0f} | {1e3 * np.median(many):.0f}"
        spread = f"{low:.2f} to {high:.2f} | {one.min() / many.min():.2f}"
        print(f"| {name} | {times} | {gains[name]:.2f} | {spread} |")
    print(f"\nopgraph must gain {MUST}: {'met' if gains['opgraph'] >= MUST else 'MISSED'}")


def main() -> None:
    if og.distributed.get_world_size() == 1:
        mpiexec = [str(Path(sys.executable).with_name("mpiexec")), *LOOPBACK, "-n", str(RANKS)]
        mpiexec += ["-bind-to", "core"]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(subprocess.call([*mpiexec, sys.executable, "-P", __file__, folder], env=env))
    rank, store = og.distributed.get_rank(), f"file://{sys.argv[1]}/store"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    seconds = measure(rank)
    torch.distributed.destroy_process_group()
    if rank == 0:
        report(seconds)


if __name__ == "__main__":
    main()
