"""The wheel holds the package, all of it and nothing else."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*venv", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=leftovers)
    expected = {"__init__.py", "py.typed", "proto/framework.proto", "proto/framework_pb2.pyi"}
    for marker in source.glob("*/__init__.py"):
        expected |= {path.relative_to(source).as_posix() for path in marker.parent.rglob("*.py")}
    stale = source / "build/lib/opgraph/ops/deleted.py"
    stale.parent.mkdir(parents=True)
    stale.touch()

    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=source, check=True)

    (path,) = (source / "dist").glob("opgraph-*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    assert names == {f"opgraph/{name}" for name in expected}
    (entry_points,) = site.glob("*.dist-info/entry_points.txt")
    assert "opgraph = opgraph.tools.main:main" in entry_points.read_text()

    code = "import opgraph.tools.main as m; print(m.__file__); m.main(['--version'])"
    environment = {**os.environ, "PYTHONPATH": str(site)}
    said = subprocess.check_output([sys.executable, "-P", "-c", code], env=environment, text=True)
    assert said.splitlines() == [
        str(site / "opgraph/tools/main.py"),
        f"opgraph, version {path.name.split('-')[1]}",
    ]
