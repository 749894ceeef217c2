"""The arguments and options that several subcommands have."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import click

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)  # Our own errors say more than click's.


def count_option(name: str, help: str, least: int = 1, **more: Any) -> Callable[[Any], Any]:
    return click.option(name, type=click.IntRange(min=least), metavar="N", help=help, **more)


def fetch_option(help: str) -> Callable[[Any], Any]:
    return click.option("--fetch", "fetches", multiple=True, metavar="NAME", help=help)


def output_option(help: str, metavar: str = "FILE", **more: Any) -> Callable[[Any], Any]:
    return click.option("-o", "--output", type=PATH, metavar=metavar, help=help, **more)


test_option = click.option("--test", is_flag=True, help="Take the program in test mode.")
threads_option = count_option("--threads", "Default: one for each core.")
no_compile_option = click.option(
    "--no-compile", is_flag=True, help="Run the reference kernels, op by op."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
device_option = click.option(
    "--device",
    default="cpu",
    metavar="DEVICE",
    help="cpu, cuda, or cuda:N for GPU number N. Default: cpu.",
)


def task_options(classify_help: str, regress_help: str) -> Callable[[Command], Command]:
    """Decorator: give a subcommand `kind`, which is "classify", "regress" or None."""

    def decorate(command: Command) -> Command:
        @click.option("--classify", is_flag=True, help=classify_help)
        @click.option("--regress", is_flag=True, help=regress_help)
        @functools.wraps(command)
        def choosing(classify: bool, regress: bool, **given: Any) -> Any:
            if classify and regress:
                raise click.UsageError("give either --classify or --regress")
            return command(**given, kind="classify" if classify else "regress" if regress else None)

        return cast(Command, choosing)

    return decorate


def model_parameters(command: Command) -> Command:
    """Decorator: give a subcommand `model` and `plugins`, to pass on to `load_model`."""
    argument = click.argument("model", type=PATH)
    option = click.option(
        "--plugin",
        "plugins",
        multiple=True,
        metavar="MODULE",
        help="Import a module, or a .py file, that registers ops of your own. May be repeated.",
    )
    return argument(option(command))


def _sizes(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, int] | None:
    """Those of `name=2,other=4`."""
    if text is None:
        return None
    pairs = [[word.strip() for word in item.split("=")] for item in text.split(",")]
    if any(len(pair) != 2 or not pair[0] or not pair[1].isdecimal() for pair in pairs):
        raise click.BadParameter(f"write names with numbers, as in data=2,model=4, not {text!r}")
    if len({name for name, _ in pairs}) < len(pairs):
        raise click.BadParameter(f"{text!r} has one name twice")
    return {name: int(size) for name, size in pairs}


def sizes_option(name: str, help: str) -> Callable[[Any], Any]:
    return click.option(name, callback=_sizes, metavar="NAME=N,...", help=help)


def mesh_options(command: Command) -> Command:
    """Decorator: give a subcommand the arguments of `parallelize`."""
    mesh = sizes_option("--mesh", "The ranks along each axis, as in data=2,model=2,pipeline=2.")
    shards = click.option("--shard-parameters", is_flag=True, help="Divide the weights along data.")
    parts = count_option("--microbatches", "Take a step's rows in N parts.", default=1)
    return mesh(shards(parts(command)))


def step_options(command: Command) -> Command:
    """Decorator: give a subcommand `fetches` and `test`, to pass on to `step_of`."""
    fetch = fetch_option(
        "A variable that the step computes. May be repeated. Default: the losses that the "
        "program minimizes, or else its outputs."
    )
    return fetch(test_option(command))
