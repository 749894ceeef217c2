"""Writes LLVM IR as text. That is several times quicker than building it of objects."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from ....framework.types.dtypes import DType, Number

_FLOATS = {"float": "f32", "double": "f64"}


class Value(NamedTuple):
    """A scalar, or with more than one lane a vector."""

    element: str
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    def __str__(self) -> str:
        return f"{type_of(self.element, self.lanes)} {self.name}"


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix_of(element: str, lanes: int) -> str:
    """How the name of an overloaded intrinsic spells a type."""
    return ("" if lanes == 1 else f"v{lanes}") + {**_FLOATS, "ptr": "p0"}.get(element, element)


def stored_element(dtype: DType) -> str:
    """A half is held as its bits."""
    if dtype.kind == "f" and dtype.itemsize > 2:
        return "float" if dtype.itemsize == 4 else "double"
    return f"i{8 * dtype.itemsize}"


def element_of(dtype: DType) -> str:
    return "i1" if dtype.kind == "b" else stored_element(dtype)


def constant(value: Number, element: str = "i64", lanes: int = 1) -> Value:
    # LLVM spells a float of either width as the bits of a double.
    text = f"0x{struct.pack('>d', value).hex()}" if element in _FLOATS else str(int(value))
    return Value(element, lanes, text if lanes == 1 else f"splat ({element} {text})")


def vector(values: Sequence[int], element: str = "i32") -> Value:
    return Value(element, len(values), f"<{', '.join(f'{element} {v}' for v in values)}>")


def _value(x: Value | int, like: Value | None = None) -> Value:
    if isinstance(x, Value):
        return x
    return constant(x, like.element, like.lanes) if like else constant(x)


class Cell(NamedTuple):
    """A variable that can be set again. LLVM turns it into registers."""

    function: Function
    address: Value
    first: Value  # Its later values have the same type.

    def get(self) -> Value:
        return self.function.load(self.address, self.first.element, self.first.lanes)

    def set(self, value: Value | int) -> None:
        self.function.store(_value(value, self.first), self.address)


class Function:
    """One function. Where a value is expected, a Python int stands for a constant."""

    def __init__(self, name: str, parameters: Sequence[str], result: str = "void") -> None:
        self.name, self.result = name, result
        self.parameters = [Value(element, 1, f"%p{at}") for at, element in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def text(self) -> str:
        header = f"define {self.result} @{self.name}({', '.join(map(str, self.parameters))}) #0 {{"
        end = "ret void" if self.result == "void" else "unreachable"
        return "\n".join([header, *self._entry, *self._lines, f"  {end}", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, element: str, lanes: int, instruction: str) -> Value:
        self._count += 1
        self._lines.append(f"  %v{self._count} = {instruction}")
        return Value(element, lanes, f"%v{self._count}")

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit at the start of the function, where every later line can see the result."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    # Arithmetic

    def binary(self, operator: str, x: Value, y: Value | int) -> Value:
        return self.emit(x.element, x.lanes, f"{operator} {x}, {_value(y, x).name}")

    def add(self, x: Value, y: Value | int) -> Value:
        return x if y == 0 else self.binary("add", x, y)

    def sub(self, x: Value, y: Value | int) -> Value:
        return self.binary("sub", x, y)

    def mul(self, x: Value, y: Value | int) -> Value:
        return x if y == 1 else self.binary("mul", x, y)

    def min(self, x: Value, y: Value | int) -> Value:
        return self.intrinsic("smin", x, _value(y, x))

    def max(self, x: Value, y: Value | int) -> Value:
        return self.intrinsic("smax", x, _value(y, x))

    def ceil_divide(self, x: Value, unit: int) -> Value:
        """For an `x` that is not negative."""
        return self.binary("udiv", self.add(x, unit - 1), unit)

    def compare(self, predicate: str, x: Value, y: Value | int) -> Value:
        kind = "fcmp" if x.is_float else "icmp"
        return self.emit("i1", x.lanes, f"{kind} {predicate} {x}, {_value(y, x).name}")

    def select(self, condition: Value, x: Value, y: Value | int) -> Value:
        return self.emit(x.element, x.lanes, f"select {condition}, {x}, {_value(y, x)}")

    def convert(self, operator: str, x: Value, element: str) -> Value:
        return self.emit(element, x.lanes, f"{operator} {x} to {type_of(element, x.lanes)}")

    def reinterpret(self, x: Value, element: str, lanes: int) -> Value:
        return self.emit(element, lanes, f"bitcast {x} to {type_of(element, lanes)}")

    def call(
        self, callee: str | Value, element: str, *arguments: Value | int, lanes: int = 1
    ) -> Value:
        values, result = [_value(x) for x in arguments], type_of(element, lanes)
        if isinstance(callee, str):
            types = ", ".join(x.type for x in values)
            self.declarations[callee] = f"declare {result} @{callee}({types})"
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {result} {name}({', '.join(map(str, values))})"
        if element != "void":
            return self.emit(element, lanes, instruction)
        self.do(instruction)
        return Value(element, 1, "")

    def intrinsic(self, name: str, x: Value, *others: Value) -> Value:
        callee = f"llvm.{name}.{suffix_of(x.element, x.lanes)}"
        return self.call(callee, x.element, x, *others, lanes=x.lanes)

    # Vectors

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return Value(x.element, lanes, f"splat ({x})")
        first = self.insert(Value(x.element, lanes, "poison"), x, 0)
        picks = f"<{lanes} x i32> zeroinitializer"
        return self.emit(x.element, lanes, f"shufflevector {first}, {first}, {picks}")

    def insert(self, into: Value, x: Value, lane: int) -> Value:
        return self.emit(x.element, into.lanes, f"insertelement {into}, {x}, i32 {lane}")

    def extract(self, x: Value, lane: int) -> Value:
        return x if x.lanes == 1 else self.emit(x.element, 1, f"extractelement {x}, i32 {lane}")

    def pack(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        packed = Value(scalars[0].element, len(scalars), "poison")
        for lane, x in enumerate(scalars):
            packed = self.insert(packed, x, lane)
        return packed

    def shuffle(self, x: Value, y: Value, picks: Sequence[int]) -> Value:
        """The lanes `picks` of `x` followed by `y`."""
        if len(picks) == 1:
            return self.extract(x, picks[0])
        return self.emit(x.element, len(picks), f"shufflevector {x}, {y}, {vector(picks)}")

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.reduce("or", mask)

    def reduce(self, operator: str, x: Value) -> Value:
        callee = f"llvm.vector.reduce.{operator}.{suffix_of(x.element, x.lanes)}"
        return self.call(callee, x.element, x)

    # Memory

    def offset(self, base: Value, element: str, index: Value | int) -> Value:
        if index == 0:
            return base
        index = _value(index)
        return self.emit("ptr", index.lanes, f"getelementptr {element}, {base}, {index}")

    def load(self, address: Value, element: str, lanes: int = 1, alignment: int = 1) -> Value:
        type = type_of(element, lanes)
        return self.emit(element, lanes, f"load {type}, {address}, align {alignment}")

    def store(
        self, value: Value, address: Value, alignment: int = 1, volatile: bool = False
    ) -> None:
        self.do(f"store {'volatile ' * volatile}{value}, {address}, align {alignment}")

    def prefetch(self, address: Value) -> None:
        """Any address will do, since this cannot fault."""
        self.call("llvm.prefetch.p0", "void", address, *(constant(n, "i32") for n in (0, 3, 1)))

    def word(self, table: Value, index: Value | int, element: str = "i64") -> Value:
        """An entry of a table of 64-bit words."""
        return self.load(self.offset(table, "i64", index), element, 1, 8)

    def local(self, type: str) -> Value:
        with self.at_entry():
            return self.emit("ptr", 1, f"alloca {type}, align 64")

    def cell(self, first: Value | int) -> Cell:
        first = _value(first)
        cell = Cell(self, self.local(first.type), first)
        cell.set(first)
        return cell

    # Control flow

    def new_label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def place(self, label: str) -> None:
        """Start a block, falling into it from the lines before."""
        self._lines += [f"  br label %{label}", f"{label}:"]

    def jump(self, label: str, condition: Value | None = None) -> None:
        rest = self.new_label()
        target = f"{condition}, label %{label}, label %{rest}" if condition else f"label %{label}"
        self._lines += [f"  br {target}", f"{rest}:"]

    def give(self, value: Value | int) -> None:
        self._lines += [f"  ret {_value(value)}", f"{self.new_label()}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self.new_label(), self.new_label()
        self._lines += [f"  br {condition}, label %{then}, label %{after}", f"{then}:"]
        yield
        self.place(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop, left by a jump to the label that it yields."""
        head, after = self.new_label(), self.new_label()
        self.place(head)
        yield after
        self.jump(head)
        self.place(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        is_entered = isinstance(start, int) and isinstance(stop, int) and start < stop
        match start, stop, step:
            case int(), int(), int() if start < stop <= start + step:  # a single turn
                yield constant(start)
                return
        counter, body = self.cell(start), self.new_label()
        with nullcontext() if is_entered else self.when(self.compare("slt", _value(start), stop)):
            self.place(body)
            current = counter.get()
            yield current
            following = self.binary("add nsw", current, step)
            counter.set(following)
            self.jump(body, self.compare("slt", following, stop))


def bytes_constant(name: str, content: bytes) -> str:
    """The definition of read-only bytes. Those of an array start on a cache line."""
    spelt, alignment = "\\" + content.hex("\\"), 64 if len(content) > 256 else 8
    return f'@{name} = private constant [{len(content)} x i8] c"{spelt}", align {alignment}'


def module_text(*functions: Function) -> str:
    declared = {name: line for f in functions for name, line in f.declarations.items()}
    outside = [line for name, line in declared.items() if all(name != f.name for f in functions)]
    attributes = 'attributes #0 = { nounwind "prefer-vector-width"="512" }'
    return "\n".join([*(function.text() for function in functions), *outside, attributes, ""])
