"""`opgraph show`: lists what a saved program is made of."""

from __future__ import annotations

import importlib.util
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from ...framework import Parameter, Program, State, Variable
from ...framework.context import Role
from ...framework.io.files import holds_state
from ...framework.io.text import format_block
from ...framework.runtime.place import place_named
from ...framework.types.dims import evaluate_shape, symbols_of
from ..model import load_model, step_of
from ..options import count_option, device_option, json_option, model_parameters, step_options
from ..terminal import counted, note, say, say_json, say_table


@click.command()
@model_parameters
@click.option("--summary", is_flag=True, help="Count the ops by type instead of listing them.")
@click.option(
    "--stage",
    type=click.Choice(["kernels", "graph", "loops", "llvm", "assembly", "cuda", "ptx"]),
    help="Print instead what the compiler makes of one step: what computes each op and why "
    "kernels were not fused, the optimised graph, the loop IR, or the emitted code, which is llvm "
    "or assembly for the CPU, and cuda or ptx for a GPU.",
)
@device_option
@step_options
@count_option(
    "--batch-size", "With --device cuda: the size of each named dim.", default=32, show_default=True
)
@json_option
def show(
    model: Path,
    plugins: tuple[str, ...],
    summary: bool,
    stage: str | None,
    device: str,
    fetches: tuple[str, ...],
    test: bool,
    batch_size: int,
    as_json: bool,
) -> None:
    """List a saved program's inputs, outputs, parameters and ops.

    MODEL is a .opg, .onnx, .pb or .pbtxt file. With --device cuda it lists instead the kernels of a
    step, and estimates how well each would use a GPU. That needs none.

    \b
    Examples:
      opgraph show digits.opg
      opgraph show custom.pbtxt --plugin my_ops --summary --json
      opgraph show digits.opg --stage loops --test --fetch logits
      opgraph show digits.opg --stage cuda --device cuda
      opgraph show digits.opg --device cuda --batch-size 4096
    """
    program = load_model(model, plugins)
    if stage and as_json:
        raise click.UsageError("--stage prints text; leave out --json")
    if stage:
        from ...executor.debug.listing import listing

        say(listing(*step_of(program, fetches, test), stage, place_named(device).kind))
        return
    if place_named(device).kind == "cuda":
        _show_estimates(*step_of(program, fetches, test), batch_size, as_json)
        return
    if fetches or test:
        raise click.UsageError("--fetch and --test choose the step for --stage; add that option")
    if as_json:
        say_json(_described(program, holds_state(model), summary))
        return
    held = f"graph and state at step {program.scope.step:,}" if holds_state(model) else "graph only"
    say(f"{model}: {held}, seed {program.seed}\n")
    say_table("Inputs", [(x.name, str(x.type)) for x in program.inputs()])
    say()
    say_table("Outputs", [(x.name, str(x.type)) for x in program.outputs()])
    say()
    _show_state("Parameters", program.parameters())
    if others := [x for x in program.states() if not isinstance(x, Parameter)]:
        _show_state("Other state", others)
    _show_ops(program, summary)


def _show_estimates(
    program: Program, fetches: Sequence[Variable], size: int, as_json: bool
) -> None:
    from ...executor.debug.estimate import estimates

    names = symbols_of(size for x in program.inputs() for size in x.shape)
    compiles = importlib.util.find_spec("cupy") is not None
    found = estimates(program, fetches, dict.fromkeys(names, size), compiles)
    if not compiles:
        note("Registers and spills are left out, since only CuPy's NVRTC can count them.")
    if as_json:
        return say_json({"kernels": list(map(asdict, found))})
    rows: list[Sequence[str]] = [
        ("blocks", "threads", "serial", "scattered", "registers", "spills", "MB", "kernel", "ops")
    ]
    for x in found:
        counts = x.blocks, x.threads, x.serial, x.scattered, x.registers, x.spilled_bytes
        shown = (
            f"{n:,}" if x.threads and (compiles or at < 4) else "" for at, n in enumerate(counts)
        )
        rows.append((*shown, f"{x.bytes / 1e6:.3f}", x.kind, x.ops))
    return say_table("An estimate of each launch on an H100; nothing was run", rows)


def _described(program: Program, has_state: bool, summary: bool) -> dict[str, object]:
    def variable(x: Variable) -> dict[str, object]:
        shape = [size if isinstance(size, int) else str(size) for size in x.shape]
        return {"name": x.name, "dtype": x.dtype.name, "shape": shape}

    ops = program.global_block().ops
    described: dict[str, object] = {
        "seed": program.seed,
        "step": program.scope.step if has_state else None,
        "inputs": list(map(variable, program.inputs())),
        "outputs": list(map(variable, program.outputs())),
        "parameters": [variable(x) | {"trainable": x.trainable} for x in program.parameters()],
        "other_state": [variable(x) for x in program.states() if not isinstance(x, Parameter)],
        "op_counts": dict(Counter(op.type for op in ops).most_common()),
    }
    if not summary:
        described["ops"] = [
            {
                "type": op.type,
                "role": op.role.value,
                "inputs": [x.name for x in op.inputs],
                "outputs": list(map(variable, op.outputs)),
                "location": op.location and str(op.location),
            }
            for op in ops
        ]
    return described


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
