"""The schemas of ops that onnxruntime adds to the standard, and which `onnx` does not know."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import helper
from onnx.defs import OpSchema

from .node import C, converter, qualified

SCHEMAS: dict[str, OpSchema] = {}

_FLOATS = [f"tensor({name})" for name in ("float", "double", "float16", "bfloat16")]
_INTEGERS = ["tensor(int32)", "tensor(int64)"]
_KINDS = {
    int: OpSchema.AttrType.INT,
    float: OpSchema.AttrType.FLOAT,
    str: OpSchema.AttrType.STRING,
    list[int]: OpSchema.AttrType.INTS,
    list[float]: OpSchema.AttrType.FLOATS,
}


def contributed(
    op_type: str, signature: str, domain: str = "com.microsoft", **attributes: Any
) -> Callable[[C], C]:
    """Decorator: register a converter together with the schema of its op.

    `signature` reads like `"x bias? ids:int -> y"`. A name with `?` is optional. All have one float
    type, except those with `:int`, and those with `:float`, which each have their own. An attribute
    is given by its default, or by its type if it has none.
    """
    inputs, outputs = (list(map(_parameter, side.split())) for side in signature.split("->"))
    types = {x.type_str: _INTEGERS if ":int" in x.type_str else _FLOATS for x in inputs + outputs}
    SCHEMAS[qualified(domain, op_type)] = OpSchema(
        op_type,
        domain,
        1,
        inputs=inputs,
        outputs=outputs,
        type_constraints=[(name, allowed, "") for name, allowed in types.items()],
        attributes=[_attribute(name, value) for name, value in attributes.items()],
    )
    return converter(qualified(domain, op_type), since=0)


def _parameter(text: str) -> OpSchema.FormalParameter:
    options, typed = OpSchema.FormalParameterOption, text.removesuffix("?")
    return OpSchema.FormalParameter(
        typed.partition(":")[0],
        typed if ":" in typed else "T",
        param_option=options.Single if typed == text else options.Optional,
    )


def _attribute(name: str, value: Any) -> OpSchema.Attribute:
    if value in _KINDS:
        return OpSchema.Attribute(name, _KINDS[value], required=False)
    return OpSchema.Attribute(name, helper.make_attribute(name, value))
