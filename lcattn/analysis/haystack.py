"""Long prompts of an exact length, with sentences hidden in a text."""

import itertools
import random
from collections.abc import Callable, Sequence

import numpy as np

from lcattn.checkpoints.text.chat_template import ChatOptions
from lcattn.engine.frontend.prompts import Prompts

type Hidden = Sequence[tuple[float, str]]
"""Sentences, each with its depth from 0 to 1."""

_PEOPLE = ("baker", "pilot", "farmer", "teacher", "sailor", "painter", "doctor", "gardener")
_DEEDS = ("walked past", "talked about", "looked at", "waited near", "wrote about", "returned to")
_PLACES = ("old bridge", "market", "harbour", "library", "green hill", "station", "orchard")


class Haystack:
    """The user's text, or by default seeded sentences that hold no number."""

    def __init__(self, prompts: Prompts, text: str | None, longest: int, seed: int) -> None:
        self.seed, self.can_chat = seed, prompts.can_chat
        self._prompts, self._tokenizer = prompts, prompts.tokenizer("a retrieval test")
        if not isinstance(text, str | None):
            raise ValueError(f"text={text!r:.60} must be a string; read the file first")
        if text is None:
            pick = random.Random(seed).choice
            sentences = (
                f"The {pick(_PEOPLE)} {pick(_DEEDS)} the {pick(_PLACES)}."
                for _ in itertools.count()
            )
            text = " ".join(itertools.islice(sentences, longest // 6 + 1))
        self._tokens = self._tokenizer.encode(self._tokenizer.as_text(text))
        if len(self._tokens) < longest:
            raise ValueError(
                f"the text has {len(self._tokens):,} tokens, and the longest length is "
                f"{longest:,}; give a longer text, or none"
            )

    def with_hidden(self, count: int, hidden: Hidden) -> str:
        """The text's first `count` tokens, with the sentences put in."""
        text = self._tokenizer.decode(self._tokens[:count], skip_special_tokens=True)
        pieces, done = list[str](), 0
        for depth, sentence in sorted(hidden):
            at = max(_break_before(text, round(depth * len(text))), done)
            pieces += [text[done:at].lstrip() if pieces else text[:at], f" {sentence} "]
            done = at
        return "".join([*pieces, text[done:].lstrip()])

    def ask(self, document: str, question: str, answer_start: str = "") -> np.ndarray:
        """The prompt, with the model's thinking turned off and its answer begun."""
        prompts, text = self._prompts, self._tokenizer.as_text(f"{document}\n\n{question}")
        if not self.can_chat:
            return prompts.plain(f"{text} {self._tokenizer.as_text(answer_start)}".rstrip(" "))
        thinks = prompts.template_reads("enable_thinking")
        options = ChatOptions(chat_template_kwargs={"enable_thinking": False} if thinks else None)
        ids = prompts.question(text, False, options)
        start = self._tokenizer.encode(
            self._tokenizer.as_text(answer_start), add_special_tokens=False
        )
        return np.concatenate([ids, np.array(start, np.int32)])


def fitted(length: int, answer_tokens: int, make: Callable[[int], np.ndarray]) -> np.ndarray:
    """The prompt `make(count)` that, with its answer, is just within `length` tokens."""
    size, least = length - answer_tokens, len(make(0))
    count = size - least
    while count > 0 and (excess := len(prompt := make(count)) - size) > 0:
        count -= max(excess * count // (len(prompt) - least), 1)
    if count <= 0:
        enough = max(256, 2 * (least + answer_tokens))
        raise ValueError(f"length {length} leaves no room around the needle; use {enough} or more")
    return prompt


def _break_before(text: str, at: int) -> int:
    """After a sentence if one ends nearby, and otherwise after a word."""
    found = (text.rfind(end, max(0, at - 400), at) for end in (". ", " "))
    return next((n + 1 for n in found if n >= 0), at)
