"""Time inference on the same ONNX files in opgraph and onnxruntime. It downloads MiniLM."""

from __future__ import annotations

import functools
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime

sys.path.insert(0, str(Path(__file__).parent))  # `python -P` leaves this folder out.

import workloads
from worker import settle, times_of

import opgraph as og
from opgraph.executor.cpu.host import usable_cores

ROUNDS, SECONDS = 7, 0.4
MUST, AIM = 1.0, 1.4

Feeds = dict[str, dict[str, np.ndarray]]


def minilm(folder: Path) -> tuple[Path, Feeds]:
    from huggingface_hub import hf_hub_download

    def feed(*shape: int) -> dict[str, np.ndarray]:
        tokens = np.random.default_rng(0).integers(1000, 30_000, shape)
        return {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return Path(path), {f"MiniLM, {b} x {n} tokens": feed(b, n) for b, n in ((1, 16), (8, 128))}


def resnet18(folder: Path) -> tuple[Path, Feeds]:
    """As PyTorch exports it, with its batch norms merged into the convolutions."""
    import torch
    import with_torch

    torch.manual_seed(0)
    model, path = with_torch.ResNet(workloads.ResNet(224)).eval(), folder / "resnet18.onnx"
    images = torch.randn(16, 3, 224, 224)
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
        torch.onnx.export(model, (images[:2],), path, **options)
    return path, {f"ResNet-18, batch {n}": {"x": images[:n].numpy()} for n in (1, 16)}


def _turn(run: Callable[[], object]) -> float:
    settle()
    return statistics.median(times_of(run, SECONDS))


def compare(path: Path, feeds: Feeds) -> Iterator[tuple[str, float, float]]:
    """For each feed, the seconds of a run in opgraph and in onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    program, outputs = og.from_onnx(path), [x.name for x in session.get_outputs()]
    for title, feed in feeds.items():
        runs = [
            functools.partial(og.Executor().run, program, feed, outputs),
            functools.partial(session.run, outputs, feed),
        ]
        for ours, theirs in zip(*(run() for run in runs), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
        rounds = [[_turn(run) for run in runs] for _ in range(ROUNDS)]
        yield title, *map(statistics.median, zip(*rounds, strict=True))


def main() -> None:
    print(f"onnxruntime {onnxruntime.__version__}, {usable_cores()} cores; times in ms\n")
    print("| model | opgraph | onnxruntime | ratio | target |\n|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        for model in (minilm, resnet18):
            for title, ours, theirs in compare(*model(Path(folder))):
                ratio = theirs / ours
                verdict = "aim met" if ratio >= AIM else "met" if ratio >= MUST else "**missed**"
                print(
                    f"| {title} | {1e3 * ours:.3g} | {1e3 * theirs:.3g} | {ratio:.2f} | {verdict} |"
                )


if __name__ == "__main__":
    main()
