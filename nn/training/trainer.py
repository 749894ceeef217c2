"""The Trainer: runs a program's steps over data, and calls callbacks on the way."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from ...compiler.spmd.mesh import DATA
from ...compiler.spmd.scheme import Scheme
from ...executor.distributed.parallel import ParallelProgram, rows_of
from ...executor.distributed.ranks import ranks
from ...executor.distributed.rows import Rows
from ...executor.executor import Executor
from ...executor.feeds import as_feed, as_fetch_list
from ...executor.plan import Plan
from ...framework import Program, Variable
from ...framework.errors import ArgumentError, Error, FeedError, FileError
from ...framework.hints import habits
from ...framework.hints.calls import Checked
from ...framework.hints.public import shows
from ...framework.io.files import PathLike, as_path, load_state
from ...framework.program import predictions, require_program
from ...framework.runtime.random import signed
from ...framework.types.dtypes import Array
from ...framework.types.shapes import as_int
from ..arguments import count
from .batches import DEFAULT_BATCH_SIZE, Batches, check_feeds, rows_in, share_of
from .callbacks import Callback, Checkpoint
from .metrics import Measures, Metric, Metrics, Tally
from .plateaus import Plateaus
from .predictions import predict
from .progress import progress_callback
from .stepper import Feed, Gradients, Stepper

Data: TypeAlias = Mapping[Any, Any] | Iterable[Feed]


class _Pass(NamedTuple):
    """The feeds that are left of one epoch."""

    feeds: Iterator[Feed]
    is_whole: bool  # none of them was had before
    end: int | None = None  # the step that completes it, if a later fit would carry on within it


@shows(
    *("program", "executor", "callbacks", "history", "step", "epoch", "last_step"),
    *("fit", "evaluate", "predict", "stop"),
)
@habits.explains("a Trainer", habits.TRAINER, settable=True)
class Trainer(metaclass=Checked):
    """Trains the losses that a program minimizes.

    `metrics` are variables to average over each epoch, or `Metric`s: a list, or a dict by the names
    to report.
    Under `mpiexec` the ranks divide each batch, and with `shard_optimizer` the optimizer's state.
    `mesh`, `shard_parameters` and `microbatches` are those of `distributed.parallelize`.
    """

    def __init__(
        self,
        program: Program,
        callbacks: Iterable[Callback] = (),
        metrics: Mapping[str, Variable | str | Metric] | Iterable[Variable | str | Metric] = (),
        executor: Executor | None = None,
        progress: bool = True,
        *,
        shard_optimizer: bool = False,
        mesh: Mapping[str, int] | None = None,
        shard_parameters: bool = False,
        microbatches: int = 1,
    ) -> None:
        require_program(program, "Trainer")
        if not isinstance(executor, Executor | None):
            raise ArgumentError(f"executor must be an Executor, not {type(executor).__name__}")
        self._ranks, self._parallel = ranks(), None  # The others' state lies as that one's does.
        if isinstance(program, ParallelProgram):
            if mesh is not None or shard_parameters or microbatches != 1:
                raise ArgumentError(
                    "the program is parallel already; give a mesh with the original"
                )
            shards = bool(shard_optimizer) or program.scheme.shard_optimizer
            self._scheme, program = replace(program.scheme, shard_optimizer=shards), program.source
        else:
            mesh = {DATA: self._ranks.size} if mesh is None else mesh
            self._scheme = Scheme.of(program, mesh, microbatches, shard_parameters, shard_optimizer)
        self.program, self.executor, self.progress = program, executor or Executor(), progress
        self.callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        self._metrics = Measures.of(program, metrics)
        self.history: list[Metrics] = []  # the latest fit's, one for each epoch
        self.epoch = 0  # within the fit, from 0
        self.last_step: int | None = None  # where the fit will end, if that is known
        self.metric_names: list[str] = []  # what each epoch of the fit reports
        self._asked_to_stop = self._stopping = False  # The second is alike on all ranks.
        self._prepare()

    def _spread(self, program: Program) -> Program:
        if self._ranks.size == self._scheme.mesh.ranks == self._scheme.microbatches == 1:
            return program
        parallel = ParallelProgram(program, self._scheme, self._parallel)
        self._parallel = self._parallel or parallel
        return parallel

    def _prepare(self) -> None:
        self._parallel = None
        metrics = self._metrics
        self._stepper = Stepper(self.program, self.executor, metrics.fetches, self._spread)
        losses = {x if len(self._stepper.losses) > 1 else "loss": x for x in self._stepper.losses}
        if not losses.keys().isdisjoint(metrics.names):
            raise ArgumentError("a metric has the name of a loss, which is reported anyway")
        self._measures = replace(metrics, means=losses | dict(metrics.means))
        self._test: tuple[Program, Program] | None = None  # the clone, and this rank's part of it

    def _refresh(self) -> None:
        if self._stepper.revision != self.program.global_block().revision:
            self._prepare()

    @property
    def step(self) -> int:
        """How many steps the program has taken in all."""
        return self.program.scope.step

    def stop(self) -> None:
        """End the fit after the step that is under way. A signal handler may call this."""
        self._asked_to_stop = True

    def fit(
        self,
        data: Data | None = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        *,
        steps: int | None = None,
        validation: Data | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        resume: PathLike | None = None,
    ) -> list[Metrics]:
        """Train for `epochs` (one by default) or `steps` more, and give each epoch's means.

        `data` maps inputs to arrays, which are cut into batches (of 32 by default), or is an
        iterable of feeds. A program without inputs needs none. If the file `resume` exists, the
        fit carries on from that checkpoint to the end that it would have had without it.
        """
        if epochs is not None and steps is not None:
            raise ArgumentError("give epochs or steps, not both")
        steps = None if steps is None else count(steps, "steps", 0)
        epochs = count(1 if epochs is None else epochs, "epochs", 0) if steps is None else None
        key = self.program.seed if seed is None else as_int(seed, "the seed")
        with self._together():
            self._refresh()
            source = self._source({} if data is None else data, batch_size, drop_last, epochs)
            length = source.count if isinstance(source, Batches) else _length(source)
            total = steps if epochs is None else None if length is None else epochs * length
            what = f"a fit of {total} steps on {source if isinstance(source, Batches) else 'feeds'}"
            what += ", shuffled" * bool(shuffle)
            start, key = self._ranks.meet(what, self.step, signed(key))[0]
            self.program.scope.step = start
            self.last_step = None if total is None else start + total
            self.history, self.metric_names = [], self._measures.names
            self._held_out = None if validation is None else self._checked(validation, batch_size)
            # A schedule's sums resume within an epoch, which a metric in Python cannot.
            watchable = [x for x in self.metric_names if x not in self._measures.computed]
            self._plateaus = Plateaus(self.program, watchable)
            if resume is not None and not self._ranks.rank:
                self._resume(resume)
            self._hand_out_state(self._stepper.guarded)
            self._plateaus.hand_out_state()
            self._has_resumed = self.step != start
            if isinstance(source, Batches):
                # Epochs are whole. Steps carry on within the epoch that the program's step lies in.
                origin = start if steps is None else start - start % source.count
                ends_epoch = start + (total or 0) >= origin + source.count
                fetches = [self.program.var(name) for name in self._measures.fetches]
                source.check(Plan(self.program, fetches), last_too=ends_epoch)
                passes = self._array_epochs(source, key if shuffle else None, origin)
            else:
                passes = self._feed_epochs(source, self.step - start, epochs)
            self._run(passes)
            self._ranks.meet("the end of a fit")  # Then any rank can read what rank 0 has saved.
        return self.history

    def evaluate(self, data: Data, batch_size: int | None = None) -> Metrics:
        """The means of the losses and metrics over `data`, in test mode."""
        with self._ranks.together():
            self._refresh()
            self._hand_out_state(self._test_mode()[1])
            if isinstance(data, Mapping):
                return self._evaluate(Batches(self.program, data, batch_size))
            check_feeds(data, "the data", repeated=False)
            return self._evaluate(data)

    def predict(
        self,
        data: Mapping[Any, Any],
        fetch_list: Sequence[Variable | str] | None = None,
        batch_size: int | None = None,
    ) -> list[Array]:
        """The fetches for all rows of `data`, in test mode, and in batches (of 32 by default).

        By default they are the program's predictions, which need no labels.
        """
        size = DEFAULT_BATCH_SIZE if batch_size is None else count(batch_size, "batch_size")
        with self._ranks.together():
            self._refresh()
            test, part, _ = self._test_mode()
            self._hand_out_state(part)
            wanted = predictions(self.program) if fetch_list is None else as_fetch_list(fetch_list)
            names, rows = [test.var(x).name for x in wanted], rows_of(part)

            def run(feed: Feed) -> list[Array]:
                return self.executor.run(part, share_of(feed, rows), names)

            return predict(run, test, data, names, size)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """However a fit ends, it does so on every rank, and gathers the optimizer's shares."""
        try:
            with self._ranks.together():
                yield
        except BaseException:
            with suppress(Error):
                self._collect_state()
            raise
        self._collect_state()

    def _hand_out_state(self, program: Program) -> None:
        if isinstance(program, ParallelProgram):
            program.hand_out_state(program.scope)

    def _collect_state(self) -> None:
        if self._parallel:
            self._parallel.collect_state(self.program.scope)

    def _source(
        self, data: Data, batch_size: int | None, drop_last: bool, epochs: int | None
    ) -> Batches | Iterable[Feed]:
        if isinstance(data, Mapping):
            return Batches(self.program, data, batch_size, drop_last)
        check_feeds(data, "the data", repeated=epochs is not None and epochs > 1)
        if batch_size is not None or drop_last:
            option = "drop_last" if batch_size is None else "batch_size"
            raise ArgumentError(f"{option} cuts arrays; each feed of an iterable is one batch")
        return data

    def _checked(self, validation: Data, batch_size: int | None) -> Batches | Iterable[Feed]:
        """Checked now, so that a mistake does not cost an epoch."""
        test, _, measures = self._test_mode()
        self.metric_names += [f"val_{name}" for name in measures.names]
        if not isinstance(validation, Mapping):
            check_feeds(validation, "validation", repeated=True)
            return validation
        try:
            batches = Batches(self.program, validation, batch_size)
            batches.check(Plan(test, [test.var(x) for x in measures.fetches]))
        except Error as error:
            error.message = f"in the validation data, {error.message}"
            raise
        return batches

    def _test_mode(self) -> tuple[Program, Program, Measures]:
        """The test clone, our part of it, and what it can measure: no learning rate, for one."""
        if self._test is None:
            test = self.program.clone(for_test=True)
            self._test = test, self._spread(test)
        test, part = self._test
        return test, part, self._measures.within(test.global_block().vars)

    def _evaluate(self, source: Batches | Iterable[Feed]) -> Metrics:
        _, test, measures = self._test_mode()
        test.runs = 0  # What it draws is then alike in every epoch.
        tally, names = Tally(measures), measures.fetches
        if isinstance(source, Batches):
            feeds = source.epoch(divided=_reviewed_rows(test, source))
        else:
            feeds = _shares(test, source)
        for feed in feeds:
            tally.add(self.executor.run(test, feed, names), rows_in(feed))
        if not tally.rows:
            raise FeedError("there is no data to evaluate")
        return tally.result()

    def _resume(self, resume: PathLike) -> None:
        from ...framework.io.archive import open_archive

        if not (path := as_path(resume, "a checkpoint to resume from")).exists():
            return
        with open_archive(path) as archive:
            step = archive.step
        if step is None:
            raise FileError(f"cannot resume from {path}: it is no checkpoint")
        if step < self.step or (self.last_step is not None and step > self.last_step):
            end = "on" if self.last_step is None else f"to {self.last_step:,}"
            raise FileError(
                f"cannot resume from {path}: it is at step {step:,}, "
                f"and this run goes from step {self.step:,} {end}"
            )
        load_state(self.program, path)

    def _array_epochs(self, batches: Batches, seed: int | None, origin: int) -> Iterator[_Pass]:
        rows = _reviewed_rows(self._stepper.guarded, batches)
        while True:
            self.epoch, skip = divmod(self.step - origin, batches.count)
            first = self.step - skip
            yield _Pass(batches.epoch(seed, first, skip, rows), not skip, first + batches.count)

    def _feed_epochs(self, feeds: Iterable[Feed], skip: int, epochs: int | None) -> Iterator[_Pass]:
        """Passes over `feeds`, without the first `skip`, which a resumed fit has had."""

        def remaining() -> Iterator[Feed]:
            nonlocal skip, seen
            for feed in feeds:
                seen += 1
                if skip:
                    skip -= 1
                else:
                    yield feed

        for epoch in itertools.count() if epochs is None else range(epochs):
            self.epoch, seen = epoch, 0
            yield _Pass(_shares(self._stepper.guarded, remaining()), not skip)
            if not seen:
                raise FeedError(f"the data has no feeds left at step {self.step:,}")

    def _run(self, passes: Iterator[_Pass]) -> None:
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise ArgumentError(f"a callback is an instance of og.Callback, not {callback!r}")
            count(callback.every, f"{type(callback).__name__}.every")
        # Checkpoints come last, so that they hold what the others did.
        callbacks = sorted(self.callbacks, key=lambda x: isinstance(x, Checkpoint))
        callbacks += [progress_callback()] if self.progress and not self._ranks.rank else []
        with ExitStack() as stack:
            stack.callback(setattr, self, "_asked_to_stop", False)
            for callback in callbacks:
                stack.callback(callback.close)
                callback.on_fit_start(self)
            while not self._is_over() and (epoch := next(passes, None)) is not None:
                self._run_epoch(epoch, callbacks)
            for callback in callbacks:
                callback.on_fit_end(self)

    def _is_over(self) -> bool:
        self._stopping = self._asked_to_stop
        if self._ranks.size > 1:
            table = self._ranks.meet(f"the end of step {self.step:,}", self._stopping)
            self._stopping = any(asked for (asked,) in table)
        return self._stopping or (self.last_step is not None and self.step >= self.last_step)

    def _run_epoch(self, epoch: _Pass, callbacks: Sequence[Callback]) -> None:
        if epoch.is_whole:  # The one before may have been saved ahead of its validation.
            self._plateaus.end_epoch(self._validate)
        tally, first = Tally(self._measures), self.step
        watchers = [x for x in callbacks if _watches(x)]
        for feed in epoch.feeds:
            metrics = tally.add(self._take_step(feed, watchers), rows := rows_in(feed))
            self._plateaus.add_step(metrics, rows)
            for callback in callbacks:
                callback.on_step_end(self, metrics)
            if self._is_over():
                break
        if self._stopping or self.step == first:
            return
        validated = self._validate()
        if epoch.end in (None, self.step):
            self._plateaus.end_epoch(lambda: validated)
        self.history.append(metrics := tally.result() | validated)
        for callback in callbacks:
            callback.on_epoch_end(self, metrics)

    def _validate(self) -> Metrics:
        found = {} if self._held_out is None else self._evaluate(self._held_out)
        return {f"val_{name}": x for name, x in found.items()}

    def _take_step(self, feed: Feed, watchers: Sequence[Callback]) -> list[Array]:
        due = watchers and [x for x in watchers if self.step % x.every == 0]

        def hook(gradients: Gradients) -> None:
            for callback in due:
                callback.on_after_backward(self, gradients)

        try:
            return self._stepper.run_watched(feed, hook) if due else self._stepper.run(feed)
        except Error as error:
            error.message = f"at step {self.step:,}, {error.message}"
            raise


def _reviewed_rows(program: Program, batches: Batches) -> Rows:
    if (rows := rows_of(program)).axes:
        rows.review(program, next(batches.epoch()), f"a pass over {batches}")
    return rows


def _shares(program: Program, feeds: Iterable[Feed]) -> Iterator[Feed]:
    rows = rows_of(program)
    for at, feed in enumerate(map(as_feed, feeds)):
        if rows.axes and not at:
            rows.review(program, feed, "a pass over feeds")
        yield share_of(feed, rows)


def _watches(callback: Callback) -> bool:
    return getattr(callback.on_after_backward, "__func__", None) is not Callback.on_after_backward


def _length(feeds: object) -> int | None:
    try:
        return (len(feeds) or None) if isinstance(feeds, Sized) else None
    except TypeError:  # A loader of a stream has the method, and no length.
        return None
