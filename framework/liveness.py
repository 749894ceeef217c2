"""What depends on what in a list of ops, through values and through the dims that ops bind."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Set
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .operator import OperatorWithKernel
    from .variable import Variable


def needed_ops(
    ops: Sequence[OperatorWithKernel],
    outputs: Iterable[Variable],
    given: Container[Variable] = frozenset(),
    narrow: Callable[[OperatorWithKernel, Set[Variable]], OperatorWithKernel] | None = None,
) -> list[OperatorWithKernel]:
    """Those of `ops` that `outputs` or an effect need. The `given` values need none.

    `narrow` may replace an op by one that reads less, knowing which variables are live after it.
    """
    live, symbols, kept = {x for x in outputs if x not in given}, set[str](), []
    for op in reversed(ops):
        if op.has_effect or not live.isdisjoint(op.outputs) or op.binds in symbols:
            kept.append(op := narrow(op, live) if narrow else op)
            live.update([x for x in op.inputs if x not in given] if given else op.inputs)
            symbols.discard(op.binds or "")
            symbols |= op.symbols
    return kept[::-1]


def dependents(
    ops: Iterable[OperatorWithKernel], sources: Iterable[Variable], symbols: Iterable[str] = ()
) -> set[Variable]:
    """`sources`, and what `ops` make of them or of the named dims `symbols`."""
    found, sizes = set(sources), set(symbols)
    for op in ops:
        if not found.isdisjoint(op.inputs) or not sizes.isdisjoint(op.symbols):
            found.update(op.outputs)
            sizes.update([op.binds] if op.binds else [])
    return found


def free_symbols(ops: Iterable[OperatorWithKernel]) -> set[str]:
    """The dims that `ops` need before any of them has bound those."""
    free, bound = set(), set()
    for op in ops:
        free.update(op.symbols - bound)
        bound.add(op.binds)
    return free


def all_ops(ops: Iterable[OperatorWithKernel]) -> Iterator[OperatorWithKernel]:
    """Each op, followed by those inside it: in its decomposition, its branches or its body."""
    for op in ops:
        yield op
        for block in op.blocks():
            yield from all_ops(block.ops)
