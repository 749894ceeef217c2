"""At large sizes every kernel fills an H100, and does little more than the work that it needs."""

import math
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from op_table import Case, growing, rows
from op_table.harness import Built

import opgraph as og
from gpu.shapes import batch_norm
from opgraph.compiler.schedule import scatters, splitting
from opgraph.executor.cuda.target import MULTIPROCESSORS
from opgraph.executor.debug.estimate import estimates

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from with_opgraph import training_program
from workloads import GPU

MILLION = 10**6
MOST_ACCESSES = 100  # for each element of its arrays, or for each of its operations
LONGEST_SERIAL = 2000  # for a kernel that leaves the device's threads unused
ALL_THREADS = 1024 * MULTIPROCESSORS


def faults(found):
    """A line for each launch that is thin, wasteful, or short of registers."""
    lines = []
    for x in (x for x in found if x.threads):
        threads = x.blocks * x.threads
        checks = {
            "too few blocks": x.elements > MILLION and x.blocks < MULTIPROCESSORS,
            "too much work": threads * x.serial
            > max(MOST_ACCESSES * max(x.elements, x.operations), 20 * MILLION),
            "too long a loop": x.serial > LONGEST_SERIAL and threads < ALL_THREADS // 4,
            "spills": x.spilled_bytes > 64,
        }
        lines += [f"{name}: {x}" for name, holds in checks.items() if holds]
    return lines


@pytest.mark.parametrize("name", GPU)
def test_a_model(name):
    workload = GPU[name]
    if name in ("gpt2", "decoding"):  # Their layers are all alike.
        workload = replace(workload, model=replace(workload.model, depth=1))
    program, loss = training_program(workload)
    assert not faults(estimates(program, [program.var(loss)], {"batch": workload.batch_size}))


def data(*shape, dtype="float32"):
    return og.data(f"x{len(og.default_main_program().inputs())}", shape, dtype)


def with_gradient(function, *inputs):
    return [y := function(*inputs), *og.gradients([y], inputs, [data(*y.shape)])]


def depthwise(x, weight):
    return og.conv2d(x, weight, padding=1, groups=64)


HARD = {
    "batch norm": lambda: with_gradient(batch_norm, data("n", 64, 56, 56)),
    "depthwise": lambda: with_gradient(depthwise, data("n", 64, 56, 56), data(64, 1, 3, 3)),
    "windows": lambda: [
        og.conv2d(og.cast(data("n", 8, 56, 56), "float64"), data(32, 8, 3, 3, dtype="float64"))
    ],
    "two long rows": lambda: [og.sum(data(2, 2**24), 1)],
    "a long middle axis": lambda: [og.sum(data(2, 2**22, 3), 1)],
    "a long product with a vector": lambda: [data(4, 2**22) @ data(2**22, 1)],
    "a scatter": lambda: [og.scatter_add(data(1000), 0, data(2**20, dtype="int64"), data(2**20))],
    "an embedding": lambda: with_gradient(
        lambda x: og.embedding(data(2**20, dtype="int64"), x), data(50_000, 64)
    ),
    "a running sum": lambda: [og.cumsum(data(2**24), 0)],
    "nonzero": lambda: [og.nonzero(data(2**22))],
    "a mask": lambda: [(x := data(2048, 2048))[x > 0]],
    "a transpose": lambda: [data(4096, 4096).T + 1],
    "topk": lambda: og.topk(data(64, 50257), 5),
    "attention": lambda: with_gradient(
        og.scaled_dot_product_attention, *(data(2, 8, 2048, 64) for _ in "qkv")
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_a_shape_that_invites_a_poor_schedule(program, name):
    fetches = HARD[name]()
    for size in (32, 128) if "n" in str(program.inputs()[0].shape) else (128,):
        found = estimates(program, fetches, {"n": size}, compiles=size == 128)
        assert not faults(found)
        # A thread of a running sum reads a whole sector by itself, though one element at a time.
        large = (
            x
            for x in found
            if x.elements > MILLION and not re.search("cumsum|nonzero|getitem", x.ops)
        )
        assert all(x.scattered <= x.serial / 2 for x in large)
    if name in ("topk", "attention"):  # Nothing as large as a whole sort or all scores is stored.
        assert sum(x.elements for x in found) < 16 * sum(
            math.prod(x.shape) for x in program.inputs()
        )


@pytest.mark.parametrize(
    ("name", "module", "limit", "fault"),
    [
        ("two long rows", splitting, "LONG_ROW", "too few blocks"),
        ("a scatter", scatters, "FEW_STEPS", "too long a loop"),
    ],
)
def test_a_poor_schedule_is_noticed(program, monkeypatch, name, module, limit, fault):
    monkeypatch.setattr(module, limit, 2**40)
    assert any(
        fault in line for line in faults(estimates(program, HARD[name](), {}, compiles=False))
    )


def _first_rows():
    """For each op, the first row that has it."""
    found = {}
    for key, case in rows(Case).items():
        arrays = [np.asarray(x) for x in case.inputs]
        if arrays and arrays[0].ndim and arrays[0].size:
            found = dict.fromkeys(growing.types_in(case, arrays), key) | found
    return {key: rows(Case)[key] for key in found.values()}


@pytest.mark.parametrize("kind", growing.KINDS)
def test_the_op_table(kind):
    lines, count = [], 0
    for key, case in _first_rows().items():
        for arrays in growing.grown([np.asarray(x) for x in case.inputs], kind):
            try:
                built = Built(case, arrays)
            except og.Error:  # The guess does not fit.
                continue
            fetches = built.outputs + built.differentiate(built.outputs)[1]
            found = estimates(built.program, fetches, {}, compiles=kind == "square")
            lines += [f"{key}: {x}" for x in faults(found)]
            count += 1
            break
    assert count > 100 and not lines, "\n".join(lines)
