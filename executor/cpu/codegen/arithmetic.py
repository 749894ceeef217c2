"""The loop IR's scalar functions as LLVM instructions, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Sequence

from ....framework.types.dtypes import DType, is_float
from .llvm import Function, Value, constant, element_of, suffix_of

# For floats, for integers and for bools.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "or"),
    "subtract": ("fsub", "sub", "xor"),
    "multiply": ("fmul", "mul", "and"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "shift_right_logical": ("", "lshr", ""),
}
_PREDICATES = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "roundeven",
    "trunc": "trunc",
    "multiply_add": "fmuladd",
}


def apply(f: Function, name: str, dtype: DType, operands: Sequence[Value]) -> Value:
    """`dtype` is that of the last operand. All operands have the same number of lanes."""
    x, y, signed = operands[0], operands[-1], dtype.kind == "i"
    if name == "where":
        return f.select(*operands)
    if name in _INSTRUCTIONS:
        kind = 0 if x.is_float else 2 if x.element == "i1" else 1
        return f.binary(_INSTRUCTIONS[name][kind], x, y)
    if name in _PREDICATES:
        predicate = _PREDICATES[name]
        if x.is_float:
            return f.compare("une" if predicate == "ne" else f"o{predicate}", x, y)
        sign = "" if predicate in ("eq", "ne") else "s" if signed else "u"
        return f.compare(sign + predicate, x, y)
    if is_float(dtype):
        return _float_function(f, name, operands)
    return _integer_function(f, name, dtype, x, y)


def _float_function(f: Function, name: str, operands: Sequence[Value]) -> Value:
    x, y = operands[0], operands[-1]
    if name in _INTRINSICS:
        return f.intrinsic(_INTRINSICS[name], *operands)
    if name == "divide":
        return f.binary("fdiv", x, y)
    if name == "negative":
        return f.emit(x.element, x.lanes, f"fneg {x}")
    if name in ("maximum", "minimum"):
        # One instruction on x86, which gives x if either is NaN. A constant is seldom one.
        chosen = f.select(f.compare("ogt" if name == "maximum" else "olt", y, x), y, x)
        return f.select(f.compare("uno", y, y), y, chosen)
    library_name = name + "f" * (x.element == "float")
    lanes = ([f.extract(operand, lane) for operand in operands] for lane in range(x.lanes))
    return f.pack([f.call(library_name, x.element, *scalars) for scalars in lanes])


def _integer_function(f: Function, name: str, dtype: DType, x: Value, y: Value) -> Value:
    signed, zero = dtype.kind == "i", constant(0, x.element, x.lanes)
    match name:
        case "maximum" | "minimum":
            return f.intrinsic(("s" if signed else "u") + name[:3], x, y)
        case "negative":
            return f.sub(zero, x)
        case "abs":
            return f.max(x, f.sub(zero, x)) if signed else x
        case "bitwise_not":
            return f.binary("xor", x, -1)
        case "floor" | "ceil" | "round" | "trunc":
            return x
        case "bitwise_right_shift" if signed:
            farthest = constant(8 * dtype.itemsize - 1, x.element, x.lanes)
            return f.binary("ashr", x, f.intrinsic("umin", y, farthest))
        case "bitwise_left_shift" | "bitwise_right_shift":
            shifted = f.binary("shl" if name == "bitwise_left_shift" else "lshr", x, y)
            return f.select(f.compare("ult", y, 8 * dtype.itemsize), shifted, zero)
        case "floor_divide" | "remainder" | "fmod":
            return _divide(f, name, signed, x, y)
        case "pow":
            return _power(f, dtype, x, y)
    raise KeyError(f"{name} is not defined for {dtype}")


def _divide(f: Function, name: str, signed: bool, x: Value, y: Value) -> Value:
    """Avoids the divisors on which the processor can trap: 0, and -1."""
    special = f.compare("eq", y, 0)
    if signed:
        special = f.binary("or", special, f.compare("eq", y, -1))
    divisor = f.select(special, constant(1, x.element, x.lanes), y)
    rest = f.binary("srem" if signed else "urem", x, divisor)
    other_sign = constant(0, "i1", x.lanes)
    if signed:
        other_sign = f.compare("slt", f.binary("xor", rest, divisor), 0)
    overshot = f.binary("and", f.compare("ne", rest, 0), other_sign)
    if name != "floor_divide":
        return rest if name == "fmod" else f.select(overshot, f.add(rest, divisor), rest)
    quotient = f.binary("sdiv" if signed else "udiv", x, divisor)
    return f.select(special, f.mul(x, y), f.select(overshot, f.sub(quotient, 1), quotient))


def _power(f: Function, dtype: DType, x: Value, y: Value) -> Value:
    """By squaring. As in PyTorch, a negative exponent gives 0 unless the base is 1 or -1."""
    result, base, bits = f.cell(constant(1, x.element, x.lanes)), f.cell(x), f.cell(y)
    with f.forever() as done:
        f.jump(done, f.binary("xor", f.any(f.compare("ne", bits.get(), 0)), 1))
        odd = f.convert("trunc", bits.get(), "i1")
        result.set(f.select(odd, f.mul(result.get(), base.get()), result.get()))
        base.set(f.mul(base.get(), base.get()))
        bits.set(f.binary("lshr", bits.get(), 1))
    if dtype.kind != "i":
        return result.get()
    unit = f.binary("or", f.compare("eq", x, 1), f.compare("eq", x, -1))
    return f.select(f.binary("or", unit, f.compare("sge", y, 0)), result.get(), 0)


def cast(f: Function, x: Value, source: DType, target: DType) -> Value:
    if source == target:
        return x
    element = element_of(target)
    if target.kind == "b":
        return f.compare("une" if x.is_float else "ne", x, 0)
    if is_float(target):
        if x.is_float:
            widens = target.itemsize > source.itemsize
            return f.convert("fpext" if widens else "fptrunc", x, element)
        return f.convert("sitofp" if source.kind == "i" else "uitofp", x, element)
    if x.is_float:
        return _truncated(f, x, element)
    return _resized(f, x, element, "sext" if source.kind == "i" else "zext")


def _resized(f: Function, x: Value, element: str, widening: str = "sext") -> Value:
    if x.element == element:
        return x
    return f.convert("trunc" if int(element[1:]) < int(x.element[1:]) else widening, x, element)


def _truncated(f: Function, x: Value, element: str) -> Value:
    """As by way of an int64. Few processors can do that to a vector, so an int32 is tried first."""

    def exceeds(bits: int) -> Value:
        return f.compare("uge", f.intrinsic("fabs", x), constant(2.0**bits, x.element, x.lanes))

    result = f.cell(_resized(f, f.convert("fptosi", x, "i32"), element))
    with f.when(f.any(exceeds(31))):
        lowest = constant(-(2**63), "i64", x.lanes)
        result.set(
            _resized(f, f.select(exceeds(63), lowest, f.convert("fptosi", x, "i64")), element)
        )
    return result.get()


def masked(f: Function, operation: str, *operands: Value, like: Value) -> Value:
    """One of LLVM's masked loads and stores, of vectors like `like`."""
    pointer = next(x for x in operands if x.element == "ptr")
    types = suffix_of(like.element, like.lanes), suffix_of("ptr", pointer.lanes)
    name = ".".join(("llvm.masked", operation, *types))
    if operation in ("store", "scatter"):
        return f.call(name, "void", *operands)
    return f.call(name, like.element, *operands, lanes=like.lanes)
