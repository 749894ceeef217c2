"""Chooses among the variants of a plan by a run's sizes. Each is compiled at first need."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..compiler.ir.sizes import Classes, class_of, exactly
from ..compiler.target import Budget
from ..framework import Program, Variable
from ..framework.runtime.interpreter import check_requirements
from ..framework.runtime.scope import Scope
from ..framework.types.dims import Dim, Size, product, symbols_of
from ..framework.types.dtypes import Array, is_float
from .cache import Recent
from .feeds import checked_feeds
from .plan import Plan
from .schedule import value_of

if TYPE_CHECKING:
    from .compiled import CompiledPlan

MOST_VARIANTS, MOST_FORMS = 32, 256
SMALL, LARGE_FEED = 1 << 10, 1 << 16  # in elements
# The longest axes of such a feed that get loops for their very size: a matrix's, and a last one.
SHORT_SIDES, SHORT_LAST_AXIS = (16, 128), 8

_shape_of = operator.attrgetter("shape")


def classes_of(arrays: Mapping[Variable, Array], sizes: Mapping[str, int]) -> Classes:
    """A list of points needs other loops with 3 coordinates than with 4, which no class can say."""
    found = {name: class_of(size) for name, size in sizes.items()}
    for x, array in arrays.items():
        if is_float(x.dtype) and math.prod(array.shape) >= LARGE_FEED:
            limits = SHORT_SIDES if x.ndim == 2 else [SHORT_LAST_AXIS]
            for dim, limit in zip(x.shape[-len(limits) :], limits, strict=True):
                name = dim.name if isinstance(dim, Dim) else None
                if name and name in sizes and sizes[name] <= limit:
                    found[name] = exactly(sizes[name])
    return tuple(sorted(found.items()))


def sizes_of_values(plan: Plan) -> list[Size]:
    values = (*plan.inputs, *plan.states, *(x for op in plan.ops for x in op.outputs))
    return list(dict.fromkeys(map(product, dict.fromkeys(x.shape for x in values))))


class Variants(Plan):
    def __init__(
        self,
        program: Program,
        fetches: Sequence[Variable],
        fed: frozenset[str],
        compile: Callable[[Classes, Program, Budget | None], CompiledPlan],
        described: Callable[[Mapping[Any, Any]], Mapping[Any, Any]],
    ) -> None:
        """`described` gives a feed whose arrays are on the host, and need only the right types."""
        super().__init__(program, fetches, fed)
        self._compile, self._described = compile, described
        self.is_joint = self.communicates or program.is_part
        self._dims = self.symbols | symbols_of(size for x in self.inputs for size in x.shape)
        self._value_sizes = sizes_of_values(self)
        self.compiled = Recent["CompiledPlan"](MOST_VARIANTS)
        self._chosen: dict[tuple[Any, ...], Plan] = {}  # by the feed's keys and shapes

    def variant_for(self, feed: Mapping[Any, Any]) -> Plan:
        arrays, sizes = self.bind(self._described(feed))
        classes = classes_of(arrays, {name: sizes[name] for name in self._dims & sizes.keys()})
        # Tiny runs take microseconds on any schedule, and all ranks must run the same one.
        is_tiny = all((value_of(size, sizes) or 0) <= SMALL for size in self._value_sizes)
        if len(self._chosen) >= MOST_FORMS:
            self._chosen = {}
        classes = () if is_tiny or self.is_joint else classes
        if not self.compiled.find(classes):  # Else its plan checks them.
            check_requirements(self._conditional, sizes)
        return self._variant(classes, sizes)

    def _variant(self, classes: Classes, sizes: Mapping[str, int]) -> Plan:
        if not self.compiled.find(classes):
            self._chosen = {}
        return self.compiled.get(classes, lambda: self._compile(classes, self.program, None))

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        return self._chosen_for(feed).run(feed, scope)

    def _chosen_for(self, feed: Mapping[Any, Any]) -> Plan:
        try:
            form = (*feed, *map(_shape_of, feed.values()))
        except AttributeError:  # A list or a number is among them.
            form = (
                *feed,
                *map(_shape_of, checked_feeds(self.program, self._described(feed)).values()),
            )
        if (plan := self._chosen.get(form)) is None:
            plan = self._chosen[form] = self.variant_for(feed)
        return plan
