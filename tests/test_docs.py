"""The manual's examples work as written, and its links lead somewhere.

A page's blocks run in order, in a folder with the demo's files.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner
from distributed.jobs import mpiexec

from opgraph.tools.main import main

ROOT = Path(__file__).parents[1]
PAGES = {x.name: x for x in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder that `make demo` fills, and what it prints."""
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-P", ROOT / "examples" / "digits.py", "--folder", folder]
    return folder, subprocess.check_output(command, encoding="utf-8")


def test_the_demo_reaches_96_percent(demo):
    right, total = map(int, re.search(r"accuracy: .* \((\d+) of (\d+) images", demo[1]).groups())
    assert "$ opgraph train untrained.opg --feed x=train.csv:" in demo[1]
    assert total == 450 and right / total >= 0.96


def run_command(line, shown=()):
    """Run our command, and find in its output each line that is `shown`, up to any "..."."""
    words = shlex.split(line, comments=True)
    if words[0] == "opgraph":
        result = CliRunner().invoke(main, words[1:])
        assert result.exit_code == any(x.startswith("Error") for x in shown), result.output
        for expected in shown:
            assert expected.partition("...")[0].strip() in result.output
    elif words[:2] + words[3:4] == ["mpiexec", "-n", "opgraph"]:
        done = mpiexec(int(words[2]), "-m", "opgraph.tools", *words[4:])
        assert done.returncode == 0, done.stderr
    else:  # These take long, and CI runs them. The test below sees that their targets exist.
        assert re.match(r"make|pip install|\S*python", line), f"cannot run {line}"


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, demo, tmp_path, monkeypatch):
    shutil.copytree(demo[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for excuse, language, code in BLOCK.findall(PAGES[page].read_text("utf-8")):
        code = code if language == "python" else code.replace("\\\n", "")
        if language == "python":
            compiled = compile(code, page, "exec")
        if excuse:
            continue
        if language == "python":
            exec(compiled, names)
        elif language == "sh":
            for line in code.splitlines():
                run_command(line)
        elif language == "console":
            for line, *shown in (x.splitlines() for x in re.split(r"(?m)^\$ ", code)[1:]):
                run_command(line, shown)
        else:
            assert not language, f"no test runs a block of {language}"
    if page == "README.md":
        assert (names["scores"].argmax(1) == names["labels"]).mean() > 0.95


@pytest.mark.parametrize("page", PAGES)
def test_the_targets_extras_and_scripts_exist(page):
    text = PAGES[page].read_text("utf-8")
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    code = "\n".join(re.findall(r"```.*?```|`[^`\n]*`", text, re.DOTALL))
    assert set(re.findall(r"(?m)(?:^|`)make ([\w-]+)", code)) <= set(targets)
    assert set(re.findall(r'"\.\[(\w+)\]"', code)) <= set(project["optional-dependencies"])
    scripts = re.findall(r"\b(?:benchmarks|docs|examples|tests)/[\w/]+\.py", text)
    assert [script for script in scripts if not (ROOT / script).exists()] == []


def anchors_of(path):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", path.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / (file or page)
        assert path.exists()
        assert not anchor or anchor in anchors_of(path), f"{file}#{anchor}"


def test_every_page_and_example_is_listed():
    readme = PAGES["README.md"].read_text("utf-8")
    paths = [x.relative_to(ROOT) for x in (*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py"))]
    assert [path for path in paths if f"({path.as_posix()})" not in readme] == []
