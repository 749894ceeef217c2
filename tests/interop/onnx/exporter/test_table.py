"""Exports every row of the op table, with its gradient, and runs it in onnxruntime.

Other dtypes than float32 get a sample of the rows, or all with OPGRAPH_TEST_ALL=1.
"""

import os
import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from fuzz.check import runs_of
from fuzz.generator import Generator
from fuzz.rounding import Ball, Undecided
from fuzz.runs import BoundedRun
from fuzz.sketch import sketch_of
from fuzz.values import Step, error_within
from op_table import Case, rows
from op_table.exported import Exported, graphs_in
from op_table.halves import error_in_places, half_cases
from op_table.harness import Built, as_list, assert_all_close, declared_shapes, in_dtype

import opgraph as og
from opgraph.framework.types.dtypes import as_dtype, is_float

CASES = {key: replace(case, runs=1) for key, case in rows(Case).items()}
MATRICES = {key: CASES.pop(key) for key in list(CASES) if key.startswith("matrices.")}
ALL = bool(os.environ.get("OPGRAPH_TEST_ALL"))


def sample(keys, every):
    return list(keys)[:: 1 if ALL else every]


def assert_no_dead_node(model):
    graphs = list(graphs_in(model.graph))
    read = {name for graph in graphs for node in graph.node for name in node.input}
    read.update(x.name for graph in graphs for x in graph.output)
    assert all(read.intersection(node.output) for graph in graphs for node in graph.node)


def results(case, dtype, named):
    """The outputs and gradients of the export and of the test clone, for each list of inputs."""
    samples, programs = [in_dtype(x, dtype) for x in (case.inputs, *case.edges)], {}
    if named and "while" not in case.name:  # On an empty batch, a loop may never end.
        samples.append([x[:0] if i in case.named else x for i, x in enumerate(samples[0])])
    for arrays in samples:
        key = declared_shapes(case, arrays, named), tuple(x.dtype for x in arrays)
        if key not in programs:
            built = Built(case, arrays, named)
            fetches = built.outputs + built.differentiate(built.outputs)[1]
            programs[key] = built, fetches, Exported(built.program, fetches)
            assert_no_dead_node(programs[key][2].model)
        built, fetches, exported = programs[key]
        try:
            expected = built.run(arrays, fetches, program=built.program.clone(for_test=True))
        except (og.Error, ValueError):
            assert named and arrays is samples[-1], "only the empty batch may be refused"
        else:
            yield built.run(arrays, fetches, executor=exported), expected


@pytest.mark.parametrize("key", CASES)
def test_a_row_and_its_gradient_match(key):
    for found, expected in results(CASES[key], "float32", bool(CASES[key].named)):
        assert_all_close(found, expected, "outputs then gradients: number")


@pytest.mark.parametrize("key", sample(CASES, 9))
def test_a_row_matches_in_float64_at_fixed_sizes(key):
    for found, expected in results(CASES[key], "float64", named=False):
        assert_all_close(found, expected, "outputs then gradients: number")


@pytest.mark.parametrize(
    ("number", "key"), list(enumerate(sample([x for x in half_cases() if x in CASES], 13)))
)
def test_a_row_matches_in_half_precision(number, key):
    half = as_dtype(("float16", "bfloat16")[number % 2])

    def build(*inputs):  # NumPy cannot hand bfloat16 to onnxruntime.
        halves = [og.cast(x, half) if is_float(x.dtype) else x for x in inputs]
        outputs = as_list(CASES[key].build(*halves))
        return [og.cast(y, "float32") if y.dtype == half else y for y in outputs]

    for pair in results(replace(CASES[key], build=build, edges=()), "float32", named=False):
        for found, expected in zip(*pair, strict=True):
            assert error_in_places(found, expected.astype("float64"), half) <= 2


@pytest.mark.parametrize("key", sample(CASES, 5))
def test_a_row_comes_back_through_the_importer(key, tmp_path):
    arrays = in_dtype(CASES[key].inputs, "float32")
    built = Built(CASES[key], arrays, named=True)
    fetches = built.outputs + built.differentiate(built.outputs)[1]
    onnx.save(Exported(built.program, fetches).model, tmp_path / "m.onnx")
    imported = og.from_onnx(tmp_path / "m.onnx")

    def run(_, feed, names, scope):
        needed = {x.name: feed[x.name] for x in imported.inputs()}
        return og.Executor(compile=False).run(imported, needed, names)

    found = built.run(arrays, fetches, executor=SimpleNamespace(run=run))
    expected = built.run(arrays, fetches, program=built.program.clone(for_test=True))
    assert_all_close(found, expected, "outputs then gradients: number")


def test_linear_algebra_is_refused_by_name():
    built = Built(case := MATRICES["matrices.cholesky"], in_dtype(case.inputs, "float32"))
    with pytest.raises(og.ProgramError, match=r"linalg_cholesky, built at matrices\.py"):
        Exported(built.program, built.outputs)


def compared_runs(seed):
    """Holds a random program's export to the bounds on its rounding errors."""
    sketch = sketch_of(seed)
    made = Generator(replace(sketch, floats=sketch.floats.replace("bfloat16", "float16")))
    clone, count = made.program.clone(for_test=True), 0
    names = [x.name for x in made.fetch_lists[0] if x.name in clone.global_block().vars]
    export = cache(lambda: Exported(made.program, names))
    for feed, _, _ in runs_of(made) if names else ():
        step = Step(clone, feed, list(map(clone.var, names)), 0)
        try:
            balls = step.in_float64(BoundedRun, Ball.of)
        except (og.Error, Undecided):
            continue
        try:
            outputs = export().run(clone, feed, names)
        except og.ProgramError as error:
            assert re.search("flip_on_host|linalg_", str(error)), "only mere kernels are refused"
            break
        for name, found in zip(names, outputs, strict=True):
            # The bounds are for our functions, and onnxruntime's Sigmoid is less exact in its tail.
            mid, radius = balls[name].mid, balls[name].radius
            ball = Ball(mid, radius + 1e-6 * (radius > 0))
            error_within(found, ball, f"seed {seed}, {name}")
        count += 1
    return count


@pytest.mark.parametrize("first", range(0, 300 if ALL else 12, 4))
def test_random_programs_match(first):
    with np.errstate(all="ignore"):
        assert sum(map(compared_runs, range(first, first + 4)))
