"""Which members of a public class are for users. The rest serves the folders above it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

C = TypeVar("C", bound=type)


def shows(*members: str) -> Callable[[C], C]:
    """Class decorator: `dir`, and so completion, offers only `members` and those of the bases."""

    def decorate(cls: C) -> C:
        cls._shown = (*getattr(cls, "_shown", ()), *members)  # pyright: ignore[reportAttributeAccessIssue]
        cls.__dir__ = lambda self: [name for name in self._shown if hasattr(self, name)]  # pyright: ignore[reportAttributeAccessIssue]
        return cls

    return decorate
