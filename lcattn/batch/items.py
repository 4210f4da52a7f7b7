"""Turns the JSON of a line into token ids and sampling fields."""

import dataclasses
import difflib
import functools
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lcattn.engine.params import SamplingParams
from lcattn.engine.prompts import Prompts
from lcattn.files import read_text

PLAIN, CHAT, COMPLETION = "plain", "/v1/chat/completions", "/v1/completions"

_SAMPLING = tuple(field.name for field in dataclasses.fields(SamplingParams))
_WHOLE_NUMBERS = ("max_tokens", "top_k", "seed", "n", "logprobs")
_SOURCES = ("prompt", "messages", "prompt_file")
_ENVELOPE = ("custom_id", "method", "url", "body")
_LABELS = ("model", "user", "metadata")  # These do not change an answer.
_OFF = {  # OpenAI's fields that are accepted only where they ask for nothing.
    "stream": False,
    "store": False,
    "echo": False,
    "response_format": {"type": "text"},
}


class Item(NamedTuple):
    prompt: np.ndarray
    sampling: dict[str, Any]
    model: Any = None


def style_of(fields: Any) -> str:
    """The kind of result that the line gets, even if the rest of it is wrong."""
    if not isinstance(fields, dict):
        raise ValueError(f'it is {fields!r:.60}, and must be an object like {{"prompt": "Hi"}}')
    if fields.keys().isdisjoint(_ENVELOPE):
        return PLAIN
    return COMPLETION if fields.get("url") == COMPLETION else CHAT


def id_of(fields: dict[str, Any], style: str, default: str) -> str | float:
    name = "id" if style == PLAIN else "custom_id"
    if (value := fields.get(name)) is None and style == PLAIN:
        return default
    if type(value) not in (str, int) and not (type(value) is float and math.isfinite(value)):
        raise ValueError(f"{name}={value!r:.60} must be a string or a number")
    return value  # type: ignore[return-value]


class Encoder:
    def __init__(self, prompts: Prompts, folder: Path, raw: bool) -> None:
        """Files are looked for in `folder`, and then in the working directory."""
        self._prompts, self._folder, self._raw = prompts, folder, raw
        self._read = functools.lru_cache(maxsize=8)(read_text)

    def encode(self, fields: dict[str, Any], style: str) -> Item:
        return (
            self._plain(_given(fields)) if style == PLAIN else self._openai(_given(fields), style)
        )

    def _plain(self, fields: dict[str, Any]) -> Item:
        _check_names(fields, ("id", *_SOURCES, "context_file", *_SAMPLING))
        if len(named := [name for name in _SOURCES if name in fields]) != 1:
            raise ValueError(
                f"it has {' and '.join(named) or 'no prompt'}; give one of {', '.join(_SOURCES)}"
            )
        context = self._file(fields, "context_file") + "\n\n" if "context_file" in fields else ""
        prompt = self._file(fields, "prompt_file") if "prompt_file" in fields else fields[named[0]]
        if "messages" in fields:
            ids = self._prompts.chat(_conversation(prompt, context))
        elif isinstance(prompt, str):
            ids = self._prompts.question(prompt and context + prompt, self._raw)
        elif context:
            raise ValueError("context_file needs a prompt that is text, and not token ids")
        else:
            ids = self._prompts.plain(prompt)
        return Item(ids, _sampling(fields))

    def _openai(self, fields: dict[str, Any], style: str) -> Item:
        _check_names(fields, _ENVELOPE)
        if fields.get("method", "POST") != "POST":
            raise ValueError(f"method={fields['method']!r:.60} must be 'POST'")
        if fields.get("url") != style:
            raise ValueError(f"url={fields.get('url')!r:.60} must be {CHAT} or {COMPLETION}")
        if not isinstance(fields.get("body"), dict):
            raise ValueError(f"body={fields.get('body')!r:.60} must be an object")
        body, source = _given(fields["body"]), "messages" if style == CHAT else "prompt"
        others = ("max_completion_tokens", "best_of", *(["top_logprobs"] if style == CHAT else []))
        _check_names(body, (source, *others, *_SAMPLING, *_LABELS, *_OFF))
        if body.get("best_of", body.get("n", 1)) != body.get("n", 1):
            raise ValueError(f"best_of={body['best_of']!r:.60} is not supported; leave it out")
        for name, off in _OFF.items():
            if body.get(name, off) != off:
                raise ValueError(f"{name}={body[name]!r:.60} is not supported; leave it out")
        limit = body.get("max_completion_tokens")
        if limit is not None and body.setdefault("max_tokens", limit) != limit:
            raise ValueError("max_tokens and max_completion_tokens differ; give one")
        if source not in body:
            raise ValueError(f"the body has no {source}, which {style} needs")
        if style == CHAT:
            ids = self._prompts.chat(_conversation(body[source], ""))
        else:
            ids = self._prompts.plain(body[source])
        return Item(ids, _sampling(body | _logprobs(body, style)), body.get("model"))

    def _file(self, fields: dict[str, Any], name: str) -> str:
        if not isinstance(fields[name], str):
            raise ValueError(f"{name}={fields[name]!r:.60} must be a path")
        path = Path(fields[name]).expanduser()
        beside = self._folder.absolute() / path
        path = path.absolute() if path.is_file() and not beside.exists() else beside
        if not path.is_file():
            raise ValueError(f"{name} {path} is not a file; give a path from the input's folder")
        return self._read(path)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """A table saved as JSON has null in its empty cells."""
    return {name: value for name, value in fields.items() if value is not None}


