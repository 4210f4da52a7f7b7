"""Log-probabilities, in the shapes of chat and of plain completions."""

import codecs
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

from pydantic import BaseModel, Field

from lcattn.engine.frontend.params import Result

type TokenBytes = Callable[[int], bytes]
type Span = tuple[int, int]
"""Some characters of an answer's text."""


class Step(NamedTuple):
    """A token, with its log-probability and the likeliest ones. A prompt's first has neither."""

    token: int
    logprob: float | None = None
    top: dict[int, float] | None = None


def steps_of(sample: Result) -> list[Step] | None:
    if sample.logprobs is None or sample.top_logprobs is None:
        return None
    return list(map(Step, sample.token_ids, sample.logprobs, sample.top_logprobs))


def touches(span: Span, others: Iterable[Span]) -> bool:
    return any(max(span[0], start) < min(span[1], end) for start, end in others)


class TopLogprob(BaseModel):
    token: str
    logprob: float | None
    bytes: list[int]

    @classmethod
    def of(cls, token: int, logprob: float | None, token_bytes: TokenBytes) -> Self:
        data = token_bytes(token)
        return cls(token=data.decode(errors="replace"), logprob=logprob, bytes=list(data))


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob] = Field(default_factory=list)


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]
    refusal: None = None

    @classmethod
    def of(cls, steps: Iterable[Step], token_bytes: TokenBytes) -> Self:
        content = []
        for token, own, top in steps:
            entry = TokenLogprob.of(token, own, token_bytes)
            entry.top_logprobs = [TopLogprob.of(*x, token_bytes) for x in (top or {}).items()]
            content.append(entry)
        return cls.model_construct(content=content)


class Offsets:
    """Finds where each token starts in a text, which may come in several parts."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self.token_bytes, self.length = token_bytes, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> int:
        start = self.length
        self.length += len(self._decoder.decode(self.token_bytes(token)))
        return max(start, 0)

    @classmethod
    def for_echo(cls, text: str, prompt: Iterable[int], token_bytes: TokenBytes) -> Self:
        """A tokenizer may put a token or a space before the prompt's own text."""
        offsets, whole = cls(token_bytes), b"".join(map(token_bytes, prompt))
        offsets.length = min(len(text) - len(whole.decode(errors="replace")), 0)
        return offsets


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]

    @classmethod
    def of(cls, steps: Sequence[Step], offsets: Offsets) -> Self:
        def name(token: int) -> str:
            return _name(offsets.token_bytes(token))

        def likeliest(step: Step) -> dict[str, float] | None:
            if step.top is None or step.logprob is None:
                return None
            found: dict[str, float] = {}
            for token, x in sorted(
                (step.top | {step.token: step.logprob}).items(), key=lambda x: -x[1]
            ):
                found.setdefault(name(token), x)  # Of tokens with one text, the likelier has it.
            return found

        return cls.model_construct(  # Checking millions of entries would hold Python's lock.
            tokens=[name(step.token) for step in steps],
            token_logprobs=[step.logprob for step in steps],
            top_logprobs=list(map(likeliest, steps)),
            text_offset=[offsets.add(step.token) for step in steps],
        )


def _name(data: bytes) -> str:
    """Parts of characters get names of their own, since the names are keys."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
