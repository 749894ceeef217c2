"""The pass that stores a program's weights in fewer bits.

Dense layers and embeddings read the codes themselves. Any other reader of a weight, such as a
convolution, gets it widened again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ... import ops
from ...framework import Block, OperatorWithKernel, Parameter, Program, State, Variable
from ...framework.clone import empty_clone, join_family, keep_predictions, rewrite_and_derive
from ...framework.context import Role, building_with, current_block
from ...framework.errors import ArgumentError, DTypeError, ProgramError
from ...framework.hints.calls import checked
from ...framework.program import require_program
from ...framework.rewrite import Values, empty_like, rebuild_op
from ...framework.runtime.scope import Scope
from ...framework.types.dtypes import FLOAT16, FLOAT32, Array
from ...framework.types.shapes import TensorType
from ...ops.control.blocks import ControlFlowOp
from ...ops.linalg.contraction import Matmul
from ...ops.linalg.dense import Linear
from ...ops.linalg.narrow import GROUP, NarrowLinear, widened_rows
from ...ops.neural.convolution import Conv
from ...ops.neural.embeddings import Embedding
from ...ops.neural.options import given, require_choice
from .codes import FORMATS, encoded


@checked
def quantize(program: Program, weights: str = "int8", activations: str | None = None) -> Program:
    """A test-mode copy of `program` whose large weights are int8, int4, bfloat16 or float16.

    With `activations="int8"`, dense layers also scale each row of their input to int8. The copy
    has state of its own. Its narrow weights are frozen, but gradients pass through them.
    """
    require_program(program, "quantize")
    require_choice(weights, "weights", *FORMATS)
    if activations is not None and (activations != "int8" or not weights.startswith("int")):
        raise ArgumentError(
            f'activations is None, or "int8" with int8 or int4 weights, not {activations!r} '
            f"with {weights}"
        )
    test = _for_predictions(program)
    source, (small, values) = test.global_block(), empty_clone(test)
    chosen = _chosen(source)
    block, small.scope = small.global_block(), Scope()
    for x in chosen:
        del block.vars[x.name]
    for state in small.states():
        small.scope.declare(state)
        small.scope[state] = test.scope.peek(source.vars[state.name])  # pyright: ignore[reportArgumentType]
    narrow = {}
    with building_with(block=block, role=Role.FORWARD, name_scope=""):
        for x, kinds in chosen.items():
            # A table that also gives the logits loses too much in 4 bits.
            format = "int8" if weights == "int4" and {Embedding, Linear} <= {*kinds} else weights
            weight = _stored(x, test.scope.peek(x), kinds[0] is Matmul, format)
            values[x] = weight.widened(x)
            narrow[values[x]] = weight
        widening = list(block.ops)
        _rewrite(source, values, narrow, activations is not None)
    block.keep_only(x for op in block.ops[len(widening) :] for x in op.outputs)
    join_family(test, small)
    return small


def _for_predictions(program: Program) -> Program:
    """A test clone without the optimizers' state and the parameters' gradients."""
    test = program.clone(for_test=True)
    block, outputs = test.global_block(), test.global_block().outputs
    kept = [x for op in block.ops if op.role is Role.FORWARD for x in op.outputs]
    for request in block.requests:
        pairs = zip(request.inputs, request.results, strict=True)
        kept += [gradient for x, gradient in pairs if not isinstance(x, Parameter)]
    keep_predictions(test, [*kept, *outputs, *test.inputs()])
    block.outputs = outputs
    return test


def _captures(op: OperatorWithKernel, block: Block) -> Iterator[tuple[int, Variable]]:
    """The inputs of one of the op's blocks that no trip changes, by their place in the op's."""
    first = getattr(op, "carries", 0) + getattr(op, "sequences", 0)
    return enumerate(block.inputs[first:], len(op.inputs) - len(block.inputs) + first)


def _weight_reads(block: Block) -> Iterator[tuple[Variable, type]]:
    """What the ops take as weights, each with the kind of op."""
    for op in block.ops:
        if isinstance(op, ControlFlowOp):
            for inner in op.blocks():
                outer = {x: op.inputs[at] for at, x in _captures(op, inner)}
                yield from ((outer[x], kind) for x, kind in _weight_reads(inner) if x in outer)
        elif isinstance(op, Conv) or (
            isinstance(op, (Linear, Matmul, Embedding)) and op.inputs[1].ndim == 2
        ):
            yield op.inputs[1], type(op)


def _chosen(block: Block) -> dict[State, list[type]]:
    """The weights to quantize, each with its readers' kinds. The first decides how it lies."""
    chosen: dict[State, list[type]] = {}
    for x, kind in _weight_reads(block):
        if isinstance(x, State) and x.dtype == FLOAT32 and not (x.feedable or x in block.writes):
            rows, *others = map(int, x.shape[::-1] if kind is Matmul else x.shape)
            if rows and math.prod(others) >= GROUP:
                chosen.setdefault(x, []).append(kind)
    if not chosen:
        raise ProgramError(
            "the program has nothing to quantize: no dense layer, embedding or convolution has "
            f"float32 weights with at least {GROUP} numbers in a row"
        )
    return chosen


