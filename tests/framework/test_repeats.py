"""An op that repeats an earlier one is copied, in a gradient and in a load. Nobody can tell."""

import gc

import pytest

import opgraph as og
from opgraph.framework.registry import registered_ops
from opgraph.ops.math.elementwise import BinaryOp, UnaryOp
from opgraph.proto import framework_pb2 as pb

ELEMENTWISE = [
    cls
    for cls in registered_ops().values()
    if issubclass(cls, (UnaryOp, BinaryOp)) and "f" in cls.kinds and not cls.attribute_names
]


def differentiated(dtype, shape):
    with og.program_guard(og.Program()) as program:
        x, row = og.data("x", shape, dtype), og.data("row", [3], dtype)
        total = x
        for cls in ELEMENTWISE:
            for turn, other in enumerate([row, row, None]):
                with og.name_scope(f"turn{turn}"):
                    h = og.identity(total)
                    operands = [h, h if other is None else other + og.zeros([], dtype)]
                    result = cls()(*operands[: 1 + issubclass(cls, BinaryOp)])
                    total = og.dropout(og.cast(result, dtype) + total)
        og.gradients(total, [x, row])
    return program


@pytest.mark.parametrize(("dtype", "shape"), [("float32", ["n", 3]), ("float16", [2, 3])])
def test_copied_ops_are_those_that_building_gives(monkeypatch, dtype, shape):
    found = []
    for _ in range(2):
        saved = differentiated(dtype, shape).serialize_to_string()
        loaded = og.Program.parse_from_string(saved)
        assert loaded.serialize_to_string() == saved
        ops = loaded.global_block().ops
        found.append((saved, [(op.symbols, op.requirements, op.linear_inputs) for op in ops]))
        monkeypatch.setattr(og.OperatorWithKernel, "follows_from_types", False)
    assert found[0] == found[1]


def test_a_users_rules_are_called_for_every_op(program):
    calls = []

    @og.register
    class Counted(UnaryOp):
        type = "counted"

        def infer(self, x):
            calls.append("infer")
            return x.type

        def grad(self, g, out, x):
            calls.append("grad")
            return -g

    h = x = og.data("x", [3])
    for _ in range(4):
        h = Counted()(h)
    og.gradients(h, x)
    og.Program.parse_from_string(program.serialize_to_string())
    assert calls == ["infer"] * 4 + ["grad"] * 4 + ["infer"] * 4


def retyped(block):
    block.vars[-1].dtype = "float64"


def renamed(block):
    block.ops[-1].outputs[0] = "tanh_0"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (retyped, r"it gives tanh_3 float32\[3\], which is declared as float64\[3\]"),
        (renamed, "the name 'tanh_0' is taken"),
        (lambda block: block.ops[-1].outputs.append("more"), "tanh has 1 outputs, not 2"),
        (lambda block: block.ops[-1].outputs.pop(), "it has 1 outputs, not 0"),
        (lambda block: block.ops[-1].inputs.append("lost"), "'lost' is used, but nothing"),
        (lambda block: block.ops[-1].inputs.__setitem__(0, "ids"), "tanh takes floats, not ids"),
    ],
)
def test_a_damaged_repeat_is_refused(program, damage, message):
    h, _ = og.data("x", [3]), og.data("ids", [3], "int64")
    for _ in range(4):
        h = og.tanh(h)
    desc = pb.ProgramDesc.FromString(program.serialize_to_string())
    damage(desc.blocks[0])
    with pytest.raises(og.FileError, match=rf"op 3 \(tanh\): {message}"):
        og.Program.parse_from_string(desc.SerializeToString())
    assert gc.isenabled()


def test_attributes_that_are_only_equal_are_saved_apart(program, exe):
    quotients = [1 / og.full([], zero) for zero in (0.0, -0.0)]
    loaded = og.Program.parse_from_string(program.serialize_to_string())
    assert exe.run(loaded, {}, [x.name for x in quotients]) == [float("inf"), float("-inf")]
