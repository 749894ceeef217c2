"""Choosing names that no variable of a program, or of a clone of it, has yet."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Collection
from itertools import chain

from ..framework import Program


def snake_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", class_name).lower()


def _name_sets(program: Program) -> list[Collection[str]]:
    return [relative.global_block().vars for relative in program.family]


def is_taken(program: Program, name: str) -> bool:
    """The scope counts too, since it keeps the state of clones that are gone."""
    return name in program.scope or any(name in names for names in _name_sets(program))


def numbered(kind: str, is_free: Callable[[str], bool], first: int = 0) -> str:
    """The first free prefix `kind_N.`. Bisection keeps a model of many layers quick to build."""
    limit = first + 1
    while not is_free(f"{kind}_{limit}."):
        limit *= 2
    found = bisect_left(range(limit), True, first, key=lambda n: is_free(f"{kind}_{n}."))
    return f"{kind}_{found}."


def unused_prefix(program: Program, kind: str) -> str:
    """A prefix `kind_N.` that no name starts with."""
    names = chain(program.scope, *_name_sets(program))
    taken = {name[: name.find(".", len(kind)) + 1] for name in names if name.startswith(kind)}
    return numbered(kind, lambda prefix: prefix not in taken)
