"""Writing to the terminal. Text that came from a file never moves the cursor or sets a colour."""

from __future__ import annotations

from collections.abc import Sequence

import click

from ..framework.io.text import printable
from .data.results import as_json


def plain(text: str) -> str:
    """`text` with every control character but the line break spelled out."""
    return "\n".join(map(printable, text.split("\n")))


def say(text: str = "") -> None:
    """A result, on stdout."""
    click.echo(plain(text))


def say_json(result: object) -> None:
    """A result for a script, on stdout. It is ASCII, so it needs no escapes of ours."""
    click.echo(as_json(result))


def note(text: str) -> None:
    """A remark on the results, on stderr."""
    click.echo(plain(f"Note: {text}"), err=True)


def warn(text: str) -> None:
    click.echo(plain(f"Warning: {text}"), err=True)


def say_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Rows in aligned columns under a title. No cell is cut short or wrapped."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    say(title if rows else f"{title}: none")
    for row in cells:
        say(("  " + "  ".join(map(str.ljust, row, widths))).rstrip())


def listed(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:8], "...", *names[-3:]]) or "none"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
