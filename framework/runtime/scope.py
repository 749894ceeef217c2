"""Scopes: where the values of state live."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np
import numpy.typing as npt

from ..block import Block
from ..errors import FeedError, NotFoundError, ProgramError, suggest
from ..hints import habits
from ..hints.calls import checks_calls
from ..hints.public import shows
from ..types.dims import evaluate_shape, format_shape
from ..types.dtypes import Array, cast_without_loss
from ..variable import State, Variable
from .allocation import aligned_empty
from .interpreter import Run
from .random import initializer_key, mix

if TYPE_CHECKING:
    from ..io.stored import StoredArray
    from ..program import Program

_READ_TOGETHER = (
    "Run the parallel program; or og.save it on every rank, and load that file in one process"
)
_ON_RANK_0 = (
    "It is whole only on rank 0: after a fit, a Checkpoint, or an og.save of the data-parallel "
    "program on every rank"
)


@dataclass(slots=True)
class Replica:
    """A value's copy on a device."""

    device: object
    array: Any
    address: int
    read_into: Callable[[Array], None]
    ahead: bool = False  # a run has changed it, so the host's array is out of date
    behind: bool = True  # the host's array has changed


def share_name(name: str) -> str:
    """Under which a rank holds its share of a state."""
    return f"{name}@SHARE"


class Shared(Protocol):
    """How the ranks of a job hold one state between them."""

    @property
    def are_read_together(self) -> bool: ...

    def whole(self, scope: Scope, state: State) -> Array: ...


