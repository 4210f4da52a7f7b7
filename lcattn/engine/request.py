"""One sequence's way through the engine, apart from its place in the cache."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from lcattn.engine.cache.page_pool import CountChain
from lcattn.engine.frontend.detokenizer import Detokenizer
from lcattn.engine.frontend.params import Sampling
from lcattn.engine.sampling.constraints import Constraint
from lcattn.engine.scheduler.prefill_plan import PrefillPlan

BROKEN = -1
"""Stands in for the token of a row whose logits are not finite."""

type Logprobs = tuple[float, dict[int, float]]
"""A token's log-probability, and those of the likeliest tokens."""


class Scores(NamedTuple):
    """An entry for each of some given tokens."""

    logprobs: Any
    is_likeliest: Any
    top_logprobs: Any  # [tokens, count]: those of the likeliest tokens in its place
    top_ids: Any

    @classmethod
    def zeros(cls, length: int, num_top: int = 0) -> "Scores":
        top = np.zeros((length, num_top), np.float32)
        return cls(np.zeros(length, np.float32), np.zeros(length, bool), top, top.astype(np.int32))

    def part(self, rows: slice, num_top: int) -> "Scores":
        top = (x[rows, :num_top] for x in (self.top_logprobs, self.top_ids))
        return Scores(self.logprobs[rows], self.is_likeliest[rows], *top)


@dataclasses.dataclass(eq=False, kw_only=True)
class Request:
    """A prompt to continue or, with no `sampling`, tokens to score."""

    plan: PrefillPlan
    sampling: Sampling | None = None
    stop_ids: frozenset[int] = frozenset()
    text: Detokenizer | None = None
    constraint: Constraint | None = None
    call: object = dataclasses.field(default_factory=object)
    """Requests of one call are batched in a way that does not depend on cache hits."""
    client: Hashable = None
    """A server shares its room equally among clients, and a client's among its calls."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    """What follows the prompt: the answer so far, or a continuation to score."""
    logprobs: list[Logprobs] = dataclasses.field(default_factory=list)
    first_scored: int = 0  # the place of the first token to score
    num_top: int = 0  # how many of the likeliest tokens to give beside each
    scores: Scores = dataclasses.field(init=False)  # from there on

    progress: int = 0  # the tokens that have been through the model
    cached_tokens: int = 0  # those of the prompt that another request computed
    draft_tokens: int = 0
    accepted_tokens: int = 0
    counts: CountChain | None = None
    finish_reason: str | None = None
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.prompt = self.plan.prompt
        self.max_length = self.length + (self.sampling.max_tokens if self.sampling else 0)
        num_scored = 0 if self.sampling else self.length - self.first_scored
        self.scores = Scores.zeros(num_scored, self.num_top)

    @property
    def length(self) -> int:
        """The tokens that the host knows."""
        return len(self.prompt) + len(self.tokens)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    def token_ids(self, start: int, end: int) -> np.ndarray:
        """A slice of the prompt and what follows it."""
        length = len(self.prompt)
        if end <= length:
            return self.prompt[start:end]
        after = np.array(self.tokens[max(start - length, 0) : end - length], np.int32)
        return np.concatenate([self.prompt[start:], after])

    def append(self, token: int, logprobs: Logprobs | None = None) -> None:
        """Takes a generated token, and decides whether it is the last."""
        if token == BROKEN:
            self._fail_on_logits(self.length)
            return
        if self.constraint and (error := self.constraint.error_after(len(self.tokens))):
            self.fail(error)
            return
        if logprobs is not None:
            self.logprobs.append(logprobs)
        self.tokens.append(token)
        self._read_token(token, self.length)

    def repair(self) -> None:
        """Derives the rest from `tokens` again, in case an `append` was interrupted."""
        if self.sampling is None or self.finished:
            return
        del self.logprobs[len(self.tokens) :]
        if self.text is not None:
            self.text.restart()
        if self.constraint is not None:
            self.constraint.restart()
        for length, token in enumerate(self.tokens, len(self.prompt) + 1):
            self._read_token(token, length)

    def add_scores(self, first: int, scores: Scores) -> None:
        """Takes the log-probabilities of the tokens from place `first` on."""
        start, count = first - self.first_scored, len(scores.logprobs)
        for own, new in zip(self.scores, scores, strict=True):
            own[start : start + count].flat = new
        if (broken := np.flatnonzero(~np.isfinite(scores.logprobs))).size:
            self._fail_on_logits(first + int(broken[0]))
        elif first + count == self.length:
            self.finish_reason = "length"

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error

    def fail(self, error: Exception) -> None:
        self.error = error
        self.finish_reason = "error"

    def _read_token(self, token: int, length: int) -> None:
        ends_text, at_limit = token in self.stop_ids, length == self.max_length
        if self.text is not None and not ends_text:
            self.text.add(token)
        if self.text is not None and (ends_text or at_limit):
            self.text.close()
        if ends_text or (self.text is not None and self.text.stopped):
            self.finish_reason = "stop"
        elif at_limit:
            self.finish_reason = "length"

    def _fail_on_logits(self, position: int) -> None:
        self.fail(
            FloatingPointError(
                f"the model's logits for token {position:,} are not finite; check the weights, "
                "and if the dtype is float16, which can overflow, use bfloat16"
            )
        )
