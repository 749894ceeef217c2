"""Writes ops.md, the op reference, from the registry: `python docs/generate_ops.py`."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import opgraph as og
from opgraph.framework.registry import registered_functions, registered_ops

PAGE = Path(__file__).with_name("ops.md")

INTRODUCTION = """\
# Ops

<!-- Generated from the registry by `python docs/generate_ops.py`. Edit the docstrings instead. -->

Every function here is `og.NAME`, or `og.linalg.NAME`. An operand is a variable, a Python number, an
array or a named dim. Values, gradients and dtype promotion are PyTorch's, but for the
[listed differences](differences.md). The [op types](#op-types) at the end are what a printed or
saved program holds.

PyTorch's names for the operands work as keywords too: `input` for the first, `other`, `mat2`,
`vec2` or `tensor` for `y`, `size` for `shape`, and `dims` for `perm`, `reps` and `axes`.
"""

# Each heading, and the files of ops/ whose functions stand under it.
TOPICS = {
    "Making tensors": "creation ranges",
    "Random numbers": "random distributions",
    "Shapes and axes": "views axes joining padding windows",
    "Indexing": "indexing indexed",
    "Arithmetic": "arithmetic aligned powers rounding piecewise",
    "Exponentials and trigonometry": "exponential trigonometry",
    "Special functions": "gamma normal bessel",
    "Comparisons and logic": "comparison elementwise logic",
    "Reductions": "reduction statistics quantiles cumulative",
    "Sorting, searching and counting": "ordering searching counting",
    "Matrix products": "contraction matrices einsum",
    "Linear algebra, in og.linalg": "solving factoring functions",
    "Distances and directions": "distances",
    "Activations": "activations softmax",
    "Dense layers, attention and embeddings": "dense attention embeddings",
    "Generating text": "positions cache tokens",
    "Convolution, pooling and resizing": (
        "convolution pooling adaptive_pooling interpolation sampling"
    ),
    "Normalization and dropout": "normalization dropout",
    "Losses": "losses class_losses ctc",
    "Control flow and state": "branches loops recompute state",
    "Collectives": "collectives",
}

OP_TYPES = """\
## Op types

The compiler lowers a *primitive* itself, and a *composite* through the ops that it is made of. A
composite without a gradient rule of its own is differentiated through those too.
"""


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    lines = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def call(function: Callable[..., object]) -> str:
    """The name and the parameters, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return f"`{function.__name__}{bare}`".replace("'", '"')


def functions() -> list[str]:
    """A section for each topic, with each function's other names beside it."""
    ours, names = set(registered_functions().values()), defaultdict(list)
    for name, value in sorted((vars(og.ops) | vars(og.linalg)).items()):
        if callable(value) and value in ours:
            names[value].append(name)
    topic_of = {file: topic for topic, files in TOPICS.items() for file in files.split()}
    rows = {topic: [] for topic in TOPICS}
    for function in sorted(names, key=lambda function: function.__name__):
        aliases = ", ".join(f"`{name}`" for name in names[function] if name != function.__name__)
        text = (function.__doc__ or "") + (f" Also named {aliases}." if aliases else "")
        rows[topic_of[function.__module__.rpartition(".")[2]]].append([call(function), text])
    return [f"## {topic}\n\n{table(['function', 'what it gives'], rows[topic])}" for topic in rows]


def first_paragraph(documented: object) -> str:
    return " ".join((documented.__doc__ or "").split("\n\n")[0].split())


def op_row(name: str, op: type[og.OperatorWithKernel]) -> list[str]:
    composite = issubclass(op, og.CompositeOp)
    traits = {
        "composite": composite,
        "primitive": not composite and hasattr(op, "lower"),
        "library call": op.calls_library,
        "own gradient": composite and hasattr(op, "grad"),
        "random": op.random is True,
        "writes state": op.writes_state is True,
        "has a test mode": hasattr(op, "test_form"),
    }
    attributes = ", ".join(f"`{attribute}`" for attribute in op.attribute_names)
    kind = ", ".join(trait for trait, holds in traits.items() if holds)
    documented = op if op.__doc__ else registered_functions()[name]
    return [f"`{name}`", kind, attributes, first_paragraph(documented)]


def render() -> str:
    ops = sorted(
        item for item in registered_ops().items() if item[1].__module__.startswith("opgraph.")
    )
    types = table(["type", "kind", "attributes", "meaning"], (op_row(*item) for item in ops))
    return "\n".join([INTRODUCTION, *functions(), OP_TYPES, types])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
