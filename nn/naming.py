"""Choosing names that no variable of a program, or of a clone of it, has yet."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable

from ..framework.program import Program


def snake_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", class_name).lower()


def is_taken(program: Program, name: str) -> bool:
    return any(name in relative.global_block().vars for relative in program.family)


def numbered(program: Program, kind: str, is_free: Callable[[str], bool], first: int = 0) -> str:
    """The first free prefix `kind_N.`. Bisection keeps a model of many layers quick to build."""
    limit = first + sum(len(relative.global_block().vars) for relative in program.family)
    found = bisect_left(range(limit), True, first, key=lambda n: is_free(f"{kind}_{n}."))
    return f"{kind}_{found}."
