"""What is public can never be taken back, so public_names.txt lists all of it, with signatures.

Running this file writes the list again.
"""

import difflib
import importlib
import inspect
import re
from pathlib import Path

import click
import pytest

import opgraph as og
from opgraph.framework.registry import registered_ops
from opgraph.tools.main import main

LIST = Path(__file__).with_name("public_names.txt")
ROOT = LIST.parents[1]
REGENERATE = "python -P tests/test_public_names.py"
MODULES = {"og": og} | {
    f"og.{name}": value for name in dir(og) if inspect.ismodule(value := getattr(og, name))
}
MADE_BY_OPGRAPH = (og.Block, og.Dim, og.Variable, Exception)  # Users do not call these classes.


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def members_of(cls):
    if hasattr(cls, "_shown"):
        return set(cls._shown)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("opgraph.")]
    return {name for base in ours for name in vars(base) if name[0] != "_" and hasattr(cls, name)}


def describe_class(name, cls, public):
    bases = [b for b in cls.__mro__[1:-1] if b in public or b.__module__ == "builtins"]
    nearest = [b.__name__ for b in bases if not any(b in c.__mro__[1:] for c in bases)]
    arguments = "" if issubclass(cls, MADE_BY_OPGRAPH) else signature_of(cls)
    yield f"{name}{arguments}: class {', '.join(nearest)}".rstrip()
    inherited = {member for base in bases for member in members_of(base)} - {"forward"}
    for member in sorted(members_of(cls) - inherited):
        value = getattr(cls, member, None)
        yield f"{name}.{member}{signature_of(value) if inspect.isroutine(value) else ''}"


def describe_command(name, command):
    for parameter in command.params:
        kind = parameter.type.to_info_dict()
        words = [name, "/".join(parameter.opts + parameter.secondary_opts)]
        if not getattr(parameter, "is_flag", False):
            words.append("|".join(kind.get("choices", ())) or kind["param_type"].upper())
        words += ["..."] * parameter.multiple + ["required"] * parameter.required
        if type(parameter.default) in (int, float, str):
            words.append(f"= {parameter.default}")
        yield " ".join(words)
    if isinstance(command, click.Group):
        for word, inner in sorted(command.commands.items()):
            yield from describe_command(f"{name} {word}", inner)


def describe_attributes(cls):
    for name in cls.attribute_names:
        yield f"{name}={getattr(cls, name)!r}" if hasattr(cls, name) else name


def surface():
    backend = importlib.import_module("opgraph.interop.onnx_backend")
    found = {f"{p}.{name}": getattr(m, name) for p, m in MODULES.items() for name in dir(m)}
    found |= {f"{backend.__name__}.{name}": getattr(backend, name) for name in backend.__all__}
    classes = [value for value in found.values() if isinstance(value, type)]
    yield f"# Written by `{REGENERATE}`."
    for name, value in found.items():
        if isinstance(value, type):
            yield from describe_class(name, value, classes)
        else:
            yield name + (signature_of(value) if callable(value) else "")
    yield from describe_command("opgraph", main)
    for name, cls in sorted(registered_ops().items()):
        if cls.__module__.startswith("opgraph."):
            yield f"op {name}({', '.join(describe_attributes(cls))})"
    packages = [marker.parent for marker in ROOT.glob("*/__init__.py")]
    source = "".join(path.read_text("utf-8") for x in packages for path in x.rglob("*.py"))
    yield from sorted({f"${name}" for name in re.findall(r'"(OPGRAPH_\w+)"', source)})


def test_the_public_names_and_signatures_are_the_listed_ones():
    listed = LIST.read_text("utf-8").splitlines()
    changes = list(difflib.unified_diff(listed, list(surface()), n=0, lineterm=""))[2:]
    if changes:
        advice = f"If you mean these changes, run `{REGENERATE}`. What a release had must stay."
        pytest.fail("\n".join([advice, *changes]), pytrace=False)


def test_the_members_that_a_class_shows_exist():
    with og.program_guard(og.Program()) as program:
        x, w = og.data("x", ["batch"]), og.create_parameter([])
        loss, optimizer = og.sum(og.silu(x) * w), og.optimizer.SGD(0.1)
        optimizer.minimize(loss)
    block = program.global_block()
    samples = [x, w, program, block, program.scope, x.shape[0], x.type, optimizer, og.Error("")]
    for sample in [*samples, og.Executor(), og.Trainer(program), og.CUDAPlace(0)]:
        assert dir(sample) == sorted(sample._shown)


@pytest.mark.parametrize("module", MODULES.values(), ids=list(MODULES))
def test_a_star_import_gives_the_public_names(module):
    names = {}
    exec(f"from {module.__name__} import *", names)
    assert names.keys() - {"__builtins__"} == set(dir(module)) - {"__version__"}


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in surface()), "utf-8")
