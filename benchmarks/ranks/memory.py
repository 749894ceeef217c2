"""The peak memory of each of four ranks that divide a 100M-parameter GPT, and of one process.

Each builds the model, compiles it from nothing, takes three steps with Adam, and saves checkpoints.
The ranks also load one, which would add a second copy of the state to the one process.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.extend(map(str, Path(__file__).parents[:2]))  # `python -P` leaves these folders out.

import gpt
import numpy as np
from worker import forget_peak_memory, peak_memory

import opgraph as og

SIZES, ROWS, RANKS = gpt.Sizes(layers=12, width=768, heads=12, words=10_000, length=64), 4, 4
LOOPBACK = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]


def train(folder: Path) -> None:
    forget_peak_memory()
    idle, data, path = peak_memory(), gpt.batch(SIZES, ROWS, 0), folder / "model.opg"
    program = gpt.training_program(SIZES)
    trainer = og.Trainer(program, [og.Checkpoint(path, 99)], progress=False, shard_parameters=True)
    trainer.fit(data, steps=2)
    if og.distributed.get_world_size() > 1:
        og.load_state(program, path)
    (last,) = trainer.fit(data, steps=1)
    count = sum(int(np.prod(x.shape)) for x in program.parameters())
    found = {"MiB": (peak_memory() - idle) / 2**20, "loss": last["loss"], "parameters": count}
    (folder / f"{og.distributed.get_rank()}.json").write_text(json.dumps(found))


def measured(ranks: int) -> list[dict[str, float]]:
    mpiexec = [str(Path(sys.executable).with_name("mpiexec")), *LOOPBACK, "-n", str(ranks)]
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"OPGRAPH_CACHE_DIR": f"{folder}/kernels"}
        subprocess.run([*mpiexec, sys.executable, "-P", __file__, folder], check=True, env=env)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]


def main() -> None:
    (one,), many = measured(1), measured(RANKS)
    np.testing.assert_allclose([x["loss"] for x in many], one["loss"], 1e-4)
    print(f"{one['parameters']:,} parameters\n")
    print("| | MiB beyond an idle process | share |\n|---|--:|--:|")
    for name, found in {
        "one process": one,
        **{f"rank {at}": x for at, x in enumerate(many)},
    }.items():
        print(f"| {name} | {found['MiB']:,.0f} | {found['MiB'] / one['MiB']:.0%} |")


if __name__ == "__main__":
    train(Path(sys.argv[1])) if sys.argv[1:] else main()
