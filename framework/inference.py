"""The part of a program that predicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .block import GradientRequest
from .dims import symbols_of
from .liveness import needed_ops
from .program import Program
from .variable import Data, Variable


def keep_predictions(program: Program, fetches: Sequence[Variable]) -> None:
    """Drop from a test clone every op, input and state that `fetches` do not need."""
    block, roots = program.global_block(), set(fetches)
    requests: list[GradientRequest] = []
    for request in reversed(block.requests):  # A kept gradient must be derivable again.
        made = {x for op in needed_ops(block.ops, roots) for x in op.outputs}
        pairs = [(x, g) for x, g in zip(request.inputs, request.results, strict=True) if g in made]
        if pairs:
            inputs, results = zip(*pairs, strict=True)
            roots.update(request.targets, inputs, (x for x in request.seeds if x is not None))
            requests.append(replace(request, inputs=inputs, results=results))
    block.keep_only(roots)
    used = roots.union(x for op in block.ops for x in op.inputs)
    unbound = {name for op in block.ops for name in op.symbols} - {op.binds for op in block.ops}
    unbound -= symbols_of(size for x in used if isinstance(x, Data) for size in x.shape)
    for x in block.sources():
        sizes = symbols_of(x.shape)
        if x not in used and unbound.isdisjoint(sizes):
            del block.vars[x.name]
        unbound -= sizes
    block.outputs = block.outputs and list(dict.fromkeys(fetches))
    block.requests = [
        replace(request, stopped=tuple(x for x in request.stopped if x.name in block.vars))
        for request in reversed(requests)
    ]
