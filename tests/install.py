"""Installs opgraph as a user would, outside the checkout, and does the main job with it.

Each Python and each source gets a clean environment, with proto-plus and onnx beside opgraph.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text("utf-8")
SOURCES = ["wheel", "sdist", "git"]

# Each script carries on from the README's example, or from the commands before it.
AFTER_THE_README = """
import sys
assert og.__file__.startswith(sys.prefix), og.__file__
assert (scores.argmax(1) == labels).mean() > 0.95
np.savez("data.npz", x=points, y=labels)
og.save(program, "graph.pbtxt")
"""
COMMANDS = [
    "train graph.pbtxt --feed data.npz --epochs 30 --quiet --output trained.opg",
    "run trained.opg --feed x=points.npy --fetch logits --output logits.npy",
]
AFTER_TRAINING = """
import numpy as np, opgraph as og
program, data = og.load("trained.opg"), dict(np.load("data.npz"))
(logits,) = og.Executor(compile=False).run(program.clone(for_test=True), data, ["logits"])
assert program.scope.step == 240 and (logits.argmax(1) == data["y"]).mean() > 0.95
assert np.allclose(logits, np.load("logits.npy"), atol=1e-4) and program.to_networkx().size()
"""
ONNX_COMMANDS = [
    "convert trained.opg trained.onnx",
    "run trained.onnx --feed x=points.npy --output imported.npy",
]
AFTER_ONNX = """
import numpy as np, onnx, opgraph as og, proto
class Song(proto.Message):
    title = proto.Field(proto.STRING, number=1)
assert Song.deserialize(Song.serialize(Song(title="a"))).title == "a"
og.to_onnx(og.load("trained.opg"), "again.onnx", ["logits"])
onnx.checker.check_model("again.onnx", full_check=True)
(logits,) = og.Executor().run(og.from_onnx("again.onnx"), {"x": np.load("points.npy")}, ["logits"])
assert np.allclose([logits, np.load("imported.npy")], np.load("logits.npy"), atol=1e-4)
"""


def run(folder, *command):
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    settings["OPGRAPH_CACHE_DIR"] = str(folder / "kernels")
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=folder, env=settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{shlex.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def environment(folder, python):
    """A new environment's folder of programs, and a function that installs into it."""
    folder.mkdir()
    run(folder, python, "-m", "venv", "venv")
    programs = folder / "venv" / "bin"
    return programs, lambda *what: run(folder, programs / "pip", "install", "--no-compile", *what)


def publish(folder):
    """The URL of each source, made from the files that git does not ignore."""
    source = folder / "source"
    for name in run(ROOT, "git", "ls-files", "-zco", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, source / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ("init", "add .", "commit --no-gpg-sign -m source"):
        run(source, *git, *command.split())
    programs, install = environment(folder / "builder", sys.executable)
    install("build")
    run(folder, programs / "python", "-m", "build", "--outdir", "dist", source)
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    return dict(
        zip(SOURCES, [wheel.as_uri(), sdist.as_uri(), f"git+{source.as_uri()}"], strict=True)
    )


def lowest(requirements):
    return [requirement.replace(">=", "==") for requirement in requirements]


def try_out(folder, python, url, oldest):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    programs, install = environment(folder, python)

    def job(commands, script):
        for command in commands:
            run(folder, programs / "opgraph", *shlex.split(command))
        run(folder, programs / "python", "-c", script)

    install(url, *(lowest(project["dependencies"]) if oldest else []))
    job([], re.search(r"```python\n(.*?)```", README, re.DOTALL)[1] + AFTER_THE_README)
    job([*re.findall(r"^opgraph (.*)", README, re.MULTILINE), *COMMANDS], AFTER_TRAINING)
    extra = project["optional-dependencies"]["onnx"]
    install(*(lowest(extra) if oldest else extra), "proto-plus")
    run(folder, programs / "pip", "check")
    job([*ONNX_COMMANDS, COMMANDS[0]], AFTER_ONNX)
    return run(folder, programs / "python", "--version").strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=[sys.executable], metavar="PYTHON")
    parser.add_argument("--source", action="append", choices=SOURCES, help="default: all")
    parser.add_argument("--oldest", action="store_true", help="with the oldest libraries allowed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="opgraph-install-") as name:
        urls = publish(Path(name))
        for python in options.pythons:
            for source in options.source or SOURCES:
                start, folder = time.monotonic(), Path(name, "user")
                found = os.path.abspath(shutil.which(python) or python)
                version = try_out(folder, found, urls[source], options.oldest)
                print(f"{version}, {source}: works ({time.monotonic() - start:.0f} s)", flush=True)
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
