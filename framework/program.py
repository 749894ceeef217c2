"""Programs: a graph of ops, its state, and what training it means."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from .block import Block, Objective, OpIds
from .clone import clone_program, keep_one_objective
from .context import Role, building, building_with
from .errors import (
    ArgumentError,
    DTypeError,
    FileError,
    NotFoundError,
    ProgramError,
    describe,
    suggest,
)
from .hints import habits
from .hints.calls import checked, checks_calls
from .hints.public import shows
from .io.dot import render, to_dot
from .io.feeding import Feeding
from .registry import registered_ops
from .runtime.scope import Scope
from .types.dtypes import DType, DTypeLike, as_dtype, is_float
from .types.shapes import as_int
from .variable import Data, Parameter, State, Variable

if TYPE_CHECKING:
    import networkx

_OUTSIDE = "was built outside any program_guard; build it under `with og.program_guard(program):`"


@checks_calls
@shows(
    *("seed", "default_dtype", "scope", "global_block", "var", "inputs", "outputs", "states"),
    *("parameters", "clone", "serialize_to_string", "parse_from_string", "to_networkx"),
)
@habits.explains("a program", habits.PROGRAM)
class Program:
    """A static graph of ops. `seed` decides its initial weights and its random draws.

    `default_dtype` is the dtype of every float that has no other to follow: of inputs, layers and
    `og.zeros` that are given none, of Python's floats among themselves, of a quotient of integers.
    """

    is_part = False  # It is another program on a mesh, or what one rank runs of that.
    divides_state = False  # It is on a mesh whose ranks each hold only a share of its weights.
    takes_steps = False  # A run counts as a step even if this rank holds none of what it updates.

    def __init__(self, seed: int = 0, default_dtype: DTypeLike = "float32") -> None:
        self.seed = as_int(seed, "the seed")
        if not -(2**63) <= self.seed < 2**63:
            raise ArgumentError(f"the seed {seed} does not fit in 64 bits")
        self._default_dtype = as_dtype(default_dtype)
        if not is_float(self._default_dtype):
            raise DTypeError(f"default_dtype must be a float, not {self._default_dtype}")
        self.scope = Scope()
        self.objectives: list[Objective] = []
        self.feeding = Feeding()
        self.family: weakref.WeakSet[Program] = weakref.WeakSet([self])  # itself and its clones
        self.runs = 0  # the counter of random draws, if the program has no updates
        self.plans: dict[Any, Any] = {}  # executors keep these here, to be freed with the program
        self._block = Block(self, OpIds())

    @property
    def default_dtype(self) -> DType:
        """It is fixed, since a composite in a loaded file must decompose as it did when built."""
        return self._default_dtype

    def global_block(self) -> Block:
        return self._block

    @property
    def revision(self) -> int:
        """It changes whenever the graph does."""
        return self._block.revision

    def var(self, key: str | Variable) -> Variable:
        """The variable of that name, or the one that stands here for a variable of a clone."""
        if isinstance(key, Variable):
            return self._counterpart(key)
        if not isinstance(key, str):
            raise ArgumentError(f"expected a variable or its name, not {describe(key)}")
        if key not in self._block.vars:
            raise NotFoundError(f"the program has no variable named {key!r}{self._hint(key)}")
        return self._block.vars[key]

    def _hint(self, name: str) -> str:
        if (base := name.removesuffix("@GRAD")) in self._block.vars:
            return f"; build it with og.gradients(loss, {base!r})"
        if name in building.unguarded.vars:
            return f"; one {_OUTSIDE}"
        return suggest(name, self._block.vars) or f"; name one with .named({name!r}) as it is built"

    def _counterpart(self, x: Variable) -> Variable:
        if x.block is not x.program.global_block():
            raise ProgramError(f"{x} exists only inside its own block; return it from there")
        if x.program not in self.family:
            raise ProgramError(f"{x} belongs to another program; {self._way_in(x)}")
        if (found := self._block.counterpart(x.block.resolve(x))) is None:
            raise NotFoundError(
                f"{x} is not in this program: a clone has only what was built before it was made, "
                "and a test clone has no updates; clone again, or build it in this program"
            )
        return found

    def _way_in(self, x: Variable) -> str:
        """How to get what a user wants of a variable of another program."""
        if isinstance(x, State):
            return "make a layer or a parameter under the program_guard of the program that uses it"
        if x.program is building.unguarded.program:
            return f"it {_OUTSIDE}"
        here = f", or give its name {x.name!r}" if x.name in self._block.vars else ""
        return f"build under that program's program_guard{here}"

    def inputs(self) -> list[Data]:
        """What a run may be fed, in the order of declaration."""
        return [x for x in self._block.sources() if isinstance(x, Data)]

    def outputs(self) -> list[Variable]:
        """What a user is likely to fetch: the variables that were given names, and the end results.

        Of an imported model they are its own outputs, and then those of what was built on it.
        """
        block = self._block
        read = {x for op in block.ops if op.role is not Role.BACKWARD for x in op.inputs}
        found, declared = {objective.loss for objective in self.objectives}, set(block.outputs)
        makers = (i for i, op in enumerate(block.ops, 1) if not declared.isdisjoint(op.outputs))
        for op in block.ops[max(makers, default=0) :]:
            if op.role is not Role.UPDATE:
                found.update(x for x in op.outputs if _was_named(x))
            if op.role is Role.FORWARD and read.isdisjoint(op.outputs):
                found.update(op.outputs)
        for request in block.requests:
            found.update(x for x in request.wanted_outside_training() if x not in read)
        found -= declared
        return [*block.outputs, *(x for op in block.ops for x in op.outputs if x in found)]

    def states(self) -> list[State]:
        """All that lives in the scope: parameters, moments, running statistics."""
        return [x for x in self._block.sources() if isinstance(x, State)]

    def parameters(self) -> list[Parameter]:
        return [x for x in self._block.sources() if isinstance(x, Parameter)]

    def clone(self, for_test: bool = False, *, minimizing: Variable | str | None = None) -> Program:
        """A copy that shares this program's state.

        With `for_test` its ops are in test mode, its gradients are those of the test-mode ops, and
        it updates only state that is marked `update_in_test`. With `minimizing`, one of several
        losses, it takes a step on that loss alone, so that optimizers can take turns.
        """
        if for_test and minimizing is not None:
            raise ArgumentError("a test clone minimizes nothing; give for_test or minimizing")
        clone = clone_program(self, for_test)
        if minimizing is not None:
            keep_one_objective(clone, clone.var(minimizing))
        return clone

    def serialize_to_string(self) -> bytes:
        """The graph, without its state, as a `ProgramDesc` message."""
        from .io.serialize import to_bytes

        return to_bytes(self)

    @staticmethod
    def parse_from_string(data: bytes) -> Program:
        """The checked program that a `ProgramDesc` message describes."""
        from .io.serialize import from_bytes

        return from_bytes(Program, data)

    def to_networkx(self) -> networkx.DiGraph:
        """The global block as a graph with an edge for each read and each write.

        A variable's node is its name, with the attribute `variable`. An op's node is its position,
        with the attributes `op` and `type`.
        """
        import networkx

        graph = networkx.DiGraph()
        graph.add_nodes_from((name, {"variable": x}) for name, x in self._block.vars.items())
        for position, op in enumerate(self._block.ops):
            graph.add_node(position, op=op, type=op.type)
            graph.add_edges_from((x.name, position) for x in op.inputs)
            graph.add_edges_from((position, x.name) for x in op.outputs)
        return graph

    def __reduce__(self) -> NoReturn:
        raise ProgramError(
            "a program cannot be pickled or copied that way; use program.clone() for a copy that "
            "shares its state, or og.save and og.load for one that does not"
        )

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """What a notebook shows: a picture or, where Graphviz cannot make one, the ops and why."""
        try:
            picture = render(to_dot(self), "svg", timeout=30).decode()
        except FileError as error:
            return {"text/plain": f"{self}\n# no picture: {error}"}
        return {"text/plain": repr(self), "image/svg+xml": picture}

    def __str__(self) -> str:
        return str(self._block)

    def __repr__(self) -> str:
        return f"<Program: {len(self._block.ops)} ops, {len(self.parameters())} parameters>"


def _was_named(x: Variable) -> bool:
    numbered = re.fullmatch(r"(.*)_\d+", x.name.rpartition(".")[2])
    return "@GRAD" not in x.name and not (numbered and numbered[1] in registered_ops())


def predictions(program: Program) -> list[Variable]:
    """Its outputs. Of one that trains, those of the forward pass that are more than one number."""
    losses = {objective.loss for objective in program.objectives}
    outputs = [x for x in program.outputs() if x not in losses]
    if losses:
        outputs = [x for x in outputs if x.shape and x.op and x.op.role is Role.FORWARD]
    if not outputs:
        raise ArgumentError(
            "the program has no output but its loss; name one with --fetch, or in fetch_list"
        )
    return outputs


def require_program(given: object, function: str) -> None:
    if isinstance(given, Program):
        return
    if isinstance(given, (str, os.PathLike)):
        remedy = "the program comes first, and og.load(path) reads one"
    elif given is Program:
        remedy = "make one with og.Program()"
    else:
        remedy = "give it the one that the model was built in, under og.program_guard(program)"
    raise ArgumentError(f"{function} takes a Program, not {type(given).__name__}; {remedy}")


def require_original(given: Program, function: str) -> None:
    require_program(given, function)
    if given.is_part:
        raise ProgramError(f"the program is parallel already; give {function} the original")


@contextmanager
@checked
def program_guard(program: Program) -> Iterator[Program]:
    """Build into `program` for the length of a `with` statement."""
    require_program(program, "program_guard")
    with building_with(
        block=program.global_block(), role=Role.FORWARD, name_scope="", recomputed_in=(), stage=None
    ):
        yield program


type(building).unguarded = Program().global_block()
