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
from .system import (
    AT_FDCWD,
    MODE_AT,
    SEEK_END,
    SEEK_SET,
    STATX_MODE,
    fread,
    fseek,
    fwrite,
    last_error,
    strlen,
    strstr,
    strtoll,
)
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
    is_read = fread(model.spare, 8, 1, file)
    if system.ferror(file) or fseek(file, 0, SEEK_END):
        return _bad_file(model, b"cannot read ", path, last_error())
    length, size = cast(list[int], model.spare)[0], system.ftell(file)
    if not is_read or length < 2 or length > size - 8:
        return _bad_file(model, b"cannot read ", path, b"it is cut short, or no safetensors file")
    if status := reserve(model, ARENA, length + 1):
        return status
    header = cast(bytearray, model.blocks[ARENA])
    if fseek(file, 8, SEEK_SET) or not fread(header, length, 1, file) or header[0] != _BRACE:
        return _bad_file(model, b"cannot read ", path, b"it is no safetensors file")
    _drop_spaces(header, length)
    step = max(_number_after(header, _STEP), _number_after(header, _STEP_OF_OPG))
    model.counters[STEP] = max(step, 0)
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
    key = strstr(header, tensor.key)
    while key and key[-1] == _BACKSLASH:  # That quote is a part of a longer name.
        key = strstr(key[1:], tensor.key)
    if not key:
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
    """As in `framework.io.atomic`, a link stays a link, and a file keeps its mode."""
    real = system.realpath(path, None)
    target = real or path
    if temporary := cast(bytearray, system.calloc(strlen(target) + 3 * DIGITS, 1)):
        system.memcpy(temporary, target, strlen(target))
        write_number(temporary[strlen(temporary) :], system.getpid(), 1)
        write_number(temporary[strlen(temporary) :], cast(int, model), 1)
        system.strncat(temporary, b".tmp", 4)
        status = _replace(model, path, target, temporary)
    else:
        status = fail(model, Status.NO_MEMORY, b"there is no memory to write ", path, b"")
    system.free(temporary)
    system.free(real)
    return status


def _replace(model: Model, path: bytes, target: bytes, temporary: bytearray) -> int:
    system.remove(temporary)  # A power cut may have left it.
    if not (file := system.fopen(temporary, b"wbx")):
        return _bad_file(model, b"cannot write ", path, last_error())
    if not system.statx(AT_FDCWD, target, 0, STATX_MODE, model.spare):
        system.fchmod(system.fileno(file), model.spare[MODE_AT] | model.spare[MODE_AT + 1] << 8)
    is_written = _write_file(model, file)
    if system.fclose(file) or not is_written or system.rename(temporary, target):
        status = _bad_file(model, b"cannot write ", path, last_error())
        system.remove(temporary)
        return status
    if folder := system.fopen(system.dirname(temporary), b"rb"):
        system.fsync(system.fileno(folder))
        system.fclose(folder)
    return Status.OK


def _write_file(model: Model, file: int) -> bool:
    export, room = model.export, model.spare
    cast(list[int], room)[0] = strlen(HEADER_START) + DIGITS + strlen(export.header)
    fwrite(room, 8, 1, file)
    fwrite(HEADER_START, strlen(HEADER_START), 1, file)
    write_number(room, model.counters[STEP], DIGITS)
    fwrite(room, DIGITS, 1, file)
    fwrite(export.header, strlen(export.header), 1, file)
    for tensor in export.tensors:
        fwrite(model.blocks[STATE] + tensor.offset, 1, tensor.size, file)
    return not (system.fflush(file) or system.ferror(file) or system.fsync(system.fileno(file)))
