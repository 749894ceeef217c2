"""Text as people save it: its encoding, and the ways in which a cell spells a number."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from ...framework.types.dtypes import Array

TRUTHS = {"true": 1.0, "false": 0.0}
_TYPOGRAPHY = str.maketrans("\u2212\xa0\u202f\u2019\uff0e\uff0d", "-  '.-", "\u200b\ufeff")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234: a thousand, or about one
_DECIMAL = re.compile(r"[-+]?\d*([.,])\d+(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([., '])\d{3}(?:\2\d{3})*)(?:(?!\2)([.,])(\d+))?")


def decode(content: bytes) -> str | None:
    """The text of a file, with plain line breaks, or None if it holds no text."""
    # JSON's rule tells UTF-8, -16 and -32 apart, with or without a BOM. Excel writes Windows-1252.
    for encoding in (json.detect_encoding(content), "cp1252", "latin-1"):
        with suppress(UnicodeDecodeError):
            text = content.decode(encoding).rstrip("\x1a\0")
            if re.search(r"[\0-\x08\x0e-\x1a]", text[:4096]):
                return None
            return re.sub(r"(?<!\r)\r++\n|\r", "\n", text) if "\r" in text else text
    return None


def tidy(cell: str) -> str:
    return (cell if cell.isascii() else cell.translate(_TYPOGRAPHY)).strip()


def is_number(cell: str) -> bool:
    try:
        Numbers([], ",").parse(cell)
    except ValueError:
        return bool(_EITHER.fullmatch(tidy(cell)))
    return True


class Numbers:
    """Reads cells. A sample of them shows whether the decimal mark is a point or a comma."""

    def __init__(self, sample: Iterable[str], delimiter: str) -> None:
        self._shown: set[str] = set()
        for cell in (tidy(cell) for cell in sample if "." in cell or "," in cell):
            if _EITHER.fullmatch(cell):
                continue
            if found := _DECIMAL.fullmatch(cell):
                self._shown.add(found[1])
            elif (found := _GROUPED.fullmatch(cell)) and found[3]:
                self._shown.add(found[3])
        self._marks = self._shown or {"," if delimiter == ";" else "."}

    def parse(self, cell: str) -> float:
        """The number in a cell. A ValueError says what is wrong with any other."""
        text = tidy(cell)
        if not text:
            raise ValueError("the cell is empty")
        if text.lower() in TRUTHS:
            return TRUTHS[text.lower()]
        if (found := _EITHER.fullmatch(text)) and self._marks != {found[1]}:
            if len(self._shown) != 1:
                raise ValueError(
                    f"{text!r} may have decimals or a thousands separator; write it as "
                    f"{text.replace(found[1], '')} or {text}0"
                )
            text = text.replace(found[1], "")
        elif _DECIMAL.fullmatch(text):
            text = text.replace(",", ".")
        elif found := _GROUPED.fullmatch(text):
            text = f"{found[1].replace(found[2], '')}.{found[4] or 0}"
        with suppress(ValueError):
            if "_" not in text and not math.isnan(value := float(text)):
                return value
        raise ValueError(f"{text[:40]!r} is no number")

    def with_points(self, texts: Sequence[str]) -> Sequence[str] | None:
        """The texts with decimal points, or None if a point in them may mean something else."""
        if self._marks == {"."}:
            return texts
        if "." in (joined := "\n".join(texts)):
            return None
        return joined.replace(",", ".").split("\n") if self._marks == {","} else texts

    def parse_plain(self, cells: Sequence[str]) -> Array | None:
        """Many cells at once, or None if one of them needs a closer look."""
        if (plain := self.with_points(cells)) is None or "_" in "".join(cells):
            return None
        try:
            values = np.fromiter(map(float, plain), np.float64, len(plain))
        except ValueError:
            return None
        return None if len(values) != len(cells) or np.isnan(values).any() else values
