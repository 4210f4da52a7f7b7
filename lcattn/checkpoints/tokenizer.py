"""A checkpoint's tokenizer and chat template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import numpy as np
import tokenizers

from lcattn.files import read_json, read_text

type Conversation = Sequence[Mapping[str, Any]]


class Tokenizer:
    FILES = (
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
    )

    def __init__(self, folder: Path) -> None:
        vocabulary, config, special, template = (folder / name for name in self.FILES)
        self._tokenizer = _load(vocabulary)
        settings: dict[str, Any] = {}
        for path in (special, config):
            settings |= read_json(path) if path.exists() else {}
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        source = read_text(template) if template.exists() else settings.get("chat_template")
        if isinstance(source, list):
            source = {named["name"]: named["template"] for named in source}.get("default")
        self.chat_template: str | None = source

    @property
    def eos_ids(self) -> list[int]:
        return self._special_ids("eos_token")

    def encode(self, text: str) -> np.ndarray:
        """Adds the tokenizer's own special tokens, but never a second BOS."""
        ids, bos = self._encode(text, add_special_tokens=True), self._special_ids("bos_token")
        if bos and ids[:2].tolist() == bos * 2:
            added = self._encode("", add_special_tokens=True)[:1].tolist()
            return ids[1:] if added == bos else ids
        return ids

    def encode_chat(self, messages: Conversation) -> np.ndarray:
        """The conversation, ready for the assistant's turn. The template writes any BOS itself."""
        if self.chat_template is None:
            raise ValueError("this model has no chat template; use generate() with plain text")
        if not messages:
            raise ValueError("the conversation is empty; give at least one message")
        for message in messages:
            fields = message if isinstance(message, Mapping) else {}
            if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
                raise ValueError(
                    f"message {message!r:.80} must be like {{'role': 'user', 'content': 'Hi'}}"
                )
        try:
            text = _compile(self.chat_template).render(
                messages=messages, add_generation_prompt=True, tools=None, **self._special
            )
        except jinja2.TemplateError as error:
            raise ValueError(
                f"the model's chat template refused the conversation: {error}"
            ) from None
        return self._encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def _encode(self, text: str, *, add_special_tokens: bool) -> np.ndarray:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode at character {error.start:,}"
            ) from None
        ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        return np.array(ids, np.int32)

    def _special_ids(self, name: str) -> list[int]:
        token = self._tokenizer.token_to_id(self._special[name]) if name in self._special else None
        return [] if token is None else [token]


def _load(path: Path) -> Any:
    # A file saved after training can carry settings that would cut or pad a prompt.
    content = json.dumps(read_json(path) | {"truncation": None, "padding": None})
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(content)
        # From tokenizers 1.0 on, only the compiled form encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises plain Exception.
        raise ValueError(f"{path} is not a tokenizer ({error}); download it again") from None


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """Compiles a template, which comes from a stranger, with the helpers that templates assume."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda spec: datetime.datetime.now().strftime(spec)
    return environment.from_string(source)
