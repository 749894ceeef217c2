"""Every microkernel: exact on the host or with a stand-in, and compiled for its own processor."""

import dataclasses
import re
from contextlib import nullcontext

import llvmlite.binding as llvm
import numpy as np
import pytest
from fuzz.fences import fenced_copy, strict_memory
from instructions import UNITS, modelled, with_unit
from op_table import integers

import opgraph as og
from opgraph.compiler.ir.loops import Contraction
from opgraph.executor.cpu.codegen.products.strips import Strip
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cpu.plan import NativePlan
from opgraph.executor.cpu.runtime import jit
from opgraph.framework.types.dtypes import FLOAT32, INT32
from opgraph.ops.linalg.narrow import Dequantize, UnpackNibbles


@pytest.fixture(params=["host", *UNITS])
def machine(request):
    with nullcontext() if request.param == "host" else modelled():
        yield host_target() if request.param == "host" else with_unit(host_target(), request.param)


def stored(array):
    return og.create_global_var(array.shape, array, array.dtype)


def whole(codes, zero=None):
    return Dequantize(dtype=INT32)(
        codes, None, None if zero is None else og.full([], zero, codes.dtype)
    )


def microkernels(program, fetches, machine, *feeds):
    """Those that gave just the reference kernels' results."""
    plan = NativePlan(program, fetches, machine, 2)
    for feed in feeds:
        with strict_memory():
            found = plan.run({name: fenced_copy(x) for name, x in feed.items()}, program.scope)
        np.testing.assert_equal(found, og.Executor(compile=False).run(program, feed, fetches))
    return [step.microkernel for step in plan.loops.steps if isinstance(step, Contraction)]


def test_bytes_of_any_size_never_saturate(program, machine):
    """Each step of `x` has bytes just under or just over a length of run's limit."""
    x, weight = og.data("x", ["n", 1600], "uint8"), integers(-128, 128, 70, 1600, dtype="int8")
    weight[:2] = [[-128], [127]]
    levels = np.resize([16, 17, 32, 33, 64, 65, 128, 129, 255, 0, 3], (37, 50)).repeat(32, 1)
    rows = [levels[:1].repeat(n, 0) for n in (0, 2, 10)] + [levels, integers(0, 256, 7, 1600)]
    products = [
        og.linear(whole(part), whole(stored(weight)))
        for part in (x, og.max(og.pad(x, [0, 0, 0, 1]), 0))
    ]
    found = microkernels(program, products, machine, *({"x": x.astype("uint8")} for x in rows))
    assert found == [machine.microkernels[0]] * 2


@pytest.mark.parametrize("zero", [0, 128, 255])
def test_nor_do_bytes_with_signs(program, machine, zero):
    """Each step has just under or just over the limit of one sign, or a byte too large for one."""
    x, weight = og.data("x", ["n", 1600], "uint8"), integers(-128, 128, 70, 1600, dtype="int8")
    weight[:3] = [[-128], [127], [0]]
    weight[2, ::4] = 127
    levels = np.resize([7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 0], (37, 50)).repeat(32, 1)
    lone = np.resize([126, 127, 128, 129, 255], 1600) * (np.arange(1600) % 33 == 0)
    mixed = levels * np.resize([1, 1, 1, 1, -1, -1, -1, -1], 1600)
    rows = [levels[:1].repeat(2, 0), levels, lone[None], mixed, integers(0, 9, 7, 1600)]
    feeds = [{"x": np.clip(zero + s * a, 0, 255).astype("uint8")} for a in rows for s in (1, -1)]
    zeros, table = stored(np.uint8(zero)), whole(stored(weight))
    parts = x, og.max(og.pad(x, [0, 0, 0, 1]), 0)
    results = [og.linear(Dequantize(dtype=INT32)(a, None, zeros), table) for a in parts]
    results.append(table[stored(np.array([5, 69]))])
    found = microkernels(program, results, machine, *feeds)
    assert {x.wants_small_a for x in found} == {machine.microkernels[0].wants_small_a}


