"""The `opgraph` command: its subcommands, and how it reports a mistake."""

from __future__ import annotations

import io
import sys
import traceback
from typing import Any

import click

from .. import __version__
from ..framework.errors import Error, MissingFeedError, suggest
from .commands.check import check
from .commands.convert import convert
from .commands.debug import debug
from .commands.draw import draw
from .commands.evaluate import evaluate
from .commands.export import export
from .commands.profile import profile
from .commands.quantize import quantize
from .commands.run import run
from .commands.show import show
from .commands.train import train
from .terminal import plain

_OUR_FLAGS = {
    "--input": "--feed",
    "--data": "--feed",
    "--learning-rate": "--lr",
    "--gpu": "--device",
}
_FILE_FLAGS = {"--feed": "data as --feed NAME=FILE", "--output": "a file to write as --output FILE"}


_ALL = run, train, evaluate, show, profile, check, debug, draw, convert, export, quantize


class _Commands(click.Group):
    """Turns every failure into a short message and the exit status 1."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if (ours := _OUR_FLAGS.get(error.option_name)) in _flags(error.ctx):
                raise click.UsageError(f"{error.message} Write {ours}.", error.ctx) from None
            raise
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if ctx.params["traceback"]:
                raise
            raise click.ClickException(plain(_describe(error))) from None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not args[0].startswith("-") and not self.get_command(ctx, args[0]):
            names = ", ".join(self.commands)
            ctx.fail(
                f"No such command {args[0]!r}{suggest(args[0], self.commands) or '.'} "
                f"The commands are {names}: opgraph run MODEL ..."
            )
        name, command, rest = super().resolve_command(ctx, args)
        return name, command, _with_repeated_flags(rest)


def _flags(ctx: click.Context | None) -> set[str]:
    return {flag for parameter in (ctx.command.params if ctx else ()) for flag in parameter.opts}


def _refusing_extra_words(command: click.Command) -> click.Command:
    """click's own refusal of a word after the model does not say which flag it lacks."""
    callback = command.callback

    @click.pass_context
    def refusing(ctx: click.Context, /, **options: Any) -> Any:
        if ctx.args:
            uses = ", and ".join(use for flag, use in _FILE_FLAGS.items() if flag in _flags(ctx))
            ctx.fail(f"Got an unexpected {' '.join(ctx.args)!r}." + (uses and f" Give {uses}."))
        return callback and callback(**options)

    command.allow_extra_args, command.callback = True, refusing
    return command


def _with_repeated_flags(words: list[str]) -> list[str]:
    """`MODEL --fetch a b` as `MODEL --fetch a --fetch b`. Before the model, a word may be it."""
    if not words or words[0].startswith("-"):
        return words
    spelled: list[str] = []
    for word in words:
        if not word.startswith("-") and spelled[-2:-1] in (["--feed"], ["--fetch"], ["--validate"]):
            spelled.append(spelled[-2])
        spelled.append(word)
    return spelled


def _describe(error: Exception) -> str:
    if isinstance(error, MissingFeedError):
        return f"{error}; give each input as --feed NAME=FILE"
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__}: {error}\n  raised at {frame.filename}:{frame.lineno}; "
        "`opgraph --traceback ...` shows the calls that led there"
    )


@click.group(
    cls=_Commands,
    commands=[_refusing_extra_words(command) for command in _ALL],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="opgraph")
@click.option("--traceback", is_flag=True, help="Show Python's traceback when a command fails.")
def main(traceback: bool) -> None:
    """Run and inspect saved opgraph programs, without the source that built them.

    \b
    Examples:
      opgraph show digits.opg
      opgraph run digits.opg --feed x=images.npy --fetch logits
      opgraph train digits.opg --feed data.npz --epochs 5 --output trained.opg
      opgraph train resnet18.onnx --feed input=photos --classify --epochs 3 --output pets.opg
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have letters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
