"""An exponential moving average of a program's weights."""

from __future__ import annotations

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Self

from ... import ops
from ...compiler.transforms.loss_scale import skip_overflows
from ...framework import Block, Parameter, Program, State, Variable
from ...framework.context import Role, building, building_with, current_block
from ...framework.declare import create_global_var
from ...framework.errors import ArgumentError, NotFoundError, ProgramError
from ...framework.hints.calls import Checked
from ...framework.hints.public import shows
from ...framework.io.files import optimizer_state
from ...framework.op_functions import builds_ops
from ...framework.program import require_program
from ...framework.runtime.scope import Scope, share_name
from ...framework.types.dtypes import INT64, Array, computing_dtype, is_float
from ..arguments import number
from ..naming import unused_prefix
from .update import conditions_of_updates, widened

_COUNT, _AVERAGE = "n_averaged", ".average"
_PREFIX = re.compile(rf"(.*ema_\d+\.){_COUNT}")


@shows("update", "apply", "of")
class ExponentialMovingAverage(metaclass=Checked):
    """Averages of the weights. The first update copies them, and each later one keeps `decay`.

    With `use_buffers`, running statistics are averaged too.
    """

    def __init__(self, decay: float = 0.999, *, use_buffers: bool = False) -> None:
        self._decay = number(decay, "decay", 0, 1)
        self._use_buffers = bool(use_buffers)
        self._program: Program | None = None
        self._prefixes: list[str] = []  # one for each optimizer whose weights it follows

    @classmethod
    def of(cls, program: Program, name: str | None = None) -> Self:
        """The averages in a loaded program: all, or those of a name such as "ema_0"."""
        require_program(program, "ExponentialMovingAverage.of")
        found = [match[1] for x in program.states() if (match := _PREFIX.fullmatch(x.name))]
        average = cls()
        average._program, average._prefixes = program, [x for x in found if name in (None, x[:-1])]
        if not average._prefixes:
            raise NotFoundError(
                f"the program has no moving average{f' named {name!r}' if name else ''}"
                + "".join(f"; it has {prefix[:-1]}" for prefix in found)
            )
        return average

    @builds_ops
    def update(self, parameter_list: Iterable[Variable | str] | None = None) -> None:
        """Make each update of the trained parameters, or of `parameter_list`, move their averages.

        Call it once, after `minimize` and after any constraint on the weights.
        """
        block = current_block()
        if block.parent is not None:
            raise ProgramError("an average cannot be updated inside a branch or a loop")
        if self._program is not None:
            raise ProgramError("the averages are in a program already, and each run updates them")
        groups = _by_optimizer(block, _trained(block, parameter_list))
        if self._use_buffers:
            groups[0][1].extend(_buffers(block))
        for conditions, weights in groups:
            prefix = unused_prefix(block.program, f"{building.name_scope}ema")
            with building_with(role=Role.UPDATE, name_scope=prefix):
                self._follow(prefix, weights, conditions)
            self._prefixes.append(prefix)
        skip_overflows(block)
        self._program = block.program

    def _follow(
        self, prefix: str, weights: Sequence[Variable], conditions: Sequence[Variable]
    ) -> None:
        due = functools.reduce(operator.and_, conditions) if conditions else None

        def write(state: Variable, value: Variable) -> None:
            ops.assign(state, value if due is None else ops.where(due, value, state))

        count = create_global_var([], 0, INT64, prefix + _COUNT)
        latest, is_first = [ops.next_value(x) for x in weights], count == 0
        # This sum of no elements makes the count depend on the update, so that a clone which takes
        # another optimizer's turn leaves out both.
        nothing = ops.sum(ops.flatten(min(latest, key=lambda x: x.type.count_bytes({})))[:0])
        write(count, count + 1 + ops.cast(nothing, INT64))
        for weight, value in zip(weights, map(widened, latest), strict=True):
            name = prefix + weight.name + _AVERAGE
            average = create_global_var(weight.shape, 0, computing_dtype(weight.dtype), name)
            write(average, ops.where(is_first, value, ops.lerp(average, value, 1 - self._decay)))

    def apply(self) -> AbstractContextManager[None]:
        """Make the averages the weights, in the program and its clones.

        In a `with` statement, the trained weights come back at its end.
        """
        if (program := self._program) is None:
            raise ProgramError("there are no averages yet; call update() after minimize")
        scope, averages = program.scope, _averages(program, self._prefixes)
        trained = {name: scope[name] for name in averages}
        scope.update(averages)
        return _restoring(scope, trained)


