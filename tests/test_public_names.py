"""A public name can never be taken back, so each is listed, and none is public by accident."""

from pathlib import Path

import pytest

import opgraph as og

MODULES = [og, og.nn, og.optimizer, og.initializer]
PREFIXES = ["og", "og.nn", "og.optimizer", "og.initializer"]


def test_the_public_names_are_the_listed_ones():
    listed = Path(__file__).with_name("public_names.txt").read_text("utf-8").split()
    found = [
        f"{prefix}.{name}"
        for prefix, module in zip(PREFIXES, MODULES, strict=True)
        for name in dir(module)
    ]
    assert set(found) == set(listed)


@pytest.mark.parametrize("module", MODULES, ids=PREFIXES)
def test_a_star_import_gives_the_public_names(module):
    names = {}
    exec(f"from {module.__name__} import *", names)
    assert names.keys() - {"__builtins__"} == set(dir(module)) - {"__version__"}
