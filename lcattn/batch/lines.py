"""Streams JSON values out of a file: one to a line, in an array, or indented one after another."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

MAX_CHARACTERS = 64 * 2**20
MAX_DEPTH = 32

_CHUNK = 2**16
_BLANK = " \t\n\ufeff"  # Joined files have byte-order marks in the middle.
_STRUCTURE = re.compile(r'[\\"\[\]{},\n]')
_OPENS_ARRAY = re.compile(r"\[\s*(\{|\]|$)")  # Any other list is a first line that is wrong.
_UNDECODED = re.compile("[\ud800-\udfff]")


class Line(NamedTuple):
    number: int
    default_id: str
    text: str | None  # None if it is past the limit

    def parse(self) -> Any:
        """Raises ValueError for text that is not JSON within the limits."""
        if self.text is None:
            raise ValueError(
                f"it is over {MAX_CHARACTERS:,} characters long; put the text in a prompt_file"
            )
        if _UNDECODED.search(self.text):
            raise ValueError("it is not valid text; save the file as UTF-8")
        try:
            level = [value := json.loads(self.text, object_pairs_hook=_without_repeats)]
            for _ in range(MAX_DEPTH + 1):
                containers = (x for x in level if isinstance(x, list | dict))
                level = [y for x in containers for y in (x.values() if isinstance(x, dict) else x)]
            if level:
                raise RecursionError
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON ({error.msg}, column {error.colno})") from None
        except RecursionError:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep; flatten it") from None
        return value


def read(path: Path) -> Iterator[Line]:
    try:
        with (Path("/dev/stdin") if path == Path("-") else path).open("rb") as data:
            encoding = json.detect_encoding(data.peek(4)[:4])
            # Bad bytes become surrogates, so that they spoil one line and not the file.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            with io.TextIOWrapper(data, encoding, errors) as file:
                yield from _any_layout(file)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not valid text; save it as UTF-8") from None


def _any_layout(file: TextIO) -> Iterator[Line]:
    number = 1
    while (start := file.readline(_CHUNK)) and not start.strip(_BLANK):
        number += start.endswith("\n")
    start = start.lstrip(_BLANK)
    if start.rstrip() == "{" or _OPENS_ARRAY.match(start):
        yield from _values(start.removeprefix("["), file, number)
        return
    while start:
        text: str | None = start
        if not start.endswith("\n"):
            text = start = start + file.readline(MAX_CHARACTERS + 1 - len(start))
        if len(start.removesuffix("\n")) > MAX_CHARACTERS:
            text = None
            while start and not start.endswith("\n"):
                start = file.readline(_CHUNK)
        if text is None or (text := text.strip(_BLANK)):
            yield Line(number, f"line-{number}", text)
        number, start = number + 1, file.readline(_CHUNK)


def _values(chunk: str, file: TextIO, number: int) -> Iterator[Line]:
    """Cuts at the brackets and commas outside strings, so a malformed value spoils only itself.

    One that lacks a bracket would take the later ones with it, so the file is then refused.
    """
    count = depth = size = 0
    opener = ""  # the bracket that the value starts with
    in_string, escaped, parts, first = False, -1, [], number

    def take(piece: str) -> None:
        nonlocal size
        size += len(piece)
        parts.append(piece if size <= MAX_CHARACTERS else "")

    def finish(is_closed: bool) -> Iterator[Line]:
        nonlocal count, size
        whole = "".join(parts)
        if (text := whole.strip(_BLANK)) or size > MAX_CHARACTERS:
            count += 1
            line = first + whole[: len(whole) - len(whole.lstrip(_BLANK))].count("\n")
            if not is_closed and (size > MAX_CHARACTERS or _swallows(text)):
                raise ValueError(
                    f"the request on line {line} of {file.name} (item {count}) is never closed, so "
                    "those after it cannot be told apart; add its missing bracket or quote"
                )
            yield Line(line, f"item-{count}", text if size <= MAX_CHARACTERS else None)
        parts.clear()
        size = 0

    while chunk := chunk or file.read(_CHUNK):
        start = 0
        for match in _STRUCTURE.finditer(chunk):
            mark, at = match[0], match.start()
            if mark == "\n":  # No string runs past the end of its line.
                number, in_string = number + 1, False
            elif at == escaped:
                continue
            elif in_string or mark == '"':
                escaped = at + 1 if mark == "\\" else escaped
                in_string ^= mark == '"'
            elif mark in "[{" or (mark in "]}" and depth > 1):
                opener = opener if depth else mark
                depth += 1 if mark in "[{" else -1
            elif mark in "]}" or (mark == "," and not depth):
                take(chunk[start : at + depth])
                yield from finish(is_closed=not depth or opener + mark in ("{}", "[]"))
                start, depth, first = at + 1, 0, number
        take(chunk[start:])
        escaped, chunk = escaped - len(chunk), ""
    yield from finish(is_closed=not depth)


def _swallows(text: str) -> bool:
    """Whether an open value holds whole objects, and is not just the end of a file cut short."""
    return text.count("{") > 1 and text.endswith(("]", "}"))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"it has the field {name!r:.80} twice; keep one")
        fields[name] = value
    return fields