@contextmanager
def _restoring(scope: Scope, trained: Mapping[str, Array]) -> Iterator[None]:
    step = scope.step
    try:
        yield
    finally:
        scope.update(trained)
    if trained and scope.step != step:
        raise ProgramError(
            "the program trained while the averages were its weights, and those steps are lost; "
            "under apply, run program.clone(for_test=True)"
        )


def _trained(block: Block, given: Iterable[Variable | str] | None) -> list[Variable]:
    program = block.program
    if given is None:
        listed = program.parameters()
    else:
        listed = list(map(program.var, [given] if isinstance(given, (Variable, str)) else given))
    for x in listed:
        if not isinstance(x, Parameter):
            raise ArgumentError(f"{x} is not a parameter; use_buffers averages running statistics")
        if given is not None and x.trainable and x not in block.writes:
            raise ProgramError(f"{x} has no update to follow; call update after minimize")
    if not (trained := [x for x in dict.fromkeys(listed) if x in block.writes]):
        raise ProgramError("no parameter has an update to follow; call update after minimize")
    return [*trained]


def _by_optimizer(
    block: Block, parameters: Sequence[Variable]
) -> list[tuple[list[Variable], list[Variable]]]:
    """The parameters that move in the same runs, each group after the conditions of that."""
    turns = {x: turn for turn in block.program.objectives for x, _ in turn.gradients}
    conditions, groups = conditions_of_updates(block), defaultdict(list)
    for x in parameters:
        groups[turns.get(x), frozenset(conditions[x])].append(x)  # pyright: ignore[reportArgumentType, reportCallIssue]
    return [(conditions[group[0]], group) for group in groups.values()]


def _buffers(block: Block) -> list[State]:
    """The floats that training changes and predictions read, other than parameters."""
    if len(_by_optimizer(block, _trained(block, None))) > 1:
        raise ProgramError("use_buffers cannot tell which of several optimizers a buffer goes with")
    unread = optimizer_state(block.program)
    written = (x for x in block.program.states() if x in block.writes and is_float(x.dtype))
    return [
        x for x in written if not (isinstance(x, Parameter) or x.update_in_test or x.name in unread)
    ]


def _averages(program: Program, prefixes: Sequence[str]) -> dict[str, Array]:
    """By the names of their weights. Before its first update, an average is the weight itself."""
    scope, states = program.scope, {x.name: x for x in program.states()}
    found: dict[str, Array] = {}
    for prefix in (x for x in prefixes if scope[x + _COUNT]):
        for average in (x for x in states if x.startswith(prefix) and x.endswith(_AVERAGE)):
            name = average.removeprefix(prefix).removesuffix(_AVERAGE)
            if name not in states:
                raise NotFoundError(f"{average} has lost its weight; do not rename {name}")
            if name in found:
                raise ProgramError(
                    f"{name} has several averages; name one, as in "
                    f"ExponentialMovingAverage.of(program, {prefix[:-1]!r})"
                )
            source, target = average, name
            if {name, average} <= scope.released and scope.shares[name] == scope.shares[average]:
                source, target = share_name(average), share_name(name)  # Each rank takes its own.
            if target in scope:
                found[target] = scope[source].astype(states[name].dtype, copy=False)
    return found
