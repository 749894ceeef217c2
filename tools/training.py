"""Preparing a program and its data for `opgraph train`, and checking what is resumed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from ..framework import Parameter, Program, Variable
from ..framework.autodiff.derivatives import append_backward
from ..framework.block import Objective
from ..framework.context import Role
from ..framework.errors import ArgumentError, FeedError, FileError, NotFoundError, ProgramError
from ..framework.io.feeding import Feeding
from ..framework.types.dims import evaluate_shape
from ..nn.optim import optimizers as optimizer
from ..nn.optim.editing import scheduled_rates, with_frozen, with_rate
from ..nn.training.batches import Batches
from .feeding.dataset import Dataset
from .feeds import Feeder
from .tasks.attaching import Attachment
from .tasks.finding import CLASSIFY, building_in, scores_of, task_of
from .terminal import counted, listed, note, warn

OPTIMIZERS = {
    "adam": optimizer.Adam,
    "adamw": optimizer.AdamW,
    "sgd": optimizer.SGD,
    "adagrad": optimizer.Adagrad,
    "rmsprop": optimizer.RMSProp,
}
RATE, RATE_OF_NEW_LAYER = 1e-3, 3e-3
# Steps at those rates undo what a large model has learnt, most of all below a layer that is new.
LARGE_MODEL, RATE_OF_LARGE_MODEL, RATE_BELOW_NEW_LAYER = 10**6, 1e-4, 3e-5


def prepared(
    program: Program, given: Mapping[str, Any], resumed: Feeding | None
) -> tuple[Program, Dataset, Dataset]:
    """The program that trains, its data and its validation data, for the command's options."""
    kind, trains = given["kind"], _trains(program)
    _check_options(program, given)
    attachment = Attachment(program, kind, given["feeds"]) if kind and not trains else None
    label = attachment.label if attachment else None
    if attachment:  # Its classes are those of this data.
        others = (x for x in program.feeding.encodings if x.input != attachment.label.name)
        program.feeding = replace(program.feeding, encodings=tuple(others))
    if resumed:
        program.feeding = replace(program.feeding, encodings=resumed.encodings)
    feeder = Feeder(program, given["reading"], True, label, bool(attachment) and kind == CLASSIFY)
    data = feeder.read(given["feeds"], with_labels=True)
    if not data.feed:
        raise ArgumentError("there is no data to train on; give --feed NAME=FILE for each input")
    feeder.require_labels(data)
    program.feeding, loss = feeder.feeding, given["loss"]
    if attachment:
        loss = _attach(attachment, program, data, given["reading"].standardize)
    new = attachment.new_parameters if attachment else []
    program = _with_frozen(program, given["freeze"], new)
    if not trains:
        _minimize(program, program.var(loss), new, given)
    elif given["lr"] is not None:
        if scheduled_rates(program):
            note(f"--lr {given['lr']:g} takes the place of the optimizer's schedule")
        program = with_rate(program, given["lr"])
    _remember(program, data, given)
    feeder = Feeder(program, replace(given["reading"], normalize=()))
    validation = feeder.read(given["validation"], with_labels=True)
    feeder.require_labels(validation)
    return program, data, validation


def _trains(program: Program) -> bool:
    return any(isinstance(x, Parameter) for x in program.global_block().writes)


def _check_options(program: Program, given: Mapping[str, Any]) -> None:
    kind, loss = given["kind"], given["loss"]
    if not _trains(program):
        if (kind is None) == (loss is None):
            raise ArgumentError(
                "the program has no optimizer; say what to minimize with one of --classify, "
                "--regress and --loss NAME"
            )
    elif loss is not None or given["method"] is not None:
        raise ArgumentError(
            "the program has an optimizer of its own; leave out --loss and --optimizer"
        )
    elif kind and not ((task := task_of(program)) and task.kind == kind):
        raise ArgumentError(
            f"the program minimizes another loss; leave out --{kind}, or first take its forward "
            "part with `opgraph convert --inference`"
        )


def _attach(attachment: Attachment, program: Program, data: Dataset, standardize: bool) -> str:
    name = attachment.label.name
    if name not in data.feed:
        raise FeedError(f"there are no labels; give --feed {name}=FILE:COLUMN")
    if program.feeding.task == CLASSIFY:
        attachment.fit_classes(program.feeding.classes)
    else:
        targets = np.asarray(data.feed[name], attachment.label.dtype)
        data.feed[name] = targets = targets.reshape(len(targets), -1)
        attachment.fit_targets(targets, standardize)
    return attachment.add_loss().name


