"""Files that earlier releases saved still load, and still give the values that they gave then."""

import gzip
import json
from pathlib import Path

import ml_dtypes  # noqa: F401  It gives NumPy the name "bfloat16".
import numpy as np
import pytest
from op_table.harness import op_types
from saved.write_recipes import next_values

import opgraph as og
from opgraph.framework.io import archive, desc_writer
from opgraph.framework.registry import registered_ops
from opgraph.proto.framework_pb2 import ProgramDesc

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/model.opg"))
RECIPES = sorted(Path(__file__).parent.glob("*/recipes/*.opg"))
ADVICE = "add a folder with `python -P tests/saved/write.py NAME`"


def values_in(folder, kind):
    saved = json.loads(gzip.decompress((folder / "values.json.gz").read_bytes()))
    return {
        name.partition("/")[2]: np.array(flat, dtype).reshape(shape)
        for name, (dtype, shape, flat) in saved.items()
        if name.startswith(f"{kind}/")
    }


def assert_gives(folder, kind, program, scope=None):
    expected = values_in(folder, kind)
    exe, feed = og.Executor(compile=False), values_in(folder, "feed")
    found = dict(zip(expected, exe.run(program, feed, list(expected), scope), strict=True))
    assert found
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        np.testing.assert_allclose(found[name] * 1.0, value * 1.0, 2e-5, 2e-5, err_msg=name)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
class TestRelease:
    def test_training_resumes(self, folder):
        program = og.load(folder / "model.opg")
        assert program.scope.step == 3
        assert_gives(folder, "test", program.clone(for_test=True))
        assert_gives(folder, "step4", program)
        assert_gives(folder, "step5", program)

    @pytest.mark.parametrize("name", ["model.pb", "model.pbtxt"])
    def test_a_graph_starts_afresh_or_takes_the_state(self, folder, name, tmp_path):
        text = gzip.decompress((folder / "model.pbtxt.gz").read_bytes())
        (tmp_path / "model.pbtxt").write_bytes(text)
        program = og.load((folder if name == "model.pb" else tmp_path) / name)
        assert_gives(folder, "fresh", program, scope=og.Scope())
        og.load_state(program, folder / "model.opg")
        assert_gives(folder, "step4", program)


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_a_saved_recipe_goes_on_as_it_did(path, exe):
    expected = np.load(path.with_name("values.npz"))[path.stem]
    np.testing.assert_allclose(next_values(og.load(path), exe), expected, 2e-5, 2e-5)


def test_each_format_version_and_each_op_has_a_file():
    graphs, archives, ops = set(), set(), set()
    for folder in FOLDERS:
        graphs.add(ProgramDesc.FromString((folder / "model.pb").read_bytes()).format_version)
        with archive.open_archive(folder / "model.opg") as opened:
            archives.add(opened.manifest.format_version)
        ops |= op_types(og.load(folder / "model.pb").global_block().ops)
    assert graphs == set(range(1, desc_writer.FORMAT_VERSION + 1)), ADVICE
    assert archives == set(range(1, archive.FORMAT_VERSION + 1)), ADVICE
    ours = {name for name, op in registered_ops().items() if op.__module__.startswith("opgraph.")}
    assert ours - ops == set(), ADVICE
