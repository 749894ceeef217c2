"""Values in nested tuples, lists and dicts, as control flow takes and gives them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any


def leaves(nest: Any) -> list[Any]:
    """The values in order, those of a dict by key. None holds no value."""
    if isinstance(nest, dict):
        return leaves([nest[key] for key in sorted(nest, key=repr)])
    if isinstance(nest, (tuple, list)):
        return [leaf for item in nest for leaf in leaves(item)]
    return [] if nest is None else [nest]


def layout(nest: Any) -> str:
    """The nesting as text, such as `(*, (*, None))`. A list counts as a tuple."""
    if isinstance(nest, dict):
        items = (f"{key!r}: {layout(nest[key])}" for key in sorted(nest, key=repr))
        return f"{{{', '.join(items)}}}"
    if isinstance(nest, (tuple, list)):
        return f"({', '.join(map(layout, nest))})"
    return "None" if nest is None else "*"


def nested_like(nest: Any, values: Iterable[Any]) -> Any:
    """`nest` with `values` for its leaves."""
    return _filled(nest, iter(values))


def _filled(nest: Any, values: Iterator[Any]) -> Any:
    if isinstance(nest, dict):
        found = {key: _filled(nest[key], values) for key in sorted(nest, key=repr)}
        return {key: found[key] for key in nest}
    if isinstance(nest, (tuple, list)):
        items = [_filled(item, values) for item in nest]
        return getattr(nest, "_make", tuple if isinstance(nest, tuple) else list)(items)
    return None if nest is None else next(values)
