"""The kernel of attention for so few queries that packing the keys would not pay."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from .....compiler.ir import expr
from .....compiler.ir.index import ZERO, Var
from .....compiler.ir.loops import ClaimedKernel, Store, Sweep
from .....compiler.ir.terms import fma, multiply, subtract
from .....framework.types.dims import Size
from ....attention import Loops
from ..emitter import Emitter
from ..functions.exponential import exp_up_to_one
from ..sweeps import ANY_EXTENT, Span, emit_sweep
from .blocks import NOTHING, put, scratch
from .forward import share_for, shift_for


@dataclass(frozen=True, eq=False)
class AttendSingly(Loops):
    """A chunk takes one query through its keys, from 0 to `last`. Its only result is `out`."""

    name: ClassVar[str] = "attention of single queries"
    products: ClassVar[tuple[int, int]] = (1, 1)

    def emit(self, emitter: Emitter, kernel: ClaimedKernel) -> Size:
        e, f, given, queries = emitter, emitter.f, kernel.operands, emitter.size(self.query.extent)
        key, feature, column = self.key, self.feature, self.value_feature
        query, score, sums = (
            expr.read(scratch(name, int(var.extent)), [var.index])  # pyright: ignore[reportArgumentType]
            for name, var in (("query", feature), ("scores", key), ("sums", column))
        )
        peak, total = (expr.read(scratch(name, 1), [ZERO]) for name in ("peak", "total"))
        chunk = {
            self.group: f.binary("udiv", e.chunk, queries),
            self.query: f.binary("urem", e.chunk, queries),
        }
        with e.scope(chunk):
            seen = {key: Span(0, e.value(given["last"]), ANY_EXTENT)}

            def sweep(variables: tuple[Var, ...], *stores: Store) -> None:
                started = tuple(replace(x, starts=x.combiner is not None) for x in stores)
                emit_sweep(e, Sweep(variables, started), seen)

            sweep((feature,), put(query, given["query"]))
            sweep((key, feature), put(score, multiply(query, given["key"]), "add"))
            sweep((key,), put(peak, score, "maximum"))
            weight = exp_up_to_one(subtract(score, shift_for(peak)))
            sweep((key,), put(score, weight), put(total, weight, "add"))
            sweep((column,), put(sums, NOTHING))
            sweep((key, column), put(sums, fma(score, given["value"], sums)))
            sweep((column,), put(kernel.results["out"], multiply(sums, share_for(total))))
        return self.group.extent * self.query.extent
