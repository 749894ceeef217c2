"""Derivatives that are taken inside a body, along paths that begin outside it.

In `k = 2 * w; vmap(lambda x: gradients(f(x, k), w))` the body captures `k`. So the gradient is
taken for `k`, and goes on through the outer ops that made it. Their rules are applied in the body,
which captures what they read. A tangent goes the same way forwards.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..block import Block, Derivative
from ..context import current_block
from ..errors import GradientError
from ..liveness import all_ops, needed_ops
from ..operator import OperatorWithKernel
from ..registry import op_function_named
from ..variable import Variable
from .backward import backpropagate, downstream
from .forward import push_forward

Found: TypeAlias = list[Variable | None]
Seeded: TypeAlias = Sequence[tuple[Variable, Variable | None]]


def _stopped(block: Block) -> set[Variable]:
    return {x for x in block.vars.values() if x.stop_gradient}


def _moving(block: Block, origins: Collection[Variable]) -> set[Variable]:
    """The variables that change with `origins`, which may be of this block or of outer ones."""
    return downstream(block.ops, [*origins, *_links(block, origins)], ())


def _links(block: Block, origins: Collection[Variable]) -> dict[Variable, Variable]:
    """The block's captures that change with `origins`, each with its variable in the parent."""
    moving = _moving(block.parent, origins) if block.parent else ()
    return {inner: outer for outer, inner in block.captures.items() if outer in moving}


def computed_outside(inputs: Sequence[Variable]) -> Variable | None:
    """A variable that the current body captures, and that an outer op computes from `inputs`."""
    block = current_block()
    origins = list(map(block.origin, inputs))
    while block.parent is not None and any(x.block is not block for x in origins):
        moving = _moving(block.parent, origins)
        for outer in block.captures:
            if outer.op and not moving.isdisjoint(outer.op.inputs):
                return outer
        block = block.parent
    return None


@dataclass(frozen=True)
class _Paths:
    """Those from `origins` into the current block. Only the part inside it is recorded."""

    derive: Callable[..., Found]
    origins: Sequence[Variable]

    def pull(self, block: Block, seeded: Seeded) -> dict[Variable, Variable | None]:
        """The gradients that the seeded variables of `block` give to the origins."""
        targets, seeds = [x for x, _ in seeded], [seed for _, seed in seeded]
        links = self._used_links(block, targets)
        inputs = [*(x for x in self.origins if x.block is block), *links]
        if block is current_block():
            gradients = self.derive(Derivative.GRAD, targets, seeds, inputs)
        else:
            gradients = backpropagate(block.ops, targets, seeds, inputs, _stopped(block))
        found = dict(zip(inputs, gradients, strict=True))
        outer = [(links[x], found[x]) for x in links if found[x] is not None]
        return found | self.pull(block.parent, outer) if block.parent and outer else found

    def push(self, block: Block, seeded: Seeded, targets: Sequence[Variable]) -> Found:
        """The tangents that the seeded origins give to `targets`, which are of `block`."""
        links = self._used_links(block, targets)
        outer = self.push(block.parent, seeded, list(links.values())) if block.parent else []
        pairs = [(x, seed) for x, seed in seeded if x.block is block]
        pairs += [(x, seed) for x, seed in zip(links, outer, strict=True) if seed is not None]
        inputs, seeds = [x for x, _ in pairs], [seed for _, seed in pairs]
        if block is current_block():
            return self.derive(Derivative.JVP, targets, seeds, inputs)
        return push_forward(block.ops, inputs, seeds, targets, _stopped(block))

    def _used_links(self, block: Block, targets: Sequence[Variable]) -> dict[Variable, Variable]:
        """The links that `targets` need. The outer ops on their way are checked."""
        ops = needed_ops([op for op in block.ops if not op.writes_state], targets)
        links = _links(block, self.origins)
        if block is not current_block():
            moving = downstream(ops, [*self.origins, *links], _stopped(block))
            for op in (op for op in ops if not moving.isdisjoint(op.inputs)):
                _check_outer(op)
        read = {x for op in ops for x in op.inputs}.union(targets)
        return {inner: outer for inner, outer in links.items() if inner in read}


def _check_outer(op: OperatorWithKernel) -> None:
    """In a body its rule would draw anew for each row, and a test clone would not replace it."""
    parts = (x for x in all_ops([op]) if not hasattr(x, "push_tangents"))  # Those only run blocks.
    if any(x.random or hasattr(x, "test_form") for x in parts):
        raise GradientError(
            f"{op.outputs[0]} is computed outside this body by {op.type}, which draws or has a "
            "test mode; compute it inside, or take the derivative outside"
        )


def across_bodies(
    derive: Callable[..., Found],
    kind: Derivative,
    targets: Sequence[Variable],
    seeds: Sequence[Variable | None],
    inputs: Sequence[Variable],
) -> Found:
    """What `derive` would give if the current body held the outer ops too."""
    block, build = current_block(), op_function_named
    paths = _Paths(derive, list(map(block.origin, inputs)))
    if kind is Derivative.GRAD:
        found = paths.pull(block, list(zip(targets, seeds, strict=True)))
        return [found.get(x) for x in paths.origins]
    seeded = [
        (x, build("expand")(build("cast")(1 if seed is None else seed, x.dtype), x.shape))
        for x, seed in zip(paths.origins, seeds, strict=True)
    ]
    return paths.push(block, seeded, targets)
