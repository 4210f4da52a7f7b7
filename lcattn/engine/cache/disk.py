"""The disk tier: a file for each page or snapshot, in a folder that processes may share.

A file is `_MAGIC`, a CRC-32, the length of a JSON header, that header, and the content. The CRC
covers the file's name and all that follows it. A file's modification time is its last use. The
content goes straight between the file and an array, so no copy holds Python's lock from the engine.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
import struct
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

FOLDER = "lcattn-kv-v1"
_MAGIC = b"lcattnkv"
_PREFIX = struct.Struct("<8sII")
_SIZE = "size"  # This file's header has an upper bound on the bytes of all the others.
_OURS = re.compile(rf"([0-9a-f]{{64}}|{_SIZE})\.(kv|tmp)")
_MOST_DEFAULT_BYTES = 64 * 2**30
_FULL_AFTER_EVICTING = 0.9
"""Evicting lists the whole folder, so it makes room for many writes."""
_LOCK_SECONDS = 60

type Header = dict[str, Any]


class Record(NamedTuple):
    name: str
    header: Header
    content: np.ndarray  # of bytes
    last_use: int  # in nanoseconds


class StoredFile(NamedTuple):
    last_use: int
    size: int
    path: Path


def name_of(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()


class DiskCache:
    """Reading takes no lock. A read or write that fails is a miss, and the first one warns."""

    def __init__(self, cache_dir: Path, max_bytes: int | None = None) -> None:
        self.folder = cache_dir / FOLDER
        _make_private(self.folder)
        if max_bytes is None:
            room = shutil.disk_usage(self.folder).free + sum(x.size for x in self.files())
            max_bytes = min(room // 2, _MOST_DEFAULT_BYTES)
        self.max_bytes = max_bytes
        self._lock = filelock.FileLock(self.folder / "lock", _LOCK_SECONDS, mode=0o600)
        self._damaged: set[str] = set()
        self._has_warned = False

    def has(self, name: str) -> bool:
        return name not in self._damaged and os.access(self._path(name), os.F_OK)

    def read(self, name: str, size: int) -> tuple[Header, np.ndarray] | None:
        try:
            return self._read(name, size)
        except (OSError, ValueError) as error:
            self._damaged.add(name)
            if not isinstance(error, FileNotFoundError):  # Another process may have evicted it.
                self._warn(f"cannot read {self._path(name)}", error)
            return None

    def write(self, records: Sequence[Record]) -> None:
        """Each file appears whole or not at all, and only once there is room for it."""
        prefixes = {x.name: _prefix(x.name, x.header, x.content) for x in records}
        new = [
            StoredFile(x.last_use, len(prefixes[x.name]) + len(x.content), self._path(x.name))
            for x in records
        ]
        try:
            _make_private(self.folder)  # It may have been deleted.
            with self._lock:
                kept = self._make_room(new)
                for record, file in zip(records, new, strict=True):
                    if file in kept:
                        _replace(file.path, prefixes[record.name], record.content, file.last_use)
                        self._damaged.discard(record.name)
        except (OSError, ValueError) as error:
            self._warn(f"cannot write to {self.folder}", error)

    def touch(self, last_uses: Iterable[tuple[str, int]]) -> None:
        for name, last_use in last_uses:
            with contextlib.suppress(OSError):
                os.utime(self._path(name), ns=(last_use, last_use))

    def files(self) -> Iterator[StoredFile]:
        """Those of ours, with any that a killed process left unfinished."""
        for entry in os.scandir(self.folder):
            if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    yield StoredFile(status.st_mtime_ns, status.st_size, Path(entry.path))

    def headers(self) -> Iterator[tuple[StoredFile, Header]]:
        """For a listing, so no content is checked. A header that cannot be read is empty."""
        for file in (x for x in self.files() if x.path.stem != _SIZE):
            try:
                with file.path.open("rb") as stream:
                    *_, length = _PREFIX.unpack(stream.read(_PREFIX.size))
                    header = dict(json.loads(stream.read(min(length, file.size))))
            except (OSError, ValueError, TypeError, struct.error):
                header = {}
            yield file, header

    def clear(self) -> None:
        with self._lock:
            for file in self.files():
                file.path.unlink()

    def _make_room(self, new: Sequence[StoredFile]) -> set[StoredFile]:
        """Evicts the least recently used files, new ones too, and returns those that are left."""
        kept, counter = set(new), self._path(_SIZE)
        try:
            total = self._read(_SIZE, 0)[0]["bytes"] + sum(x.size for x in new)
        except (OSError, ValueError):
            total = None
        if total is None or total > self.max_bytes:
            old = {x for x in self.files() if x.path != counter}
            unfinished = {x for x in old if x.path.suffix == ".tmp"}  # Writers hold the lock.
            total, most = sum(x.size for x in old | kept), self.max_bytes * _FULL_AFTER_EVICTING
            for file in [*unfinished, *sorted((old | kept) - unfinished)]:
                if total <= most and file not in unfinished:
                    break
                if file in old:
                    file.path.unlink(missing_ok=True)
                kept.discard(file)
                total -= file.size
        # This comes first, so that a process that is killed leaves it too high and not too low.
        nothing = np.zeros(0, np.uint8)
        _replace(counter, _prefix(_SIZE, {"bytes": total}, nothing), nothing, 0)
        return kept

    def _read(self, name: str, size: int) -> tuple[Header, np.ndarray]:
        data = np.fromfile(self._path(name), np.uint8)
        if len(data) < _PREFIX.size + size:
            raise ValueError("it is cut short")
        magic, checksum, length = _PREFIX.unpack_from(data.data)
        rest = data[_PREFIX.size :]
        if (magic, len(rest), checksum) != (_MAGIC, length + size, _checksum(name, rest)):
            raise ValueError("it is damaged, or is another entry's")
        return json.loads(rest[:length].tobytes()), rest[length:]

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.kv"

    def _warn(self, what: str, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned, cause = True, getattr(error, "strerror", None) or error
            warnings.warn(f"{what}: {cause}; such pages are computed again", stacklevel=2)


def _make_private(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if os.name == "posix" and status.st_uid != os.getuid():
            raise ValueError(f"{folder} belongs to another user; give a cache_dir of your own")
        if stat.S_IMODE(status.st_mode) & 0o077:
            folder.chmod(status.st_mode & 0o700)
    except OSError as error:
        raise ValueError(
            f"cannot make the folder {folder}: {error.strerror}; give another cache_dir"
        ) from None


def _checksum(name: str, *parts: Any) -> int:
    checksum = zlib.crc32(name.encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum


def _prefix(name: str, header: Header, content: np.ndarray) -> bytes:
    text = json.dumps(header).encode()
    return _PREFIX.pack(_MAGIC, _checksum(name, text, content), len(text)) + text


def _replace(path: Path, prefix: bytes, content: np.ndarray, last_use: int) -> None:
    unfinished = path.with_suffix(".tmp")
    try:
        with open(unfinished, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(prefix)
            file.write(content.data)
        os.utime(unfinished, ns=(last_use, last_use))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
