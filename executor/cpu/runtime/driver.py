"""The native driver that walks a plan's instructions, and the threads that share its chunks.

Each thread is dealt a range of a kernel's chunks, and takes them from the front, so it meets the
same rows from kernel to kernel. When it runs out it takes from the back of the others' ranges. The
caller works too, so a worker that sleeps or has lost its core holds nobody up.

The driver itself takes and frees the workers, and clears the flag of a failure. In Python, an
interrupt could come in between, and leave them so for all later runs.

Threads spin for a while after their work, so two pools that take turns fight for the cores. Inside
a program that has an OpenMP team, as PyTorch does, a pool can borrow that team as its workers.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from ....compiler.target import Target
from ...execution import FAILURE
from ..codegen.llvm import Function, Value, constant
from ..codegen.tables.translation import external
from . import libc

# The slots that every plan begins with.
FAILED, SCRATCH, SCRATCH_STRIDE, NEEDED_SCRATCH, REACHED, FIRST_FREE_SLOT = range(6)


class Opcode(enum.IntEnum):
    """An instruction is four words: one of these, and its operands."""

    STOP = 0  # hands control to its caller
    LAUNCH = 1  # a kernel's address, the slot of its number of chunks, the address of its arguments
    JUMP = 2  # where to
    JUMP_UNLESS = 3  # where to, the slot of a bool's address
    COUNT = 4  # the slot of an int64's address, which it adds 1 to


# The words of a pool. What different threads write lies on cache lines of its own.
_LINE = 16
_THREADS, _NEXT_NUMBER, _MUTEX, _CONDITION, _SLEEPERS, _BUSY, _JOB, _DONE, _RANGES = range(
    0, 9 * _LINE, _LINE
)
_PARALLEL, _THREAD_NUMBER = _THREADS + 1, _THREADS + 2  # a borrowed team's functions, or 0
_STARTED, _ENDS = _THREADS + 3, _THREADS + 4  # how many workers run, and whether they are to end
_HANDLE = 1  # The word after a worker's range has its pthread_t.
_YIELD_EVERY = 256  # spins; another process may want the core
_SPINS = 8192  # before a worker sleeps: a few hundred microseconds
_PATIENCE = 64  # jumps and chunks, before Python gets a turn to notice an interrupt


class Team(NamedTuple):
    """So many threads: our own, or an OpenMP team, given by the addresses of two functions."""

    size: int = 1
    parallel: int = 0  # GOMP_parallel
    thread_number: int = 0  # omp_get_thread_num


def _at(f: Function, pool: Value, word: Value | int) -> Value:
    return f.offset(pool, "i64", word)


def _range_of(f: Function, pool: Value, thread: Value) -> Value:
    """A thread's range: its next chunk in the high half of a word, and its end in the low half."""
    return _at(f, pool, f.add(f.mul(thread, _LINE), _RANGES))


def _read(f: Function, address: Value) -> Value:
    return f.emit("i64", 1, f"load atomic i64, {address} seq_cst, align 8")


def _increase(f: Function, address: Value, amount: Value) -> Value:
    return f.emit("i64", 1, f"atomicrmw add {address}, {amount} seq_cst")


def _halves(f: Function, word: Value) -> tuple[Value, Value]:
    return f.binary("lshr", word, 32), f.binary("and", word, 0xFFFFFFFF)


def _relax(f: Function, target: Target, spins: Value) -> None:
    if target.triple.startswith("x86"):
        f.call("llvm.x86.sse2.pause", "void")
    elif target.triple.startswith(("aarch64", "arm64")):
        f.call("llvm.aarch64.isb", "void", constant(15, "i32"))
    with f.when(f.compare("eq", f.binary("urem", spins, _YIELD_EVERY), _YIELD_EVERY - 1)):
        f.call("sched_yield", "i32")


