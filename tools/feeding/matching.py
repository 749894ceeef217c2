"""Finding the columns that an input was trained on in another table."""

from __future__ import annotations

from collections.abc import Sequence

from ...framework.errors import FeedError
from ...framework.io.feeding import Encoding
from ..data.table import Table, matching
from ..terminal import counted, listed, note


def known_columns(table: Table, selection: str | None, known: Encoding) -> list[int]:
    """Their positions, in the order of training. They go by name wherever both sides have names."""
    names = [x.name for x in known.columns]
    if not (all(names) and table.names):
        if all(names):
            note(f"{table.path} names no columns, so {listed(names)} are taken by their positions")
        chosen = _by_position(table, selection, known)
        for name, at in zip(names, chosen, strict=True) if table.names else ():
            if name and at not in matching(name, table.names):
                raise FeedError(
                    f"{known.input} was trained on columns that share a name, so they go by "
                    f"position, but {table.path} has {table.names[at]!r} in place of {name!r}"
                )
        return chosen
    found = [_position(name, table, names) for name in names]
    is_as_before = selection == known.selection and any(at is not None for at in found)
    if selection is not None and not is_as_before:
        chosen = table.columns(selection)
        if _stand_in(table, chosen, selection, found):
            pairs = zip(chosen, found, names, strict=True)
            if others := [f"{table.names[at]} for {name}" for at, own, name in pairs if at != own]:
                note(f"{table.path}: took {listed(others)}")
            return chosen
        if None not in found and sorted(chosen) != sorted(at or 0 for at in found):
            raise FeedError(
                f"{known.input} was trained on the columns {listed(names)}, which {selection} does "
                f"not choose in {table.path}; leave that selection out"
            )
    if absent := [repr(name) for name, at in zip(names, found, strict=True) if at is None]:
        raise FeedError(
            f"{table.path} has no column {listed(absent)}, on which {known.input} was trained, but "
            f"{listed(table.names)}; rename a column, or list those to use after a colon"
        )
    return list(map(table.column, names))


def _position(name: str, table: Table, names: Sequence[str]) -> int | None:
    """Another spelling will do, unless it is the name of another column, as `T` beside `t`."""
    found = matching(name, table.names)
    return next(
        (at for at in found if table.names[at] == name or table.names[at] not in names), None
    )


def _stand_in(table: Table, chosen: list[int], selection: str, found: Sequence[int | None]) -> bool:
    """Whether each chosen column is the known one, or is meant to take its place."""
    return len(chosen) == len(found) and all(
        at == own or (at not in found and (own is None or table.names[at] in selection.split(",")))
        for at, own in zip(chosen, found, strict=True)
    )


def _by_position(table: Table, selection: str | None, known: Encoding) -> list[int]:
    if selection is not None and (table.names or selection != known.selection):
        chosen = table.columns(selection)
    elif table.width == known.table_width:
        chosen = [x.position for x in known.columns]
    else:
        chosen = list(range(table.width)) if selection is None else table.columns(selection)
    if len(chosen) != len(known.columns):
        raise FeedError(
            f"{known.input} was trained on {counted(len(known.columns), 'column')}, "
            f"but {table.path} gives {len(chosen):,}"
        )
    return chosen
