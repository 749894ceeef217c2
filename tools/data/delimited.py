"""Reading CSV and its kin: finding the delimiter, and splitting the lines."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ...framework.errors import FileError
from .cells import TEXT, Numbers, is_number
from .layout import SAMPLED_ROWS, Layout, Row
from .table import EXACT_BELOW, Table


def read_table(path: Path, text: str, header: bool | None = None) -> Table:
    """`header` says whether the first row after any titles is one. By default its cells tell."""
    lines = text.split("\n")
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):  # Excel's own hint
        lines[0] = ""
    delimiter = declared[1] if declared else _delimiter(lines)
    start = next((at for at, x in enumerate(lines) if x.strip()[:2].strip() not in ("", "#")), 0)
    rows = partial(_rows, path, lines[start:], delimiter, start)  # The comments above are no CSV.
    sample = list(islice(rows(), 10 * SAMPLED_ROWS))
    reader = Numbers((cell for _, cells in sample for cell in cells), delimiter)
    layout = Layout(path, sample, reader, header, lines)
    whole = cache(lambda: layout.table(rows()))
    with suppress(ValueError, TypeError):
        if len(sample) == 10 * SAMPLED_ROWS and not any(x.count('"') % 2 for x in lines):
            return replace(_at_once(layout, lines), text=lambda c: whole().text(c))
    return whole()


def _at_once(layout: Layout, lines: Sequence[str]) -> Table:
    """NumPy parses a long table's columns of plain numbers. It raises at any other cell there."""
    reader, delimiter = layout.reader, layout.reader.delimiter
    taken = [at for at in range(layout.first - 1, len(lines)) if lines[at]]
    is_mixed = len(reader.marks) > 1 or any(lines[at].startswith("#") for at in taken)
    head = np.array([cells[: layout.width] for _, cells in layout.sample], TEXT).T
    plain = enumerate(map(reader.parse_plain, head))
    others = {c for c, values in plain if values is None or np.isnan(values).any()}
    if layout.blank or len(others) == layout.width or is_mixed:
        raise ValueError
    swapped = str.maketrans(",.", ".?") if reader.marks == {","} else {}
    values = np.loadtxt(
        (lines[at].translate(swapped) if swapped else lines[at] for at in taken),
        delimiter=None if delimiter == " " else delimiter,
        comments=None,
        quotechar='"',
        converters=dict.fromkeys(others, lambda _: 0),
    ).reshape(len(taken), layout.width)
    exact = np.maximum(-values.min(0), values.max(0)) < EXACT_BELOW
    parsed = {at: values[:, c] for at, c in enumerate(layout.kept) if exact[c] and c not in others}
    last = layout.table(_rows(layout.path, lines[taken[-1] :], delimiter, taken[-1]))
    return replace(last, lines=np.add(taken, 1), parsed=parsed)


def _rows(path: Path, lines: Sequence[str], delimiter: str, skipped: int = 0) -> Iterator[Row]:
    """The rows that are not blank. `skipped` lines of the file come before these."""
    ended = (f"{text.strip() if delimiter == ' ' else text}\n" for text in lines)
    fed = chain(ended, [""])  # Only an open quote makes a cell of that line.
    reader, line = csv.reader(fed, delimiter=delimiter, skipinitialspace=True), skipped + 1
    try:
        for cells in reader:
            if cells and reader.line_num > len(lines):
                raise csv.Error("a cell runs on to the end of the file")
            if any(map(str.strip, cells)):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise FileError(f"{path}, row {line}: {error}; is a quote left open?") from None


def _delimiter(lines: Sequence[str]) -> str:
    """The one that splits most rows. A comma comes late, since it may be a decimal mark."""
    sample = list(islice((x for x in lines if x.strip() and x[0] != "#"), SAMPLED_ROWS))
    sample = sample if len(sample) > 1 else list(islice(filter(str.strip, lines), SAMPLED_ROWS))
    for delimiter in "\t;|, ":
        with suppress(csv.Error):
            rows = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
            rows = rows[len(rows) // 2 :]
            split = [cells for cells in rows if len(cells) > 1 and any(map(is_number, cells))]
            if 2 * len(split) > len(rows):
                return delimiter
    return max([*",\t;|", '" "'], key="".join(sample).count).strip('"')
