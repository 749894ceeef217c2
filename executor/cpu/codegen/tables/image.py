"""Lays out lists, dataclasses and bytes as the words that translated functions read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from .....framework.types.dtypes import INT64, Array
from ..llvm import bytes_constant


@dataclass(frozen=True)
class Symbol:
    """The address of a function, which only a linker will know."""

    name: str


class Image:
    """All that `root` leads to, in one run of words. What is there twice is laid out once."""

    def __init__(self, root: object) -> None:
        self._words: list[Any] = []
        self._inner: list[int] = []  # the words that hold the position of another word
        self._positions: dict[object, int] = {}
        self._root = self._add(root)

    def _add(self, value: Any) -> int:
        is_list = isinstance(value, list)
        words = list(value) if is_list else [getattr(value, x.name) for x in fields(value)]
        inner = [at for at, x in enumerate(words) if not isinstance(x, int | bytes | Symbol | None)]
        for at in inner:
            words[at] = self._positions.get(id(words[at])) or self._add(words[at])
        if (key := (is_list, *inner, None, *words)) not in self._positions:
            self._words.append(len(words))
            self._positions[key] = start = len(self._words)
            self._inner += [start + at for at in inner]
            self._words += [x or 0 for x in words]
        return self._positions.setdefault(id(value), self._positions[key])

    def in_memory(self) -> tuple[Array, int]:
        """The words, and the root's address in those. They must hold no symbol and no bytes."""
        words = np.array(self._words, INT64)
        words[self._inner] = words.ctypes.data + 8 * words[self._inner]
        return words, words.ctypes.data + 8 * self._root

    def as_constants(self, name: str) -> tuple[Sequence[str], str]:
        """LLVM's definitions, and its expression for the root's address."""
        texts: dict[bytes, str] = {}

        def address(symbol: str, words: int = 0) -> str:
            return f"ptrtoint (ptr getelementptr (i64, ptr @{symbol}, i64 {words}) to i64)"

        def spelt(word: Any) -> str:
            if isinstance(word, bytes):
                return address(texts.setdefault(word, f"{name}.{len(texts)}"))
            return address(word.name) if isinstance(word, Symbol) else str(int(word))

        words = list(map(spelt, self._words))
        for at in self._inner:
            words[at] = address(name, self._words[at])
        table = f"@{name} = private constant [{len(words)} x i64] [i64 {', i64 '.join(words)}]"
        blobs = [bytes_constant(symbol, text + b"\0") for text, symbol in texts.items()]
        return [table, *blobs], address(name, self._root)
