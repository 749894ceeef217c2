"""Time MiniLM and ResNet-50 in int8, beside onnxruntime and OpenVINO.

onnxruntime's quantizer writes each model in several ways, and every runtime runs each of them.
MiniLM is also timed as the quantized file that is published, in which onnxruntime fuses more.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from sklearn.datasets import load_sample_images

sys.path.insert(0, str(Path(__file__).parents[1]))  # `python -P` leaves that folder out.

from published import runners
from published.architectures import FirstOutput
from worker import in_turns

import opgraph as og
from opgraph.executor.cpu.host import usable_cores

MINILM, FEEDS = "sentence-transformers/all-MiniLM-L6-v2", 8
PUBLISHED = {"minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")}
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # means and deviations
RUNTIMES = {"onnxruntime": runners.in_onnxruntime, "OpenVINO": runners.in_openvino}


def minilm() -> tuple[torch.nn.Module, np.ndarray]:
    """With its published weights, and pieces of Python's manual of 128 tokens each."""
    ids = transformers.AutoTokenizer.from_pretrained(MINILM).encode(topics["specialnames"])
    model = FirstOutput(transformers.AutoModel.from_pretrained(MINILM)).eval()
    return model, np.reshape(ids[: 128 * (FEEDS + 1)], (-1, 1, 128))


def resnet50() -> tuple[torch.nn.Module, np.ndarray]:
    """With its published weights, and pieces of the two photographs that scikit-learn ships."""
    photos = (np.array(load_sample_images().images) / 255 - IMAGENET[0]) / IMAGENET[1]
    corners = itertools.product((0, 200), (200, 0, 400))
    pieces = [x[top:, left:][:224, :224] for top, left in corners for x in photos][: FEEDS + 1]
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return FirstOutput(model).eval(), np.moveaxis(np.float32(pieces), -1, 1)[:, None].copy()


def files(path: Path, feeds: list[runners.Feed]) -> Iterator[tuple[str, Path]]:
    quantization.quantize_dynamic(path, dynamic := path.with_stem("dynamic"), per_channel=True)
    yield "dynamic", dynamic
    for name, kinds in ("QDQ", None), ("QDQ, products only", ["Conv", "Gemm", "MatMul"]):
        reader = SimpleNamespace(get_next=iter([*feeds, None]).__next__)
        options = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": kinds}
        quantization.quantize_static(
            path, path.with_stem(name), reader, per_channel=True, **options
        )
        yield name, path.with_stem(name)


def cosine(x: np.ndarray, y: np.ndarray) -> float:
    """Of two results, or of the means of their tokens."""
    x, y = (z.reshape(-1, z.shape[-1]).mean(0) for z in (x, y))
    return x @ y / np.linalg.norm(x) / np.linalg.norm(y)


def in_all(way: str, path: Path, feed: runners.Feed) -> dict[tuple[str, str], Callable]:
    found = {"opgraph": runners.in_opgraph(og.from_onnx(path), feed, threads := usable_cores())}
    found |= {name: start(path, feed, threads) for name, start in RUNTIMES.items()}
    return {(way, name): run for name, run in found.items()}


def rows(name: str, model: torch.nn.Module, inputs: np.ndarray, rounds: int) -> Iterator[str]:
    threads, (feed, *others) = usable_cores(), [{"x": x} for x in inputs]
    program = og.from_torch(model, (example := torch.from_numpy(feed["x"]),))
    ours = {
        "float32": program,
        "og.quantize": og.quantize(program, activations="int8"),
        "og.quantize, calibrated": og.quantize(program, activations="int8", calibration=others),
    }
    found = {(way, "opgraph"): runners.in_opgraph(x, feed, threads) for way, x in ours.items()}
    with tempfile.TemporaryDirectory() as folder:
        for way, path in files(runners.export(model, example, Path(folder, "m.onnx")), others):
            found |= in_all(way, path, feed)
    if name in PUBLISHED:
        ids = feed["x"]
        named = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        found |= in_all("published", Path(hf_hub_download(*PUBLISHED[name])), named)
    results = {key: np.array(run()) for key, run in found.items()}
    seconds = dict(zip(found, in_turns(list(found.values()), rounds), strict=True))
    fastest = min(time for (_, name), time in seconds.items() if name in RUNTIMES)
    for way in dict.fromkeys(way for way, _ in found):
        cells = [
            f"{1e3 * seconds[key]:.1f} ({cosine(results[key], results['float32', 'opgraph']):.4f})"
            if (key := (way, name)) in found
            else ""
            for name in ("opgraph", *RUNTIMES)
        ]
        yield " | ".join([way, *cells, f"{fastest / seconds[way, 'opgraph']:.2f}"])


def main() -> None:
    models = {"minilm": minilm, "resnet50": resnet50}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=models)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"| ms (cosine) | | opgraph | {' | '.join(RUNTIMES)} | ratio |\n|---|---|{'--:|' * 4}")
    for name in [options.only] if options.only else models:
        for row in rows(name, *models[name](), options.rounds):
            print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
