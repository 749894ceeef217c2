"""The fuzzer's programs with random marks, on a job's ranks, held to the bounds of their rounding.

Seeds 0 to 999: `PYTHONPATH=tests mpiexec -n 4 python -P -m distributed.random_programs 0 1000`.
"""

import random
import sys
import warnings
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
from opgraph.framework.context import Role
from opgraph.framework.liveness import all_ops
from opgraph.framework.operator import communicates
from opgraph.nn.training.batches import share_of

COMPILED_EVERY = 5  # seeds
RANKS = og.distributed.get_world_size()


def marked(program, chance):
    """Mark the program at random, and give arguments for `parallelize` that fit it."""
    block = program.global_block()
    has_rows = any(x.ndim and x.shape[0] != 0 for x in program.inputs())
    staged = [op for op in block.ops if op.role is not Role.UPDATE]
    axes = ["model", "other", *["data"] * 2 * has_rows, *["pipeline"] * (len(staged) >= RANKS)]
    sizes = [2, RANKS // 2] if RANKS % 2 == 0 and chance.random() < 0.6 else [RANKS]
    mesh = Counter()
    for size in sizes:
        name = chance.choice(axes)
        mesh[name] = mesh.get(name, 1) * size
    stages = [at * RANKS // len(staged) for at in range(len(staged))]
    if chance.random() < 0.3:
        chance.shuffle(stages)
    for at, (op, stage) in enumerate(zip(staged, stages, strict=True)):
        op.pipeline_stage = stage if stages.index(stage) == at or chance.random() < 0.7 else None
    variables = [*block.sources(), *(x for op in all_ops(block.ops) for x in op.outputs)]
    for along in (x for x in mesh if x != "pipeline"):
        share = chance.choice([0, 0, 0.1] if along == "data" else [0.1, 0.3])
        for x in (x for x in variables if x.ndim):
            if chance.random() < share * (1 if x.op else 3):
                og.distributed.shard(x, chance.randrange(x.ndim), along)
    return {
        "mesh": dict(mesh),
        "shard_parameters": mesh["data"] > 1 and chance.random() < 0.4,
        "microbatches": chance.choice([1, 1, 2, 3]) if has_rows else 1,
    }


def check(seed, tally):
    sketch = sketch_of(seed)
    traits = {*sketch.traits, *["named"] * (seed % 4 > 0)}  # The others have a fixed batch.
    made = Generator(replace(sketch, traits=tuple(traits), sizes=(2, 3, 4, 5, 7)))
    program, executor = made.program, og.Executor(compile=seed % COMPILED_EVERY == 0)
    if any(map(communicates, program.global_block().ops)):
        return
    parallel = og.distributed.parallelize(program, **marked(program, random.Random(seed)))
    for number, (feed, fetches, _) in enumerate(runs_of(made)):
        step = Step(program, feed, fetches, number)
        try:
            expected, balls = step.uncompiled(), step.in_float64(BoundedRun, Ball.of)
        except (og.Error, Undecided):
            continue
        if isinstance(expected, og.Error):
            continue
        parallel.runs = number
        results = executor.run(parallel, share_of(feed, parallel.rows), fetches)
        found = {x.name: result for x, result in zip(fetches, results, strict=True)}
        found |= {f"the new {x.name}": program.scope[x.name] for x in step.plan.states}
        for name, ball in balls.items():
            assert found[name].dtype == expected[name].dtype, name
            error_within(found[name], ball, f"seed {seed}, {name}")
    ops = (op for plan in parallel.plans.values() for op in all_ops(plan.plan.ops))
    tally.update({op.type for op in ops if op.communicates}, programs=bool(parallel.plans))


def search(first=0, count=40):
    tally = Counter()
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "nothing is marked")
        for seed in range(first, first + count):
            check(seed, tally)
    assert min(tally[x] for x in ("all_reduce", "all_gather")) > count / 4, tally
    return tally


if __name__ == "__main__":
    found = search(*map(int, sys.argv[1:]))
    if not og.distributed.get_rank():
        print(dict(found))
