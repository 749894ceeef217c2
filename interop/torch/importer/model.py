"""An exported model as a program: its inputs, state and outputs, and what its test clone does."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from .... import ops
from ....compiler.passes.merging import LARGEST_COMPARED, ValueNumbers
from ....framework import Program, State, Variable
from ....framework.context import (
    Role,
    building_with,
    current_block,
    warn_at_user_line,
    without_collector,
)
from ....framework.declare import create_global_var, create_parameter
from ....framework.errors import ArgumentError, DTypeError, ProgramError
from ....framework.liveness import free_symbols, needed_ops
from ....framework.program import program_guard
from ....framework.rewrite import prune
from ....framework.types.dims import Size, symbols_of
from ....framework.types.dtypes import BOOL
from ....ops.control.markers import ByMode
from ....ops.operands import as_variable
from ....ops.tensor.checks import Check
from ..cells import Cell, values_in
from ..tensors import dtype_of, require_plain, to_array
from ..walk import Refusal, Walk
from .signature import Inputs, assumptions, fake_mode, output_names

# What a call of `forward` gives: its outputs by name, and the new values of its state.
Effects = dict[str | State, Variable]


@without_collector()
def import_model(exported: ExportedProgram, evaluating: ExportedProgram | None) -> Program:
    """The program of `exported`. Its test clone computes `evaluating`: the model in eval mode."""
    program = Program(default_dtype=dtype_of(torch.get_default_dtype()))
    with program_guard(program):
        model = _Model()
        effects = model.call(exported)
        in_test = model.call(evaluating) if evaluating else {}
        if model.refusals:
            raise ProgramError(_listed(model.refusals))
        for state in (x for x in (in_test or effects) if isinstance(x, State)):
            state.update_in_test = evaluating is not None or not _trains(program)
            effects.setdefault(state, state)
        _finish(effects | _switches(program, effects, in_test))
    return program


class _Model:
    """What the calls of one model in both modes share."""

    def __init__(self) -> None:
        self.inputs = Inputs()
        self.refusals: list[Refusal] = []
        self._states: dict[Hashable, State] = {}

    def call(self, exported: ExportedProgram) -> Effects:
        signature = exported.graph_signature
        walk = Walk(self.inputs.symbols_for(exported), fake_mode(exported))
        given = iter(self.inputs.declare(exported, walk.symbols))
        assumed = list(assumptions(exported, walk.symbols))
        cells: dict[Variable, Cell] = {}
        stored: dict[str | None, Cell] = {}
        values = []
        for spec in signature.input_specs:
            if spec.kind is InputKind.USER_INPUT:
                values.append(next(given))
            else:
                x = self._stored(spec, exported)
                values.append(stored.setdefault(spec.target, cells.setdefault(x, Cell(x))))
        results = values_in(walk.run(exported.graph_module, values))
        returned = list(zip(signature.output_specs, results, strict=True))
        self.refusals += walk.refusals
        for spec, value in returned:  # After `run_decompositions`, writes are outputs.
            if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                stored[spec.target].write(value)
        outputs = [x for spec, x in returned if spec.kind is OutputKind.USER_OUTPUT]
        effects: Effects = {
            name: walk.guarded(as_variable(x))
            for name, x in zip(output_names(exported), outputs, strict=True)
            if x is not None and not isinstance(x, str)
        }
        return _assuming(effects, assumed) | {
            x: cell.read() for x, cell in cells.items() if isinstance(x, State) and cell.was_written
        }

    def _stored(self, spec: InputSpec, exported: ExportedProgram) -> Variable:
        """The variable of a parameter, a buffer or a constant. Tied ones share one."""
        name = str(spec.target)
        tensor: Any = exported.state_dict.get(name, exported.constants.get(name))
        if not isinstance(tensor, torch.Tensor):
            raise ProgramError(f"the model uses {spec.arg.name}, which is no tensor")
        if tensor.is_meta:
            raise ArgumentError(
                f"{name} is on the meta device, and has no values; load the weights first"
            )
        try:
            require_plain(tensor)
        except DTypeError as error:
            raise DTypeError(f"cannot import {name}: {error.message}") from None
        if spec.kind is InputKind.CONSTANT_TENSOR and tensor.numel() <= LARGEST_COMPARED:
            return ops.constant(to_array(tensor))
        key = (tensor.data_ptr() or name, tensor.shape, tensor.stride(), tensor.dtype)
        persistent = name in exported.state_dict
        if (state := self._states.get(key)) is None:
            state = self._states[key] = _new_state(name, tensor, spec.kind is InputKind.PARAMETER)
            state.persistent = persistent
        elif persistent and name not in (state.name, *state.aliases):
            state.aliases, state.persistent = (*state.aliases, name), True
        return state


def _assuming(outputs: Effects, assumed: Sequence[tuple[Size | None, str]]) -> Effects:
    """Outputs that refuse the sizes for which the graph may be wrong.

    An output does not ask for a dim that only the others need, so that logits need no labels.
    """
    if not assumed:
        return outputs
    built, checked = current_block().ops, {}
    all_used = free_symbols(needed_ops(built, outputs.values()))
    for name, x in outputs.items():
        foreign = all_used - free_symbols(needed_ops(built, [x]))
        for excess, text in assumed:
            if excess is not None and excess != 0 and foreign.isdisjoint(symbols_of([excess])):
                check = Check(message=f"the model was exported for {text}", zero=excess)
                x = check(x, ops.ones((), BOOL))
        checked[name] = x
    return checked


def _new_state(name: str, tensor: torch.Tensor, is_parameter: bool) -> State:
    block, shape, dtype = current_block(), tuple(tensor.shape), dtype_of(tensor.dtype)
    if name in block.vars:
        block.relabel(block.vars[name], block.unique_name(name))
    if is_parameter and tensor.is_floating_point():
        state = create_parameter(shape, dtype, name, 0)
        state.trainable = tensor.requires_grad
    else:
        state = create_global_var(shape, 0, dtype, name)
    state.initializer = None  # An array as the initializer would be a second copy.
    state.program.scope[state] = to_array(tensor)
    return state


def _trains(program: Program) -> bool:
    """Whether a model that was exported already shows that it was in training mode."""
    return any(op.random or getattr(op, "training", False) for op in program.global_block().ops)


def _switches(program: Program, training: Effects, testing: Effects) -> Effects:
    """A `by_mode` for each effect that differs in evaluation by more than our own ops' test forms.

    That is so where `forward` has its own `if self.training`, as stochastic depth does.
    """
    if not (shared := [key for key in training if key in testing]):
        return {}
    clone = program.clone(for_test=True)
    pairs = [clone.var(effects[key]) for key in shared for effects in (training, testing)]
    block = clone.global_block()
    numbers = ValueNumbers().of_outputs(prune(block, block.sources(), pairs))
    program.family.discard(clone)
    switches: Effects = {}
    for key, first, second in zip(shared, numbers[::2], numbers[1::2], strict=True):
        if first != second and training[key].type == testing[key].type:
            switches[key] = ByMode()(training[key], testing[key])
        elif first != second:
            warn_at_user_line(
                f"{key} is {training[key].type} in training and {testing[key].type} in evaluation, "
                "so a test clone only turns off its dropout and uses running statistics; "
                "to evaluate, import module.eval()"
            )
    return switches


def _finish(effects: Effects) -> None:
    """Name the outputs, assign the state, and drop all else."""
    block = current_block()
    for name, x in effects.items():
        if isinstance(name, str):
            with building_with(location=x.op.location if x.op else x.declared_at):
                output = ops.identity(x)
            if name in block.vars and block.vars[name].op:
                block.relabel(block.vars[name], block.unique_name("identity"))
            block.relabel(output, f"output.{name}" if name in block.vars else name)
            block.outputs.append(output)
    forward = set(needed_ops(block.ops, block.outputs))
    for state, x in effects.items():
        if isinstance(state, State):
            ops.assign(state, x)
    block.keep_only(block.outputs)
    for op in block.ops:
        op.role = Role.FORWARD if op in forward else Role.UPDATE


def _listed(refusals: Iterable[Refusal]) -> str:
    first: dict[str, Refusal] = {}
    for refusal in refusals:
        first.setdefault(refusal.name, refusal)
    lines = "".join(f"\n  {refusal}" for refusal in first.values())
    return (
        f"the model uses ops that opgraph cannot convert:{lines}\n"
        'torch.compile(model, backend="opgraph") leaves such ops to PyTorch'
    )
