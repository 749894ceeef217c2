"""The fuzzer's programs on every rank of a job, held to the bounds of one process's rounding.

Seeds 0 to 1999: `PYTHONPATH=tests mpiexec -n 3 python -P -m distributed.random_programs 0 2000`.
"""

import sys
from collections import Counter
from dataclasses import replace

import numpy as np
from fuzz.check import runs_of
from fuzz.generator import Generator
from fuzz.rounding import Ball, Undecided
from fuzz.runs import BoundedRun
from fuzz.sketch import sketch_of
from fuzz.values import Step, error_within

import opgraph as og
from opgraph.framework.operator import communicates
from opgraph.nn.training.batches import share_of

COMPILED_EVERY = 5  # seeds


def check(seed, tally):
    sketch = sketch_of(seed)
    traits = {*sketch.traits, *["named"] * (seed % 4 > 0)}  # The others have a fixed batch.
    made = Generator(replace(sketch, traits=tuple(traits), sizes=(2, 3, 4, 5, 7)))
    program, executor = made.program, og.Executor(compile=seed % COMPILED_EVERY == 0)
    has_rows = any(x.ndim and x.shape[0] != 0 for x in program.inputs())
    if not has_rows or any(map(communicates, program.global_block().ops)):
        return
    parallel = og.distributed.data_parallel(program)
    for number, (feed, fetches, _) in enumerate(runs_of(made)):
        step = Step(program, feed, fetches, number)
        try:
            expected, balls = step.uncompiled(), step.in_float64(BoundedRun, Ball.of)
        except (og.Error, Undecided):
            continue
        if isinstance(expected, og.Error):
            continue
        parallel.runs = number
        results = executor.run(parallel, share_of(feed, parallel.axes), fetches)
        found = {x.name: result for x, result in zip(fetches, results, strict=True)}
        found |= {f"the new {x.name}": program.scope[x.name] for x in step.plan.states}
        for name, ball in balls.items():
            assert found[name].dtype == expected[name].dtype, name
            error_within(found[name], ball, f"seed {seed}, {name}")
        tally[any(plan.plan.communicates for plan in parallel.plans.values())] += 1


def search(first=0, count=40):
    tally = Counter()
    with np.errstate(all="ignore"):
        for seed in range(first, first + count):
            check(seed, tally)
    assert tally[True] > count, f"only {tally[True]} runs had a collective"


if __name__ == "__main__":
    search(*map(int, sys.argv[1:]))
