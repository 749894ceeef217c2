"""Keeps the pages on ops true to the code."""

import functools
import re
import runpy
from pathlib import Path

import opgraph as og
from opgraph.framework.registry import registered_functions

DOCS = Path(__file__).parents[2] / "docs"


def test_the_op_reference_is_current():
    rendered = runpy.run_path(str(DOCS / "generate_ops.py"))["render"]()
    current = (DOCS / "ops.md").read_text(encoding="utf-8") == rendered
    assert current, "docs/ops.md is out of date: run `python docs/generate_ops.py`"


def test_ops_exports_only_documented_op_functions():
    for name in og.ops.__all__:
        function = getattr(og, name)
        assert function in registered_functions().values(), name
        assert function.__doc__, name


def test_every_op_function_is_exported_but_those_that_syntax_calls():
    ours = {k for k, x in registered_functions().items() if x.__module__.startswith("opgraph.ops")}
    assert ours - {*og.ops.__all__, *og.linalg.__all__} == {"getitem", "size_from"}


def test_the_paddle_page_names_only_what_exists():
    paths = set(re.findall(r"\bog((?:\.\w+)+)", (DOCS / "paddle.md").read_text(encoding="utf-8")))
    assert len(paths) > 50
    for path in paths:
        assert callable(functools.reduce(getattr, path.split(".")[1:], og)), path
