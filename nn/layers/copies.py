"""Copies of layers and of their state, which start with the same values and then train apart."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from ...framework import Parameter, State
from ...framework.context import building, default_main_program
from ...framework.declare import create_global_var, create_parameter
from .module import Module, _Place

M = TypeVar("M", bound=Module)


def copy_state(state: State) -> State:
    """It keeps the initializer too, for a file that holds the graph alone."""
    program = default_main_program()
    value = program.scope[program.var(state)]
    if isinstance(state, Parameter):
        new = create_parameter(state.shape, state.dtype, initializer=0)
        new.trainable = state.trainable
    else:
        new = create_global_var(state.shape, 0, state.dtype, update_in_test=state.update_in_test)
    new.initializer, new.stop_gradient = state.initializer, state.stop_gradient
    new.shards = state.shards
    program.scope[new] = value
    return new


def copy_layer(layer: M) -> M:
    """What is tied within the layer is tied within the copy. Other variables are shared."""
    layers, variables = layer.modules(), default_main_program().global_block().vars.values()
    copies: dict[int, Any] = {id(x): x for x in variables}
    copies |= {id(x): copy_state(x) for x in layer._states().values()}
    copies |= {id(x): object.__new__(type(x)) for x in layers}
    for original in layers:
        attributes = {name: x for name, x in vars(original).items() if name != "_place"}
        vars(copies[id(original)]).update(copy.deepcopy(attributes, copies))
        copies[id(original)]._place = _Place(building.name_scope)
    copies[id(layer)]._rename()
    return copies[id(layer)]
