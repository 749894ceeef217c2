"""The `--feed` option: from its arguments to an array for each input."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from ..framework.dtypes import Array
from ..framework.errors import FeedError
from ..framework.program import Program
from ..framework.text import suggest
from .arrays import read_arrays
from .terminal import note

feed_option = click.option(
    "--feed",
    "feeds",
    multiple=True,
    metavar="NAME=FILE",
    help="Feed the input NAME from a .npy or .npz file. A .npz file alone feeds each input that it "
    "has an array for. May be repeated.",
)


def read_feeds(program: Program, arguments: Iterable[str]) -> dict[str, Array]:
    inputs = [x.name for x in program.inputs()]
    feed: dict[str, Array] = {}
    for argument in arguments:
        name, file = _split(argument, inputs)
        path = Path(os.path.expanduser(file))
        arrays = _by_names_in(path, inputs) if name is None else {name: _one_of(path, name)}
        for repeated in sorted(arrays.keys() & feed.keys()):
            raise FeedError(f"the input {repeated} is fed twice")
        feed.update(arrays)
    return feed


def _split(argument: str, inputs: Sequence[str]) -> tuple[str | None, str]:
    """An input's name, if one is given, and a path. Either may have an `=` in it."""
    for name in sorted(inputs, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            if file := argument[len(name) + 1 :]:
                return name, file
            raise FeedError(f"--feed {argument} names no file")
    if argument in inputs and not os.path.isfile(argument):
        raise FeedError(f"--feed {argument} names no file; write --feed {argument}=FILE.npy")
    if "=" not in argument or os.path.isfile(argument):
        return None, argument
    name = argument.partition("=")[0]
    raise FeedError(
        f"{name!r} is not an input of the program, whose inputs are "
        f"{', '.join(inputs) or 'none'}{suggest(name, inputs)}"
    )


def _one_of(path: Path, name: str) -> Array:
    contents = read_arrays(path)
    if not isinstance(contents, dict):
        return contents
    if name not in contents and len(contents) != 1:
        raise FeedError(f"{path} has no array named {name}, but {', '.join(contents) or 'none'}")
    return contents[name] if name in contents else next(iter(contents.values()))


def _by_names_in(path: Path, inputs: Sequence[str]) -> dict[str, Array]:
    contents = read_arrays(path)
    listed = ", ".join(inputs) or "none"
    if not isinstance(contents, dict):
        raise FeedError(f"say which input {path} is for: --feed NAME={path} (inputs: {listed})")
    if contents.keys().isdisjoint(inputs):
        raise FeedError(
            f"no array in {path} ({', '.join(contents) or 'none'}) has the name of an input "
            f"({listed})"
        )
    if unused := [name for name in contents if name not in inputs]:
        note(f"the program has no input for {', '.join(unused)} in {path}")
    return {name: array for name, array in contents.items() if name in inputs}
