"""What can be seen of a job from one process: its environment, and the program of a rank."""

import socket
import sys
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

import opgraph as og
from distributed import models
from distributed.parts import graph_of, loops_of
from opgraph.compiler.spmd.mesh import Mesh
from opgraph.executor.distributed.rows import Rows
from opgraph.framework.runtime.job import Job, current_job
from opgraph.framework.types.dims import evaluate, product, symbols_of
from opgraph.nn.training.batches import Batches, share_of
from opgraph.tools.main import main

SLURM = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2"
MPICH = "PMI_RANK=1 PMI_SIZE=3 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"


@pytest.fixture
def launched(monkeypatch):
    def set_variables(text):
        for setting in text.split():
            monkeypatch.setenv(*setting.split("="))

    return set_variables


@pytest.mark.parametrize(
    ("variables", "job"),
    [
        (MPICH, Job(1, 3, 1, 2)),
        (
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 "
            "OMPI_COMM_WORLD_LOCAL_SIZE=4",
            Job(5, 8, 1, 4),
        ),
        (f"{SLURM} SLURM_STEP_TASKS_PER_NODE=4(x2),3", Job(9, 11, 1, 3)),
        (f"{SLURM} SLURM_STEP_TASKS_PER_NODE=4(x2),3 {MPICH}", Job(1, 3, 1, 2)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", Job()),  # a batch script, which is no step
        (f"{MPICH} OPGRAPH_MPI=0", Job()),
        (f"{MPICH} OPGRAPH_RANK_PID=0", Job()),  # a process that a rank has started
    ],
)
def test_a_launcher_is_known_by_its_variables(launched, variables, job):
    launched(variables)
    assert current_job() == job


def test_without_mpi4py_a_job_says_so(launched, monkeypatch):
    launched(MPICH)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(
        og.DeviceError, match=r'rank 1 of 3.*without mpi4py.*pip install ".\[mpi\]"'
    ):
        og.Trainer(models.built("batch_norm")[0])


@pytest.mark.parametrize("text", ["0", "-1", "soon", "nan"])
def test_the_time_limit_is_a_number_of_seconds(launched, text):
    launched(f"{MPICH} OPGRAPH_RANK_TIMEOUT={text}")
    with pytest.raises(og.DeviceError, match=f"OPGRAPH_RANK_TIMEOUT must be .* not '{text}'"):
        og.Trainer(models.built("batch_norm")[0])


def test_a_rank_s_second_command_is_told_why_it_cannot_join(launched):
    own, launcher = socket.socketpair()
    launcher.close()
    with own, pytest.raises(og.DeviceError, match="OPGRAPH_MPI=0 for the earlier ones"):
        launched(f"{MPICH} PMI_FD={own.fileno()}")
        og.Trainer(models.built("batch_norm")[0])


SECOND_OF_THREE = Rows({"x": 0, "y": 0}, mesh=Mesh.of({"data": 3}), rank=1)


def test_a_rank_reads_only_its_rows():
    x, y = np.full((9, 6), "unreadable", object), np.arange(9)
    x[[3, 4, 8]] = 1.0
    batches = Batches(models.built("batch_norm")[0], {"x": x, "y": y}, 7)
    shares = list(batches.epoch(divided=SECOND_OF_THREE))
    assert [(share["y"].tolist(), share.rows) for share in shares] == [([3, 4], 7), ([8], 2)]
    assert all((share["x"] == 1).all() for share in shares)


def test_a_table_is_divided_by_its_rows():
    class Table:
        """As a data frame, it has a shape, and its items are columns."""

        shape = (6, 2)

        def __array__(self, dtype=None, copy=None):
            return np.arange(12).reshape(self.shape)

        def __getitem__(self, column):
            raise KeyError(column)

    assert share_of({"x": Table()}, SECOND_OF_THREE)["x"].tolist() == [[4, 5], [6, 7]]


def collectives(name):
    source, (loss, *_) = models.built(name)
    return [op for op in graph_of(source, [loss], {"data": 2}).ops if op.communicates]


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("summed_loss_accumulated", {"all_reduce": 1}),
        ("weighted_classes_and_dropout", {"all_reduce": 2}),  # the weights' sum, and the rest
        ("batch_norm", {"all_reduce": 5}),  # and the mean, the variance and their gradients
    ],
)
def test_rows_that_do_not_mix_are_never_gathered(name, counts):
    assert Counter(op.type for op in collectives(name)) == counts


