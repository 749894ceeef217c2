"""`opgraph evaluate`: how well a program predicts data whose answers are known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from ...executor.executor import Executor
from ...framework import Program, Variable
from ...framework.errors import ArgumentError, FeedError
from ...framework.runtime.place import place_named
from ...framework.types.dtypes import Array, is_float
from ...nn.training.batches import DEFAULT_BATCH_SIZE, Batches, rows_in
from ...nn.training.metrics import Measures, Tally
from ...nn.training.predictions import Pieces
from .. import options
from ..feeding.dataset import Dataset
from ..feeding.options import Reading, feed_options
from ..feeds import Feeder
from ..model import load_model, loss_of, note_if_untrained
from ..tasks import scores
from ..tasks.attaching import Attachment
from ..tasks.finding import CLASSIFY, Task, labels_of, scores_of, task_of, width_of
from ..terminal import counted, listed, note, say, say_json, say_table

WIDEST_MATRIX = 20  # that is printed
_SHOWN = {
    "loss": "loss",
    "accuracy": "accuracy",
    "auc": "AUC",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}


@click.command()
@options.model_parameters
@feed_options
@options.task_options(
    "Score a program that has no usual loss as a classifier.", "Or as a regression."
)
@options.count_option("--batch-size", "Run N rows at a time. Default: all rows, or 32 images.")
@options.json_option
@options.device_option
@options.no_compile_option
@options.threads_option
def evaluate(
    model: Path,
    plugins: tuple[str, ...],
    feeds: tuple[str, ...],
    reading: Reading,
    kind: str | None,
    batch_size: int | None,
    as_json: bool,
    device: str,
    no_compile: bool,
    threads: int | None,
) -> None:
    """Print a program's loss on some data, and how well it classifies or fits that.

    The data is read as it was in training, and the labels are found where they were then. MODEL is
    never changed.

    \b
    Examples:
      opgraph evaluate pets.opg --feed input=photos/test
      opgraph evaluate digits.opg --feed x=test.csv:p0..p63 --feed y=test.csv:label --json
      opgraph evaluate net.onnx --classify --feed x=x.npy --feed label=y.npy
    """
    executor = Executor(place_named(device), not no_compile, threads)
    program = load_model(model, plugins)
    note_if_untrained(model, program)
    task, loss = _task_and_loss(program, kind, feeds)
    feeder = Feeder(program, reading)
    data = feeder.read(feeds, with_labels=True)
    if not data.feed:
        raise ArgumentError("there is no data to evaluate; give --feed NAME=FILE for each input")
    feeder.require_labels(data)
    names = _class_names(program, feeder, task) if task and task.kind == CLASSIFY else []
    compared = [task.scores.name, task.target.name] if task else []
    test, tally, parts = program.clone(for_test=True), Tally(Measures({"loss": loss.name}, {})), []
    for feed, filling in _feeds(test, data, batch_size):
        mean, *values = executor.run(test, feed, [loss.name, *compared])
        tally.add([mean], rows := rows_in(feed))
        if filling:  # Those copies of the last row are taken out again.
            last = {k: x[[-1] * rows] if x.shape[:1] == (rows,) else x for k, x in feed.items()}
            tally.add(executor.run(test, last, [loss.name]), -filling)
        parts.append([x[: len(x) * (rows - filling) // rows] for x in values])
    found: dict[str, Any] = {"rows": tally.rows, **tally.result()}
    if task:
        predicted, targets = (np.concatenate(x) for x in zip(*parts, strict=True))
        found |= _scored(task, predicted, targets, names)
    else:
        note("the loss is none of the usual ones; --classify or --regress gives more measures")
    say_json(found) if as_json else _print(found)


def _task_and_loss(
    program: Program, kind: str | None, feeds: Sequence[str]
) -> tuple[Task | None, Variable]:
    task, kind = task_of(program), kind or program.feeding.task
    if task and kind and kind != task.kind:
        raise ArgumentError(f"--{kind} does not fit the program's loss, {task.loss}")
    if task:
        return task, loss_of(program) if program.objectives else task.loss
    if not kind:
        return None, loss_of(program, "say with --classify or --regress what it predicts")
    if not program.objectives:
        Attachment(program, kind, feeds).add_loss()
        return _task_and_loss(program, kind, feeds)
    if len(labels := labels_of(program)) != 1:
        raise ArgumentError(f"--{kind} needs a program in which only the loss reads one input")
    loss = loss_of(program)
    return Task(kind, scores_of(program, kind), labels[0], labels[0], loss), loss


def _class_names(program: Program, feeder: Feeder, task: Task) -> list[str]:
    count = max(width_of(task.scores) or int(task.scores.shape[1]), 2)
    found = feeder.feeding.encoding_of(task.label.name)
    words = found.columns[0].categories if found else ()
    if words and not program.feeding.encoding_of(task.label.name) and len(words) != count:
        raise FeedError(
            f"the model remembers no names for its {count:,} classes, and the labels have "
            f"{len(words):,}: {listed(words)}; give the classes' numbers as labels"
        )
    return scores.class_names(words, count)


def _feeds(
    program: Program, data: Dataset, size: int | None
) -> Iterator[tuple[Mapping[str, Array], int]]:
    """Each with the number of rows that only fill it up, for inputs with a fixed first dim."""
    firsts = {program.var(name).shape[:1] for name in data.feed} - {()}
    if len(firsts) == 1 and (pieces := Pieces(program, data.feed)).fixed:
        for number, feed in enumerate(pieces.feeds(pieces.fixed), 1):
            yield feed, max(number * pieces.fixed - pieces.rows, 0)
        return
    size = size or (DEFAULT_BATCH_SIZE if data.has_images else max(1, rows_in(data.feed)))
    yield from ((feed, 0) for feed in Batches(program, data.feed, size).epoch())


def _scored(task: Task, predicted: Array, targets: Array, names: Sequence[str]) -> dict[str, Any]:
    if task.kind != CLASSIFY:
        is_alike = predicted.size == targets.size
        return scores.of_regression(
            predicted.reshape(targets.shape) if is_alike else predicted, targets
        )
    if predicted.ndim > 1 and predicted.shape[1] > 1:
        is_soft = is_float(targets.dtype) and targets.shape == predicted.shape
        targets = targets.argmax(1) if is_soft else targets
        predicted = np.moveaxis(predicted, 1, -1).reshape(-1, predicted.shape[1])
    labels = np.rint(targets.astype(np.float64)).astype(np.int64).ravel()
    counts = labels != (task.loss.op.attributes if task.loss.op else {}).get("ignore_index", -100)
    for label in labels[counts & ((labels < 0) | (labels >= len(names)))][:1]:
        raise FeedError(f"the label {label} is none of the program's {len(names):,} classes")
    if not counts.any():
        raise FeedError("no row has a label that counts")
    return scores.of_classifier(scores.probabilities(predicted)[counts], labels[counts], names)


def _print(found: Mapping[str, Any]) -> None:
    measures = [(title, f"{found[key]:.5g}") for key, title in _SHOWN.items() if key in found]
    say_table(f"On {counted(found['rows'], 'row')}", measures)
    if not (classes := found.get("classes")):
        return
    rows = [
        (k, f"{found['precision'][k]:.4f}", f"{found['recall'][k]:.4f}", f"{found['support'][k]:,}")
        for k in classes
    ]
    say()
    say_table("Classes", [("", "precision", "recall", "rows"), *rows])
    if len(classes) > WIDEST_MATRIX:
        note("the confusion matrix is too wide to print; --json has it")
        return
    counts = [
        (k, *map(str, row)) for k, row in zip(classes, found["confusion_matrix"], strict=True)
    ]
    say()
    say_table("Confusion matrix, with a row for each true class", [("", *classes), *counts])
