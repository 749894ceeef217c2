"""Turns blocks into ONNX graphs: by rule, by decomposition, or as If and Loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ....framework import Block, CompositeOp, OperatorWithKernel, Variable
from ....framework.block import OpIds, trace
from ....framework.liveness import needed_ops
from ....framework.rewrite import rewrite_ops
from ....framework.types import dims
from ....framework.types.dtypes import FLOAT64, INT64
from ....framework.types.shapes import TensorType
from ....ops import cast, zeros
from ....ops.control.blocks import PREDICATE
from ....ops.control.branches import Cond
from ....ops.control.loops import Scan, WhileLoop
from ....ops.tensor.checks import BindDim, Check
from . import composites, elementwise, movement, quantized, reductions  # noqa: F401  (They fill RULES.)
from .conditions import add_outputs, require, require_true
from .draws import mixed
from .graph import Graph, Value
from .rules import RANDOM_KEY, RULES, Build, OnnxOp

COUNT = TensorType((), INT64)


def run_key(graph: Graph, seed: int) -> Value:
    """The one random number of a run. All draws hash it, so a gradient sees the forward ones."""
    narrow = float(seed % 2**24)  # The attribute is a float32.
    draw = graph.add("RandomUniform", dtype=FLOAT64, high=2.0**53, seed=narrow, shape=[1])
    return graph.add("Cast", graph.add("Squeeze", draw), to=INT64)


@dataclass(frozen=True)
class Translator:
    """Adds ops to `graph`."""

    graph: Graph
    key: Value  # of random draws
    refused: dict[str, OperatorWithKernel] = field(default_factory=dict)  # the first of each type
    in_rule: bool = False  # What a rule builds adds no conditions to those of the rule's op.
    first_trip: Value | None = None  # from which a loop counts its trips, for their draws

    def call(self, block: Block, inputs: Sequence[Value], named: bool = False) -> list[Value]:
        """The block's outputs. With `named`, values take the names of its variables."""
        values = dict(zip(block.inputs, inputs, strict=True))
        rewrite_ops(block, needed_ops(block.ops, block.outputs), values, self._apply, replayed=True)
        for x, value in values.items():
            if named and x.op:
                value.name = value.name or x.name
        return [values[x] for x in block.outputs]

    def _keep_conditions(self, op: OperatorWithKernel, inputs: Sequence[Value]) -> None:
        """Those on sizes, and checks of one bool. Checks of each element would cost a sweep."""
        graph = self.graph
        require(graph, op.requirements)
        if isinstance(op, Check) and dims.product(op.inputs[1].shape) == 1:
            require_true(graph, inputs[1], op.outputs[0].shape, op.message)
        elif isinstance(op, BindDim):
            holds = graph.add("LessOrEqual", graph.constant(0), inputs[0])
            require_true(graph, holds, (), f"the dim {op.name} cannot be negative")

    def _apply(self, op: OperatorWithKernel, inputs: list[Value]) -> Sequence[Value]:
        graph = self.graph
        if not self.in_rule:
            self._keep_conditions(op, inputs)
        match op:
            case OnnxOp() if op.kind == RANDOM_KEY:
                return [self.key]
            case OnnxOp():
                given = iter(inputs)
                operands = [
                    next(given) if isinstance(x, Variable) else x if x is None else graph.vector(x)
                    for x in op.operands
                ]
                while operands and operands[-1] is None:
                    operands.pop()
                return graph.add_node(op.kind, operands, len(op.outputs), op.options)
            case BindDim():
                graph.dims[op.name] = graph.add("Unsqueeze", inputs[0], graph.vector((0,))), None
                return []
            case Cond():
                return self._cond(op, inputs)
            case Scan():
                return self._scan(op, inputs)
            case WhileLoop():
                return self._while_loop(op, inputs)
        rule = RULES.get(op.type)
        if op.type != "full" and not op.binds and all(0 in x.shape for x in op.outputs):
            rule = _nothing
        if rule and (block := _by_rule(op, rule)).outputs:
            return replace(self, in_rule=True).call(block, inputs)
        if isinstance(op, CompositeOp):
            return self.call(op.body, inputs)
        self.refused.setdefault(op.type, op)
        return [Value() for _ in op.outputs]

    def _cond(self, op: Cond, inputs: list[Value]) -> Sequence[Value]:
        branches = {}
        for name, block in (("then_branch", op.if_true), ("else_branch", op.if_false)):
            branches[name] = graph = Graph(self.graph)
            add_outputs(graph, replace(self, graph=graph).call(block, inputs[1:]), op.outputs)
        return self.graph.add_node("If", inputs[:1], len(op.outputs), branches)

    def _trip(self, op: OperatorWithKernel, graph: Graph, index: Value) -> Translator:
        """The translator for the trip of a loop that has this `index`."""
        inner = replace(self, graph=graph, first_trip=None)
        if not op.random:
            return inner
        if isinstance(op, Scan) and op.span != 0:
            return replace(inner, first_trip=graph.add("Mul", index, graph.scalar(op.span)))
        if isinstance(op, Scan) and (self.first_trip or op.start != 0):
            index = graph.add("Add", index, self.first_trip or graph.scalar(op.start))
        block = trace(lambda *x: [mixed(*x)], [("key", COUNT), ("index", COUNT)], OpIds())
        return replace(inner, key=inner.call(block, [self.key, index])[0])

    def _loop_body(self, carried: Sequence[Variable]) -> Graph:
        body = Graph(self.graph)
        body.add_input("trip", COUNT)
        body.add_input("going", PREDICATE)
        for x in carried:
            body.add_input(x.name, x.type)
        return body

    def _scan(self, op: Scan, inputs: list[Value]) -> Sequence[Value]:
        """As a Loop, since onnxruntime's Scan needs a sequence, and one that is not empty."""
        graph, (first, sequences, captured) = self.graph, op.parts(inputs)
        length, body = graph.scalar(op.length), self._loop_body(op.step.inputs[: op.carries])
        position, going, *carries = body.inputs
        if op.reverse:
            position = body.add("Sub", body.scalar(op.length - 1), position)
        slices = [body.add("Gather", x, position) for x in sequences]
        results = self._trip(op, body, position).call(op.step, [*carries, *slices, *captured])
        body.add_output(going, "goes_on", PREDICATE)
        add_outputs(body, results, op.step.outputs)
        outputs = graph.add_node("Loop", [length, None, *first], len(results), {"body": body})
        stacks = []
        for y, stack in zip(op.outputs[op.carries :], outputs[op.carries :], strict=True):
            if op.reverse:
                stack = graph.add("Slice", stack, *map(graph.vector, movement.backwards(0)))
            if not dims.is_at_most(1, op.length):  # Without a trip, the other sizes are unknown.
                stack = graph.add("Reshape", stack, graph.vector(y.shape), allowzero=1)
            stacks.append(stack)
        return [*outputs[: op.carries], *stacks]

    def _while_loop(self, op: WhileLoop, inputs: list[Value]) -> Sequence[Value]:
        graph, first, captured = self.graph, inputs[: op.carries], inputs[op.carries :]
        zero, body = graph.constant(0), self._loop_body(op.outputs)
        trip, _, *carries, _ = body.inputs
        results = self._trip(op, body, trip).call(op.step, [*carries, *captured])
        trips = body.add("Add", trip, body.constant(1))
        (going,) = self._trip(op, body, trips).call(op.condition, [*results, *captured])
        body.add_output(going, "goes_on", PREDICATE)
        add_outputs(body, [*results, trips], op.outputs)
        (starts,) = self._trip(op, graph, zero).call(op.condition, inputs)
        return graph.add_node("Loop", [None, starts, *first, zero], len(op.outputs), {"body": body})


def _nothing(op: OperatorWithKernel, *_: Variable) -> list[Variable]:
    """Results that are always empty need no op, and onnxruntime gets several wrong with them."""
    return [zeros(x.shape, x.dtype) for x in op.outputs]


def _by_rule(op: OperatorWithKernel, rule: Build) -> Block:
    """What the rule builds. It has no outputs if the rule does not apply."""

    def build(*inputs: Variable) -> Sequence[Variable]:
        if (found := rule(op, *inputs)) is None:
            return []
        results = [found] if isinstance(found, Variable) else found
        return [cast(y, x.dtype) for y, x in zip(results, op.outputs, strict=True)]

    return trace(build, [(x.name, x.type) for x in op.inputs], OpIds())