@checks_calls
@shows("step", "keys", "update")
@habits.explains("a scope", habits.SCOPE)
class Scope:
    """The values of parameters and other state, by name. Reading and writing both copy."""

    def __init__(self) -> None:
        self.step_storage: Array = np.zeros((), np.int64)  # compiled plans count in place
        self._declared: dict[str, State] = {}
        self._arrays: dict[str, Array] = {}
        # Values of which the scope has no copy yet: those in a file, and initializers' arrays.
        self._stored: dict[str, Callable[[State], Array] | Array] = {}
        # What plans have computed from the values, for as long as one of them uses it.
        self.prepared: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
        self.preparing = threading.Lock()
        self.replicas: dict[str, Replica] = {}  # A device's plans make them.
        self._vacated: Counter[str] = Counter()  # how many values were renamed away from a name
        self.shares: dict[str, Shared] = {}  # for the state that the ranks of a job divide
        self.released: set[str] = set()  # that of it which is not whole here too
        self.unshared: set[str] = set()  # what was set here since the ranks last agreed on it
        self.version = 0  # It grows whenever a value changes.
        self._changes: dict[frozenset[str], int] = {}  # the version of each group's last change
        self._users: weakref.WeakSet[Program] = weakref.WeakSet()

    @property
    def step(self) -> int:
        """How many runs have updated this state."""
        return int(self.step_storage)

    @step.setter
    def step(self, value: int) -> None:
        self.step_storage[...] = value

    def note_change(self, names: frozenset[str]) -> None:
        """Whoever writes `storage` must call this. A plan's updates are one group, for speed."""
        self._changes[names] = self.version + 1
        self.version += 1

    def changed_since(self, version: int) -> frozenset[str]:
        changes = self._changes.copy().items()  # Another thread may be adding one.
        return frozenset().union(*(group for group, at in changes if at > version))

    def declare(self, state: State) -> None:
        """Tie a name to its type, and check a value that was set before that was known."""
        name = state.name
        self._users.add(state.program)
        if name not in self._declared:
            if name in self._arrays:
                given = _fit(state, self._arrays[name])
                del self._arrays[name]
                self._store(state, given)
            self._declared[name] = state
        elif self._declared[name].type != state.type:
            raise FeedError(f"the scope holds {self._declared[name]}, but the program has {state}")

    def rename(self, old: str, new: str) -> None:
        if old in self._declared:
            self._declared[new] = self._declared.pop(old)
        held: dict[str, Any] = self._arrays if old in self._arrays else self._stored
        if old in held:
            held[new] = held.pop(old)
            self._vacated[old] += 1
            self._drop_plans(old)
            self.note_change(frozenset([new]))
        if old in self.replicas:
            self.replicas[new] = self.replicas.pop(old)
        for names in (x for x in (self.released, self.unshared) if old in x):
            names.symmetric_difference_update([old, new])
        if old in self.shares:
            self.shares[new] = self.shares.pop(old)
            self._vacated[old] += new in self.released
            if share_name(old) in self._declared:
                self.rename(share_name(old), share_name(new))
                self._declared[share_name(new)]._name = share_name(new)

    def __copy__(self) -> NoReturn:
        raise ProgramError("a scope cannot be copied that way; dict(scope) copies its values")

    def __contains__(self, key: object) -> bool:
        name = key.name if isinstance(key, Variable) else key
        return name in self._declared or name in self._arrays

    def __iter__(self) -> Iterator[str]:
        aside = {name for name, x in self._declared.items() if x.is_set_aside}
        return iter([name for name in {**self._declared, **self._arrays} if name not in aside])

    def keys(self) -> list[str]:
        return list(self)

    def __getitem__(self, key: str | Variable) -> Array:
        name = key.name if isinstance(key, Variable) else key
        if name in self._declared:
            return self.read(self._declared[name]).copy()
        if name in self._arrays:
            return self._arrays[name].copy()
        return self.storage(self._sibling(name)).copy()

    def __setitem__(self, key: str | Variable, value: npt.ArrayLike) -> None:
        self.update({key: value})

    def update(self, values: Mapping[Any, npt.ArrayLike]) -> None:
        """Set several values: all of them or, if one does not fit, none."""
        fitted = {}
        for key, value in values.items():
            name = key.name if isinstance(key, Variable) else key
            if name in self._declared:
                fitted[name] = _fit(self._declared[name], value)
            elif not self._declared:  # No program has used this scope. The first will check.
                fitted[name] = given_array(value, "value", name).copy()
            else:
                self.declare(self._sibling(name))
                fitted[name] = _fit(self._declared[name], value)
        for name, array in fitted.items():
            if name in self._declared:
                self._store(self._declared[name], array)
            else:
                self._arrays[name] = array

    def leave_in_file(self, state: State, value: Callable[[State], Array]) -> None:
        """Set a state that has no value yet to one that is read when it is first needed."""
        self.declare(state)
        self._stored[state.name] = value
        self.released.discard(state.name)
        self.unshared.add(state.name)

    def update_from_file(self, values: Mapping[str, StoredArray | Array]) -> None:
        """Like `update`, for declared state. What has no memory yet stays in its file."""

        def read(state: State, value: StoredArray | Array) -> Array:
            return _fit(state, value(state) if callable(value) else value)

        pairs = [(self._declared[name], value) for name, value in values.items()]
        for state, value in pairs:
            if not callable(value) or value.type != state.type:
                read(state, value)
        for state, value in pairs:
            if callable(value) and state.name not in self._arrays:
                is_same = value.type == state.type
                self.leave_in_file(state, value if is_same else partial(_converted, value))
                self.note_change(frozenset([state.name]))
            else:
                self._store(state, read(state, value))

    def read(self, state: State) -> Array:
        """Like `peek`. State that the ranks of a job divide is joined, so all must call this."""
        shares = self.shares.get(state.name)
        return (
            shares.whole(self, state) if shares and shares.are_read_together else self.peek(state)
        )

    def copy_from(self, other: Scope, state: State) -> None:
        """Take the value that a state has in another scope. One that is in a file stays there."""
        self.declare(state)
        if callable(stored := other._stored.get(state.name)) and state.name not in other.shares:
            self.leave_in_file(state, stored)
        else:
            self[state] = other.read(other._declared.get(state.name, state))

    def peek(self, state: State) -> Array:
        """The value, only to be read. The scope gets no copy of a file's or an initializer's."""
        self.declare(state)
        is_first = state.name not in self._arrays and state.name not in self.released
        if is_first and isinstance(state.initializer, np.ndarray):
            self._stored.setdefault(state.name, state.initializer)
        if (stored := self._stored.get(state.name)) is None:
            return self.storage(state)
        return stored(state) if callable(stored) else stored

    def lends(self, state: State) -> bool:
        """Whether `peek` needs no memory that lasts."""
        return state.name in self._stored or isinstance(state.initializer, np.ndarray)

    def storage(self, state: State) -> Array:
        """The host's array itself, up to date. It never moves, so plans keep its address."""
        self.declare(state)
        if state.name in self.released:
            raise ProgramError(
                f"{state} is kept in shares by the ranks. "
                + (_READ_TOGETHER if self.shares[state.name].are_read_together else _ON_RANK_0)
            )
        if (stored := self._stored.get(state.name)) is not None:
            own = stored(state) if callable(stored) else _aligned_copy(state, stored)
            self._arrays.setdefault(state.name, own)
            self._stored.pop(state.name, None)
        if state.name not in self._arrays:  # Of threads that meet here, the first to finish wins.
            first = _aligned_copy(state, _initial_value(state, self._vacated[state.name]))
            self._arrays.setdefault(state.name, first)
        if (replica := self.replicas.get(state.name)) and replica.ahead:
            replica.read_into(self._arrays[state.name])
            replica.ahead = False
            self.note_change(frozenset([state.name]))
        return self._arrays[state.name]

    def held_for_clones(self, program: Program) -> list[State]:
        """The state with a value here that only a clone of `program` has: another optimizer's."""
        return [
            x
            for name, x in self._declared.items()
            if x.program.family is program.family and not (x.program.is_part or x.is_set_aside)
            if name not in program.global_block().vars
            if name in self._arrays or name in self._stored or name in self.released
        ]

    def bytes_to_initialize(self, states: Iterable[State]) -> int:
        return sum(x.type.count_bytes({}) for x in states if x.name not in self._arrays)

    def release(self, state: State) -> None:
        """Free a value until it is set again."""
        self.released.add(state.name)
        self.forget(state)

    def forget(self, state: State) -> None:
        """Free a value, so that its next use runs the initializer."""
        self.replicas.pop(state.name, None)
        stored = self._stored.pop(state.name, None)
        if self._arrays.pop(state.name, stored) is not None:
            self._drop_plans(state.name)

    def drop(self, state: State) -> None:
        """Free a value, and its name for another type."""
        self.forget(state)
        self._declared.pop(state.name, None)

    def _drop_plans(self, name: str) -> None:
        """Those that may have the address of the value that was under `name`, in any program."""
        self.note_change(frozenset([name]))
        for program in {relative for user in self._users for relative in user.family}:
            program.plans = {k: x for k, x in program.plans.items() if name not in x.state_names}

    def recall(self, states: Iterable[State], to_change: bool) -> None:
        """Bring back what devices have changed, before the host uses the arrays in place."""
        for state in states:
            if replica := self.replicas.get(state.name):
                self.storage(state)
                replica.behind |= to_change

    def _store(self, state: State, value: Array) -> None:
        if state.name in self._arrays:
            self._arrays[state.name][...] = value
        else:
            self._arrays[state.name] = _aligned_copy(state, value)
        self._stored.pop(state.name, None)
        self.released.discard(state.name)
        self.unshared.add(state.name)
        self.note_change(frozenset([state.name]))
        if replica := self.replicas.get(state.name):
            replica.ahead, replica.behind = False, True

    def _sibling(self, name: str) -> State:
        """State that no run has read yet, of a program that has used this scope."""
        for block in dict.fromkeys(state.block for state in self._declared.values()):
            if isinstance(state := block.vars.get(name), State):
                return state
            if state is not None:
                raise NotFoundError(f"{state} is no state, so it has a value only in Executor.run")
        raise NotFoundError(f"the scope has no state named {name!r}{suggest(name, self)}")


