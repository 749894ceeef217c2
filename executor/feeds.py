"""Checking a run's feeds against the program's inputs, before anything runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..framework import Data, Program, State, Variable
from ..framework.errors import ArgumentError, FeedError, MissingFeedError, suggest
from ..framework.liveness import needed_ops
from ..framework.runtime.allocation import require_memory
from ..framework.runtime.scope import given_array
from ..framework.types import dims
from ..framework.types.dims import Dim, format_shape
from ..framework.types.dtypes import Array, cast_without_loss


def as_feed(feed: object) -> dict[Any, Any]:
    if feed is not None and not isinstance(feed, Mapping):
        raise ArgumentError(
            'feed must map the names of inputs to arrays, as {"x": xs, "y": ys} does, '
            f"not be a {type(feed).__name__}"
        )
    return dict(feed or {})


def as_fetch_list(given: Any) -> list[Variable | str]:
    if isinstance(given, (Variable, str)):
        return [given]
    if isinstance(given, Mapping) or not isinstance(given, Iterable | None):
        raise ArgumentError(f"fetch_list must be a list of variables or names, not {given!r}")
    return [] if given is None else list(given)


def fed_names(feed: Mapping[Any, Any]) -> set[str]:
    return {key.name if isinstance(key, Variable) else key for key in feed}


def is_on_gpu(value: object) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def checked_feeds(program: Program, feed: Mapping[Any, Any]) -> dict[Variable, Array]:
    """Each fed input with its array, in the declared dtype."""
    arrays: dict[Variable, Array] = {}
    for key, value in feed.items():
        x = program.var(key) if isinstance(key, Variable) else program.global_block().vars.get(key)
        if x is None or not (isinstance(x, Data) or (isinstance(x, State) and x.feedable)):
            names = [known.name for known in program.inputs()]
            hint = isinstance(x, State) and f"; set it with program.scope[{x.name!r}] = array"
            raise FeedError(
                f"{key!r} is not an input of the program, whose inputs are "
                f"{', '.join(names) or 'none'}{hint or suggest(key, names)}"
            )
        if x in arrays:
            raise FeedError(f"the input {x} is fed twice")
        arrays[x] = _as_declared(x, value)
    return arrays


def _as_declared(x: Variable, value: Any) -> Array:
    if value is None or isinstance(value, Variable):
        raise FeedError(f"the input {x} must be fed an array, not {value}")
    array = given_array(value, "feed", x)
    if array.dtype != x.dtype or not array.flags.c_contiguous:
        require_memory(array.size * x.dtype.itemsize, f"a copy of the feed for {x}")
    converted = cast_without_loss(array, x.dtype)
    if converted is None:
        raise FeedError(
            f"the input {x} cannot take the {array.dtype} values that it was fed "
            "without changing them; convert them first, or declare another dtype"
        )
    return converted


def require_feeds(
    needed: Iterable[Variable], arrays: Mapping[Variable, Array], fetches: Sequence[Variable]
) -> None:
    missing = [x for x in needed if x not in arrays]
    if not missing:
        return
    message = f"this run needs a feed for {' and '.join(map(repr, missing))}"
    readers = [op for op in missing[0].block.ops if not op.writes_state]
    read = {*fetches, *(x for op in needed_ops(readers, fetches) for x in op.inputs)}
    if fetches and read.isdisjoint(missing):
        message += ", for its updates; to evaluate only, run program.clone(for_test=True)"
    raise MissingFeedError(message)


def bind_dims(arrays: Mapping[Variable, Array]) -> dict[str, int]:
    """The size that the feeds give each named dim."""
    sizes: dict[str, int] = {}
    sources: dict[str, Variable] = {}
    for x, array in arrays.items():
        for size, fed in zip(x.shape, array.shape, strict=False):
            if isinstance(size, Dim) and size.name and size.name not in sizes:
                sizes[size.name], sources[size.name] = fed, x
    for x, array in arrays.items():
        if tuple(dims.substitute(size, sizes) for size in x.shape) != array.shape:
            others = sorted(s for s in dims.symbols_of(x.shape) if sources.get(s, x) is not x)
            note = "".join(f"; {sources[s].name} gives {s} = {sizes[s]}" for s in others)
            fed = format_shape(array.shape)
            raise FeedError(f"the input {x} was fed the shape {fed}{note}{_reshaping(x, array)}")
    return sizes


def _reshaping(x: Variable, array: Array) -> str:
    """The remedy for a feed that has an axis of 1 too few, or too many."""

    def fits(shape: tuple[int, ...]) -> bool:
        pairs = zip(x.shape, shape, strict=False)
        return len(shape) == x.ndim and all(isinstance(a, Dim) or a == b for a, b in pairs)

    shapes = {"array[None], a batch of one": (1, *array.shape)}
    if x.shape[-1:] == (1,):
        shapes = {"array[..., None]": (*array.shape, 1)}
    if array.shape[-1:] == (1,):
        shapes["array[..., 0]"] = array.shape[:-1]
    return next((f"; feed {how}" for how, shape in shapes.items() if fits(shape)), "")