def _drain() -> Function:
    """Run chunks until no range has any. A claimed chunk keeps the job from changing."""
    f = Function("drain", ["ptr", "i64"])
    pool, me = f.parameters
    threads, finished = f.word(pool, _THREADS), f.cell(0)
    with f.loop(0, threads) as distance, f.forever() as empty:
        address = _range_of(f, pool, f.binary("urem", f.add(me, distance), threads))
        word, own = _read(f, address), f.compare("eq", distance, 0)
        front, back = _halves(f, word)
        f.jump(empty, f.compare("uge", front, back))
        rest = f.select(own, f.add(word, 1 << 32), f.sub(word, 1))
        swap = f.emit("{ i64, i1 }", 1, f"cmpxchg {address}, {word}, {rest} seq_cst seq_cst")
        with f.when(f.emit("i1", 1, f"extractvalue {swap}, 1")):
            kernel, slots, arguments = (f.word(pool, _JOB + at, "ptr") for at in range(3))
            scratch = f.word(slots, SCRATCH, "ptr")
            scratch = f.offset(scratch, "i8", f.mul(me, f.word(slots, SCRATCH_STRIDE)))
            f.call(kernel, "void", slots, arguments, f.select(own, front, f.sub(back, 1)), scratch)
            finished.set(f.add(finished.get(), 1))
    _increase(f, _at(f, pool, _DONE), finished.get())
    return f


def _worker(target: Target) -> Function:
    f = Function("worker", ["ptr"], "ptr")
    (pool,) = f.parameters
    me = _increase(f, _at(f, pool, _NEXT_NUMBER), constant(1))
    mine, mutex, sleepers = _range_of(f, pool, me), _at(f, pool, _MUTEX), _at(f, pool, _SLEEPERS)
    with f.forever():
        work = f.new_label()
        with f.loop(0, _SPINS) as spins:
            f.jump(work, f.compare("ult", *_halves(f, _read(f, mine))))
            _relax(f, target, spins)
        f.call("pthread_mutex_lock", "i32", mutex)
        with f.when(f.compare("ne", f.word(pool, _ENDS), 0)):
            f.call("pthread_mutex_unlock", "i32", mutex)
            f.give(Value("ptr", 1, "null"))
        _increase(f, sleepers, constant(1))
        with f.when(f.compare("uge", *_halves(f, _read(f, mine)))):
            f.call("pthread_cond_wait", "i32", _at(f, pool, _CONDITION), mutex)
        _increase(f, sleepers, constant(-1))
        f.call("pthread_mutex_unlock", "i32", mutex)
        f.place(work)
        f.call("drain", "void", pool, me)
    return f


def _team_member() -> Function:
    f = Function("team_member", ["ptr"])
    (pool,) = f.parameters
    me = f.call(f.word(pool, _THREAD_NUMBER, "ptr"), "i32")
    f.call("drain", "void", pool, f.emit("i64", 1, f"zext {me} to i64"))
    return f


def _share_out(target: Target) -> Function:
    """Gives the number of chunks left to the caller: all, if another run has the workers."""
    f = Function("share_out", ["ptr", "ptr", "ptr", "ptr", "i64"], "i64")
    pool, *job, chunks = f.parameters
    busy = _at(f, pool, _BUSY)
    with f.when(f.compare("ne", f.emit("i64", 1, f"atomicrmw xchg {busy}, i64 1 acquire"), 0)):
        f.give(chunks)
    for at, value in enumerate(job):
        f.store(value, _at(f, pool, _JOB + at), 8)
    threads, done, mutex = f.word(pool, _THREADS), _at(f, pool, _DONE), _at(f, pool, _MUTEX)
    goal = f.add(_read(f, done), chunks)
    with f.loop(0, threads) as thread:
        front, back = (
            f.binary("udiv", f.add(f.mul(chunks, f.add(thread, n)), f.sub(threads, 1)), threads)
            for n in (0, 1)
        )
        word = f.binary("or", f.binary("shl", front, 32), back)
        f.do(f"store atomic {word}, {_range_of(f, pool, thread)} release, align 8")
    f.do("fence seq_cst")
    with f.when(f.compare("ne", f.word(pool, _PARALLEL), 0)):
        member, size = Value("ptr", 1, "@team_member"), f.emit("i32", 1, f"trunc {threads} to i32")
        f.call(f.word(pool, _PARALLEL, "ptr"), "void", member, pool, size, constant(0, "i32"))
    with f.when(f.compare("ne", _read(f, _at(f, pool, _SLEEPERS)), 0)):
        f.call("pthread_mutex_lock", "i32", mutex)
        f.call("pthread_cond_broadcast", "i32", _at(f, pool, _CONDITION))
        f.call("pthread_mutex_unlock", "i32", mutex)
    f.call("drain", "void", pool, 0)
    with f.loop(0, 2**62) as spins:
        with f.when(f.compare("eq", _read(f, done), goal)):
            f.do(f"store atomic i64 0, {busy} release, align 8")
            f.give(0)
        _relax(f, target, spins)
    return f


