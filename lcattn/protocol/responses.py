"""The bodies that answer /v1/chat/completions and /v1/completions."""

import codecs
import time
from collections.abc import Callable
from typing import Literal, Self

from pydantic import BaseModel, Field

from lcattn.engine.params import Result

type TokenBytes = Callable[[int], bytes]


class PromptDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails

    @classmethod
    def of(cls, result: Result) -> Self:
        generated = sum(len(sample.token_ids) for sample in result.samples)
        return cls(
            prompt_tokens=result.prompt_tokens,
            completion_tokens=generated,
            total_tokens=result.prompt_tokens + generated,
            prompt_tokens_details=PromptDetails(cached_tokens=result.cached_tokens),
        )


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]

    @classmethod
    def of(cls, token: int, logprob: float, token_bytes: TokenBytes) -> Self:
        data = token_bytes(token)
        return cls(token=data.decode(errors="replace"), logprob=logprob, bytes=list(data))


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob] = Field(default_factory=list)


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]
    refusal: None = None

    @classmethod
    def of(cls, sample: Result, token_bytes: TokenBytes) -> Self | None:
        if sample.logprobs is None or sample.top_logprobs is None:
            return None
        content = []
        steps = zip(sample.token_ids, sample.logprobs, sample.top_logprobs, strict=True)
        for token, own, top in steps:
            entry = TokenLogprob.of(token, own, token_bytes)
            entry.top_logprobs = [TopLogprob.of(*other, token_bytes) for other in top.items()]
            content.append(entry)
        return cls(content=content)


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]

    @classmethod
    def of(cls, sample: Result, token_bytes: TokenBytes) -> Self | None:
        if sample.logprobs is None or sample.top_logprobs is None:
            return None
        offsets, length = [], 0
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token in sample.token_ids:
            offsets.append(length)
            length += len(decoder.decode(token_bytes(token)))
        steps = zip(sample.token_ids, sample.logprobs, sample.top_logprobs, strict=True)
        return cls(
            tokens=[_name(token_bytes(token)) for token in sample.token_ids],
            token_logprobs=sample.logprobs,
            top_logprobs=[
                {_name(token_bytes(other)): x for other, x in (top | {token: own}).items()}
                for token, own, top in steps
            ],
            text_offset=offsets,
        )


class Message(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None


class ChatChoice(BaseModel):
    index: int
    message: Message
    logprobs: ChatLogprobs | None
    finish_reason: str


class CompletionChoice(BaseModel):
    index: int
    text: str | None
    logprobs: CompletionLogprobs | None
    finish_reason: str


class _Response(BaseModel):
    id: str
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    usage: Usage


class ChatCompletion(_Response):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]

    @classmethod
    def of(cls, result: Result, name: str, model: str, token_bytes: TokenBytes) -> Self:
        choices = [
            ChatChoice(
                index=n,
                message=Message(content=sample.text),
                logprobs=ChatLogprobs.of(sample, token_bytes),
                finish_reason=sample.finish_reason,
            )
            for n, sample in enumerate(result.samples)
        ]
        return cls(id=f"chatcmpl-{name}", model=model, choices=choices, usage=Usage.of(result))


class Completion(_Response):
    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]

    @classmethod
    def of(cls, result: Result, name: str, model: str, token_bytes: TokenBytes) -> Self:
        choices = [
            CompletionChoice(
                index=n,
                text=sample.text,
                logprobs=CompletionLogprobs.of(sample, token_bytes),
                finish_reason=sample.finish_reason,
            )
            for n, sample in enumerate(result.samples)
        ]
        return cls(id=f"cmpl-{name}", model=model, choices=choices, usage=Usage.of(result))


class Error(BaseModel):
    message: str
    type: str = "invalid_request_error"
    param: str | None = None
    code: str | None = None


class ErrorResponse(BaseModel):
    error: Error


def _name(data: bytes) -> str:
    """Parts of characters get names of their own, since the names are keys."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
