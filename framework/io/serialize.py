"""A program's graph as bytes or as text: a `ProgramDesc` in protobuf's two formats."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from google.protobuf import text_format
from google.protobuf.message import DecodeError, EncodeError

from ...proto import framework_pb2 as pb
from ..errors import ArgumentError, FileError, ProgramError
from ..types import limits
from .desc_reader import check_version, rebuild
from .desc_writer import describe

if TYPE_CHECKING:
    from ..program import Program

_TEXT_HEADER = "# proto-file: opgraph/proto/framework.proto\n# proto-message: opgraph.ProgramDesc\n"


def to_bytes(program: Program) -> bytes:
    try:
        data = _describe(program).SerializeToString(deterministic=True)
    except EncodeError:
        data = None
    return within_limit(data)


def within_limit(data: bytes | None) -> bytes:
    if data is None or len(data) > limits.MOST_GRAPH_BYTES:
        raise ProgramError(
            "the graph passes protobuf's limit of 2 GiB; make its large constants state, with "
            "og.create_global_var, which a .opg file keeps outside the graph"
        )
    return data


def to_text(program: Program) -> str:
    return _TEXT_HEADER + text_format.MessageToString(_describe(program), as_utf8=True)


def from_bytes(cls: type[Program], data: bytes, source: str = "the program") -> Program:
    """The checked program. Errors call the data `source`."""
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise ArgumentError(f"a serialized program is bytes, not {type(data).__name__}")
    return _load(cls, bytes(data), source)


def from_text(cls: type[Program], text: str, source: str = "the program") -> Program:
    return _load(cls, text, source)


def _describe(program: Program) -> pb.ProgramDesc:
    try:
        return describe(program)
    except (UnicodeError, ValueError) as error:
        if isinstance(error, ArgumentError):
            raise
        raise ProgramError(f"a name or a size in the program cannot be saved: {error}") from None


def _load(cls: type[Program], content: bytes | str, source: str) -> Program:
    try:
        return rebuild(
            cls, _parse_text(content) if isinstance(content, str) else _parse_bytes(content)
        )
    except FileError as error:
        error.message = f"cannot load {source}: {error.message}"
        error.args = (error.message,)
        raise
    except RecursionError:
        raise FileError(f"cannot load {source}: it is nested too deeply") from None


def _parse_bytes(data: bytes) -> pb.ProgramDesc:
    try:
        return pb.ProgramDesc.FromString(data)
    except (DecodeError, UnicodeError):
        raise FileError("it is damaged, cut short, or no opgraph program") from None


def _parse_text(text: str) -> pb.ProgramDesc:
    try:
        return text_format.Parse(text, pb.ProgramDesc())
    except (text_format.ParseError, ValueError) as error:
        # A newer format may have fields that this one lacks, and that is the cause to name.
        if version := re.search(r"^format_version: *(\d{1,9})", text, re.MULTILINE):
            check_version(int(version[1]))
        raise FileError(f"it is no opgraph program in text format: {str(error)[:300]}") from None
