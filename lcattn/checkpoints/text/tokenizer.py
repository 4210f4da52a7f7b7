"""A checkpoint's tokenizer: text and conversations to token ids, and back."""

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from jax.typing import ArrayLike

from lcattn.checkpoints.text import tokenizer_files
from lcattn.checkpoints.text.chat_template import ChatOptions, ChatTemplates, Conversation, Tools
from lcattn.checkpoints.text.tekken import CHARACTER_OF_BYTE

_BYTE_OF_CHARACTER = {character: byte for byte, character in CHARACTER_OF_BYTE.items()}

_BREAK = str(10**30 + secrets.randbelow(10**30))
"""Put inside a special token that must stay text. Digits pass through any filter of a template."""


class Tokenizer:
    """What `LLM.tokenizer` returns."""

    def __init__(self, folder: Path, _add_listed_tokens: bool = True) -> None:
        files = tokenizer_files.read(folder, add_listed_tokens=_add_listed_tokens)
        self._path = tokenizer_files.vocabulary_in(folder)
        self._definition = json.dumps(files.definition)
        self._tokenizer = self._build(self._definition)
        self._roles = files.special_tokens
        self._bytes: dict[int, bytes] = {}
        self.templates = ChatTemplates(files.chat_templates, files.special_tokens)
        self.chat_template: str | None = files.chat_templates.get("default")
        self.special_tokens: dict[int, str] = {
            self._tokenizer.token_to_id(token["content"]): token["content"]
            for token in files.definition.get("added_tokens") or []
            if token["special"]
        }

    @property
    def eos_ids(self) -> list[int]:
        return self._ids_of_role("eos_token")

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that `generate` gives `text`, with the tokenizer's own BOS but never a second."""
        if not isinstance(text, str):
            raise ValueError(f"text={text!r:.80} must be a string")
        ids = self._encode(text, add_special_tokens=add_special_tokens)
        bos = self._ids_of_role("bos_token")
        if add_special_tokens and bos and ids[:2] == bos * 2:
            adds_bos = self._encode("", add_special_tokens=True)[:1] == bos
            return ids[1:] if adds_bos else ids
        return ids

    def apply_chat_template(
        self,
        messages: Conversation,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        allow_special_tokens: bool = False,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The ids that `chat` gives a conversation, ready for the assistant's turn."""
        options = ChatOptions(
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            allow_special_tokens=allow_special_tokens,
            continue_final_message=continue_final_message,
        )
        return self.encode_chat(messages, options)

    def decode(self, ids: Sequence[int] | ArrayLike, skip_special_tokens: bool = False) -> str:
        """The text of some ids. One that the tokenizer does not know has none."""
        listed = ids if isinstance(ids, list) else np.atleast_1d(np.asarray(ids)).tolist()
        try:
            return self._tokenizer.decode(listed, skip_special_tokens=skip_special_tokens)
        except (TypeError, OverflowError):
            raise ValueError(f"ids={ids!r:.80} must be a list of token ids") from None

    def encode_chat(self, messages: Conversation, options: ChatOptions) -> list[int]:
        """Internal."""
        as_text = str if options.allow_special_tokens else self.as_text
        text = self.templates.render(messages, options, as_text)
        return self._encode(text, add_special_tokens=False)

    def as_text(self, text: str) -> str:
        """Internal. `text`, in a form whose special tokens `encode` spells out as text."""
        return self._special_start.sub(rf"\g<0>{_BREAK}", text)

    def token_bytes(self, token: int) -> bytes:
        """Internal. What a token adds to a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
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
        tokenizer = self._mending_tokenizer if _BREAK in text else self._tokenizer
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    @functools.cached_property
    def _special_start(self) -> re.Pattern[str]:
        """Matches the first character of each special token."""
        rests: dict[str, list[str]] = {}
        for content in self.special_tokens.values():
            if len(content) > 1:
                rests.setdefault(re.escape(content[0]), []).append(re.escape(content[1:]))
        choices = [f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()]
        return re.compile("|".join(choices) or "(?!)")

    @functools.cached_property
    def _mending_tokenizer(self) -> Any:
        """One that finds the special tokens first, and only then takes out each `_BREAK`."""
        definition = json.loads(self._definition)
        for token in definition["added_tokens"]:
            token["normalized"] &= not token["special"]
        mend = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        steps = [mend, *filter(None, [definition.get("normalizer")])]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return self._build(json.dumps(definition))

    def _build(self, definition: str) -> Any:
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
            # From tokenizers 1.0 on, only the compiled form encodes.
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # The library raises plain Exception.
            raise ValueError(
                f"{self._path} is not a tokenizer ({error}); download it again"
            ) from None

    def _ids_of_role(self, role: str) -> list[int]:
        token = self._tokenizer.token_to_id(self._roles[role]) if role in self._roles else None
        return [] if token is None else [token]
