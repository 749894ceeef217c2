"""A subgraph as a traced block, which the converters of control flow look at and then copy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..... import ops
from .....framework import Block, Variable
from .....framework.context import building_with
from .....framework.rewrite import replay_ops
from .....framework.types import dims
from .....framework.types.dims import Size
from .....framework.types.dtypes import INT64
from .....framework.types.shapes import TensorType
from .....ops.control.blocks import bound_in, trace_tree
from .....ops.control.trees import leaves, tree_like
from ...importer.stacks import Passed, in_common_form


@dataclass
class Body:
    """The ops of a subgraph and its results. No op runs this block, so it may let its dims out."""

    block: Block
    results: list[Passed]
    varying: frozenset[str]  # the dims of its inputs that each call must bind

    @staticmethod
    def of(build: Callable, types: Iterable[TensorType] = (), varying: Iterable[str] = ()) -> Body:
        inputs = [("carry", type) for type in types]
        return Body(*trace_tree(build, inputs, "a subgraph"), frozenset(varying))

    @property
    def outputs(self) -> list[Variable]:
        return leaves(self.results)

    @property
    def local(self) -> set[str]:
        """The dims that have a size only during one call."""
        return bound_in(self.block) | self.varying

    def is_local(self, size: Size) -> bool:
        return not dims.symbols_of([size]).isdisjoint(self.local)

    def generalize(self, others: Sequence[Passed], local: set[str]) -> None:
        """Give its first results forms that can hold the `others` too."""
        with building_with(block=self.block):
            for position, other in enumerate(others):
                self.results[position] = in_common_form(self.results[position], other, local)

    def call(self, wanted: Any, inputs: Sequence[Variable] = ()) -> Any:
        """Copy into the current block what computes `wanted`, a tree of its variables and sizes."""
        with building_with(block=self.block):
            found = [
                x if isinstance(x, Variable) else ops.full((), x, INT64) for x in leaves(wanted)
            ]
        outputs = list(map(self.block.resolve, found))
        given = dict(zip(self.block.inputs, [*inputs, *self.block.captures], strict=True))
        return tree_like(wanted, replay_ops(self.block.ops, given, outputs))
