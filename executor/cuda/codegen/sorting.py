"""The stable sort of rows of keys: short runs are sorted on the chip, and then merged.

In a merge each thread finds the place of one key, by counting those of the other runs that come
before it.
"""

from __future__ import annotations

from ....compiler.ir.loops import Buffer, Sort
from ....framework.types.dims import ceil_divide
from .elements import THREADS, blocks_for
from .emitter import Effort, Source

FIRST_RUN = 1024  # the most keys that a block sorts
FEW_KEYS = 1 << 16  # With so few, a pass costs more than its searches do.
WAYS = (16, 4)  # how many runs a pass merges, of few keys and of many

# A bitonic network on the keys and their positions. A block takes several runs if they are short.
_FIRST = f"""\
  __shared__ i64 key[{FIRST_RUN}];
  __shared__ short place[{FIRST_RUN}];
  const I per_row = (length + run - 1) / run, slots = rows * per_row * run;
  for (I first = (I)blockIdx.x * {FIRST_RUN}; first < slots; first += (I)gridDim.x * {FIRST_RUN}) {{
    I row[2], start[2], own[2];
    LANES(2) {{
      const int slot = threadIdx.x + k * {FIRST_RUN // 2};
      const I number = (U)(first + slot) / (U)run;
      row[k] = (U)number / (U)per_row, start[k] = (U)number % (U)per_row * run;
      own[k] = row[k] < rows ? start[k] + (slot & (run - 1)) : length;
      key[slot] = own[k] < length ? keys[row[k] * length + own[k]] : 0x7fffffffffffffffLL;
      place[slot] = slot & (run - 1);
    }}
    for (int size = 2; size <= run; size *= 2)
      for (int gap = size / 2; gap; gap /= 2) {{
        __syncthreads();
        const int low = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
        const int high = 2 * gap == size ? low ^ (size - 1) : low + gap;
        const i64 a = key[low], b = key[high];
        const short p = place[low], q = place[high];
        if (b < a || (b == a && q < p))
          key[low] = b, key[high] = a, place[low] = q, place[high] = p;
      }}
    __syncthreads();
    LANES(2) if (own[k] < length) {{
      const int slot = threadIdx.x + k * {FIRST_RUN // 2};
      order[row[k] * length + own[k]] = start[k] + place[slot];
      if (run < length) sorted[row[k] * length + own[k]] = key[slot];
    }}
  }}"""
_MERGE = f"""\
  const I threads = (I)gridDim.x * {THREADS};
  for (I at = (I)blockIdx.x * {THREADS} + threadIdx.x; at < rows * length; at += threads) {{
    const I own = (U)at % (U)length, row = at - own;
    const I mine = (U)own / (U)run % WAYS, within = own & (run - 1);
    const I first = own - within - mine * run;
    const i64 key = keys[at];
    I before[WAYS] = {{}};  // The searches advance together, so that their loads overlap.
    for (I step = run; step; step /= 2)
      LANES(WAYS) {{
        const I count = before[k] + step, last = first + k * (I)run + count - 1;
        const bool exists = k != mine && count <= run && last < length;
        const i64 other = exists ? keys[row + last] : key;
        if (exists && (other < key || (other == key && k < mine))) before[k] = count;
      }}
    I place = row + first + within;
    LANES(WAYS) place += before[k];
    order[place] = source[at];
    if (run * WAYS < length) sorted[place] = key;
  }}"""
_INPUT, _OUTPUT = "const i64* __restrict__", "i64* __restrict__"
_PARAMETERS = (
    *((_INPUT, "keys"), (_OUTPUT, "sorted"), (_OUTPUT, "order")),
    *(("i64", "rows"), ("i64", "length"), ("i64", "run"), (_INPUT, "source")),
)


def spares_of(sort: Sort) -> list[Buffer]:
    """The passes take turns to write two buffers of keys, and the order or a spare one."""
    return [Buffer("spare", sort.order.dtype, sort.order.size) for _ in range(3)]


def sort_passes(sort: Sort, spares: list[Buffer], rows: int, length: int) -> list[Source]:
    total, ways = rows * length, WAYS[rows * length > FEW_KEYS]
    runs = [min(1 << max(length - 1, 0).bit_length(), FIRST_RUN)]  # that each pass makes
    while runs[-1] < length:
        runs.append(runs[-1] * ways)
    keys, passes = sort.keys, []
    for number in range(len(runs)):
        order, source = (
            (sort.order, spares[2]) if (len(runs) - number) % 2 else (spares[2], sort.order)
        )
        run, sorted_keys = runs[max(number - 1, 0)], spares[number % 2]
        if number:
            body, blocks, threads = (
                _MERGE.replace("WAYS", str(ways)),
                blocks_for(total, THREADS),
                THREADS,
            )
            probes = (ways - 1) * run.bit_length()
            effort = Effort((4 + probes) * ceil_divide(total, max(int(blocks), 1) * THREADS))
        else:
            slots = rows * ceil_divide(length, run) * run
            body, blocks, threads = _FIRST, blocks_for(slots, FIRST_RUN), FIRST_RUN // 2
            effort = Effort(6 * ceil_divide(slots, max(int(blocks), 1) * FIRST_RUN))
        arguments = keys, sorted_keys, order, rows, length, run, source
        written, magnitudes = frozenset([sorted_keys, order]), frozenset([2 * total, runs[-1]])
        passes.append(
            Source(_PARAMETERS, body, arguments, written, blocks, threads, magnitudes, effort)
        )
        keys = sorted_keys
    return passes
