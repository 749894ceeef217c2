"""`opgraph profile`: where the time of a step goes."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from ...executor.executor import Executor
from ...framework import Program
from ...framework.io.atomic import check_writable, replacing
from ...framework.runtime.place import place_named
from ...framework.types import dims
from ...framework.types.dtypes import is_float
from ...framework.types.shapes import TensorType
from ...nn.training.lazy import Examples
from ...nn.training.predictions import Pieces
from ..feeding.options import Reading, feed_options
from ..feeds import Feeder
from ..model import load_model, step_of
from ..options import (
    PATH,
    count_option,
    device_option,
    json_option,
    model_parameters,
    step_options,
    threads_option,
)
from ..terminal import counted, note, say, say_json, say_table

if TYPE_CHECKING:
    from ...executor.debug.profile import Profile


@click.command()
@model_parameters
@feed_options
@step_options
@count_option(
    "--batch-size",
    "The size of each named dim that no feed decides.",
    default=32,
    show_default=True,
)
@count_option("--runs", "How many runs to take the median of.", default=20, show_default=True)
@count_option("--depth", "Total the layers that are nested N deep. Default: the innermost.")
@device_option
@threads_option
@click.option(
    "--trace",
    type=PATH,
    metavar="FILE",
    help="Write the last run as a Chrome trace, for chrome://tracing or Perfetto.",
)
@json_option
def profile(
    model: Path,
    plugins: tuple[str, ...],
    feeds: tuple[str, ...],
    reading: Reading,
    fetches: tuple[str, ...],
    test: bool,
    batch_size: int,
    runs: int,
    depth: int | None,
    device: str,
    threads: int | None,
    trace: Path | None,
    as_json: bool,
) -> None:
    """Time each kernel of a step, with the ops that were fused into it, and each layer.

    MODEL is a .opg, .onnx, .pb or .pbtxt file. It is never changed. An input without a feed gets
    random floats, or zeros if it holds integers.

    \b
    Examples:
      opgraph profile digits.opg --batch-size 64
      opgraph profile digits.opg --device cuda
      opgraph profile digits.opg --test --feed x=images.npy --fetch logits --trace trace.json
    """
    from ...executor.debug.profile import profile as measure

    executor = Executor(place_named(device), threads=threads)
    program, wanted = step_of(load_model(model, plugins), fetches, test)
    if trace:
        check_writable(trace)
    data = Feeder(program, reading).read(feeds, with_labels=True)
    given = next(Pieces(program, data.feed).feeds(batch_size)) if data.has_images else data.feed
    found = measure(program, _completed(program, given, batch_size), wanted, runs, executor)
    layers = _by_layer(found, depth)
    if as_json:
        kernels = list(map(asdict, found.kernels))
        say_json({"kernels": kernels, "layers": layers, "arena_bytes": found.arena_bytes})
    else:
        _print(found, layers)
    if trace:
        with replacing(trace) as draft:
            draft.write_text(json.dumps(_chrome_trace(found)))
        (note if as_json else say)(f"Wrote {trace}")


def _completed(program: Program, feed: Mapping[str, Examples], default: int) -> dict[str, Examples]:
    names = dims.symbols_of(size for x in program.inputs() for size in x.shape)
    sizes = dict.fromkeys(names, default)
    for name, array in feed.items():
        pairs = zip(program.var(name).shape, array.shape, strict=False)
        sizes.update({str(size): fed for size, fed in pairs if isinstance(size, dims.Dim)})
    generator, made = np.random.default_rng(0), {}
    for x in (x for x in program.inputs() if x.name not in feed and x.default is None):
        shape = dims.evaluate_shape(x.shape, sizes)
        values = generator.random(shape) if is_float(x.dtype) else np.zeros(shape)
        made[x.name] = values.astype(x.dtype)
    if made:
        note("made up " + ", ".join(f"{n} {TensorType(a.shape, a.dtype)}" for n, a in made.items()))
    return {**feed, **made}


def _by_layer(found: Profile, depth: int | None) -> list[dict[str, Any]]:
    """The slowest first. Each has its forward and its backward pass."""
    times = defaultdict(list)
    for kernel in found.kernels:
        times[".".join(kernel.layer.split(".")[:depth])].append(kernel.seconds)
    layers = [{"layer": k, "seconds": sum(x), "kernels": len(x)} for k, x in times.items()]
    return sorted(layers, key=lambda layer: -layer["seconds"])


def _print(found: Profile, layers: Sequence[Mapping[str, Any]]) -> None:
    total = sum(kernel.seconds for kernel in found.kernels)
    rows = [("ms", "share", "calls", "GFLOP/s", "GB/s", "kernel", "ops")]
    for kernel in sorted(found.kernels, key=lambda kernel: -kernel.seconds):
        nanoseconds = max(kernel.seconds * 1e9, 1)
        rows.append((
            f"{kernel.seconds * 1e3:.3f}",
            f"{kernel.seconds / total:.1%}",
            str(kernel.calls),
            f"{kernel.operations / nanoseconds:.1f}",
            f"{kernel.bytes / nanoseconds:.1f}",
            kernel.kind,
            kernel.ops or "a copy",
        ))  # fmt: skip
    arena = f"{found.arena_bytes / 2**20:.1f} MiB of temporaries"
    say_table(f"{total * 1e3:.3f} ms in {counted(len(found.kernels), 'kernel')}, {arena}", rows)
    if any(x["layer"] for x in layers):
        totals = [
            (
                f"{x['seconds'] * 1e3:.3f}",
                f"{x['seconds'] / total:.1%}",
                str(x["kernels"]),
                x["layer"] or "in no layer",
            )
            for x in layers
        ]
        say()
        say_table("By layer", [("ms", "share", "kernels", "layer"), *totals])


def _chrome_trace(found: Profile) -> dict[str, object]:
    kernels = {kernel.number: kernel for kernel in found.kernels}
    origin = found.events[0][1] if found.events else 0
    events = [
        {
            "name": kernels[number].kind,
            "ph": "X",
            "pid": 0,
            "tid": 0,
            "ts": (start - origin) * 1e6,
            "dur": (end - start) * 1e6,
            "args": {"ops": kernels[number].ops},
        }
        for number, start, end in found.events
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
