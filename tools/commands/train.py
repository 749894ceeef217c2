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
from ...framework import Program
from ...framework.errors import ArgumentError, Error
from ...framework.io.files import holds_state, load
from ...framework.runtime.place import place_named
from ...nn.training.callbacks import Callback, Checkpoint
from ...nn.training.monitor import GradientMonitor
from ...nn.training.progress import format_metrics
from ...nn.training.trainer import Trainer
from .. import options
from ..feeding.dataset import Dataset
from ..feeding.options import feed_options
from ..model import load_model
from ..options import PATH, count_option
from ..tasks.attaching import ACCURACY
from ..tasks.finding import CLASSIFY
from ..terminal import counted, note, say, say_json
from ..training import OPTIMIZERS, check_same_job, prepared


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
    metavar="[NAME=]FILE",
    help="As --feed, for data to evaluate after each epoch.",
)
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Report its mean too.")
@options.task_options(
    "Give a forward-only program the input `label`, a cross-entropy, and if need be a last "
    "layer that fits the classes.",
    "The same for numbers, with a mean squared error.",
)
@click.option("--loss", metavar="NAME", help="Or minimize this variable of a forward-only program.")
@click.option(
    "--freeze",
    multiple=True,
    metavar="PATTERN",
    help="Do not train the parameters or layers that match, such as 'layer[12]'. May be repeated.",
)
@click.option(
    "--optimizer",
    "method",
    type=click.Choice(list(OPTIMIZERS), case_sensitive=False),
    help="For a forward-only program. Default: adam.",
)
@click.option(
    "--lr",
    type=float,
    metavar="RATE",
    help="The learning rate, also of a saved optimizer. Default: that one's, or 1e-3, "
    "or less for a large model with --classify or --regress.",
)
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
      opgraph train resnet18.onnx --feed input=photos/train --classify --validate photos/test \\
          --normalize imagenet --epochs 3 --output pets.opg
      opgraph train net.onnx --feed x=houses.xlsx --feed label=houses.xlsx:price --regress \\
          --missing mean --standardize --epochs 50 --output prices.opg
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
        if not holds_state(model):
            note(f"{model} holds a graph only, so training starts from fresh parameters")
        start, saved = program.scope.step, _to_resume(model, output) if given["resume"] else None
        program, data, validation = prepared(program, given, saved and saved.feeding)
        if resumed := saved is not None:
            check_same_job(program, saved, model, output, given["lr"])
        del saved
        trainer = Trainer(
            program,
            [checkpoint, *_monitors(given["logdir"], given["log_every"])],
            [*given["metrics"], *_accuracy(program)],
            executor,
            progress=not given["quiet"],
            shard_optimizer=given["shard_optimizer"],
            **{name: given[name] for name in ("mesh", "shard_parameters", "microbatches")},
        )
        stopped_by = _fit(trainer, checkpoint, resumed, data, validation, given)
    _report(trainer, output, start, given["as_json"])
    if not stopped_by or trainer.step == trainer.last_step:
        return None
    note(f"stopped by {stopped_by.name}; the same command with --resume carries on")
    return stopped_by


def _to_resume(model: Path, output: Path) -> Program | None:
    if output.exists() and output.samefile(model):
        raise ArgumentError(
            "--resume counts from MODEL's step, so it needs an --output other than MODEL"
        )
    return load(output) if output.exists() else None


def _accuracy(program: Program) -> list[str]:
    is_ours = program.feeding.task == CLASSIFY and ACCURACY in program.global_block().vars
    return [ACCURACY] * is_ours


def _monitors(logdir: Path | None, every: int) -> list[Callback]:
    if logdir is None:
        return []
    if not (events := importlib.util.find_spec("tensorboardX")):
        note('logging to CSV only; for TensorBoard, run pip install ".[tensorboard]"')
    return [GradientMonitor(logdir if events else None, logdir / "gradients.csv", every)]


def _fit(
    trainer: Trainer,
    checkpoint: Checkpoint,
    resumed: bool,
    data: Dataset,
    validation: Dataset,
    given: dict[str, Any],
) -> signal.Signals | None:
    """Train, and tell which signal ended that, if one did."""
    with _stopping_on_signals(trainer) as received:
        try:
            trainer.fit(
                data.feed,
                given["batch_size"],
                given["epochs"],
                steps=given["steps"],
                validation=validation.feed or None,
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