def _sampling(fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: fields[name] for name in _SAMPLING if name in fields}
    for name in _WHOLE_NUMBERS:  # Such a table also writes 64 as 64.0.
        if isinstance(value := given.get(name), float) and value.is_integer():
            given[name] = int(value)
    return given


def _logprobs(body: dict[str, Any], style: str) -> dict[str, Any]:
    """`SamplingParams.logprobs`, if the body says. Chat has a switch, and the count beside it."""
    switch, count = body.get("logprobs"), body.get("top_logprobs")
    if style == COMPLETION:
        return {"logprobs": None} if switch is False else {}
    if switch not in (None, True, False):
        raise ValueError(
            f"logprobs={switch!r:.60} must be true or false; the count is top_logprobs"
        )
    if count and not switch:
        raise ValueError(f"top_logprobs={count!r:.60} needs logprobs to be true")
    if switch is None:
        return {}
    return {"logprobs": (0 if count is None else count) if switch else None}


def _check_names(fields: Mapping[str, Any], known: Collection[str]) -> None:
    for name in fields:
        if name not in known:
            close = difflib.get_close_matches(name[:80], known, 1)
            way = f"did you mean {close[0]}?" if close else f"use {', '.join(known)}"
            raise ValueError(f"unknown field {name!r:.80}; {way}")


def _conversation(messages: Any, context: str) -> list[dict[str, Any]]:
    """The messages as a chat template takes them, with `context` before the user's first words."""
    if not isinstance(messages, list) or not all(isinstance(x, dict) for x in messages):
        raise ValueError(
            f'messages={messages!r:.60} must be like [{{"role": ..., "content": ...}}]'
        )
    turns = list(map(dict, messages))
    for turn in turns:
        if turn.get("role") == "developer":
            turn["role"] = "system"
        if isinstance(parts := turn.get("content"), list):
            if not all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in parts):
                raise ValueError(f"content {parts!r:.60} must hold only text parts")
            turn["content"] = "\n".join(part["text"] for part in parts)
        if turn.get("role") == "user" and isinstance(turn.get("content"), str):
            turn["content"], context = context + turn["content"], ""
    if context:
        raise ValueError("context_file goes before the first user message, and there is none")
    return turns
