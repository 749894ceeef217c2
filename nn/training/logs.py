"""Logs of a fit: TensorBoard events and CSV.

Each is opened at a step, and supersedes what an earlier run logged from that step on. Each write
reaches the file at once, so a log is never behind a checkpoint.
"""

from __future__ import annotations

import csv
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...framework.errors import FileError
from ...framework.types.dtypes import Array


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


class EventLog:
    """It writes in the caller's thread, unlike a SummaryWriter, so a failure is an error there."""

    def __init__(self, folder: Path, step: int) -> None:
        try:
            from tensorboardX import RecordWriter
            from tensorboardX.proto import event_pb2
        except ImportError:
            raise FileError(
                f"cannot write TensorBoard events to {folder} without tensorboardX; "
                'run pip install ".[tensorboard]" in the folder of opgraph\'s source, or log to CSV'
            ) from None
        self._event = event_pb2.Event  # pyright: ignore[reportAttributeAccessIssue]
        # TensorBoard reads a folder's files in the order of their names.
        self._path = folder.absolute() / f"events.out.tfevents.{time.time_ns()}.opgraph"
        with _writing(self._path):
            folder.mkdir(parents=True, exist_ok=True)
            self._writer = RecordWriter(str(self._path))
        self._add(file_version="brain.Event:2")
        self._add(step=step, session_log={"status": "START"})

    def _add(self, **fields: object) -> None:
        with _writing(self._path):
            self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()

    def write(
        self, step: int, scalars: Mapping[str, float], histograms: Mapping[str, tuple[Array, Array]]
    ) -> None:
        values: list[dict[str, object]] = [
            {"tag": k, "simple_value": x} for k, x in scalars.items()
        ]
        for tag, (counts, edges) in histograms.items():
            histogram = {"min": edges[0], "max": edges[-1], "num": int(counts.sum())}
            histogram |= {"bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
            values.append({"tag": tag, "histo": histogram})
        self._add(step=step, summary={"value": values})

    def close(self) -> None:
        with _writing(self._path):
            self._writer.close()


class CsvLog:
    """A table whose first column is the step."""

    def __init__(self, path: Path, columns: Sequence[str], step: int) -> None:
        self._path = path
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            kept = self._bytes_before(step, ",".join(columns).encode()) if path.exists() else 0
            self._file = path.open("a", encoding="utf-8", newline="")
            self._file.truncate(kept)
        if not kept:
            self.write([columns])

    def _bytes_before(self, step: int, header: bytes) -> int:
        """The length of the header and the whole rows of earlier steps."""

        def is_earlier(line: bytes) -> bool:
            first = line.partition(b",")[0]
            return line.endswith(b"\n") and first.isdigit() and int(first) < step

        with self._path.open("rb") as file:
            if (first := file.readline()) and first.rstrip() != header:
                raise FileError(f"cannot log to {self._path}: it holds something else")
            return len(first) + sum(map(len, itertools.takewhile(is_earlier, file)))

    def write(self, rows: Iterable[Sequence[object]]) -> None:
        with _writing(self._path):
            csv.writer(self._file, lineterminator="\n").writerows(rows)
            self._file.flush()

    def close(self) -> None:
        with _writing(self._path):
            self._file.close()
