"""`opgraph profile`: where the time of a step goes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np

from ...executor.executor import Executor
from ...framework import Program
from ...framework.io.atomic import check_writable, replacing
from ...framework.runtime.place import place_named
from ...framework.types import dims
from ...framework.types.dtypes import Array, is_float
from ...framework.types.shapes import TensorType
from ..feeds import feed_options, read_feeds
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
    header: bool | None,
    fetches: tuple[str, ...],
    test: bool,
    batch_size: int,
    runs: int,
    device: str,
    threads: int | None,
    trace: Path | None,
    as_json: bool,
) -> None:
    """Time each kernel of a step, and show the ops that were fused into it.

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
    feed = _completed(program, read_feeds(program, feeds, header), batch_size)
    found = measure(program, feed, wanted, runs, executor)
    if as_json:
        say_json({"kernels": list(map(asdict, found.kernels)), "arena_bytes": found.arena_bytes})
    else:
        _print(found)
    if trace:
        with replacing(trace) as draft:
            draft.write_text(json.dumps(_chrome_trace(found)))
        (note if as_json else say)(f"Wrote {trace}")


def _completed(program: Program, feed: Mapping[str, Array], default: int) -> dict[str, Array]:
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


def _print(found: Profile) -> None:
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
