"""`opgraph debug`: where a NaN begins, and where two ways to run a step part."""

from __future__ import annotations

from pathlib import Path

import click

from ...executor.debug.divergence import Divergence, compare_executors
from ...executor.debug.numerics import NotFiniteError, check_numerics
from ...executor.executor import Executor
from ...framework.runtime.place import place_named
from ..feeding.options import Reading, feed_options
from ..feeds import read_feeds
from ..model import load_model, note_if_untrained, step_of
from ..options import device_option, json_option, model_parameters, step_options
from ..terminal import say, say_json


@click.command()
@model_parameters
@feed_options
@step_options
@device_option
@click.option(
    "--rtol",
    type=click.FloatRange(min=0),
    default=1e-3,
    show_default=True,
    metavar="X",
    help="The difference that is allowed, as a share of a tensor's largest magnitude.",
)
@json_option
def debug(
    model: Path,
    plugins: tuple[str, ...],
    feeds: tuple[str, ...],
    reading: Reading,
    fetches: tuple[str, ...],
    test: bool,
    device: str,
    rtol: float,
    as_json: bool,
) -> None:
    """Find the op that makes a NaN, or that compiles to another result.

    It tries the next step of MODEL, forward, backward and update, on the reference kernels and
    compiled. The file is never changed. The exit status is 1 if it finds a fault.

    \b
    Examples:
      opgraph debug digits.opg --feed x=batch.csv:p0..p63 --feed y=batch.csv:label
      opgraph debug digits.opg --test --feed x=images.npy --fetch logits --json
    """
    compiled = Executor(place_named(device))
    program, wanted = step_of(load_model(model, plugins), fetches, test)
    feed = read_feeds(program, feeds, reading)
    note_if_untrained(model, program)
    fault = None
    try:
        check_numerics(program, feed, wanted)
    except NotFiniteError as error:
        fault = error
    parting = compare_executors(Executor(compile=False), compiled, program, feed, wanted, rtol=rtol)
    if as_json:
        say_json(
            {"not_finite": fault and _fault(fault), "divergence": parting and _parting(parting)}
        )
    else:
        say(f"Not finite: {fault}" if fault else "No NaN or infinity reaches a fetch or an update.")
        pair = f"The reference kernels and the compiled step on {device}"
        say(f"{pair} part ways: {parting}" if parting else f"{pair} agree.")
    if fault or (parting and parting.cause != "rounding"):
        raise click.exceptions.Exit(1)


def _fault(error: NotFiniteError) -> dict[str, object]:
    op = error.origin.op
    return {
        "variable": error.origin.name,
        "op": op and op.type,
        "role": op and op.role.value,
        "inputs": [x.name for x in op.inputs] if op else [],
        "location": error.location and str(error.location),
        "message": error.message,
    }


def _parting(found: Divergence) -> dict[str, object]:
    op = found.variable.op
    return {
        "variable": found.variable.name,
        "op": op and op.type,
        "location": str(op.location) if op and op.location else None,
        "cause": found.cause,
        "index": found.index,
        "reference": found.first,
        "compiled": found.second,
    }
