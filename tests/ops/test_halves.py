"""Ops in float16 and bfloat16, against float64 on the same inputs."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from op_table import normal
from op_table.halves import error_in_places, half_cases, outputs_and_gradients, rounded_inputs

import opgraph as og
from opgraph.compiler.ir.expr import Apply, Reduction, walk
from opgraph.compiler.ir.loops import Contraction, Kind, RowKernel
from opgraph.compiler.pipeline import optimize, to_loops
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cuda.target import cuda_target
from opgraph.framework.rewrite import prune
from opgraph.framework.types.dtypes import as_dtype, is_half

CASES = half_cases()
# One op of this row hands the next a value that is too small for float16.
UNDERFLOWS = ("functions.tails_keep_their_digits", "float16")
PAIRS = [x for x in itertools.product(CASES, ("float16", "bfloat16")) if x != UNDERFLOWS]
RUNS = [(*pair, number % 59 == 0) for number, pair in enumerate(PAIRS)]  # Some are compiled.


@pytest.mark.parametrize(("key", "dtype", "compile"), RUNS)
def test_a_row_is_within_two_places_of_float64(key, dtype, compile):
    half = as_dtype(dtype)
    arrays, wide = rounded_inputs(CASES[key], half)
    results = outputs_and_gradients(CASES[key], arrays, compile)
    for found, exact in zip(results, outputs_and_gradients(CASES[key], wide), strict=True):
        assert found.dtype == (half if exact.dtype == "float64" else exact.dtype)
        assert error_in_places(found, exact, half) <= 2


def test_long_sums_neither_stall_nor_overflow(program, exe, half):
    x, ids = og.data("x", ["n"], half), og.data("ids", ["n"], "int64")
    table = og.reshape(x, [-1, 2])
    fetches = [
        og.sum(x),
        og.mean(x * 512),
        og.cumsum(x, 0)[-1],
        x @ (x * 4),
        (table.T @ table)[0, 1] * 8,
        og.index_add(og.zeros([1], half), 0, ids, x)[0],
        og.var(x * 2048 + og.cast(og.arange(x.shape[0]) % 2 * 256, half), correction=0),
        og.gradients(og.mean(x), x)[0][0],
    ]
    feed = {"x": np.full(2**17, 0.25), "ids": np.zeros(2**17, int)}
    found = exe.run(program, feed, fetches)
    assert {value.dtype for value in found} == {half}
    assert [float(value) for value in found] == [2**15, 128, *[2**15] * 4, 2**14, 2**-17]


def test_running_statistics_do_not_overflow(program, exe):
    norm = og.nn.BatchNorm1d(1, momentum=1.0, dtype="float16")
    norm(og.data("x", [4096, 1], "float16"))
    exe.run(program, {"x": np.tile([[84.0], [116.0]], (2048, 1))})
    assert [program.scope[x].item() for x in (norm.running_mean, norm.running_var)] == [100, 256]


def test_a_number_is_not_rounded_before_it_is_used(program, exe):
    x = og.data("x", [1], "float16")
    found = exe.run(program, {"x": [1000]}, [x / 1e5, x * 1e-8, x - 66000])
    np.testing.assert_array_equal(np.concat(found), np.float16([1e-2, 1e-5, -65000]), strict=True)


def test_a_fused_value_is_rounded_like_a_stored_one(program, half):
    x = og.data("x", [64], half)
    square = x * x
    feed, exact = {"x": normal(64)}, normal(64).astype("float32").astype(half)
    for fetches in ([square - x], [square - x, square]):
        found = og.Executor().run(program, feed, fetches)[0]
        np.testing.assert_array_equal(found, exact * exact - exact, strict=True)


def test_draws_are_those_of_float32(exe, half):
    def draws(dtype):
        with og.program_guard(og.Program()) as program:
            found = [og.rand(4096, dtype), og.randn(64, dtype), og.dropout(og.ones(64, dtype), 0.5)]
            return exe.run(program, {}, [*found, og.nn.Linear(4, 4, dtype=dtype).weight])

    (uniform, *others), (wide, *expected) = draws(half), draws("float32")
    steps = 2**11 if half == "float16" else 2**8
    np.testing.assert_array_equal(uniform, (np.floor(wide * steps) / steps).astype(half))
    for found, exact in zip(others, expected, strict=True):
        np.testing.assert_array_equal(found, exact.astype(half), strict=True)


def test_nan_to_num_stays_in_range(program, exe, half):
    (found,) = exe.run(program, {"x": [np.inf]}, [og.nan_to_num(og.data("x", [1], half))])
    assert float(found[0]) == (65504 if half == "float16" else 255 * 2.0**120)


def test_a_kernel_of_the_users_gets_float32(program, exe, half):
    @og.register
    class Inverse(og.OperatorWithKernel):
        type = "inverse_of_halves"

        def infer(self, x):
            return x.type

        def kernel(self, xp, x):
            return xp.linalg.inv(x)

    (found,) = exe.run(program, {"x": [[4]]}, [Inverse()(og.data("x", [1, 1], half))])
    np.testing.assert_array_equal(found, np.array([[0.25]], half), strict=True)


@pytest.mark.parametrize("multiplies_halves", [False, True])
def test_the_loop_ir_only_stores_halves(program, half, multiplies_halves):
    x, w = og.data("x", [8, 20, 6, 6], half), og.data("w", [24, 20, 3, 3], half)
    y = og.softmax(og.relu(og.conv2d(x, w, padding=1)), 1)
    target = cuda_target() if multiplies_halves else replace(host_target(), microkernels=())
    target = replace(target, claims=()) if multiplies_halves else target
    graph = optimize(
        prune(program.global_block(), [x, w], [y, *og.gradients(y, [x, w], y)]), target
    )
    steps = to_loops(graph, [Kind.INPUT] * 2, target).steps
    products = [step for step in steps if isinstance(step, Contraction)]
    operand = half if multiplies_halves else "float32"
    assert len(products) == 3
    assert all(p.a.dtype == p.b.dtype == p.total.dtype == operand for p in products)
    sweeps = [sweep for step in steps if isinstance(step, RowKernel) for sweep in step.sweeps]
    for store in (store for sweep in sweeps for store in sweep.stores):
        assert not (store.combiner and is_half(store.buffer.dtype))
        for node in walk(store.roots):
            if any(is_half(part.dtype) for part in (node, *node.operands)):
                assert not isinstance(node, Reduction)
                assert not isinstance(node, Apply) or node.function in ("cast", "where")


def test_attention_scores_may_pass_the_largest_half(exe):
    with og.program_guard(og.Program()) as program:
        x = og.data("x", [1, 12, 16], "float16")
        mixed = og.scaled_dot_product_attention(x, x, x)
    rows = 300 * np.eye(12, 16, dtype="float16")[None]  # A row's score with itself is 90,000.
    np.testing.assert_array_equal(exe.run(program, {"x": rows}, [mixed])[0], rows, strict=True)


def test_a_half_array_stays_half_when_it_is_folded(exe):
    with og.program_guard(og.Program()) as program:
        total = og.data("x", [3], "float16") + og.constant(np.float16([1, 2, 3])) * 2
    (found,) = exe.run(program, {"x": np.ones(3)}, [total])
    np.testing.assert_array_equal(found, np.float16([3, 5, 7]), strict=True)
