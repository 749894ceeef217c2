"""`@og.function`: a Python function of arrays, traced into a program for each signature."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ..framework import Parameter, Program, State, Variable
from ..framework.context import current_block
from ..framework.declare import data
from ..framework.errors import ArgumentError, FeedError, ProgramError
from ..framework.hints.calls import checked
from ..framework.program import program_guard
from ..framework.runtime.scope import given_array
from ..framework.types.dtypes import FLOAT32, FLOAT64, is_float
from ..ops.control.trees import leaves, tree_like
from ..ops.operands import as_variable
from ..ops.tensor.creation import as_array
from .executor import Executor


class _Traced(Program):
    """It may use the state of one other program, such as that of layers which were made outside."""

    def _counterpart(self, x: Variable) -> Variable:
        if not isinstance(x, State) or x.program is self:
            return super()._counterpart(x)
        if (found := self.global_block().counterpart(x)) is not None:
            return found
        if self.scope is not x.program.scope and self.states():
            raise ProgramError(
                f"a function keeps all its state in one program, but {x} is of another than "
                f"{self.states()[0]}; make all its layers outside it, under one program_guard"
            )
        self.scope, found = x.program.scope, copy.copy(x.block.resolve(x))
        found.block = self.global_block()
        found.block.declare(found)
        self.borrowed.add(found)
        return found

    @functools.cached_property
    def borrowed(self) -> set[Variable]:
        return set()

    def _way_in(self, x: Variable) -> str:
        return "pass it to the function as an argument"

    def own_states(self) -> list[State]:
        return [x for x in self.states() if x not in self.borrowed]

    def continue_from(self, earlier: _Traced) -> None:
        """Take over the state that the trace for another signature made, as an optimizer's is."""
        own, theirs = self.own_states(), earlier.own_states()
        if not own:
            return
        is_alike = self.scope is earlier.scope and _roles(own) == _roles(theirs)
        if not is_alike or any(isinstance(x, Parameter) for x in own):
            raise ProgramError(
                f"the function makes {own[0]} anew for these arguments, and would lose what it has "
                "learnt; make its layers outside it, and give each optimizer a function of its own"
            )
        for x, y in zip(own, theirs, strict=True):
            self.scope.rename(x.name, y.name)
            self.global_block().relabel(x, y.name)


def _roles(states: list[State]) -> list[Hashable]:
    """Each one's type and name, less the number that its optimizer got."""
    return [(re.sub(r"_\d+\.", ".", x.name, count=1), x.type) for x in states]


class _Trace(NamedTuple):
    program: _Traced
    names: list[str]  # of its inputs
    fetches: list[Variable]
    results: Any  # what the function gave, for its structure


def _parted(value: Any, arrays: list[Any]) -> Hashable:
    """The signature of `value`. The arrays in it are added to `arrays`.

    Python's floats and lists of its numbers stay as they are, since they have no dtype yet.
    """
    if (kind := type(value)) is np.ndarray or _is_array(value):
        array = given_array(value, "argument", "the function")
        is_untyped = kind is float or (
            kind is list and not any(isinstance(x, np.generic) for x in leaves(value))
        )
        arrays.append(value if is_untyped else array)
        return is_untyped, array.shape, array.dtype
    if isinstance(value, tuple | list):
        return kind, *[_parted(item, arrays) for item in value]
    if isinstance(value, dict):
        return dict, *[(key, _parted(item, arrays)) for key, item in value.items()]
    return kind, value


def _is_array(value: Any) -> bool:
    if isinstance(value, list):
        rows = (x for x in value if not isinstance(x, int | float | np.number | np.bool_))
        return bool(value) and all(type(x) is list and _is_array(x) for x in rows)
    if isinstance(value, np.generic):
        return is_float(value.dtype)
    return isinstance(value, float) or hasattr(type(value), "__array__")


def _filled(value: Any, variable_for: Callable[[Any], Variable]) -> Any:
    """`value`, with a variable in place of each array."""
    if isinstance(value, dict):
        return {key: _filled(item, variable_for) for key, item in value.items()}
    if isinstance(value, tuple | list) and not _is_array(value):
        items = [_filled(item, variable_for) for item in value]
        return getattr(value, "_make", type(value))(items)
    return variable_for(value) if _is_array(value) else value


def _trace(fn: Callable[..., Any], arguments: Any, arrays: list[Any], seed: int) -> _Trace:
    """Python's floats, and those that the function makes, follow the widest that it is given."""
    typed = [x.dtype for x in arrays if isinstance(x, np.ndarray)]
    floats = {dtype for dtype in typed if is_float(dtype)}
    is_wide = FLOAT64 in floats or (not floats and len(typed) < len(arrays))
    with program_guard(program := _Traced(seed, FLOAT64 if is_wide else FLOAT32)):
        given = map(as_array, arrays)
        inputs = [data(f"argument_{at}", x.shape, x.dtype) for at, x in enumerate(given)]
        unused = iter(inputs)
        args, kwargs = _filled(arguments, lambda _: next(unused))
        results = fn(*args, **kwargs)
        fetches = [program.var(as_variable(x)) for x in leaves(results)]
    return _Trace(program, [x.name for x in inputs], fetches, results)


@checked
def function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator: `fn` gets variables, and its caller passes and gets arrays.

    It is traced once for each signature: the shapes and dtypes of the arrays, and the values of
    all other arguments. Floats and lists of numbers count as arrays; integers and strings do not.
    """
    if not callable(fn):
        raise ArgumentError(f"function decorates a function, not {fn!r}")
    traces, executor, seed = dict[Hashable, _Trace](), Executor(), current_block().program.seed
    runs = 0  # All signatures share one count, so that no call repeats another's draws.

    def inline(arguments: Any) -> Any:
        """Add the function to the program that is being built."""
        args, kwargs = _filled(arguments, as_variable)
        return fn(*args, **kwargs)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal runs
        if isinstance(current_block().program, _Traced):
            return inline((args, kwargs))
        try:
            arrays: list[Any] = []
            signature = _parted(args, arrays), _parted(kwargs, arrays) if kwargs else ()
            trace = traces.get(signature)
        except (TypeError, FeedError, ProgramError) as error:
            if any(isinstance(x, Variable) for x in leaves((args, kwargs))):
                return inline((args, kwargs))
            if isinstance(error, FeedError):
                raise
            raise ArgumentError(f"an argument is neither an array nor hashable: {error}") from None
        if trace is None:
            trace = _trace(fn, (args, kwargs), arrays, seed)
            if earlier := [x.program for x in traces.values() if x.program.own_states()]:
                trace.program.continue_from(earlier[0])
            traces[signature] = trace
        trace.program.runs, runs = runs, runs + 1
        feed = dict(zip(trace.names, arrays, strict=True))
        found = executor.run(trace.program, feed, trace.fetches)
        return found[0] if isinstance(trace.results, Variable) else tree_like(trace.results, found)

    return call
