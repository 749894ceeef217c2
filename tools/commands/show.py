"""`opgraph show`: lists what a saved program is made of."""

from __future__ import annotations

import importlib.util
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import click

from ...compiler.spmd.scheme import Scheme
from ...framework import Parameter, Program, State, Variable
from ...framework.context import Role
from ...framework.errors import ArgumentError, suggest
from ...framework.io.feeding import Encoding
from ...framework.io.files import holds_state
from ...framework.io.text import format_block
from ...framework.runtime.place import place_named
from ...framework.types.dims import evaluate_shape, symbols_of
from ..mesh_listing import show_mesh
from ..model import load_model, step_of
from ..options import (
    count_option,
    device_option,
    json_option,
    mesh_options,
    model_parameters,
    sizes_option,
    step_options,
)
from ..terminal import counted, listed, note, say, say_json, say_table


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
    "--batch-size",
    "With --device cuda or --mesh: the size of each named dim.",
    default=32,
    show_default=True,
)
@sizes_option("--dims", "The sizes of those named dims that differ from --batch-size.")
@mesh_options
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
    dims: dict[str, int] | None,
    mesh: dict[str, int] | None,
    shard_parameters: bool,
    microbatches: int,
    as_json: bool,
) -> None:
    """List a saved program's inputs, outputs, parameters and ops.

    MODEL is a .opg, .onnx, .pb or .pbtxt file. With --device cuda it lists instead the kernels of a
    step, and estimates how well each would use a GPU. That needs none. With --mesh it lists where
    each value would lie, and what a step would send. That needs no job.

    \b
    Examples:
      opgraph show digits.opg
      opgraph show custom.pbtxt --plugin my_ops --summary --json
      opgraph show digits.opg --stage loops --test --fetch logits
      opgraph show digits.opg --stage cuda --device cuda
      opgraph show digits.opg --device cuda --batch-size 4096
      opgraph show gpt.opg --mesh data=8,model=8 --dims batch=512,length=2048
    """
    program = load_model(model, plugins)
    if stage and as_json:
        raise click.UsageError("--stage prints text; leave out --json")
    if mesh is None and (shard_parameters or microbatches > 1):
        raise click.UsageError("--shard-parameters and --microbatches describe a --mesh; add that")
    if dims and mesh is None and (stage or place_named(device).kind != "cuda"):
        raise click.UsageError("--dims gives the sizes for --mesh or --device cuda; add one")
    if mesh is not None and stage:
        raise click.UsageError("--stage is of one process; leave out --mesh")
    sizes = _sizes(program, batch_size, dims or {})
    if mesh is not None:
        step, fetched = step_of(program, fetches, test)
        scheme = Scheme.of(step, mesh, microbatches, shard_parameters)
        show_mesh(step, fetched, scheme, sizes, summary, as_json)
        return
    if stage:
        from ...executor.debug.listing import listing

        say(listing(*step_of(program, fetches, test), stage, place_named(device).kind))
        return
    if place_named(device).kind == "cuda":
        _show_estimates(*step_of(program, fetches, test), sizes, as_json)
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
    if encodings := program.feeding.encodings:
        say_table("Fed in training", [row for x in encodings for row in _rows_of(x)])
        say()
    _show_state("Parameters", program.parameters())
    if others := [x for x in program.states() if not isinstance(x, Parameter)]:
        _show_state("Other state", others)
    _show_ops(program, summary)


def _rows_of(encoding: Encoding) -> list[tuple[str, str]]:
    columns, size = encoding.columns, encoding.image_size
    names = [x.name or str(x.position) for x in columns]
    words = [f"images of {size[1]} x {size[0]}" if size else f"the columns {listed(names)}"]
    words += ["scaled"] * any(x.is_scaled for x in columns)
    words += [f"gaps: {encoding.missing}"] * bool(encoding.missing)
    pairs = zip(names, columns, strict=True)
    categories = [("", f"{name}: {listed(x.categories)}") for name, x in pairs if x.categories]
    return [(encoding.input, "; ".join(words)), *categories]


def _sizes(program: Program, default: int, given: Mapping[str, int]) -> dict[str, int]:
    names = symbols_of(size for x in program.inputs() for size in x.shape)
    if name := min(given.keys() - names, default=None):
        raise ArgumentError(f"no input has a dim named {name!r}{suggest(name, names)}")
    return {name: given.get(name, default) for name in names}


def _show_estimates(
    program: Program, fetches: Sequence[Variable], sizes: Mapping[str, int], as_json: bool
) -> None:
    from ...executor.debug.estimate import estimates

    compiles = importlib.util.find_spec("cupy") is not None
    found = estimates(program, fetches, sizes, compiles)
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
        "feeding": asdict(program.feeding),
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
