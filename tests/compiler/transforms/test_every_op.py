"""Forward mode and `vmap` come from the ops' declarations, so they hold for the whole op table."""

import numpy as np
import pytest
from op_table import Case, normal, rows
from op_table.harness import Built, as_list, assert_all_close, in_dtype

import opgraph as og
from opgraph.framework.liveness import all_ops

CASES = rows(Case)


def for_cases(condition):
    chosen = [pytest.param(case, id=key) for key, case in CASES.items() if condition(case)]
    return pytest.mark.parametrize("case", chosen)


def has_derivative(case):
    """A gradient that is scaled on purpose is none."""
    has_float = any(np.asarray(x).dtype == np.float64 for x in case.inputs)
    return has_float


@for_cases(has_derivative)
def test_forward_mode_is_the_transpose_of_the_gradient(case):
    arrays = in_dtype(case.inputs, "float64")
    built = Built(case, arrays, named=bool(case.named))
    cotangents, gradients = built.differentiate(built.outputs)
    if not gradients:
        assert not case.smooth or case.fixed
        return
    directions = [normal(*arrays[at].shape, seed=60 + at) for at in built.active]
    with og.program_guard(built.program):
        targets = [x for x in built.outputs if x.dtype.kind == "f"]
        tangents = og.jvp(targets, [built.inputs[at] for at in built.active], directions)
    assert [x.type for x in tangents] == [x.type for x in targets]
    found = iter(built.run(arrays, [*gradients, *tangents, *cotangents]))
    backward = sum(np.sum(direction * next(found)) for direction in directions)
    forward = sum(
        np.sum(t * g) for t, g in zip([next(found) for _ in tangents], found, strict=True)
    )
    is_narrow = any(x.dtype != np.float64 for x in targets)
    assert forward == pytest.approx(
        backward, rel=1e-5 if is_narrow else 1e-9, abs=1e-9, nan_ok=True
    )


def second_row(x):
    """Other values that the op takes as well, since each row of the table has its own limits."""
    return np.flip(x) if x.dtype.kind != "f" else x * 0.9375


@for_cases(lambda case: len(case.inputs) and case.runs == 1)
def test_vmap_equals_a_loop(case):
    first = in_dtype(case.inputs, "float64")
    single = Built(case, first)
    block = single.program.global_block()
    if single.program.states():
        pytest.skip("it has state")
    fetches = single.outputs + single.differentiate(single.outputs, weighted=False)[1]

    def function(*inputs):
        outputs = as_list(case.build(*inputs))
        targets, active = (
            [x for x in outputs if x.dtype.kind == "f"],
            [inputs[at] for at in single.active],
        )
        found = og.gradients(targets, active) if targets and active else []
        return outputs + [
            og.zeros_like(x) if g is None else g for x, g in zip(active, found, strict=False)
        ]

    positions = range(len(first))
    for mapped in dict.fromkeys([tuple(positions), (0,), (positions[-1],)]):
        second = [second_row(x) if at in mapped else x for at, x in enumerate(first)]
        try:
            expected = [single.run(row, fetches) for row in (first, second)]
        except og.Error:
            second, expected = first, [single.run(first, fetches)] * 2
        with og.program_guard(og.Program()) as program:
            inputs = [
                og.data(f"x{at}", ["rows"] * (at in mapped) + [*x.shape], x.dtype)
                for at, x in enumerate(first)
            ]
            axes = [0 if at in mapped else None for at in positions]
            try:
                outputs = og.vmap(function, axes)(*inputs)
            except og.ShapeError as error:
                assert any(op.binds for op in all_ops(block.ops)), error
                continue
        feed = {
            x: np.stack([first[at], second[at]]) if at in mapped else first[at]
            for at, x in enumerate(inputs)
        }
        found = og.Executor(compile=False).run(program, feed, outputs)
        expected = [np.stack(pair) for pair in zip(*expected, strict=True)]
        if any(op.random for op in block.ops):
            assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
        else:
            assert_all_close(found, expected, f"with rows in {mapped}, outputs then gradients:")
