"""The stable sort of rows of keys: a merge sort in which each thread finds one key's place."""

from __future__ import annotations

from ....compiler.ir.loops import Buffer, Sort
from ....framework.types.dims import ceil_divide
from .emitter import Source
from .rows import MOST_BLOCKS, THREADS

FIRST_RUN = 64  # Runs of this many are sorted by counting.

_EACH_KEY = f"""\
  for (I at = blockIdx.x * {THREADS} + threadIdx.x; at < total; at += (I)gridDim.x * {THREADS}) {{
    I own = (U)at % (U)length, row = at - own;
"""
_COUNT = f"""{_EACH_KEY}\
    I start = own - own % {FIRST_RUN}, place = start;
    i64 key = keys[at];
    for (I other = start; other < start + {FIRST_RUN} && other < length; ++other)
      place += keys[row + other] < key || (keys[row + other] == key && other < own);
    target[row + place] = own;
  }}"""
_MERGE = f"""{_EACH_KEY}\
    I start = own - (U)own % (U)(2 * run), middle = op_minimum<I>(start + run, length);
    bool left = own < middle;
    I first = left ? middle : start, low = first;
    I high = left ? op_minimum<I>(middle + run, length) : middle;
    i64 key = keys[row + source[at]];
    while (low < high) {{  // Counts the keys of the other run that come before this one.
      I probe = low + (high - low) / 2;
      i64 other = keys[row + source[row + probe]];
      if (other < key || (other == key && !left)) low = probe + 1; else high = probe;
    }}
    target[row + (left ? own : own - middle + start) + low - first] = source[at];
  }}"""
_SHARED = "const i64* __restrict__ keys, i64* __restrict__ target, i64 total, i64 length"


def sort_passes(sort: Sort, spare: Buffer, rows: int, length: int) -> list[Source]:
    """The passes take turns to write `spare` and the order, so that the last writes the order."""
    total, merges = rows * length, (max(length - 1, 0) // FIRST_RUN).bit_length()
    blocks = min(int(ceil_divide(total, THREADS)), MOST_BLOCKS)
    passes = []
    for number in range(merges + 1):
        target, source = (spare, sort.order) if (merges - number) % 2 else (sort.order, spare)
        parameters, body, arguments = _SHARED, _COUNT, (sort.keys, target, total, length)
        if number:
            parameters, body = f"{_SHARED}, const i64* __restrict__ source, i64 run", _MERGE
            arguments += (source, FIRST_RUN << number - 1)
        written, magnitudes = frozenset([target]), frozenset([2 * total])
        passes.append(Source(parameters, body, arguments, written, blocks, THREADS, magnitudes))
    return passes
