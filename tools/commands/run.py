"""`opgraph run`: evaluates a saved program."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import click
import numpy as np

from ...executor.executor import Executor
from ...framework import Program
from ...framework.errors import ArgumentError
from ...framework.io.text import printable
from ...framework.liveness import dependents
from ...framework.runtime.place import place_named
from ...framework.types.dims import symbols_of
from ...framework.types.dtypes import Array
from ...framework.types.shapes import TensorType
from ...nn.training.batches import DEFAULT_BATCH_SIZE
from ...nn.training.predictions import Pieces, predict
from .. import options
from ..data.arrays import check_output, for_numpy, write_arrays
from ..feeding.dataset import Dataset, joined
from ..feeding.options import Reading, feed_options
from ..feeds import Feeder
from ..model import fetches_in, load_model, note_if_untrained
from ..tasks.finding import CLASSIFY, REGRESS, kind_of, scores_of, width_of
from ..tasks.scores import class_names, guesses, probabilities
from ..terminal import counted, listed, note, say, say_json, say_table

PRINTED_IN_FULL = 1000  # elements


@click.command()
@options.model_parameters
@feed_options
@options.fetch_option(
    "Any variable, or NAME@GRAD for the loss's gradient for one. May be repeated. Default: "
    "the outputs that the feeds allow."
)
@options.count_option(
    "--top", "Give the N likeliest classes of each row, with their probabilities."
)
@click.option(
    "--keep",
    multiple=True,
    metavar="COLUMN",
    help="Copy a table's column, such as an id, to the results.",
)
@options.count_option(
    "--batch-size", "Run N rows at a time, and join the results. Default: all rows, or 32 images."
)
@click.option("--train", is_flag=True, help="Compute the values of a training step instead.")
@options.json_option
@options.output_option("Write the results to a .npz, .csv, .xlsx or .json file, or one to .npy.")
@options.device_option
@options.no_compile_option
@options.threads_option
def run(
    model: Path,
    plugins: tuple[str, ...],
    feeds: tuple[str, ...],
    reading: Reading,
    fetches: tuple[str, ...],
    top: int | None,
    keep: tuple[str, ...],
    batch_size: int | None,
    train: bool,
    as_json: bool,
    output: Path | None,
    device: str,
    no_compile: bool,
    threads: int | None,
) -> None:
    """Evaluate a saved program in test mode.

    MODEL is a .opg, .onnx, .pb or .pbtxt file. It is never changed.

    \b
    Examples:
      opgraph run digits.opg --feed x=images.npy --fetch logits
      opgraph run digits.opg --feed test.npz --fetch logits --fetch loss --output results.npz
      opgraph run digits.opg --feed x=test.csv:p0..p63 --batch-size 256 --output digits.csv
      opgraph run digits.opg --feed test.npz --fetch x@GRAD --json
      opgraph run pets.opg --feed input=new/ --top 3 --output guesses.csv
      opgraph run custom.opg --plugin my_ops --feed x=x.npy
    """
    executor = Executor(place_named(device), not no_compile, threads)
    saved = load_model(model, plugins)
    if train and batch_size:
        raise click.UsageError("--train computes one step, so it takes no --batch-size")
    data = Feeder(saved, reading).read(feeds, with_labels=False, keep=keep)
    is_raw = output is not None and output.suffix.lower() == ".npy"
    if is_raw and (top or keep):
        raise click.UsageError("a .npy file holds one array; write a .csv file")
    has_classes = saved.feeding.classes and saved.feeding.scores in saved.global_block().vars
    if top and kind_of(saved) == REGRESS:
        raise ArgumentError("--top ranks classes, and this program is a regression")
    guessing = top or (has_classes and not (fetches or is_raw))
    scores = [scores_of(saved, CLASSIFY).name] if guessing else []
    program = saved if train else saved.clone(for_test=True)
    names = list(dict.fromkeys(fetches)) or (
        [] if scores else _default_fetches(saved, program, data.feed)
    )
    batch_size = batch_size or (0 if train else _usual_size(program, data))
    if batch_size and not (fetches or scores):
        names = _with_rows(program, data, names)
    fetches_in(program, saved, names)
    if output:
        check_output(output, len(names))
    note_if_untrained(model, program)
    wanted = [*names, *scores]
    if batch_size:
        arrays = predict(
            lambda feed: executor.run(program, feed, wanted), program, data.feed, wanted, batch_size
        )
    else:
        arrays = executor.run(program, data.feed, wanted)
    results = dict(zip(names, arrays, strict=False))
    if scores:
        results = joined(results, _guesses(saved, scores[0], arrays[-1], top))
    _report(results if is_raw else joined(data.ids, results), output, as_json)


def _usual_size(program: Program, data: Dataset) -> int:
    """Images go in batches, and so do more rows than the inputs take. Else 0 stands for all."""
    firsts = [
        (program.var(k).shape[:1], x.shape[:1])
        for k, x in data.feed.items()
        if x.ndim and program.var(k).ndim
    ]
    for (fixed,), (rows,) in firsts[: len({*firsts}) == 1]:
        if isinstance(fixed, int) and fixed != rows and fixed in (1, program.feeding.batch_size):
            return fixed
    return DEFAULT_BATCH_SIZE * data.has_images


def _with_rows(program: Program, data: Dataset, names: Sequence[str]) -> list[str]:
    """Those of the default fetches that have a batch axis, or all if none has."""
    sizes = Pieces(program, data.feed).sizes
    kept = [name for name in names if not sizes.isdisjoint(program.var(name).shape)] or list(names)
    if dropped := [name for name in names if name not in kept]:
        note(f"batches leave out what has no batch axis: {', '.join(dropped)}")
    return kept


def _guesses(saved: Program, name: str, values: Array, top: int | None) -> dict[str, Array]:
    if not width_of(scores := saved.var(name)):
        raise ArgumentError(f"{scores} has more than one prediction for each row; --fetch it")
    sigmoids = (op for op in saved.global_block().ops if op.type == "sigmoid")
    is_each_alone = not saved.feeding.task and any(op.inputs[0] is scores for op in sigmoids)
    chances = probabilities(values, is_each_alone)
    return guesses(chances, class_names(saved.feeding.classes, chances.shape[1]), top)


def _report(results: Mapping[str, Array], output: Path | None, as_json: bool) -> None:
    if output:
        write_arrays(output, results)
    is_table = any(x.dtype.kind == "U" for x in results.values())
    is_table &= len({(*x.shape, 1)[:2] if x.ndim < 3 else () for x in results.values()}) == 1
    if as_json:
        say_json({name: for_numpy(array) for name, array in results.items()})
    elif output and is_table:
        rows = counted(max(map(len, results.values())), "row")
        say(f"Wrote {output}: {rows} of {listed(list(results))}")
    elif output:
        say_table(f"Wrote {output}", [(name, _type_of(x)) for name, x in results.items()])
    elif is_table:
        _print_rows(results)
    else:
        _print(results)


def _print_rows(columns: Mapping[str, Array]) -> None:
    count = len(next(iter(columns.values())))
    shown = max(PRINTED_IN_FULL // len(columns), 5)
    cells = [
        [
            f"{y:.6g}" if isinstance(y, float) else str(y)
            for y in for_numpy(x[:shown]).ravel().tolist()
        ]
        for x in columns.values()
    ]
    say_table(counted(count, "row"), [list(columns), *zip(*cells, strict=True)])
    if count > shown:
        note("only the first rows are printed; --output FILE.csv writes all of them")


def _default_fetches(saved: Program, program: Program, fed: Collection[str]) -> list[str]:
    """The outputs that need no other feeds. Failing those, all: the run says what is missing."""
    block = program.global_block()
    outputs = [x.name for x in saved.outputs() if x.name in block.vars]
    if not outputs:
        raise ArgumentError("the program has no outputs; name a variable with --fetch")
    missing = [x for x in program.inputs() if x.name not in fed and x.default is None]
    unknown = symbols_of(size for x in missing for size in x.shape)
    unknown -= symbols_of(size for name in fed for size in block.vars[name].shape)
    blocked = dependents(block.ops, missing, unknown)
    return [name for name in outputs if block.vars[name] not in blocked] or outputs


def _type_of(array: Array) -> str:
    return (
        f"text{list(array.shape)}"
        if array.dtype.kind == "U"
        else str(TensorType(array.shape, array.dtype))
    )


def _print(results: Mapping[str, Array]) -> None:
    for name, array in results.items():
        say(f"{printable(name)}: {_type_of(array)}")
        shown = for_numpy(array)
        say(np.array2string(shown, max_line_width=100, threshold=PRINTED_IN_FULL))
    if any(array.size > PRINTED_IN_FULL for array in results.values()):
        note("large results are printed in part; --output FILE.npz writes all of them")
