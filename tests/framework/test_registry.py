"""Registering ops, and choosing among their kernels."""

import pytest

import opgraph as og
from opgraph.framework.runtime.kernels import user_kernel


@pytest.fixture
def twice():
    @og.register
    class Twice(og.OperatorWithKernel):
        type = "twice"

        def infer(self, x):
            return x.type

        def kernel(self, xp, x):
            return x * 2

    return Twice


def test_the_best_fitting_kernel_is_chosen(program, twice):
    def add(label, **key):
        og.register_kernel("twice", **key)(lambda *_: label)

    def chosen(place, dtype, library="reference"):
        op = twice()(og.ones([], dtype)).op.with_attributes(library=library)
        return (kernel := user_kernel(op, place)) and kernel.function()

    add("double", dtype="float64")
    add("gpu", place=og.CUDAPlace(0))
    add("library", dtype="float32", library="fast")
    assert chosen("cpu", "float32") is None
    assert chosen("cpu", "float64") == chosen("cpu", "float64", "fast") == "double"
    assert chosen("cuda", "float64") == "gpu"
    assert chosen("cuda", "float32", "fast") == "library"


def test_a_run_uses_the_kernel_for_its_dtype(program, exe, twice):
    og.register_kernel("twice", og.CPUPlace(), "int32")(lambda op, xp, x: x + 100)
    fetches = [twice()(og.ones([], dtype)) for dtype in ("float32", "int32")]
    assert exe.run(program, {}, fetches) == [2, 101]


def test_a_kernel_is_held_to_its_declared_type(program, exe, twice):
    og.register_kernel("twice")(lambda op, xp, x: x[:1])
    with pytest.raises(og.RunError, match=r"gave float32\[1\], but infer declared float32\[2\]"):
        exe.run(program, {"x": [1, 2]}, [twice()(og.data("x", [2]))])


def test_a_type_cannot_be_taken_twice():
    with pytest.raises(og.ProgramError, match=r"'add' is taken by opgraph\.ops"):
        og.register(type("Mine", (og.CompositeOp,), {"type": "add"}))


def test_an_op_must_be_registered(program, twice):
    class Thrice(twice):
        pass

    with pytest.raises(og.ProgramError, match=r"Thrice is not registered; add @og\.register"):
        Thrice()(og.ones([1]))


def test_unknown_attributes_are_refused(twice):
    with pytest.raises(og.ArgumentError, match="twice has no attribute 'scale'"):
        twice(scale=2)


def test_an_attribute_cannot_hide_a_member_of_every_op(twice):
    for name in {"bound", "backward", "grad", *vars(twice())}:
        with pytest.raises(og.ProgramError, match=f"cannot have an attribute named '{name}'"):
            type("Mine", (og.OperatorWithKernel,), {"__annotations__": {name: float}})
