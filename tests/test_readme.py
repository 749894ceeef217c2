"""The README's example works as written, and the documentation's links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from opgraph.tools.main import main

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text("utf-8")


def test_the_example_learns_and_its_file_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], names)
    assert (names["scores"].argmax(1) == names["labels"]).mean() > 0.95
    commands = re.findall(r"^opgraph (\w+ model\.opg.*)", README, re.MULTILINE)
    assert commands
    for command in commands:
        result = CliRunner().invoke(main, shlex.split(command))
        assert result.exit_code == 0
        assert "logits" in result.stdout


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_and_example_is_listed():
    paths = [
        path.relative_to(ROOT) for path in (*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py"))
    ]
    assert [path for path in paths if f"({path.as_posix()})" not in README] == []
