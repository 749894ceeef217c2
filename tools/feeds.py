"""The `--feed` option: from its arguments to an array for each input."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click

from ..framework import Program, Variable
from ..framework.errors import FeedError, suggest
from ..framework.types.dims import Shape
from ..framework.types.dtypes import Array
from .data.arrays import READABLE, Contents, read_arrays
from .data.table import Table, listed, matching
from .options import Command
from .terminal import note

_feed_option = click.option(
    "--feed",
    "feeds",
    multiple=True,
    metavar="NAME=FILE[:SELECTION]",
    help=f"Feed the input NAME from a {READABLE} file. SELECTION is an array's key, or a table's "
    "columns by name or position (from 0): label, p0..p63, 0,2,5. A file of named arrays alone "
    "feeds each input that it has an array for. May be repeated.",
)
_header_option = click.option(
    "--header/--no-header",
    default=None,
    help="Whether the first row of each table names its columns. Default: its cells tell, and a "
    "row that may be either is an error.",
)


def feed_options(command: Command) -> Command:
    """Decorator: give a subcommand `feeds` and `header`, to pass on to `read_feeds`."""
    return _feed_option(_header_option(command))


def read_feeds(
    program: Program, arguments: Iterable[str], header: bool | None = None
) -> dict[str, Array]:
    """The array for each input. That of a `.npy` file is mapped, and keeps the file's dtype."""
    inputs = {x.name: x for x in (*program.inputs(), *(x for x in program.states() if x.feedable))}
    read = functools.cache(lambda path: read_arrays(path, header))
    feed: dict[str, Array] = {}
    for argument in arguments:
        name, source = _split(argument, list(inputs))
        path, selection = _path_and_selection(os.path.expanduser(source))
        if "," in path.name and not path.exists():
            raise FeedError(
                f"there is no file {path}; give each input a file of its own, as --feed x=x.npy "
                "--feed y=y.npy. A .json file may hold a list of numbers"
            )
        if name is not None:
            arrays = {name: _selected(path, read(path), selection, inputs[name])}
        elif selection is None and isinstance(contents := read(path), Mapping):
            arrays = _by_names(path, contents, list(inputs))
        else:
            raise FeedError(
                f"say which input {source} is for: --feed NAME={source} "
                f"(inputs: {listed(list(inputs))})"
            )
        for repeated in sorted(arrays.keys() & feed.keys()):
            raise FeedError(f"the input {repeated} is fed twice")
        feed.update((key, _reshaped(array, inputs[key].shape)) for key, array in arrays.items())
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
    if argument.replace(".", "", 1).isdecimal() and not os.path.isfile(argument):
        raise FeedError(f"{argument} is a number, but data comes from files: write NAME=FILE")
    if "=" not in argument or os.path.isfile(argument):
        return None, argument
    name = argument.partition("=")[0]
    raise FeedError(
        f"{name!r} is not an input of the program, whose inputs are "
        f"{', '.join(inputs) or 'none'}{suggest(name, inputs)}"
    )


def _path_and_selection(source: str) -> tuple[Path, str | None]:
    """Either may have a colon in it, so the longest path that exists is taken."""
    file = source
    while not os.path.exists(file) and ":" in file:
        file = file.rpartition(":")[0]
    if file != source and (os.path.exists(file) or Path(file).suffix):
        return Path(file), source[len(file) + 1 :] or None
    return Path(source), None


def _selected(path: Path, contents: Contents, selection: str | None, x: Variable) -> Array:
    if isinstance(contents, Table):
        return _from_table(contents, selection, x)
    if not isinstance(contents, Mapping):
        if selection is not None:
            raise FeedError(f"{path} holds one array, with no {selection!r} to select")
        return contents
    keys, wanted = list(contents), selection or x.name
    if len(found := matching(wanted, keys)) == 1:
        return contents[keys[found[0]]]
    if selection is None and len(keys) == 1:
        return contents[keys[0]]
    raise FeedError(
        f"{path} has no array named {wanted}, but {listed(keys)}; choose with {x.name}={path}:KEY"
    )


def _from_table(table: Table, selection: str | None, x: Variable) -> Array:
    matrix = table.select(selection, x.dtype)
    rows, columns = matrix.shape
    if rows == 1 and x.shape == (columns,):
        return matrix[0]
    if matrix.size == 1 and not x.shape:
        return matrix.reshape(())
    if x.shape and (shape := _row_shape(x.shape[1:], columns)) is not None:
        return matrix.reshape(rows, *shape)
    known = f" from {listed(table.names)}" if table.names else ""
    raise FeedError(
        f"{table.path} gives {rows:,} rows of {columns:,} columns, which do not fit the input {x}; "
        f"choose columns{known} with {x.name}={table.path}:FIRST..LAST"
    )


def _row_shape(declared: Shape, count: int) -> tuple[int, ...] | None:
    """The one shape of `count` elements that fits, if there is one."""
    fixed = [size for size in declared if isinstance(size, int)]
    if len(declared) - len(fixed) > 1 or 0 in fixed:
        return None
    shape = tuple(s if isinstance(s, int) else count // math.prod(fixed) for s in declared)
    return shape if math.prod(shape) == count else None


def _reshaped(array: Array, declared: Shape) -> Array:
    """Flatten or unflatten each row. Any other shape stays: its axes may be in another order."""
    if array.ndim in (0, len(declared)) or not declared:
        return array
    shape = _row_shape(declared[1:], math.prod(array.shape[1:]))
    if shape is None or not all(isinstance(size, int) for size in declared[1:]):
        return array
    given, wanted = ([size for size in sizes if size != 1] for sizes in (array.shape[1:], shape))
    is_plain = given == wanted or min(len(given), len(wanted)) == 1
    return array.reshape(len(array), *shape) if is_plain else array


def _by_names(path: Path, contents: Mapping[str, Array], inputs: Sequence[str]) -> dict[str, Array]:
    keys = list(contents)
    chosen = {name: keys[found[0]] for name in inputs if len(found := matching(name, keys)) == 1}
    chosen = {name: key for name, key in chosen.items() if key == name or key not in inputs}
    if not chosen:
        raise FeedError(
            f"no array in {path} ({listed(keys)}) has the name of an input ({listed(inputs)})"
        )
    if unused := [key for key in keys if key not in chosen.values()]:
        note(f"the program has no input for {listed(unused)} in {path}")
    return {name: contents[key] for name, key in chosen.items()}
