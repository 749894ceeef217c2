"""Reading JSON: nested lists, an object of those, or a list of records, which is a table."""

from __future__ import annotations

import json
import re
from collections import Counter, UserDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...framework.errors import FileError
from ...framework.types.dtypes import Array
from ...framework.types.limits import MOST_AXES
from .cells import GAPS_REMEDY, TEXT
from .header import REMEDY
from .table import Table


def respelt(text: str, old: str, new: str) -> str:
    """With another word for a value, such as null. Strings are passed over."""
    return re.sub(rf'("(?:[^"\\]|\\.)*+"?)|{old}', lambda found: found[1] or new, text)


def read_json(
    path: Path, text: str, header: bool | None = None, takes_gaps: bool = False
) -> Array | Mapping[str, Array] | Table:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise FileError(f"cannot read {path}: an object has the key {key!r} twice")
        return members

    try:
        text = respelt(text, "null", "NaN") if takes_gaps else text
        value = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        hint = "; JSON Lines need the ending .jsonl" * (error.msg == "Extra data")
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise FileError(f"{where}: this is no JSON ({error.msg}){hint}") from None
    if isinstance(value, dict):
        return _Members(path, value)
    rows = value if isinstance(value, list) else []
    if rows and all(isinstance(row, dict) and row for row in rows):
        return _records(path, rows)
    if header is not False and len(rows) > 1 and _is_text(rows[0]):
        alike = all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows)
        if alike and not any(map(_is_text, rows[1:])):
            if header:
                return _named_rows(path, rows[0], rows[1:])
            raise FileError(f"{path}: only its first row is text, so it may be a header; {REMEDY}")
    return _as_array(value, f"{path}, at ")


def _is_text(row: Any) -> bool:
    return isinstance(row, list) and all(isinstance(cell, str) for cell in row)


class _Members(UserDict[str, Any]):
    """An object. Members that nobody asks for need not be numbers."""

    def __init__(self, path: Path, members: dict[str, Any]) -> None:
        self._path, self.data = path, members

    def __getitem__(self, key: str) -> Array:
        return _as_array(self.data[key], f"{self._path}, at {key}")


def _records(path: Path, records: list[dict[str, Any]]) -> Table:
    names = list(dict.fromkeys(key for record in records for key in record))
    if len(names) * len(records) > 1_000_000 + 100 * sum(map(len, records)):
        raise FileError(f"{path} is no table: its records have {len(names):,} different keys")
    return _named_rows(path, names, (map(record.get, names) for record in records))


def _named_rows(path: Path, names: list[str], rows: Iterable[Iterable[Any]]) -> Table:
    cells = [["" if x is None else str(x) for x in row] for row in rows]
    return Table.of_array(path, np.array(cells, TEXT), names)


def _as_array(value: Any, where: str) -> Array:
    """NumPy takes plain numbers. Other lists go item by item, which also finds a fault's place."""
    if (cells := np.array(value, object)).ndim > MOST_AXES:
        raise FileError(f"{where.removesuffix(', at ')}: its lists nest over {MOST_AXES} deep")
    is_plain = {bool, int, float}.issuperset(map(type, cells.ravel()))
    if is_plain and (array := np.array(value)).dtype.kind in "biuf":
        return array
    if not isinstance(value, list):
        with suppress(ValueError, TypeError, OverflowError):
            whole = isinstance(value, str) and value.strip().removeprefix("-").isdecimal()
            return np.array(int(value), np.int64) if whole else np.array(float(value))
        problem = f"{json.dumps(value):.40} is no number{GAPS_REMEDY * (value is None)}"
        raise FileError(f"{where.removesuffix(', at ')}: {problem}")
    items = [_as_array(item, f"{where}[{position}]") for position, item in enumerate(value)]
    for position, item in enumerate(items):
        if item.shape != items[0].shape:
            raise FileError(
                f"{where}[{position}]: its shape is {list(item.shape)}, but that of the first "
                f"is {list(items[0].shape)}"
            )
    return np.array(items)
