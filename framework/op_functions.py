"""The decorators of the functions that build ops, such as `og.sum`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import ParamSpec, TypeVar

from .context import building, building_with, user_location
from .errors import Error
from .hints.calls import call
from .registry import register_function
from .variable import Variable

P = ParamSpec("P")
R = TypeVar("R")


def variables_in(values: Iterable[object]) -> Iterator[Variable]:
    for value in values:
        if isinstance(value, Variable):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from variables_in(value)


def program_of(values: Iterable[object]) -> AbstractContextManager[None]:
    """Outside any `program_guard`, build into the program of the first variable in `values`."""
    first = None if building.block else next(variables_in(values), None)
    return nullcontext() if first is None else building_with(block=first.program.global_block())


def builds_ops(function: Callable[P, R]) -> Callable[P, R]:
    """Decorator: build into the operands' program, and let errors name this call and its line."""

    @functools.wraps(function)
    def build(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            if building.block:
                return call(function.__name__, function, args, kwargs)
            with program_of((*args, *kwargs.values())):
                return call(function.__name__, function, args, kwargs)
        except Error as error:
            described = ", ".join(map(repr, variables_in((*args, *kwargs.values()))))
            error.blame(function.__name__, described, user_location())
            raise

    return build


def op_function(function: Callable[P, R]) -> Callable[P, R]:
    """Decorator for the public function of an op: `builds_ops`, and an entry in the registry."""
    build = builds_ops(function)
    register_function(build)
    return build
