"""`opgraph quantize`: writes a program with its weights in fewer bits."""

from __future__ import annotations

from pathlib import Path

import click

from ...compiler.transforms.codes import FORMATS
from ...executor import quantizing
from ...executor.saving import save
from ...framework.errors import ArgumentError
from ...framework.io.atomic import check_writable
from ...framework.io.text import printable
from ...interop.onnx.exporter import to_onnx
from ...nn.training.batches import DEFAULT_BATCH_SIZE
from ...nn.training.predictions import Pieces
from ..feeding.options import Reading, feed_options
from ..feeds import Feeder
from ..model import load_model, note_if_untrained, note_what_is_left_behind, require_another_file
from ..options import PATH, count_option, model_parameters
from ..terminal import say


@click.command()
@model_parameters
@click.argument("output", type=PATH)
@click.option("--weights", type=click.Choice(list(FORMATS)), default="int8", help="Default: int8.")
@click.option(
    "--activations",
    type=click.Choice(["int8"]),
    help="Also round the layers' inputs to 8 bits, each row by its own range.",
)
@click.option("--calibrate", is_flag=True, help="Take each input's range from the feeds instead.")
@feed_options
@count_option("--batch-size", "Run N rows at a time. Default: all rows at once.")
def quantize(
    model: Path,
    plugins: tuple[str, ...],
    output: Path,
    weights: str,
    activations: str | None,
    calibrate: bool,
    feeds: tuple[str, ...],
    reading: Reading,
    batch_size: int | None,
) -> None:
    """Write a program in test mode, with its weights in fewer bits.

    MODEL and OUTPUT are .opg or .onnx files. With feeds, it prints each layer's error.

    \b
    Examples:
      opgraph quantize digits.opg small.opg
      opgraph quantize digits.opg tiny.opg --weights int4 --feed x=images.npy
      opgraph quantize digits.opg fast.onnx --activations int8 --calibrate --feed x=images.npy
    """
    if (suffix := output.suffix.lower()) not in (".opg", ".onnx"):
        raise ArgumentError(f"only .opg and .onnx files hold narrow weights, and {output} is none")
    if calibrate and not (feeds and activations):
        raise click.UsageError("--calibrate needs --activations int8, and data from --feed")
    program = load_model(model, plugins)
    require_another_file(model, output, "quantize")
    check_writable(output)
    note_if_untrained(model, program)
    batches = None
    if (data := Feeder(program, reading).read(feeds, with_labels=False)).feed:
        size = batch_size or DEFAULT_BATCH_SIZE * data.has_images
        batches = list(Pieces(program, data.feed).feeds(size)) if size else [data.feed]
    small = quantizing.quantize(program, weights, activations, batches if calibrate else None)
    for line in str(quantizing.quantization_report(program, small, batches)).split("\n"):
        say(printable(line))
    if suffix == ".onnx":
        note_what_is_left_behind(small, output)
        to_onnx(small, output, small.outputs())
    else:
        save(small, output)
    say(f"Wrote {output}: {output.stat().st_size:,} bytes, from {model.stat().st_size:,}")
