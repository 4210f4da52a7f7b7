"""A job's output file: held by one job, checked against the input on a rerun, then appended to."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from lcattn.batch import records
from lcattn.batch.index import Index
from lcattn.batch.records import Record
from lcattn.files import check_writable, writing

_START = b'{"id": '
_SYNC_SECONDS = 1.0

type ChangedSetting = Callable[[dict[str, Any]], str | None]
"""Given the `lcattn` field of a record, says which setting differs now, if any does."""


class Output:
    def __init__(self, path: Path) -> None:
        self._given, self._path = path, path.resolve()
        self._lock = filelock.FileLock(self._beside("lock"), blocking=False)
        self._file: BinaryIO | None = None
        self._synced = time.monotonic()

    def claim(self, source: Path) -> None:
        if self._given.exists() and not self._given.is_file():
            raise ValueError(f"{self._given} is not a regular file, which a rerun needs to resume")
        if self._path.exists() and source.exists() and self._path.samefile(source):
            raise ValueError(f"the output {self._given} is the input; name another file")
        check_writable(self._path)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"another job is writing {self._given}; wait for it, or name another output"
            ) from None

    def answers(self) -> Iterator[Record]:
        return (record for _, _, record in self._read() if record and not record["error"])

    def modified(self) -> float:
        return self._path.stat().st_mtime if self._path.exists() else time.time()

    def resume(self, index: Index, changed_setting: ChangedSetting) -> None:
        """Marks the answered lines in `index`. Nothing is changed unless all of them still hold.

        A torn last line is dropped. So are errors, since each run checks their lines again.
        """
        rewrite = False
        for number, line, record in self._read():
            rewrite |= record is None or bool(record["error"]) or not line.endswith(b"\n")
            if not record or record["error"]:
                continue
            if cause := changed_setting(record["lcattn"]) or _stale(record, index):
                raise ValueError(
                    f"{self._given} cannot be resumed: on its line {number}, {cause}; name a new "
                    "output, or undo the change, or delete the results that it affects"
                )
        if rewrite:
            with writing(self._given), self._beside("partial").open("wb") as file:
                for _, line, record in self._read():
                    if record and not record["error"]:
                        file.write(line.removesuffix(b"\n") + b"\n")
                _sync(file)
            shutil.copymode(self._path, file.name)
            os.replace(file.name, self._path)
        self._file = self._path.open("ab")

    def append(self, record: Record) -> None:
        """Does nothing in a process that has not resumed the file."""
        if self._file is not None:
            # An id can hold half of a surrogate pair, which this writes as its JSON escape.
            text = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")
            for separator in "\x85\u2028\u2029":  # Some readers would break the line at these.
                text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
            with writing(self._given):
                self._file.write(text + b"\n")
                self._file.flush()
                if time.monotonic() > self._synced + _SYNC_SECONDS:
                    _sync(self._file)
                    self._synced = time.monotonic()

    def close(self) -> None:
        try:
            if self._file is not None:
                with writing(self._given), self._file:
                    _sync(self._file)
        finally:
            self._lock.release()

    def _beside(self, suffix: str) -> Path:
        return self._path.parent / f".{self._path.name}.{suffix}"

    def _read(self) -> Iterator[tuple[int, bytes, Record | None]]:
        """Each line with its record, which is None if it is torn."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield number, line, self._parse(number, line)

    def _parse(self, number: int, line: bytes) -> Record | None:
        try:
            record = json.loads(line)
            version, _ = record["lcattn"]["version"], record["error"]
        except (ValueError, RecursionError):
            # A power cut can leave zeros where the data never arrived.
            if not line.endswith(b"\n") and _START.startswith(line.rstrip(b"\0")[: len(_START)]):
                return None
            version = None
        except (KeyError, TypeError):
            version = None
        if isinstance(version, int) and version > records.FORMAT_VERSION:
            raise ValueError(
                f"{self._given} has format version {version}, and this lcattn reads up to "
                f"{records.FORMAT_VERSION}; upgrade lcattn"
            )
        if version not in range(1, records.FORMAT_VERSION + 1):
            raise ValueError(
                f"line {number} of {self._given} is not a result of lcattn batch, and the file is "
                "never overwritten; name another output, or delete that line"
            )
        return record


def _stale(record: Record, index: Index) -> str | None:
    """Why this job would not have written `record`, if it would not."""
    name = records.id_of(record)
    if (entry := index.find(name)) is None:
        return f"id {name!r:.80} is no longer in the input"
    if entry.error:
        return (
            f"id {name!r:.80} was answered, but input line {entry.line} now fails ({entry.error})"
        )
    if record["lcattn"].get("request") != entry.digest:
        return (
            f"id {name!r:.80} had another prompt or sampling than input line {entry.line} has now"
        )
    return None if index.mark_done(name) else f"id {name!r:.80} is answered a second time"


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
