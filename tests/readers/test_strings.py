"""No string in a file reaches generated source, a path or an import."""

import re
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from gpu.devices import kernel_texts
from onnx_texts import imported, model_of

import opgraph as og
from opgraph.executor.debug.listing import listing
from opgraph.framework.io.desc_writer import describe
from opgraph.framework.io.dot import to_dot
from opgraph.tools.main import main
from readers.samples import ONNX_GRAPHS, training_program

MARK = "intruder"
# It would end a string, a comment or a line of LLVM, C or DOT, and leave a folder.
TAIL = f'"]; {MARK} */ }}\n{MARK}\r{MARK}\\"<{MARK}>/../{MARK}%s{{0}}\\'
FEED = {"x": np.arange(12).reshape(3, 4), "y": np.array([0, 1, 2])}
_watchers = []


def with_tails(message, tail):
    """Lengthen each name of a variable, a dim, a scope or a source file, and each error's text."""
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if hasattr(value, "extend") else [value]:
                with_tails(inner, tail)
        elif field.type != field.TYPE_STRING or field.name in (
            "type",
            "dtype",
            "default_dtype",
            "text",
        ):
            continue
        elif not isinstance(value, str):
            value[:] = [name and name + tail for name in value]
        elif message.DESCRIPTOR.name != "AttributeDesc":
            setattr(message, field.name, value + tail)
        elif value == "message":
            message.value.text += tail
    return message


def loaded_with(tail):
    desc = with_tails(describe(training_program()), tail)
    program = og.Program.parse_from_string(desc.SerializeToString())
    program.scope[f"linear_0.bias{tail}"] = np.ones(4)
    return program, [program.objectives[0].loss]


def without_comments(llvm):
    return [line for line in llvm.splitlines() if not line.startswith(";")]


SOURCES = {
    "LLVM": lambda program, fetches: without_comments(listing(program, fetches, "llvm")),
    "CUDA": kernel_texts,
    "DOT": lambda program, _: re.sub(r'"([^"\\\n]|\\.)*"', '""', to_dot(program, all_ops=True)),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_generated_source_does_not_depend_on_the_strings(source):
    plain, hostile = loaded_with("~..~"), loaded_with(TAIL)
    assert MARK in str(hostile[0])
    assert source(*hostile) == source(*plain)


@pytest.fixture
def system_calls():
    """What Python opens, imports, evaluates and starts meanwhile. A hook cannot be removed."""
    if not _watchers:
        sys.addaudithook(lambda *event: _watchers[-1] and _watchers[-1](*event))
    calls, kinds = [], ("open", "import", "exec", "compile", "os.", "subprocess.", "ctypes.dl")
    _watchers.append(lambda event, details: event.startswith(kinds) and calls.append(repr(details)))
    yield calls
    _watchers.append(None)


def test_no_command_opens_imports_or_evaluates_a_string(tmp_path, monkeypatch, system_calls):
    monkeypatch.chdir(tmp_path)
    program, _ = loaded_with(TAIL)
    og.save(program, "model.opg")
    feeds = []
    for name, array in FEED.items():
        np.save(name, array)
        feeds += ["--feed", f"{name}{TAIL}={name}.npy"]
    for command, *options in (
        ["show"],
        ["draw", "--output", "model.dot"],
        ["convert", "model.pbtxt"],
        ["run", *feeds, "--output", "results.npz"],
        ["train", *feeds, "--epochs", "1", "--output", "trained.opg"],
    ):
        result = CliRunner().invoke(main, [command, "model.opg", *options])
        assert result.exit_code == 0, result.output
    assert any("model.opg" in call for call in system_calls)
    assert not [call for call in system_calls if MARK in call]
    assert not list(tmp_path.parent.glob(f"*{MARK}*")) + list(tmp_path.rglob(f"*{MARK}*"))


@pytest.mark.parametrize("type", [MARK, f"{MARK}.Op", f"{MARK}:Op", f"./{MARK}.py"], ids=range(4))
def test_an_unknown_op_imports_nothing(system_calls, type):
    desc = describe(training_program())
    desc.blocks[0].ops[0].type = type
    with pytest.raises(og.FileError, match="is not registered"):
        og.Program.parse_from_string(desc.SerializeToString())
    assert not [call for call in system_calls if MARK in call]


def test_the_names_in_an_onnx_model_reach_no_source_path_or_import(tmp_path, system_calls):
    def sources(tail):
        model = model_of(ONNX_GRAPHS[1])
        lengthen(model.graph, tail)
        program = imported(model, tmp_path / "model.onnx")
        return [SOURCES[name](program, [program.var(f"y{tail}")]) for name in ("LLVM", "CUDA")]

    def lengthen(graph, tail):
        for item in (*graph.input, *graph.output, *graph.initializer, *graph.node):
            item.name += tail
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [name + tail for name in names]
            for inner in (x.g for x in node.attribute if x.HasField("g")):
                lengthen(inner, tail)

    assert sources(TAIL) == sources("~")
    assert not [call for call in system_calls if MARK in call]


class Opener:
    def __reduce__(self):
        return open, (MARK, "w")


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_pickle_in_a_feed_is_not_loaded(tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    og.save(training_program(), "model.opg")
    with open("feed", "wb") as file:
        save(file, np.array([Opener()]))
    result = CliRunner().invoke(main, ["run", "model.opg", "--feed", "x=feed"])
    assert "it holds Python objects" in result.output and not (tmp_path / MARK).exists()
