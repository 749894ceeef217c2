"""Giving a forward-only program a label and a loss, and a last layer that fits the data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ... import ops
from ...compiler.transforms.layers import Layer, layers_of
from ...framework import Data, Parameter, Program, Variable
from ...framework.clone import keep_predictions
from ...framework.context import building_with
from ...framework.declare import data
from ...framework.errors import ArgumentError, FeedError, Location
from ...framework.liveness import dependents, needed_ops
from ...framework.program import program_guard
from ...framework.rewrite import rebuild_op
from ...framework.types.dims import symbol
from ...framework.types.dtypes import INT64, Array
from ...framework.types.shapes import TensorType
from ...nn.layers.linear import weight_and_bias
from ..feeding.sources import unknown_names
from ..terminal import counted, listed, note
from .finding import CLASSIFY, inputs_for, origin_of, scores_of, width_of

LABEL, ACCURACY = "label", "accuracy"


@contextmanager
def building_in(program: Program, scope: str = "") -> Iterator[None]:
    with (
        program_guard(program),
        building_with(location=Location("opgraph train", 1), name_scope=scope),
    ):
        yield


class Attachment:
    """It changes the program in two steps, since the data is read in between.

    The label has the name that the `arguments` of `--feed` give it, or else the usual one.
    """

    def __init__(self, program: Program, kind: str, arguments: Sequence[str]) -> None:
        self._program, self._kind, block = program, kind, program.global_block()
        self.scores = scores = scores_of(program, kind)
        self.new_parameters: list[str] = []
        needed = inputs_for(scores)  # A loss of its own goes, and that one's label too.
        self._outputs = [x for x in program.outputs() if inputs_for(x) <= needed]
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
        self._fit(len(classes), f"{len(classes):,} classes")

    def fit_targets(self, targets: Array, standardize: bool) -> None:
        """With `standardize`, the layers predict standard scores, which the output scales."""
        self._fit(targets.shape[1], counted(targets.shape[1], "target"))
        if standardize and not self._is_in_units:
            name, block = self.scores.name, self._program.global_block()
            mean, spread = targets.mean(0, np.float64), targets.std(0, np.float64)
            shift, scale = (
                x.reshape(self.scores.shape[1:]).astype(targets.dtype) for x in (mean, spread)
            )
            block.rename(old := self.scores, block.free_name(f"{name}.standardized"))
            with building_in(self._program):
                self.scores = (old * np.where(scale > 0, scale, 1) + shift).named(name)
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
            ops.mean(ops.cast(ops.argmax(scores, 1) == label, "float64")).named(free(ACCURACY))
            return ops.cross_entropy(scores, label).named(free("loss"))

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
        prefix = layer.name.removesuffix("weight") if layer.name.endswith(".weight") else "head."
        with building_in(program, layer.op.name_scope):
            if not layer.is_dense:
                features = ops.mean(features, list(range(2, features.ndim)))
            weight, bias = weight_and_bias(
                (count, width_of(features) or 0), count, old.dtype, None, None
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
        note(
            f"replaced the last layer, {layer.name}: it had {width:,} outputs, "
            f"and the data has {what}"
        )

    def _last_layer(self, what: str) -> Layer:
        """The one through which alone the scores depend on the inputs."""
        block, scores = self._program.global_block(), self.scores
        ops = set(needed_ops(block.ops, [scores]))
        layers = [x for x in layers_of(block) if x.op in ops and isinstance(x.weight, Parameter)]
        for layer in layers[-1:]:
            fits = width_of(layer.op.inputs[0]) if layer.is_dense else layer.op.type == "conv"
            others = [op for op in block.ops if op is not layer.op]
            if fits and scores not in dependents(others, self._program.inputs()):
                return layer
        raise ArgumentError(
            f"the data has {what}, which do not fit {scores}, and that comes from no dense layer "
            "or convolution that could be replaced"
        )
