"""`opgraph quantize`: writes a program with its weights in fewer bits."""

from __future__ import annotations

from pathlib import Path

import click

from ...compiler.transforms import quantize as quantizing
from ...compiler.transforms.codes import FORMATS
from ...executor.saving import save
from ...framework.errors import ArgumentError
from ..model import load_model, note_if_untrained, require_another_file
from ..options import PATH, model_parameters
from ..terminal import say


@click.command()
@model_parameters
@click.argument("output", type=PATH)
@click.option("--weights", type=click.Choice(list(FORMATS)), default="int8", help="Default: int8.")
@click.option(
    "--activations",
    type=click.Choice(["int8"]),
    help="Also scale each row of a dense layer's input to int8, as the program runs.",
)
def quantize(
    model: Path, plugins: tuple[str, ...], output: Path, weights: str, activations: str | None
) -> None:
    """Write a program in test mode, with its weights in fewer bits.

    MODEL is a .opg or .onnx file, and OUTPUT a .opg file.

    \b
    Examples:
      opgraph quantize digits.opg small.opg
      opgraph quantize digits.opg tiny.opg --weights int4 --activations int8
    """
    if output.suffix.lower() != ".opg":
        raise ArgumentError(f"only a .opg file holds narrow weights, and {output} is none")
    program = load_model(model, plugins)
    require_another_file(model, output, "quantize")
    note_if_untrained(model, program)
    save(quantizing.quantize(program, weights, activations), output)
    say(f"Wrote {output}: {output.stat().st_size:,} bytes, from {model.stat().st_size:,}")
