"""Finding a table among rows of cells: its titles, its header, its margins and its index."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from ...framework.errors import FileError
from ...framework.types.dtypes import Array
from ..terminal import listed, note
from .cells import TEXT, Numbers, is_number, tidy
from .header import REMEDY, FirstRow, is_name
from .table import Table

Row = tuple[int, list[str]]  # its number in the file, and its cells

SAMPLED_ROWS = 40  # decide the header; ten times as many decide the rest
_QUOTED_NUMBER = re.compile(r'"-?[\d.]+"')
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


class Layout:
    """What a sample of the first rows shows. A text file also gives its `lines`."""

    def __init__(
        self,
        path: Path,
        sample: list[Row],
        reader: Numbers,
        header: bool | None,
        lines: Sequence[str] = (),
    ) -> None:
        if not sample:
            raise FileError(f"cannot read {path}: it is empty")
        self.path, self.reader, self._lines = path, reader, lines
        sure = [cells for _, cells in sample if cells[0][:1] != "#"] or [sample[0][1]]
        self.width = Counter(map(_length, sure[::-1])).most_common(1)[0][0]
        self._has_numbers = any(map(is_number, sure[len(sure) // 2]))
        self._starts_with_number = not is_name(sure[len(sure) // 2][0])
        while len(sample) > 1 and self._is_title(*sample[:2]):
            line, cells = sample.pop(0)
            note(f"{path}, row {line}: took {' '.join(_filled(cells))[:40]!r} for a title")
        sample[1:] = [row for row in sample[1:] if not self._is_remark(row[1])]
        if not (names := self._commented_header(sample[0])):
            names = self._header(sample[:SAMPLED_ROWS], header)
            sample = sample[1:] if names else sample
        self.width = _length(names) or max(self.width, _length(sample[0][1]))
        if not (sample := [row for row in sample if not self._is_remark(row[1])]):
            raise FileError(f"cannot read {path}: it has a header, but no rows of numbers")
        self.sample, self.first, self._names = sample, sample[0][0], names
        rows, width = [names, *(cells for _, cells in sample)], self.width
        self.blank = {c for c in range(width) if not any(_filled(r[c : c + 1]) for r in rows)}
        if not names:  # Positions are all there is, so only the left margin goes.
            self.blank = set(takewhile(self.blank.__contains__, range(width)))
        self.kept = kept = [column for column in range(width) if column not in self.blank]
        while names and len(kept) > 1 and re.fullmatch(r"(Unnamed: 0(\.\d+)?)?", names[kept[0]]):
            note(f"{path}: left out a first column without a name, as an index")
            kept.pop(0)

    def _is_remark(self, cells: Sequence[str]) -> bool:
        """Whether it starts with `#` and can be no row of this table, as `#N/A,5` can."""
        return cells[0].startswith("#") and (
            not _length(cells) <= self.width <= len(cells)
            or (self._has_numbers and all(map(is_name, filter(None, cells))))
            or (self._starts_with_number and not cells[0][1:2].strip())
        )

    def _is_title(self, row: Row, following: Row) -> bool:
        (line, cells), (next_line, next_cells) = row, following
        first, *others = _filled(cells) or [""]
        if not is_name(first) or self._has_row_names([row, following]):
            return False
        if first.startswith("#") and len(cells) - (first == "#") > len(next_cells):
            return True
        if _length(cells) < self.width and (not others or first.startswith("#")):
            return True
        if any(map(is_number, next_cells)) and len(_filled(next_cells)) >= self.width:
            return False
        apart = next_line > line + 1 or first.startswith("#") or (not others and " " in first)
        return any(map(is_name, next_cells)) and (apart or _length(cells) < self.width)

    def _has_row_names(self, sample: Sequence[Row]) -> bool:
        """R's `write.table` heads all columns but the first, whose cells are all different."""
        (line, names), *below = sample
        if not (self._lines and below) or any(len(x) != len(names) + 1 for _, x in below):
            return False
        quoted = all(self._lines[at - 1].startswith('"') for at, _ in sample)
        ids = {x[0] for _, x in below if x[0].isdecimal() or is_name(x[0])}
        differ = len(names) > 1 and len(ids) == len(below) and all(map(is_name, names))
        differ = differ and any(map(is_number, below[0][1]))  # Else that may be the header.
        return (quoted or differ) and below[0][0] == line + 1 and any(x[-1] for _, x in below)

    def _commented_header(self, first: Row) -> list[str]:
        """The last comment above the data that names each column, as `numpy.savetxt`'s does."""
        line, cells = first
        if self._has_numbers and not any(map(is_number, cells)) and any(map(is_name, cells)):
            return []
        own = self.reader.delimiter
        for text in (x for x in reversed(self._lines[: line - 1]) if x.startswith("# ")):
            for part, mark in (text[2:], own), (text[2:], ","), (text[2:], " "), (text, own):
                names = next(csv.reader([part], delimiter=mark, skipinitialspace=True))
                if self.width <= _length(names) <= len(cells):
                    return [tidy(names[0]) or "#", *map(tidy, names[1:])]
        return []

    def _header(self, sample: Sequence[Row], told: bool | None) -> list[str]:
        """The names in the first row, or none if it is data."""
        (line, cells), below, path = sample[0], [cells for _, cells in sample[1:]], self.path
        names = [tidy(cell) for cell in cells[: _length(cells)]]
        if names[0] == "#" and below and len(names) > len(below[0]):
            return names[1:]
        if self._has_row_names(sample):
            return ["", *names]
        if told is not None:
            return names if told else []
        where, shown = f"{path}, row {line}", repr(listed(names))
        is_header = FirstRow(names, below, self.reader).is_header()
        # R and pandas can quote all names, even those that are numbers, and no values.
        quoted = [_QUOTED_NUMBER.search("".join(self._lines[at - 1 : at])) for at, _ in sample]
        if is_header is None or (not is_header and quoted[0] and below and not any(quoted[1:])):
            raise FileError(f"{where}: {shown} may be a header or data; {REMEDY}")
        if not is_header:
            return []
        if any(map(is_number, names)):
            note(f"{where}: took {shown} for a header; --no-header makes it data")
        second = [tidy(cell) for row in below[:1] for cell in row]
        if second and FirstRow(second, below[1:], self.reader).is_years():
            raise FileError(
                f"{path}, row {sample[1][0]}: {listed(second)!r} looks like a second header; keep "
                "one of the two rows, or say with --header that this one is data"
            )
        return names

    def table(self, rows: Iterable[Row]) -> Table:
        """That of those rows, without what stands above or beside its data."""
        rows = (row for row in rows if row[0] >= self.first and not self._is_remark(row[1]))
        lines, parts, last = [], [], ""
        while part := list(islice(rows, 20_000 // self.width + 1)):
            lines += [line for line, _ in part]
            parts.append(np.array(list(map(self._checked, part)), TEXT))
            last = "".join(_filled(part[-1][1])[:1])
        if _TOTAL.fullmatch(last):
            raise FileError(
                f"{self.path}, row {lines[-1]}: {last!r} marks a row of totals; delete it"
            )
        names, kept = [self._names[c] for c in self.kept if self._names], self.kept

        def text(column: int) -> Array:
            return np.concatenate([part[:, kept[column]] for part in parts])

        return Table(self.path, names, len(kept), np.array(lines), text, reader=self.reader)

    def _checked(self, row: Row) -> list[str]:
        (line, cells), width = row, self.width
        if len(cells) != width and (len(cells) < width or _length(cells) > width):
            column = min(len(cells), width)
            problem = f"the table has {width} columns, but this row has {_length(cells)}"
        elif filled := [column for column in self.blank if cells[column].strip()]:
            column, problem = filled[0], "this cell has a value, but those above it are empty"
        else:
            return cells[:width]
        raise FileError(f"{self.path}, row {line}, column {column} (counting from 0): {problem}")


def _filled(cells: Iterable[str]) -> list[str]:
    return [text for text in map(tidy, cells) if text]


def _length(cells: Sequence[str]) -> int:
    """How many cells there are, without the empty ones at the end."""
    return next((i + 1 for i in reversed(range(len(cells))) if cells[i].strip()), 0)
