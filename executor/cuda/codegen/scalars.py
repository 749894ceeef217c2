"""The loop IR's numbers, casts and scalar functions as expressions of CUDA C."""

from __future__ import annotations

from collections.abc import Sequence

from ....framework.types.dtypes import DType, Number

_TYPES = {
    "bool": "bool",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "i64",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float32": "float",
    "float64": "double",
}
_INFINITY = "__longlong_as_double(0x7ff0000000000000LL)"
_NAN = "__longlong_as_double(0x7ff8000000000000LL)"
_HALVES = ("float16", "bfloat16")
_OPERATORS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "floor_divide", "remainder")
_LIBRARY_NAMES = {"abs": "fabs", "round": "rint", "multiply_add": "fma"}
BITCASTS = {  # by the type that they give
    "i64": "__double_as_longlong",
    "double": "__longlong_as_double",
    "int": "__float_as_int",
    "float": "__int_as_float",
}


def type_of(dtype: DType) -> str:
    return _TYPES[dtype.name]


def stored_type(dtype: DType) -> str:
    """A bool is held as a byte, since a fed one may be any byte."""
    return "unsigned char" if dtype.kind == "b" else type_of(dtype)


def literal(value: Number, dtype: DType) -> str:
    name = type_of(dtype)
    if dtype.kind in "biu":
        return f"({name}){int(value) % 2**64}ULL" if value < 0 else f"({name}){int(value)}LL"
    number = float(value).hex().replace("inf", _INFINITY).replace("nan", _NAN)
    return f"to_{name}((float){number})" if name in _HALVES else f"({name}){number}"


def cast(x: str, source: DType, target: DType) -> str:
    name = type_of(target)
    if source.name in _HALVES:
        x = f"widen({x})"
    if name in _HALVES:
        return f"to_{name}((float){x})"
    if target.kind in "iu" and source.kind not in "biu":
        x = f"to_integer({x})"
    return f"({name}){x}"


def apply(name: str, dtype: DType, operands: Sequence[str]) -> str:
    """`dtype` is that of the last operand."""
    listed = ", ".join(operands)
    if name == "where":
        return "{} ? {} : {}".format(*operands)
    if name in _OPERATORS:
        return f" {_OPERATORS[name]} ".join(operands)
    if dtype.kind in "biu" and name in ("floor", "ceil", "round", "trunc"):
        return listed
    if dtype.kind in "biu" or name in (*_ARITHMETIC, "maximum", "minimum"):
        return f"op_{name}({listed})"
    return f"{_LIBRARY_NAMES.get(name, name)}{'f' * (dtype.itemsize == 4)}({listed})"
