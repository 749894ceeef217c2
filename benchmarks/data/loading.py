"""How busy the loader of images keeps a training step of ResNet-18, on 224 x 224 JPEGs."""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import opgraph as og
from opgraph.tools.feeding.options import IMAGENET, Reading
from opgraph.tools.feeds import Feeder

SIDE, BATCH, STEPS, ROUNDS, LEAST = 224, 32, 8, 3, 0.9


def write_photos(folder: Path) -> None:
    """Smooth colours under some grain, which take as many bytes as photographs do."""
    rng = np.random.default_rng(0)
    for number in range(BATCH * STEPS):
        coarse = Image.fromarray(rng.integers(256, size=(14, 14, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
        pixels = (smooth + rng.normal(0, 8, smooth.shape)).clip(0, 255).astype(np.uint8)
        (path := folder / str(number % 10) / f"{number}.jpg").parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(path, quality=90)


def resnet18(trains_all: bool) -> og.Program:
    def convolved(x: og.Variable, channels: int, size: int, stride: int = 1) -> og.Variable:
        return og.nn.Conv2d(int(x.shape[1]), channels, size, stride, size // 2)(x)

    with og.program_guard(og.Program()) as program:
        x = og.relu(convolved(og.data("input", ["batch", 3, SIDE, SIDE]), 64, 7, 2))
        x = og.max_pool2d(x, 3, 2, 1)
        for channels in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = channels // int(x.shape[1])
            branch = convolved(og.relu(convolved(x, channels, 3, stride)), channels, 3)
            x = og.relu(branch + (x if stride == 1 else convolved(x, channels, 1, stride)))
        logits = og.nn.Linear(512, 10)(og.mean(x, [2, 3]))
        loss = og.cross_entropy(logits, og.data("label", ["batch"], "int64"))
        og.optimizer.Adam(1e-5).minimize(loss, None if trains_all else program.parameters()[-2:])
    return program


def step_seconds(trainer: og.Trainer, data: Mapping[str, Any]) -> float:
    began = time.perf_counter()
    trainer.fit(data, BATCH)
    return (time.perf_counter() - began) / STEPS


def measure(folder: Path, trains_all: bool) -> float:
    """The time of an epoch on arrays in memory, as a share of that on the files."""
    program = resnet18(trains_all)
    files = Feeder(program, Reading(normalize=IMAGENET), True).read([f"input={folder}"], True).feed
    arrays = {name: np.asarray(x) for name, x in files.items()}
    trainer = og.Trainer(program, progress=False)
    trainer.fit(arrays, BATCH, steps=1)  # It compiles.
    rounds = [[step_seconds(trainer, x) for x in (arrays, files)] for _ in range(ROUNDS)]
    ready, decoded = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{'All layers' if trains_all else 'The last layer'}: {1e3 * ready:.0f} ms a step from "
        f"memory, {1e3 * decoded:.0f} ms from JPEGs, so {ready / decoded:.1%} busy"
    )
    return ready / decoded


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_photos(Path(name))
        shares = [measure(Path(name), trains_all) for trains_all in (True, False)]
    sys.exit(min(shares) < LEAST)