@pytest.mark.parametrize("name", ["sparse_descent", "sparse_adam"])
def test_sparse_gradients_travel_as_rows(name):
    sizes = [evaluate(product(op.outputs[0].shape), {"batch": 8}) for op in collectives(name)]
    assert 8 * 2 * 2 in sizes and max(sizes) < 100  # The table has 2,000 elements.


def test_a_rank_draws_and_stores_only_its_rows():
    steps = loops_of(models.built("weighted_classes_and_dropout")[0], [], {"data": 2}).steps
    named = symbols_of(buffer.size for step in steps for buffer in step.buffers())
    assert "@own_rows" in named and "batch" not in named


def test_collectives_are_listed_and_profiled(tmp_path):
    with og.program_guard(og.Program()) as program:
        x = og.data("x", [4])
        (og.all_reduce(x * 2) + 1).named("y")
    og.save(program, path := tmp_path / "model.opg")
    np.save(tmp_path / "x.npy", np.ones(4))
    for words in (["show", "--stage", "loops"], ["profile", "--feed", f"x={tmp_path}/x.npy"]):
        done = CliRunner().invoke(main, [*words, "--", str(path)], catch_exceptions=False)
        assert done.exit_code == 0 and "collective" in done.output and "all_reduce" in done.output


def test_the_parallel_program_stands_for_its_source(exe, tmp_path):
    source, (_, logits, *_) = models.built("weighted_classes_and_dropout")
    before, feed = source.serialize_to_string(), next(models.feeds("batch_norm"))
    parallel = og.distributed.data_parallel(source, shard_optimizer=True)
    exe.run(parallel, {source.var(name): x for name, x in feed.items()})
    found, expected = (
        exe.run(x.clone(for_test=True), {"x": feed["x"]}, [source.var(logits)])
        for x in (parallel, source)
    )
    np.testing.assert_allclose(found, expected)
    og.save(parallel, tmp_path / "saved.opg")
    saved = og.load(tmp_path / "saved.opg")
    assert saved.serialize_to_string() == source.serialize_to_string() == before
    assert saved.scope.step == 1


def test_the_batch_may_be_any_named_dim():
    with og.program_guard(og.Program()) as program:
        og.data("x", ["time", "rows", 2]), og.data("mask", ["time", "time"])
    assert og.distributed.data_parallel(program, batch_dim="rows").rows.axes == {"x": 1}
    with pytest.raises(og.ArgumentError, match="no input has a dim named 'row'"):
        og.distributed.data_parallel(program, batch_dim="row")


def test_what_cannot_be_made_parallel_is_refused(tmp_path):
    with og.program_guard(og.Program()) as program:
        with pytest.raises(og.ProgramError, match="no input with rows"):
            og.distributed.data_parallel(program)
        x = og.data("x", ["batch"])
        parallel = og.distributed.data_parallel(program)
        with pytest.raises(og.ProgramError, match="parallel already"):
            og.distributed.data_parallel(parallel)
        with pytest.raises(og.ProgramError, match="give to_onnx the original"):
            og.to_onnx(parallel, tmp_path / "model.onnx", [x])
        with pytest.raises(og.ProgramError, match="give check_numerics the original"):
            og.check_numerics(parallel, {x: [1]}, [x])
        with pytest.raises(og.ProgramError, match="apply data_parallel or parallelize last"):
            og.amp(parallel)
        with pytest.raises(og.NotFoundError, match="only what was built before"):
            parallel.var(og.all_gather(x))
        with pytest.raises(og.ProgramError, match="all_gather splits the program across ranks"):
            og.distributed.data_parallel(program)


def test_a_partial_sum_stays_one_in_each_part_of_a_split(program, exe):
    parts = og.split(og.sum(og.data("x", ["batch", 3]), 0), [1, 2])
    found = exe.run(og.distributed.data_parallel(program), {"x": [[1, 2, 3], [4, 5, 6]]}, parts)
    assert [part.tolist() for part in found] == [[5], [7, 9]]
