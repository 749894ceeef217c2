"""How much faster two single-threaded ranks train the transformer than one, beside PyTorch's DDP.

All take the same global batches. They run in turns, each as a job of its own on this host.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent))  # `python -P` leaves this folder out.

from measure import LOSS_TOLERANCE
from workloads import WORKLOADS, Batch

WORKLOAD, ROUNDS, WARM_UP, STEPS, MUST = WORKLOADS["transformer"], 3, 2, 8, 1.7
RANK, SIZE = (int(os.environ.get(f"PMI_{name}", n)) for name, n in (("RANK", 0), ("SIZE", 1)))
LOOPBACK = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]

Step = Callable[[Batch], float]


def with_opgraph(store: str, shards: bool = False) -> Step:
    from with_opgraph import prepare, training_program

    import opgraph as og

    (program, loss), exe = training_program(WORKLOAD), og.Executor(threads=1)
    if SIZE > 1:
        program = og.distributed.data_parallel(program, shard_optimizer=shards)
    return lambda batch: float(exe.run(program, prepare(batch), [loss])[0])


def with_torch(store: str) -> Step:
    import torch
    from with_torch import Transformer, prepare

    torch.set_num_threads(1)
    model = Transformer(WORKLOAD.model)
    for name, values in WORKLOAD.weights():
        model.get_parameter(name).detach().copy_(torch.from_numpy(values))
    if SIZE > 1:
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=RANK, world_size=SIZE)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), WORKLOAD.optimizer.lr, fused=True)

    def step(batch: Batch) -> float:
        x, labels = prepare(batch)
        loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if SIZE > 1:
            torch.distributed.all_reduce(loss.detach())
        return loss.item() / SIZE

    return step


BUILDERS = {
    "opgraph": with_opgraph,
    "opgraph, shard_optimizer": lambda store: with_opgraph(store, shards=True),
    "PyTorch": with_torch,
}


def work(name: str, store: str) -> None:
    step, losses, seconds = BUILDERS[name](store), [], []
    for index in range(WARM_UP + STEPS):
        batch = tuple(np.split(x, SIZE)[RANK] for x in WORKLOAD.batch(index))
        began = time.perf_counter()
        losses.append(step(batch))
        seconds.append(time.perf_counter() - began)
    if RANK == 0:
        print(json.dumps([losses, statistics.median(seconds[WARM_UP:])]), flush=True)


def job(name: str, ranks: int) -> tuple[list[float], float]:
    """The losses, and the median step."""
    mpiexec = [str(Path(sys.executable).with_name("mpiexec")), *LOOPBACK, "-n", str(ranks)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [*mpiexec, sys.executable, "-P", __file__, name, f"{folder}/store"]
        return json.loads(subprocess.check_output(command, env=env))


def main() -> None:
    jobs = [(name, ranks) for name in BUILDERS for ranks in (1, 2) if ranks > 1 or "," not in name]
    rounds = [{key: job(*key) for key in jobs} for _ in range(ROUNDS)]
    for key, (losses, _) in rounds[0].items():
        np.testing.assert_allclose(losses, rounds[0][jobs[0]][0], LOSS_TOLERANCE, err_msg=str(key))
    print("| | 1 rank, ms | 2 ranks, ms | speed-up | in each round |\n|---|--:|--:|--:|---|")
    gains = {}
    for name in BUILDERS:
        one, two = (
            np.array([found[key][1] for found in rounds])
            for key in ((name.partition(",")[0], 1), (name, 2))
        )
        gains[name], each = np.median(one / two), ", ".join(f"{x:.2f}" for x in one / two)
        times = f"{1e3 * np.median(one):.0f} | {1e3 * np.median(two):.0f}"
        print(f"| {name} | {times} | {gains[name]:.2f} | {each} |")
    print(f"\nopgraph must gain {MUST}: {'met' if gains['opgraph'] >= MUST else 'MISSED'}")


if __name__ == "__main__":
    work(*sys.argv[1:]) if sys.argv[1:] else main()
