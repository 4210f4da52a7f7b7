"""Turns the JSON of a line into token ids and sampling fields."""

import dataclasses
import functools
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic

from lcattn.checkpoints.text.chat_template import ChatOptions
from lcattn.files import local_path, read_text
from lcattn.protocol.encoder import ChatEncoder, Item
from lcattn.protocol.fields import Fields, NoEffect, SamplingFields, unsupported
from lcattn.protocol.grammar import ToolRules
from lcattn.protocol.requests import CHAT_URL as CHAT
from lcattn.protocol.requests import COMPLETION_URL as COMPLETION
from lcattn.protocol.requests import ChatRequest, CompletionRequest, Object, with_system_role

PLAIN = "plain"

_SOURCES = ("prompt", "messages", "prompt_file")
_KEEP = "To copy it to the result, pass --keep-field with its name (keep_fields)"


class PlainLine(SamplingFields):
    other_way = _KEEP

    id: NoEffect = None
    prompt: Any = None  # text or token ids, which the engine checks
    messages: list[Object] | None = None
    prompt_file: str | None = None
    context_file: str | None = None
    tools: list[Object] | None = None
    chat_template_kwargs: Object | None = None
    metadata: NoEffect = None

    @pydantic.model_validator(mode="after")
    def _check_source(self) -> Self:
        if len(named := [name for name in _SOURCES if name in self.model_fields_set]) != 1:
            raise ValueError(
                f"it has {' and '.join(named) or 'no prompt'}; give one of {', '.join(_SOURCES)}"
            )
        return self


class OpenAILine(Fields):
    other_way = _KEEP

    custom_id: NoEffect = None
    method: Literal["POST"] = "POST"
    url: Literal["/v1/chat/completions", "/v1/completions"]
    body: Object
    metadata: NoEffect = None


def style_of(fields: Any, keep: Collection[str]) -> str:
    """The kind of result that the line gets, even if the rest of it is wrong."""
    if not isinstance(fields, dict):
        raise ValueError(f'it is {fields!r:.60}, and must be an object like {{"prompt": "Hi"}}')
    if (fields.keys() - set(keep)).isdisjoint(["custom_id", "method", "url", "body"]):
        return PLAIN
    return COMPLETION if fields.get("url") == COMPLETION else CHAT


def id_of(fields: dict[str, Any], style: str, default: str) -> str | float:
    name = "id" if style == PLAIN else "custom_id"
    if (value := fields.get(name)) is None and style == PLAIN:
        return default
    if type(value) not in (str, int) and not (type(value) is float and math.isfinite(value)):
        raise ValueError(f"{name}={value!r:.60} must be a string or a number")
    return value  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoder(ChatEncoder):
    folder: Path  # Files are looked for here, and then in the working directory.
    raw: bool
    keep: Collection[str]  # fields that are the user's own
    allows_empty_files = False

    def encode(self, fields: dict[str, Any], style: str) -> Item:
        kind = PlainLine if style == PLAIN else OpenAILine
        own = set(self.keep) - set(kind.model_fields)
        line = kind.parse({name: value for name, value in fields.items() if name not in own})
        if isinstance(line, PlainLine):
            return self._plain(line)
        assert isinstance(line, OpenAILine)
        body = (ChatRequest if style == CHAT else CompletionRequest).parse(
            line.body | {"stream_options": None}
        )
        if body.stream:
            raise unsupported("stream", True, "a batch writes whole answers; leave it out")
        if isinstance(body, ChatRequest):
            return self.encode_chat(body)
        assert isinstance(body, CompletionRequest)
        if body.echo:
            raise unsupported("echo", True, "leave it out, or use lcattn serve")
        prompt, *others = body.prompts()
        if others:
            raise unsupported("prompt", body.prompt, "give each prompt a line of its own")
        return Item(self.prompts.plain(prompt), body.sampling(), False, body.model)

    def _plain(self, line: PlainLine) -> Item:
        options, context = self.options(line.tools, line.chat_template_kwargs), ""
        if line.context_file is not None:
            document = self._file("context_file", line.context_file)
            context = self.prompts.document(document, options.allow_special_tokens) + "\n\n"
        if line.messages is not None:
            messages = _after(context, list(map(with_system_role, line.messages)))
            return self._chat_item(self.prompts.chat(messages, options), line, options)
        prompt = line.prompt
        if line.prompt_file is not None:
            prompt = self._file("prompt_file", line.prompt_file)
        if isinstance(prompt, str):
            ids = self.prompts.question(prompt and context + prompt, self.raw, options)
            if self.prompts.can_chat and not self.raw:
                return self._chat_item(ids, line, options)
            return Item(ids, line.sampling(), False)
        if context or line.tools or line.chat_template_kwargs:
            raise ValueError(
                "context_file, tools and chat_template_kwargs need a prompt that is text, and not "
                "token ids"
            )
        return Item(self.prompts.plain(prompt), line.sampling(), False)

    def _chat_item(self, ids: np.ndarray, line: PlainLine, options: ChatOptions) -> Item:
        rules = ToolRules.of(options.tools) if self.parsers.call_format else ToolRules()
        return Item(ids, line.sampling(), True, None, self.reading(ids, rules), rules)

    def _file(self, name: str, given: str) -> str:
        path = local_path(given)
        beside = self.folder.absolute() / path
        path = path.absolute() if path.is_file() and not beside.exists() else beside
        if not path.is_file():
            raise ValueError(f"{name} {path} is not a file; give a path from the input's folder")
        text = self._read(path)
        if (not text or text.isspace()) and not self.allows_empty_files:
            raise ValueError(f"{name} {path} is empty; give a file with some text")
        return text

    @functools.cached_property
    def _read(self) -> Any:
        return functools.lru_cache(maxsize=8)(read_text)


def _after(context: str, messages: list[Object]) -> list[Object]:
    """The messages, with `context` before the user's first words."""
    if not context:
        return messages
    for n, message in enumerate(messages):
        match message:
            case {"role": "user", "content": str(text)}:
                content: Any = context + text
            case {"role": "user", "content": [{"text": str(text)} as first, *others]}:
                content = [{**first, "text": context + text}, *others]
            case _:
                continue
        return [*messages[:n], message | {"content": content}, *messages[n + 1 :]]
    raise ValueError("context_file goes before the first user message, and there is none")
