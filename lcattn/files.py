"""Reads text and JSON as people save them, with errors that name the file."""

import codecs
import json
import os
import sys
from pathlib import Path
from typing import Any

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes, name: str) -> str:
    """Decodes UTF-8, or what a byte-order mark announces, and turns line ends into newlines."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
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
        return decode_text(path.expanduser().read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Makes the folder for `path`, so that work is not done for a result that cannot be kept."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make the folder {path.parent}: {error.strerror}") from None
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied; choose another place")


def read_json(path: Path, kind: type = dict) -> Any:
    """The file's content, which must be a `kind`."""
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, kind):
        raise ValueError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}")
    return content
