"""The base class of layers: how layers hold others, the names that follow, and freezing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from ...framework import Parameter, State, Variable
from ...framework.context import building, building_with, user_location
from ...framework.errors import ArgumentError, CallError, Error, NotFoundError, ProgramError
from ...framework.hints import habits
from ...framework.hints.calls import OUR_MODULES, Checked, call
from ...framework.op_functions import program_of, variables_in
from ...framework.types.dtypes import Array
from ..naming import is_taken, numbered, snake_case

_GENERATED = re.compile(r"(.*\.)?(parameter|state)_\d+")


class _NamesWhenBuilt(Checked):
    """Names a layer's state once its outermost `__init__` has run."""

    def __call__(cls, *args: Any, **kwargs: Any):
        _refuse_inputs(cls, args)
        try:
            layer = super().__call__(*args, **kwargs)
        except Error as error:
            if not (error.call or "").endswith("(...)"):  # The innermost layer is at fault.
                error.blame(cls.__name__, "...", user_location())
            raise
        layer._place = _Place(building.name_scope)
        layer._rename()
        return layer


def _refuse_inputs(cls: Checked, args: tuple[Any, ...]) -> None:
    """Refuse `ReLU(x)`. Of our layers, only a loss is made with a variable: its weight."""
    variables = [x for x in args if isinstance(x, Variable)]
    if not variables or not cls.__module__.startswith(OUR_MODULES):
        return
    if len(variables) > 1 or next(iter(cls.__signature__.parameters), "") != "weight":
        inputs = ", ".join(x.name for x in variables)
        raise CallError(f"make the layer, and then call it: {cls.__name__}(...)({inputs})")


class _Place:
    """A layer's position in its model, and the names that it has given to its state."""

    def __init__(self, scope: str) -> None:
        self.scope = scope  # the name scope that it was made in
        self.chosen: str | None = None  # the prefix that `named` asked for
        self.prefix = ""
        self.owner: Module | None = None
        self.given: set[str] = set()
        self.aliases: list[tuple[State, str]] = []  # its further paths to state that is shared
        self.is_set_aside = False  # It was replaced before it was ever called.

    def release(self, state: State) -> None:
        self.given.discard(state.name)
        state.named(state.block.unique_name("state"))
        if not state.block.reads(state):
            state.block.set_aside(state)

    def set_aliases(self, aliases: list[tuple[State, str]]) -> None:
        for state, name in self.aliases:
            state.aliases = tuple(alias for alias in state.aliases if alias != name)
        for state, name in aliases:
            state.aliases += (name,)
        self.aliases = aliases

    def may_name(self, state: State) -> bool:
        """A name that the user or another layer gave is left alone."""
        return state.name in self.given or bool(_GENERATED.fullmatch(state.name))


