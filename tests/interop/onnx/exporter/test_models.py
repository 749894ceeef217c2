"""The examples and the benchmark's workloads, exported and run in onnxruntime."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from op_table import integers, normal, uniform
from op_table.exported import Exported, run_session

import opgraph as og

ROOT = Path(__file__).parents[4]
sys.path.append(str(ROOT / "benchmarks"))

from with_opgraph import prepare, training_program  # noqa: E402
from workloads import STANDARD  # noqa: E402


def example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")


def assert_matches(program, fetches, feeds, reference=None):
    exported, exe = Exported(program, fetches), og.Executor(compile=False)
    for feed in feeds:
        expected = exe.run(reference or program.clone(for_test=True), feed, fetches)
        for found, value in zip(exported.run(program, feed, fetches), expected, strict=True):
            np.testing.assert_allclose(found, value, 1e-4, 1e-5 * np.abs(value).max(), strict=True)


def trained(program, feed):
    for _ in range(2):
        og.Executor(compile=False).run(program, feed)
    return program


def test_digits():
    feeds = [{"x": uniform(0, 16, n, 64), "y": integers(0, 10, n)} for n in (7, 1)]
    program = trained(example("digits")["build"](), feeds[0])
    assert_matches(program, ["logits", "digit", "loss"], feeds)


def test_mnist_cnn_and_its_saliency():
    feeds = [{"images": uniform(0, 1, n, 1, 28, 28), "labels": integers(0, 10, n)} for n in (3, 1)]
    program = trained(example("mnist_cnn")["build"](10, width=4), feeds[0])
    with og.program_guard(program):
        (saliency,) = og.gradients(program.objectives[0].loss, "images")
    assert_matches(program, ["digit", saliency], feeds)


def test_oscillator_with_two_derivatives_in_its_loss():
    feeds = [{"t": uniform(0, 1, n, 1)} for n in (9, 1)]
    assert_matches(trained(example("oscillator")["build"](10), feeds[0]), ["u", "loss"], feeds)


def test_a_llama():
    config = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    program = example("generate")["build"](config | {"rope_theta": 100, "rms_norm_eps": 1e-5}, 8)
    session, exe = Exported(program, ["logits"]).session, og.Executor(compile=False)
    caches = {x.name: np.zeros(x.shape) for x in session.get_inputs() if ".cache." in x.name}
    for start, length in (0, 5), (5, 1), (6, 2):
        feed = {"ids": integers(0, 11, 1, length), "start": np.array(start)}
        found = run_session(session, feed | caches)
        caches = {name: found[f"{name}.next"] for name in caches}
        np.testing.assert_allclose(found["logits"], *exe.run(program, feed, ["logits"]), atol=1e-5)


def test_custom_op_matches_its_kernel():
    program, feed = example("custom_op")["build"](), {"volts": normal(6), "measured": normal(6)}
    kernels = trained(program, feed).clone()
    assert_matches(program, ["amps", program.objectives[0].loss], [feed], reference=kernels)


@pytest.mark.parametrize("name", STANDARD)
def test_a_workload(name):
    workload = STANDARD[name]
    program, loss = training_program(workload)
    assert_matches(program, [loss], [prepare(workload.batch(0, None if name == "gates" else 2))])
