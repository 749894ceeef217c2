"""`opgraph run`: evaluates a saved program."""

from __future__ import annotations

from collections.abc import Collection, Mapping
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
from .. import options
from ..batches import run_in_batches, with_rows
from ..data.arrays import check_output, for_numpy, write_arrays
from ..feeds import feed_options, read_feeds
from ..model import fetches_in, load_model, note_if_untrained
from ..terminal import note, say, say_json, say_table

PRINTED_IN_FULL = 1000  # elements


@click.command()
@options.model_parameters
@feed_options
@options.fetch_option(
    "Any variable, or NAME@GRAD for the loss's gradient for one. May be repeated. Default: "
    "the outputs that the feeds allow."
)
@options.count_option(
    "--batch-size", "Run N rows at a time, and join the results. Default: all rows at once."
)
@click.option("--train", is_flag=True, help="Compute the values of a training step instead.")
@options.json_option
@options.output_option("Write the results to a .npz, .csv or .json file, or one to a .npy file.")
@options.device_option
@options.no_compile_option
@options.threads_option
def run(
    model: Path,
    plugins: tuple[str, ...],
    feeds: tuple[str, ...],
    header: bool | None,
    fetches: tuple[str, ...],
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
      opgraph run custom.opg --plugin my_ops --feed x=x.npy
    """
    executor = Executor(place_named(device), not no_compile, threads)
    saved = load_model(model, plugins)
    if train and batch_size:
        raise click.UsageError("--train computes one step, so it takes no --batch-size")
    program = saved if train else saved.clone(for_test=True)
    feed = read_feeds(program, feeds, header)
    names = list(dict.fromkeys(fetches)) or _default_fetches(saved, program, feed)
    if batch_size and not fetches:
        names = with_rows(program, feed, names)
    fetches_in(program, saved, names)
    if output:
        check_output(output, len(names))
    note_if_untrained(model, program)
    if batch_size:
        arrays = run_in_batches(executor, program, feed, names, batch_size)
    else:
        arrays = executor.run(program, feed, names)
    results = dict(zip(names, arrays, strict=True))
    if output:
        write_arrays(output, results)
    if as_json:
        say_json({name: for_numpy(array) for name, array in results.items()})
    elif output:
        say_table(f"Wrote {output}", [(name, _type_of(x)) for name, x in results.items()])
    else:
        _print(results)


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
    return str(TensorType(array.shape, array.dtype))


def _print(results: Mapping[str, Array]) -> None:
    for name, array in results.items():
        say(f"{printable(name)}: {_type_of(array)}")
        shown = for_numpy(array)
        say(np.array2string(shown, max_line_width=100, threshold=PRINTED_IN_FULL))
    if any(array.size > PRINTED_IN_FULL for array in results.values()):
        note("large results are printed in part; --output FILE.npz writes all of them")
