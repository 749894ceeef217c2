"""Exported models on other processors, under QEMU. On AArch64 they run the whole op table."""

import numpy as np
import pytest
from native_models import ARM, Exported, Refused, built_caller
from op_table import Case, rows
from op_table.harness import Built, assert_all_close, dtypes_of, in_dtype

import opgraph as og

QEMU = ["qemu-aarch64", "-L", f"/usr/{ARM}"]


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    return built_caller(tmp_path_factory.mktemp("arm"), ARM)


@pytest.mark.parametrize("case", [pytest.param(x, id=key) for key, x in rows(Case).items()])
def test_a_row_and_its_gradients_on_neon(on_arm, tmp_path, case):
    arrays = in_dtype(case.inputs, dtypes_of(case)[0])
    built = Built(case, arrays)
    fetches = built.outputs + built.differentiate(built.outputs)[1]
    test, names = built.program.clone(for_test=True), [x.name for x in fetches]
    try:
        exported = Exported(built.program, tmp_path / "row", names, target=ARM, cpu=None)
    except og.ProgramError as error:
        assert "only a kernel in Python" in str(error)
        pytest.skip("it has a kernel in Python")
    found = exported.run_by([*QEMU, on_arm], built.feed(arrays))
    assert_all_close(
        found, og.Executor(compile=False).run(test, built.feed(arrays), names), "fetch"
    )


def layers():
    with og.program_guard(og.Program()) as program:
        image = og.relu(og.nn.Conv2d(32, 64, 3, padding=1)(og.data("x", [2, 32, 12, 12])))
        words = og.swapaxes(og.flatten(image, 2), 1, 2)
        og.nn.TransformerEncoderLayer(64, 2, 96, batch_first=True)(words).named("y")
    return program.clone(for_test=True), {
        "x": np.random.default_rng(0).normal(size=(2, 32, 12, 12))
    }


@pytest.mark.parametrize(
    ("change", "cpu", "tolerance"),
    [
        (lambda program: program, "cortex-a53", 1e-4),
        (lambda program: og.quantize(program, "int4"), "cortex-a53", 1e-4),
        (lambda program: og.quantize(program, activations="int8"), "neoverse-n1", 0.05),
        (lambda program: og.amp(program, "bfloat16"), "neoverse-v1", 0.05),
    ],
)
def test_whole_layers_on_neon(on_arm, tmp_path, change, cpu, tolerance):
    """Where values are rounded to few bits, a last digit can change the code that one gets."""
    program, feed = layers()
    exported = Exported(program := change(program), tmp_path / "net", ["y"], target=ARM, cpu=cpu)
    found = exported.run_by([*QEMU, "-cpu", "max", on_arm], feed)
    expected = og.Executor(compile=False).run(program, feed, ["y"])
    np.testing.assert_allclose(found, expected, 0, tolerance)


def test_a_processor_that_lacks_the_instructions_is_refused(on_arm, tmp_path):
    program, feed = layers()
    arm = Exported(program, tmp_path / "arm", ["y"], target=ARM, cpu="cortex-a76")
    with pytest.raises(Refused, match="needs a processor with NEON, dotprod"):
        arm.run_by([*QEMU, "-cpu", "cortex-a53", on_arm], feed)
    usual, caller = Exported(program, tmp_path / "usual", ["y"], cpu=None), built_caller(tmp_path)
    for model in ("qemu64", "Nehalem", "SandyBridge"):
        with pytest.raises(Refused, match="needs a processor with AVX2 and FMA"):
            usual.run_by(["qemu-x86_64", "-cpu", model, caller], feed)
    old = Exported(program, tmp_path / "old", ["y"], cpu="nehalem")
    expected = og.Executor(compile=False).run(program, feed, ["y"])
    for exported, model in ((usual, "Haswell"), (old, "Nehalem")):
        found = exported.run_by(["qemu-x86_64", "-cpu", model, caller], feed)
        np.testing.assert_allclose(found, expected, 0, 1e-4)
