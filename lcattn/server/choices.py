"""Reads a sample while the engine writes it, and gives what is new as a choice of a response.

A whole answer is one such read, after the end. So it cannot differ from the streamed one.
"""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from lcattn.engine.request import Request
from lcattn.protocol.answers import Parts, Reading, Splitter
from lcattn.protocol.logprobs import (
    ChatLogprobs,
    CompletionLogprobs,
    Offsets,
    Step,
    TokenBytes,
    touches,
)
from lcattn.protocol.responses import (
    ChatChoice,
    ChunkChoice,
    CompletionChoice,
    Message,
    finish_reason,
)


class _News(NamedTuple):
    text: str
    steps: list[Step] | None
    finish_reason: str | None


class _Reader:
    def __init__(self, sample: Request) -> None:
        self._sample, self._num_pieces, self._num_tokens = sample, 0, 0

    def read(self) -> _News:
        """The engine writes log-probabilities, token, text and end, so this reads the end first."""
        sample, reason = self._sample, self._sample.finish_reason
        sample.raise_if_failed()
        assert sample.text is not None and sample.sampling is not None
        pieces, tokens = sample.text.pieces[self._num_pieces :], sample.tokens[self._num_tokens :]
        steps = None
        if sample.sampling.logprobs is not None:
            steps = [
                Step(x, *y)
                for x, y in zip(tokens, sample.logprobs[self._num_tokens :], strict=False)
            ]
        self._num_pieces += len(pieces)
        self._num_tokens += len(tokens)
        return _News("".join(pieces), steps, reason)


class ChatWriter:
    def __init__(
        self, index: int, sample: Request, reading: Reading, name: str, token_bytes: TokenBytes
    ) -> None:
        self._index, self._name, self._token_bytes = index, f"{name} {index}", token_bytes
        self._reader, self._splitter = _Reader(sample), Splitter(reading)
        self._has_begun = self.has_ended = False
        self._sample, self._content = sample, list[tuple[int, int]]()
        self._undecided = collections.deque[Step]()
        self._num_decided = 0

    def whole(self) -> ChatChoice:
        text, steps, reason = self._reader.read()
        parts = self._splitter.feed(text, final=reason is not None)
        self.has_ended = reason is not None
        steps = None if steps is None else self._of_content(steps, parts)
        return ChatChoice(
            index=self._index,
            message=Message.of(parts, self._name),
            logprobs=None if steps is None else ChatLogprobs.of(steps, self._token_bytes),
            finish_reason=finish_reason(reason, parts),
        )

    def _of_content(self, steps: list[Step], parts: Parts) -> list[Step]:
        """The tokens that wrote the content. One waits as long as its text is held back."""
        assert self._sample.text is not None
        spans, found = self._sample.text.spans, []
        self._undecided += steps
        self._content += [(start, end) for start, end in parts.spans if start < end]
        while self._undecided and self._num_decided < len(spans):
            start, end = span = spans[self._num_decided]
            self._content = [x for x in self._content if x[1] > start]
            if touches(span, self._content):
                found.append(self._undecided[0])
            elif end > self._splitter.decided and not self.has_ended:
                break
            self._undecided.popleft()
            self._num_decided += 1
        return found

    def news(self) -> ChunkChoice | None:
        choice = self.whole()
        delta, logprobs = choice.message, choice.logprobs
        if self._has_begun:
            delta.role, delta.content = None, delta.content or None
            has_text = delta.content or delta.reasoning_content
            if not (has_text or self.has_ended or (logprobs and logprobs.content)):
                return None
        self._has_begun = True
        for n, call in enumerate(delta.tool_calls or ()):
            call.index = n
        return ChunkChoice(
            index=self._index, delta=delta, logprobs=logprobs, finish_reason=choice.finish_reason
        )


@dataclasses.dataclass(frozen=True)
class Echo:
    """A prompt to put before the answer, and the request that scores it if that was asked for."""

    text: str
    prompt: np.ndarray
    scoring: Request | None

    def steps(self) -> list[Step] | None:
        if self.scoring is None:
            return None
        self.scoring.raise_if_failed()
        scores, (first, *tokens) = self.scoring.scores, self.prompt.tolist()
        tops = map(zip, scores.top_ids.tolist(), scores.top_logprobs.tolist())
        return [Step(first), *map(Step, tokens, scores.logprobs.tolist(), map(dict, tops))]


class CompletionWriter:
    def __init__(
        self, index: int, sample: Request | None, echo: Echo | None, token_bytes: TokenBytes
    ) -> None:
        """There is no `sample` where `max_tokens` is 0."""
        self._index, self._echo, self.has_ended = index, echo, False
        self._reader = None if sample is None else _Reader(sample)
        self._offsets = Offsets(token_bytes)
        if echo is not None and echo.scoring is not None:
            self._offsets = Offsets.for_echo(echo.text, echo.prompt.tolist(), token_bytes)

    def whole(self) -> CompletionChoice:
        text, steps, reason = self._reader.read() if self._reader else ("", None, "length")
        if (echo := self._echo) is not None:
            text, self._echo = echo.text + text, None
            if (earlier := echo.steps()) is not None:
                steps = earlier + (steps or [])
        self.has_ended = reason is not None
        return CompletionChoice(
            index=self._index,
            text=text,
            logprobs=None if steps is None else CompletionLogprobs.of(steps, self._offsets),
            finish_reason=reason,
        )

    def news(self) -> CompletionChoice | None:
        if self._echo and self._echo.scoring and not self._echo.scoring.finished:
            return None
        choice = self.whole()
        is_news = choice.text or self.has_ended or (choice.logprobs and choice.logprobs.tokens)
        return choice if is_news else None
