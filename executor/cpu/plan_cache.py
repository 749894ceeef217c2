"""Keeps a plan's emitted kernels on disk, so that the next process skips all passes.

The key is a digest of everything that the compiler reads: the ops, the target, and the size and
time of each of opgraph's own files. Code of the user's is not in it, so a plan with such an op or
kernel is not kept. Nor is one that calls an op in Python, or one that compiles in no time.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...compiler.ir.loops import Buffer, Control, HostCall, Kind, LoopProgram, all_steps
from ...compiler.microkernel import Microkernel
from ...compiler.target import Target
from ...framework import Block, CompositeOp, OperatorWithKernel, Variable
from ...framework.liveness import all_ops
from ...framework.runtime.kernels import user_kernels
from ...ops.tensor.checks import BindDim
from ..cache import disk_cache
from ..compiled import Compiled
from ..plan import Plan
from ..records import Unwritable, from_json, to_json
from .codegen.assembler import Source
from .codegen.products.contraction import Tiling
from .codegen.products.strips import Strip

FEWEST_OPS = 400  # with the parts of composites
LARGEST = 16 << 20  # in bytes

_CLASSES = (
    Compiled,
    LoopProgram,
    Control,
    HostCall,
    Source,
    Buffer,
    Kind,
    Tiling,
    Strip,
    Microkernel,
)
_PACKAGE = __name__.partition(".")[0]


def _own_files() -> list[tuple[str, int, int]]:
    root = Path(__file__).parents[2]
    folders = ("framework", "ops", "compiler", "executor")
    files = sorted(path for folder in folders for path in (root / folder).rglob("*.py"))
    return [(path.name, (status := path.stat()).st_size, status.st_mtime_ns) for path in files]


_OWN_FILES = _own_files()  # now, since an upgrade may replace them while this process lives


def _own_blocks(op: OperatorWithKernel) -> Sequence[Block]:
    """The body of one of our composites follows from the op."""
    return OperatorWithKernel.blocks(op) if isinstance(op, CompositeOp) else op.blocks()


def _described(
    ops: Sequence[OperatorWithKernel], inputs: Iterable[Variable], outputs: Iterable[Variable]
) -> list[Any]:
    """All of a graph that can change its code. Variables are numbered, so names do not count."""
    numbers = {x: at for at, x in enumerate([*inputs, *(x for op in ops for x in op.outputs)])}

    def attribute(x: object) -> object:
        if isinstance(x, np.ndarray):
            return x.dtype.name, x.shape, hashlib.sha256(x.tobytes()).digest()
        if isinstance(x, tuple):
            return tuple(map(attribute, x))
        return None if isinstance(x, Block) else x

    return [
        [(x.dtype.char, x.shape) for x in numbers],
        [numbers[x] for x in outputs],
        *(
            (
                op.type,
                op.id,
                op.role.name,
                op.recomputed_in,
                op.absent,
                [numbers[x] for x in op.inputs],
                attribute(tuple(op.attributes.values())),
                [_described(x.ops, x.inputs, x.outputs) for x in _own_blocks(op)],
            )
            for op in ops
        ),
    ]


class PlanCache:
    """The entry of one plan."""

    def __init__(self, plan: Plan, target: Target) -> None:
        ops, inputs = list(all_ops(plan.ops)), [*plan.inputs, *plan.states]
        modules = {type(x).__module__.partition(".")[0] for x in (*ops, *target.claims)}
        self._key = None
        self._outside: dict[str, object] = {f"{type(x).__name__} claim": x for x in target.claims}
        self._bindings = {op.name: op for op in ops if isinstance(op, BindDim)}
        if len(ops) >= FEWEST_OPS and modules == {_PACKAGE} and not any(map(user_kernels, ops)):
            graph = _described(plan.ops, inputs, plan.fetches), [x.name for x in inputs]
            options = target.sizes, target.retries, target.budget
            machine = target, options, [*self._outside, *self._bindings]
            whole = graph, len(plan.inputs), plan.program.default_dtype, machine, _OWN_FILES
            self._key = hashlib.sha256(repr(whole).encode(errors="backslashreplace")).hexdigest()

    def get(self) -> Compiled | None:
        text = self._key and disk_cache().get(self._key)
        return from_json(text, _CLASSES, self._outside | self._bindings) if text else None

    def put(self, compiled: Compiled) -> None:
        """Its kernels must be `Source`s by now."""
        calls = (x.op for x in all_steps(compiled.loops.steps) if isinstance(x, HostCall))
        bindings = {op.name: op for op in calls if isinstance(op, BindDim)}
        with suppress(Unwritable):
            if (
                self._key
                and len(text := to_json(compiled, _CLASSES, self._outside | bindings)) <= LARGEST
            ):
                disk_cache().put(self._key, text)
