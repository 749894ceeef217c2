"""`opgraph train`: trains a saved program on data files."""

from __future__ import annotations

import importlib.util
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import click

from ...executor.distributed.ranks import ranks
from ...executor.executor import Executor
from ...framework import Parameter, Program
from ...framework.context import building_with
from ...framework.errors import ArgumentError, Error, FileError, Location
from ...framework.io.files import holds_state, load
from ...framework.program import program_guard
from ...framework.runtime.place import place_named
from ...nn.optim import optimizers as optimizer
from ...nn.training.callbacks import Callback, Checkpoint
from ...nn.training.monitor import GradientMonitor
from ...nn.training.progress import format_metrics
from ...nn.training.trainer import Trainer
from .. import options
from ..feeds import feed_options, read_feeds
from ..model import load_model
from ..options import PATH, count_option
from ..terminal import counted, note, say, say_json

OPTIMIZERS = {
    "adam": optimizer.Adam,
    "adamw": optimizer.AdamW,
    "sgd": optimizer.SGD,
    "adagrad": optimizer.Adagrad,
    "rmsprop": optimizer.RMSProp,
}


@click.command()
@options.model_parameters
@feed_options
@count_option("--batch-size", "Rows in a step. Default: 32, or the inputs' fixed first dim.")
@count_option("--epochs", "Passes over the data.", least=0)
@count_option("--steps", "Steps to take, on from MODEL's own.", least=0)
@options.output_option("Where to save.", "OUT.opg", required=True)
@count_option("--checkpoint-every", "Save every N steps. Default: after each epoch.")
@click.option("--resume", is_flag=True, help="Carry on from OUT.opg, if it exists.")
@click.option("--logdir", type=PATH, metavar="DIR", help="Log gradients: TensorBoard and CSV.")
@count_option("--log-every", "Steps between those logs. Default: 20.", default=20)
@click.option(
    "--validate",
    "validation",
    multiple=True,
    metavar="NAME=FILE",
    help="As --feed, for data to evaluate after each epoch.",
)
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Report its mean too.")
@click.option("--loss", metavar="NAME", help="What to minimize, in a forward-only program.")
@click.option(
    "--optimizer",
    "method",
    type=click.Choice(list(OPTIMIZERS), case_sensitive=False),
    help="With --loss. Default: adam.",
)
@click.option("--lr", type=float, metavar="RATE", help="With --loss. Default: 1e-3.")
@click.option("--seed", type=int, metavar="N", help="For shuffling. Default: the program's.")
@click.option("--no-shuffle", is_flag=True, help="Take the rows in their order.")
@click.option("--drop-last", is_flag=True, help="Leave out each epoch's short last batch.")
@options.device_option
@options.no_compile_option
@count_option("--threads", "Default: one for each core, divided among a host's ranks.")
@click.option("--shard-optimizer", is_flag=True, help="Divide its state among mpiexec's ranks.")
@options.mesh_options
@click.option("--quiet", is_flag=True, help="Show no progress.")
@options.json_option
def train(model: Path, output: Path, **given: Any) -> None:
    """Train a saved program, and save it with its optimizer's state.

    Ctrl-C and SIGTERM finish the step and save. After those or a crash, the same command with
    --resume carries on to the same end, bit for bit. Under mpiexec, the ranks divide each batch,
    or with --mesh the model too.

    \b
    Examples:
      opgraph train net.opg --feed x=x.npy --feed y=y.npy --epochs 5 --output trained.opg
      opgraph train net.opg --feed data.npz --steps 9000 --output trained.opg \\
          --batch-size 64 --checkpoint-every 500 --resume --logdir logs
      opgraph train forward.opg --loss loss --optimizer adam --lr 1e-3 --epochs 5 \\
          --feed x=data.csv:p0..p63 --feed y=data.csv:label --output trained.opg
      mpiexec -n 4 opgraph train gpt.opg --mesh data=2,model=2 --feed text.npz --epochs 1 -o out.opg
    """
    if (given["epochs"] is None) == (given["steps"] is None):
        raise click.UsageError("give either --epochs or --steps")
    with _as_one_rank():
        stopped_by = _train(model, output, given)
    if stopped_by:
        sys.exit(128 + stopped_by)


@contextmanager
def _as_one_rank() -> Iterator[None]:
    """Only rank 0 prints. It hears of any other's failure, and reports that."""
    job = ranks()
    try:
        with job.together(), ExitStack() as stack:
            for redirect in (redirect_stdout, redirect_stderr) if job.rank else ():
                stack.enter_context(redirect(stack.enter_context(open(os.devnull, "w"))))
            yield
    except Exception:
        if job.rank and not job.departure:
            sys.exit(1)
        raise


