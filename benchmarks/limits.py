"""How cost grows with a program's size, very large tensors and files, and memory over long runs.

Each measurement has a process of its own, with an empty kernel cache. Name some to run only those.
"""

from __future__ import annotations

import gc
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import opgraph as og

MOST_GROWTH, MOST_SECONDS, MOST_LEAKED = 15, 30, 5.0  # a ratio, seconds, MiB
TRAINING_OPS, LARGE = 10_000, 2**31 + 4099
FEED = {"x": np.linspace(-1, 1, 64, dtype=np.float32).reshape(4, 16)}


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def chain_seconds(ops: int) -> dict[str, float]:
    """The processor time of each thing that is done to a chain of that many ops."""
    seconds: dict[str, float] = {}

    def timed(name: str, action: Callable[[], Any]) -> Any:
        began = time.process_time()
        result = action()
        seconds[name] = time.process_time() - began
        return result

    def build() -> og.Program:
        with og.program_guard(og.Program()) as program:
            h = og.data("x", ["batch", 16])
            for position in range(ops):
                h = (og.sin, og.tanh)[position % 2](h)
            h.named("y")
        return program

    program = timed("build", build)
    timed("differentiate", partial(og.gradients, program.var("y"), program.var("x")))
    timed("save", partial(og.save, program, "chain.opg"))
    timed("print", partial(str, program))
    timed("clone", program.clone)
    timed("run uncompiled", partial(og.Executor(compile=False).run, program, FEED, ["x@GRAD"]))
    del program
    timed("drop", gc.collect)
    timed("load", partial(og.load, "chain.opg"))
    gc.collect()
    return seconds


def chain() -> None:
    tries = [chain_seconds(10_000) for _ in range(3)]
    for name, large in chain_seconds(100_000).items():
        small = sorted(seconds[name] for seconds in tries)[1]
        met = verdict(large / small <= MOST_GROWTH)
        print(f"{name}: {small:.2f} s for 10,000 ops, {large:.1f} s for 100,000,", end=" ")
        print(f"{large / small:.1f} times (at most {MOST_GROWTH}: {met})")


def building(link: Callable[[og.Variable], og.Variable], count: int, path: str) -> None:
    """A chain of `count` links is built, differentiated, saved and loaded."""
    times = [time.process_time()]
    with og.program_guard(og.Program()) as program:
        h = x = og.data("x", ["batch", 16])
        for _ in range(count):
            h = link(h)
    times.append(time.process_time())
    og.gradients(h, [x, *program.parameters()])
    times.append(time.process_time())
    og.save(program, path)
    times.append(time.process_time())
    og.load(path)
    times.append(time.process_time())
    parts = zip(("build", "differentiate", "save", "load"), np.diff(times), strict=True)
    print(f"{count:,} links, by way of {path}: {times[-1] - times[0]:.1f} s", end=" ")
    print(f"({', '.join(f'{name} {seconds:.1f}' for name, seconds in parts)})")


def deep_mlp(x: og.Variable, layers: int) -> og.Variable:
    for _ in range(layers):
        x = og.tanh(og.nn.Linear(16, 16)(x))
    return x


def elementwise_chain(x: og.Variable, links: int) -> og.Variable:
    x = x * og.create_parameter([16], initializer=1)
    for link in range(links):
        x = (og.tanh, og.sigmoid, og.erfc)[link % 3](x * (1 + link / links) + 0.1)
    return x


def fan_out(x: og.Variable, branches: int) -> og.Variable:
    h = og.nn.Linear(16, 16)(x)
    return og.concat([og.tanh(h * (1 + branch / branches)) for branch in range(branches)], 1)


def unrolled_rnn(x: og.Variable, steps: int) -> og.Variable:
    h, gates = x, og.nn.Linear(32, 32)
    for _ in range(steps):
        gate, new = og.chunk(gates(og.concat([x, h], 1)), 2, 1)
        h = h + og.sigmoid(gate) * (og.tanh(new) - h)
    return h


