"""Reading CSV and its kin: finding the delimiter, the header and the rows of data."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, takewhile
from pathlib import Path

import numpy as np

from ...framework.errors import FileError
from ...framework.types.dtypes import Array
from ..terminal import note
from .cells import Numbers, is_number, tidy
from .header import REMEDY, FirstRow, is_name
from .table import CELLS_AT_ONCE, EXACT_BELOW, Row, Table

SAMPLED_ROWS = 40  # decide the layout; ten times as many decide the decimal mark
_END = "\udfff"  # no decoded text has it, so it marks the end
_QUOTED_NUMBER = re.compile(r'"-?[\d.]+"')
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


def read_table(path: Path, text: str, header: bool | None = None) -> Table:
    """`header` says whether the first row after any titles is one. By default its cells tell."""
    lines = text.split("\n")
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):  # Excel's own hint
        lines[0] = ""
    delimiter = declared[1] if declared else _delimiter(lines)
    rows = _rows(path, lines, delimiter)
    sample = list(islice(rows, 10 * SAMPLED_ROWS))
    if not sample:
        raise FileError(f"cannot read {path}: it is empty")
    width = Counter(_length(cells) for _, cells in sample[::-1]).most_common(1)[0][0]
    while len(sample) > 1 and _is_title(sample[0], sample[1], width):
        line, cells = sample.pop(0)
        note(f"{path}, row {line}: took {' '.join(_filled(cells))[:40]!r} for a title")
    names = _header(path, lines, sample[:SAMPLED_ROWS], delimiter, header)
    sample = sample[1:] if names else sample
    if not sample:
        raise FileError(f"cannot read {path}: it has a header, but no rows of numbers")
    body = _Body(
        path, delimiter, names, sample, _length(names) or max(width, _length(sample[0][1]))
    )
    if '"' in text and any(line.count('"') % 2 for line in lines):  # A row may span lines.
        body.add(chain(sample, rows))
    else:
        body.add(sample)
        body.add_lines(lines, sample[-1][0])
    if _TOTAL.fullmatch(label := next(iter(_filled(body.last[1])), "")):
        raise FileError(f"{path}, row {body.last[0]}: {label!r} marks a row of totals; delete it")
    return body.table


def _rows(path: Path, lines: Iterable[str], delimiter: str, skipped: int = 0) -> Iterator[Row]:
    """The rows that are not blank. `skipped` lines of the file come before these."""
    if delimiter == " ":
        lines = (line.strip() for line in lines)
    reader = csv.reader(chain(lines, [_END]), delimiter=delimiter, skipinitialspace=True)
    line = skipped + 1
    try:
        for cells in reader:
            if cells and cells[-1].endswith(_END):
                if skipped + reader.line_num > line:
                    raise csv.Error("a cell runs on to the end of the file")
                return
            if any(map(str.strip, cells)):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise FileError(f"{path}, row {line}: {error}; is a quote left open?") from None


def _delimiter(lines: Sequence[str]) -> str:
    """The one that splits most rows. A comma comes late, since it may be a decimal mark."""
    sample = list(islice(filter(str.strip, lines), SAMPLED_ROWS))
    for delimiter in "\t;|, ":
        with suppress(csv.Error):
            rows = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
            rows = rows[len(rows) // 2 :]
            split = [cells for cells in rows if len(cells) > 1 and any(map(is_number, cells))]
            if 2 * len(split) > len(rows):
                return delimiter
    return max(",\t;", key="".join(sample).count)


def _filled(cells: Iterable[str]) -> list[str]:
    return [text for text in map(tidy, cells) if text]


def _length(cells: Sequence[str]) -> int:
    """How many cells there are, without the empty ones at the end."""
    return next((i + 1 for i in reversed(range(len(cells))) if cells[i].strip()), 0)


def _is_title(row: Row, following: Row, width: int) -> bool:
    (line, cells), (next_line, next_cells) = row, following
    first, *others = _filled(cells) or [""]
    if not is_name(first):
        return False
    if not others and _length(cells) < width:
        return True
    if any(map(is_number, next_cells)) and len(_filled(next_cells)) >= width:
        return False
    apart = next_line > line + 1 or first.startswith("#") or (not others and " " in first)
    return any(map(is_name, next_cells)) and (apart or _length(cells) < width)


def _header(
    path: Path, lines: Sequence[str], sample: Sequence[Row], delimiter: str, told: bool | None
) -> list[str]:
    """The names in the first row, or none if it is data."""
    (line, cells), below = sample[0], [cells for _, cells in sample[1:]]
    names = [tidy(cell) for cell in cells[: _length(cells)]]
    if names[0].startswith("# "):  # as numpy.savetxt writes it
        return [names[0][2:], *names[1:]]
    if names[0] == "#" and below and len(names) > len(below[0]):
        return names[1:]
    if told is not None:
        return names if told else []
    reader = Numbers(chain(*below), delimiter)
    is_header = FirstRow(names, below, reader).is_header()
    # R and pandas can quote all names, even those that are numbers, and no values.
    first, *others = (_QUOTED_NUMBER.search(lines[number - 1]) for number, _ in sample)
    if is_header is None or (not is_header and first and others and not any(others)):
        raise FileError(f"{path}, row {line}: {_quoted(names)} may be a header or data; {REMEDY}")
    if not is_header:
        return []
    if any(map(is_number, names)):
        note(f"{path}, row {line}: took {_quoted(names)} for a header; --no-header makes it data")
    if below and FirstRow(second := list(map(tidy, below[0])), below[1:], reader).is_years():
        raise FileError(
            f"{path}, row {sample[1][0]}: {_quoted(second)} looks like a second header; keep one "
            "of the two rows, or say with --header that this one is data"
        )
    return names


def _quoted(cells: Sequence[str]) -> str:
    text = ", ".join(cells)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


class _Body:
    """Fills a table with the rows of data, without their margins and index."""

    def __init__(
        self, path: Path, delimiter: str, names: Sequence[str], sample: Sequence[Row], width: int
    ) -> None:
        self.path, self.delimiter, self.width, self.last = path, delimiter, width, sample[0]
        rows = [names, *(cells for _, cells in sample)]
        self.blank = {
            c for c in range(width) if not any("".join(r[c : c + 1]).strip() for r in rows)
        }
        if not names:  # Positions are all there is, so only the left margin goes.
            self.blank = set(takewhile(self.blank.__contains__, range(width)))
        self.kept = kept = [column for column in range(width) if column not in self.blank]
        while names and len(kept) > 1 and re.fullmatch(r"(Unnamed: 0(\.\d+)?)?", names[kept[0]]):
            note(f"{path}: left out a first column without a name, as an index")
            kept.pop(0)
        self.numbers = Numbers((cell for _, cells in sample for cell in cells), delimiter)
        self.table = Table(path, [names[c] for c in kept] if names else [], len(kept), self.numbers)

    def add(self, rows: Iterable[Row]) -> None:
        self.table.add_rows(map(self._kept_cells, rows))

    def add_lines(self, lines: Sequence[str], first: int) -> None:
        """One row a line. NumPy's parser takes the stretches that need no closer look."""
        count = 10 * CELLS_AT_ONCE // self.width + 1
        for start in range(first, len(lines), count):
            part, is_last = lines[start : start + count], start + 2 * count > len(lines)
            if is_last or (values := self._plain_values(part)) is None:
                self.add(_rows(self.path, part, self.delimiter, start))
            else:
                self.table.add_values(start + 1, values)

    def _plain_values(self, lines: Sequence[str]) -> Array | None:
        plain = self.numbers.with_points(lines)
        if plain is None or self.blank or not lines[0].strip():
            return None
        usable = {c for position, c in enumerate(self.kept) if self.table.is_usable(position)}
        try:
            values = np.loadtxt(
                plain,
                delimiter=None if self.delimiter == " " else self.delimiter,
                comments=None,
                quotechar='"',
                ndmin=2,
                converters={c: lambda _: 0 for c in range(self.width) if c not in usable},
            )
        except (ValueError, TypeError):
            return None
        fits = values.shape == (len(lines), self.width) and (np.abs(values) < EXACT_BELOW).all()
        return values[:, self.kept] if fits else None

    def _kept_cells(self, row: Row) -> Row:
        (line, cells), width, self.last = row, self.width, row
        if len(cells) != width and (len(cells) < width or _length(cells) > width):
            raise FileError(
                f"{self.path}, row {line}, column {min(len(cells), width)} (counting from 0): the "
                f"table has {width} columns, but this row has {_length(cells)}"
            )
        for column in self.blank:
            if cells[column].strip():
                raise FileError(
                    f"{self.path}, row {line}, column {column} (counting from 0): this cell has a "
                    "value, but those above it are empty"
                )
        return row if len(cells) == len(self.kept) else (line, [cells[c] for c in self.kept])
