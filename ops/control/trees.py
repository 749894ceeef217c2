"""Trees: values in tuples, lists and dicts of any depth, as control flow takes and gives them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any


def leaves(tree: Any) -> list[Any]:
    """The values in order, those of a dict by key. None holds no value."""
    if isinstance(tree, dict):
        return leaves([tree[key] for key in sorted(tree, key=repr)])
    if isinstance(tree, (tuple, list)):
        return [leaf for item in tree for leaf in leaves(item)]
    return [] if tree is None else [tree]


def layout(tree: Any) -> str:
    """The tree's structure as text, such as `(*, (*, None))`. A list counts as a tuple."""
    if isinstance(tree, dict):
        items = (f"{key!r}: {layout(tree[key])}" for key in sorted(tree, key=repr))
        return f"{{{', '.join(items)}}}"
    if isinstance(tree, (tuple, list)):
        return f"({', '.join(map(layout, tree))})"
    return "None" if tree is None else "*"


def tree_like(tree: Any, values: Iterable[Any]) -> Any:
    """A tree of the same structure, with `values` for its leaves."""
    return _filled(tree, iter(values))


def _filled(tree: Any, values: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        found = {key: _filled(tree[key], values) for key in sorted(tree, key=repr)}
        return {key: found[key] for key in tree}
    if isinstance(tree, (tuple, list)):
        items = [_filled(item, values) for item in tree]
        return getattr(tree, "_make", tuple if isinstance(tree, tuple) else list)(items)
    return None if tree is None else next(values)
