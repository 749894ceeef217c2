"""A subgraph as a traced block, which the converters of control flow look at and then copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..... import ops
from .....framework.block import Block, trace
from .....framework.context import building_with
from .....framework.rewrite import replay_ops
from .....framework.types import dims
from .....framework.types.dims import Size
from .....framework.types.dtypes import INT64
from .....framework.types.shapes import TensorType
from .....framework.variable import Variable
from .....ops.control.blocks import bound_in, drop_unused
from ...importer.stacks import Passed, in_common_form, tensors_of


def traced(build: Callable[..., Sequence[Variable]], types: Sequence[TensorType]) -> Block:
    block = trace(build, [("carry", type) for type in types])
    drop_unused(block)
    return block


@dataclass
class Body:
    """The ops of a subgraph and its results. No op runs this block, so it may let its dims out."""

    block: Block
    results: list[Passed]
    varying: frozenset[str] = frozenset()  # the dims of its inputs that each call must bind

    @staticmethod
    def of(build: Callable[..., Sequence[Passed]], types: Sequence[TensorType] = ()) -> Body:
        results: list[Passed] = []
        inputs = [("carry", type) for type in types]
        return Body(trace(lambda *x: results.extend(build(*x)) or (), inputs), results)

    @property
    def outputs(self) -> list[Variable]:
        return tensors_of(self.results)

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

    def call(self, *inputs: Variable, sizes: Sequence[Size] = ()) -> list[Variable]:
        """Copy it into the current block, and give its `outputs`, then the values of `sizes`."""
        with building_with(block=self.block):
            values = [ops.full((), size, INT64) for size in sizes]
        outputs = [self.block.resolve(x) for x in self.outputs]
        given = dict(zip(self.block.inputs, [*inputs, *self.block.captures], strict=True))
        return replay_ops(self.block.ops, given, [*outputs, *values])
