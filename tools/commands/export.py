"""`opgraph export`: compiles a saved program to an object file with a C header."""

from __future__ import annotations

import warnings
from pathlib import Path

import click

from ..model import fetches_in, load_model, note_if_untrained, note_what_is_left_behind
from ..options import fetch_option, model_parameters, output_option
from ..terminal import note, say


@click.command()
@model_parameters
@output_option("The files' path, without an ending.", "DIR/NAME", required=True)
@fetch_option(
    "A result of each call. May be repeated. Default: the outputs, but for losses and other "
    "single numbers; with --train, the losses."
)
@click.option("--train", is_flag=True, help="Make each call a step of training.")
@click.option("--target", metavar="TRIPLE", help="Such as aarch64-linux-gnu. Default: this host's.")
@click.option(
    "--cpu", metavar="NAME", help="Such as native, avx2 or cortex-a76. Default: any usual."
)
def export(
    model: Path,
    plugins: tuple[str, ...],
    output: Path,
    fetches: tuple[str, ...],
    train: bool,
    target: str | None,
    cpu: str | None,
) -> None:
    """Write NAME.h, NAME.o and NAME.safetensors, for a C program that needs no Python.

    Exporting needs no C compiler. Link with your own: cc app.c NAME.o -lm -lpthread

    \b
    Examples:
      opgraph export digits.opg --output build/digits --fetch logits
      opgraph export digits.opg --output build/digits --train --target aarch64-linux-gnu
    """
    from ...interop.native.exporter import write_export

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: note(str(message))
        program = load_model(model, plugins)
        if not train:
            note_if_untrained(model, program)
        note_what_is_left_behind(program, output)
        chosen = fetches_in(program, program, fetches) or None
        interface = write_export(program, output, chosen, train, target, cpu)
    arguments = ", ".join(x.declaration for x in interface.arguments())
    say(f"Wrote {output}.h, .o and .safetensors: {interface.name}_run(model, {arguments})")
