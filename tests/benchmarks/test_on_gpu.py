"""The script for a machine with a GPU carries on past failures, and the GPU's table is right."""

import json
import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import on_gpu
from measure import Comparison, Figures
from report import Results, gpu_markdown


def test_a_stage_ends_in_one_of_four_ways(tmp_path):
    stages = on_gpu.Stages(tmp_path, "", 600)
    assert stages.run("good", ["-c", "print('first\\nlast')"], 60) == "ok"
    assert stages.run("bad", ["-c", "1 / 0"], 60) == "FAILED"
    assert stages.run("slow", ["-c", "import signal; signal.pause()"], 1) == "out of time"
    assert stages.run("late", ["-c", ""], 0) == "not run"
    assert [stages.last_line(name) for name in ("good", "late")] == ["last", ""]


def test_figures_are_gathered_past_failures(tmp_path):
    class Canned(on_gpu.Stages):
        def run(self, name, arguments, seconds):
            figures = {"opgraph": {"rounds": [1e-3, 2e-3, 9e-3]}, "jax": {"rounds": [4e-3]}}
            saved = {"workloads": {"mlp": {"figures": figures}}}
            Path(arguments[-1].removeprefix("--json=")).write_text(json.dumps(saved))
            return "FAILED"

    assert on_gpu.run_timings(Canned(tmp_path, "", 600), "gpu-small", "jax") == [
        ["gpu-small", "FAILED", ""],
        ["  mlp", "", "opgraph 2 ms, jax 4 ms"],
    ]


def test_each_stage_picks_some_tests():
    for file, words, _ in on_gpu.TESTS.values():
        assert re.search(
            rf"def test_\w*{words}", (on_gpu.ROOT / f"tests/gpu/test_{file}.py").read_text()
        )


def test_the_table_holds_each_workload_to_its_target():
    found = Comparison({"opgraph": Figures(rounds=[1.0]), "jax": Figures(rounds=[1.2])})
    results = Results("machine", ["opgraph", "jax"], {}, {}, {"mlp": found, "gpt2": found})
    *_, mlp, gpt2 = (line.replace("|", "").split() for line in gpu_markdown(results).splitlines())
    assert (mlp[-3:], gpt2[-3:]) == (["1.20x", "1.5x", "MISSED"], ["1.20x", "1x", "met"])
