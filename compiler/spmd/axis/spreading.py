"""Rewrites a graph for the ranks along one axis of a mesh, in the manner of OneFlow's SBP.

A value may be at hand in several placements at once: zeros are whole and a partial sum, and a rank
can cut its rows from a whole draw. Each op is built in the ways that send nothing, and what goes
unused is pruned. If there is no such way, it takes the one that moves the fewest bytes.

A mesh of several axes takes one such pass for each. To a later pass, the collectives of an earlier
one are ordinary ops.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from .... import ops
from ....framework import Block, CompositeOp, OperatorWithKernel, Variable
from ....framework.context import Role, building_with, current_block
from ....framework.liveness import all_ops, free_symbols
from ....framework.rewrite import close, copy_op, empty_like, rewrite_ops
from ....framework.runtime.kernels import user_kernels
from ....framework.types.dims import estimate, product, symbols_of
from ....framework.types.dtypes import computing_dtype, is_float, is_half
from ....framework.types.shapes import TensorType
from ....ops.linalg.contraction import Contract
from ....ops.tensor.creation import Full
from ....ops.tensor.indexed import IndexedOp
from ...passes.selection import decompose
from ..mesh_ops import Gather, Mark, added
from .converting import converted, cost, is_direct
from .cuts import Cuts
from .lookups import on_own_part
from .placement import PARTIAL, WHOLE, Along, Placement, Split, own_shape
from .ways import Way, way_from, way_to, whole_way

DEEPEST_REMAKE = 6  # ops, through which the wish for a split goes back to a whole value's inputs

Placed: TypeAlias = dict[Placement, Variable]  # one value, in each placement that is at hand


@dataclass(eq=False)
class Value:
    """What a variable of the source becomes."""

    source: Variable
    free: Placed = field(default_factory=dict)  # with no more communication
    converted: Placed = field(default_factory=dict)
    made_of: Sequence[Value] | None = None  # its op's inputs, if that took them all whole

    @property
    def known(self) -> Placed:
        return self.converted | self.free

    @property
    def split(self) -> Split | None:
        return next((x for x in self.free if isinstance(x, Split)), None)


class OpSpreader:
    """It takes an op with blocks only whole. `Spreader` goes into those."""

    def __init__(self, along: Along, source: Block) -> None:
        self.along, self._source = along, source
        self._uses = Counter(x for op in all_ops(source.ops) for x in op.inputs)
        self.likes: dict[str, Split] = {}  # what marks that name a state mean
        self.split_writes: dict[Variable, Split] = {}  # the states whose new values came out split

    @cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self._source)

    def split_on(self, x: Variable, axis: int) -> Split:
        """How to split a variable of the source that is marked so."""
        if (rows := self.along.rows_in(x.shape)) and rows.axis == axis:
            return rows
        total, inner = self._cuts.cut(x, axis)
        return Split(axis, self.along.part(total), inner)

    def value(self, source: Variable, free: Placed) -> Value:
        value = Value(source, free)
        if WHOLE in free and not value.split and (rows := self.along.rows_in(source.shape)):
            free[rows] = self.placed(value, rows)
        return value

    def run(
        self, given: Mapping[Variable, Split], sliced: Mapping[Variable, Split] = {}
    ) -> tuple[Block, dict[Variable, Value]]:
        """The new graph, and what each variable has become. Its outputs are whole.

        Some inputs are `given` split. The others are whole, and some of those are then `sliced`.
        """
        (graph, inputs), values = empty_like(self._source), {}
        with building_with(block=graph, stage=None):
            for old, new in inputs.items():
                new.type = self._type(old, placement := given.get(old, WHOLE))
                values[old] = value = self.value(old, {placement: new})
                if old in sliced:
                    value.free[sliced[old]] = self.placed(value, sliced[old])
            self.spread(self._source, values)
            close(graph, [self.placed(values[x], WHOLE) for x in self._source.outputs])
        return graph, values

    def spread(self, source: Block, values: dict[Variable, Value], replayed: bool = False) -> None:
        """Add what the ops of `source` make of `values`, which has its inputs."""
        rewrite_ops(current_block(), source.ops, values, self._op, replayed=replayed)

    # From one placement to another

    def _cost(self, value: Value, wanted: Placement) -> float:
        return min(cost(value.source.type, x, wanted, self.along) for x in value.known)

    def placed(self, value: Value, wanted: Placement, depth: int = 0) -> Variable:
        """It is converted where it was made, since many terms may then be sent as one sum."""
        if wanted not in (known := value.known):
            maker = value.source.op
            with building_with(stage=maker.pipeline_stage) if maker else building_with():
                remade = isinstance(wanted, Split) and self._remade(value, wanted, depth)
                value.converted[wanted] = remade[0] if remade else self._sent(value, known, wanted)
        return value.known[wanted]

    def _sent(self, value: Value, known: Placed, wanted: Placement) -> Variable:
        given = min(known, key=lambda x: cost(value.source.type, x, wanted, self.along))
        if wanted is not WHOLE and not is_direct(given, wanted, self.along):
            given = WHOLE
        return converted(self.placed(value, given), value.source.type, given, wanted, self.along)

    def _remade(self, value: Value, wanted: Split, depth: int) -> list[Variable]:
        """A rank computes only its part of a whole value, such as a table's gradient."""
        op, inputs = value.source.op, value.made_of
        if op is None or inputs is None or depth == DEEPEST_REMAKE or isinstance(op, CompositeOp):
            return []
        if (way := way_to(op, wanted)) is None:
            return []
        for x, need in zip(inputs, way.needs, strict=True):
            self.placed(x, need, depth + 1)
        with building_with(role=op.role, location=op.location, recomputed_in=op.recomputed_in):
            built = zip(op.outputs, self._built(op, inputs, way), strict=True)
        return [new for old, new in built if old is value.source]

    # Ops

    def _op(self, op: OperatorWithKernel, values: list[Value]) -> list[Value]:
        if isinstance(op, Mark) and op.along == self.along.name:
            return [self._marked(op, values[0])]
        if op.writes_state:
            return self._write(op, *values)
        ways = self._ways(op, values)
        sends = any(self._way_cost(values, way) for way in ways)
        if isinstance(op, CompositeOp) and sends and not user_kernels(op):  # Parts may do better.
            inner = dict(zip((body := decompose(op.body)).inputs, values, strict=True))
            self.spread(body, inner, replayed=True)
            return [inner[x] for x in body.outputs]
        built = [(way.gives, self._built(op, values, way)) for way in ways]
        results = [
            self.value(x, {where: own[at] for where, own in built})
            for at, x in enumerate(op.outputs)
        ]
        for value in results if whole_way(op) in ways and not op.random else ():
            value.made_of = values
        if isinstance(op, Full) and op.value == 0:
            zeros = results[0].free
            zeros[PARTIAL] = ops.cast(zeros[WHOLE], computing_dtype(op.outputs[0].dtype))
        return results

    def _marked(self, op: Mark, value: Value) -> Value:
        (out,), split = op.outputs, value.split
        if op.like is not None:
            wanted = self.likes.get(op.like)
            if not (wanted and wanted.outer(out.shape)):  # Another axis may have split only one.
                return value
        elif op.axis is None:
            return Value(out, {WHOLE: self.placed(Value(out, value.free), WHOLE)})
        else:
            wanted = split if split and split.axis == op.axis else self.split_on(out, op.axis)
        return Value(out, {wanted: self.placed(value, wanted)})

    def _write(self, op: OperatorWithKernel, state: Value, value: Value) -> list[Value]:
        if value.split:
            self.split_writes[op.inputs[0]] = value.split
        placement = state.split or WHOLE
        copy_op(op, [self.placed(x, placement) for x in (state, value)])
        return []

    def _way_cost(self, values: Sequence[Value], way: Way) -> float:
        return sum(map(self._cost, values, way.needs))

    def _ways(self, op: OperatorWithKernel, values: list[Value]) -> list[Way]:
        """Those to build the op in."""
        whole, is_whole = whole_way(op), all(WHOLE in value.free for value in values)
        if self._adds_terms(op, values):
            return [Way([PARTIAL] * len(values), PARTIAL), *[whole] * is_whole]
        ways = list(self._split_ways(op, values))
        if is_whole and not (op.is_product and ways):
            return [*[way for way in ways if isinstance(way.gives, Split)][:1], whole]
        if is_whole:  # After a product the whole form is dropped, lest all ranks do all the work.
            return ways[:1]

        def bytes_moved(way: Way) -> tuple[bool, float]:
            """A way that needs nothing sent comes first, since the others repeat work too."""
            before, sums = self._way_cost(values, way), op.outputs if way.gives is PARTIAL else ()
            after = sum(cost(x.type, PARTIAL, WHOLE, self.along) for x in sums)
            return before > 0 or way is whole, before + after

        return [min([*ways, whole], key=bytes_moved)]

    def _split_ways(self, op: OperatorWithKernel, values: list[Value]) -> Iterator[Way]:
        for at, value in sorted(enumerate(values), key=lambda pair: WHOLE in pair[1].free):
            if not (split := value.split) or not (way := way_from(op, at, split)):
                continue
            # Each rank updates all the rows that the batch has looked up in a table that it holds.
            by_rows = isinstance(op, IndexedOp) and split.part is self.along.batch
            if by_rows and (way.masks or op.role is Role.UPDATE):
                continue
            bases = [n for n, need in enumerate(way.needs) if need is PARTIAL]
            sizes = [estimate(product(x.shape)) for x in op.inputs]
            # An embedding's gradient travels as rows if they are fewer than the table's.
            if all(PARTIAL in values[n].free and sizes[n] <= sizes[-1] for n in bases):
                yield way

    def _adds_terms(self, op: OperatorWithKernel, values: list[Value]) -> bool:
        """Whether a rank can apply it to its own terms, and lose no digits and gain no work.

        Scaling does not qualify: with an infinite factor, a rank's 0 would make the sum NaN.
        """
        if not (op.is_additive and op.outputs) or op.communicates or op.repeats_elements:
            return False
        x, out = op.inputs[0], op.outputs[0]
        if out.dtype != x.dtype and out.dtype.itemsize <= x.dtype.itemsize:
            return False
        terms = [value for value in values if WHOLE not in value.free]
        if terms and all(WHOLE in value.known for value in terms):
            return False
        makers = (value.source.op for value in terms)
        if any(maker and maker.pipeline_stage != op.pipeline_stage for maker in makers):
            return False  # The sum is sent to the other stage once, and not term by term.
        if all(PARTIAL in value.free for value in values):
            return True
        # A gradient that is a sum of whole and partial terms needs only one collective.
        is_sum = op.role is Role.BACKWARD and op.is_elementwise and is_float(out.dtype) and terms
        return bool(is_sum) and all(
            PARTIAL in v.free and v.source.shape == out.shape and self._uses[v.source] == 1
            for v in terms
        )

    def _type(self, x: Variable, where: Placement) -> TensorType:
        """A rank's terms of a sum of halves are not rounded, as they may cancel another's."""
        dtype = computing_dtype(x.dtype) if where is PARTIAL else x.dtype
        return TensorType(own_shape(x.shape, where), dtype)

    def _built(self, op: OperatorWithKernel, values: Sequence[Value], way: Way) -> list[Variable]:
        inputs, changes = list(map(self.placed, values, way.needs)), dict(way.changes)
        if way.masks:
            assert isinstance(op, IndexedOp) and isinstance(way.needs[0], Split)
            return [on_own_part(op, way.needs[0], self.along.size, *inputs)]
        types = [self._type(x, way.gives) for x in op.outputs]
        if way.gives is PARTIAL:
            inputs = op.for_computing(inputs)
            if isinstance(op, Contract) and is_half(inputs[0].dtype):
                changes["unrounded"] = True
        if "shape" in op.attribute_names:
            changes["shape"] = types[0].shape
        found = self._copy(op, inputs, types, **changes)
        if way.combiner is None:
            return found
        each = ops.unsqueeze(found[0], 0)
        each = added(Gather(along=self.along.name), each, (self.along.size, *found[0].shape))
        combine: Any = type(op)
        return [combine(axes=(0,))(each)]

    def _copy(
        self,
        op: OperatorWithKernel,
        inputs: Sequence[Variable],
        types: Sequence[TensorType],
        **changes: Any,
    ) -> list[Variable]:
        """It keeps its id, and its conditions on sizes, which speak of whole values."""
        block, outputs = current_block(), copy_op(op, inputs, True, **changes)
        new = block.ops[-1]
        if isinstance(new, CompositeOp) and [x.type for x in inputs] != [x.type for x in op.inputs]:
            new.infer(*new.arguments(new.inputs))
        new.requirements = op.requirements
        sizes = [size for x in (*types, *inputs) for size in x.shape]
        new.symbols = op.symbols | symbols_of(sizes)
        new.symbols |= {name for x in new.blocks() for name in free_symbols(x.ops)}
        new.symbols -= {op.binds}
        for x, type in zip(outputs, types, strict=True):
            x.type = type
        return list(outputs)