def _train(model: Path, output: Path, given: dict[str, Any]) -> signal.Signals | None:
    """Tell which signal ended the training early, if one did."""
    executor = Executor(place_named(given["device"]), not given["no_compile"], given["threads"])
    checkpoint = Checkpoint(output, given["checkpoint_every"])
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: note(str(message))
        program = load_model(model, given["plugins"])
        _add_optimizer(program, given["loss"], given["method"], given["lr"])
        if not holds_state(model):
            note(f"{model} holds a graph only, so training starts from fresh parameters")
        start, resumed = program.scope.step, given["resume"] and output.exists()
        if resumed and not ranks().rank:
            _check_same_job(program, model, output)
        trainer = Trainer(
            program,
            [checkpoint, *_monitors(given["logdir"], given["log_every"])],
            given["metrics"],
            executor,
            progress=not given["quiet"],
            shard_optimizer=given["shard_optimizer"],
            **{name: given[name] for name in ("mesh", "shard_parameters", "microbatches")},
        )
        stopped_by = _fit(trainer, checkpoint, resumed, given)
    _report(trainer, output, start, given["as_json"])
    if not stopped_by or trainer.step == trainer.last_step:
        return None
    note(f"stopped by {stopped_by.name}; the same command with --resume carries on")
    return stopped_by


def _add_optimizer(
    program: Program, loss: str | None, method: str | None, lr: float | None
) -> None:
    trains = any(isinstance(x, Parameter) for x in program.global_block().writes)
    if trains and (loss, method, lr) != (None, None, None):
        raise ArgumentError(
            "the program has an optimizer of its own; leave out --loss, --optimizer and --lr"
        )
    if trains:
        return
    if loss is None:
        raise ArgumentError("the program has no optimizer; say what to minimize with --loss NAME")
    with program_guard(program), building_with(location=Location("opgraph train", 1)):
        OPTIMIZERS[method or "adam"](1e-3 if lr is None else lr).minimize(program.var(loss))


def _check_same_job(program: Program, model: Path, output: Path) -> None:
    if output.samefile(model):
        raise ArgumentError(
            "--resume counts from MODEL's step, so it needs an --output other than MODEL"
        )
    saved = load(output)
    if saved.serialize_to_string() != program.serialize_to_string():
        raise FileError(
            f"cannot resume from {output}: it holds another program, or another optimizer, "
            f"than this command makes of {model}"
        )
    note(f"resuming from {output}, at step {saved.scope.step:,}")


def _monitors(logdir: Path | None, every: int) -> list[Callback]:
    if logdir is None:
        return []
    if not (events := importlib.util.find_spec("tensorboardX")):
        note('logging to CSV only; for TensorBoard, run pip install ".[tensorboard]"')
    return [GradientMonitor(logdir if events else None, logdir / "gradients.csv", every)]


def _fit(
    trainer: Trainer, checkpoint: Checkpoint, resumed: bool, given: dict[str, Any]
) -> signal.Signals | None:
    """Train, and tell which signal ended that, if one did."""
    data = read_feeds(trainer.program, given["feeds"], given["header"])
    if not data:
        raise ArgumentError("there is no data to train on; give --feed NAME=FILE for each input")
    validation = read_feeds(trainer.program, given["validation"], given["header"])
    with _stopping_on_signals(trainer) as received:
        try:
            trainer.fit(
                data,
                given["batch_size"],
                given["epochs"],
                steps=given["steps"],
                validation=validation or None,
                shuffle=not given["no_shuffle"],
                seed=given["seed"],
                drop_last=given["drop_last"],
                resume=checkpoint.path if resumed else None,
            )
        except Error:
            if checkpoint.saved_step is not None:
                note(f"{checkpoint.path} keeps the checkpoint of step {checkpoint.saved_step:,}")
            elif checkpoint.path.exists():
                note(f"{checkpoint.path} is as it was")
            raise
        (number,) = max(ranks().meet("the end of training", received[0] if received else 0))
    return signal.Signals(number) if number else None


@contextmanager
def _stopping_on_signals(trainer: Trainer) -> Iterator[list[signal.Signals]]:
    """The first signal stops after the step. A second Ctrl-C does not wait."""
    received: list[signal.Signals] = []

    def stop(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(signal.Signals(number))
        trainer.stop()

    is_main = threading.current_thread() is threading.main_thread()  # No other gets signals.
    before = {n: signal.signal(n, stop) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _report(trainer: Trainer, output: Path, start: int, as_json: bool) -> None:
    if not as_json:
        taken = counted(trainer.step - start, "step")
        say(f"Saved {output} at step {trainer.step:,}, after {taken}")
        if trainer.history:
            say(format_metrics(trainer.history[-1]))
        return
    result = {"output": str(output), "first_step": start, "step": trainer.step}
    finished = trainer.step == trainer.last_step
    say_json(result | {"finished": finished, "history": trainer.history})
