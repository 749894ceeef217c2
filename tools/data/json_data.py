"""Reading JSON: nested lists, an object of those, or a list of records, which is a table."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ...framework.errors import FileError
from ...framework.types.dtypes import Array
from ...framework.types.limits import MOST_AXES
from .cells import Numbers
from .header import REMEDY
from .table import Table


def read_json(
    path: Path, text: str, header: bool | None = None
) -> Array | Mapping[str, Array] | Table:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise FileError(f"cannot read {path}: an object has the key {key!r} twice")
        return members

    try:
        value = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise FileError(
            f"{path}, line {error.lineno}, column {error.colno}: this is no JSON ({error.msg})"
        ) from None
    if isinstance(value, dict):
        return _Members(path, value)
    if isinstance(value, list) and value and all(isinstance(row, dict) and row for row in value):
        return _records(path, value)
    if header is not False and _starts_with_names(value):
        if not header:
            raise FileError(f"{path}: only its first row is text, so it may be a header; {REMEDY}")
        return _named_rows(path, value[0], value[1:])
    return _as_array(value, f"{path}, at ")


def _starts_with_names(value: Any) -> bool:
    """Whether it is rows of one length, of which only the first is all in quotes."""
    if not isinstance(value, list) or len(value) < 2 or not _is_text(value[0]):
        return False
    return all(
        isinstance(row, list) and len(row) == len(value[0]) and not _is_text(row)
        for row in value[1:]
    )


def _is_text(row: Any) -> bool:
    return isinstance(row, list) and all(isinstance(cell, str) for cell in row)


class _Members(Mapping[str, Array]):
    """An object. Members that nobody asks for need not be numbers."""

    def __init__(self, path: Path, members: dict[str, Any]) -> None:
        self._path, self._members = path, members

    def __getitem__(self, key: str) -> Array:
        return _as_array(self._members[key], f"{self._path}, at {key}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def _records(path: Path, records: list[dict[str, Any]]) -> Table:
    names = list(dict.fromkeys(key for record in records for key in record))
    if len(names) * len(records) > 1_000_000 + 100 * sum(map(len, records)):
        raise FileError(
            f"cannot read {path}: its {len(records):,} records have {len(names):,} different keys "
            "between them, so they are no table"
        )
    return _named_rows(path, names, (map(record.get, names) for record in records))


def _named_rows(path: Path, names: list[str], rows: Iterable[Iterable[Any]]) -> Table:
    table = Table(path, names, len(names), Numbers([], ","))
    table.add_rows(enumerate((["" if x is None else str(x) for x in row] for row in rows), 1))
    return table


def _as_array(value: Any, where: str) -> Array:
    level, kinds = [value], {type(value)}
    for _ in range(MOST_AXES):
        if list not in kinds:
            break
        level = list(chain.from_iterable(item for item in level if isinstance(item, list)))
        kinds = (kinds - {list}).union(map(type, level))
    if list in kinds:
        raise FileError(f"{where.removesuffix(', at ')}: its lists nest over {MOST_AXES} deep")
    with suppress(ValueError):  # NumPy would make each element as long as the longest string.
        if str not in kinds and (array := np.array(value)).dtype.kind in "biuf":
            return array
    return _checked(value, where)


def _checked(value: Any, where: str) -> Array:
    """The slow way, which takes numbers in quotes too, and says where a fault is."""
    if not isinstance(value, list):
        with suppress(ValueError, TypeError, OverflowError):
            whole = isinstance(value, str) and value.strip().removeprefix("-").isdecimal()
            return np.array(int(value), np.int64) if whole else np.array(float(value))
        raise FileError(f"{where.removesuffix(', at ')}: {json.dumps(value):.40} is no number")
    items = [_as_array(item, f"{where}[{position}]") for position, item in enumerate(value)]
    for position, item in enumerate(items):
        if item.shape != items[0].shape:
            raise FileError(
                f"{where}[{position}]: its shape is {list(item.shape)}, but that of the first "
                f"is {list(items[0].shape)}"
            )
    return np.array(items)
