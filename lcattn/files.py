"""Reads text and JSON as people save them, and writes, with errors that name the file."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # `Path` has dropped the second slash.


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path as the user gave it, with `~` expanded where it names a home folder."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"{path!r:.80} must be a path")
    if _URL.match(name := os.fspath(path)):
        raise ValueError(
            f"{re.sub(':/+', '://', name, count=1)} is a URL, and only local paths work; mount "
            "the storage as a folder, or copy the files"
        )
    return Path(os.path.expanduser(name))


def decode_text(data: bytes, name: str) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, and turns line ends into newlines."""
    if data.startswith(b"%PDF-"):
        raise ValueError(f"{name} is a PDF; extract its text first, as pdftotext does")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{name} is not valid text at byte {error.start:,}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes, so it is not plain text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    """The text of a file, or of standard input for `-`."""
    if path == Path("-"):
        return decode_text(sys.stdin.buffer.read(), "standard input")
    try:
        return decode_text(local_path(path).read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Makes the folder for `path`, so that work is not done for a result that cannot be kept."""
    path = local_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make the folder {path.parent}: {error.strerror}") from None
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied; choose another place")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in the error of a write that fails, as on a full disk."""
    try:
        yield
    except OSError as error:
        raise OSError(
            f"cannot write {path}: {error.strerror or error}; make room, or choose another place"
        ) from error


def read_json(path: Path, kind: type = dict) -> Any:
    """The file's content, which must be a `kind`."""
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, kind):
        raise ValueError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}")
    return content


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lcattn"
