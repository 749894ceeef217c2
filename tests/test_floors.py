"""A folder imports only from the floors below it, and no modules import each other in a circle."""

import ast
import subprocess
import sys
from pathlib import Path

import networkx
import pytest

ROOT = Path(__file__).parents[1]
FLOORS = {"proto": 1, "framework": 2, "ops": 3, "compiler": 4, "executor": 5, "nn": 6, "tools": 7}
FLOORS["interop"] = 6


def imports_upwards(source, path):
    """What the module at `path`, from the root, imports from its own floor's peers or above."""
    folder, found = path.parts[0], []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names if alias.name.split(".")[0] == "opgraph"]
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            if not node.level:
                found += [node.module] * (module[0] == "opgraph")
                continue
            for alias in node.names:
                target = [*path.parts[: -node.level], *module, alias.name][0]
                allowed = (
                    target in (folder, "__version__") or FLOORS.get(target, 9) < FLOORS[folder]
                )
                found += [] if allowed else [target]
    return found


@pytest.mark.parametrize("folder", FLOORS)
def test_imports_run_down(folder):
    paths = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.py")]
    found = {str(path): imports_upwards((ROOT / path).read_text("utf-8"), path) for path in paths}
    assert found
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from ..executor.plan import Plan",
        "from .. import nn",
        "from .. import Executor",
        "import opgraph.framework",
        "from opgraph import nn",
        "def late():\n    from ..compiler import passes",
    ],
)
def test_an_import_upwards_is_found(line):
    assert imports_upwards(line, Path("ops/views.py"))


def imported_modules(path):
    """The modules that the one at `path` imports, inside functions too, but not for types alone."""
    tree = ast.parse((ROOT / path).read_text("utf-8"))
    guards = [
        x for x in ast.walk(tree) if isinstance(x, ast.If) and "TYPE_CH" in ast.unparse(x.test)
    ]
    for_types = {node for guard in guards for node in ast.walk(guard)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level and node not in for_types:
            base = Path(*path.parts[: -node.level], *(node.module or "").split("."))
            for alias in node.names:
                options = [base / f"{alias.name}.py", base / alias.name / "__init__.py"]
                options += [Path(f"{base}.py"), base / "__init__.py"]
                yield next(x for x in options if (ROOT / x).is_file())


def test_no_imports_form_a_circle():
    paths = [path.relative_to(ROOT) for floor in FLOORS for path in (ROOT / floor).rglob("*.py")]
    graph = networkx.DiGraph((str(x), str(y)) for x in paths for y in imported_modules(x))
    assert graph.has_edge("framework/program.py", "framework/io/serialize.py")
    assert [x for x in networkx.strongly_connected_components(graph) if len(x) > 1] == []


def test_no_folder_is_a_heap():
    folders = [x.parent for floor in FLOORS for x in (ROOT / floor).rglob("__init__.py")]
    assert [x for x in folders if len(list(x.glob("[a-z]*.py"))) > 16] == []


def test_every_folder_of_the_package_has_a_floor():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == FLOORS.keys()


def test_slow_libraries_are_imported_only_when_needed():
    code = "import sys, opgraph; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    slow = {"google.protobuf", "safetensors", "networkx", "rich", "click", "ml_dtypes", "torch"}
    slow |= {"onnx", "scipy"}
    assert "opgraph.ops" in loaded
    assert slow.isdisjoint(loaded)
