"""Which forward values a loop stores for its gradient, and which the gradient computes again.

A trip is one iteration of a loop. The stored values are its residuals. A call from PyTorch is
treated as one trip, since its gradient is also computed later.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ...framework import Block, CompositeOp, OperatorWithKernel, Variable
from ...framework.composite import is_transparent
from ...framework.rewrite import replay
from ...framework.types import dims
from ...framework.types.dtypes import is_float
from ...framework.types.shapes import TensorType
from ..tensor.creation import StopGradient, stop_gradient
from .blocks import ControlFlowOp


def decomposed(block: Block, inputs: Sequence[Variable]) -> list[Variable]:
    """Copy the block in the simplest ops that have the same gradients.

    A composite without a gradient rule is decomposed, and an op that changes nothing is left out.
    """

    def stopped_like(olds: Sequence[Variable], news: Sequence[Variable]) -> list[Variable]:
        pairs = zip(olds, news, strict=True)
        return [stop_gradient(x) if old.stop_gradient > x.stop_gradient else x for old, x in pairs]

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> list[Variable] | None:
        if is_transparent(op):
            return stopped_like(op.outputs, decomposed(op.body, inputs))
        if op.changes_nothing() and not isinstance(op, StopGradient):
            return stopped_like(op.outputs, inputs)
        return None

    return replay(block, stopped_like(block.inputs, inputs), rule)


def described(variables: Sequence[Variable]) -> list[tuple[str, TensorType]]:
    return [(x.name, x.type) for x in variables]


def is_cheap(op: OperatorWithKernel) -> bool:
    """Whether computing the op again, fused into its readers, beats writing and reading it."""
    if isinstance(op, CompositeOp):
        return all(map(is_cheap, op.body.ops))
    on_integers = op.is_elementwise and not op.can_fail and not is_float(op.outputs[0].dtype)
    return op.is_cheap or op.is_view or on_integers


class Trip:
    """One trip of a loop together with its gradient, and what each value there depends on."""

    def __init__(
        self, block: Block, captured: Sequence[Variable], cotangents: Sequence[Variable]
    ) -> None:
        self.ops = block.ops
        self.binders = {op.binds: op for op in block.ops if op.binds}
        self.backward = set(cotangents)  # known only in the backward scan
        self.varying = set(block.inputs).difference(captured)  # may differ from trip to trip
        self.outside = set(captured)  # may be computed before the loop, even if that makes no trip
        for op in block.ops:
            sources = self.sources(op)
            if not self.backward.isdisjoint(sources):
                self.backward.update(op.outputs)
            if op.random or not self.varying.isdisjoint(sources):
                self.varying.update(op.outputs)
            elif self.outside.issuperset(sources) and self._can_move(op):
                self.outside.update(op.outputs)

    def _can_move(self, op: OperatorWithKernel) -> bool:
        own_dims = op.binds or not op.symbols.isdisjoint(self.binders)
        return not (own_dims or op.can_fail or isinstance(op, ControlFlowOp))

    def sources(self, op: OperatorWithKernel) -> list[Variable]:
        """The op's inputs, and the values that size the dims that it uses."""
        found, ops = [], [op]
        for reader in ops:
            found += reader.inputs
            names = sorted(reader.symbols & self.binders.keys())
            ops += [self.binders[name] for name in names if self.binders[name] not in ops]
        return found

    def can_stack(self, x: Variable) -> bool:
        """Whether `x` has the same shape on every trip."""
        return dims.symbols_of(x.shape).isdisjoint(self.binders)

    def residuals(self, outputs: Iterable[Variable], free: Collection[Variable]) -> list[Variable]:
        """The forward values to stack so that the backward scan can compute `outputs` cheaply.

        This is a minimum cut. On one side are the values that are costly or impossible to compute
        again, on the other those that the backward scan reads, and cutting at a value costs its
        bytes. The `free` values are stacked anyway.
        """
        import networkx

        def is_candidate(x: Variable) -> bool:
            return x in self.varying and x not in self.backward and x not in free

        graph = networkx.DiGraph()
        graph.add_nodes_from(["costly", "read"])
        read = [x for x in self._read_by_backward_ops(outputs) if is_candidate(x)]
        values, numbers = list(read), {x: number for number, x in enumerate(read)}
        graph.add_edges_from((("kept", number), "read") for number in numbers.values())
        for number, x in enumerate(values):  # An edge without a capacity cannot be cut.
            cost = {"capacity": _bytes(x)} if self.can_stack(x) else {}
            graph.add_edge(("made", number), ("kept", number), **cost)
            if x.op is None or (cost and not (x.op.recomputed_in or is_cheap(x.op))):
                graph.add_edge("costly", ("made", number))
                continue
            for source in filter(is_candidate, self.sources(x.op)):
                if source not in numbers:
                    numbers[source] = len(values)
                    values.append(source)
                graph.add_edge(("kept", numbers[source]), ("made", number))
        _, (before, after) = networkx.minimum_cut(graph, "costly", "read")
        return [x for n, x in enumerate(values) if ("made", n) in before and ("kept", n) in after]

    def _read_by_backward_ops(self, outputs: Iterable[Variable]) -> list[Variable]:
        read = dict.fromkeys(outputs)
        for op in reversed(self.ops):
            if any(x in read and x in self.backward for x in op.outputs):
                read.update(dict.fromkeys(self.sources(op)))
        return list(read)


def _bytes(x: Variable) -> int:
    """About the size of `x`, plus one, so that of two equal cuts that of fewer values wins."""
    return dims.estimate(dims.product(x.shape)) * x.dtype.itemsize + 1
