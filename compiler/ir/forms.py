"""Tells when two kernels are alike but for their buffers, as those of equal layers are."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

from .index import Index
from .loops import CHUNK, Buffer, Kernel


def form_of(kernel: Kernel) -> tuple[Hashable, list[Buffer]]:
    """A key that kernels with the same code share, and its buffers in the order of that key."""
    words: list[Hashable] = []
    numbers: dict[int, int] = {id(CHUNK): 0}
    buffers: list[Buffer] = []

    def write(x: Any) -> None:
        if isinstance(x, tuple):
            words.append(("tuple", len(x)))
            for item in x:
                write(item)
        elif isinstance(x, Index):
            write((x.offset, *x.terms.items()))
        elif isinstance(x, dict):
            write(tuple(x.items()))
        elif isinstance(x, frozenset):  # of variables, which their loops have named before
            words.append(frozenset(numbers.get(id(var), var) for var in x))
        elif (names := _fields(type(x))) is None:
            words.append(repr(x) if isinstance(x, float) else x)  # The two zeros differ.
        elif id(x) in numbers:
            words.append(("again", numbers[id(x)]))
        else:
            numbers[id(x)] = len(numbers)
            buffers.extend([x] if isinstance(x, Buffer) else ())
            words.append(type(x))
            for name in names:
                write(getattr(x, name))

    write(kernel)
    return tuple(words), buffers


@functools.cache
def _fields(cls: type) -> list[str] | None:
    if not dataclasses.is_dataclass(cls):
        return None
    ignored = ("name", "array") if cls is Buffer else ("origins",)
    return [
        field.name for field in dataclasses.fields(cls) if field.init and field.name not in ignored
    ]