def training_program(
    model: Callable[[og.Variable, int], og.Variable], size: int
) -> tuple[og.Program, og.Variable]:
    with og.program_guard(og.Program()) as program:
        loss = og.mean(model(og.data("x", ["batch", 16]), size) ** 2)
        og.optimizer.Adam(1e-3).minimize(loss)
    return program, loss


def compiling(model: Callable[[og.Variable, int], og.Variable], ops: int = TRAINING_OPS) -> None:
    """The first step of the smallest such program that has that many ops."""
    few, more = (len(training_program(model, n)[0].global_block().ops) for n in (6, 12))
    program, loss = training_program(model, 6 - 6 * (few - ops) // (more - few))
    began = time.process_time()
    (found,) = og.Executor(threads=1).run(program, FEED, [loss])
    seconds = time.process_time() - began
    (expected,) = og.Executor(compile=False).run(program, FEED, [loss], og.Scope())
    np.testing.assert_allclose(found, expected, 1e-3)
    print(f"{model.__name__}: {len(program.global_block().ops):,} ops compile and run", end=" ")
    print(f"in {seconds:.1f} s (under {MOST_SECONDS}: {verdict(seconds < MOST_SECONDS)})")


def selection_seconds(count: int) -> tuple[float, float]:
    """Of the first run, which compiles, and of a later one. Each selection binds a dim."""
    with og.program_guard(og.Program()) as program:
        x = og.data("x", ["n"])
        fetches = [og.sum(og.masked_select(x, x > (at + 0.5) / count)) for at in range(count)]
    exe, seconds = og.Executor(threads=1), []
    for values in np.random.default_rng(count).random((4, 64), np.float32):
        began = time.process_time()
        found = exe.run(program, {"x": values}, fetches)
        seconds.append(time.process_time() - began)
        expected = [values[values > (at + 0.5) / count].sum() for at in range(count)]
        np.testing.assert_allclose(found, expected, 1e-5)
    return seconds[0], min(seconds[1:])


def bound_dims() -> None:
    """Many dims that one run binds, and one that a loop binds on each trip."""
    selection_seconds(2)  # It compiles the kernels that all selections share.
    names = ("compile and run", "run again")
    for name, small, large in zip(names, *map(selection_seconds, (36, 360)), strict=True):
        print(f"{name}: {small:.3f} s for 36 bound dims, {large:.3f} s for 360,", end=" ")
        met = verdict(large / small <= MOST_GROWTH)
        print(f"{large / small:.1f} times (at most {MOST_GROWTH}: {met})")
    rows = np.random.default_rng(0).random((5000, 16), np.float32)
    xs = og.data("xs", ["trips", 16])
    total, _ = og.scan(lambda c, x: (c + og.sum(og.masked_select(x, x > 0.5)), None), 0.0, xs)
    run = partial(og.Executor(threads=1).run, og.default_main_program(), {"xs": rows}, [total])
    np.testing.assert_allclose(run()[0], rows[rows > 0.5].sum(), 1e-4)
    began = time.process_time()
    run()
    print(f"a trip that binds a dim: {(time.process_time() - began) / len(rows) * 1e3:.3f} ms")


def large_tensor() -> None:
    """Each result depends on elements beyond the 2**31st."""
    values, at = np.ones(LARGE, np.uint8), np.array([0, 2**31 - 1, 2**31, LARGE - 1])
    values[at] = [3, 5, 7, 9]
    x, ids = og.data("x", ["n"], "uint8"), og.data("ids", [4], "int64")
    rows = og.data("column", ["rows", 2]) @ og.constant(np.ones((2, 4096), np.float32))
    column = np.arange(2 * (LARGE // 4096), dtype=np.float32).reshape(-1, 2)
    feed = {"x": values, "ids": at, "column": column}
    checks: dict[str, tuple[og.Variable, Callable[[Any], Any], Any]] = {
        "elementwise": (x * 2, lambda y: [*y[at], y[-2]], [6, 10, 14, 18, 2]),
        "sum": (og.sum(x), int, LARGE + 20),
        "argmax": (og.argmax(x), int, LARGE - 1),
        "gather": (x[ids], list, [3, 5, 7, 9]),
        "product": (rows, lambda y: list(y[[1, -2, -1], -1]), list(column[[1, -2, -1]].sum(1))),
    }
    for name, (fetch, look, expected) in checks.items():
        began = time.perf_counter()
        found = look(og.Executor().run(og.default_main_program(), feed, [fetch])[0])
        print(f"{name} on over 2^31 elements: {time.perf_counter() - began:.1f} s", end=" ")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"and {peak:.1f} GiB at most so far (the right values: {verdict(found == expected)})")


def large_checkpoint() -> None:
    program, size = og.default_main_program(), 2**29 + 2**26
    state = og.create_global_var([size], lambda *_: og.arange(size, dtype="int32"), "int32")
    og.assign(state, state + 1)
    og.Executor().run(program)
    began = time.perf_counter()
    og.save(program, "large.opg")
    saved, loaded = time.perf_counter(), og.load("large.opg")
    print(f"a checkpoint of {Path('large.opg').stat().st_size / 2**30:.2f} GiB: saved in", end=" ")
    print(f"{saved - began:.1f} s, loaded in {time.perf_counter() - saved:.1f} s", end=" ")
    same = np.array_equal(loaded.scope[state.name], np.arange(1, size + 1, dtype=np.int32))
    print(f"(the right values: {verdict(same)})")


def resident_mib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def flat(what: str, action: Callable[[int], object], count: int) -> None:
    """Caches get time to fill, and then memory is watched while it is done `count` times."""
    levels, threads, start = [], [], count * 2 // 5
    for turn in range(start + count):
        action(turn)
        if turn + 1 in (start, start + count):
            levels.append(resident_mib())
            threads.append(len(os.listdir("/proc/self/task")))
    met = levels[1] - levels[0] < MOST_LEAKED and threads[0] == threads[1]
    print(f"{count:,} {what}: from {levels[0]:.1f} to {levels[1]:.1f} MiB,", end=" ")
    print(f"and from {threads[0]} to {threads[1]} threads (flat: {verdict(met)})")


def steps() -> None:
    (program, loss), exe = training_program(deep_mlp, 3), og.Executor()
    rows = np.ones((200, 16), np.float32)

    def step(turn: int) -> None:  # More batch sizes than a plan keeps layouts for.
        exe.run(program, {"x": rows[: 1 + turn // 100 % 200]}, [loss])

    flat("steps", step, 100_000)


def programs() -> None:
    def build_run_drop(turn: int) -> None:  # Each has kernels that no other has.
        program, loss = training_program(lambda x, n: deep_mlp(x, 1) * (n + 2), turn)
        og.Executor().run(program, FEED, [loss])

    flat("programs built, run and dropped", build_run_drop, 1000)


MODELS = (deep_mlp, elementwise_chain, fan_out, unrolled_rnn)
MEASUREMENTS: dict[str, Callable[[], None]] = {
    "chain": chain,
    "build_tanh": partial(building, og.tanh, 30_000, "tanh.opg"),
    "build_tanh_pb": partial(building, og.tanh, 30_000, "tanh.pb"),
    "build_composites": partial(building, lambda h: og.gelu(og.softmax(h)), 1000, "composites.opg"),
    "build_layers": partial(building, lambda h: deep_mlp(h, 1), 1000, "layers.opg"),
    **{model.__name__: partial(compiling, model) for model in MODELS},
    **{f.__name__: f for f in (bound_dims, large_tensor, large_checkpoint, steps, programs)},
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(MEASUREMENTS)
    if not MEASUREMENTS.keys() >= set(names):
        sys.exit(f"the measurements are {', '.join(MEASUREMENTS)}")
    if len(names) > 1:
        sys.exit(max(subprocess.call([sys.executable, "-P", __file__, name]) for name in names))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPGRAPH_CACHE_DIR"] = folder
        os.chdir(folder)
        MEASUREMENTS[names[0]]()
