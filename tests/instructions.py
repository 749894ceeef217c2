"""Stand-ins for the dot-product instructions that the host may lack, after their makers' manuals.

With them, all of a kernel but that one instruction runs on any processor.
"""

import functools
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from opgraph.executor.cpu.codegen.llvm import Function, constant
from opgraph.executor.cpu.codegen.products.instructions import microkernels_for

UNITS = {  # the bytes of a vector, the number of registers, and the features
    "sse4": (16, 16, "ssse3"),
    "avx2": (32, 16, "ssse3"),
    "avx-vnni": (32, 16, "ssse3 avxvnni"),
    "skylake": (64, 32, "ssse3"),
    "avx512": (64, 32, "ssse3 avx512vnni avx512bf16"),
    "amx": (64, 32, "ssse3 avx512vnni avx512bf16 amx-int8 amx-bf16"),
    "old neon": (16, 32, ""),
    "neon": (16, 32, "dotprod bf16"),
}


def with_unit(target, name):
    vector_bytes, registers, features = UNITS[name]
    microkernels = microkernels_for(features.split(), vector_bytes)
    return replace(
        target, vector_bytes=vector_bytes, registers=registers, microkernels=microkernels
    )


def _wide(f, x, extension):
    if x.element != "bfloat":
        return f.convert(extension, x, "i32")
    bits = f.convert("zext", f.convert("bitcast", x, "i16"), "i32")
    bits = f.select(f.compare("ne", f.binary("and", bits, 0x7F80), 0), bits, 0)  # subnormals
    return f.convert("bitcast", f.binary("shl", bits, 16), "float")


def _dot(f, total, a, b, of_a="sext"):
    a, b, count = _wide(f, a, of_a), _wide(f, b, "sext"), a.lanes // total.lanes
    products = f.binary("f" * a.is_float + "mul", a, b)
    parts = (f.shuffle(products, products, range(at, a.lanes, count)) for at in range(count))
    return functools.reduce(functools.partial(f.binary, "f" * a.is_float + "add"), parts, total)


def _saturated_pairs(f, a, b):
    pairs = _dot(f, constant(0, "i32", a.lanes // 2), a, b, "zext")
    return f.convert(
        "trunc", f.max(f.min(pairs, 32767), constant(-32768, "i32", pairs.lanes)), "i16"
    )


def _configure(f, settings):
    f.tiles, f.settings = f.local("[8192 x i8]"), settings


def _row(f, register, row):
    return f.offset(f.tiles, "i8", f.add(f.mul(row, 64), 1024 * int(register.name)))


def _setting(f, at, element):
    return f.convert("zext", f.load(f.offset(f.settings, "i8", at), element), "i64")


def _rows(f, register):
    """A loop over the rows that it is configured to have. There are none but with palette 1."""
    number = int(register.name)
    is_full = f.compare("eq", f.mul(_setting(f, 16 + 2 * number, "i16"), _setting(f, 0, "i8")), 64)
    return f.loop(0, f.select(is_full, _setting(f, 48 + number, "i8"), 0))


def _move(f, register, start=None, stride=None, *, stores=False):
    with _rows(f, register) as row:
        places = _row(f, register, row), start and f.offset(start, "i8", f.mul(row, stride))
        target, source = places[::-1] if stores else places
        f.store(f.load(source, "i8", 64) if source else constant(0, "i8", 64), target)


def _multiply_tiles(f, sums, a, b, *, element, count):
    with _rows(f, sums) as row, _rows(f, b) as word:
        factor = f.splat(f.load(f.offset(_row(f, a, row), "i32", word), "i32"), 16)
        total = f.load(_row(f, sums, row), "i32" if element == "i8" else "float", 16)
        sides = f.reinterpret(factor, element, count), f.load(_row(f, b, word), element, count)
        f.store(_dot(f, total, *sides, "zext"), _row(f, sums, row))


MODELS = {  # by a part of the intrinsic's name
    "vpdpbusd": functools.partial(_dot, of_a="zext"),
    "avx512bf16.dpbf16ps": _dot,
    "neon.sdot": _dot,
    "neon.bfdot": _dot,
    "pmadd.ub": _saturated_pairs,
    "pmaddubs": _saturated_pairs,
    "pmadd": lambda f, a, b: _dot(f, constant(0, "i32", a.lanes // 2), a, b),
    "ldtilecfg": _configure,
    "tilezero": _move,
    "tileloadd64": _move,
    "tilestored64": functools.partial(_move, stores=True),
    "tdpbusd": functools.partial(_multiply_tiles, element="i8", count=64),
    "tdpbf16ps": functools.partial(_multiply_tiles, element="bfloat", count=32),
    "tilerelease": lambda f: None,
}


@contextmanager
def modelled():
    real = Function.call

    def call(f, callee, element, *arguments, lanes=1):
        for name in (name for name in MODELS if isinstance(callee, str) and name in callee):
            return MODELS[name](f, *arguments)
        return real(f, callee, element, *arguments, lanes=lanes)

    with mock.patch.object(Function, "call", call):
        yield
