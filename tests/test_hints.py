"""Everything public explains a wrong keyword, and whatever a message recommends exists."""

import ast
import inspect
import re
from functools import reduce
from pathlib import Path

import pytest

import opgraph as og
from opgraph.framework.hints import calls, habits
from opgraph.tools.main import main

ROOT = Path(__file__).parents[1]
# Users do not call these classes, or give them keywords of their own choice.
NOT_CALLED = (Exception, og.Block, og.Dim, og.OperatorWithKernel, og.nn.Identity)


def public_callables():
    """By name: each function, class and method, with a stand-in for a method's object."""
    for module in (og, og.nn, og.optimizer, og.initializer, og.distributed):
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.isclass(value):
                yield from [(name, (value, []))] * callable(value)
            elif not issubclass(value, NOT_CALLED):
                yield name, (value, [])
                for member in (*getattr(value, "_shown", dir(value)), "__call__"):
                    method = inspect.getattr_static(value, member, None)
                    if (member[0] != "_" or member == "__call__") and is_plain_method(method):
                        yield f"{name}.{member}", (getattr(value, member), [None])


def is_plain_method(method):
    function = getattr(method, "__func__", method)
    if not inspect.isfunction(function) or function.__name__ == "forward":
        return False
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    return inspect.Parameter.VAR_KEYWORD not in kinds


PUBLIC = dict(public_callables())


def parameters_of(function):
    return inspect.signature(function).parameters.keys()


def hint_for(name, keyword):
    function, arguments = PUBLIC[name]
    refusal = pytest.raises(og.ArgumentError, match=f"no keyword '{keyword}'")
    with refusal as caught, function(*arguments, **{keyword: 1}):
        pass
    assert "it is called as" in str(caught.value)
    return caught.value.message.partition("\n")[0].partition("; ")[2]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_wrong_keyword_is_explained_with_what_that_function_has(name):
    known = parameters_of(PUBLIC[name][0])
    for keyword in {"colour", "dim", "fetch", *calls._REMEDIES} - known:
        hint = hint_for(name, keyword)
        assert set(re.findall(r"(?:did you mean|use) '?(\w+)'?\??$", hint)) <= {*known, "result"}
        assert ".named" not in hint or not re.match("Executor|Program$|Trainer|save|load", name)
        assert "minimize" not in hint or issubclass(PUBLIC[name][0], og.optimizer.SGD.__base__)


def test_the_tables_of_keywords_name_parameters_that_exist():
    known = {name for function, _ in PUBLIC.values() for name in parameters_of(function)}
    ours = [*calls.SYNONYMS.values(), *calls._COUNTERPARTS.values()]
    assert {name for names in ours for name in names} - known == set()
    traits = {trait for trait, _ in calls._REMEDIES.values()} - {calls._ANY, calls._BUILDS}
    names = {name.rpartition(".")[2] for name in PUBLIC}
    assert {*traits, *calls._MISCALLS} - known - names == set()
    tables = [
        table for name, table in vars(habits).items() if name.isupper() and isinstance(table, dict)
    ]
    remedies = " ".join(remedy for table in tables for remedy in table.values())
    assert set(re.findall(r"(\w+)=", remedies)) - known == set()


def texts():
    """Each string of the source, and each remedy for an attribute."""
    yield from habits._by_name(habits.VARIABLE).values()
    for package in (marker.parent for marker in ROOT.glob("*/__init__.py")):
        for path in package.rglob("*.py") if package.name != "tests" else ():
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield node.value


def test_every_name_keyword_and_flag_in_a_message_exists():
    text = "\n".join(texts())
    for path, arguments in re.findall(r"\bog((?:\.\w+)+)(?:\(([^()\n]*))?", text):
        function = reduce(getattr, path.split(".")[1:], og)
        for keyword in re.findall(r"(\w+)=(?!=)", arguments):
            assert keyword in parameters_of(function), f"og{path}({keyword}=)"
    for method, arguments in re.findall(r"\bprogram\.(\w+)\(([^()\n]*)", text):
        assert set(re.findall(r"(\w+)=", arguments)) <= parameters_of(getattr(og.Program, method))
    commands = [main, *main.commands.values()]
    flags = {x for c in commands for p in c.params for x in (*p.opts, *p.secondary_opts)}
    assert set(re.findall(r"(?<=[ `])--[a-z][\w-]+", text)) - flags == set()
