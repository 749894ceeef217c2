"""Time `og.from_torch` beside the `torch.export` within it, and weigh what the program holds."""

from __future__ import annotations

import sys
import time
from pathlib import Path

import torch

import opgraph as og

sys.path.insert(0, str(Path(__file__).parents[1]))  # `python -P` leaves that folder out.

from published.architectures import CASES
from worker import forget_peak_memory, peak_memory


def main() -> None:
    model, example = CASES["distilbert"].model(), (CASES["distilbert"].input(),)
    count = sum(x.numel() for x in model.parameters())
    began = time.perf_counter()
    exported = torch.export.export(model, example)
    captured = time.perf_counter()
    forget_peak_memory()
    before = peak_memory()
    og.from_torch(exported)
    imported = time.perf_counter()
    print(
        f"DistilBERT, {count / 1e6:.0f} million parameters in {count * 4 / 2**20:.0f} MiB: "
        f"torch.export takes {captured - began:.2f} s, and from_torch {imported - captured:.2f} s "
        f"and {(peak_memory() - before) / 2**20:.0f} MiB more"
    )


if __name__ == "__main__":
    main()
