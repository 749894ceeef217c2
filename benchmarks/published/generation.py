"""Time SmolLM2-135M beside llama.cpp, in float32, int8 and int4, and compare their perplexities."""

from __future__ import annotations

import argparse
import json
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy.special import log_softmax
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))  # `python -P` leaves that folder out.

from published.llama_cpp import LlamaCpp, write_gguf
from published.starts import OURS, start
from worker import settle, times_of

import opgraph as og
from opgraph.executor.cpu.host import usable_cores

MODEL, TEXT = "HuggingFaceTB/SmolLM2-135M", " ".join(topics["specialnames"].split())
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))
PROMPT, TOKENS, CONTEXT, PIECES = 256, 64, 512, 8
WAYS = {  # ours, and the nearest of llama.cpp's
    (): "F32",
    ("int8",): "Q8_0",
    ("int8", "int8"): "Q8_0",
    ("int4",): "Q4_0",
    ("int4", "int8"): "Q4_0",
}


def token_seconds(program: og.Program) -> float:
    """The mean for the first tokens of a text, as llama-bench has it."""
    tokens = EXAMPLE["generate"](program, [1], TOKENS + 1)
    next(tokens)
    began = time.perf_counter()
    count = len(list(tokens))
    return (time.perf_counter() - began) / count


def prompt_seconds(program: og.Program, ids: list[int]) -> float:
    executor, feed = og.Executor(), {"ids": [ids[:PROMPT]], "start": 0}
    executor.run(program, feed, ["next"])
    return statistics.median(times_of(lambda: executor.run(program, feed, ["next"]), 0.5))


def perplexity(program: og.Program, ids: list[int]) -> float:
    """As llama-perplexity has it: of the second half of each piece."""
    losses = []
    for piece in np.reshape(ids[: PIECES * CONTEXT], (PIECES, -1)):
        (logits,) = og.Executor().run(program, {"ids": [piece], "start": 0}, ["logits"])
        chances = log_softmax(logits[0, CONTEXT // 2 : -1], -1)
        losses.append(-np.take_along_axis(chances, piece[CONTEXT // 2 + 1 :, None], 1))
    return float(np.exp(np.mean(losses)))


def bandwidth(size: int) -> float:
    """The bytes a second at which all threads sum so large an array."""
    with og.program_guard(og.Program()) as program:
        total = og.sum(og.data("x", [size // 4096, 1024]), 1)
    executor, feed = og.Executor(), {"x": np.ones((size // 4096, 1024), "float32")}
    return size / statistics.median(times_of(lambda: executor.run(program, feed, [total]), 2))


def first_token(program: og.Program, ids: list[int], folder: Path) -> str:
    og.save(program, path := folder / "m.opg")
    np.savez(folder / "feed.npz", ids=[ids[:8]], start=0)
    code = OURS.format("load('m.opg')").replace("p.outputs()", "['next']")
    first, *later = (start(code, str(folder), "kernels") for _ in range(6))
    seconds, peak = np.median(later, 0)
    size = path.stat().st_size / 2**20
    return f"{first[0]:.1f} s, and then {seconds:.2f} s and {peak:.0f} MiB, for {size:.0f} MiB"


def lines(peer: LlamaCpp, folder: Path, rounds: int) -> Iterator[str]:
    names = "config.json", "tokenizer.json", "model.safetensors"
    config, tokenizer, weights = (Path(hf_hub_download(MODEL, name)) for name in names)
    ids, settings = (
        Tokenizer.from_file(str(tokenizer)).encode(TEXT).ids,
        json.loads(config.read_bytes()),
    )
    og.load_state(program := EXAMPLE["build"](settings), weights)
    write_gguf(
        wide := folder / "F32.gguf",
        settings,
        json.loads(tokenizer.read_bytes()),
        load_file(weights),
    )
    (text := folder / "text").write_text(TEXT, "utf-8")
    files = {
        kind: wide if kind == "F32" else peer.quantized(wide, kind) for kind in {*WAYS.values()}
    }
    losses = {kind: peer.perplexity(path, text, CONTEXT, PIECES) for kind, path in files.items()}
    yield "| weights, activations | ms a token | ratio | ms a prompt | ratio | perplexity |"
    yield f"|---|{'--:|' * 5}"
    for way, kind in WAYS.items():
        ours, turns = og.quantize(program, *way) if way else program, []
        for _ in range(rounds + 1):
            settle()
            mine = token_seconds(ours), prompt_seconds(ours, ids)
            settle()
            turns.append(
                [
                    mine,
                    (
                        *peer.seconds(files[kind], 0, TOKENS, 1),
                        *peer.seconds(files[kind], PROMPT, 0, 1),
                    ),
                ]
            )
        pairs = 1e3 * np.median(turns[1:], 0).T
        cells = [f"{mine:.3g} ({theirs:.3g}) | {theirs / mine:.2f}" for mine, theirs in pairs]
        quality = f"{perplexity(ours, ids):.3f} ({losses[kind]:.3f})"
        yield f"| {', '.join(way) or 'float32'} ({kind}) | {' | '.join(cells)} | {quality} |"
    size = sum(x.type.count_bytes({}) for x in program.parameters())
    yield f"\nReading as much as the float32 weights: {1e3 * size / bandwidth(size):.1f} ms"
    yield f"First token from an int8 file: {first_token(og.quantize(program), ids, folder)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path, help="the folder of llama-bench and its siblings")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for line in lines(LlamaCpp(options.tools, usable_cores()), Path(folder), options.rounds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
