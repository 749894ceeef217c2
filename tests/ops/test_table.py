"""Holds every row of the op table to its reference, the compiler, calculus and the file format."""

import numpy as np
import pytest
from op_table import Case, Refusal, normal, rows
from op_table.harness import (
    Built,
    as_list,
    assert_all_close,
    declared_shapes,
    dtypes_of,
    in_dtype,
    op_types,
)

import opgraph as og
from opgraph.compiler.pipeline import optimize
from opgraph.executor.cpu.host import host_target
from opgraph.framework.registry import registered_ops
from opgraph.framework.rewrite import prune

CASES, REFUSALS = rows(Case), rows(Refusal)


def for_cases(condition=lambda case: True):
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=key) for key, case in CASES.items() if condition(case)]
    )


def has_float_input(case):
    kinds = [np.asarray(x).dtype.kind for i, x in enumerate(case.inputs) if i not in case.fixed]
    return "f" in kinds


@for_cases()
def test_value(case):
    assert case.reference or case.verify, "a row needs a reference, or a verify function"
    for dtype in dtypes_of(case):
        arrays = in_dtype(case.inputs, dtype)
        for named in {False, bool(case.named)}:
            built = Built(case, arrays, named)
            found = built.run(arrays, built.outputs)
            if case.verify:
                case.verify(found, arrays)
            if case.reference:
                with np.errstate(all="ignore"):
                    expected = as_list(case.reference(*in_dtype(case.inputs, "float64")))
                    assert_all_close(found, in_dtype(expected, dtype), f"{dtype} output")


@for_cases()
def test_compiled_equals_uncompiled(case):
    variants = [(dtype, False, [case.inputs]) for dtype in dtypes_of(case)]
    variants += [(dtype, bool(case.named), case.edges) for dtype in dtypes_of(case)]
    variants += [(dtypes_of(case)[0], True, [case.inputs])] * bool(case.named)
    programs = {}
    for dtype, named, samples in variants:
        for arrays in (in_dtype(sample, dtype) for sample in samples):
            key = declared_shapes(case, arrays, named), tuple(x.dtype for x in arrays)
            if key not in programs:
                built = Built(case, arrays, named)
                programs[key] = built, built.outputs + built.differentiate(built.outputs)[1]
            built, fetches = programs[key]
            assert_all_close(
                built.run(arrays, fetches, compile=True),
                built.run(arrays, fetches),
                f"for the inputs {built.inputs}, outputs then gradients: number",
            )


@for_cases(lambda case: case.smooth and has_float_input(case))
def test_first_and_second_gradients(case):
    arrays = in_dtype(case.inputs, "float64")
    built = Built(case, arrays, named=bool(case.named))
    targets = built.outputs
    for order in (1, 2):
        targets = [x for x in targets if x.dtype.kind == "f"]
        cotangents, gradients = built.differentiate(targets)
        assert gradients, "the row has no float output; give it smooth=False"
        values = built.run(arrays, cotangents + gradients)
        weights, found = values[: len(cotangents)], values[len(cotangents) :]
        for position, gradient in zip(built.active, found, strict=True):
            direction = normal(*gradient.shape, seed=50 + order + position)
            expected = directional_derivative(built, arrays, targets, weights, position, direction)
            assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-5, abs=1e-6), (
                f"the gradient of order {order} for input {position}"
            )
        targets = gradients


def directional_derivative(built, arrays, targets, weights, position, direction, step=1e-6):
    """That of the weighted sum of `targets`, by central differences."""

    def moved(distance):
        inputs = list(arrays)
        inputs[position] = arrays[position] + distance * direction
        return built.run(inputs, targets)

    sides = zip(weights, moved(step), moved(-step), strict=True)
    return sum(np.sum(weight * (after - before)) for weight, after, before in sides) / (2 * step)


@for_cases(lambda case: case.gradients is not None)
def test_stated_gradients(case):
    arrays = in_dtype(case.inputs, "float32")
    built = Built(case, arrays)
    _, gradients = built.differentiate(built.outputs, weighted=False)
    expected = [np.asarray(x, "float32") for x in case.gradients]
    assert_all_close(built.run(arrays, gradients), expected, "gradient")


@for_cases()
def test_protobuf_round_trip(case):
    arrays = in_dtype(case.inputs, "float32")
    built = Built(case, arrays, named=bool(case.named))
    fetches = built.outputs + built.differentiate(built.outputs)[1]
    saved = built.program.serialize_to_string()
    loaded = og.Program.parse_from_string(saved)
    assert loaded.serialize_to_string() == saved
    before, after = built.run(arrays, fetches), built.run(arrays, fetches, program=loaded)
    for original, restored in zip(before, after, strict=True):
        np.testing.assert_array_equal(restored, original, strict=True)


@pytest.mark.parametrize("compile", [False, True], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize("row", REFUSALS.values(), ids=list(REFUSALS))
def test_refusal(row, compile):
    arrays = in_dtype(row.inputs, "float32")
    with pytest.raises(og.Error) as caught:
        built = Built(row, arrays, named=True)
        built.run(arrays, built.outputs, compile)
    assert row.words
    for words in as_list(row.words):
        assert words in str(caught.value)


def test_no_random_op_is_merged_with_its_twin():
    def draws(built, outputs):
        block = built.program.global_block()
        sources = [x for x in block.vars.values() if x.op is None]
        return sum(op.random for op in optimize(prune(block, sources, outputs), host_target()).ops)

    found = 0
    for key, case in CASES.items():
        built = Built(case, in_dtype(case.inputs, "float32"))
        if any(op.random for op in built.program.global_block().ops):
            once = draws(built, built.outputs)
            with og.program_guard(built.program):
                again = as_list(case.build(*built.inputs))
            assert draws(built, built.outputs + again) == 2 * once, key
            found += once
    assert found >= 10


def test_every_op_has_a_row():
    covered = set()
    for key, case in CASES.items():
        built = Built(case, in_dtype(case.inputs, "float32"), named=bool(case.named))
        covered.update(op.type for op in built.program.global_block().ops)
        if case.covers:
            built.differentiate(built.outputs)
            assert set(case.covers) <= op_types(built.program.global_block().ops), key
            covered.update(case.covers)
    ours = {name for name, op in registered_ops().items() if op.__module__.startswith("opgraph.")}
    assert sorted(ours - covered) == []
