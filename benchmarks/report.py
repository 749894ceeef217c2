"""The benchmark's results as Markdown, which reads well in a terminal too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from measure import LOSS_TOLERANCE, Comparison, Figures
from workloads import GPU_MUST, WORKLOADS

MIB = 2**20
# The most that opgraph may take, where the target is stricter than "less than the peers".
FIRST_STEP_SECONDS = {"tiny": 1.0}
MEMORY_SHARE = {"cnn": 0.6, "transformer": 0.6}
WARM_START_SHARE = 0.5
BATCH_SIZES_SECONDS = 3.0


@dataclass
class Results:
    machine: str
    frameworks: list[str]
    versions: dict[str, str]
    gemm_gflops: dict[str, float]
    workloads: dict[str, Comparison] = field(default_factory=dict)
    batch_sizes: dict[str, float] | None = None

    def problems(self) -> list[str]:
        return [
            f"{name}: {problem}"
            for name, found in self.workloads.items()
            for problem in (*found.failures.values(), *found.disagreements())
        ]


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _verdict(holds: bool) -> str:
    return "met" if holds else "MISSED"


def _times(target: float | None) -> str:
    return f"{target:g}x" if target else ""


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[*row, *[""] * (len(header) - len(row))] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])} |"
        for first, *rest in lines
    )


def _sides(found: Comparison) -> tuple[Figures | None, dict[str, Figures]]:
    peers = dict(found.figures)
    return peers.pop("opgraph", None), peers


def _speed(name: str, found: Comparison, peak: float) -> list[str]:
    (ours, peers), workload = _sides(found), WORKLOADS[name]
    if ours is None:
        return []
    rate = workload.flops / ours.step / 1e9
    cells = [_digits(rate), f"{rate / peak:.0%}"] if rate else ["", ""]
    if peers:
        ratio = min(peer.step for peer in peers.values()) / ours.step
        cells += [f"{ratio:.2f}x", _times(workload.must), _times(workload.aim)]
        cells += [_verdict(ratio >= workload.must)] if workload.must else []
    return cells


def _start(name: str, found: Comparison) -> list[str]:
    ours, peers = _sides(found)
    if ours is None:
        return []
    cold, warm = min(ours.starts), min(ours.warm_starts)
    if "jax" not in peers:
        return [_digits(warm)]
    jax = min(peers["jax"].starts)
    return [
        _digits(warm),
        f"{cold / jax:.0%} {_verdict(cold < min(jax, FIRST_STEP_SECONDS.get(name, jax))):6}",
        f"{warm / jax:.0%} {_verdict(warm < WARM_START_SHARE * jax):6}",
    ]


def _memory(name: str, found: Comparison) -> list[str]:
    ours, peers = _sides(found)
    if ours is None or not peers:
        return []
    share = ours.memory / min(peer.memory for peer in peers.values())
    most = MEMORY_SHARE.get(name, 1.0)
    return [f"{share:.0%}", f"{most:.0%}", _verdict(share < most)]


def _by_workload(
    results: Results,
    figure: Callable[[Figures], float],
    header: list[str],
    more: Callable[[str, Comparison], list[str]],
) -> str:
    """A table of each framework's `figure`, then the cells that `more` gives."""
    rows = []
    for name, found in results.workloads.items():
        shown = {framework: _digits(figure(x)) for framework, x in found.figures.items()}
        cells = [shown.get(framework, "failed") for framework in results.frameworks]
        rows.append([name, *cells, *more(name, found)])
    return _table(["workload", *results.frameworks, *header], rows)


def progress_line(name: str, found: Comparison) -> str:
    steps = [f"{framework} {_digits(1e3 * x.step)} ms" for framework, x in found.figures.items()]
    return f"{name}: {', '.join([*steps, *(f'{x} FAILED' for x in found.failures)])}"


def _batch_sizes(found: dict[str, float]) -> str:
    return (
        f"A step of mlp at each of {found['count']} batch sizes, on an empty cache, takes "
        f"{found['seconds']:.2f} s in all (must be under {BATCH_SIZES_SECONDS:g} s: "
        f"{_verdict(found['seconds'] < BATCH_SIZES_SECONDS)}). Peak memory is "
        f"{found['first_memory'] / MIB:.0f} MiB after the first and "
        f"{found['last_memory'] / MIB:.0f} MiB after the last."
    )


def gpu_markdown(results: Results) -> str:
    def against_target(name: str, found: Comparison) -> list[str]:
        (ours, peers), must = _sides(found), GPU_MUST.get(name)
        if ours is None or not peers:
            return []
        ratio = min(peer.step for peer in peers.values()) / ours.step
        return [f"{ratio:.2f}x", _times(must), *([_verdict(ratio >= must)] if must else [])]

    table = _by_workload(results, lambda x: 1e3 * x.step, ["ratio", "must", ""], against_target)
    return (
        f"{results.machine}. One training step on GPU 0, from batches that are there already, in "
        f"ms. The ratio is the fastest peer's time over opgraph's.\n\n{table}"
    )


def markdown(results: Results) -> str:
    peak = max(results.gemm_gflops.values())
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    rates = ", ".join(f"{name} {rate:.0f}" for name, rate in results.gemm_gflops.items())
    parts = [
        f"{results.machine}; {versions}.\nGEMM peak: {peak:.0f} GFLOP/s ({rates}).",
        "One training step, in ms. The ratio is the fastest peer's time over opgraph's.",
        _by_workload(
            results,
            lambda x: 1e3 * x.step,
            ["GFLOP/s", "of peak", "ratio", "must", "aim", ""],
            lambda name, found: _speed(name, found, peak),
        ),
        "From a new process to the end of its first step, in seconds. opgraph's cache is empty "
        "unless it says warm; torch.compile keeps its own between runs. opgraph must be ahead "
        "of JAX (and under 1 s on tiny), and take under half of JAX's time when warm.",
        _by_workload(
            results, lambda x: min(x.starts), ["opgraph, warm", "of JAX", "warm, of JAX"], _start
        ),
        "Peak resident memory once the weights are loaded, in MiB. Compiling and batches count.",
        _by_workload(results, lambda x: x.memory / MIB, ["of leanest", "must", ""], _memory),
    ]
    if results.batch_sizes:
        parts.append(_batch_sizes(results.batch_sizes))
    if len(results.frameworks) > 1 and not results.problems():
        parts.append(f"The losses of the first four steps agree within {LOSS_TOLERANCE:.2%}.")
    return "\n\n".join(parts)
