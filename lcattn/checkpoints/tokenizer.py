"""A checkpoint's tokenizer and chat template."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import numpy as np
import tokenizers
from jax.typing import ArrayLike

from lcattn.files import read_json, read_text

type Conversation = Sequence[Mapping[str, Any]]

# Byte-level vocabularies write a printable byte as itself, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(_UNPRINTABLE)
}


class Tokenizer:
    """What `LLM.tokenizer` returns."""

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

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that `generate` gives `text`, with the tokenizer's own BOS but never a second."""
        if not isinstance(text, str):
            raise ValueError(f"text={text!r:.80} must be a string")
        ids = self._encode(text, add_special_tokens=add_special_tokens)
        bos = self._special_ids("bos_token")
        if add_special_tokens and bos and ids[:2] == bos * 2:
            adds_bos = self._encode("", add_special_tokens=True)[:1] == bos
            return ids[1:] if adds_bos else ids
        return ids

    def apply_chat_template(self, messages: Conversation) -> list[int]:
        """The ids that `chat` gives a conversation, ready for the assistant's turn."""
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

    def decode(self, ids: Sequence[int] | ArrayLike, skip_special_tokens: bool = False) -> str:
        """The text of some ids. One that the tokenizer does not know has none."""
        listed = ids if isinstance(ids, list) else np.atleast_1d(np.asarray(ids)).tolist()
        try:
            return self._tokenizer.decode(listed, skip_special_tokens=skip_special_tokens)
        except (TypeError, OverflowError):
            raise ValueError(f"ids={ids!r:.80} must be a list of token ids") from None

    def token_bytes(self, token: int) -> bytes:
        """Internal. What a token adds to a text, which may be part of a character."""
        # A decoder may drop the space at the start of a text, so the token goes second.
        lead = self._encode("a", add_special_tokens=False)
        text = self.decode([*lead, token]).removeprefix(self.decode(lead))
        piece = self._tokenizer.id_to_token(token)
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        if byte := re.fullmatch(r"<0x(\w\w)>", piece):
            return bytes.fromhex(byte[1])
        return bytes(_BYTE_OF_CHARACTER[character] for character in piece)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode at character {error.start:,}"
            ) from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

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
