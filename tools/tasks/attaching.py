"""Giving a forward-only program a label and a loss, and a last layer that fits the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ... import ops
from ...compiler.transforms.layers import Layer, layers_of
from ...framework import Data, Parameter, Program, Variable
from ...framework.clone import keep_predictions
from ...framework.declare import create_global_var, data
from ...framework.errors import ArgumentError, FeedError
from ...framework.liveness import dependents, needed_ops
from ...framework.rewrite import rebuild_op
from ...framework.types.dims import evaluate_shape, symbol
from ...framework.types.dtypes import INT64, Array
from ...framework.types.shapes import TensorType
from ...nn.layers.linear import weight_and_bias
from ..feeding.sources import unknown_names
from ..terminal import counted, listed, note
from .finding import CLASSIFY, building_in, inputs_for, origin_of, scores_of, width_of

LABEL, ACCURACY = "label", "accuracy"


class Attachment:
    """It changes the program in two steps, since the data is read in between.

    The label has the name that the `arguments` of `--feed` give it, or else the usual one.
    """

    def __init__(self, program: Program, kind: str, arguments: Sequence[str]) -> None:
        self._program, self._kind, block = program, kind, program.global_block()
        outputs = program.outputs()
        self.scores = scores = scores_of(program, kind)
        self.new_parameters: list[str] = []
        needed = inputs_for(scores)  # A loss of its own goes, and that one's label too.
        self._outputs = [x for x in outputs if inputs_for(x) <= needed]
        keep_predictions(program, [*self._outputs, scores])
        block.outputs = block.outputs and self._outputs
        unknown = unknown_names(arguments, [x.name for x in (*program.inputs(), *program.states())])
        name = unknown[0] if len(unknown) == 1 < len(arguments) else program.feeding.label or LABEL
        if name in block.vars and not isinstance(block.vars[name], Data):
            block.rename(block.vars[name], other := block.free_name(f"{name}.predicted"))
            note(f"the label is named {name}, so the program's own {name} is now {other}")
        name, rows = block.free_name(name), scores.shape[0]
        vector = TensorType((rows, symbol(f"{name}.1")), scores.dtype)
        self.label = Data(block, name, TensorType((rows,), INT64) if kind == CLASSIFY else vector)
        self._is_in_units = program.feeding.task == kind
        program.feeding = replace(program.feeding, task=kind, label=name)

    def fit_classes(self, classes: Sequence[str]) -> None:
        if len(classes) < 2:
            raise FeedError(
                f"a classifier needs two classes, and the labels have {listed(classes)}"
            )
        note(f"the {len(classes):,} classes are {listed(classes)}")
        if (len(classes), width_of(self.scores)) != (2, 1):  # One logit does for two.
            self._fit(len(classes), f"{len(classes):,} classes")

    def fit_targets(self, targets: Array, standardize: bool) -> None:
        """With `standardize`, the layers predict standard scores, which the output scales.

        An output that ends in an activation has the range that it was built for.
        """
        self._fit(targets.shape[1], counted(targets.shape[1], "target"))
        old, block = self.scores, self._program.global_block()
        is_linear = (op := origin_of(old).op) and (op.type == "add" or not op.is_elementwise)
        if not (standardize and is_linear) or (self._is_in_units and not self.new_parameters):
            return
        name, spread = old.name, targets.std(0, np.float64)
        numbers = {"scale": np.where(spread > 0, spread, 1), "shift": targets.mean(0, np.float64)}
        block.rename(old, block.free_name(f"{name}.standardized"))
        with building_in(self._program):  # As state they are no part of the graph, which resumes.
            scale, shift = (
                create_global_var(old.shape[1:], 0, old.dtype, block.free_name(f"{name}.{k}"))
                for k in numbers
            )
            self.scores = (old * scale + shift).named(name)
        for state, x in zip((scale, shift), numbers.values(), strict=True):
            self._program.scope[state.name] = x.reshape(evaluate_shape(state.shape, {})).astype(
                old.dtype
            )
        block.outputs = [self.scores if x is old else x for x in block.outputs]

    def add_loss(self) -> Variable:
        program, free = self._program, self._program.global_block().free_name
        program.feeding = replace(program.feeding, scores=self.scores.name)
        shape = (self.scores.shape[0], width_of(self.scores) or 1)
        with building_in(program):
            scores = self.scores if self.scores.shape == shape else ops.reshape(self.scores, shape)
            label = data(self.label.name, shape[: self.label.ndim], self.label.dtype)
            if self._kind != CLASSIFY:
                return ops.mse_loss(scores, label).named(free("loss"))
            if shape[1] == 1:
                guess, target = ops.cast(scores[:, 0] > 0, INT64), ops.cast(label, scores.dtype)
                loss = ops.binary_cross_entropy_with_logits(ops.reshape(scores, shape[:1]), target)
            else:
                guess, loss = ops.argmax(scores, 1), ops.cross_entropy(scores, label)
            ops.mean(ops.cast(guess == label, "float64")).named(free(ACCURACY))
            return loss.named(free("loss"))

    def _fit(self, count: int, what: str) -> None:
        program, old = self._program, self.scores
        if (width := width_of(old)) == count:
            return
        layer, block = self._last_layer(what), program.global_block()
        lost = dependents(block.ops, layer.op.outputs)
        tails = {x.name: origin_of(x).op for x in self._outputs if x in lost and x is not old}
        kept, features = [x for x in self._outputs if x not in lost], layer.op.inputs[0]
        states, is_imported = program.states(), bool(block.outputs)
        keep_predictions(program, [features, *kept])
        for state in (x for x in states if x.name not in block.vars):
            program.scope.drop(state)
        title = _source_of(layer.weight).name
        prefix = title.removesuffix("weight") if title.endswith(".weight") else "head."
        with building_in(program, layer.op.name_scope):
            if not layer.is_dense:
                features = ops.mean(features, list(range(2, features.ndim)))
            weight, bias = weight_and_bias(
                (count, width_of(features) or 0), count, features.dtype, None, None
            )
            assert bias is not None
            for x, name in (weight, "weight"), (bias, "bias"):
                self.new_parameters.append(x.named(block.free_name(prefix + name)).name)
            rows = ops.flatten(features, 1) if features.ndim > 2 else features
            self.scores = ops.linear(rows, weight, bias).named(block.free_name(old.name))
            for name, op in tails.items():
                if op and op.type in ("softmax", "log_softmax") and op.inputs[0] is old:
                    kept.append(rebuild_op(op, [self.scores], axis=-1)[0].named(name))
        block.outputs = [
            *kept,
            *[self.scores] * (old in {*self._outputs} or not kept),
        ] * is_imported
        note(f"replaced the last layer, {title}: it had {width:,} outputs, and the data has {what}")

    def _last_layer(self, what: str) -> Layer:
        """The one through which alone the scores depend on the inputs."""
        block, scores = self._program.global_block(), self.scores
        ops = set(needed_ops(block.ops, [scores]))
        layers = [
            x
            for x in layers_of(block)
            if x.op in ops and isinstance(_source_of(x.weight), Parameter)
        ]
        for layer in layers[-1:]:
            fits = width_of(layer.op.inputs[0]) if layer.is_dense else layer.op.type == "conv"
            others = [op for op in block.ops if op is not layer.op]
            if fits and scores not in dependents(others, self._program.inputs()):
                return layer
        raise ArgumentError(
            f"the data has {what}, which do not fit {scores}, and that comes from no dense layer "
            "or convolution that could be replaced"
        )


def _source_of(weight: Variable) -> Variable:
    return origin_of(weight, ("cast", "transpose"))
