"""A job's checked lines, in a temporary database, so that host memory does not grow with them."""

import dataclasses
import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lcattn.attn.paged.spec import PAGE_SIZE


@dataclasses.dataclass(kw_only=True)
class Entry:
    """A line: either `error`, or what is needed to run it."""

    line: int
    id: str | float | None = None
    style: str | None = None
    error: str | None = None
    sampling: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_chat: bool = False
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)  # the fields of a `Reading`
    grammar: str | None = None
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)  # to copy to the result
    digest: str | None = None  # of the tokens and the sampling fields


class Index:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # On disk, and gone with the process.
        self._run("CREATE TABLE lines (id TEXT UNIQUE, entry TEXT, state TEXT, prefix BLOB)")
        self._run("CREATE TABLE prompts (tokens BLOB)")

    def close(self) -> None:
        self._database.close()

    def add(self, entry: Entry, prompt: np.ndarray | None) -> None:
        """Stores `entry`, first turning it into an error if its id has been used."""
        key = None if entry.id is None else json.dumps(entry.id)
        if key is not None and (earlier := self.find(entry.id)):
            key, entry.digest = None, None
            entry.error = f"id {entry.id!r:.80} is also on line {earlier.line}; give each its own"
        prompt = np.zeros(0, np.int32) if prompt is None or entry.error else prompt
        values = (
            key,
            json.dumps(vars(entry)),
            "error" if entry.error else "waiting",
            _prefix(prompt),
        )
        self._run("INSERT INTO lines VALUES (?, ?, ?, ?)", *values)
        self._run("INSERT INTO prompts VALUES (?)", prompt.tobytes())

    def find(self, id: Any) -> Entry | None:
        row = self._run("SELECT entry FROM lines WHERE id = ?", json.dumps(id)).fetchone()
        return row and Entry(**json.loads(row[0]))

    def mark_done(self, id: Any) -> bool:
        """Returns False if it already was."""
        update = "UPDATE lines SET state = 'done' WHERE id = ? AND state = 'waiting'"
        return self._run(update, json.dumps(id)).rowcount == 1

    def count(self, state: str) -> int:
        return self._run("SELECT count(*) FROM lines WHERE state = ?", state).fetchone()[0]

    def entries(self, state: str) -> Iterable[Entry]:
        rows = self._run("SELECT entry FROM lines WHERE state = ? ORDER BY rowid", state)
        return (Entry(**json.loads(entry)) for (entry,) in rows)

    def waiting(self) -> Iterator[tuple[Entry, np.ndarray]]:
        """The lines left to run, with those that start alike next to each other."""
        query = "SELECT rowid, entry FROM lines WHERE state = 'waiting' ORDER BY prefix, rowid"
        for row, entry in self._run(query):
            (tokens,) = self._run("SELECT tokens FROM prompts WHERE rowid = ?", row).fetchone()
            yield Entry(**json.loads(entry)), np.frombuffer(tokens, np.int32)

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise OSError(
                f"cannot keep the job's tokens in a temporary file ({error}); set TMPDIR to a "
                "folder with room for 4 bytes a token"
            ) from None


def _prefix(prompt: np.ndarray) -> bytes:
    """A short key that sorts as the tokens would group: a hash of each doubling of the prompt."""
    ends = [PAGE_SIZE << n for n in range((len(prompt) // PAGE_SIZE).bit_length())]
    return b"".join(hashlib.sha256(prompt[:end].data).digest()[:6] for end in ends)
