"""Text as people save it: its encoding, and the ways in which a cell spells a number."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from ...framework.types.dtypes import Array

TEXT = np.dtypes.StringDType()
GAP = re.compile(r"|na|#?n/a|nan|null|<na>|\?", re.IGNORECASE)  # and among numbers also these:
MISSING = re.compile(rf"{GAP.pattern}|n\.a\.?|none|missing|-+|\.+|#[a-z/0]+[!?]", re.IGNORECASE)
GAPS_REMEDY = "; say what to do with gaps: --missing mean, zero, drop or keep"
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
        self.delimiter, self._shown = delimiter, set[str]()
        for cell in (tidy(cell) for cell in sample if "." in cell or "," in cell):
            if _EITHER.fullmatch(cell):
                continue
            if found := _DECIMAL.fullmatch(cell):
                self._shown.add(found[1])
            elif (found := _GROUPED.fullmatch(cell)) and found[3]:
                self._shown.add(found[3])
        self.marks = self._shown or {"," if delimiter == ";" else "."}

    def parse(self, cell: str) -> float:
        """The number in a cell. A ValueError says what is wrong with any other."""
        text = tidy(cell)
        if text.lower() in TRUTHS:
            return TRUTHS[text.lower()]
        if (found := _EITHER.fullmatch(text)) and self.marks != {found[1]}:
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

    def parse_plain(self, cells: Array) -> Array | None:
        """Many cells at once, with NaN for a gap, or None if one of them needs a closer look."""
        for mark in "_" if self.marks == {"."} else "_.":
            if (np.strings.find(cells, mark) >= 0).any():
                return None
        cells = np.strings.replace(cells, ",", ".") if self.marks == {","} else cells.copy()
        cells[(cells == "") | (cells == "NA")] = "nan"
        with suppress(ValueError), np.errstate(over="ignore"):
            return cells.astype(np.float64)
