"""The benchmark's models at small sizes."""

import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import workloads as w
from with_opgraph import prepare, training_program


def _built(workload):
    """The program, its loss, and feeds of which the last is a smaller batch, if one is allowed."""
    last = None if isinstance(workload.model, w.Gates | w.Decoder) else workload.batch_size - 1
    batches = [workload.batch(0), workload.batch(0), workload.batch(1), workload.batch(2, last)]
    return *training_program(workload), list(map(prepare, batches))


_WORKLOADS = {
    "tiny": w.WORKLOADS["tiny"],
    "cnn": w.Workload(w.Cnn(12, (3, 8, 12)), 6, w.Adam()),
    "transformer": w.Workload(w.Transformer(32, 2, 24, depth=2, classes=100), 3, w.Adam()),
    "gpt2 in bfloat16": w.Workload(
        w.Transformer(32, 2, 16, depth=1, classes=101, gpt2=True), 3, w.Adam(0.01), bfloat16=True
    ),
    "bags": w.Workload(w.Bags(500, 16, 5, 24), 40, w.Sgd(1.0)),
    "gates": w.Workload(w.Gates(130, 512), 130, w.Sgd(10.0)),
    "lstm": w.Workload(w.Lstm(6, 16, 7), 5, w.Adam()),
    "physics": w.Workload(w.Burgers((2, 20, 20)), 200, w.Adam()),
    "decoding in bfloat16": w.Workload(w.Decoder(96, 2, 6, 2, 64, 40, 100), 1, None, bfloat16=True),
}
MODELS = {name: partial(_built, workload) for name, workload in _WORKLOADS.items()}