@habits.explains("a layer", habits.LAYER, settable=True)
class Module(metaclass=_NamesWhenBuilt):
    """A layer or a model. Make its parts in `__init__`, and build its ops in `forward`.

    Layers and state that are attributes, or in lists and dicts that are, get their path as their
    name: `blocks.0.attn.weight`. Each call builds new ops on the same weights.
    """

    _place: _Place
    _other_names: ClassVar[Mapping[str, str]] = {}  # what else a file may call an attribute
    training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ProgramError(f"{type(self).__name__} has no forward method; define one")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._place.is_set_aside:
            self._rename(bare=False)
        operands, prefix = (*args, *kwargs.values()), self._place.prefix
        try:
            with program_of(operands), building_with(name_scope=prefix or building.name_scope):
                return call(type(self).__name__, self.forward, args, kwargs)
        except Error as error:
            if error.call is None:
                described = ", ".join(map(repr, variables_in(operands)))
                error.blame(self.full_name or type(self).__name__, described, user_location())
            raise

    # The layers and state inside

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        return vars(self).items()

    def _members(self) -> Iterator[tuple[str, Module | State]]:
        return _members_in(self._attributes())

    def named_children(self) -> list[tuple[str, Module]]:
        return [(name, x) for name, x in self._members() if isinstance(x, Module)]

    def children(self) -> list[Module]:
        return list(dict.fromkeys(child for _, child in self.named_children()))

    def _walk(self, path: str, seen: set[Module | State]) -> Iterator[tuple[str, Module | State]]:
        seen.add(self)
        for name, member in self._members():
            if member not in seen:
                seen.add(member)
                yield path + name, member
                if isinstance(member, Module):
                    yield from member._walk(f"{path}{name}.", seen)

    def named_modules(self) -> list[tuple[str, Module]]:
        """This layer and all inside it, each once, with its path from here."""
        return [("", self), *((p, x) for p, x in self._walk("", set()) if isinstance(x, Module))]

    def modules(self) -> list[Module]:
        return [layer for _, layer in self.named_modules()]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """The parameters of this layer and of all inside it, each once, with its path from here."""
        return [(path, x) for path, x in self._walk("", set()) if isinstance(x, Parameter)]

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray) and isinstance(vars(self).get(name), State):
            raise ArgumentError(
                f"an array cannot replace the state {vars(self)[name]}; "
                f"set its value with layer.load_state_dict({{{name!r}: array}}, strict=False)"
            )
        before = dict.fromkeys(x for _, x in _members_in([(name, vars(self).get(name))]))
        super().__setattr__(name, value)
        kept = {member for _, member in self._members()} if before else set()
        replaced = [x for x in before if x not in kept]
        for member in replaced:
            self._let_go(member)
        if "_place" in vars(self) and (replaced or any(_members_in([(name, value)]))):
            self._rename()

    def _let_go(self, member: Module | State) -> None:
        """Free the names of what an attribute held. What no op reads leaves the program too.

        A tied weight or an old head would otherwise be initialized, saved, and missed when loading.
        It comes back if it is used again.
        """
        place = vars(self).get("_place") or _Place("")
        if isinstance(member, State):
            if place.may_name(member):
                place.release(member)
        elif "_place" in vars(member) and member._place.owner in (None, self):
            member._place.owner = None
            member._rename(bare=False)
            paths = member._paths("", {})
            states = {x: at for x, (_, at) in paths.items() if isinstance(x, State)}
            was_called = any(x.block.reads(x) for x in states)
            for state, at in () if was_called else states.items():
                at.release(state)
            for _, at in paths.values():  # Another layer may take any part of it.
                at.owner, at.is_set_aside = None, not was_called

    # Names

    @property
    def full_name(self) -> str:
        """What the names of this layer's state and ops start with. A whole model's is empty."""
        return self._place.prefix.removesuffix(".")

    def named(self, name: str) -> Self:
        """Put `name.` before the names of this model's state, and return the model."""
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a model's name is a string that is not empty, not {name!r}")
        if self._place.owner is not None:
            raise ProgramError(
                f"{self.full_name} is named by the layer that holds it; name that one"
            )
        paths = self._paths("", {})
        if not _is_free(f"{name}.", paths):
            raise ProgramError(f"the name {name!r} is taken by another model")
        self._place.chosen = f"{name}."
        self._rename()
        return self

    def _paths(self, path: str, found: _Paths) -> _Paths:
        """Add to `found` what this layer names. It becomes the owner of layers that have none."""
        found[self] = path, self._place
        for name, member in self._members():
            if member in found:
                continue
            if isinstance(member, State):
                if self._place.may_name(member):
                    found[member] = path + name, self._place
            elif "_place" in vars(member) and member._place.owner in (None, self):
                member._place.owner = self
                member._paths(f"{path}{name}.", found)
        return found

    def _rename(self, bare: bool = True) -> None:
        root = self
        while root._place.owner is not None:
            root = root._place.owner
        paths = root._paths("", {})
        prefix = root._root_prefix(paths, bare)
        moving: list[tuple[State, str, _Place]] = []
        for member, (path, place) in paths.items():
            if isinstance(member, Module):
                place.prefix, place.is_set_aside = prefix + path, False
                place.set_aliases([])
            elif member.name != prefix + path:
                moving.append((member, prefix + path, place))
        for state, name, place in moving:  # In two steps, since one may take another's old name.
            place.given.discard(state.name)
            state.named(f"{name}@MOVING")
        for state, name, place in moving:
            place.given.add(state.named(name).name)
        every_path = ((state, prefix + path) for path, state in root._all_paths("", ()))
        root._place.set_aliases([(state, name) for state, name in every_path if name != state.name])

    def _root_prefix(self, paths: _Paths, bare: bool) -> str:
        """The prefix of all names under this outermost layer.

        With `bare`, a model gets none if its paths are free as names. A single layer, or a second
        model with the same paths, gets a numbered one such as `linear_0.`.
        """
        place, is_model = self._place, bare and any(self.named_children())
        has_state = any(isinstance(member, State) for member in paths)
        if place.chosen is not None:
            return place.chosen
        if not has_state or (is_model and _is_free(place.scope, paths)):
            return place.scope
        kind = place.scope + snake_case(type(self).__name__)
        if place.prefix.startswith(kind) and _is_free(place.prefix, paths):
            return place.prefix
        return numbered(kind, lambda p: _is_free(p, paths), int(is_model))

    # Values

    def _states(self) -> dict[str, State]:
        states = {path: x for path, x in self._walk("", set()) if isinstance(x, State)}
        return {path: x for path, x in states.items() if x.persistent is not False}

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters and running statistics, by their paths from this layer."""
        return {path: x.program.scope[x] for path, x in self._states().items()}

    def load_state_dict(self, values: Mapping[str, npt.ArrayLike], strict: bool = True) -> None:
        """Set state by its paths from this layer: all of it or, if a value does not fit, none.

        With `strict`, the paths must be exactly those of `state_dict`, but for further paths to
        state that is shared.
        """
        if not isinstance(values, Mapping):
            raise ArgumentError(
                f"load_state_dict takes arrays by name, not a {type(values).__name__}; "
                "og.load_state(program, path) reads a file"
            )
        states, known = self._states(), dict(self._all_paths("", ()))
        given = {known[path]: value for path, value in values.items() if path in known}
        missing = [path for path, state in states.items() if state not in given]
        extra = [path for path in values if path not in known]
        if strict and (missing or extra):
            raise NotFoundError(
                f"the values do not fit {type(self).__name__}: missing {missing}, extra {extra}"
            )
        if given:
            scope = next(iter(given)).program.scope
            scope.update({state.name: value for state, value in given.items()})

    def _all_paths(self, path: str, above: tuple[Module, ...]) -> Iterator[tuple[str, State]]:
        for name, member in self._members():
            if isinstance(member, State):
                yield path + name, member
            elif member not in above:
                yield from member._all_paths(f"{path}{name}.", (*above, self))
        for other, name in self._other_names.items():
            if isinstance(state := vars(self).get(name), State):
                yield path + other, state

    # Modes

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Whether a later `minimize` trains the parameters of this layer and of all inside it."""
        parameters = self.parameters()
        for parameter in () if requires_grad else parameters:
            parameter.check_freezable()
        for parameter in parameters:
            parameter.trainable = bool(requires_grad)
        return self

    def freeze(self) -> Self:
        """Keep a later `minimize` from training this layer. `eval` also stops its statistics."""
        return self.requires_grad_(False)

    def unfreeze(self) -> Self:
        return self.requires_grad_(True)

    def train(self, mode: bool = True) -> Self:
        """Whether later calls build dropout and batch norm as in training.

        Ops that exist stay as they are: to evaluate those, use `program.clone(for_test=True)`.
        """
        for layer in self.modules():
            layer.training = bool(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def __dir__(self) -> list[str]:
        names = super().__dir__()  # The class is asked first, since reading a weight may build ops.
        return [name for name in names if hasattr(type(self), name) or hasattr(self, name)]

    def __deepcopy__(self, memo: object) -> Self:
        raise ProgramError(
            f"a {type(self).__name__} cannot be copied, since its weights belong to a program; "
            "make another one"
        )

    def __repr__(self) -> str:
        lines = [f"{name}: {x.type if isinstance(x, State) else x}" for name, x in self._members()]
        if not self.named_children():
            return f"{type(self).__name__}({', '.join(lines)})"
        body = "\n".join(lines).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"


_Paths = dict[Module | State, tuple[str, _Place]]


def _members_in(items: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Module | State]]:
    for key, value in items:
        if isinstance(value, (Module, State)):
            yield str(key), value
        elif isinstance(value, (list, tuple, dict)):
            inner = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{key}.{path}", member) for path, member in _members_in(inner))


def _is_free(prefix: str, paths: _Paths) -> bool:
    """Whether all that `paths` would name under `prefix` is unused, or in use by them."""
    states = {member: path for member, (path, _) in paths.items() if isinstance(member, State)}
    own = {state.name for state in states}
    return not any(
        prefix + path not in own and is_taken(state.program, prefix + path)
        for state, path in states.items()
    )