@dataclass(frozen=True)
class _Weight:
    codes: Variable
    scales: Variable | None
    turned: bool  # Its rows are the columns of the original.

    def moved(self, values: Values) -> _Weight:
        scales = None if self.scales is None else values[self.scales]
        return _Weight(values[self.codes], scales, self.turned)

    def widened(self, like: Variable) -> Variable:
        length = like.shape[0] if self.turned else math.prod(map(int, like.shape[1:]))
        rows = widened_rows(self.codes, self.scales, length)
        return ops.transpose(rows, [1, 0]) if self.turned else ops.reshape(rows, like.shape)

    def looked_up(self, op: Embedding, ids: Variable, table: Variable) -> Variable:
        ids = op.checked(ids, table)
        scales = None if self.scales is None else self.scales[ids]
        return widened_rows(self.codes[ids], scales, table.shape[1])


def _stored(x: State, value: Array, turned: bool, format: str) -> _Weight:
    if not np.abs(value).max() <= np.finfo(FLOAT16 if format == "float16" else FLOAT32).max:
        raise DTypeError(f"{format} cannot hold the weight {x}, which reaches {abs(value).max()}")

    def declared(array: Array, suffix: str) -> State:
        block = current_block()
        state = State(block, block.free_name(x.name + suffix), TensorType(array.shape, array.dtype))
        block.declare(state)
        block.program.scope.declare(state)
        block.program.scope[state] = array
        return state

    codes, scales = encoded(value.T if turned else value.reshape(len(value), -1), format)
    return _Weight(
        declared(codes, ".codes"), None if scales is None else declared(scales, ".scales"), turned
    )


def _rewrite(source: Block, values: Values, narrow: dict[Variable, _Weight], rounds: bool) -> None:
    """Fill the current block. `narrow` has the codes of those of its variables that are weights."""

    def with_codes(op: ControlFlowOp, inputs: list[Variable]) -> Sequence[Variable]:
        """Its blocks capture the codes and the scales too."""
        found = [narrow[x] for x in inputs if x in narrow]
        extra = list(
            dict.fromkeys(x for weight in found for x in given(weight.codes, weight.scales))
        )

        def nested(inner: Block) -> Block:
            block, own = empty_like(inner, ids=current_block().ids)
            passed = {x: block.add_input(x.name, x.type) for x in extra}
            known = ((own[x], narrow.get(inputs[at])) for at, x in _captures(op, inner))
            inside = {x: weight.moved(passed) for x, weight in known if weight}
            with building_with(block=block):
                _rewrite(inner, own, inside, rounds)
            block.outputs = [own[x] for x in inner.outputs]
            return block

        return rebuild_op(op.with_blocks(nested), [*inputs, *extra])

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if isinstance(op, ControlFlowOp) and any(x in narrow for x in inputs):
            return with_codes(op, inputs)
        if not isinstance(op, (Linear, Matmul, Embedding)):
            return None
        x, wide, *bias = inputs
        weight = narrow.get(wide)
        if not weight or wide.ndim != 2 or weight.turned != isinstance(op, Matmul):
            return None
        if isinstance(op, Embedding):
            return [weight.looked_up(op, x, wide)]
        return [sum(bias, NarrowLinear(rounds=rounds)(x, weight.codes, weight.scales))]

    rewrite_and_derive(source, source.ops, values, rule)
