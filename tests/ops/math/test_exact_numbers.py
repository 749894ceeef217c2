"""No float32 gets into float64 work: numbers and dims stay exact, and a program has a default."""

import numpy as np
import pytest
from op_table import Case, rows
from op_table.harness import Built, in_dtype

import opgraph as og

FORMULAS = {
    "quotient": lambda n, m: 2 * np.pi / n,
    "chain": lambda n, m: (1 - 0.1 / n) ** n * 0.3 + 1 / (n - 1),
    "root": lambda n, m: n**-0.5,
    "reciprocal": lambda n, m: n**-2 + 0.5**n,
    "dims": lambda n, m: (n + 1) / n / n**2,
    "floored": lambda n, m: n // 0.3 + n % 0.3 + 9.1 // n + 9.1 % n,
    "numpy": lambda n, m: np.sqrt(2) / n + np.int64(3) / n,
    "functions": lambda n, m: m.log(n) / m.sqrt(n) * m.sin(1 / m.maximum(n, 2)),
}


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("shape", [("n",), ()])
def test_a_named_dim_gives_what_a_fixed_size_gives(program, exe, dtype, shape):
    n, x = og.data("sized", ["n"]).shape[0], og.data("x", shape, dtype)
    fetches = [x * formula(n, og) for formula in FORMULAS.values()]
    fetches += [x * float(formula(7, np)) for formula in FORMULAS.values()]
    found = exe.run(program, {"sized": np.ones(7), "x": np.full((7,) * len(shape), 1.1)}, fetches)
    assert {x.dtype.name for x in found} == {dtype}
    np.testing.assert_allclose(*np.split(np.array(found), 2), 1e-15, 0)


def test_a_weak_number_follows_wherever_it_goes(program, exe):
    x = og.data("x", ["n"], "float64")
    third, state = 1 / x.shape[0], og.create_global_var([], 0, "float64")
    fetches = [
        og.cast(third, "float64"),
        og.assign(state, third),
        og.where(x > 0, third, x)[0],
        og.full_like(x, third)[0],
        x[0] * og.where(og.greater(x.shape[0], 2), third, 0.0),
        og.stack([third, x[0]])[0],
        og.clip(x, max=third)[0],
        og.cond(x[0] > 0, lambda: third, lambda: x[0]),
        og.scan(lambda total, row: (total + 0 * row, None), third, x)[0],
        og.gradients(og.sum(x * third), x)[0][0],
    ]
    found = exe.run(program, {"x": np.ones(3)}, [third, *fetches])
    assert found[0].dtype == "float32"
    assert [float(value) for value in found[1:]] == [1 / 3] * len(fetches)


def test_a_clock_in_a_float64_loop_keeps_its_digits(program, exe):
    def runge_kutta(t, y, dt=0.001):
        slopes = [og.cos(y * 0 + t + part * dt) for part in (0, 0.5, 1)]
        return t + dt, y + dt / 6 * (slopes[0] + 4 * slopes[1] + slopes[2])

    start = og.data("y", [], "float64")
    (clock, scanned), _ = og.scan(lambda c, _: (runge_kutta(*c), None), (0.0, start), length=2000)
    _, looped = og.while_loop(lambda t, y: t < 1.9995, runge_kutta, [0.0, start])
    found = exe.run(program, {"y": 0.0}, [scanned, looped, clock + start])
    np.testing.assert_allclose(found, [np.sin(2), np.sin(2), 2], 1e-12)
    assert clock.dtype == "float32"


def test_a_float32_loop_has_no_float64(program):
    og.scan(lambda t, x: (t + 0.1, x * t), 0.0, og.data("x", ["n"]))
    (loop,) = (op for op in program.global_block().ops if op.type == "scan")
    assert {x.dtype.name for x in loop.step.vars.values()} == {"float32"}


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_all_that_has_no_dtype_to_follow_gets_the_default(dtype):
    with og.program_guard(og.Program(default_dtype=dtype)) as program:
        x, counts = og.data("x", [2, 3]), og.arange(3)
        made = [og.zeros(2), og.ones(2), og.eye(2), og.linspace(0, 1, 3), og.arange(0.0, 2.0)]
        made += [og.rand(2), og.randn(2), og.uniform(2), og.normal(shape=2), og.full(2, 0.1)]
        made += [og.constant([0.1]), og.where(x > 0, 0.1, 0.2), counts / 3, og.sqrt(counts)]
        made += [og.create_parameter([2]), og.create_global_var([], 0), og.sqrt(2), counts * 0.5]
        made += [og.nn.Linear(3, 2)(x), og.nn.BatchNorm1d(3)(x), og.nn.GRU(3, 2)(x)[0]]
        assert {x.dtype.name for x in [*made, *program.parameters()]} == {dtype}
        assert (og.data("narrow", [], "float32") * 0.1).dtype == "float32"
    loaded = og.Program.parse_from_string(program.serialize_to_string())
    assert loaded.clone(for_test=True).default_dtype == dtype


def test_the_default_dtype_is_a_float():
    with pytest.raises(og.DTypeError, match="must be a float, not int32"):
        og.Program(default_dtype="int32")


def promotions(ops):
    """The casts, among `ops` or inside them, of a float32 that is no input to float64."""
    for op in ops:
        if op.type == "cast" and (op.inputs[0].dtype, op.dtype) == ("float32", "float64"):
            yield from [op] if op.inputs[0].op else []
        for block in op.blocks():
            yield from promotions(block.ops)


def test_no_op_and_no_gradient_takes_float64_through_float32():
    leaks = {}
    for key, case in rows(Case).items():
        arrays = in_dtype(case.inputs, "float64")
        if {x.dtype.name for x in arrays if x.dtype.kind == "f"} == {"float64"}:
            built = Built(case, arrays, named=True)
            if all(x.dtype != "float32" for x in built.outputs):
                built.differentiate(built.outputs)
                leaks[key] = list(map(repr, promotions(built.program.global_block().ops)))
    assert len(leaks) > 200
    assert {key: found for key, found in leaks.items() if found} == {}
