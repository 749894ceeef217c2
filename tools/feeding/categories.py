"""Columns of words, whose values are positions in a list of categories."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal

import numpy as np

from ...framework.errors import FeedError, suggest
from ...framework.types.dtypes import Array
from ..data.cells import GAP, MISSING, Numbers, is_number
from ..data.table import Table
from ..terminal import listed, note

FEW = 20  # More categories than this, most of which occur only once, are none.


class Subfolders(Table):
    """The class of each image. Its name stands as it is, even if that is `NA`."""


def _word(cell: str) -> str:
    is_whole = re.fullmatch(r"-?[0-9]{1,18}\.[0-9]+(e\+[01][0-9])?", cell := cell.strip())
    if is_whole and (value := Decimal(cell)) == int(value):
        return str(int(value))
    return unicodedata.normalize("NFC", cell)


def _key(word: str) -> str:
    """What its spellings share. In a symbol such as `Aa` or `mM`, the case matters."""
    key = unicodedata.normalize("NFKC", word).casefold()
    return key if len(key) > 2 or key == "no" else word


def _value(word: str) -> float | None:
    try:
        return Numbers([], ",").parse(word)
    except ValueError:
        return None


def holds_words(table: Table, column: int) -> bool:
    """Whether most of its filled cells are no numbers."""
    with suppress(FeedError):
        table.numbers(column)
        return False
    return bool(np.nanmean(table.each(column, is_number, MISSING)) < 0.5)


def categories_in(table: Table, column: int, is_label: bool) -> tuple[str, ...]:
    """Sorted, and by their values if all are numbers. Of `Yes` and `YES`, the commoner stays."""
    cells = [cell for cell, _ in Counter(table.text(column).tolist()).most_common()]
    words = sorted(cells if isinstance(table, Subfolders) else _distinct(table, column, cells))
    values = [value for value in map(_value, words) if value is not None]
    if len(words) > max(FEW, len(table.lines) * (0.9 if is_label else 0.5)):
        raise FeedError(
            f"{table.path}, {table.label(column)}: {len(table.lines):,} rows have {len(words):,} "
            f"different values, such as {words[0][:40]!r}, so those are no categories; "
            + ("predict a quantity with --regress" if is_label else "choose the other columns")
        )
    if len(values) < len(words):
        return tuple(words)
    return tuple(word for _, word in sorted(zip(values, words, strict=True)))


def _distinct(table: Table, column: int, cells: Sequence[str]) -> Iterable[str]:
    first: dict[str, str] = {}
    for word in dict.fromkeys(x for x in map(_word, cells) if not GAP.fullmatch(x)):
        if (kept := first.setdefault(_key(word), word)) != word:
            note(f"{table.path}, {table.label(column)}: took {word!r} for {kept!r}")
    return first.values()


def codes_of(table: Table, column: int, categories: Sequence[str]) -> Array:
    """With NaN for a gap. A category may be in another letter case, or `3` be written as `3e0`."""
    positions = {word: at for at, word in enumerate(categories)}

    def code(cell: str) -> int:
        if (word := cell) in positions or (word := _word(cell)) in positions:
            return positions[word]
        found = [at for at, known in enumerate(categories) if _key(known) == _key(word)]
        if not found and (value := _value(word)) is not None:
            found = [at for at, known in enumerate(categories) if _value(known) == value]
        if len(found) != 1:
            hint = suggest(word, categories) or f", which are {listed(categories)}"
            raise ValueError(f"{word[:40]!r} is none of the categories seen in training{hint}")
        return found[0]

    return table.each(column, code, re.compile("") if isinstance(table, Subfolders) else GAP)
