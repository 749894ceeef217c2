"""Describes attention and its adjoints to kernels that never hold the scores, on any device.

The kernels skip the keys that a mask hides. But a hidden key's weight of 0 times an infinity is
NaN, as it is in the op's definition. So nothing is skipped in a run with such values.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..compiler.ir.builder import StageBuilder
from ..compiler.ir.expr import Expr, apply, cast, number, position
from ..compiler.ir.index import ZERO, Index, Var, as_index, count_of
from ..compiler.ir.loops import ClaimedKernel
from ..compiler.ir.sizes import typical
from ..compiler.ir.stages import Stage
from ..compiler.ir.terms import add, both, equal, less, multiply, subtract, where
from ..framework.liveness import all_ops
from ..framework.lowering import Indices
from ..framework.types import dims
from ..framework.types.dims import Shape, Size
from ..framework.types.dtypes import BOOL, FLOAT32, INT32, INT64
from ..ops.neural.attention import AttentionOp
from ..ops.tensor.random import Rand
from ..ops.tensor.views import indices_in

TAME = 1e12  # Values below this give scores that vanish beside `FAR_BELOW`.
FAR_BELOW = -1e30  # A bias this far below its row's highest hides a key, as -inf does.


@dataclass(frozen=True, eq=False)
class Loops:
    """The variables in which the operands and the results of the kernels are given.

    Operands: `query` (scaled), `key`, `value`; `first` and `last`, between which a query's keys
    lie; and optionally `bias`, `visible` and `dropout`, for each query and key.
    Results: `out`, and for each query the `shift` and the `share` that make weights of its scores.
    The adjoints get those two as operands, and `cotangent`, and `mean`, which is `cotangent . out`.
    """

    name: ClassVar[str]
    products: ClassVar[tuple[int, int]]  # how many it takes along the features of keys and values
    group: Var
    query: Var
    key: Var
    feature: Var
    value_feature: Var

    @property
    def extents(self) -> Shape:
        return tuple(var.extent for var in (self.group, self.query, self.key, self.feature))

    @property
    def operations(self) -> Size:
        of_keys, of_values = self.products
        features = of_keys * self.feature.extent + of_values * self.value_feature.extent
        return 2 * count_of([self.group, self.query, self.key]) * features

    def emit(self, emitter: Any, kernel: ClaimedKernel) -> Any:
        raise NotImplementedError


class Scoring:
    """What a kernel's optional operands do to one query's score or weight for one key."""

    given: Mapping[str, Expr]

    def score(self, dot: Expr) -> Expr:
        score = add(dot, self.given["bias"]) if "bias" in self.given else dot
        return self.if_visible(score, -math.inf)

    def if_visible(self, x: Expr, otherwise: float) -> Expr:
        return where(self.given["visible"], x, otherwise) if "visible" in self.given else x

    def dropped(self, x: Expr) -> Expr:
        return multiply(x, self.given["dropout"]) if "dropout" in self.given else x

    def for_score(self, weight: Expr, for_weight: Expr) -> Expr:
        """The adjoint of a score, given that of its weight after dropout."""
        found = multiply(weight, subtract(self.dropped(for_weight), self.given["mean"]))
        return self.if_visible(found, 0)


class Heads:
    """One attention's operands. A *group* is an index into `batch`: all axes but the last two.

    A back end's subclass has the kernels.
    """

    attend: ClassVar[type[Loops]]

    def __init__(
        self,
        b: StageBuilder,
        op: AttentionOp,
        batch: Shape,
        query: Stage,
        key: Stage,
        value: Stage,
        mask: Stage | None,
    ) -> None:
        self._b, self._op, self._batch = b, op, batch
        self._inputs, self._mask = (query, key, value), mask
        sizes = dims.product(batch), query.shape[-2], key.shape[-2], key.shape[-1], value.shape[-1]
        self._loops = self.attend(*map(Var, sizes))
        self._scale = 1 / math.sqrt(typical(key.shape[-1])) if op.scale is None else op.scale
        self._rand = next((x for x in all_ops([op]) if isinstance(x, Rand)), None)
        self._group = indices_in(self._loops.group.index, batch)

    def _at(self, x: Stage, *last: Index) -> Expr:
        """The element of `x` for the kernel's group. Several groups may share it."""
        leading = zip(
            self._group[::-1], self._batch[::-1], x.shape[: -len(last)][::-1], strict=False
        )
        indices = [i if size in (1, whole) else i // (whole // size) for i, whole, size in leading]
        return x[[*indices[::-1], *last]]

    def forward(self) -> dict[str, Stage]:
        """The adjoints share it with the attention, if that is in the same plan."""
        options = tuple(self._op.options.values()), self._rand and self._rand.id
        return self._b.shared(("attention", *self._inputs, self._mask, options), self._forward)

    def _forward(self) -> dict[str, Stage]:
        b, loops = self._b, self._loops
        rows, query = (*self._batch, loops.query.extent), loops.query.index
        out = b.empty((*rows, loops.value_feature.extent), FLOAT32)
        stats = {name: b.empty(rows, FLOAT32) for name in ("shift", "share")}
        results = {name: self._at(x, query) for name, x in stats.items()}
        results["out"] = self._at(out, query, loops.value_feature.index)
        b.kernel(loops, self._operands() | self._ranges(self._inputs), results)
        return stats | {"out": out}

    def adjoints(self, g: Stage, of_mask: bool) -> list[Stage]:
        b, loops, known = self._b, self._loops, self.forward()
        query = loops.query.index
        means = b.reduce(
            "add", g.shape[:-1], g.shape[-1:], lambda i, k: multiply(g[i + k], known["out"][i + k])
        )
        operands = self._operands() | self._ranges(() if of_mask else (*self._inputs, g))
        operands |= {
            name: self._at(x, query)
            for name, x in (known | {"mean": means}).items()
            if name != "out"
        }
        operands["cotangent"] = self._at(g, query, loops.value_feature.index)

        found = self.adjoint_parts(operands, of_mask)
        inputs = [x for x in (*self._inputs, self._mask) if x]
        for_query, *others = (
            self._summed(*pair) for pair in zip(found.values(), inputs, strict=False)
        )
        return [b.compute(for_query.shape, lambda i: multiply(for_query[i], self._scale)), *others]

    def adjoint_parts(self, operands: dict[str, Expr], of_mask: bool) -> dict[str, Stage]:
        """Each group's adjoints of query, key, value and bias, as parts that are to be summed."""
        raise NotImplementedError

    def _empty(self, *sizes: dims.Size) -> Stage:
        return self._b.empty((*self._batch, *sizes), FLOAT32)

    def _summed(self, parts: Stage, x: Stage) -> Stage:
        """The gradient of `x`, from those for each group and part that shares an element."""
        shape = [1] * (len(self._batch) + 2 - len(x.shape)) + [*x.shape]
        whole = (*self._batch, self._loops.query.extent, self._loops.key.extent)
        shares = [1 if a == b else a // b for a, b in zip(whole[:-2], shape, strict=False)]
        shares += [a if b == 1 else 1 for a, b in zip(whole[-2:], shape[-2:], strict=True)]

        def term(i: Indices, k: Indices) -> Expr:
            own = [ZERO] * (len(shape) - len(i)) + [*i]
            at = [
                outer * share + inner for outer, share, inner in zip(own, shares, k, strict=False)
            ]
            return parts[[*at[:-2], k[-1], *at[-2:]]]

        total = self._b.reduce("add", x.shape, (*shares, parts.shape[-3]), term)
        return self._b.compute(x.shape, lambda i: cast(total[i], x.dtype))

    def _operands(self) -> dict[str, Expr]:
        loops, (queries, keys, values) = self._loops, self._inputs
        query, key = loops.query.index, loops.key.index
        found = {
            "query": multiply(self._at(queries, query, loops.feature.index), self._scale),
            "key": self._at(keys, key, loops.feature.index),
            "value": self._at(values, key, loops.value_feature.index),
        }
        if self._mask:
            mask = self._at(self._stored_mask(self._mask), query, key)
            found |= {"visible": mask} if mask.dtype == BOOL else {"bias": mask}
        if self._op.is_causal:
            earlier = apply("less_equal", *(cast(position(x), INT32) for x in (key, query)))
            found["visible"] = both(found["visible"], earlier) if "visible" in found else earlier
        if self._rand:
            found["dropout"] = self._dropout(self._rand)
        return found

    def _dropout(self, rand: Rand) -> Expr:
        """The same draws as the decomposition's, but computed where they are used."""
        leading = [x.shape[:-2] for x in self._inputs[:2]]
        padded = [(1,) * (len(rand.shape) - 2 - len(x)) + x for x in leading]
        batch = [key if query == 1 else query for query, key in zip(*padded, strict=True)]
        shape = (*batch, self._loops.query.extent, self._loops.key.extent)
        draws = replace(rand.with_attributes(shape=shape).lower(self._b), is_view=True)  # pyright: ignore[reportArgumentType]
        draw, p = (
            self._at(draws, self._loops.query.index, self._loops.key.index),
            self._op.dropout_p,
        )
        return where(less(draw, p), 0, number(1 / (1 - p) if p < 1 else 0, FLOAT32))

    def _stored_mask(self, mask: Stage) -> Stage:
        """With contiguous keys, and without the axes along which it only repeats."""

        def store() -> Stage:
            used, spare = mask[mask.axes].variables, max(2 - len(mask.shape), 0)
            shape = [1] * spare + [count_of(axis.variables & used) for axis in mask.axes]
            dtype = BOOL if mask.dtype == BOOL else FLOAT32
            trimmed = self._b.compute(tuple(shape), lambda i: cast(mask[i[spare:]], dtype))
            return trimmed if mask.buffer else self._b.copy(trimmed)

        return self._b.shared(("mask", mask), store)

    def _ranges(self, checked: Sequence[Stage]) -> dict[str, Expr]:
        """The keys that each query sees, or all unless the `checked` arrays are tame."""
        query, count = self._loops.query.index, self._loops.key.extent
        everything = first, last = number(0, INT64), position(as_index(count))
        if checked and self._mask:
            mask = self._stored_mask(self._mask)
            ends = self._b.shared(
                ("ends", mask, count, self._op.is_causal), lambda: self._ends(mask)
            )
            first, last = (cast(self._at(x, query), INT64) for x in ends)
        if checked and self._op.is_causal:
            last = apply("minimum", last, position(query + 1))
        if (first, last) == everything:
            return {"first": first, "last": last}
        is_tame = functools.reduce(both, map(self._is_tame, checked))
        return {
            "first": where(is_tame, first, everything[0]),
            "last": where(is_tame, last, everything[1]),
        }

    def _is_tame(self, x: Stage) -> Expr:
        def largest() -> Stage:
            return self._b.reduce("maximum", (), x.shape, lambda _, i: apply("abs", x[i]))

        return less(self._b.shared(("largest", x), largest)[()], TAME / max(abs(self._scale), 1))

    def _ends(self, mask: Stage) -> tuple[Stage, Stage]:
        """The first key that each of the mask's rows shows, and the one after its last."""
        b, rows, count = self._b, mask.shape[:-1], (self._loops.key.extent,)
        top = (
            mask
            if mask.dtype == BOOL
            else b.reduce("maximum", rows, count, lambda i, k: mask[i + k])
        )

        def unless_hidden(i: Indices, k: Indices, shift: int, otherwise: Expr) -> Expr:
            x, key = mask[i + k], cast(position(k[0] + shift), INT32)
            if x.dtype == BOOL:
                return where(x, key, otherwise)
            # A causal mask may hide the highest bias, so then only -inf is sure to vanish.
            hides = (
                equal(x, -math.inf) if self._op.is_causal else less(subtract(x, top[i]), FAR_BELOW)
            )
            return where(both(hides, less(top[i], math.inf)), otherwise, key)

        end = cast(position(as_index(count[0])), INT32)
        return (
            b.reduce("minimum", rows, count, lambda i, k: unless_hidden(i, k, 0, end)),
            b.reduce("maximum", rows, count, lambda i, k: unless_hidden(i, k, 1, number(0, INT32))),
        )