def _driver() -> Function:
    """`drive(code, start, slots, pool, single)` gives the instruction to go on from, or FAILURE."""
    f = Function("drive", ["ptr", "i64", "ptr", "ptr", "i64"], "i64")
    code, start, slots, pool, single = f.parameters
    counter, spent = f.cell(start), f.cell(0)

    def leave(following: Value | int) -> None:
        """An interrupt may keep the result from Python, so a slot says how far the run has come."""
        f.store(here, _at(f, slots, REACHED), 8)
        f.give(following)

    with f.forever():
        here = counter.get()
        instruction = _at(f, code, f.mul(here, 4))
        opcode, first, second = (f.word(instruction, at) for at in range(3))
        counter.set(f.add(here, 1))
        with f.when(f.compare("eq", opcode, Opcode.STOP.value)):
            leave(here)
        with f.when(f.compare("eq", opcode, Opcode.LAUNCH.value)):
            kernel, arguments = f.word(instruction, 1, "ptr"), f.word(instruction, 3, "ptr")
            left = f.cell(chunks := f.word(slots, second))
            with f.when(f.compare("sgt", chunks, 1)):
                left.set(f.call("share_out", "i64", pool, kernel, slots, arguments, chunks))
            with f.loop(0, left.get()) as chunk:
                f.call(kernel, "void", slots, arguments, chunk, f.word(slots, SCRATCH, "ptr"))
            with f.when(f.compare("ne", f.word(slots, FAILED), 0)):
                f.store(constant(0), _at(f, slots, FAILED), 8)
                leave(FAILURE)
            spent.set(f.add(spent.get(), f.binary("and", chunks, -2)))  # A lone one is brief.
        with f.when(f.compare("eq", opcode, Opcode.JUMP.value)):
            counter.set(first)
            spent.set(f.add(spent.get(), 1))
            goes_back = f.compare("slt", first, here)  # No commit comes before a loop's end.
            with f.when(f.binary("and", goes_back, f.compare("uge", spent.get(), _PATIENCE))):
                leave(first)
        with f.when(f.compare("eq", opcode, Opcode.JUMP_UNLESS.value)):
            holds = f.compare("ne", f.load(f.word(slots, second, "ptr"), "i8"), 0)
            counter.set(f.select(holds, counter.get(), first))
        with f.when(f.compare("eq", opcode, Opcode.COUNT.value)):
            address = f.word(slots, first, "ptr")
            f.store(f.add(f.word(address, 0), 1), address, 8)
        with f.when(f.compare("ne", single, 0)):
            leave(counter.get())
    return f


@external
def worker(pool: list[int]) -> int: ...


@external
def drive(code: list[int], start: int, slots: list[int], pool: list[int], single: bool) -> int: ...


def pool_words(threads: int) -> int:
    return _RANGES + threads * _LINE


def start_pool(pool: list[int], threads: int, parallel: int, thread_number: int) -> int:
    """Set up words that are all 0, and start the workers. Gives the system's error, or 0."""
    pool[_THREADS], pool[_PARALLEL], pool[_THREAD_NUMBER] = threads, parallel, thread_number
    pool[_NEXT_NUMBER] = 1
    libc.pthread_mutex_init(pool[_MUTEX:], None)
    libc.pthread_cond_init(pool[_CONDITION:], None)
    for thread in range(1, 1 if parallel else threads):
        if error := libc.pthread_create(pool[pool_words(thread) + _HANDLE :], None, worker, pool):
            return error
        pool[_STARTED] = thread
    return 0


def end_pool(pool: list[int]) -> None:
    libc.pthread_mutex_lock(pool[_MUTEX:])
    pool[_ENDS] = 1
    libc.pthread_cond_broadcast(pool[_CONDITION:])
    libc.pthread_mutex_unlock(pool[_MUTEX:])
    for thread in range(1, pool[_STARTED] + 1):
        libc.pthread_join(pool[pool_words(thread) + _HANDLE], None)


def driver_functions(target: Target) -> list[Function]:
    return [_drain(), _worker(target), _team_member(), _share_out(target), _driver()]
