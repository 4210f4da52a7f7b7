"""One sequence's way through the engine."""

import dataclasses

import numpy as np

from lcattn.generation.params import Sampling
from lcattn.generation.sampler import BROKEN
from lcattn.generation.schedule import Schedule
from lcattn.generation.text import TextStream


@dataclasses.dataclass(eq=False, kw_only=True)
class Request:
    """A prompt to continue, or with no `sampling`, to score."""

    prompt: np.ndarray
    sampling: Sampling | None
    schedule: Schedule
    eos_ids: tuple[int, ...] = ()
    text: TextStream | None = None

    position: int = 0  # the tokens that are in the cache
    cached_tokens: int = 0  # those of them that another request put there
    tokens: list[int] = dataclasses.field(default_factory=list)
    log_probabilities: list[np.ndarray] = dataclasses.field(default_factory=list)
    pairs: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))
    finish_reason: str | None = None
    error: Exception | None = None

    @property
    def max_length(self) -> int:
        return len(self.prompt) + (0 if self.sampling is None else self.sampling.max_tokens)

    @property
    def prefilled(self) -> bool:
        return self.position >= len(self.prompt)

    def append(self, token: int) -> None:
        """Takes a generated token, and decides whether it is the last."""
        if token == BROKEN:
            self._fail_on_logits(len(self.prompt) + len(self.tokens))
            return
        self.tokens.append(token)
        ends_text = token in self.eos_ids
        if self.text is not None and not ends_text:
            self.text.add(token)
        at_limit = len(self.prompt) + len(self.tokens) == self.max_length
        if self.text is not None and (ends_text or at_limit):
            self.text.close()
        if ends_text or (self.text is not None and self.text.stopped):
            self.finish_reason = "stop"
        elif at_limit:
            self.finish_reason = "length"

    def add_scores(self, scores: np.ndarray) -> None:
        """Takes the log-probabilities of the tokens after `position`."""
        self.log_probabilities.append(scores)
        if (broken := np.flatnonzero(~np.isfinite(scores))).size:
            self._fail_on_logits(self.position + 1 + int(broken[0]))
        elif self.position + 1 + len(scores) == len(self.prompt):
            self.finish_reason = "length"

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error

    def fail(self, error: Exception) -> None:
        self.finish_reason, self.error = "error", error

    def _fail_on_logits(self, position: int) -> None:
        self.fail(
            FloatingPointError(
                f"the model's logits for token {position:,} are not finite; check the weights, "
                "and if the dtype is float16, which can overflow, use bfloat16"
            )
        )
