"""The seeded minute of random programs, and what the generator can reach."""

from collections import Counter
from functools import partial

import pytest
from op_table.harness import Built, in_dtype, op_types

from fuzz.campaign import Worker
from fuzz.generator import Generator
from fuzz.recipes import RECIPES
from fuzz.rounding import rule_for
from fuzz.rows import ROWS
from fuzz.sketch import Sketch, sketch_of
from fuzz.transforms import check_transforms
from opgraph.executor.plan import Plan
from opgraph.framework.registry import registered_ops

BATCH = 40


@pytest.mark.parametrize("first", range(0, 5 * BATCH, BATCH))
def test_random_programs(first):
    total = Counter()
    with Worker() as worker:
        for seed in range(first, first + BATCH):
            tally, failure = worker.attempt(sketch_of(seed))
            assert not failure, f"seed {seed}: {failure}"
            total.update(tally)
    # The checks have teeth: most runs are compared, and most tensors closely.
    sharp = total["tensors held to the exact value"] + total["tensors bounded within 0.1%"]
    assert total["runs that agree with float64"] > 2 * BATCH
    assert sharp > 4 * total["tensors bounded more loosely"]
    assert total["gradients that match finite differences"] > 5
    # On the whole, compiled results are less than twice as far off as uncompiled ones.
    rounded = total["tensors that round on both paths"]
    assert total["log2 of their compiled over uncompiled errors"] < rounded


@pytest.mark.parametrize("first", [0, 12])
def test_random_programs_under_jvp_vmap_and_recompute(first):
    total = Counter()
    with Worker(check_transforms) as worker:
        for seed in range(first, first + 12):
            tally, failure = worker.attempt(sketch_of(seed))
            assert not failure, f"seed {seed}: {failure}"
            total.update(tally)
    assert min(total["jvp: agrees with gradients"], total["vmap: agrees with a loop"]) > 6
    assert total["recompute: the same bits, with repeated kernels"]


def test_a_repeat_waits_for_its_steps_and_leaves_a_loop_s_carries_alone():
    sketch = Sketch(
        steps=(
            ("scan", 8983),
            ("scatter", 12926),
            ("rearrange", 5345),
            ("pooling.interpolate/smooth_lanczos", 8126),
            ("repeat", 10348),
            ("arithmetic", 11632),
            ("convolve", 1688),
            ("scatter", 10515),
            ("convolve", 6481),
            ("repeat", 15740),
            ("scatter", 3963),
        ),
        sizes=(7, 3, 4, 191, 1),
        floats="float32 bfloat16",
        traits=("named", "gradients"),
        machine="avx2",
        seed=7114,
    )
    assert any(name.startswith("recompute") for name in check_transforms(sketch))


def live_ops(step, seed, traits=()):
    made = Generator(Sketch(((step, seed),), (4, 6), traits=traits, seed=seed))
    return Plan(made.program, made.fetch_lists[0]).ops


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_builds_something(name):
    assert any(map(partial(live_ops, name), range(10)))


def test_each_registered_op_is_reached_and_has_a_rule_for_its_rounding():
    def visit(ops):
        for op in ops:
            rule_for(op)
            for block in op.blocks():
                visit(block.ops)

    missing = {
        name for name, op in registered_ops().items() if op.__module__.startswith("opgraph.")
    }
    for name, case in ROWS.items():
        own = op_types(Built(case, in_dtype(case.inputs, "float32")).program.global_block().ops)
        for seed in range(8):
            if not missing.isdisjoint([*own, *case.covers]):
                visit(ops := live_ops(name, seed, ("gradients",) * (seed % 2)))
                missing -= op_types(ops)
    assert sorted(missing) == []
