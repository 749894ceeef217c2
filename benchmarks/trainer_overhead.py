"""What the Trainer adds to a step of the mlp workload, against a bare loop over ready feeds."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent))  # `python -P` leaves this folder out.

from with_opgraph import prepare, training_program
from workloads import WORKLOADS

import opgraph as og

ROUNDS, BATCHES, LIMIT = 15, 100, 0.1


def epochs(batches: int = BATCHES) -> tuple[Callable[[], object], Callable[[], object]]:
    """An epoch of the same rows in a bare loop, and shuffled by a Trainer, each on its program."""
    workload = WORKLOADS["mlp"]
    feeds = [prepare(workload.batch(index)) for index in range(batches)]
    data = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
    (program, loss), exe = training_program(workload), og.Executor()
    trainer = og.Trainer(training_program(workload)[0], progress=False)
    return (
        lambda: [float(exe.run(program, feed, [loss])[0]) for feed in feeds],
        lambda: trainer.fit(data, batch_size=len(feeds[0]["x"])),
    )


def step_seconds(epoch: Callable[[], object]) -> float:
    began = time.perf_counter()
    epoch()
    return (time.perf_counter() - began) / BATCHES


if __name__ == "__main__":
    runs = epochs()
    _, *rounds = ([step_seconds(run) for run in runs] for _ in range(1 + ROUNDS))  # One compiles.
    bare, trained = map(statistics.median, zip(*rounds, strict=True))
    added = trained / bare - 1
    print(
        f"A step of mlp: {1e3 * bare:.3f} ms in a bare loop, {1e3 * trained:.3f} ms in a Trainer, "
        f"{added:+.1%} (must be under {LIMIT:.0%}: {'met' if added < LIMIT else 'MISSED'})"
    )
