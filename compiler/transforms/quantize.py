"""The passes that store a program's weights in fewer bits, and that round its layers' inputs.

The layers stay as they are. Each weight becomes a dequantized value, and the compiler sees that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ... import ops
from ...framework import Block, OperatorWithKernel, Program, State, Variable
from ...framework.clone import (
    empty_clone,
    give_own_state,
    join_family,
    keep_predictions,
    rewrite_and_derive,
)
from ...framework.context import Role, building_with, current_block
from ...framework.errors import DTypeError, ProgramError
from ...framework.rewrite import copy_op
from ...framework.types.dtypes import (
    FLOAT32,
    UINT8,
    Array,
    as_dtype,
    computing_dtype,
    float_limits,
    widened,
)
from ...framework.types.shapes import TensorType
from ...ops.linalg.narrow import Dequantize, RoundToBytes, UnpackNibbles
from ...ops.neural.activations import Relu
from ...ops.neural.convolution import ConvOp
from ...ops.tensor.views import slice_axis
from .codes import GROUP, MIDDLE, in_eight_bits, in_four_bits
from .layers import Layer, layers_of, rewrite_layers

LARGEST = 2.0**126  # A code times its scale may be a little more than the weight.


def narrow_weights(program: Program, format: str) -> Program:
    test = _for_predictions(program)
    source, (small, values) = test.global_block(), empty_clone(test)
    chosen = _chosen(source)
    block = small.global_block()
    for x in chosen:
        del block.vars[x.name]
    give_own_state(test, small)
    with building_with(block=block, role=Role.FORWARD, name_scope=""):
        for x, layers in chosen.items():
            # A table that also gives the logits loses too much in 4 bits.
            is_tied = len({layer.op.is_product for layer in layers}) > 1
            own = "int8" if format == "int4" and is_tied else format
            values[x] = _stored(x, widened(test.scope.read(x)), layers[0], own)
        rewrite_and_derive(source, source.ops, values, lambda op, inputs: None)
    join_family(test, small)
    return small


def _for_predictions(program: Program) -> Program:
    """A test clone without the optimizers' state and the parameters' gradients."""
    test = program.clone(for_test=True)
    block, outputs = test.global_block(), test.global_block().outputs
    kept = [x for op in block.ops if op.role is Role.FORWARD for x in op.outputs]
    kept += [x for request in block.requests for x in request.wanted_outside_training()]
    keep_predictions(test, [*kept, *outputs, *test.inputs()])
    block.outputs = outputs
    return test


def _as_rows(layer: Layer) -> tuple[list[int], int]:
    """The order of axes in which the weight is a row for each output, and how many count rows.

    The channels of a convolution come last, as they do in its image.
    """
    outs, ins, *others = (
        [1, 0, *range(2, layer.weight.ndim)] if layer.turned else range(layer.weight.ndim)
    )
    if isinstance(layer.op, ConvOp):
        return [outs, *others, ins], 1
    return [outs, ins, *others], 1 + len(others)


def _chosen(block: Block) -> dict[State, list[Layer]]:
    """The weights to quantize, each with its layers. The first decides how it lies."""
    chosen: dict[State, list[Layer]] = {}
    for layer in layers_of(block):
        x, (order, outer) = layer.weight, _as_rows(layer)
        if not isinstance(x, State) or x.feedable or x in block.writes or 0 in x.shape:
            continue
        length = math.prod(int(x.shape[axis]) for axis in order[outer:])
        if computing_dtype(x.dtype) == FLOAT32 and length >= GROUP:
            chosen.setdefault(x, []).append(layer)
    if not chosen:
        raise ProgramError(
            "the program has nothing to quantize: no dense layer, embedding or convolution takes "
            f"state of float32 or halves as its weight, with at least {GROUP} numbers in a row. "
            "Quantize a program only once, and before amp"
        )
    return chosen


def _stored(x: State, value: Array, layer: Layer, format: str) -> Variable:
    """Declares its codes and scales, and gives what they stand for."""
    limit = LARGEST if format.startswith("int") else float(float_limits(as_dtype(format)).max)
    if not np.abs(value).max() <= limit:
        raise DTypeError(f"{format} cannot hold the weight {x}, which reaches {abs(value).max()}")

    def declared(array: Array, suffix: str) -> State:
        block = current_block()
        state = State(block, block.free_name(x.name + suffix), TensorType(array.shape, array.dtype))
        marks = ((along, axes[axis]) for along, axis in x.shards if axis in axes)
        state.shards = tuple((along, axis) for along, axis in marks if array.shape[axis] > 1)
        block.declare(state)
        block.program.scope.declare(state)
        block.program.scope[state] = array
        return state

    suffixes, widen = (".codes", ".scales"), Dequantize(dtype=x.dtype)
    order, outer = _as_rows(layer)
    # The axis of the codes and the scales that each of the weight's becomes, for its marks.
    axes = {order[0]: 0, order[outer]: 1} if format == "int4" else {at: at for at in range(x.ndim)}
    if format == "int8":
        return widen(*map(declared, in_eight_bits(value, tuple(order[outer:])), suffixes), None)
    if format != "int4":
        return widen(declared(value.astype(as_dtype(format)), ".codes"), None, None)
    arranged = value.transpose(order)
    rows = arranged.reshape(math.prod(arranged.shape[:outer]), -1)
    pairs, scales = map(declared, in_four_bits(rows), suffixes)
    codes, zero = UnpackNibbles()(pairs), ops.full([], MIDDLE, UINT8)
    padded = Dequantize(dtype=x.dtype, axis=1, block=GROUP)(codes, scales, zero)
    found = ops.reshape(slice_axis(padded, 1, 0, rows.shape[1]), arranged.shape)
    return found if order == sorted(order) else ops.transpose(found, np.argsort(order).tolist())


def rounded_layers(block: Block) -> list[Layer]:
    """Those that gain from integer inputs. A depthwise convolution does not."""
    return [
        x
        for x in layers_of(block)
        if x.is_narrow
        and (x.is_dense or (isinstance(x.op, ConvOp) and x.op.inputs[0].shape[1] != x.op.groups))
    ]


def round_inputs(program: Program, ranges: Mapping[Variable, tuple[float, float]]) -> Program:
    """An input that has none of the `ranges` gets one for each row, or each image, as it runs."""
    source, (rounded, values) = program.global_block(), empty_clone(program)
    chosen, known = {x.op for x in rounded_layers(source)}, {}

    def rule(op: OperatorWithKernel, inputs: list[Variable], _: object) -> Sequence[Variable]:
        x, *others = inputs
        if x.dtype != FLOAT32:
            raise DTypeError(f"only activations of float32 can be quantized, and not {x}")
        axes = tuple(range(1 if isinstance(op, ConvOp) else x.ndim - 1, x.ndim))
        if (x, axes) not in known:
            fixed = (
                _scale_and_zero(*ranges[op.inputs[0]]) if op.inputs[0] in ranges else (None, None)
            )
            if isinstance(x.op, Relu):
                fixed = fixed[0], ops.zeros([], UINT8)
            known[x, axes] = RoundToBytes(axes=axes)(x, *fixed)
        return copy_op(op, [known[x, axes], *others])

    with building_with(block=rounded.global_block(), role=Role.FORWARD, name_scope=""):
        rewrite_layers(source, values, chosen.__contains__, rule)
    join_family(program, rounded)
    return rounded


def _scale_and_zero(low: float, high: float) -> tuple[Variable, Variable]:
    scale = float(np.float32((high - low) / 255))
    return ops.full([], scale, FLOAT32), ops.full([], min(round(-low / scale), 255), UINT8)
