"""Time whole training steps in opgraph and its peers, on Linux. `taskset` chooses the cores."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import sys
from pathlib import Path
from typing import TextIO

import click

sys.path.insert(0, str(Path(__file__).parent))  # `python -P` leaves this folder out.

import measure
import report
from processes import OPGRAPH, PEERS, Framework, ProcessFailed
from workloads import DEVICE_VARIABLE, GPU, GPU_LARGE, GPU_SMALL, ODD, STANDARD, WORKLOADS

DEFAULT_PEERS = "jax,paddle,torch,torch.compile"
GROUPS = {
    "standard": STANDARD,
    "odd": ODD,
    "gpu": GPU,
    "gpu-small": GPU_SMALL,
    "gpu-large": GPU_LARGE,
}


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    words = {word for line in lines for word in line.split()}
    units = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
    unit = next((name for flag, name in units.items() if flag in words), platform.machine())
    cores = len(os.sched_getaffinity(0))
    return f"{', '.join([*names[:1], unit])}, {cores} cores; Python {platform.python_version()}"


def _frameworks(names: str, paddle_python: str | None) -> list[Framework]:
    wanted = set(names.split(",")) - {"none"}
    if unknown := wanted - PEERS.keys():
        raise click.UsageError(f"no peer is named {min(unknown)!r}; there are {', '.join(PEERS)}")
    chosen = [OPGRAPH]
    for peer in (peer for name, peer in PEERS.items() if name in wanted):
        if peer.package == "paddle" and paddle_python:
            peer = dataclasses.replace(peer, python=paddle_python)
        if peer.is_installed():
            chosen.append(peer)
        else:
            click.echo(f"Skipping {peer.name}, which is not installed.", err=True)
    return chosen


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *WORKLOADS]))
@click.option("--device", default="cpu", type=click.Choice(["cpu", "cuda"]))
@click.option("--peers", default=DEFAULT_PEERS, help=f"Some of {', '.join(PEERS)}; or none.")
@click.option("--rounds", default=5, type=click.IntRange(1), help="Turns that each one takes.")
@click.option("--seconds", default=0.4, type=click.FloatRange(0), help="The length of a turn.")
@click.option(
    "--starts",
    default=2,
    type=click.IntRange(1),
    help="How often opgraph and JAX are started. The quickest start counts.",
)
@click.option(
    "--paddle-python",
    type=click.Path(exists=True, dir_okay=False, executable=True),
    help="The Python of another environment, which has Paddle.",
)
@click.option("--json", "json_file", type=click.File("w", lazy=True), help="Save every figure.")
def main(
    names: tuple[str, ...],
    device: str,
    peers: str,
    rounds: int,
    seconds: float,
    starts: int,
    paddle_python: str | None,
    json_file: TextIO | None,
) -> None:
    os.environ[DEVICE_VARIABLE], gpu = device, device == "cuda"
    names = names or ("gpu" if gpu else "standard",)
    chosen = dict.fromkeys(x for name in names for x in GROUPS.get(name, [name]))
    frameworks = [x for x in _frameworks(peers, paddle_python) if not (gpu and x.name == "paddle")]
    try:
        versions, rates = ({}, {}) if gpu else measure.survey(frameworks, seconds)
        results = report.Results(_machine(), [x.name for x in frameworks], versions, rates)
        if "mlp" in chosen and not gpu:
            results.batch_sizes = measure.changing_batch_sizes()
    except ProcessFailed as error:
        raise click.ClickException(str(error)) from None
    # A GPU's memory holds all frameworks' small models at once, or all their large ones.
    waves = [[x for x in chosen if (x in GPU_LARGE) == large] for large in (False, True)]
    for wave in filter(None, waves) if gpu else ([name] for name in chosen):
        results.workloads |= measure.compare(wave, frameworks, rounds, seconds, starts)
        for name in wave:
            click.echo(report.progress_line(name, results.workloads[name]), err=True)
    click.echo(report.gpu_markdown(results) if gpu else report.markdown(results))
    if json_file:
        json.dump(dataclasses.asdict(results), json_file, indent=1)
    if problems := results.problems():
        raise click.ClickException("\n".join(problems))


if __name__ == "__main__":
    main()
