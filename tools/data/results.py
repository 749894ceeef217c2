"""Results as JSON, and as tables with a row for each index of their first axis."""

from __future__ import annotations

import csv
import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import IO, Any

import numpy as np

from ...framework.errors import ArgumentError
from ...framework.io.text import as_cell, printable
from ...framework.types.dtypes import Array

ROWS_AT_ONCE = 4096


def as_json(value: Any) -> str:
    """Strict JSON, which has no NaN and no infinity: those are spelled as strings."""
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        is_plain = value.dtype.kind != "f" or np.isfinite(value).all()
        return value.tolist() if is_plain else _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_json(file: IO[str], arrays: Mapping[str, Array]) -> None:
    file.write(as_json(arrays) + "\n")


def _table_of(arrays: Mapping[str, Array]) -> tuple[list[str], Iterator[list[Array]]]:
    """A name for each element of a row, and the arrays as matrices, some rows at a time."""
    arrays = {name: np.atleast_1d(array) for name, array in arrays.items()}
    if len(counts := {len(array) for array in arrays.values()}) > 1:
        found = ", ".join(f"{name} has {len(array):,}" for name, array in arrays.items())
        raise ArgumentError(f"the results in a table need as many rows each, but {found}")
    names = [
        "_".join([k, *map(str, at)]) for k, x in arrays.items() for at in np.ndindex(x.shape[1:])
    ]
    starts = range(0, counts.pop(), ROWS_AT_ONCE)
    parts = ([x[start : start + ROWS_AT_ONCE] for x in arrays.values()] for start in starts)
    return names, ([x.reshape(len(x), -1) for x in part] for part in parts)


def write_csv(file: IO[str], arrays: Mapping[str, Array]) -> None:
    def cells(part: Array) -> list[list[str]]:
        rows = part.astype(str).tolist()
        return [list(map(_as_text, row)) for row in rows] if part.dtype.kind == "U" else rows

    names, parts = _table_of(arrays)
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(as_cell, names))
    for part in parts:
        writer.writerows(chain(*row) for row in zip(*map(cells, part), strict=True))


def _as_text(cell: str) -> str:
    return cell if re.fullmatch(r"-[0-9]+(\.[0-9]+)?", cell) else as_cell(cell)


def write_workbook(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Its cells have types, so not even `007` or `3-4` is taken for anything but text."""
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any) -> Any:
        if not isinstance(value := _plain(value), str):
            return value
        text = WriteOnlyCell(sheet, printable(value))
        text.data_type = "s"
        return text

    names, parts = _table_of(arrays)
    if len(names) > 2**14 or any(np.ndim(x) and len(x) >= 2**20 for x in arrays.values()):
        raise ArgumentError("the results do not fit on a sheet; write them to a .csv file")
    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    sheet.append(list(map(cell, names)))
    for part in parts:
        for row in zip(*(x.tolist() for x in part), strict=True):
            sheet.append(list(map(cell, chain(*row))))
    book.save(file)
