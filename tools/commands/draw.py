"""`opgraph draw`: a picture of a saved program."""

from __future__ import annotations

from pathlib import Path

import click

from ...framework.errors import FileError
from ...framework.io.atomic import check_writable, replacing
from ...framework.io.dot import MOST_BOXES, render, to_dot
from ..model import load_model
from ..options import count_option, model_parameters, output_option, test_option
from ..terminal import say


@click.command()
@model_parameters
@output_option(
    "A .dot file, or with Graphviz installed a .svg or .png file. Default: DOT on stdout."
)
@count_option(
    "--depth",
    f"Draw layers nested N deep as one box each. Default: what gives at most {MOST_BOXES} "
    "boxes in each pass.",
)
@click.option("--all-ops", is_flag=True, help="Draw each op of the backward pass and the update.")
@test_option
def draw(
    model: Path,
    plugins: tuple[str, ...],
    output: Path | None,
    depth: int | None,
    all_ops: bool,
    test: bool,
) -> None:
    """Draw a program: forward in blue, backward in orange, the update in green.

    MODEL is a .opg, .onnx, .pb or .pbtxt file.

    \b
    Examples:
      opgraph draw digits.opg -o digits.svg
      opgraph draw resnet.opg --depth 2 -o resnet.png
      opgraph draw digits.opg --all-ops | dot -Tpdf > digits.pdf
    """
    program = load_model(model, plugins)
    dot = to_dot(program.clone(for_test=True) if test else program, depth, all_ops)
    if output is None:
        click.echo(dot.encode(), nl=False)
        return
    format = output.suffix.lower()[1:]
    if format not in ("dot", "gv", "svg", "png"):
        raise FileError(f"cannot write {output}: use .dot, .svg or .png")
    check_writable(output)
    content = render(dot, format) if format in ("svg", "png") else dot.encode()
    with replacing(output) as temporary:
        temporary.write_bytes(content)
    say(f"Wrote {output}")