def test_convolutions_pad_with_the_zero_of_their_codes(program, machine):
    images, results = {"x": integers(-128, 128, 2, 64, 5, 6, dtype="int8")}, []
    x, zero = og.data("x", [2, 64, 5, 6], "int8"), og.data("zero", [], "int8")
    for channels, zeros, groups in (64, og.full([], -128, "int8"), 1), (3, zero, 1), (16, zero, 2):
        weight = stored(integers(0, 256, 20, channels // groups, 3, 3, dtype="uint8"))
        values = Dequantize(dtype=FLOAT32)(x[:, :channels], og.full([], 0.5), zeros)
        weight = Dequantize(dtype=FLOAT32)(weight // 16 + 120, None, og.full([], 128, "uint8"))
        results.append(og.conv2d(values, weight, stride=[1, 2], padding=1, groups=groups))
    found = microkernels(program, results, machine, images | {"zero": np.array(-7, "int8")})
    assert [x.sums for x in found] == [INT32] * 3


def test_halves_and_nibbles(program, machine):
    x, codes = og.data("x", [35, 70], "bfloat16"), og.data("codes", [35, 70], "int8")
    halves = stored(integers(-3, 4, 40, 70).astype(x.dtype))
    scales = stored((2.0 ** integers(-2, 2, 40, 3)).astype(x.dtype))
    nibbles = UnpackNibbles()(stored(integers(-128, 128, 40, 35, dtype="int8")))
    weight = Dequantize(dtype=FLOAT32, axis=1, block=32)(nibbles, scales, None)
    inputs = og.cast(x, "float32"), Dequantize(dtype=FLOAT32)(codes, og.full([], 0.25), None)
    results = [og.linear(x, halves), x.T @ x]
    results += [og.linear(rows, weight) for each in inputs for rows in (each, each[3])]
    feed = {
        "x": integers(-3, 4, 35, 70).astype(x.dtype),
        "codes": integers(-128, 128, 35, 70, dtype="int8"),
    }
    found = microkernels(program, results, machine, feed)
    assert found[0].b == x.dtype and (found[0].a == x.dtype) == machine.multiplies(x.dtype)
    assert sorted(x.a.name for x in found if x.nibbles) == ["float32"] * 2 + ["int16"] * 2


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64"])
def test_products_of_integers_have_tiles_and_wrap_round(program, dtype):
    ends, shapes = np.iinfo(dtype), {"x": (9, 37), "y": (37, 21)}
    feed = {
        name: integers(ends.min, ends.max, *shape, dtype=dtype) for name, shape in shapes.items()
    }
    x, y = (og.data(name, shape, dtype) for name, shape in shapes.items())
    assert microkernels(program, [x @ y], host_target(), feed)


def test_a_sum_that_could_overflow_is_in_floats(program):
    x, weight = og.data("x", [2, 2**17], "int8"), stored(np.full((9, 2**17), -128, "int8"))
    y = og.linear(*(Dequantize(dtype=FLOAT32)(codes, None, None) for codes in (x, weight)))
    (found,) = microkernels(program, [y], host_target(), {"x": np.full(x.shape, -128, "int8")})
    assert found.sums == FLOAT32


PROCESSORS = {
    "sse4": ("x86_64", "x86-64-v2", "pmaddubsw pmaddubsw pmaddwd pmaddwd"),
    "avx2": ("x86_64", "x86-64-v3", "vpmaddubsw vpmaddubsw vpmaddwd vpmaddwd"),
    "avx-vnni": ("x86_64", "alderlake", "vpdpbusd"),
    "skylake": ("x86_64", "x86-64-v4", "vpmaddubsw vpmaddubsw vpmaddwd vpmaddwd"),
    "avx512": ("x86_64", "znver4", "vpdpbusd vdpbf16ps"),
    "amx": ("x86_64", "sapphirerapids", "tdpbusd tdpbf16ps"),
    "neon": ("aarch64", "neoverse-v1", "sdot bfdot"),
}


@pytest.mark.parametrize("unit", PROCESSORS)
def test_llvm_selects_each_instruction(unit):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family, processor, instructions = PROCESSORS[unit]
    names = {"triple": f"{family}-unknown-linux-gnu", "processor": processor, "features": ""}
    target = dataclasses.replace(with_unit(host_target(), unit), **names)
    for kernel, instruction in zip(target.microkernels, instructions.split(), strict=False):
        strip = Strip(kernel, kernel.rows, kernel.width or target.panel_width(INT32, 64))
        assert re.search(rf"\s{instruction}\s", jit.assembly(strip.text(target), target))
