"""Programs as text: one line an op."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..context import Role
from ..types.dims import format_shape
from ..variable import Data, Parameter, State

if TYPE_CHECKING:
    from ..block import Block
    from ..operator import OperatorWithKernel

_KINDS = ((Data, "data"), (Parameter, "parameter"), (State, "state"))


def printable(text: str) -> str:
    """`text` with its control characters spelled out, since a name may be any string."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def as_cell(name: str) -> str:
    """A name as a cell of a table, that no spreadsheet takes for a formula."""
    name = printable(name)
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _is_block(value: object) -> bool:
    return hasattr(value, "ops")


def format_attribute(value: object) -> str:
    if isinstance(value, tuple):
        return format_shape(map(format_attribute, value))
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 4 else "..."
    return repr(value) if isinstance(value, str) else str(value)


def format_op(op: OperatorWithKernel) -> str:
    arguments = ["None" if x is None else x.name for x in op.arguments(op.inputs)]
    for name, value in op.attributes.items():
        text = format_attribute(value) if not _is_block(value) else None
        if text and text != format_attribute(getattr(type(op), name, ...)):
            arguments.append(f"{name}={text}")
    results = ", ".join(f"{x.name}: {x.type}" for x in op.outputs)
    notes = [] if op.role is Role.FORWARD else [op.role.value]
    notes += [str(op.location)] if op.location else []
    call = f"{op.type}({', '.join(arguments)})"
    line = f"{results} = {call}" if results else call
    return printable(f"{line}  # {', '.join(notes)}" if notes else line)


def format_block(block: Block, indent: str = "", declarations: bool = True) -> str:
    lines = []
    if declarations:
        for x in block.sources():
            kind = next((word for cls, word in _KINDS if isinstance(x, cls)), "input")
            lines.append(printable(f"{indent}{kind} {x.name}: {x.type}"))
    for op in block.ops:
        lines.append(indent + format_op(op))
        for name, value in op.attributes.items():
            if _is_block(value):
                lines += [f"{indent}  {name}:", format_block(value, indent + "    ")]
    if block.outputs:
        lines.append(printable(f"{indent}return {', '.join(x.name for x in block.outputs)}"))
    return "\n".join(lines)