def _converted(stored: StoredArray, state: State) -> Array:
    return _aligned_copy(state, _fit(state, stored(state)))


def _aligned_copy(state: State, value: Array) -> Array:
    array = aligned_empty(evaluate_shape(state.shape, {}), state.dtype, state)
    array[...] = value
    return array


def given_array(value: npt.ArrayLike, what: str, target: object) -> Array:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FeedError(f"the {what} for {target} is no array: {error}") from None


def _fit(state: State, value: npt.ArrayLike) -> Array:
    array = given_array(value, "value", state.name)
    if array.shape != state.shape:
        raise FeedError(f"{state} cannot take a value of shape {format_shape(array.shape)}")
    converted = cast_without_loss(array, state.dtype)
    if converted is None:
        raise FeedError(f"{state} cannot take these {array.dtype} values without changing them")
    return converted


def _initial_value(state: State, earlier: int) -> Array:
    """The first value. It differs from those of the `earlier` states that had the same name."""
    if isinstance(state.initializer, Block):
        key = initializer_key(state.program.seed, state.name)
        return Run(mix(key, earlier) if earlier else key).call(state.initializer, [])[0]
    if state.initializer is None:
        raise ProgramError(
            f"{state} has no value: it was initialized from an array, which only a .opg file "
            f"keeps; load that, or set program.scope[{state.name!r}]"
        )
    return state.initializer(state) if callable(state.initializer) else state.initializer
