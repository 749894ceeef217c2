"""Translates a small subset of Python to LLVM IR, so that the runtime can be read as Python.

Every value is one 64-bit word, and annotations say what it stands for:

- `int` and `bool` are numbers. They wrap around, `>>` shifts in zeros, and x // 0 is 0.
- `list[T]` is the address of words, whose count is in the word before them.
- `bytes` and `bytearray` are the address of bytes. A literal ends in a zero, as C wants it.
- A dataclass is the address of its fields. `None` is the address 0, which is false.

There are assignments, `if`, `while`, `for` over a range or a list, and calls of other such
functions, of `external` ones, and of `len`, `min`, `max`, `abs` and `cast`. A slice `x[n:]` copies
nothing: it moves the address.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import sys
import types
import typing
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, NewType, TypeVar

from .....framework.runtime.random import signed
from .....framework.types.dtypes import INT64
from .. import arithmetic
from ..llvm import Function, Value, bytes_constant, constant

F = TypeVar("F", bound=Callable[..., Any])
CInt = NewType("CInt", int)  # as the result of an external function: it has only 32 bits

_OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.LShift: "shl", ast.RShift: "lshr"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
}
_DIVISIONS = {ast.FloorDiv: "floor_divide", ast.Mod: "remainder"}
_RELATIONS = {
    **{ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"},
    **{ast.Eq: "eq", ast.Is: "eq", ast.NotEq: "ne", ast.IsNot: "ne"},
}
_BYTES = (bytes, bytearray)


def external(declaration: F) -> F:
    """Decorator: it only declares a function of the C library, or one that is built as IR."""
    declaration.is_external = True  # pyright: ignore[reportFunctionMemberAccess]
    return declaration


def symbol_of(function: Callable[..., Any]) -> str:
    if hasattr(function, "is_external"):
        return function.__name__
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def translated(*roots: Callable[..., Any]) -> list[Function]:
    """Those functions, and all that they call."""
    wanted, found = list(roots), []
    for function in wanted:
        found.append((body := _Body(function)).f)
        wanted += [x for x in body.callees if x not in wanted]
    return found


class _Typed(NamedTuple):
    word: Value
    type: Any = int


@functools.cache
def _definitions(module: str) -> dict[str, ast.FunctionDef]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


@functools.cache
def _types_in(holder: Any) -> dict[str, Any]:
    """Those of a function's parameters or a dataclass's fields, without `| None`."""
    hints = typing.get_type_hints(holder).items()
    return {k: x.__args__[0] if isinstance(x, types.UnionType) else x for k, x in hints}


class _Body:
    def __init__(self, function: Callable[..., Any]) -> None:
        node, self._globals = (
            _definitions(function.__module__)[function.__name__],
            function.__globals__,
        )
        self.f = f = Function(symbol_of(function), ["i64"] * len(node.args.args), "i64")
        self.callees: dict[Callable[..., Any], None] = {}
        self._locals: dict[str, _Typed] = {}  # the address of each, and its value's type
        self._loops: list[tuple[str, str]] = []  # where `continue` and `break` lead
        for parameter, word in zip(node.args.args, f.parameters, strict=True):
            self._assign(ast.Name(parameter.arg), _Typed(word, _types_in(function)[parameter.arg]))
        self._run(node.body)
        f.give(0)

    # Statements

    def _run(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            self._statement(node)

    def _statement(self, node: ast.stmt) -> None:
        f = self.f
        match node:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self._value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for pair in zip(targets, list(map(self._value, values)), strict=True):
                    self._assign(*pair)
            case ast.Assign([target], value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, operator, value):
                self._assign(target, self._value(ast.BinOp(target, operator, value)))
            case ast.Return(value):
                f.give(self._word(value) if value else 0)
            case ast.If(test, body, otherwise):
                self._either(test, lambda: self._run(body), lambda: self._run(otherwise))
            case ast.While(test, body):
                with f.forever() as end:
                    f.jump(end, f.compare("eq", self._word(test), 0))
                    self._trip(body, end)
            case ast.For(target, items, body):
                self._for(target, items, body)
            case ast.Continue() | ast.Break():
                f.jump(self._loops[-1][isinstance(node, ast.Break)])
            case _:
                raise NotImplementedError(ast.unparse(node))

    def _either(self, test: ast.expr, first: Callable[[], Any], second: Callable[[], Any]) -> None:
        end = self.f.new_label()
        with self.f.when(self.f.compare("ne", self._word(test), 0)):
            first()
            self.f.jump(end)
        second()
        self.f.place(end)

    def _trip(self, body: list[ast.stmt], end: str) -> None:
        self._loops.append((self.f.new_label(), end))
        self._run(body)
        self.f.place(self._loops.pop()[0])

    def _for(self, target: ast.expr, items: ast.expr, body: list[ast.stmt]) -> None:
        f, end, listed = self.f, self.f.new_label(), None
        if isinstance(items, ast.Call) and self._static(items.func) is range:
            bounds = [constant(0)] * (len(items.args) == 1) + list(map(self._word, items.args))
        else:
            bounds = [constant(0), self._length((listed := self._value(items)).word)]
        with f.loop(*bounds) as at:
            self._assign(target, self._load(self._item(listed, at)) if listed else _Typed(at))
            self._trip(body, end)
        f.place(end)

    def _assign(self, target: ast.expr, value: _Typed) -> None:
        if isinstance(target, ast.Name) and target.id not in self._locals:
            self._locals[target.id] = _Typed(self.f.local("i64"), value.type)
        place = self._place(target)
        word = self.f.convert("trunc", value.word, "i8") if place.type is None else value.word
        self.f.store(word, place.word)

    # Memory. A *place* is an address, with the type of what is there, or None for one byte.

    def _place(self, node: ast.expr) -> _Typed:
        match node:
            case ast.Name(name):
                return self._locals[name]
            case ast.Attribute(holder, name):
                record = self._value(holder)
                at = [x.name for x in dataclasses.fields(record.type)].index(name)
                return _Typed(self._pointer(record.word, "i64", at), _types_in(record.type)[name])
            case ast.Subscript(items, index):
                return self._item(self._value(items), self._word(index))
        raise NotImplementedError(ast.unparse(node))

    def _item(self, items: _Typed, at: Value) -> _Typed:
        if items.type in _BYTES:
            return _Typed(self._pointer(items.word, "i8", at), None)
        (element,) = items.type.__args__
        element = element.__args__[0] if isinstance(element, types.UnionType) else element
        return _Typed(self._pointer(items.word, "i64", at), element)

    def _pointer(self, address: Value, element: str, at: Value | int) -> Value:
        return self.f.offset(self.f.convert("inttoptr", address, "ptr"), element, at)

    def _load(self, place: _Typed) -> _Typed:
        if place.type is None:
            return _Typed(self.f.convert("zext", self.f.load(place.word, "i8"), "i64"))
        return _Typed(self.f.load(place.word, "i64"), place.type)

    def _length(self, address: Value) -> Value:
        return self.f.load(self._pointer(address, "i64", -1), "i64")

    # Expressions

    def _static(self, node: ast.expr) -> Any:
        """What a constant, a type or a function's name stands for, or else `NotImplemented`."""
        for part in ast.walk(node):
            if (
                isinstance(part, ast.Call | ast.NamedExpr)
                or getattr(part, "id", "") in self._locals
            ):
                return NotImplemented
        return eval(ast.unparse(node), self._globals)

    def _constant(self, value: Any) -> _Typed:
        if isinstance(value, bytes):
            name = f"text.{len(value)}.{zlib.crc32(value)}"
            self.f.declarations[name] = bytes_constant(name, value + b"\0")
        elif callable(value):
            name = symbol_of(value)
        else:
            return _Typed(constant(signed(int(value or 0))))
        return _Typed(self.f.convert("ptrtoint", Value("ptr", 1, f"@{name}"), "i64"), bytes)

    def _word(self, node: ast.expr) -> Value:
        return self._value(node).word

    def _value(self, node: ast.expr) -> _Typed:
        f = self.f
        if (known := self._static(node)) is not NotImplemented:
            return self._constant(known)
        match node:
            case ast.Subscript(items, ast.Slice(ast.expr() as start)):
                whole = self._value(items)
                first = self._item(whole, self._word(start)).word
                return _Typed(f.convert("ptrtoint", first, "i64"), whole.type)
            case ast.NamedExpr(target, value):
                self._assign(target, found := self._value(value))
                return found
            case ast.BinOp(left, operator, right):
                x, y, kind = self._word(left), self._word(right), type(operator)
                if kind in _DIVISIONS:
                    return _Typed(arithmetic.apply(f, _DIVISIONS[kind], INT64, [x, y]))
                return _Typed(f.binary(_OPERATORS[kind], x, y))
            case ast.UnaryOp(ast.Not(), x):
                return self._value(ast.Compare(x, [ast.Eq()], [ast.Constant(0)]))
            case ast.UnaryOp(ast.USub(), x):
                return _Typed(f.sub(constant(0), self._word(x)))
            case ast.Compare(left, [relation], [right]):
                holds = f.compare(_RELATIONS[type(relation)], self._word(left), self._word(right))
                return _Typed(f.convert("zext", holds, "i64"))
            case ast.BoolOp(operator, operands):
                return self._first_deciding(
                    operands, "ne" if isinstance(operator, ast.Or) else "eq"
                )
            case ast.IfExp(test, first, second):
                return self._chosen(test, first, second)
            case ast.Call(callee, arguments):
                return self._call(self._static(callee), arguments)
        return self._load(self._place(node))

    def _first_deciding(self, operands: list[ast.expr], relation_to_zero: str) -> _Typed:
        result, end, found = self.f.cell(0), self.f.new_label(), list[_Typed]()
        for operand in operands:
            found.append(self._value(operand))
            result.set(found[-1].word)
            self.f.jump(end, self.f.compare(relation_to_zero, found[-1].word, 0))
        self.f.place(end)
        return _Typed(result.get(), found[0].type)

    def _chosen(self, test: ast.expr, first: ast.expr, second: ast.expr) -> _Typed:
        result, found = self.f.cell(0), list[_Typed]()

        def take(node: ast.expr) -> None:
            found.append(self._value(node))
            result.set(found[-1].word)

        self._either(test, lambda: take(first), lambda: take(second))
        return _Typed(result.get(), found[0].type)

    def _call(self, callee: Any, arguments: list[ast.expr]) -> _Typed:
        f = self.f
        if callee is typing.cast:
            return _Typed(self._word(arguments[1]), self._static(arguments[0]))
        words = list(map(self._word, arguments))
        if callee is len:
            return _Typed(self._length(*words))
        if callee in (min, max):
            return _Typed(functools.reduce(f.min if callee is min else f.max, words))
        if callee is abs:
            return _Typed(f.max(words[0], f.sub(constant(0), words[0])))
        if not hasattr(callee, "is_external"):
            self.callees[callee] = None
        if (result := _types_in(callee)["return"]) is CInt:
            return _Typed(f.convert("sext", f.call(symbol_of(callee), "i32", *words), "i64"))
        return _Typed(f.call(symbol_of(callee), "i64", *words), result)
