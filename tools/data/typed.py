"""Reading the tables that libraries parse: Parquet, JSON Lines and Excel's workbooks."""

from __future__ import annotations

import importlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...framework.errors import FileError
from ...framework.types.dtypes import Array
from ..terminal import note
from .cells import TEXT, Numbers
from .json_data import respelt
from .layout import SAMPLED_ROWS, Layout
from .table import Table


def library(name: str, path: Path) -> Any:
    """A module of the extra `data`, which is needed for that file."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise FileError(
            f'{path} needs the module {name}; in a clone of opgraph, run pip install ".[data]"'
        ) from None


def read_parquet(path: Path, file: IO[bytes]) -> Table:
    return _of_arrow(path, library("pyarrow.parquet", path).ParquetFile(file).read())


def read_json_lines(path: Path, text: str) -> Table:
    arrow, json = library("pyarrow", path), library("pyarrow.json", path)
    content = (respelt(text, "NaN", "null") if "NaN" in text else text).encode()  # as Python writes
    at_once = json.ReadOptions(block_size=min(len(content) + 1, 2**30))  # A line may be long.
    try:
        table = json.read_json(arrow.BufferReader(content), at_once)
        if dates := [x.name for x in table.schema if arrow.types.is_timestamp(x.type)]:
            as_text = json.ParseOptions(arrow.schema([(name, arrow.string()) for name in dates]))
            table = json.read_json(arrow.BufferReader(content), at_once, as_text).select(
                table.column_names
            )
        return _of_arrow(path, table)
    except arrow.ArrowException as error:
        cause = re.sub(r"in row (\d+)", lambda found: f"in row {int(found[1]) + 1}", str(error))
        raise FileError(f"cannot read {path}: {cause}") from None


def _of_arrow(path: Path, table: Any) -> Table:
    arrow, table = library("pyarrow", path), table.flatten()
    found = [
        pair for x in zip(table.column_names, table.columns, strict=True) for pair in _flat(*x)
    ]
    found = [(name, x) for name, x in found if not name.startswith("__index_level_")]  # of pandas
    if not (found and table.num_rows):
        raise FileError(f"cannot read {path}: it is empty")
    names, columns = zip(*found, strict=True)

    def text(column: int) -> Array:
        return np.array(list(map(_as_text, columns[column].to_pylist())), TEXT)

    numeric = (arrow.types.is_integer, arrow.types.is_floating)
    parsed = {at: x.to_numpy() for at, x in enumerate(columns) if any(f(x.type) for f in numeric)}
    return Table(path, names, len(names), np.arange(1, table.num_rows + 1), text, parsed)


def _flat(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    """Lists of one length become the columns `name_0`, `name_1` and so on."""
    import pyarrow.compute

    compute: Any = pyarrow.compute  # It makes its functions when it is imported.
    is_list = hasattr(column.type, "value_field")
    lengths = compute.list_value_length(column).unique().drop_null().to_pylist() if is_list else []
    if len(lengths) != 1:
        yield name, column
        return
    for at in range(lengths[0]):
        yield from _flat(f"{name}_{at}", compute.list_element(column, at))


def _as_text(value: object) -> str:
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def read_workbook(path: Path, file: IO[bytes], header: bool | None) -> Table:
    """Its first visible sheet that is not empty. A formula gives its saved result."""
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
        book = library("openpyxl", path).load_workbook(file, read_only=True, data_only=True)
        sheets = [x for x in book.worksheets if x.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs state them wrongly.
            cells = [list(map(_as_text, row)) for row in sheet.iter_rows(values_only=True)]
            width = max(map(len, cells), default=0)
            filled = ((at, x) for at, x in enumerate(cells, 1) if any(map(str.strip, x)))
            if rows := [(at, x + [""] * (width - len(x))) for at, x in filled]:
                if len(sheets) > 1:
                    note(f"{path} has {len(sheets)} sheets; only the first is read: {sheet.title}")
                layout = Layout(path, rows[: 10 * SAMPLED_ROWS], Numbers([], ","), header)
                return replace(layout.table(rows), reader=None)
    raise FileError(f"cannot read {path}: it is empty")