def _with_frozen(program: Program, patterns: Sequence[str], spared: Sequence[str]) -> Program:
    """A pattern matches a parameter's name, its layer, or the start of those up to a dot."""
    if not patterns:
        return program
    titles = {x.name: {x.name} for x in program.parameters()}
    for op in (op for op in program.global_block().ops if op.role is Role.FORWARD):
        for x in (x for x in op.inputs if isinstance(x, Parameter) and op.name_scope):
            titles[x.name].add(op.name_scope)
    frozen = set[str]()
    for pattern in patterns:
        forms = pattern, f"{pattern}.*"
        found = [
            k for k, own in titles.items() if any(fnmatchcase(x, y) for x in own for y in forms)
        ]
        if not found:
            layers = dict.fromkeys(min(own, key=len).partition(".")[0] for own in titles.values())
            raise NotFoundError(
                f"--freeze {pattern} matches no parameter; their names and layers start with "
                f"{listed(list(layers))}"
            )
        frozen.update(name for name in found if name not in spared)
    program = with_frozen(program, frozen)
    if not (left := [x.name for x in program.parameters() if x.trainable]):
        raise ArgumentError("--freeze leaves no parameter to train")
    note(f"froze {counted(len(frozen), 'parameter')}, and trains {listed(left)}")
    return program


def _minimize(
    program: Program, loss: Variable, new: Sequence[str], given: Mapping[str, Any]
) -> None:
    """The `new` parameters have an optimizer of their own, and so can have another rate."""
    method, lr = OPTIMIZERS[given["method"] or "adam"], given["lr"]
    old = [x for x in program.parameters() if x.trainable and x.name not in new]
    size, rate = sum(math.prod(evaluate_shape(x.shape, {})) for x in old), RATE
    if lr is None and given["kind"] and size > LARGE_MODEL:
        rate = RATE_BELOW_NEW_LAYER if new else RATE_OF_LARGE_MODEL
        note(f"the model's own {size:,} weights learn at the rate {rate:g}; --lr sets another")
    with building_in(program):
        if not (new and old):
            method((RATE_OF_NEW_LAYER if new else rate) if lr is None else lr).minimize(loss)
            return
        pairs = append_backward(loss)
        for is_new, usual in (False, rate), (True, RATE_OF_NEW_LAYER):
            if own := [pair for pair in pairs if (pair[0].name in new) == is_new]:
                method(usual if lr is None else lr).apply_gradients(own)
        program.objectives.append(Objective(loss, tuple(pairs)))


def _remember(program: Program, data: Dataset, given: Mapping[str, Any]) -> None:
    size = Batches(program, data.feed, given["batch_size"], given["drop_last"]).size
    program.feeding = replace(program.feeding, batch_size=size, checksum=data.checksum())
    if (task := task_of(program)) and not program.feeding.task:
        scores = scores_of(program, task.kind).name
        program.feeding = replace(program.feeding, label=task.label.name, scores=scores)


def check_same_job(
    program: Program, saved: Program, model: Path, output: Path, lr: float | None
) -> None:
    """Refuse another program, and warn of what else keeps a resumed run from being the same."""
    now, before = program.feeding, saved.feeding
    saved.feeding, graph = now, program.serialize_to_string()
    is_same = saved.serialize_to_string() == graph
    with suppress(ProgramError):
        if not is_same and lr is not None:
            pair = {with_rate(x, 0).serialize_to_string() for x in (saved, program)}
            if is_same := len(pair) == 1:
                note(f"the learning rate is {lr:g} from here on")
    if not is_same:
        raise FileError(
            f"cannot resume from {output}: it holds another program, or another optimizer, "
            f"than this command makes of {model}"
        )
    note(f"resuming from {output}, at step {saved.scope.step:,}")
    if before.batch_size and before.checksum != now.checksum:
        warn(f"{output} was trained on other data than this")
    if before.batch_size and before.batch_size != now.batch_size:
        sizes = f"{before.batch_size:,}, not {now.batch_size:,}"
        warn(f"{output} was trained with a batch size of {sizes}")
