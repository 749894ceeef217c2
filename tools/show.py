"""`opgraph show`: lists what a saved program is made of."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from ..framework.context import Role
from ..framework.dims import evaluate_shape
from ..framework.files import holds_state
from ..framework.program import Program
from ..framework.text import format_block
from ..framework.variable import Parameter, State
from .model import load_model, model_parameters, outputs_of, step_of, step_options
from .terminal import counted, say, say_table


@click.command()
@model_parameters
@click.option("--summary", is_flag=True, help="Count the ops by type instead of listing them.")
@click.option(
    "--stage",
    type=click.Choice(["graph", "loops", "llvm", "assembly"]),
    help="Print instead what the compiler makes of one step: the optimised graph, the loop IR, or "
    "the emitted code.",
)
@step_options
def show(
    model: Path,
    plugins: tuple[str, ...],
    summary: bool,
    stage: str | None,
    fetches: tuple[str, ...],
    test: bool,
) -> None:
    """List a saved program's inputs, outputs, parameters and ops.

    MODEL is a .opg, .pb or .pbtxt file.

    \b
    Examples:
      opgraph show digits.opg
      opgraph show custom.pbtxt --plugin my_ops --summary
      opgraph show digits.opg --stage loops --test --fetch logits
    """
    program = load_model(model, plugins)
    if stage:
        from ..executor.cpu.listing import listing

        say(listing(*step_of(program, fetches, test), stage))
        return
    if fetches or test:
        raise click.UsageError("--fetch and --test choose the step for --stage; add that option")
    held = f"graph and state at step {program.scope.step:,}" if holds_state(model) else "graph only"
    say(f"{model}: {held}, seed {program.seed}\n")
    say_table("Inputs", [(x.name, str(x.type)) for x in program.inputs()])
    say()
    say_table("Outputs", [(x.name, str(x.type)) for x in outputs_of(program)])
    say()
    _show_state("Parameters", program.parameters())
    if others := [x for x in program.states() if not isinstance(x, Parameter)]:
        _show_state("Other state", others)
    _show_ops(program, summary)


def _show_state(title: str, states: Sequence[State]) -> None:
    total = sum(math.prod(evaluate_shape(x.shape, {})) for x in states)
    rows = [
        (x.name, str(x.type), "frozen" if isinstance(x, Parameter) and not x.trainable else "")
        for x in states
    ]
    say_table(f"{title} ({counted(total, 'value')})" if states else title, rows)
    say()


def _show_ops(program: Program, summary: bool) -> None:
    block = program.global_block()
    roles = Counter(op.role for op in block.ops)
    counts = ", ".join(f"{roles[role]:,} {role.value}" for role in Role if roles[role])
    title = f"Ops ({counts})" if counts else "Ops"
    if summary or not block.ops:
        types = Counter(op.type for op in block.ops)
        say_table(title, [(name, f"{count:,}") for name, count in types.most_common()])
    else:
        say(title)
        say(format_block(block, "  ", declarations=False))
