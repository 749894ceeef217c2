"""Code for other vector units: run where the host can, and at least generated where it cannot."""

import dataclasses
import itertools

import llvmlite.binding as llvm
import numpy as np
import pytest
from fuzz.fences import fenced_copy, strict_memory

import opgraph as og
from opgraph.compiler.ir.loops import Control, HostCall, all_steps
from opgraph.executor.compiled import loop_program, optimized_graph
from opgraph.executor.cpu.codegen.assembler import emit_kernel
from opgraph.executor.cpu.codegen.products.strips import Strip
from opgraph.executor.cpu.host import cache_sizes, host_target, usable_cores
from opgraph.executor.cpu.plan import NativePlan
from opgraph.executor.cpu.runtime import jit
from opgraph.executor.cpu.runtime.loaded import runtime_text
from opgraph.executor.plan import Plan


@pytest.fixture(params=["avx512", "avx2", "sse4", (64, 32), (16, 32)], ids=str)
def machine(request, monkeypatch):
    """An instruction set, or the host's with the tiles of AVX-512 or of NEON."""
    if isinstance(request.param, tuple):
        vector_bytes, registers = request.param
        return dataclasses.replace(host_target(), vector_bytes=vector_bytes, registers=registers)
    monkeypatch.setenv("OPGRAPH_ISA", request.param)
    try:
        return host_target()
    except og.DeviceError as error:
        pytest.skip(str(error))


def small_network(fed):
    """A loss and its gradients, with windows, gathers, row functions and ragged tails."""
    x, w = fed("n", 3, 6, 6, n=5), fed(7, 3, 3, 3)
    hidden = og.flatten(og.max_pool2d(og.tanh(og.conv2d(x, w, padding=1)), 2), 1)
    loss = og.cross_entropy(hidden, fed("n", array=[0, 62, 5, 5, 9], dtype="int64"))
    return [loss, *og.gradients([loss], [w])]


def test_a_network_runs(program, fed, feed, machine):
    fetches = small_network(fed)
    with strict_memory():
        found = NativePlan(program, fetches, machine, 2).run(feed, program.scope)
    expected = og.Executor(compile=False).run(program, feed, fetches)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, 1e-4, 1e-6)


def assert_exact_products(plan, shapes, dtype, a_axes=(0, 1)):
    """Small whole numbers make every order of summing exact."""
    generator = np.random.default_rng(0)
    for m, k, n in shapes:
        a, b = (generator.integers(-3, 4, shape).astype(dtype) for shape in ((m, k), (k, n)))
        feed = {"a": fenced_copy(a.transpose(a_axes)), "b": fenced_copy(b)}
        with strict_memory():
            (found,) = plan.run(feed, plan.program.scope)
        np.testing.assert_array_equal(found, a @ b + 1, f"{m} x {k} x {n}", strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_tail_of_a_product(program, machine, dtype):
    y = og.data("a", ["m", "k"], dtype) @ og.data("b", ["k", "n"], dtype) + 1
    shapes = [
        *((m, 5, 9) for m in range(14)),
        *((7, 3, n) for n in (0, 1, 7, 8, 15, 17, 31, 33, 63, 64, 65, 513)),
        *itertools.product([7, 193], [0, 1, 384, 385, 800], [70]),
    ]
    assert_exact_products(NativePlan(program, [y], machine, 3), shapes, dtype)


def test_a_product_whose_left_side_is_read_across_its_rows(program, machine):
    a = og.transpose(og.data("a", [400, "m"], "float32"), [1, 0])
    plan = NativePlan(program, [a @ og.data("b", [400, 200], "float32") + 1], machine, 2)
    assert any(isinstance(key, Strip) and key.copies for key in plan.assembly.slots)
    assert_exact_products(
        plan, [(m, 400, 200) for m in (1, 5, 6, 21, 200)], "float32", a_axes=(1, 0)
    )


@pytest.mark.parametrize("shape", [(2, 2, 2), (9, 17, 32), (10, 400, 23), (5, 4100, 7)], ids=str)
def test_a_product_of_fixed_sizes(program, shape):
    m, k, n = shape
    y = og.data("a", [m, k], "float32") @ og.data("b", [k, n], "float32") + 1
    assert_exact_products(NativePlan(program, [y], host_target(), 2), [shape], "float32")


@pytest.mark.parametrize(
    ("other", "instruction"),
    [
        (("x86_64-unknown-linux-gnu", "x86-64-v4", "", 64), "zmm"),
        (("aarch64-unknown-linux-gnu", "generic", "+neon", 16), "fmla"),
    ],
    ids=["avx512", "neon"],
)
def test_code_is_generated_for_another_processor(program, fed, other, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    fields = dict(zip(("triple", "processor", "features", "vector_bytes"), other, strict=True))
    other = dataclasses.replace(host_target(), **fields, registers=32)
    plan = Plan(program, small_network(fed))
    steps = all_steps(loop_program(plan, optimized_graph(plan, other), other).steps)
    sources = [emit_kernel(s, other) for s in steps if not isinstance(s, (Control, HostCall))]
    strips = {key for source in sources for key in source.arguments if isinstance(key, Strip)}
    for text in [runtime_text(other), *(source.text for source in sources)]:
        assert jit.object_code(text, other).startswith(b"\x7fELF")
    wide = [dataclasses.replace(s, width=2 * other.lanes(s.kernel.sums)) for s in strips]
    assert wide and all(instruction in jit.assembly(s.text(other), other) for s in wide)


def test_the_caches_are_the_data_caches_that_the_system_lists(tmp_path):
    usual = cache_sizes(tmp_path)
    listed = ["Data 1 64K 128", "Instruction 1 16K 128", "Unified 2 512K 128", "Unified 3 0K 0"]
    for number, words in enumerate(listed):
        (folder := tmp_path / f"index{number}").mkdir()
        names = ("type", "level", "size", "coherency_line_size")
        for name, word in zip(names, words.split(), strict=True):
            (folder / name).write_text(f"{word}\n")
    assert (usual, cache_sizes(tmp_path)) == ((64, 48 << 10, 1 << 20), (128, 64 << 10, 512 << 10))


@pytest.mark.parametrize(
    ("line", "first", "second"), [(32, 1 << 10, 1 << 14), (256, 1 << 17, 1 << 24)]
)
def test_caches_change_no_bit(program, fed, feed, line, first, second):
    a, table = fed(400, 100), og.create_parameter([50, 128])
    looked_up = table[fed(array=np.arange(999) % 50, dtype="int64")]
    fetches = [a.T @ fed(400, 700), a @ og.create_parameter([100, 300])]
    fetches += og.gradients(og.sum(looked_up * fed(999, 128)), table)
    other = dataclasses.replace(
        host_target(), cache_line=line, first_cache=first, second_cache=second
    )
    plans = [NativePlan(program, fetches, target, 2) for target in (host_target(), other)]
    np.testing.assert_equal(*(plan.run(feed, program.scope) for plan in plans))


def test_an_unknown_instruction_set_is_refused(program, fed, feed, monkeypatch):
    monkeypatch.setenv("OPGRAPH_ISA", "mmx")
    with pytest.raises(og.DeviceError, match="OPGRAPH_ISA is 'mmx'"):
        og.Executor().run(program, feed, [fed(3) + 1])


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("2:cpu:/a", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("2:cpu:/a", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("", {}, 8),
    ],
)
def test_cores_respect_affinity_and_quotas(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path / "cgroup", tmp_path) == cores
