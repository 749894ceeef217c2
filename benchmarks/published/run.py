"""Time published models in opgraph, PyTorch, torch.compile, onnxruntime and OpenVINO."""

from __future__ import annotations

import argparse
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).parents[1]))  # `python -P` leaves that folder out.

from published import runners
from published.architectures import CASES, MORE, Case, voice
from published.runners import Runner
from worker import GEMM_SIDE, in_turns

import opgraph as og
from opgraph.executor.cpu.host import usable_cores
from opgraph.executor.debug.profile import profile

OURS = ("from_torch", "from_onnx")
PEERS = ("PyTorch", "torch.compile", "onnxruntime", "OpenVINO")
TOLERANCE = 1e-3  # of the largest result


def products_of(case: Case, model: torch.nn.Module) -> float:
    """The operations in its matrix products and convolutions. A gradient has two for each."""

    def attention(query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **__: object):
        return math.prod(query[:-1]) * key[-2] * (key[-1] + value[-1]) * (2 - case.is_causal)

    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(case.input())
    return counter.get_total_flops() * (3 if case.trains else 1)


def architecture(case: Case, folder: Path, threads: int) -> tuple[dict[str, Runner], float]:
    model, x = case.model(), case.input()
    feed, operations = {"x": x.numpy()}, products_of(case, model)
    found = {
        "PyTorch": runners.in_torch(model, x, compiled=False),
        "torch.compile": runners.in_torch(model, x, compiled=True),
        "from_torch": runners.in_opgraph(og.from_torch(model, (x,)), feed, threads, case.trains),
    }
    if not case.trains:
        path = runners.export(model, x, folder / "model.onnx")
        found["from_onnx"] = runners.in_opgraph(og.from_onnx(path), feed, threads)
        found["onnxruntime"] = runners.in_onnxruntime(path, feed, threads)
        found["OpenVINO"] = runners.in_openvino(path, feed, threads)
    return found, operations


def piper() -> tuple[dict[str, Runner], float]:
    """Its sizes depend on the data, so its products are counted in a run."""
    path, feed = voice()
    program = og.from_onnx(path)
    kernels = profile(program, feed, program.outputs(), 1).kernels
    found = {
        "onnxruntime": runners.in_onnxruntime(path, feed, 1),
        "from_onnx": runners.in_opgraph(program, feed, 1),
    }
    return found, sum(x.operations for x in kernels if x.kind.startswith("product"))


def large_products(threads: int) -> list[Runner]:
    """The same product in opgraph and in PyTorch. The quicker gives the machine's best rate."""
    a, b = np.random.default_rng(0).random((2, GEMM_SIDE, GEMM_SIDE), np.float32)
    with og.program_guard(og.Program()) as program:
        og.data("a", a.shape) @ og.constant(b)
    left, right, out = map(torch.from_numpy, (a, b, np.empty_like(a)))
    ours = runners.in_opgraph(program, {"a": a}, threads)
    return [ours, lambda: torch.mm(left, right, out=out).numpy()]


def row(name: str, rounds: int) -> str:
    torch.compiler.reset()
    torch.set_num_threads(threads := 1 if name == "piper" else usable_cores())
    with tempfile.TemporaryDirectory() as folder:
        case = (CASES | MORE).get(name)
        found, operations = architecture(case, Path(folder), threads) if case else piper()
    expected, *others = (np.array(run()) for run in found.values())
    for framework, result in zip([*found][1:], others, strict=True):
        np.testing.assert_allclose(
            result, expected, 0, TOLERANCE * abs(expected).max(), True, framework
        )
    times = in_turns([*found.values(), *large_products(threads)], rounds)
    seconds, rate = dict(zip(found, times, strict=False)), 2 * GEMM_SIDE**3 / min(times[-2:])
    fastest = min(seconds[x] for x in PEERS if x in seconds)
    ratio = fastest / max(seconds[x] for x in OURS if x in seconds)
    cells = [f"{1e3 * seconds[x]:.4g}" if x in seconds else "" for x in (*OURS, *PEERS)]
    return " | ".join([name, *cells, f"{ratio:.2f}", f"{fastest * rate / operations:.2f}"])


def main() -> None:
    names = [*CASES, "piper", *MORE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in names]:
        parser.error(f"there is no model {unknown[0]}")
    print(f"| ms | {' | '.join((*OURS, *PEERS))} | ratio | limit |\n|---|{'--:|' * 8}")
    for name in options.models or names:
        print(f"| {row(name, options.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
