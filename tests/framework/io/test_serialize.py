"""A program as a ProgramDesc: nothing is lost, and nothing false is believed."""

import os
import random
import subprocess
import sys
from functools import partial
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opgraph as og
from opgraph.framework.io import serialize
from opgraph.framework.types import dims
from opgraph.proto import framework_pb2 as pb

MODEL = """
import opgraph as og

with og.program_guard(og.Program(seed=-7)) as program:
    x, y = og.data("x", ["batch", 4]), og.data("y", ["batch"], "int64")
    first, second = og.nn.Linear(4, 4), og.nn.Linear(4, 3)
    first.bias.trainable = False
    with og.name_scope("trunk"):
        hidden = og.dropout(first(x), 0.5)
    hidden = og.cond(og.sum(x) > 0, lambda: og.sigmoid(hidden), lambda: hidden * 2)
    hidden, _ = og.scan(lambda h, t: (first(h) * t, None), hidden, og.constant([0.5, 0.25]))
    mean = og.mean(og.reshape(hidden, [-1]))
    mean.stop_gradient = True
    loss = og.cross_entropy(second(hidden - mean).named("logits"), y).named("loss")
    og.gradients(loss, x)
    og.optimizer.Adam(0.1).minimize(loss)
"""
FEED = {"x": np.arange(8).reshape(2, 4) / 8, "y": [0, 2]}


@pytest.fixture
def model():
    names = {}
    exec(compile(MODEL, "/some/folder/model.py", "exec"), names)
    return names["program"]


@pytest.fixture(params=["bytes", "text"])
def reloaded(request):
    def reload(program):
        loaded = partial(getattr(serialize, f"from_{request.param}"), og.Program)(
            getattr(serialize, f"to_{request.param}")(program)
        )
        assert loaded.serialize_to_string() == program.serialize_to_string()
        return loaded

    return reload


@pytest.fixture
def holder():
    @og.register
    class Holder(og.OperatorWithKernel):
        type = "holder"
        value: Any

        def infer(self):
            return ()

    return Holder


def test_a_loaded_program_trains_and_evaluates_like_the_built_one(model, reloaded):
    def history(program):
        exe = og.Executor(compile=False)
        losses = [exe.run(program, FEED, ["loss"]) for _ in range(3)]
        return losses, exe.run(program.clone(for_test=True), FEED, ["logits", "x@GRAD"])

    np.testing.assert_equal(history(reloaded(model)), history(model))


def test_what_no_run_shows_is_kept(model, reloaded):
    def facts(program):
        block, (objective,) = program.global_block(), program.objectives
        return (
            str(program),
            [(op.id, op.role, op.name_scope, op.location) for op in block.ops],
            {name: x.stop_gradient for name, x in block.vars.items()},
            [(x.name, x.trainable) for x in program.parameters()],
            [objective.loss.name, *((p.name, g.name) for p, g in objective.gradients)],
            (program.seed, block.ids.count),
        )

    assert facts(reloaded(model)) == facts(model)


def test_a_loaded_program_is_extended_like_the_built_one(reloaded, exe):
    def extended(program):
        with og.program_guard(program):
            loss = og.sum(og.dropout(og.nn.Linear(4, 4)(program.var("hidden")), 0.5) ** 2)
            og.optimizer.SGD(0.1).minimize(loss)
        exe.run(program, {"x": FEED["x"]})
        return dict(program.scope)

    with og.program_guard(og.Program()) as program:
        og.dropout(og.nn.Linear(4, 4)(og.data("x", ["batch", 4])), 0.5).named("hidden")
    np.testing.assert_equal(extended(reloaded(program)), extended(program))


def test_every_process_writes_the_same_bytes(model, tmp_path):
    script = tmp_path / "model.py"
    script.write_text(MODEL + "print(program.serialize_to_string().hex())")
    model.clone(for_test=True)
    for seed in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        said = subprocess.check_output([sys.executable, script], env=environment, text=True)
        assert bytes.fromhex(said) == model.serialize_to_string()


def test_the_schema_has_a_name_of_its_own():
    assert pb.DESCRIPTOR.name == "opgraph/proto/framework.proto"


n, odd = dims.symbol("n"), dims.symbol('2*n + "é"')


