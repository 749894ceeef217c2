"""Jobs over TCP, under MPICH and Open MPI. Two network namespaces stand in for two hosts.

It needs root for `ip netns`, and Open MPI in the folder that `OPEN_MPI` names.
"""

import os
import subprocess
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import opgraph as og
from distributed import gpt
from distributed.jobs import MPIEXEC, PATIENCE, finished, mpiexec, run_checks, started, wait_for

ADDRESSES, LINK = ("192.0.2.1", "192.0.2.2"), "wire"  # No real network has these addresses.
# In place of ssh, it takes options, a host's address and a command.
SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host={prefix}${{1##*.}}
shift
exec ip netns exec $host unshare --uts sh -c "hostname $host; $*"
"""


class Hosts(NamedTuple):
    names: list[str]
    shell: Path

    def set_link(self, state):
        ip("-n", self.names[1], "link", "set", LINK, state)
        while state == "up" and not all(b"state UP" in ip("-n", x, "link") for x in self.names):
            time.sleep(0.1)

    def have_ranks(self):
        pids = b"".join(ip("netns", "pids", name) for name in self.names).decode().split()
        listed = subprocess.run(["ps", "-o", "comm=", *pids], capture_output=True, check=False)
        return bool(pids) and b"python" in listed.stdout

    def bytes_received(self):
        read = ["netns", "exec", self.names[1], "cat", f"/sys/class/net/{LINK}/statistics/rx_bytes"]
        return int(ip(*read))


def ip(*words):
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE).stdout


@pytest.fixture
def hosts(tmp_path):
    prefix = f"opgraph-{uuid.uuid4().hex[:8]}-"
    first, second = names = [prefix + address.rpartition(".")[2] for address in ADDRESSES]
    (shell := tmp_path / "shell").write_text(SHELL.format(prefix=prefix))
    shell.chmod(0o755)
    try:
        for name in names:
            ip("netns", "add", name)
        ip("-n", first, "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", second)
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            for link in ("lo", LINK):
                ip("-n", name, "link", "set", link, "up")
        (made := Hosts(names, shell)).set_link("up")
        yield made
    finally:
        for name in names:
            for pid in ip("netns", "pids", name).split():  # A cut link hides these from mpiexec.
                subprocess.run(["kill", "-KILL", pid], check=False)
            ip("netns", "delete", name)


@pytest.fixture(params=["MPICH", "Open MPI"])
def job(request, hosts):
    """The options for a job with as many ranks on the first host as on the second."""
    inside = ["ip", "netns", "exec", hosts.names[0]]
    if request.param == "MPICH":
        words = ["-launcher", "ssh", "-launcher-exec", hosts.shell, "-localhost", ADDRESSES[0]]
        launcher = [*inside, MPIEXEC, *words, "-hosts", ",".join(ADDRESSES)]
        return {"launcher": launcher, "UCX_TLS": "self,tcp", "UCX_NET_DEVICES": LINK}
    folder = Path(os.environ["OPEN_MPI"])
    words = f"--allow-run-as-root --oversubscribe --bind-to none --map-by node --prefix {folder}"
    words += f" --prtemca plm_ssh_agent {hosts.shell} --mca pml ob1 --mca btl self,tcp"
    words += f" --host {ADDRESSES[0]}:2,{ADDRESSES[1]}:2"
    launcher = [*inside, folder / "bin" / "mpiexec", *words.split()]
    return {"launcher": launcher, "MPI4PY_LIBMPI": str(folder / "lib" / "libmpi.so.40")}


def test_every_mesh_gives_one_process_s_weights(hosts, job, tmp_path):
    checks = (
        "a_gpt_trains_to_one_process_s_weights",
        "a_failure_in_one_stage_changes_nothing_in_any",
    )
    run_checks(4, "distributed.on_meshes", *checks, cwd=tmp_path, **job)
    assert hosts.bytes_received() > 10**6


def test_a_job_ends_when_its_link_is_cut_and_then_resumes(hosts, job, tmp_path):
    og.save(gpt.built(), tmp_path / "model.opg")
    np.savez(tmp_path / "text.npz", **gpt.data(12))
    words = (
        "train model.opg --feed text.npz --batch-size 4 --no-compile --quiet -o out.opg --resume"
    )
    train = ["-m", "opgraph.tools", *words.split(), "--checkpoint-every", "3"]
    endless = [*train, "--mesh", "model=2", "--steps", "1000000"]
    with started(2, *endless, cwd=tmp_path, OPGRAPH_RANK_TIMEOUT="5", **job) as running:
        wait_for(tmp_path / "out.opg", running)
        hosts.set_link("down")
        deadline = time.monotonic() + PATIENCE
        while hosts.have_ranks():
            assert time.monotonic() < deadline
            time.sleep(0.2)
        hosts.set_link("up")  # Open MPI's mpiexec waits to hear from its helper on the other host.
        done = finished(running)
    assert done.returncode
    assert "rank 0 has waited 5 s (OPGRAPH_RANK_TIMEOUT) for rank 1 at " in done.stderr
    steps = og.load(tmp_path / "out.opg").scope.step + 4
    mesh = ["--mesh", "pipeline=2", "--microbatches", "2"]
    done = mpiexec(2, *train, *mesh, "--steps", steps, cwd=tmp_path, **job)
    assert done.returncode == 0 and f"at step {steps - 4}" in done.stderr, done.stderr
    trainer = og.Trainer(one := gpt.built(), executor=og.Executor(compile=False), progress=False)
    trainer.fit(gpt.data(12), 4, steps=steps)
    found = og.load(tmp_path / "out.opg")
    for x in one.states():
        np.testing.assert_allclose(found.scope[x.name], one.scope[x.name], 1e-7, 1e-9)
