"""Threads, forks, interrupts and exits."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opgraph as og

PRELUDE = """
import os, signal, threading
import numpy as np
import opgraph as og
program, exe = og.default_main_program(), og.Executor(threads=3)
x = og.data("x", [600, 600], "float32")
feed = {"x": np.ones((600, 600), np.float32)}
total = og.sum(x * 2)
assert exe.run(program, feed, [total]) == [720000]
"""


def printed_by(script):
    command = [sys.executable, "-P", "-c", PRELUDE + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_forked_child_runs_and_compiles():
    script = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)  # Python's, on forking with threads
if child := os.fork():
    print(os.waitpid(child, 0)[1], *exe.run(program, feed, [total]))
else:
    print(*exe.run(program, feed, [total]), *exe.run(program, feed, [og.max(x)]))
"""
    assert printed_by(script) == ["720000.0", "1.0", "0", "720000.0"]


def test_a_child_forked_while_another_thread_compiles_can_compile():
    script = """
import time, warnings
from opgraph.executor.cpu.runtime import jit
warnings.simplefilter("ignore", DeprecationWarning)
compiling, load = threading.Event(), jit.load
def slow_load(*arguments):
    jit.load = load
    compiling.set()
    time.sleep(0.2)
    return load(*arguments)
jit.load, least, most = slow_load, og.min(x), og.max(x)
threading.Thread(target=exe.run, args=[program, feed, [least]]).start()
compiling.wait()
if child := os.fork():
    print(os.waitpid(child, 0)[1])
else:
    signal.alarm(60)
    print(*exe.run(program, feed, [most]), flush=True)
    os._exit(0)
"""
    assert printed_by(script) == ["1.0", "0"]


def test_an_interrupt_stops_an_endless_loop_and_changes_nothing(compiled):
    script = f"""
exe = og.Executor(compile={compiled})
limit, w = og.data("limit", [], "int64"), og.create_global_var([], 0.0)
(count,) = og.while_loop(lambda i: i != limit, lambda i: [i + 1], [og.zeros([], "int64")])
og.assign(w, w + 1)
print(*exe.run(program, dict(limit=3), [count]))
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    exe.run(program, dict(limit=-1), [count])
except KeyboardInterrupt:
    print(program.scope[w], program.scope.step, *exe.run(program, dict(limit=5), [count]))
"""
    assert printed_by(script) == ["3", "1.0", "1", "5"]


def test_the_process_exits_cleanly_while_daemon_threads_run_loop_and_compile():
    script = """
import itertools, time
(endless,) = og.while_loop(lambda h: og.sum(h) > 0, lambda h: [og.tanh(h) + 1], [x])
fetches = [total], [endless], [total * number for number in range(100)]
def forever(fetches):
    for fetch in itertools.cycle(fetches):
        exe.run(program, feed, [fetch])
threads = [threading.Thread(target=forever, args=[each], daemon=True) for each in fetches]
for thread in threads:
    thread.start()
    time.sleep(0.15)
print(all(thread.is_alive() for thread in threads))
"""
    assert printed_by(script) == ["True"]


def test_python_threads_share_an_executor(program):
    y = og.sum(og.data("x", ["n", 64], "float32") @ og.ones([64, 64]), 1)
    exe = og.Executor(threads=2)

    def work(number):
        rows = 1 + 37 * (number % 20)
        (found,) = exe.run(program, {"x": np.full((rows, 64), number, np.float32)}, [y])
        return found.tolist() == [4096 * number] * rows

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(200)))


@pytest.mark.parametrize("rows", [3000, "n"])
def test_the_bits_do_not_depend_on_the_threads(program, fed, feed, rows):
    x = fed(rows, 130, n=3000)
    fetches = [og.sum(x), og.sum(x, 0), og.transpose(x, [1, 0]) @ x, og.softmax(x)]
    found = [og.Executor(threads=n).run(program, feed, fetches) for n in (1, 2, 3)]
    assert len({b"".join(array.tobytes() for array in results) for results in found}) == 1
