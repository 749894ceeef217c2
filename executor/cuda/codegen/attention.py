"""Emits attention and its adjoints, which hold only a tile of the scores at a time.

A block *owns* a tile of queries, and takes them through the tiles of keys; for the adjoints of keys
and values it is the other way round. So no two blocks add to one element. Each thread has 4 x 4 of
the tile's scores in registers. The softmax is online, as on the CPU.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar

from ....compiler.ir import expr
from ....compiler.ir.expr import Expr, apply
from ....compiler.ir.index import Var
from ....compiler.ir.loops import Buffer, ClaimedKernel
from ....compiler.ir.terms import multiply, subtract
from ....framework.types.dims import ceil_divide, maximum
from ....framework.types.dtypes import FLOAT32
from ...attention import Loops, Scoring
from .emitter import Effort, Emitter, Source

TILE, THREADS = 64, 256

# `own` and `other` are the first rows of the two tiles, and `owns` and `others` count all rows.
_PRODUCTS = """\
__shared__ __align__(16) float left[16][68], right[16][68], tile[64][68];
const int column = threadIdx.x % 16, row = threadIdx.x / 16;
const float nothing = -__int_as_float(0x7f800000);
auto accumulate = [&](const float (*a)[68], float (&sums)[4][4]) {
  #pragma unroll
  for (int step = 0; step < 16; ++step) {
    auto x = *(const Pack<float, 4>*)&a[step][4 * row];
    auto y = *(const Pack<float, 4>*)&right[step][4 * column];
    LANES(16) sums[k / 4][k % 4] = fmaf(x.at[k / 4], y.at[k % 4], sums[k / 4][k % 4]);
  }
};
auto dots = [&](auto a, auto b, I other, int features, float (&sums)[4][4]) {
  for (int feature = column; feature - column < features; feature += 16) {
    __syncthreads();
    LANES(4) {
      const int at = row + 16 * k;
      left[column][at] = feature < features && own + at < owns ? a(own + at, feature) : 0;
      right[column][at] = feature < features && other + at < others ? b(other + at, feature) : 0;
    }
    __syncthreads();
    accumulate(left, sums);
  }
};
auto add_product = [&](float (&weights)[4][4], auto b, I other, int features, auto& totals) {
  __syncthreads();
  LANES(16) tile[4 * column + k % 4][4 * row + k / 4] = weights[k / 4][k % 4];
  #pragma unroll
  for (int slab = 0; slab < sizeof(totals) / 64; ++slab)
    for (int step = 0; step < 64; step += 16) {
      __syncthreads();
      LANES(4) {
        const I at = other + step + row, feature = 64 * slab + column + 16 * k;
        right[row][column + 16 * k] = at < others && feature < features ? b(at, feature) : 0;
      }
      __syncthreads();
      accumulate(tile + step, totals[slab]);
    }
};
auto store = [&](auto put, int features, auto& totals) {
  LANES(sizeof(totals) / 4) {
    const I at = own + 4 * row + k / 4 % 4, feature = k / 16 * 64 + 4 * column + k % 4;
    if (at < owns && feature < features) put(at, feature, totals[k / 16][k / 4 % 4][k % 4]);
  }
};
auto highest = [](I x, I y) { return op_maximum(x, y); };"""
_KEYS_SEEN = """\
const I mine = op_minimum<I>(own + threadIdx.x % 64, owns - 1);
const I start = -across<256>((I)-first(mine), highest);
const I stop = across<256>((I)last(mine), highest);"""
_FORWARD = f"""{_KEYS_SEEN}
float totals[(VALUE_FEATURES + 63) / 64][4][4] = {{}}, peak[4], shift[4] = {{}}, total[4] = {{}};
LANES(4) peak[k] = nothing;
for (I other = start; other < stop; other += 64) {{
  float weights[4][4] = {{}};
  dots(query, key, other, FEATURES, weights);
  #pragma unroll
  for (int i = 0; i < 4; ++i) {{
    const I at = op_minimum<I>(own + 4 * row + i, owns - 1), begin = other + 4 * column;
    float top = peak[i], sum = 0;
    LANES(4) weights[i][k] = begin + k < others ? score(at, begin + k, weights[i][k]) : nothing;
    LANES(4) top = op_maximum(top, weights[i][k]);
    top = across<16>(top, [](float x, float y) {{ return op_maximum(x, y); }});
    shift[i] = top == nothing ? 0 : top;
    const float shrink = expf(peak[i] - shift[i]);
    LANES(4) sum += weights[i][k] = expf(weights[i][k] - shift[i]);
    LANES(4) if (begin + k < others) weights[i][k] = dropped(at, begin + k, weights[i][k]);
    LANES(sizeof(totals) / 16) totals[k / 4][i][k % 4] *= shrink;
    total[i] = total[i] * shrink + sum, peak[i] = top;
  }}
  add_product(weights, value, other, VALUE_FEATURES, totals);
}}
#pragma unroll
for (int i = 0; i < 4; ++i) {{
  const float sum = across<16>(total[i], [](float x, float y) {{ return x + y; }});
  const float share = 1 / (sum == 0 ? 1 : sum);  // A query may see no key.
  LANES(sizeof(totals) / 16) totals[k / 4][i][k % 4] *= share;
  const I at = own + 4 * row + i;
  if (column == 0 && at < owns) put_shift(at, shift[i]), put_share(at, share);
}}
store(put_out, VALUE_FEATURES, totals);"""
_FOR_QUERIES = f"""{_KEYS_SEEN}
float totals[(FEATURES + 63) / 64][4][4] = {{}};
for (I other = start; other < stop; other += 64) {{
  float scores[4][4] = {{}}, adjoints[4][4] = {{}};
  dots(query, key, other, FEATURES, scores);
  dots(cotangent, value, other, VALUE_FEATURES, adjoints);
  LANES(16) {{
    const I q = own + 4 * row + k / 4, at = other + 4 * column + k % 4;
    float& adjoint = adjoints[k / 4][k % 4];
    if (q < owns && at < others)
      put_for_bias(q, at, adjoint = for_score(q, at, weight(q, at, scores[k / 4][k % 4]), adjoint));
    else adjoint = 0;
  }}
  add_product(adjoints, key, other, FEATURES, totals);
}}
store(put_for_query, FEATURES, totals);"""
_FOR_KEYS = """\
float for_keys[(FEATURES + 63) / 64][4][4] = {}, for_values[(VALUE_FEATURES + 63) / 64][4][4] = {};
for (I other = 0; other < others; other += 64) {
  const I mine = op_minimum<I>(other + threadIdx.x % 64, others - 1);
  if (!across<256>((I)(first(mine) < own + 64 && own < last(mine)), highest)) continue;
  float weights[4][4] = {}, adjoints[4][4] = {};
  dots(key, query, other, FEATURES, weights);
  dots(value, cotangent, other, VALUE_FEATURES, adjoints);
  LANES(16) {
    const I at = own + 4 * row + k / 4, q = other + 4 * column + k % 4;
    float &x = weights[k / 4][k % 4], &adjoint = adjoints[k / 4][k % 4];
    if (at < owns && q < others)
      x = weight(q, at, x), adjoint = for_score(q, at, x, adjoint), x = dropped(q, at, x);
    else x = adjoint = 0;
  }
  add_product(weights, cotangent, other, VALUE_FEATURES, for_values);
  add_product(adjoints, query, other, FEATURES, for_keys);
}
store(put_for_key, FEATURES, for_keys);
store(put_for_value, VALUE_FEATURES, for_values);"""

_X, _Y = (expr.read(Buffer(name, FLOAT32, 1), []) for name in "xy")  # parameters of functions


@dataclass(frozen=True, eq=False)
class Attend(Loops):
    name: ClassVar[str] = "attention"
    products: ClassVar[tuple[int, int]] = (1, 1)
    code: ClassVar[str] = _FORWARD

    @property
    def sides(self) -> tuple[Var, Var]:
        """The rows that a block owns, and those that it goes through."""
        return self.query, self.key

    def emit(self, emitter: Emitter, kernel: ClaimedKernel) -> Source:
        e, (own, other) = emitter, self.sides
        tiles = ceil_divide(own.extent, TILE)
        # Under a causal mask the last queries have the most work, so they start first.
        tile = f"blockIdx.x / {e.size(self.group.extent)}"
        tile = f"{e.size(tiles)} - 1 - {tile}" if own is self.query else tile
        e.line(f"const I own = (I)({tile}) * {TILE};")
        e.line(f"const I owns = {e.size(own.extent)}, others = {e.size(other.extent)};")
        e.line(f"constexpr int FEATURES = {self.feature.extent};")
        e.line(f"constexpr int VALUE_FEATURES = {self.value_feature.extent};")
        e.know({self.group: e.let("I", f"blockIdx.x % {e.size(self.group.extent)}")})
        _Functions(e, self, kernel).write()
        for line in (*_PRODUCTS.splitlines(), *self.code.splitlines()):
            e.line(line)
        # Each of its loads serves `TILE` multiplications.
        loads = self.operations // 2 // TILE // THREADS
        effort = Effort(ceil_divide(loads, maximum(tiles * self.group.extent, 1)))
        return replace(e.finish(tiles * self.group.extent, THREADS, False), effort=effort)


@dataclass(frozen=True, eq=False)
class ForQueries(Attend):
    """Results: `for_query`, and optionally `for_bias`."""

    name: ClassVar[str] = "attention's adjoint for queries"
    products: ClassVar[tuple[int, int]] = (2, 1)
    code: ClassVar[str] = _FOR_QUERIES


@dataclass(frozen=True, eq=False)
class ForKeys(Attend):
    """Results: `for_key` and `for_value`."""

    name: ClassVar[str] = "attention's adjoints for keys and values"
    products: ClassVar[tuple[int, int]] = (2, 2)
    code: ClassVar[str] = _FOR_KEYS

    @property
    def sides(self) -> tuple[Var, Var]:
        return self.key, self.query


class _Functions(Scoring):
    """Writes each operand as a function of its indices, and each result as one that stores it."""

    def __init__(self, e: Emitter, loops: Loops, kernel: ClaimedKernel) -> None:
        self._e, self.given, self._results = e, kernel.operands, kernel.results
        query, key, feature, value_feature = (
            loops.query,
            loops.key,
            loops.feature,
            loops.value_feature,
        )
        self._pair, self._query = (query, key), (query,)
        self._indices = {
            **dict.fromkeys(("query", "for_query"), (query, feature)),
            **dict.fromkeys(("key", "for_key"), (key, feature)),
            **dict.fromkeys(("value", "for_value"), (key, value_feature)),
            **dict.fromkeys(("out", "cotangent"), (query, value_feature)),
        }

    def write(self) -> None:
        e, given = self._e, self.given
        for name in (name for name in given if name in self._indices or name in ("first", "last")):
            self._returning(name, self._indices.get(name, self._query), 0, given[name])
        self._returning("dropped", self._pair, 1, self.dropped(_X))
        if "mean" in given:
            power = apply("exp", subtract(self.score(_X), given["shift"]))
            self._returning("weight", self._pair, 1, multiply(power, given["share"]))
            self._returning("for_score", self._pair, 2, self.for_score(_X, _Y))
        else:
            self._returning("score", self._pair, 1, self.score(_X))
        for name, x in {"for_bias": None, **self._results}.items():
            indices = self._pair if name == "for_bias" else self._indices.get(name, self._query)
            with self._function(f"put_{name}", indices, 1):
                if x:
                    e.line(f"{e.element(x.source, x.at[0], writes=True)} = x;")

    def _returning(self, name: str, indices: Sequence[Var], floats: int, value: Expr) -> None:
        with self._function(name, indices, floats):
            self._e.line(f"return {self._e.value(value)};")

    @contextmanager
    def _function(self, name: str, indices: Sequence[Var], floats: int) -> Iterator[None]:
        names = dict(zip(indices, "ij", strict=False))
        parameters = [*(f"I {x}" for x in names.values()), *["float x", "float y"][:floats]]
        with self._e.block(f"auto {name} = [&]({', '.join(parameters)})", end=";"):
            self._e.know(names)
            self._e.know({_X: "x", _Y: "y"})
            yield
