"""Converts between float32 and the halves, which kernels hold as 16-bit integers.

Where the processor has no instruction for it, LLVM would call a library that may be missing, so the
conversion is written out on the bits.
"""

from __future__ import annotations

import numpy as np

from ....compiler.target import Target
from ....framework.types.dtypes import FLOAT16, INT16, DType, Number
from .llvm import Function, Value, constant

_DROPPED = 13  # the bits of float32's mantissa that float16 lacks
_REBIAS = (127 - 15) << 23  # between their exponents
_INFINITY = 0xFF << 23


def number(value: Number, dtype: DType) -> Value:
    return constant(np.asarray(value).astype(dtype).view(INT16).item(), "i16")


def _converts_float16(target: Target) -> bool:
    """Whether it has F16C, as every x86 level with wide vectors does."""
    return target.vector_bytes >= 32 and "-f16c" not in target.features


def widen(f: Function, target: Target, x: Value, dtype: DType) -> Value:
    if dtype == FLOAT16 and _converts_float16(target):
        return f.convert("fpext", f.convert("bitcast", x, "half"), "float")
    bits = f.convert("zext", x, "i32")
    bits = _from_float16(f, bits) if dtype == FLOAT16 else f.binary("shl", bits, 16)
    return f.convert("bitcast", bits, "float")


def narrow(f: Function, target: Target, x: Value, dtype: DType) -> Value:
    """Rounds to the nearest, and a tie to the even one."""
    if dtype == FLOAT16 and _converts_float16(target):
        return f.convert("bitcast", f.convert("fptrunc", x, "half"), "i16")
    bits = f.convert("bitcast", x, "i32")
    found = _to_float16(f, bits) if dtype == FLOAT16 else _rounded(f, bits, 16)
    nan = 0x7E00 if dtype == FLOAT16 else 0x7FC0
    return f.convert("trunc", f.select(f.compare("ord", x, x), found, nan), "i16")


def _rounded(f: Function, bits: Value, dropped: int) -> Value:
    """Without the low bits. A carry runs on into the exponent, and up to infinity."""
    odd = f.binary("and", f.binary("lshr", bits, dropped), 1)
    return f.binary("lshr", f.add(f.add(bits, odd), (1 << dropped - 1) - 1), dropped)


def _from_float16(f: Function, bits: Value) -> Value:
    size = f.binary("and", bits, 0x7FFF)
    moved = f.binary("shl", size, _DROPPED)
    unit = constant(2.0**-24, "float", size.lanes)
    tiny = f.binary("fmul", f.convert("sitofp", size, "float"), unit)
    is_finite = f.compare("slt", size, 0x7C00)
    found = f.select(is_finite, f.add(moved, _REBIAS), f.binary("or", moved, _INFINITY))
    found = f.select(f.compare("slt", size, 0x400), f.convert("bitcast", tiny, "i32"), found)
    return f.binary("or", found, f.binary("shl", f.binary("xor", bits, size), 16))


def _to_float16(f: Function, bits: Value) -> Value:
    size = f.binary("and", bits, 0x7FFFFFFF)
    normal = f.min(_rounded(f, f.sub(size, _REBIAS), _DROPPED), 0x7C00)
    # The last place of 0.5 is that of a subnormal float16, so adding it does the rounding.
    one_half = constant(0.5, "float", size.lanes)
    total = f.binary("fadd", f.convert("bitcast", size, "float"), one_half)
    tiny = f.sub(f.convert("bitcast", total, "i32"), 126 << 23)
    found = f.select(f.compare("slt", size, _REBIAS + (1 << 23)), tiny, normal)
    return f.binary("or", found, f.binary("lshr", f.binary("xor", bits, size), 16))
