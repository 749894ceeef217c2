"""Kernel selection: decides how each op is computed, and takes apart those that have no kernel.

An op's candidates are tried in this order, and it gets the first that applies:

1. a kernel that the user has registered for it;
2. a claim of the target: a tuned kernel or a library call. It yields to a user's kernel for any
   part of the op's decomposition;
3. its decomposition, whose parts are then selected for in turn;
4. generated code, for a primitive, or else its reference kernel, which runs in Python.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ...framework import Block, CompositeOp, OperatorWithKernel, Variable
from ...framework.context import current_block
from ...framework.liveness import all_ops
from ...framework.operator import Composite
from ...framework.rewrite import Rule, copy_op, replay, rewrite
from ...framework.runtime.kernels import UserKernel, user_kernel, user_kernels
from ...framework.types.shapes import TensorType
from ...ops.tensor.creation import cast
from ..target import Claim, Target
from .epilogues import Epilogues

if TYPE_CHECKING:  # `import opgraph` needs this module, and should not load the loop IR.
    from ..ir.builder import StageBuilder
    from ..ir.stages import Stage

DECOMPOSED, GENERATED = "its decomposition", "generated code"
EPILOGUE = "the epilogue of the product before it"


class Selected(OperatorWithKernel):
    """Stands for an op that has got a kernel, so that later passes do not look into it.

    It has the op's type and attributes, and the kernel's name as one more. No file holds one.
    """

    def __init__(self, op: OperatorWithKernel, candidate: UserKernel | Claim) -> None:
        vars(self).update(vars(op), type=op.type, random=op.random, selected=candidate.name)
        vars(self)["attribute_names"] = (*op.attribute_names, "selected")
        if isinstance(candidate, Claim) and candidate.activates:
            vars(self).update(attribute_names=(*self.attribute_names, "activation"), activation="")
        vars(self)["can_fail"] = op.can_fail or (isinstance(candidate, Claim) and candidate.retries)
        self._op, self.candidate = op, candidate

    def infer(self, *inputs: Variable | None) -> tuple[TensorType, ...]:
        return tuple(x.type for x in self.outputs)

    def lower(self, b: StageBuilder, *inputs: Stage | None) -> Any:
        attributes = {name: getattr(self, name) for name in self._op.attribute_names}
        op = self._op.with_attributes(**attributes, inputs=self.inputs, outputs=self.outputs)
        if isinstance(self.candidate, Claim):
            more = {"activation": vars(self)["activation"]} if self.candidate.activates else {}
            return self.candidate.lower(b, op, *inputs, **more)
        return self.result(b.call_kernel(op, [x for x in inputs if x is not None]))


@dataclass(frozen=True)
class Decision:
    """What an op got, and why each earlier candidate did not apply."""

    op: OperatorWithKernel
    depth: int  # how many ops it is part of
    chosen: str
    refusals: Sequence[tuple[str, str]]


def select_kernels(
    source: Block,
    target: Target,
    fixed: Iterable[Variable] = (),
    decisions: list[Decision] | None = None,
    depth: int = 0,
) -> Block:
    """The graph as primitives and `Selected` ops. The `fixed` inputs are alike in every run."""
    is_fixed, epilogues = _FixedValues({x.name for x in fixed}), Epilogues(source)

    def rule(
        op: OperatorWithKernel, inputs: list[Variable], depth: int
    ) -> Sequence[Variable] | None:
        candidate, refusals = _first_candidate(op, target, lambda: list(map(is_fixed, inputs)))
        joined = None if candidate else _as_epilogue(op, inputs, epilogues, target)
        if decisions is not None:
            chosen = candidate.name if candidate else EPILOGUE if joined else _last_resort(op)
            decisions.append(Decision(op, depth, chosen, refusals))
        if joined:
            return joined
        if candidate:
            return copy_op(Selected(op, candidate), inputs)
        if isinstance(op, CompositeOp):
            return _parts(op, inputs, partial(rule, depth=depth + 1))
        nested = op.with_blocks(lambda x: select_kernels(x, target, (), decisions, depth + 1))
        return None if nested is op else copy_op(nested, inputs)

    return rewrite(source, partial(rule, depth=depth))


def _as_epilogue(
    op: OperatorWithKernel, inputs: list[Variable], epilogues: Epilogues, target: Target
) -> list[Variable] | None:
    """The result of an activation, from the claim on the op before it."""
    source = epilogues.source_of(op, inputs[0]) if target.product_library and inputs else None
    before = None if source is None else source.op
    if not (isinstance(before, Selected) and getattr(before.candidate, "activates", False)):
        return None
    if _hidden_kernel(op, target.place):
        return None
    (result,) = copy_op(before, before.inputs, activation=op.type)
    return [cast(result, op.outputs[0].dtype)]


def decompose(source: Block) -> Block:
    """Replace composites by primitives, but for those that a kernel may yet compute whole.

    Those have a user's kernel, or are products that declare their axes, as attention is.
    """

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable]:
        stays = user_kernels(op) or (op.is_product and op.axis_labels())
        if isinstance(op, CompositeOp) and not stays:
            return _parts(op, inputs, rule)
        return copy_op(op.with_blocks(decompose), inputs)

    return rewrite(source, rule)


def _parts(op: CompositeOp, inputs: list[Variable], rule: Rule[Variable]) -> list[Variable]:
    ops = current_block().ops
    start, results = len(ops), replay(op.body, inputs, rule)
    whole = op.part_of or Composite(op.type, op.requirements)
    for part in ops[start:]:  # Listings and profiles then speak of what the user built.
        part.location, part.name_scope, part.part_of = op.location, op.name_scope, whole
    return results


class _FixedValues:
    """Tells which variables of a growing graph are computed from the named inputs alone."""

    def __init__(self, names: Container[str]) -> None:
        self._names, self._found, self._seen = names, set[Variable](), 0

    def __call__(self, x: Variable) -> bool:
        for op in x.block.ops[self._seen :]:
            if not (op.is_unique or op.symbols) and all(map(self._holds, op.inputs)):
                self._found.update(op.outputs)
        self._seen = len(x.block.ops)
        return self._holds(x)

    def _holds(self, x: Variable) -> bool:
        return x in self._found if x.op else x.name in self._names


def _first_candidate(
    op: OperatorWithKernel, target: Target, fixed: Callable[[], list[bool]]
) -> tuple[UserKernel | Claim | None, list[tuple[str, str]]]:
    """The kernel or claim that applies, if any, and the reasons against those before it."""
    refusals = []
    for candidate in (*user_kernels(op), *(x for x in target.claims if type(op) is x.op)):
        if isinstance(candidate, Claim):
            reason = _hidden_kernel(op, target.place) or candidate.refusal(op, fixed())
        else:
            reason = candidate.refusal(op, target.place)
        if reason is None:
            return candidate, refusals
        refusals.append((candidate.name, reason))
    return None, refusals


def has_kernel(op: OperatorWithKernel, target: Target) -> bool:
    """Whether a claim or a user's kernel applies to it, with no input taken to be fixed."""
    return _first_candidate(op, target, lambda: [False] * len(op.inputs))[0] is not None


def _hidden_kernel(op: OperatorWithKernel, place: str) -> str | None:
    """A claim on a composite would pass over the user's kernel for one of its parts."""
    parts = (x for x in all_ops([op]) if user_kernel(x, place))
    return next((f"you have a kernel for its part {x.type}" for x in parts), None)


def _last_resort(op: OperatorWithKernel) -> str:
    if isinstance(op, CompositeOp):
        return DECOMPOSED
    return GENERATED if hasattr(op, "lower") or op.writes_state else "its reference kernel"
