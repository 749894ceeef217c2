"""Calls of the public API: keywords that have two names, and errors for calls that do not fit."""

from __future__ import annotations

import difflib
import functools
import inspect
from abc import ABCMeta
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from .errors import CallError

P = ParamSpec("P")
R = TypeVar("R")

OUR_MODULES = __name__.partition(".")[0] + "."

# Keywords that are taken for the first of these parameters that a function has.
SYNONYMS = {
    "input": ("x", "ids", "p", "weights"),
    "other": ("y",),
    "mat2": ("y",),
    "vec2": ("y",),
    "tensor": ("y", "x"),
    "size": ("shape",),
    "dims": ("perm", "reps"),
    "learning_rate": ("lr",),
}

# Keywords of PyTorch, Paddle and NumPy that are refused with ours as the remedy.
_COUNTERPARTS = {
    "dim": ("axis",),
    "dims": ("axis",),
    "dim0": ("axis0",),
    "dim1": ("axis1",),
    "dim2": ("axis2",),
    "axes": ("perm", "axis"),
    "ddof": ("correction",),
    "epsilon": ("eps",),
    "label": ("target",),
    "beta1": ("betas",),
    "beta2": ("betas",),
    "start_axis": ("start_dim",),
    "stop_axis": ("end_dim",),
    "grad_clip": ("clip_grad_norm",),
    "weight_attr": ("weight_initializer",),
    "bias_attr": ("bias_initializer",),
    "device": ("place",),
    "jit": ("compile",),
    "feed_dict": ("feed",),
    "fetch": ("fetch_list",),
    "fetches": ("fetch_list",),
    "filename": ("path",),
    "f": ("path",),
    "random_seed": ("seed",),
}

# Keywords of theirs that have no counterpart, and what to do instead.
_REMEDIES = {
    "name": 'name its result with .named("...")',
    "inplace": "a variable never changes, so use the result",
    "out": "a variable never changes, so use the result",
    "device": "the Executor's place decides where a program runs",
    "generator": "the Program's seed decides all draws",
    "requires_grad": "og.gradients takes any float variable, and og.create_parameter makes weights",
    "size_average": "use reduction",
    "reduce": "use reduction",
    "max_norm": "a lookup never changes its table, so rescale the rows that it gives",
    "params": "give them to minimize, as parameter_list",
    "parameters": "give them to minimize, as parameter_list",
    "persistable": "all state is saved",
    "map_location": "the Executor's place decides where a program runs",
    "return_numpy": "give it to the Executor",
    "max_epochs": "give epochs to fit",
}

# What to do where another framework's function of that name takes other positional arguments.
_MISCALLS = {
    "Variable": "og.data makes inputs, og.constant constants, and og.create_parameter weights",
    "amp": "it is no context manager, but gives a program to run",
    "cond": "its functions take no arguments, and use the variables around them",
    "load": "to load into a built program, use og.load_state(program, path)",
    "program_guard": "there is no startup program",
    "reshape": "a shape is one argument, a list",
    "transpose": "og.swapaxes exchanges two axes",
    "where": "og.nonzero gives the places where a condition holds",
}


def fit_keywords(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """`kwargs` by the names in `signature`, or an error if the arguments do not fit it."""
    parameters = signature.parameters.values()
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    usage = f"\n  it is called as {name}{inspect.Signature(bare)}"
    fitted: dict[str, Any] = {}
    for keyword, value in kwargs.items():
        ours = _first_of((keyword, *SYNONYMS.get(keyword, ())), known)
        if ours is None and not takes_any:
            raise CallError(f"{name} has no keyword {keyword!r}{_remedy(keyword, known)}{usage}")
        if ours in fitted:
            raise CallError(f"{name} got {ours!r} twice, by its two names{usage}")
        fitted[ours or keyword] = value
    try:
        signature.bind(*args, **fitted)
    except TypeError as error:
        remedy = f"; {_MISCALLS[name]}" if name in _MISCALLS else ""
        raise CallError(f"{name} cannot take these arguments: {error}{remedy}{usage}") from None
    return fitted


def _first_of(candidates: Sequence[str], known: Collection[str]) -> str | None:
    return next((candidate for candidate in candidates if candidate in known), None)


def _remedy(keyword: str, known: Collection[str]) -> str:
    meant = _first_of(_COUNTERPARTS.get(keyword, ()), known)
    if keyword in _REMEDIES and not meant:
        return f"; {_REMEDIES[keyword]}"
    meant = meant or _first_of(difflib.get_close_matches(keyword, known, 1), known)
    return f"; did you mean {meant!r}?" if meant else ""


def call(
    name: str, function: Callable[..., R], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> R:
    """`function(*args, **kwargs)`, through `fit_keywords` if Python refuses the call as it is."""
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if has_started(error) or not _is_ours(function):
            raise
    return function(*args, **fit_keywords(name, inspect.signature(function), args, kwargs))


def has_started(error: TypeError) -> bool:
    """Whether an error that is caught round a call came from inside it, not from its arguments."""
    return bool(error.__traceback__ and error.__traceback__.tb_next)


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Decorator: as `call`, which it enters only after a refusal, since a step pays for this."""
    name = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @functools.wraps(function)
    def checked_function(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            if has_started(error):
                raise
        return call(name, function, args, kwargs)

    return checked_function


class Checked(ABCMeta):
    """The metaclass of public classes. A user's own `__init__` is called as Python calls it."""

    def __call__(cls, *args: Any, **kwargs: Any):  # Typed as Any, it would hide `__init__`.
        if _is_ours(cls.__init__):
            kwargs = fit_keywords(cls.__name__, cls.__signature__, args, kwargs)
        return super().__call__(*args, **kwargs)

    @property
    def __signature__(cls) -> inspect.Signature:
        return _signature_of(cls)


@functools.lru_cache(256)
def _signature_of(cls: type) -> inspect.Signature:
    """That of `__init__`, with its base's keywords in place of the `**options` that go there."""
    found: dict[str, inspect.Parameter] = {}
    for init in (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        _, *parameters = inspect.signature(init).parameters.values()
        inherited = found.pop("options", None) is not None
        for parameter in parameters:
            if not inherited or parameter.kind >= parameter.KEYWORD_ONLY:
                found.setdefault(parameter.name, parameter)
        passes_on = "options" in found and found["options"].kind is inspect.Parameter.VAR_KEYWORD
        if not (passes_on and _is_ours(init)):
            break
    return inspect.Signature(list(found.values()))


def _is_ours(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(OUR_MODULES)
