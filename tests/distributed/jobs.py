"""Starts real `mpiexec` jobs, on this host's loopback and shared memory alone."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

TESTS = Path(__file__).parents[1]
MPIEXEC = Path(sys.executable).with_name("mpiexec")
LOOPBACK = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
PATIENCE = 400  # seconds. It is reached only if a job hangs.


@contextmanager
def started(ranks, *arguments, cwd=None, launcher=(MPIEXEC, *LOOPBACK), **variables):
    """Python with `arguments` on each rank."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
    env = os.environ | {"PYTHONPATH": path, "UCX_TLS": "self,sm", "OPENBLAS_NUM_THREADS": "1"}
    env |= variables
    command = [*launcher, "-n", str(ranks), sys.executable, "-P", *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, cwd=cwd, text=True, **pipes) as job:
        try:
            yield job
        finally:
            job.terminate()


def finished(job):
    out, err = job.communicate(timeout=PATIENCE)
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)


def mpiexec(ranks, *arguments, **options):
    with started(ranks, *arguments, **options) as job:
        return finished(job)


def wait_for(path, job):
    deadline = time.monotonic() + PATIENCE
    while not path.exists():
        assert job.poll() is None and time.monotonic() < deadline, finished(job).stderr
        time.sleep(0.02)


def run_checks(ranks, module, *names, **options):
    """Call a module's functions on every rank of one job, since a job is slow to start."""
    code = (
        f"import {module} as checks, opgraph as og\n"
        f"for name in {names!r}:\n"
        "    getattr(checks, name)()\n"
        "    og.distributed.get_rank() or print('passed', name, flush=True)"
    )
    done = mpiexec(ranks, "-c", code, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [f"passed {name}" for name in names] == done.stdout.splitlines()
    assert "the ranks" not in done.stderr  # No check is warned of its data unawares.
    return done
