"""Reads and writes a handle's state as a safetensors file.

Such a file is the length of its header, that header in JSON, and the tensors' bytes. Without its
spaces, the header can be searched for the very text that each tensor must have there.
"""

from __future__ import annotations

from typing import cast

from ....framework.io.archive import STEP_KEY
from . import system
from .memory import release, reserve
from .messages import DIGITS, fail, say, write_number
from .system import SEEK_END, SEEK_SET, fread, fseek, fwrite, last_error, strlen, strstr, strtoll
from .tables import ARENA, STATE, STEP, Model, Status, Tensor

HEADER_START = b'{"__metadata__":{"' + STEP_KEY.encode() + b'":"'  # The step follows, in DIGITS.
_STEP, _STEP_OF_OPG = b'"' + STEP_KEY.encode() + b'":"', b'],\\"step\\":'
_OFFSETS = b'"data_offsets":['
_QUOTE, _BACKSLASH, _SPACE, _BRACE = b'"\\ {'


def read_state(model: Model, path: bytes) -> int:
    if not (file := system.fopen(path, b"rb")):
        return _bad_file(model, b"cannot read ", path, last_error())
    status = _read_file(model, path, file)
    system.fclose(file)
    release(model, ARENA)
    return status


def _bad_file(model: Model, deed: bytes, path: bytes, reason: bytes) -> int:
    fail(model, Status.BAD_FILE, deed, path, b": ")
    say(model, reason)
    return Status.BAD_FILE


def _read_file(model: Model, path: bytes, file: int) -> int:
    counters = model.counters
    is_read = fread(counters, 8, 1, file)
    if system.ferror(file) or fseek(file, 0, SEEK_END):
        return _bad_file(model, b"cannot read ", path, last_error())
    length, size = counters[0], system.ftell(file)
    if not is_read or length < 2 or length > size - 8:
        return _bad_file(model, b"cannot read ", path, b"it is cut short, or no safetensors file")
    if status := reserve(model, ARENA, length + 1):
        return status
    header = cast(bytearray, model.blocks[ARENA])
    if fseek(file, 8, SEEK_SET) or not fread(header, length, 1, file) or header[0] != _BRACE:
        return _bad_file(model, b"cannot read ", path, b"it is no safetensors file")
    _drop_spaces(header, length)
    counters[STEP] = max(_number_after(header, _STEP), _number_after(header, _STEP_OF_OPG), 0)
    for tensor in model.export.tensors:
        if (start := _start_of(tensor, header)) < 0:
            _bad_file(model, b"cannot read ", path, b"it is of another model, since it lacks ")
            say(model, tensor.description)
            return Status.BAD_FILE
        target = model.blocks[STATE] + tensor.offset
        if (
            start > size
            or fseek(file, 8 + length + start, SEEK_SET)
            or fread(target, 1, tensor.size, file) < tensor.size
        ):
            return _bad_file(model, b"cannot read ", path, b"it is cut short")
    return Status.OK


def _drop_spaces(text: bytearray, length: int) -> None:
    kept, in_string, is_escaped = 0, False, False
    for at in range(length):
        byte = text[at]
        if in_string or byte > _SPACE:
            text[kept], kept = byte, kept + 1
        if byte == _QUOTE and not is_escaped:
            in_string = not in_string
        is_escaped = byte == _BACKSLASH and not is_escaped
    text[kept] = 0


def _number_after(text: bytearray, label: bytes) -> int:
    found = strstr(text, label)
    return strtoll(found[strlen(label) :], None, 10) if found else -1


def _start_of(tensor: Tensor, header: bytearray) -> int:
    """Where its bytes start after the header, or -1 if that has no such tensor."""
    if not (key := strstr(header, tensor.key)):
        return -1
    entry = key[strlen(tensor.key) :]
    if not (end := strstr(entry, b"}")):
        return -1
    brace, start, end[0] = end[0], -1, 0  # Searches now stay within the entry.
    offsets = strstr(entry, _OFFSETS)
    if offsets and strstr(entry, tensor.dtype) and strstr(entry, tensor.shape):
        start = _number_after(offsets, _OFFSETS)
        start = start if _number_after(offsets, b",") - start == tensor.size else -1
    end[0] = brace
    return start


def write_state(model: Model, path: bytes) -> int:
    """It goes to a file beside `path`, which takes that name once all of it is on the disk."""
    length = strlen(path)
    if not (memory := system.calloc(length + 3 * DIGITS, 1)):
        return fail(model, Status.NO_MEMORY, b"there is no memory to write ", path, b"")
    temporary, status = cast(bytearray, memory), Status.OK
    system.memcpy(temporary, path, length)
    write_number(temporary[length:], system.getpid(), 1)
    write_number(temporary[strlen(temporary) :], cast(int, model), 1)
    system.strncat(temporary, b".tmp", 4)
    if not (file := system.fopen(temporary, b"wbx")):
        status = _bad_file(model, b"cannot write ", path, last_error())
    else:
        is_written = _write_file(model, file)
        if system.fclose(file) or not is_written or system.rename(temporary, path):
            status = _bad_file(model, b"cannot write ", path, last_error())
            system.remove(temporary)
    system.free(temporary)
    return status


def _write_file(model: Model, file: int) -> bool:
    """The handle's message, which is empty, lends its room to two numbers."""
    export, room = model.export, model.error
    cast(list[int], room)[0] = strlen(HEADER_START) + DIGITS + strlen(export.header)
    fwrite(room, 8, 1, file)
    fwrite(HEADER_START, strlen(HEADER_START), 1, file)
    write_number(room, model.counters[STEP], DIGITS)
    fwrite(room, DIGITS, 1, file)
    room[0] = 0
    fwrite(export.header, strlen(export.header), 1, file)
    for tensor in export.tensors:
        fwrite(model.blocks[STATE] + tensor.offset, 1, tensor.size, file)
    return not (system.fflush(file) or system.ferror(file) or system.fsync(system.fileno(file)))
