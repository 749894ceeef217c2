"""What programs are compiled to: which ops share a kernel, and which values get memory."""

import numpy as np
import pytest

import opgraph as og
from opgraph.compiler.ir.loops import Contraction, Kind, RowKernel, all_steps
from opgraph.executor.cpu.codegen.assembler import emit_kernel
from opgraph.executor.cpu.host import host_target


def temporaries(plan):
    return {b for step in plan.loops.steps for b in step.buffers() if b.kind is Kind.TEMPORARY}


@pytest.mark.parametrize("rows", [64, "n"])
@pytest.mark.parametrize(
    "function",
    [og.glu, og.softmax, og.log_softmax, lambda x: og.layer_norm(x, [96]), og.gelu],
    ids=["glu", "softmax", "log_softmax", "layer_norm", "gelu"],
)
def test_a_row_function_is_one_kernel_with_no_temporary(fed, agree, compile_plan, function, rows):
    agree(y := function(fed(rows, 96, n=64)))
    plan = compile_plan(y)
    assert [type(step) for step in plan.loops.steps] == [RowKernel]
    assert not temporaries(plan)


def test_glu_reads_both_halves_in_place(fed, compile_plan):
    (kernel,) = compile_plan(og.glu(fed(64, 96))).loops.steps
    reads = [read for sweep in kernel.sweeps for store in sweep.stores for read in store.reads]
    assert sorted((r.source.kind, r.at[0].offset) for r in reads) == [
        (Kind.INPUT, 0),
        (Kind.INPUT, 48),
    ]


def test_an_expanded_index_is_checked_once(fed, agree, compile_plan):
    index = fed(5000, array=np.arange(5000) % 7, dtype="int64")
    agree(y := og.gather(fed(64, 7), 1, og.expand(index, [64, 5000])))
    assert [buffer.size for buffer in temporaries(compile_plan(y))] == [5000]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_large_window_is_summed_for_a_vector_of_positions(fed, agree, compile_plan, stride):
    agree(y := og.conv2d(fed(2, 3, 60, 60), fed(3, 1, 5, 5), None, stride, 2, 1, 3))
    sweeps = [sweep for step in compile_plan(y).loops.steps for sweep in step.sweeps]
    assert not any(store.combiner for sweep in sweeps for store in sweep.stores)


def test_views_cost_no_memory(fed, agree, compile_plan):
    x = og.transpose(og.reshape(fed(24, 10), [4, 6, 10]), [2, 0, 1])[1::2, ::-1]
    agree(y := og.exp(og.pad(x, [1, 1])))
    plan = compile_plan(y)
    assert len(plan.loops.steps) == 1 and not temporaries(plan)


def test_bias_and_relu_run_in_the_epilogue_of_the_product(fed, agree, compile_plan):
    agree(y := og.relu(fed("n", 40, n=50) @ fed(40, 70) + fed(70)))
    product = compile_plan(y).loops.steps[-1]
    assert isinstance(product, Contraction)
    assert [store.buffer.kind for store in product.epilogue] == [Kind.OUTPUT]


def test_an_epilogue_takes_in_what_reads_its_other_arrays(fed, agree, compile_plan):
    x, gate = fed(512, 64), fed(512, 64)
    y, shared = x @ fed(64, 64), og.tanh(gate)
    agree(*(fetches := [y * gate, y + shared, y * shared]))
    assert [type(step) for step in compile_plan(*fetches).loops.steps] == [Contraction]


@pytest.mark.parametrize("length", [3000, "n"])
@pytest.mark.parametrize("narrow", [2, 7, 32])
def test_a_long_sum_loads_its_wider_operand_as_vectors(fed, agree, compile_plan, length, narrow):
    agree(y := fed(length, 64, n=3000).T @ fed(length, narrow, n=3000) / 3000)
    (product,) = (step for step in compile_plan(y).loops.steps if isinstance(step, Contraction))
    assert (product.row.extent, product.column.extent) == (narrow, 64)


def test_weights_are_packed_outside_the_loop_that_uses_them(fed, agree, compile_plan):
    w = fed(21, 21)
    agree(y := og.scan(lambda h, _: (og.tanh(h @ w), None), fed(5, 21), length=3)[0])
    (loop,) = (step for step in compile_plan(y).loops.steps if hasattr(step, "repeats"))
    assert any(isinstance(step, Contraction) for step in loop.second)
    assert Kind.INPUT not in {b.kind for step in loop.second for b in step.buffers()}


def test_a_sparse_step_has_no_buffer_or_loop_as_large_as_the_table(fed, agree, compile_plan):
    rows, ids = 5003, fed(array=np.arange(40).reshape(8, 5) % 13, dtype="int64")
    loss = og.sum(og.square(og.nn.EmbeddingBag(rows, 16)(ids)))
    og.optimizer.SGD(0.1).minimize(loss)
    agree(loss, steps=2)
    plan = compile_plan(loss)
    assert all(buffer.size < rows for buffer in temporaries(plan))
    for kernel in all_steps(plan.loops.steps):
        loops = [kernel.row, *(var for sweep in kernel.sweeps for var in sweep.variables)]
        assert all(var.extent < rows for var in loops)


def test_the_arena_reuses_memory(fed, compile_plan):
    x, w = fed(512, 64), fed(64, 64)
    for _ in range(12):
        x = og.relu(x @ w)
    assert compile_plan(x).arena_bytes({}) <= 3 * 512 * 64 * 4


CHAINS = {
    "elementwise": (5000, lambda y, x: -(y + x)),
    "short sums": (45, lambda y, x: og.sum(og.unsqueeze(y, 2) * np.linspace(0, 0.2, 9), 2)),
    "shuffles": (30, lambda y, x: og.reshape(og.transpose(y, [1, 0]), [6, 35])),
    "shuffled sums": (30, lambda y, x: og.reshape(og.transpose(y, [1, 0]), [6, 35]) + x),
    "gathers": (200, lambda y, x: og.index_select(y, 0, [1, 2, 3, 4, 5, 0])),
}


@pytest.mark.parametrize(("length", "link"), CHAINS.values(), ids=CHAINS)
def test_a_long_chain_makes_no_deep_or_exponential_expression(fed, agree, length, link):
    x = fed(6, 35)
    y = x @ og.eye(35)
    for _ in range(length):
        y = link(y, x)
    agree(y)


def test_code_does_not_double_with_each_padding_of_a_slice(fed, agree, compile_plan):
    x = fed(4, 16)
    for position in range(30):
        x = x / 2 + og.pad(x[:, position % 3 : position % 3 + 1], [0, 15])
    sources = [emit_kernel(step, host_target()) for step in compile_plan(x).loops.steps]
    assert sum(source.text.count("\n") for source in sources) < 30 * 300
    agree(x)


def test_a_fetch_that_is_stored_anyway_is_not_copied(fed, agree, compile_plan):
    x, rows = fed(40, 6), fed(array=[3, 1], dtype="int64")
    joined, patched = og.concat([x, x], 1), og.index_add(x, 0, rows, fed(2, 6))
    agree(*(fetches := [joined, og.flatten(patched)]), joined, patched, og.transpose(joined))
    assert all(buffer.size == 2 for buffer in temporaries(compile_plan(*fetches)))


def test_a_fetched_scatter_into_state_is_both_given_and_kept(fed, agree):
    table = og.create_global_var([5, 2], 1.0, name="table")
    og.assign(table, new := og.index_add(table, 0, fed(array=[3], dtype="int64"), og.ones([1, 2])))
    assert agree(new, steps=2)[0][:, 0].tolist() == [1, 1, 1, 3, 1]
