"""Constrained output: the tokens that a grammar allows next, from llguidance.

Grammars are in llguidance's dialect of Lark.
"""

import copy
import functools
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.checkpoints.text.tokenizer import Tokenizer
from lcattn.engine.sampling import grammar_trial

MAX_GRAMMAR_CHARACTERS = 2**20

MAX_PROPERTIES = 2048
_MASK_BITS = 32
# The model chooses how to spell fixed text, since a tokenizer would find special tokens in it.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# With free whitespace between values, a model can write nothing else until its tokens run out.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


_LENIENT = '"lenient": true'


def json_rule(schema: Any, *, lenient: bool = False) -> str:
    """The Lark for a value that fits `schema`. `lenient` lets pass what cannot be enforced."""
    parts = [schema]
    for part in parts:
        parts += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        properties = part.get("properties") if isinstance(part, dict) else None
        if isinstance(properties, dict) and len(properties) > MAX_PROPERTIES:
            raise ValueError(
                f"an object of the schema has {len(properties):,} properties, and may have "
                f"{MAX_PROPERTIES:,}; split it"
            )
    options = _JSON_LAYOUT | ({"lenient": True} if lenient else {})
    return f"%json {json.dumps({'x-guidance': options, **schema})}"


def answer_rule(json_schema: Any, regex: str | None, choice: Sequence[str] | None) -> str | None:
    """The Lark for what the sampling fields ask of an answer, if anything."""
    if choice is not None:
        return " | ".join(json.dumps(text, ensure_ascii=False) for text in choice)
    if regex is not None:
        import llguidance

        return f"/{llguidance.regex_to_lark(regex)}/"
    return None if json_schema is None else json_rule(json_schema)


class Constraint:
    """Follows one answer through its grammar."""

    def __init__(self, new_matcher: Callable[[], Any]) -> None:
        self._new_matcher = new_matcher
        self.restart()

    def restart(self) -> None:
        self._matcher: Any = None
        self._followed: list[int] = []
        self._failure: tuple[int, str] | None = None
        self.ahead: list[np.ndarray] = []  # the mask after each draft that `look_ahead` kept

    def allowed_after(self, tokens: list[int]) -> np.ndarray:
        """A bit for each token of the vocabulary, in uint32."""
        known = len(self._followed)
        if self._matcher is None or tokens[:known] != self._followed:
            self.restart()
            self._matcher, known = self._new_matcher(), 0
        self._matcher.consume_tokens(tokens[known:])
        self._followed = list(tokens)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error() and self._failure is None:
            self._failure = (len(tokens), self._matcher.get_error())
        return bits

    def look_ahead(self, tokens: list[int], drafts: Sequence[int]) -> list[int]:
        """Those of the first drafts that may follow `tokens`, and that the answer can go on
        from."""
        allowed, self.ahead = self.allowed_after(tokens), []
        trial = copy.copy(self)
        trial._matcher = self._matcher and self._matcher.deep_copy()
        for count, draft in enumerate(drafts, 1):
            if not allowed[draft // _MASK_BITS] >> draft % _MASK_BITS & 1:
                break
            allowed = trial.allowed_after([*tokens, *drafts[:count]])
            if trial._failure is not None:
                break
            self.ahead.append(allowed)
        return list(drafts[: len(self.ahead)])

    def error_after(self, count: int) -> ValueError | None:
        """Why no token could be chosen after `count` of them, if that is so."""
        if self._failure is None or count < self._failure[0]:
            return None
        return ValueError(
            f"the answer could not be held to its schema or regex after {count:,} tokens "
            f"({_reason(self._failure[1])}); simplify it"
        )


class MinTokens(Constraint):
    """Keeps the tokens that would end an answer from its first `count` places."""

    def __init__(self, count: int, stop_ids: Collection[int], vocab_size: int) -> None:
        self._count, self._stop_ids, self._vocab_size = count, stop_ids, vocab_size
        self.restart()

    def allowed_after(self, tokens: list[int]) -> np.ndarray:
        allowed = np.ones(mask_shape(1, self._vocab_size)[1] * _MASK_BITS, bool)
        allowed[[x for x in self._stop_ids if x < self._vocab_size]] = len(tokens) >= self._count
        return np.packbits(allowed, bitorder="little").view(np.uint32)


class _Vocabulary:
    """The bytes that answers get from each token, as llguidance takes them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Collection[int]) -> None:
        texts = list(map(tokenizer.token_bytes, range(size)))
        no_text = {*tokenizer.special_tokens, *eos_ids}
        self.special_token_ids = [n for n, x in enumerate(texts) if n in no_text or not x]
        self.tokens = [text or b"<unused>" for text in texts]
        self.eos_token_id = min(eos_ids)

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only the text that it forces, and `_OPTIONS` turns that off."""
        return []


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        import llguidance  # A machine that never constrains an answer can do without it.

        if not eos_ids:
            raise ValueError(
                "a constrained answer ends with an end-of-text token, and this model has none; "
                "set eos_token_id in its generation_config.json"
            )
        self._special_ids = {text: token for token, text in tokenizer.special_tokens.items()}
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, eos_ids))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=sorted(eos_ids))
        self._compile = functools.lru_cache(maxsize=16)(self._compile_once)

    def constraint(self, grammar: str) -> Constraint:
        """Raises ValueError if the grammar cannot be enforced."""
        return Constraint(self._compile(grammar).deep_copy)

    def marker(self, text: str) -> str:
        """The Lark for `text`, which may be a special token."""
        token = self._special_ids.get(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def _compile_once(self, grammar: str) -> Any:
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(
                f"the schema or regex has {len(grammar):,} characters, and may have "
                f"{MAX_GRAMMAR_CHARACTERS:,}; shorten it"
            )
        # A special token's number may lie outside the trial's vocabulary, and end it early.
        grammar_trial.check(_OPTIONS + re.sub(r"<\[\d+\]>", "<[256]>", grammar))
        matcher = grammar_trial.new_matcher(self._tokenizer, _OPTIONS + grammar)
        warnings = [] if _LENIENT in grammar else matcher.get_grammar_warnings()
        if problems := [matcher.get_error()] * matcher.is_error() + warnings:
            raise ValueError(
                f"the schema or regex cannot be enforced ({_reason(problems[0])}); change or "
                "leave out that part"
            )
        return matcher


def mask_shape(num_rows: int, vocab_size: int) -> tuple[int, int]:
    return num_rows, -(-vocab_size // _MASK_BITS)


def constrain(logits: jax.Array, allowed: jax.Array) -> jax.Array:
    """Logits [B, vocab] with -inf for each token whose bit in `allowed` is not set."""
    bits = (allowed[..., None] >> jnp.arange(_MASK_BITS, dtype=jnp.uint32)) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)


def _reason(message: str) -> str:
    """llguidance's message, without the places and lines of a grammar that the user never saw."""
    reason = re.sub(r"(?s)^at \d+\(\d+\): |\n +\d+ \|.*|<non-verbose/>", "", message)
    return " ".join(reason.split())[:300]
