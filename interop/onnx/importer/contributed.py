"""Schemas that `onnx` lacks: of onnxruntime's own ops, and of those on trial until opset 9."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import helper
from onnx.defs import OpSchema

from ....framework.errors import ArgumentError
from .node import C, Node, Value, converter, qualified

SCHEMAS: dict[str, OpSchema] = {}

_FLOATS = [f"tensor({name})" for name in ("float", "double", "float16", "bfloat16")]
_INTEGERS = ["tensor(int32)", "tensor(int64)"]
_TYPES = {
    "int": _INTEGERS,
    "any": [*_FLOATS, *_INTEGERS, "tensor(bool)", "tensor(int8)", "tensor(uint8)"],
}
_KINDS = {
    int: OpSchema.AttrType.INT,
    float: OpSchema.AttrType.FLOAT,
    str: OpSchema.AttrType.STRING,
    list[int]: OpSchema.AttrType.INTS,
    list[str]: OpSchema.AttrType.STRINGS,
    list[float]: OpSchema.AttrType.FLOATS,
}


def contributed(
    op_type: str, signature: str, domain: str = "com.microsoft", **attributes: Any
) -> Callable[[C], C]:
    """Decorator: register a converter together with the schema of its op.

    `signature` reads like `"x bias? scale:V ids:int cache! -> y"`. A name with `?` is optional,
    and one with `*` repeats. One with `!` is refused, and the converter does not get it. Names
    share one float type unless they have another letter, `int` or `any`. An attribute is given by
    its default, or else by its type.
    """
    inputs, outputs = (side.split() for side in signature.split("->"))
    formal = [_parameter(text) for text in inputs + outputs]
    types = {x.type_str: _TYPES.get(x.type_str.split()[0], _FLOATS) for x in formal}
    SCHEMAS[qualified(domain, op_type)] = OpSchema(
        op_type,
        domain,
        1,
        inputs=formal[: len(inputs)],
        outputs=formal[len(inputs) :],
        type_constraints=[(name, allowed, "") for name, allowed in types.items()],
        attributes=[_attribute(name, value) for name, value in attributes.items()],
    )

    def add(convert: C) -> C:
        @converter(qualified(domain, op_type), since=0)
        def _(node: Node, *values: Value) -> Any:
            named = [*zip(inputs + inputs[-1:] * len(values), values, strict=False)]
            for text, x in named:
                if x is not None and text.endswith("!"):
                    raise ArgumentError(f"its input {text[:-1]} is not supported")
            return convert(node, *(x for text, x in named if "!" not in text))

        return convert

    return add


def _parameter(text: str) -> OpSchema.FormalParameter:
    name, _, kind = text.replace("!", ":any").rstrip("?*").partition(":")
    options = OpSchema.FormalParameterOption
    marks = {"?": options.Optional, "!": options.Optional, "*": options.Variadic}
    return OpSchema.FormalParameter(
        name,
        f"{kind} {name}" if kind in _TYPES else kind or "T",
        param_option=marks.get(text[-1], options.Single),
        is_homogeneous=text[-1] != "*",
    )


def _attribute(name: str, value: Any) -> OpSchema.Attribute:
    if value in _KINDS:
        return OpSchema.Attribute(name, _KINDS[value], required=False)
    return OpSchema.Attribute(name, helper.make_attribute(name, value))
