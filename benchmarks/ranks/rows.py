"""How much faster two single-threaded ranks train the transformer than one, beside PyTorch's DDP.

Two ranks that each train a model of their own on half the batch show what the machine allows.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

sys.path.extend(map(str, Path(__file__).parents[:2]))  # `python -P` leaves these folders out.

import torch
import with_opgraph
import with_torch
from turns import RANKS, Contender, compare
from workloads import WORKLOADS, Batch

import opgraph as og

WORKLOAD, ROUNDS = WORKLOADS["transformer"], 30

Step = Callable[[int], float]


@cache
def own_rows(index: int, ranks: int) -> Batch:
    return tuple(np.split(x, ranks)[og.distributed.get_rank()] for x in WORKLOAD.batch(index))


def opgraph_step(ranks: int, sends: bool = True, **options: bool) -> Step:
    (program, loss), exe = with_opgraph.training_program(WORKLOAD), og.Executor(threads=1)
    if ranks > 1 and sends:
        program = og.distributed.data_parallel(program, **options)
    return lambda at: float(exe.run(program, with_opgraph.prepare(own_rows(at, ranks)), [loss])[0])


def silent_step() -> Callable[[int], None]:
    own = opgraph_step(RANKS, sends=False)

    def step(index: int) -> None:
        own(index)
        torch.distributed.barrier()

    return step


def torch_step(ranks: int) -> Step:
    model = with_torch.Transformer(WORKLOAD.model)
    for name, values in WORKLOAD.weights():
        model.get_parameter(name).detach().copy_(torch.from_numpy(values))
    if ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), WORKLOAD.optimizer.lr, fused=True)

    def step(index: int) -> float:
        x, labels = with_torch.prepare(own_rows(index, ranks))
        loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if ranks > 1:
            torch.distributed.all_reduce(loss.detach())
        return loss.item() / ranks

    return step


def contenders() -> dict[str, Contender]:
    return {
        "one": Contender(opgraph_step(1)),
        "opgraph": Contender(opgraph_step(RANKS), "one"),
        "opgraph, `shard_optimizer`": Contender(opgraph_step(RANKS, shard_optimizer=True), "one"),
        "opgraph's ranks sending nothing": Contender(silent_step(), "one"),
        "one of PyTorch": Contender(torch_step(1)),
        "PyTorch's DistributedDataParallel, on gloo": Contender(
            torch_step(RANKS), "one of PyTorch"
        ),
    }


if __name__ == "__main__":
    compare(contenders, ROUNDS)
