"""`opgraph convert`: writes a program in another format, or only the part that predicts."""

from __future__ import annotations

from pathlib import Path

import click

from ...executor.saving import save
from ...framework.clone import keep_predictions
from ...framework.io.files import GRAPH_SUFFIXES, holds_state, is_onnx
from ...framework.program import predictions
from ...interop.onnx.exporter import export
from ..model import fetches_in, load_model, note_what_is_left_behind, require_another_file
from ..options import PATH, fetch_option, model_parameters
from ..terminal import counted, note, say


@click.command()
@model_parameters
@click.argument("output", type=PATH)
@click.option(
    "--inference",
    is_flag=True,
    help="Keep only what computes the fetches, in test mode: no updates, no optimizer state, and "
    "no unused inputs. An .onnx OUTPUT implies it.",
)
@fetch_option(
    "A result that --inference keeps. May be repeated. Default: the outputs, but for losses "
    "and other single numbers."
)
def convert(
    model: Path, plugins: tuple[str, ...], output: Path, inference: bool, fetches: tuple[str, ...]
) -> None:
    """Write a program in another format, or export it for inference.

    MODEL and OUTPUT are .opg (graph and state), .pb or .pbtxt (graph alone), or .onnx files.

    \b
    Examples:
      opgraph convert digits.opg digits.pbtxt
      opgraph convert digits.opg predict.opg --inference --fetch logits
      opgraph convert digits.opg digits.onnx --fetch logits --fetch x@GRAD
    """
    inference = inference or is_onnx(output)
    if fetches and not inference:
        raise click.UsageError("--fetch chooses what --inference keeps; add that option")
    program = saved = load_model(model, plugins)
    require_another_file(model, output, "convert")
    kept = []
    if inference:
        program = saved.clone(for_test=True)
        kept = fetches_in(program, saved, fetches or [x.name for x in predictions(saved)])
        keep_predictions(program, kept)
    if is_onnx(output):
        note_what_is_left_behind(program, output)
        graph = export(program, output, kept)
        inputs, outputs = ([x.name for x in side] for side in (graph.inputs, graph.outputs))
        contents = f"{counted(len(graph.nodes), 'node')}; outputs: {', '.join(outputs)}"
    else:
        save(program, output)
        inputs = [x.name for x in program.inputs()]
        contents = counted(len(program.global_block().ops), "op")
    graph_only = output.suffix.lower() in GRAPH_SUFFIXES
    if program.states() and graph_only and holds_state(model):
        note(f"{output} holds the graph only, without the weights; .opg holds both")
    if program.states() and not graph_only and not holds_state(model):
        note(f"{model} holds a graph only, so {output} has freshly initialised parameters")
    say(f"Wrote {output}: {contents}; inputs: {', '.join(inputs) or 'none'}")
