"""The errors that opgraph raises on purpose, and how they point at the user's code."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .hints.public import shows


@dataclass(frozen=True, slots=True)
class Location:
    """A line of the user's code. It holds the file's name, not its path, so files are portable."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@shows("message", "location")
class Error(Exception):
    """The base of every error that opgraph raises on purpose."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location
        self.call: str | None = None

    def blame(self, name: str, operands: str, location: Location | None) -> None:
        """Say which call failed: the outermost one on the user's innermost line."""
        if self.location and self.location != location:
            return
        self.call = None if self.message.startswith(f"{name} ") else f"{name}({operands})"
        self.location = self.location or location

    def __str__(self) -> str:
        lines = [self.message]
        if self.call:
            lines.append(f"  in {self.call}")
        if self.location:
            lines.append(f"  built at {self.location}")
        return "\n".join(lines)


class ShapeError(Error, ValueError):
    """Shapes or axes that do not fit together."""


class DTypeError(Error, TypeError):
    """A dtype that is unknown, or that an op cannot take."""


class ArgumentError(Error, ValueError):
    """An argument with a value that makes no sense."""


class CallError(ArgumentError, TypeError):
    """Arguments that do not fit a function's parameters, for which Python raises a TypeError."""


class ProgramError(Error):
    """A program that is built or used against its rules."""


class NotFoundError(ProgramError, LookupError):
    """A name that the program, the scope or the registry does not know."""


class NoAttributeError(ProgramError, AttributeError):
    """An attribute that another framework's objects have, and ours do not."""


class GradientError(Error):
    """A gradient that cannot be derived."""


class FeedError(Error, ValueError):
    """An array that is missing, or does not fit the variable that it is given for."""


class MissingFeedError(FeedError):
    """An input that a run needs, and was not fed."""


class RunError(Error):
    """Values that an op cannot work with, such as an index out of range."""


class DeviceError(Error):
    """A place that cannot be used, or that has too little memory."""


class FileError(Error):
    """A file that cannot be read or written."""


class NoGradientWarning(UserWarning):
    """A trainable parameter that the loss does not depend on."""


def like(name: object, known: Iterable[str]) -> list[str]:
    """Up to three of the `known` names that resemble `name`, the closest first."""
    import difflib  # Only an error needs it.

    return difflib.get_close_matches(str(name), list(known), 3)


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    close = like(name, known)
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else ""


def describe(given: object) -> str:
    """What was given in a variable's place, and how to get a variable from it."""
    if hasattr(given, "named_parameters") or hasattr(given, "global_block"):
        return f"a {type(given).__name__}; give what the model computes, or its parameters()"
    if callable(given):
        return "a function; call it on variables, and give its result"
    if hasattr(given, "__array__"):
        return "an array; declare an input with og.data, and feed the array to a run"
    return repr(given)
