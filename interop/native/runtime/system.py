"""What an exported model calls of the C library, and the two functions that are built as IR."""

from __future__ import annotations

from ....executor.cpu.codegen.llvm import Function, Value, constant
from ....executor.cpu.codegen.tables.translation import CInt, external

MESSAGE_BYTES = 1024
CONTROL_REGISTER = -1  # in place of a leaf: which registers the system saves
HUGE_PAGES, SEEK_SET, SEEK_END = 14, 0, 2  # MADV_HUGEPAGE, and where `fseek` counts from
AT_FDCWD, STATX_MODE, MODE_AT = -100, 2, 28  # for `statx`; the last is a place in its result


@external
def calloc(count: int, size: int) -> list[int]: ...


@external
def posix_memalign(result: list[int], alignment: int, size: int) -> CInt: ...


@external
def madvise(start: int, size: int, advice: int) -> CInt: ...


@external
def free(memory: object) -> None: ...


@external
def memcpy(target: object, source: object, size: int) -> None: ...


@external
def memset(target: object, byte: int, size: int) -> None: ...


@external
def strlen(text: bytes | bytearray) -> int: ...


@external
def strstr(text: bytearray, part: bytes) -> bytearray | None: ...


@external
def strncat(target: bytearray, text: bytes | bytearray, most: int) -> None: ...


@external
def strtoll(text: bytearray, end: None, base: int) -> int: ...


@external
def strerror(error: int) -> bytes: ...


@external
def __errno_location() -> bytes: ...


@external
def fopen(path: bytes | bytearray, mode: bytes) -> int: ...


@external
def fread(target: object, size: int, count: int, file: int) -> int: ...


@external
def fwrite(source: object, size: int, count: int, file: int) -> int: ...


@external
def fseek(file: int, offset: int, origin: int) -> CInt: ...


@external
def ftell(file: int) -> int: ...


@external
def ferror(file: int) -> CInt: ...


@external
def fflush(file: int) -> CInt: ...


@external
def fileno(file: int) -> CInt: ...


@external
def fsync(descriptor: int) -> CInt: ...


@external
def fclose(file: int) -> CInt: ...


@external
def rename(old: bytearray, new: bytes) -> CInt: ...


@external
def remove(path: bytearray) -> CInt: ...


@external
def realpath(path: bytes, result: None) -> bytes | None: ...


@external
def dirname(path: bytearray) -> bytes: ...


@external
def statx(folder: int, path: bytes, flags: int, wanted: int, result: bytearray) -> CInt: ...


@external
def fchmod(descriptor: int, mode: int) -> CInt: ...


@external
def getpid() -> CInt: ...


@external
def sched_getaffinity(process: int, size: int, mask: object) -> CInt: ...


@external
def thread_message() -> bytearray: ...


@external
def cpu_word(leaf: int, subleaf: int, register: int) -> int: ...


def last_error() -> bytes:
    return strerror(__errno_location()[0])


def built_functions(is_x86: bool) -> list[Function]:
    return [_thread_message(), _cpuid() if is_x86 else _hardware_capabilities()]


def _thread_message() -> Function:
    f, name = Function("thread_message", [], "i64"), "message"
    f.declarations[name] = (
        f"@{name} = internal thread_local global [{MESSAGE_BYTES} x i8] zeroinitializer"
    )
    f.give(f.convert("ptrtoint", Value("ptr", 1, f"@{name}"), "i64"))
    return f


def _cpuid() -> Function:
    f = Function("cpu_word", ["i64"] * 3, "i64")
    leaf, subleaf, register = (f.convert("trunc", x, "i32") for x in f.parameters)

    def give(instruction: str, count: int, registers: str, *inputs: Value) -> None:
        kind, operands = f"{{ {', '.join(['i32'] * count)} }}", ", ".join(map(str, inputs))
        found = f.emit(kind, 1, f'call {kind} asm "{instruction}", "{registers}"({operands})')
        words = f.pack([f.emit("i32", 1, f"extractvalue {found}, {at}") for at in range(count)])
        f.give(f.convert("zext", f.emit("i32", 1, f"extractelement {words}, {register}"), "i64"))

    with f.when(f.compare("eq", leaf, CONTROL_REGISTER)):
        give("xgetbv", 2, "={ax},={dx},{cx}", constant(0, "i32"))
    give("cpuid", 4, "={ax},={bx},={cx},={dx},{ax},{cx}", leaf, subleaf)
    return f


def _hardware_capabilities() -> Function:
    f = Function("cpu_word", ["i64"] * 3, "i64")
    f.give(f.call("getauxval", "i64", f.parameters[0]))
    return f
