"""Saves small programs as people make them, each with what it gives next, in a release's folder.

Run it with that release installed: `python -P tests/saved/write_recipes.py NAME`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

import opgraph as og

FEED = {
    "x": np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3),
    "ids": np.array([0, 3, 3, 1]),
}
LOOP = """<ir_version: 9, opset_import: ["": 17]>
g (float[n, 3] x, int64[n] ids, float[3] w = {1, 2, 3}) => (float out) <int64 trips = {3}> {
    y = Loop(trips, "", x) <body = b (int64 i, bool c, float[n, 3] v) => (bool d, float[n, 3] u)
        { d = Identity(c) m = Mul(v, w) u = Tanh(m) }>
    out = ReduceSumSquare<keepdims = 0>(y)
}"""


class Tied(og.nn.Module):
    def __init__(self):
        self.table, self.head = og.nn.Embedding(5, 3), og.nn.Linear(3, 5, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


def assigned(x, ids):
    total = og.create_global_var([3], 0.0, name="total")
    og.sum(og.assign(total, total + og.sum(x, 0))).named("out")


def dims(x, ids):
    clock, _ = og.scan(lambda t, row: (t + 0.1, row), 0.0, x)
    (og.sum(og.cast(x[1:], "float64") * (2 * np.pi / x.shape[0])) + clock).named("out")


def tied(x, ids):
    og.optimizer.SGD(0.1, momentum=0.9).minimize(og.cross_entropy(Tied()(ids), ids).named("out"))


def lazy(x, ids):
    loss = og.mse_loss(og.nn.Embedding(5, 3)(ids), x).named("out")
    og.optimizer.Adam(0.1, lazy_mode=True, clip_grad_norm=1.0).minimize(loss)


def mixed(x, ids):
    loss = og.cross_entropy(og.nn.Linear(3, 4)(x), ids).named("out")
    og.optimizer.AdamW(0.1, accumulate_steps=2).minimize(loss)
    return og.amp(loss.program, "float16", loss_scale=4, growth_interval=2)


def one_of_two_clones(x, ids):
    first, second = og.nn.Linear(3, 3), og.nn.Linear(3, 4)
    og.cross_entropy(second(first(x)), ids).named("out")
    clones = [x.program.clone(), x.program.clone()]
    for clone, layer in zip(clones, (first, second), strict=True):
        with og.program_guard(clone):
            og.optimizer.Adam(0.1).minimize("out", layer.parameters())
    return clones[1]


def imported(x, ids):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(LOOP), path := Path(folder, "loop.onnx"))
        with og.program_guard(og.from_onnx(path)) as program:
            og.optimizer.SGD(0.1).minimize("out")
    return program


def next_values(program, exe):
    """What two runs of the test clone give, and then two of the program."""
    test = program.clone(for_test=True)
    return np.array([exe.run(x, FEED, ["out"])[0] for x in (test, test, program, program)])


def write(folder):
    folder.mkdir(parents=True)
    exe, values = og.Executor(compile=False), {}
    for recipe in (assigned, dims, tied, lazy, mixed, one_of_two_clones, imported):
        with og.program_guard(og.Program(seed=3)) as program:
            program = recipe(og.data("x", ["n", 3]), og.data("ids", ["n"], "int64")) or program
        for _ in range(3):
            exe.run(program, FEED, ["out"])
        og.save(program, folder / f"{recipe.__name__}.opg")
        values[recipe.__name__] = next_values(program, exe)
    np.savez(folder / "values.npz", **values)


if __name__ == "__main__":
    write(Path(__file__).parent / sys.argv[1] / "recipes")
