"""Translated functions give what Python gives."""

import ctypes
import itertools
from dataclasses import dataclass

import pytest

from opgraph.executor.cpu.codegen.llvm import module_text
from opgraph.executor.cpu.codegen.tables.image import Image
from opgraph.executor.cpu.codegen.tables.translation import symbol_of, translated
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cpu.runtime import jit
from opgraph.executor.cpu.runtime.sizing import LIMIT, Operation, _applied


@dataclass
class Node:
    values: list[int]
    other: "Node | None"


def weighed(node: Node | None, x: int, y: int) -> int:
    total = (x and y) + 10 * (x or y) + 100 * (not x) + (x // y + x % y if y else -abs(x))
    while node:
        for value in node.values:
            if value < min(x, y):
                continue
            if (rest := value - x) > 4:
                break
            total, x = total * 3 + rest, max(x, -value)
        for at in range(1, len(node.values), 2):
            total ^= node.values[at] << 2
        node = node.other
    return total


def native(function):
    name = symbol_of(function)
    library = jit.load(module_text(*translated(function)), host_target(), (name,))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(library.address(name))


def test_statements_and_records():
    shared = [3, -2, 9, 1]
    root = Node(shared, Node([], Node([*shared], Node([-7, 0], None))))
    (_memory, address), function = Image(root).in_memory(), native(weighed)
    for pair in itertools.product([-3, 0, 2, 5], repeat=2):
        assert function(address, *pair) == weighed(root, *pair)


@pytest.mark.parametrize(
    ("operation", "exact"), [(Operation.ADD, int.__add__), (Operation.MULTIPLY, int.__mul__)]
)
def test_sizes_stop_at_the_limit(operation, exact):
    sizes = [sign * x for x in (0, 1, 2**31 - 1, 2**31, 2**32, 2**62, LIMIT) for sign in (1, -1)]
    function = native(_applied)
    for x, y in itertools.product(sizes, repeat=2):
        assert function(operation, x, y) == max(min(exact(x, y), LIMIT), -LIMIT)