@pytest.mark.parametrize(
    "value",
    [
        (None, False, True, 0, 0.0, "", ()),
        (2**53 + 1, -(2**63), 2**63, -(10**30)),
        (-0.0, float("nan"), float("-inf"), 5e-324, 0.1 + 0.2),
        'line\n"quoted" \\ 字\0',
        ((1, (2, ((), (None,)))), (np.dtype("uint8"), "uint8")),
        (n, "n", odd, 3 - 2 * n * n * odd, dims.minimum(n, (odd + 1) // 2) // n),
        np.array([[-0.0, np.nan], [np.inf, 1e-45]], "float32").T,
        np.array(True),
        np.zeros((0, 3), "int16"),
    ],
    ids=lambda _: "",
)
def test_attributes_keep_their_values_and_types(program, holder, reloaded, value):
    holder(value=value)()
    found = reloaded(program).global_block().ops[0].value
    assert repr(found) == repr(value)
    np.testing.assert_equal(found, value)


def test_a_block_that_ops_share_stays_shared(program, reloaded):
    x = og.data("x", [])
    op = og.cond(x > 0, lambda: og.exp(x), lambda: x).op
    type(op)(if_true=op.if_false, if_false=op.if_true)(*op.inputs)
    *_, first, second = reloaded(program).global_block().ops
    assert first.if_true is second.if_false is not first.if_false


def test_sizes_may_nest_deeper_than_messages(program, reloaded):
    size = n
    for _ in range(60):
        size = (size + 1) // 2
    og.data("x", ["n"])
    og.ones([size]).named("ones")
    loaded = reloaded(program)
    assert_array_equal(og.Executor(compile=False).run(loaded, {"x": [0] * 9}, ["ones"])[0], [1])


@pytest.mark.parametrize("value", [{"a": 1}, print, (1, 2j), np.ones(1, "complex64")])
def test_an_attribute_that_cannot_be_saved_is_named(program, holder, value):
    holder(value=value)()
    with pytest.raises(og.ArgumentError, match=r"(?s)holder's value .* cannot be saved.*built at"):
        program.serialize_to_string()


def test_what_would_not_load_is_not_saved(program):
    @og.register
    class Scaled(og.CompositeOp):
        type = "scaled"
        scale: int

        def decompose(self, x):
            return x * self.scale

    Scaled(scale=0.5)(og.data("x", []))
    with pytest.raises(og.ArgumentError, match=r"scale of scaled is declared as int, but is 0\.5"):
        program.serialize_to_string()


def op_of(desc, type):
    return next(op for op in desc.blocks[0].ops if op.type == type)


def var_of(desc, name):
    return next(var for var in desc.blocks[0].vars if var.name == name)


def value_of(desc, type, name):
    return next(item.value for item in op_of(desc, type).attributes if item.name == name)


def put(items, position, item):
    items[position] = item


def square_repeatedly(desc):
    desc.expressions.add(operands=[{"name": "a"}, {"name": "b"}])
    for _ in range(64):
        last = {"expression": len(desc.expressions) - 1}
        desc.expressions.add(function="FLOORDIV", operands=[last, {"name": "c"}])
        desc.expressions.add(
            function="MIN", operands=[last, {"expression": last["expression"] + 1}]
        )


FAULTS = {
    "version 99.*upgrade": lambda d: setattr(d, "format_version", 99),
    "no block 0": lambda d: d.ClearField("blocks"),
    "'os.system' is not registered.*--plugin": lambda d: setattr(
        op_of(d, "dropout"), "type", "os.system"
    ),
    "'ghost' is used": lambda d: put(op_of(d, "dropout").inputs, 0, "ghost"),
    "'loss' is used, but nothing before": lambda d: put(op_of(d, "dropout").inputs, 0, "loss"),
    r"op \d+ \(dropout\)": lambda d: op_of(d, "dropout").ClearField("inputs"),
    "has 1 outputs, not 0": lambda d: op_of(d, "dropout").ClearField("outputs"),
    "'x' is taken": lambda d: put(op_of(d, "dropout").outputs, 0, "x"),
    "no op makes the variable 'ghost'": lambda d: d.blocks[0].vars.add(name="ghost"),
    "'x' is declared twice": lambda d: d.blocks[0].vars.append(var_of(d, "x")),
    r"declared as float32\[batch, 9\]": lambda d: setattr(
        var_of(d, "logits").shape[1], "number", 9
    ),
    r"no tensor has the shape \[batch, -4\]": lambda d: setattr(
        var_of(d, "x").shape[1], "number", -4
    ),
    "dtype object is not supported": lambda d: setattr(var_of(d, "x"), "dtype", "object"),
    "state needs fixed sizes": lambda d: setattr(var_of(d, "x"), "kind", pb.VarDesc.STATE),
    "initializer does not give": lambda d: setattr(
        var_of(d, "linear_0.bias"), "initializer", var_of(d, "linear_0.weight").initializer
    ),
    "p of dropout is declared as float": lambda d: setattr(
        value_of(d, "dropout", "p"), "text", "x"
    ),
    "dropout has no attribute 'run'": lambda d: op_of(d, "dropout").attributes.add(name="run"),
    "3 bytes are no array": lambda d: setattr(
        value_of(d, "constant", "value").array, "data", b"abc"
    ),
    "block 0 contains itself": lambda d: setattr(value_of(d, "cond", "if_true"), "block", 0),
    "no block 999": lambda d: setattr(value_of(d, "cond", "if_true"), "block", 999),
    "does not come before": lambda d: d.expressions.add(operands=[{"expression": 999}]),
    "too long": square_repeatedly,
    "do not fit their inputs": lambda d: put(d.blocks[0].requests[0].results, 0, "loss"),
    "no parameter and its gradient": lambda d: put(d.objectives[0].parameters, 0, "x"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_false_description_is_refused_with_its_cause(model, cause):
    desc = pb.ProgramDesc.FromString(model.serialize_to_string())
    FAULTS[cause](desc)
    with pytest.raises(og.FileError, match=f"cannot load model.pb: .*{cause}"):
        serialize.from_bytes(og.Program, desc.SerializeToString(), "model.pb")


def test_no_part_of_a_message_is_a_program(program):
    og.optimizer.SGD(0.1).minimize(og.create_parameter([]))
    data = program.serialize_to_string()
    for length in range(len(data)):
        with pytest.raises(og.FileError, match="cut short"):
            og.Program.parse_from_string(data[:length])


def test_a_changed_byte_gives_a_program_or_a_refusal(model):
    data, rng, refusals = model.serialize_to_string(), random.Random(0), 0
    for _ in range(60):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            og.Program.parse_from_string(changed)
        except og.FileError:
            refusals += 1
    assert refusals > 20


def test_newer_text_is_refused_for_its_version_not_for_its_fields():
    with pytest.raises(og.FileError, match=r"version 7.*upgrade"):
        serialize.from_text(og.Program, "novelty: 1\nformat_version: 7\n")
