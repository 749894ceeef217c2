"""Blocks: ordered lists of ops, with the variables that they make.

Every block but a program's global one is a closed function from `inputs` to `outputs`. While one is
being built, a variable of an enclosing block that it uses becomes one more of its inputs.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .context import building, building_with, current_block
from .errors import ArgumentError, ProgramError
from .hints import habits
from .hints.public import shows
from .io.text import format_block
from .liveness import needed_ops
from .runtime.random import mix
from .types.limits import check_depth, check_ops, check_type
from .types.shapes import TensorType
from .variable import Parameter, State, Variable

if TYPE_CHECKING:
    from .operator import OperatorWithKernel
    from .program import Program


@dataclass
class OpIds:
    """Hands out op ids. In a composite they derive from its id, so a rebuilt one draws alike."""

    parent: int | None = None
    count: int = 0

    def take(self) -> int:
        self.count += 1
        return self.count if self.parent is None else mix(self.parent, self.count)


class Derivative(enum.Enum):
    """What is asked for. A result is named after it, as `x@GRAD` is."""

    GRAD = enum.auto()
    JVP = enum.auto()
    JACOBIAN = enum.auto()


@dataclass(frozen=True, eq=False)
class GradientRequest:
    """One call of `gradients`, `jvp` or `jacobian`, kept so that a clone can derive it again."""

    kind: Derivative
    targets: tuple[Variable, ...]
    seeds: tuple[Variable | None, ...]  # one for each of `seeded`
    inputs: tuple[Variable, ...]
    results: tuple[Variable, ...]  # one for each of `subjects`
    stopped: tuple[Variable, ...]

    @property
    def seeded(self) -> tuple[Variable, ...]:
        return self.inputs if self.kind is Derivative.JVP else self.targets

    @property
    def subjects(self) -> tuple[Variable, ...]:
        return self.targets if self.kind is Derivative.JVP else self.inputs

    def giving(self, results: Sequence[Variable | None]) -> GradientRequest:
        """The request for only those of its subjects that have a result here."""
        subjects = tuple(x for x, y in zip(self.subjects, results, strict=True) if y is not None)
        side = "targets" if self.kind is Derivative.JVP else "inputs"
        return replace(self, results=tuple(y for y in results if y is not None), **{side: subjects})

    def wanted_outside_training(self) -> list[Variable]:
        """Its results, but for the gradients of parameters."""
        pairs, trains = zip(self.subjects, self.results, strict=True), self.kind is Derivative.GRAD
        return [y for x, y in pairs if not (trains and isinstance(x, Parameter))]


@dataclass(frozen=True, eq=False)
class Objective:
    """One call of `minimize`: its loss, and the gradients that its updates apply."""

    loss: Variable
    gradients: tuple[tuple[Parameter, Variable], ...]


@shows("ops", "program")
@habits.explains("a block", habits.BLOCK)
class Block:
    """Ops in an order in which they can run."""

    def __init__(self, program: Program, ids: OpIds, parent: Block | None = None) -> None:
        self.program = program
        self.ids = ids
        self.parent = parent  # the block whose variables may be captured
        self.ops: list[OperatorWithKernel] = []
        self.vars: dict[str, Variable] = {}
        self.inputs: list[Variable] = []
        self.outputs: list[Variable] = []
        self.captures: dict[Variable, Variable] = {}  # the parent's variable -> our input
        self.requests: list[GradientRequest] = []
        self.writes: dict[Variable, OperatorWithKernel] = {}  # state -> the op that assigns it
        self.counters: dict[str, int] = {}
        self.revision = 0
        self.size = 0  # its ops, and those of the blocks that they run, once for each use
        self.height = 0  # of the blocks that are nested in it

    def sources(self) -> list[Variable]:
        """The variables that no op makes, oldest first."""
        return sorted([x for x in self.vars.values() if x.op is None], key=lambda x: x.serial)

    def unique_name(self, prefix: str) -> str:
        """`prefix_N`, with the next number that is free."""
        while True:
            number = self.counters.get(prefix, 0)
            self.counters[prefix] = number + 1
            if (name := f"{prefix}_{number}") not in self.vars:
                return name

    def free_name(self, name: str) -> str:
        """`name` itself if it is free, else numbered."""
        return self.unique_name(name) if name in self.vars else name

    def declare(self, variable: Variable) -> None:
        name = variable.name
        self._check_free(name)
        if variable.type.plain_dims is None:
            check_type(name, variable.type)
        self.vars[name] = variable
        # A name that looks generated is never generated again, in a loaded program or a clone.
        prefix, _, number = name.rpartition("_")
        if number.isdecimal() and len(number) < 10 and int(number) >= self.counters.get(prefix, 0):
            self.counters[prefix] = int(number) + 1
        self.revision += 1

    def _check_free(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a variable's name is a string that is not empty, not {name!r}")
        if name in self.vars:
            taken = self.vars[name]
            line = taken.op.location if taken.op else taken.declared_at
            raise ProgramError(
                f"the name {name!r} is taken by {taken}{f' (built at {line})' if line else ''}; "
                "choose another, or build the model again in a new og.Program()"
            )

    def rename(self, variable: Variable, name: str) -> None:
        if name == variable.name:
            return
        self.resolve(variable)
        old, blocks, is_state = variable.name, [self], isinstance(variable, State)
        if self is self.program.global_block():
            relatives = (program.global_block() for program in self.program.family)
            # State shares one scope with every clone, so its name must be free in all of them.
            blocks = [b for b in relatives if b.counterpart(variable) is not None or is_state]
        for block in blocks:
            block._check_free(name)
        for block, found in [(block, block.counterpart(variable)) for block in blocks]:
            if found is not None:
                block.relabel(found, name)
        if is_state:
            for scope in dict.fromkeys(block.program.scope for block in blocks):
                scope.rename(old, name)

    def reads(self, variable: Variable) -> bool:
        """Whether an op reads it, or will: one whose blocks are being built."""
        block = current_block()
        while block.parent is not None and variable not in block.captures:
            block = block.parent
        return variable in block.captures or any(
            x is variable for op in self.ops for x in op.inputs
        )

    def set_aside(self, state: State) -> None:
        """Take out state that no op reads. `resolve` brings it back."""
        del self.vars[state.name]
        state.is_set_aside = True

    def counterpart(self, variable: Variable) -> Variable | None:
        """`variable` itself or its copy in this block, but not another that only has its name."""
        found = self.vars.get(variable.name)
        return found if found is not None and found.lineage == variable.lineage else None

    def relabel(self, variable: Variable, name: str) -> None:
        """Rename in this block alone, numbering the name if it is taken."""
        del self.vars[variable.name]
        variable._name = self.free_name(name)
        self.declare(variable)

    def add_input(self, name: str, type: TensorType) -> Variable:
        variable = Variable(self, self.free_name(name), type)
        self.declare(variable)
        self.inputs.append(variable)
        return variable

    def resolve(self, variable: Variable) -> Variable:
        """The variable of this block that stands for `variable`."""
        if variable.block is self:
            if variable.is_set_aside:
                variable.is_set_aside = False
                self.declare(variable)
            return variable
        if self.parent is not None:
            outer = self.parent.resolve(variable)
            if outer not in self.captures:
                self.captures[outer] = self.add_input(outer.name, outer.type)
            return self.captures[outer]
        if self is self.program.global_block():
            return self.program.var(variable)
        raise ProgramError(f"{variable} is not an input of this op; pass it as one")

    def origin(self, variable: Variable) -> Variable:
        """The outermost variable that `variable` stands for."""
        for outer, inner in self.captures.items():
            if inner is variable:
                return outer.block.origin(outer)
        return variable

    def append(
        self, op: OperatorWithKernel, types: Sequence[TensorType], names: Sequence[str] = ()
    ) -> None:
        """Add an op whose inputs are set and checked, and make its outputs."""
        size, height = self.size + 1, self.height
        for inner in op.blocks():
            size, height = size + inner.size, max(height, inner.height + 1)
        check_ops(size)
        if height != self.height:
            check_depth(height)
        if op.writes_state:
            self._claim(op.inputs[0], op)
        if names and len(names) != len(types):
            raise ProgramError(f"{op.type} has {len(types)} outputs, not {len(names)}")
        outputs = []
        for position, type in enumerate(types):
            name = names[position] if names else self.unique_name(building.name_scope + op.type)
            outputs.append(output := Variable(self, name, type))
            output.op = op
            if names or type.plain_dims is None:
                self.declare(output)
            else:  # Neither its name nor its type can be at fault.
                self.vars[name] = output
        op.outputs = tuple(outputs)
        self.ops.append(op)
        self.size, self.height = size, height
        self.revision += 1

    def _claim(self, state: Variable, op: OperatorWithKernel) -> None:
        if state in self.writes:
            raise ProgramError(
                f"{state} is assigned twice: at {self.writes[state].location} and at "
                f"{op.location}; compute one new value and assign that, or go on from the "
                "first with og.next_value(state)",
                op.location,
            )
        self.writes[state] = op

    def remove(self, ops: Iterable[OperatorWithKernel], start: int = 0) -> None:
        """Take out ops, from position `start` on, whose outputs nothing uses."""
        doomed = set(ops)
        for op in doomed:
            self.size -= 1 + sum(inner.size for inner in op.blocks())
            if op.writes_state:
                del self.writes[op.inputs[0]]
            for output in op.outputs:
                del self.vars[output.name]
        self.ops[start:] = [op for op in self.ops[start:] if op not in doomed]
        self.revision += 1

    def keep_only(self, outputs: Iterable[Variable], start: int = 0) -> None:
        """Take out the ops, from position `start` on, that neither `outputs` nor a write needs."""
        ops = self.ops[start:]
        if len(needed := needed_ops(ops, outputs)) < len(ops):
            self.remove(set(ops).difference(needed), start)

    def __str__(self) -> str:
        return format_block(self)


def trace(
    function: Callable[..., Sequence[Variable]],
    inputs: Iterable[tuple[str, TensorType]],
    ids: OpIds | None = None,
) -> Block:
    """The block of the ops that `function` builds from inputs of the given names and types.

    With `ids` the block stands alone. Without, it is nested in the current one and may use its
    variables: they follow the given inputs, and `captures` lists them in that order.
    """
    outer = current_block()
    block = Block(outer.program, ids or outer.ids, None if ids else outer)
    arguments = [block.add_input(name, type) for name, type in inputs]
    check_depth(building.depth + 1)
    with building_with(block=block, depth=building.depth + 1, recomputed_in=(), stage=None):
        block.outputs = [block.resolve(output) for output in function(*arguments)]
    return block
