"""Calls of the public API: keywords that have two names, and errors for calls that do not fit."""

from __future__ import annotations

import functools
import inspect
from abc import ABCMeta
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from ..errors import CallError, Error, like

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound=type)

OUR_MODULES = __name__.partition(".")[0] + "."

# Keywords that are taken for the first of these parameters that a function has.
SYNONYMS = {
    "input": ("x", "ids", "p", "weights"),
    "other": ("y",),
    "mat2": ("y",),
    "vec2": ("y",),
    "tensor": ("y", "x"),
    "size": ("shape",),
    "dims": ("perm", "reps", "axes"),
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
    "file": ("path",),
    "reduce": ("reduction",),
    "size_average": ("reduction",),
    "random_seed": ("seed",),
}

# Keywords of theirs that have no counterpart: a trait of the functions that the remedy suits, and
# what to do instead. A trait is the function's name, one of its parameters, or one of these.
_ANY, _BUILDS = "*", "builds ops"
_REMEDIES = {
    "name": (_BUILDS, 'name its result with .named("...")'),
    "inplace": (_BUILDS, "a variable never changes, so use the result"),
    "out": (_BUILDS, "a variable never changes, so use the result"),
    "device": (_ANY, "the Executor's place decides where a program runs"),
    "generator": (_ANY, "the Program's seed decides all draws"),
    "requires_grad": (
        _BUILDS,
        "og.gradients takes any float variable, and og.create_parameter makes weights",
    ),
    "reduce": ("src", "to combine values, use og.scatter_reduce(x, axis, index, src, reduce=...)"),
    "max_norm": (
        "padding_idx",
        "a lookup never changes its table, so rescale the rows that it gives",
    ),
    "params": ("maximize", "give them to minimize, as parameter_list"),
    "parameters": ("maximize", "give them to minimize, as parameter_list"),
    "persistable": (_BUILDS, "all state is saved"),
    "map_location": ("path", "the Executor's place decides where a program runs"),
    "return_numpy": ("run", "give it to the Executor"),
    "max_epochs": ("Trainer", "give epochs to fit"),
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
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """`kwargs` by the names that `function` has, or an error if the arguments do not fit it."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def refusal(cause: str) -> CallError:
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
        return CallError(f"{name} {cause}\n  it is called as {name}{inspect.Signature(bare)}")

    fitted: dict[str, Any] = {}
    for keyword, value in kwargs.items():
        ours = _first_of((keyword, *SYNONYMS.get(keyword, ())), known)
        if ours is None and not takes_any:
            remedy = _remedy(keyword, known, {name, _BUILDS if _builds_ops(function) else _ANY})
            raise refusal(f"has no keyword {keyword!r}{remedy}")
        if ours in fitted:
            raise refusal(f"got {ours!r} twice, by its two names")
        fitted[ours or keyword] = value
    try:
        signature.bind(*args, **fitted)
    except TypeError as error:
        remedy = f"; {_MISCALLS[name]}" if name in _MISCALLS else ""
        raise refusal(f"cannot take these arguments: {error}{remedy}") from None
    return fitted


def _first_of(candidates: Sequence[str], known: Collection[str]) -> str | None:
    return next((candidate for candidate in candidates if candidate in known), None)


def _builds_ops(function: Callable[..., Any]) -> bool:
    """Whether it is a layer, or gives variables."""
    result = str(inspect.signature(function).return_annotation)
    return hasattr(function, "forward") or any(
        x in result for x in ("Variable", "State", "Parameter")
    )


def _remedy(keyword: str, known: Collection[str], traits: Collection[str]) -> str:
    meant = _first_of(_COUNTERPARTS.get(keyword, ()), known)
    trait, remedy = _REMEDIES.get(keyword, (None, ""))
    if not meant and trait in (_ANY, *known, *traits):
        return f"; {remedy}"
    meant = meant or _first_of(like(keyword, known), known)
    return f"; did you mean {meant!r}?" if meant else ""


def call(
    name: str, function: Callable[..., R], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> R:
    """`function(*args, **kwargs)`, through `fit_keywords` if Python refuses the call as it is."""
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if not (_is_ours(function) and was_refused(error, function, args, kwargs)):
            raise
    return function(*args, **fit_keywords(name, function, args, kwargs))


def was_refused(
    error: TypeError, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Whether a call failed on its arguments, before it began. Only a failed call pays for this."""
    if isinstance(error, Error):
        return False
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError:
        return True
    except ValueError:  # Some built-in functions have no signature.
        pass
    return False


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Decorator: as `call`, without a second frame, since a step pays for this."""
    path = function.__qualname__.removesuffix(".__init__").removesuffix(".__call__")

    @functools.wraps(function)
    def checked_function(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            if not was_refused(error, function, args, kwargs):
                raise
        return function(*args, **fit_keywords(path.rpartition(".")[2], function, args, kwargs))  # pyright: ignore[reportCallIssue]

    return checked_function


def checks_calls(cls: C) -> C:
    """Class decorator, above `shows`: make `checked` its `__init__` and the methods that it shows.

    It serves the classes that are made too often for the metaclass `Checked`.
    """
    _check_methods(cls, ("__init__", *vars(cls)["_shown"]))
    return cls


def _check_methods(cls: type, names: Iterable[str]) -> None:
    """Make `checked` the methods of those names that `cls` itself defines."""
    for name in names:
        if inspect.isfunction(member := vars(cls).get(name)):
            setattr(cls, name, checked(member))
        elif isinstance(member, (classmethod, staticmethod)):
            setattr(cls, name, type(member)(checked(member.__func__)))


class Checked(ABCMeta):
    """The metaclass of public classes. A user's own methods are called as Python calls them."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if _is_ours(cls):  # A layer checks the call of `forward` under its own name.
            public = [name for name in vars(cls) if name[0] != "_" and name != "forward"]
            _check_methods(cls, public if hasattr(cls, "forward") else [*public, "__call__"])

    def __call__(cls, *args: Any, **kwargs: Any):  # Typed as Any, it would hide `__init__`.
        if _is_ours(cls.__init__) or _is_ours(cls):
            kwargs = fit_keywords(cls.__name__, cls, args, kwargs)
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
