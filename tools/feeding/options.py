"""The options that say what is fed, and how it is read."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass, fields
from typing import Any, cast

import click

from ..data.arrays import READABLE
from ..options import Command

IMAGENET = (0.485, 0.456, 0.406, 0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Reading:
    header: bool | None = None
    missing: str | None = None
    standardize: bool = False
    normalize: tuple[float, ...] = ()  # means, and then as many standard deviations


def _scaling(_: click.Context, __: click.Parameter, text: str | None) -> tuple[float, ...]:
    if text is None or text.lower() == "imagenet":
        return () if text is None else IMAGENET
    try:
        numbers = tuple(map(float, re.split(r"[\s,;:/]+", text.strip())))
    except ValueError:
        numbers = ()
    is_paired = numbers and not len(numbers) % 2 and all(map(math.isfinite, numbers))
    if not is_paired or min(numbers[len(numbers) // 2 :]) <= 0:
        raise click.BadParameter(
            "write imagenet, or a mean and a standard deviation above 0, as in 0.5,0.25, or those "
            f"of each channel, as in 0.5,0.4,0.4:0.2,0.2,0.3, not {text!r}"
        )
    return numbers


_OPTIONS = (
    click.option(
        "--feed",
        "feeds",
        multiple=True,
        metavar="NAME=FILE[:SELECTION]",
        help=f"Feed the input NAME from a folder of images, or a {READABLE} file. SELECTION is an "
        "array's key, or a table's columns by name or position (from 0): label, p0..p63, 0,2,5. A "
        "file of named arrays alone feeds each input that it has an array for. May be repeated.",
    ),
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether the first row of each table names its columns. Default: its cells tell, and "
        "a row that may be either is an error.",
    ),
    click.option(
        "--missing",
        type=click.Choice(["mean", "zero", "drop", "keep"], case_sensitive=False),
        help="Fill a table's gaps, drop their rows, or keep them as NaN. Default: as in training, "
        "or else a gap is an error.",
    ),
    click.option(
        "--standardize", is_flag=True, help="Scale each column to a mean of 0 and a deviation of 1."
    ),
    click.option(
        "--normalize",
        callback=_scaling,
        metavar="imagenet|MEAN,STD",
        help="Scale the pixels of images, which go from 0 to 1. Default: as in training.",
    ),
)


def feed_options(command: Command) -> Command:
    """Decorator: give a subcommand `feeds` and `reading`."""

    @functools.wraps(command)
    def gathering(**given: Any) -> Any:
        reading = Reading(*(given.pop(x.name) for x in fields(Reading)))
        return command(**given, reading=reading)

    return cast(Command, functools.reduce(lambda f, option: option(f), _OPTIONS[::-1], gathering))
