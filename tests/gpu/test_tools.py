"""`opgraph show` and `opgraph profile` for a GPU, and the claims of its target."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

import opgraph as og
from gpu.devices import using
from opgraph.compiler.ir import expr
from opgraph.compiler.target import Claim
from opgraph.executor.debug.listing import listing
from opgraph.executor.debug.profile import profile
from opgraph.framework.registry import op_class
from opgraph.tools.main import main


@pytest.fixture
def saved(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    y = og.softmax(og.nn.Linear(20, 24)(og.data("x", ["n", 20])))
    og.sort(y).values.named("y")
    og.save(program, "model.opg")


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ("kernels", "cuBLAS computes that product"),
        ("graph", "contract("),
        ("loops", "contraction row"),
        ("cuda", "// cuBLAS: linear at "),
        ("cuda", "__global__ void __launch_bounds__(32)\nkernel_"),
        ("ptx", ".visible .entry kernel_"),
    ],
)
def test_each_stage_is_shown_without_a_gpu(saved, stage, words):
    assert words in CliRunner().invoke(main, f"show model.opg --stage {stage} --device cuda").stdout


def test_the_kernels_are_estimated_without_a_gpu(saved):
    line = "show model.opg --device cuda --batch-size 4000"
    product, softmax, *_ = json.loads(CliRunner().invoke(main, f"{line} --json").stdout)["kernels"]
    assert (product["kind"], product["operations"]) == ("product 4000x24x20", 2 * 4000 * 24 * 20)
    assert softmax["blocks"] * softmax["threads"] == 4000 * 32 and softmax["registers"] > 8
    assert re.search(
        r"estimate(?s:.*)\n +1,000 +128 .* softmax", CliRunner().invoke(main, line).stdout
    )


def test_a_step_is_profiled(saved, device):
    with using(device):
        said = CliRunner().invoke(main, "profile model.opg --device cuda --runs 2 --json").stdout
    kernels = json.loads(said)["kernels"]
    assert [x["kind"] for x in kernels] == ["product 32x24x20", "rows", "sort", "rows"]
    assert all(x["seconds"] > 0 and x["calls"] == 1 for x in kernels)


def test_a_profile_takes_the_steps_of_a_run(program, gpu):
    """Through loops of both kinds, a branch, a dim that each trip binds, and an update."""
    xs, total = og.data("xs", ["n", 4]), og.create_global_var([], 0.0)
    chosen, _ = og.scan(lambda c, x: (c + og.sum(og.masked_select(x, x > 2)), None), 0.0, xs)
    last, _ = og.scan(lambda c, x: (c + og.sin(x[0] * 0), None), chosen, xs)
    (grown,) = og.while_loop(lambda c: c < 100, lambda c: [c * 2], [last])
    og.assign(total, total + og.cond(grown > 0, lambda: grown, lambda: -grown))
    feed = {"xs": np.arange(12, dtype="float32").reshape(3, 4)}
    found = profile(program, feed, [], 1, gpu)
    assert (program.scope[total], program.scope.step) == (2 * 126, 2)
    assert [x.calls for x in found.kernels if x.kind == "reference kernel"] == [3]


def test_a_claim_for_the_gpu_is_used_and_retried_without(program, gpu, monkeypatch):
    monkeypatch.setattr(Claim, "registered", list(Claim.registered))

    class MarkedExp(Claim):
        name, op, place, retries = "marked_exp", op_class("exp"), "cuda", True

        def refusal(self, op, fixed):
            return None

        def lower(self, b, op, x):
            def element(i):
                return expr.checked(b.apply("less", x[i], b.number(5, x.dtype)), x[i])

            return b.compute(x.shape, element)

    y = og.exp(og.data("x", [1]))
    assert "marked_exp" in listing(program, [y], "kernels", "cuda")
    assert "marked_exp" not in listing(program, [y], "kernels")
    found = [gpu.run(program, {"x": [n]}, [y])[0][0] for n in (2, 7, 3)]
    np.testing.assert_allclose(found, [2, np.exp(7), 3], 1e-6)
