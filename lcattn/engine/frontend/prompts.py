"""Checks prompts in the forms that users pass them."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from lcattn.checkpoints.text.chat_template import ChatOptions, Conversation
from lcattn.checkpoints.text.tokenizer import Tokenizer
from lcattn.checkpoints.text.tokenizer_files import HOW_TO_CONVERT

type Prompt = str | Sequence[int] | np.ndarray | jax.Array


CONTEXT_TOKENS = 16
"""Of a prompt's end, enough to say how the text that follows is spelled."""


class Prompts:
    """Turns prompts into token ids for one model, which may have no tokenizer."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    @property
    def can_chat(self) -> bool:
        return self._tokenizer is not None and bool(self._tokenizer.templates.sources)

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def template_reads(self, variable: str) -> bool:
        return self._tokenizer is not None and self._tokenizer.templates.reads(variable)

    def tokenizer(self, what: str) -> Tokenizer:
        """Raises ValueError if there is none for `what`."""
        if self._tokenizer is None:
            raise ValueError(
                f"{what} needs a tokenizer, and this model has no tokenizer.json; use token ids, "
                f"or give one. {HOW_TO_CONVERT}"
            )
        return self._tokenizer

    def plain(self, prompt: Prompt) -> np.ndarray:
        if isinstance(prompt, np.ndarray) and prompt.ndim == 0:
            prompt = prompt.item()
        if isinstance(prompt, str):
            prompt = self.tokenizer("a text prompt").encode(prompt)
        return _token_ids(prompt, self._vocab_size)

    def chat(self, messages: Conversation, options: ChatOptions) -> np.ndarray:
        return self.plain(self.tokenizer("a conversation").encode_chat(messages, options))

    def document(self, text: str, allow_special_tokens: bool) -> str:
        """`text` for use in any prompt, in which its special tokens then stay text."""
        return text if allow_special_tokens else self.tokenizer("a document").as_text(text)

    def question(self, text: str, raw: bool, options: ChatOptions) -> np.ndarray:
        """`text` as the user's turn, unless it is `raw` or the model has no chat template."""
        if not text:
            raise ValueError("the prompt is empty; give some text")
        if self.can_chat and not raw:
            return self.chat([{"role": "user", "content": text}], options)
        options.check_unused("the prompt is raw" if raw else "the model has none")
        return self.plain(text)

    def continuation(self, context: np.ndarray, continuation: Prompt) -> np.ndarray:
        """The tokens of what follows `context`."""
        if isinstance(continuation, str):
            tokenizer = self.tokenizer("a text continuation")
            before = tokenizer.decode(context[-CONTEXT_TOKENS:])
            own = tokenizer.encode(before, add_special_tokens=False)
            joined = tokenizer.encode(before + continuation, add_special_tokens=False)
            # Some tokenizers start every text with a space, which a continuation must not gain.
            if joined[: len(own)] == own:
                continuation = joined[len(own) :]
            else:
                continuation = tokenizer.encode(continuation, add_special_tokens=False)
        return _token_ids(continuation, self._vocab_size, "continuation")

    def token_bytes(self, token: int) -> bytes:
        """A token's text. With no tokenizer, that is its id."""
        if self._tokenizer is None:
            return f"token_id:{token}".encode()
        return self._tokenizer.token_bytes(token)


def as_list(prompts: Any) -> list[Prompt]:
    """One prompt or several, as a list."""
    if isinstance(prompts, np.ndarray | jax.Array):
        prompts = prompts.tolist()
    if isinstance(prompts, bytes | Mapping) or not isinstance(prompts, Iterable):
        raise ValueError(f"prompts={prompts!r:.80} must be a string, token ids, or a list of those")
    if isinstance(prompts, str):
        return [prompts]
    items: Any = list(prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def _token_ids(prompt: Any, vocab_size: int, what: str = "prompt") -> np.ndarray:
    """The prompt as int32 [n], if it is a non-empty list of ids in the vocabulary."""
    try:
        # NumPy would widen every entry to the longest string, or list, among them.
        is_flat = not isinstance(prompt, list | tuple) or not {str, bytes, list} & set(
            map(type, prompt)
        )
        ids = np.asarray(prompt if is_flat else None)
    except ValueError:
        ids = np.asarray(None)
    if ids.shape == (0,):
        raise ValueError(f"the {what} is empty; give at least one token")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(
            f"{what} {prompt!r:.80} must be a string or a list of token ids; "
            "use chat() for messages"
        )
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise ValueError(
            f"token id {outside[0]} is outside the vocabulary; ids run from 0 to {vocab_size - 1:,}"
        )
    return ids.astype(np.int32)
