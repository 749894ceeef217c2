"""Reads one damaged file, and uses what loads as the commands would."""

import contextlib
import io
import math
import os
import random
from unittest import mock

import numpy as np

import opgraph as og
from opgraph.executor.cpu.host import host_target
from opgraph.executor.cpu.plan import NativePlan
from opgraph.framework.io.dot import to_dot
from opgraph.framework.runtime import allocation as memory
from opgraph.framework.types import dims
from opgraph.framework.types.dtypes import is_float
from opgraph.tools.feeds import read_feeds
from opgraph.tools.model import load_model

from .samples import SAMPLES

MOST_MEMORY, MOST_WORK = 256 << 20, 300_000  # in bytes, and in elements of one tensor


def check_file(name, seed, folder):
    """Gives what became of the file: "refused", "loaded", "refused to run" or "ran"."""
    path = folder / name
    content = SAMPLES[name](random.Random(f"{name} {seed}"), path)
    path.unlink(missing_ok=True)  # The last one may still be mapped.
    path.write_bytes(content)
    with mock.patch.object(memory, "available_memory", lambda: MOST_MEMORY):
        try:
            program, feed = _read(path)
        except og.Error as error:
            assert name in str(error), f"the refusal does not name the file: {error}"
            return "refused"
        return _use(program, feed)


def _read(path):
    if not path.name.startswith("feed"):
        return load_model(path, ()), None
    with og.program_guard(og.Program()) as program, contextlib.redirect_stderr(io.StringIO()):
        -og.data("x", ["n", 3])
        return program, read_feeds(program, [f"x={path}"])


def _use(program, feed):
    paths = (False, True) if feed is None else (False,)
    if feed is None:
        to_dot(program, all_ops=True)
        again = og.Program.parse_from_string(program.serialize_to_string())
        assert len(str(again).splitlines()) >= len(program.global_block().ops)
        with contextlib.suppress(og.Error), og.program_guard(program):
            program.clone(for_test=True)
            if not program.global_block().requests:
                sides = program.outputs(), program.inputs()
                og.gradients(*([x for x in side if is_float(x.dtype)] for side in sides))
    ops = list(_all_ops(program.global_block()))
    if feed is None and (feed := _small_feed(program, ops)) is None:
        with contextlib.suppress(og.Error):
            NativePlan(program, program.outputs(), host_target(), 1)
        return "loaded"
    results = []
    for compiled in paths:
        program.runs = 0
        try:
            with mock.patch.dict(os.environ, OPGRAPH_DEBUG_MEMORY="1"):
                exe = og.Executor(compile=compiled, threads=1)
                results.append(exe.run(program, feed, program.outputs(), og.Scope()))
        except og.Error as error:
            assert "the kernel gave" not in error.message, error
            results.append(error)
    if any(isinstance(found, og.Error) for found in results):
        same = type(results[0]) is type(results[-1])
        assert same or isinstance(results[0], og.DeviceError), f"the paths differ: {results}"
        return "refused to run"
    for expected, found in zip(results[0], results[-1], strict=True):
        assert (expected.shape, expected.dtype) == (found.shape, found.dtype)
        with np.errstate(invalid="ignore"):  # a signalling NaN
            np.testing.assert_allclose(found.astype(float), expected.astype(float), 0.02, 0.02)
    return "ran"


def _all_ops(block):
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from _all_ops(inner)


def _small_feed(program, ops):
    """None for a program that is valid but may take long."""
    variables = [*program.inputs(), *program.states(), *(x for op in ops for x in op.outputs)]
    lengths = [(op.length,) for op in ops if op.type == "scan"]
    shapes = [x.shape for x in variables] + [(*length, 1000) for length in lengths]
    sizes = dict.fromkeys(dims.symbols_of(size for shape in shapes for size in shape), 3)
    counts = (math.prod(max(n, 1) for n in dims.evaluate_shape(shape, sizes)) for shape in shapes)
    if max(counts, default=0) > MOST_WORK or any(op.type == "while_loop" for op in ops):
        return None
    shapes = {x: [max(n, 0) for n in dims.evaluate_shape(x.shape, sizes)] for x in program.inputs()}
    draw = np.random.default_rng(0).uniform
    return {x.name: np.asarray(draw(0.1, 1.9, shape), x.dtype) for x, shape in shapes.items()}
