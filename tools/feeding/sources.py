"""What the arguments of `--feed` name: an input, a file, and a part of that file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...framework.errors import FeedError, suggest
from ...framework.types.dtypes import Array
from ..data.arrays import Contents
from ..data.images import Folder
from ..data.table import Table, matching
from ..terminal import listed, note


class Source(NamedTuple):
    path: Path
    contents: Array | Table | Folder
    selection: str | None = None  # of a table's columns


def sources_of(
    arguments: Iterable[str],
    inputs: Sequence[str],
    read: Callable[[Path], Contents],
    usual_inputs: Callable[[Contents], Sequence[str]],
) -> dict[str, Source]:
    """That of each input. A table or a folder that is given alone is for its `usual_inputs`."""
    found: dict[str, Source] = {}
    for argument in arguments:
        name, written = _split(argument, inputs)
        path, selection = _path_and_selection(os.path.expanduser(written))
        if "," in path.name and not path.exists():
            raise FeedError(
                f"there is no file {path}; give each input a file of its own, as --feed x=x.npy "
                "--feed y=y.npy. A .json file may hold a list of numbers"
            )
        if name is not None:
            sources = {name: _selected(path, read(path), selection, name)}
        elif selection is None and isinstance(contents := read(path), Mapping):
            sources = {k: Source(path, x) for k, x in _by_names(path, contents, inputs).items()}
        elif selection is None and (names := usual_inputs(read(path))):
            sources = {name: _selected(path, read(path), None, name) for name in names}
        else:
            raise FeedError(
                f"say which input {written} is for: --feed NAME={written} "
                f"(inputs: {listed(inputs)})"
            )
        for repeated in sorted(sources.keys() & found.keys()):
            raise FeedError(f"the input {repeated} is fed twice")
        found |= sources
    return found


def unknown_names(arguments: Iterable[str], inputs: Sequence[str]) -> list[str]:
    """Those before an `=` that no input has."""
    named = (x for x in arguments if "=" in x and not os.path.exists(x))
    return [x.partition("=")[0] for x in named if not x.startswith(tuple(f"{k}=" for k in inputs))]


def _split(argument: str, inputs: Sequence[str]) -> tuple[str | None, str]:
    """An input's name, if one is given, and a path. Either may have an `=` in it."""
    for name in sorted(inputs, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            if file := argument[len(name) + 1 :]:
                return name, file
            raise FeedError(f"--feed {argument} names no file")
    if argument in inputs and not os.path.exists(argument):
        raise FeedError(f"--feed {argument} names no file; write --feed {argument}=FILE.npy")
    if argument.replace(".", "", 1).isdecimal() and not os.path.exists(argument):
        raise FeedError(f"{argument} is a number, but data comes from files: write NAME=FILE")
    if "=" not in argument or os.path.exists(argument):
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


def _selected(path: Path, contents: Contents, selection: str | None, name: str) -> Source:
    if not isinstance(contents, Mapping):
        if selection is not None and not isinstance(contents, Table):
            what = "images" if isinstance(contents, Folder) else "one array"
            raise FeedError(f"{path} holds {what}, with no {selection!r} to select")
        return Source(path, contents, selection)
    keys, wanted = list(contents), selection or name
    if len(found := matching(wanted, keys)) == 1:
        return Source(path, contents[keys[found[0]]])
    if selection is None and len(keys) == 1:
        return Source(path, contents[keys[0]])
    raise FeedError(
        f"{path} has no array named {wanted}, but {listed(keys)}; choose with {name}={path}:KEY"
    )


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


def with_folder(sources: Mapping[str, Source], old: Folder, new: Folder) -> dict[str, Source]:
    return {k: Source(x.path, new) if x.contents is old else x for k, x in sources.items()}
