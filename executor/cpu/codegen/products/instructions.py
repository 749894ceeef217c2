"""The table of dot-product instructions, and the microkernels that a processor gets from it."""

from __future__ import annotations

import functools
from collections.abc import Container
from dataclasses import dataclass, replace

from .....compiler.microkernel import Microkernel
from .....framework.types.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, as_dtype, is_float
from ..llvm import Function, Value, constant

TILE_ROWS, TILE_BYTES = 16, 64  # of one of AMX's registers


@dataclass(frozen=True)
class Instruction:
    """It adds to each 32-bit lane the products of the neighbours that `a` and `b` have there."""

    a: str
    b: str
    features: dict[int, str]  # by LLVM's name, for each width of vector in bytes
    intrinsic: str  # with {bits} for that width
    on_tiles: tuple[str, str] | None = None  # AMX's feature and intrinsic for the same operands


INSTRUCTIONS = {
    "vpdpbusd": Instruction(
        "uint8",
        "int8",
        {32: "avxvnni", 64: "avx512vnni"},
        "llvm.x86.avx512.vpdpbusd.{bits}",
        ("amx-int8", "tdpbusd"),
    ),
    "vdpbf16ps": Instruction(
        "bfloat16",
        "bfloat16",
        {64: "avx512bf16"},
        "llvm.x86.avx512bf16.dpbf16ps.{bits}",
        ("amx-bf16", "tdpbf16ps"),
    ),
    "sdot": Instruction("int8", "int8", {16: "dotprod"}, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
    "bfdot": Instruction(
        "bfloat16", "bfloat16", {16: "bf16"}, "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    ),
}
PAIRS = "pmaddwd"  # Every processor has some way to sum pairs of 16-bit products.
BYTES = "pmaddubsw"  # It can saturate, unless `a` is small, or has only one byte of each pair.


def microkernels_for(features: Container[str], vector_bytes: int) -> tuple[Microkernel, ...]:
    found = []
    for name, x in INSTRUCTIONS.items():
        if x.features.get(vector_bytes, "") not in features:
            continue
        a, b = as_dtype(x.a), as_dtype(x.b)
        count = 4 // a.itemsize
        kernel = Microkernel(a, b, FLOAT32 if is_float(a) else INT32, name, count, count)
        if x.on_tiles and x.on_tiles[0] in features:
            sizes = {
                "rows": 2 * TILE_ROWS,
                "width": 2 * TILE_BYTES // 4,
                "depth": TILE_ROWS * count,
            }
            kernel = replace(kernel, on_tiles=x.on_tiles[1], **sizes)
        found.append(kernel)
    if "ssse3" in features:
        found.append(Microkernel(UINT8, INT8, INT32, BYTES, 4, 32, wants_small_a=True))
        found.append(Microkernel(INT16, INT8, INT32, PAIRS, 2, 32, wants_small_a=True))
    return *found, *(Microkernel(INT16, b, INT32, PAIRS, 2, 2) for b in (INT8, INT16))


def multiply_add(f: Function, kernel: Microkernel, total: Value, a: Value, b: Value) -> Value:
    """`a` and `b` have as many bits as `total`."""
    if not kernel.instruction:
        return f.intrinsic("fmuladd", a, b, total) if a.is_float else f.add(f.mul(a, b), total)
    element = "bfloat" if is_float(kernel.a) else f"i{8 * kernel.a.itemsize}"
    word, (a, b) = a, (f.reinterpret(x, element, total.lanes * kernel.neighbours) for x in (a, b))
    if kernel.instruction == BYTES:
        masks = 0x00FF00FF, ~0x00FF00FF
        halves = (f.reinterpret(f.binary("and", word, mask), "i8", a.lanes) for mask in masks)
        return functools.reduce(
            f.add, (sum_of_pairs(f, pairs_of_bytes(f, x, b)) for x in halves), total
        )
    if kernel.instruction == PAIRS:  # LLVM knows this form.
        products = f.mul(*(f.convert("sext", x, "i32") for x in (a, b)))
        pairs = (f.shuffle(products, products, range(at, a.lanes, 2)) for at in (0, 1))
        return f.add(total, f.add(*pairs))
    name = INSTRUCTIONS[kernel.instruction].intrinsic.format(bits=32 * total.lanes)
    return f.call(name, total.element, total, a, b, lanes=total.lanes)


def pairs_of_bytes(f: Function, a: Value, b: Value) -> Value:
    name = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
    return f.call(f"llvm.x86.{name[a.lanes]}", "i16", a, b, lanes=a.lanes // 2)


def sum_of_pairs(f: Function, x: Value) -> Value:
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[x.lanes]
    return f.call(f"llvm.x86.{name}", "i32", x, constant(1, "i16", x.lanes), lanes=x.lanes // 2)
