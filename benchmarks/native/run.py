"""Exported models in C, beside onnxruntime's C library and our own Python.

Its argument is the folder with onnxruntime's `include` and `lib`. The files are in the page cache.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

sys.path.extend(str(Path(__file__).parents[2] / x) for x in ("benchmarks", "examples"))

import digits
import transformers
from huggingface_hub import hf_hub_download
from published import architectures, runners

import opgraph as og
from opgraph.executor.feeds import bind_dims

HERE = Path(__file__).parent
THREADS, STARTS, TURNS, REST = 2, 9, 9, 0.3  # The threads of each stop spinning in so many seconds.

Feed = dict[str, np.ndarray]


def of_digits(folder: Path) -> tuple[Path, Feed]:
    og.to_onnx(digits.build(), folder / "net.onnx", ["logits"])
    return folder / "net.onnx", {"x": np.ones((1, 64), "float32")}


def minilm(folder: Path) -> tuple[Path, Feed]:
    tokens = np.random.default_rng(0).integers(1000, 20000, (1, 32))
    feed = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), feed


def resnet18(folder: Path) -> tuple[Path, Feed]:
    sizes: dict[str, Any] = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=1000, **sizes)
    case = architectures.Case(
        lambda: transformers.ResNetForImageClassification(config), (1, 3, 224, 224)
    )
    return runners.export(case.model(), x := case.input(), folder / "net.onnx"), {"x": x.numpy()}


def write_sources(folder: Path, program: og.Program, feed: Feed, answer: np.ndarray) -> None:
    """All inputs of one model have one shape and dtype."""
    arrays, first = {x: feed[x.name] for x in program.inputs()}, next(iter(feed.values()))
    arguments = [*bind_dims(arrays).values(), *(f"inputs[{at}]" for at in range(len(arrays)))]
    kind = "FLOAT" if first.dtype.kind == "f" else "INT64"
    macros = {
        **{"INPUTS": len(arrays), "INPUT_AXES": first.ndim, "ANSWER_SIZE": answer.size},
        **{"INPUT_TYPE": f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{kind}", "THREADS": THREADS},
        "ARGUMENTS": ", ".join(map(str, arguments)),
    }
    tables = {
        "const size_t input_bytes[]": [first.nbytes] * len(arrays),
        "const int64_t input_shape[]": first.shape,
        "const char *input_names[]": [f'"{x.name}"' for x in arrays],
        "const char *answer_name": [f'"{program.outputs()[0].name}"'],
    }
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    lines += [f"{name} = {{{', '.join(map(str, values))}}};" for name, values in tables.items()]
    (folder / "model.h").write_text("\n".join(lines))
    for x, array in arrays.items():
        array.tofile(folder / x.name)


def built(folder: Path, engine: str, *words: str | Path) -> Path:
    options = ["-O2", "-s", f"-I{folder}", f'-DENGINE="with_{engine}.h"', "-o", folder / engine]
    subprocess.run(["cc", HERE / "main.c", *options, *words, "-lm", "-lpthread"], check=True)
    return folder / engine


def started(
    stack: ExitStack, command: list[Any], folder: Path, answer: float
) -> tuple[float, float, Callable[[], float]]:
    """The milliseconds to its first answer, its peak in MB, and a function that times its runs."""
    began, pipes = time.perf_counter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    child: Any = stack.enter_context(subprocess.Popen(command, 0, cwd=folder, **pipes))
    found, peak = map(float, child.stdout.readline().split())
    milliseconds = 1e3 * (time.perf_counter() - began)
    np.testing.assert_allclose(found, answer, 1e-3, 1e-4)

    def turn() -> float:
        child.stdin.write(b"\n")
        return float(child.stdout.readline()) / 1e3

    return milliseconds, peak * 1024 / 1e6, turn


def measure(name: str, make: Callable[[Path], tuple[Path, Feed]], folder: Path, peer: Path) -> None:
    path, feed = make(folder)
    program, executor = og.from_onnx(path), og.Executor(threads=THREADS)
    fetches, began = program.outputs()[:1], time.perf_counter()
    og.export(program, folder / "net", fetches)
    exporting, (answer,) = time.perf_counter() - began, executor.run(program, feed, fetches)
    write_sources(folder, program, feed, answer)
    include = next((peer / "include").rglob("onnxruntime_c_api.h")).parent
    library = [f"-I{include}", f"-L{peer}/lib", f"-Wl,-rpath,{peer}/lib", "-lonnxruntime"]
    ours, theirs = (
        built(folder, "opgraph", folder / "net.o"),
        built(folder, "onnxruntime", *library),
    )
    inputs = [x.name for x in program.inputs()]
    commands = [[ours, "net.safetensors", *inputs], [theirs, path, *inputs]]

    def start(command: list[Any]) -> tuple[float, float]:
        with ExitStack() as stack:
            return started(stack, command, folder, answer.flat[0])[:2]

    def in_python() -> float:
        ends = [time.perf_counter()]
        for _ in range(15):
            executor.run(program, feed, fetches)
            ends.append(time.perf_counter())
        return 1e3 * float(np.median(np.diff(ends)))

    starts = np.median([[*map(start, commands)] for _ in range(STARTS)], 0)
    with ExitStack() as stack:
        turns = [*(started(stack, x, folder, answer.flat[0])[2] for x in commands), in_python]
        runs = np.median([[time.sleep(REST) or turn() for turn in turns] for _ in range(TURNS)], 0)
    cells = [f"{exporting:.0f}", f"{ours.stat().st_size / 1e3:,.0f}"]
    cells += [f"{milliseconds:.1f} ms, {peak:.1f} MB" for milliseconds, peak in starts]
    print(f"| {name} | {' | '.join([*cells, *(f'{x:.3g}' for x in runs)])} |", flush=True)


def main() -> None:
    peer = Path(sys.argv[1]).resolve()
    starts = "first answer | onnxruntime's"
    print(f"| | export, s | program, KB | {starts} | a run, ms | onnxruntime's | our Python's |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, make in {"digits": of_digits, "MiniLM": minilm, "ResNet-18": resnet18}.items():
        if name in sys.argv[2:] or not sys.argv[2:]:
            with tempfile.TemporaryDirectory() as folder:
                measure(name, make, Path(folder), peer)


if __name__ == "__main__":
    main()
