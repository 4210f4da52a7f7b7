"""The bodies that answer /v1/chat/completions and /v1/completions."""

import hashlib
import itertools
import time
from collections.abc import Sequence
from typing import Any, Literal, Self

import pydantic
import pydantic_core
from pydantic import BaseModel, Field

from lcattn.engine.frontend.params import Result
from lcattn.engine.scheduler.policy import TOO_LONG
from lcattn.protocol.answers import Parts, Reading
from lcattn.protocol.logprobs import (
    ChatLogprobs,
    CompletionLogprobs,
    Offsets,
    TokenBytes,
    steps_of,
    touches,
)

_ENTRIES_AT_ONCE = 64
_CALL_ID_LENGTH = 9  # Mistral's templates take no other.


class PromptDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails

    @classmethod
    def count(cls, read: int, cached: int, generated: int) -> Self:
        return cls(
            prompt_tokens=read,
            completion_tokens=generated,
            total_tokens=read + generated,
            prompt_tokens_details=PromptDetails(cached_tokens=cached),
        )

    @classmethod
    def of(cls, result: Result) -> Self:
        generated = sum(len(sample.token_ids) for sample in result.samples)
        return cls.count(result.prompt_tokens, result.cached_tokens, generated)


class Function(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    index: int | None = None  # in a stream
    id: str
    type: Literal["function"] = "function"
    function: Function


class Message(BaseModel):
    """A message, or in a stream what is added to it."""

    role: Literal["assistant"] | None = "assistant"
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None

    @classmethod
    def of(cls, parts: Parts, name: str) -> Self:
        """`name` is that of the answer, and makes the calls' ids its own."""
        calls = [
            ToolCall(id=_call_id(name, n), function=Function(**call._asdict()))
            for n, call in enumerate(parts.calls)
        ]
        return cls(
            content=parts.content or (None if calls else ""),
            reasoning_content=parts.reasoning or None,
            tool_calls=calls or None,
        )

    @pydantic.model_serializer(mode="wrap")
    def _without_absent_parts(self, serialize: Any) -> dict[str, Any]:
        fields = serialize(self)
        for call in fields.get("tool_calls") or ():
            if call["index"] is None:
                del call["index"]
        return {name: x for name, x in fields.items() if x is not None or name == "content"}


class Choice(BaseModel):
    index: int
    finish_reason: str | None


class ChatChoice(Choice):
    message: Message
    logprobs: ChatLogprobs | None


class ChunkChoice(Choice):
    delta: Message
    logprobs: ChatLogprobs | None


class CompletionChoice(Choice):
    text: str | None
    logprobs: CompletionLogprobs | None


class Response(BaseModel):
    """A whole answer, or one event of a stream."""

    id: str
    object: Literal["chat.completion", "chat.completion.chunk", "text_completion"]
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    choices: Sequence[ChatChoice | ChunkChoice | CompletionChoice]
    usage: Usage | None = None


class EstimatedResponse(Response):
    estimated_recall: float


def chat_choice(
    index: int, sample: Result, reading: Reading, name: str, token_bytes: TokenBytes
) -> ChatChoice:
    parts, steps = reading.split(sample.text or ""), steps_of(sample)
    if steps is not None and sample.text is not None:
        pairs = zip(steps, sample.token_spans, strict=False)  # An end token has no span.
        steps = [step for step, span in pairs if touches(span, parts.spans)]
    return ChatChoice(
        index=index,
        message=Message.of(parts, f"{name} {index}"),
        logprobs=None if steps is None else ChatLogprobs.of(steps, token_bytes),
        finish_reason=finish_reason(sample.finish_reason, parts),
    )


def completion_choice(index: int, sample: Result, token_bytes: TokenBytes) -> CompletionChoice:
    steps = steps_of(sample)
    return CompletionChoice(
        index=index,
        text=sample.text,
        logprobs=None if steps is None else CompletionLogprobs.of(steps, Offsets(token_bytes)),
        finish_reason=sample.finish_reason,
    )


def to_json(response: Response) -> str:
    """In short calls, since each holds Python's lock."""
    if not any(choice.logprobs for choice in response.choices) and len(response.choices) < 2:
        return response.model_dump_json()

    def in_slices(value: Any) -> str:
        if not isinstance(value, list):
            return pydantic_core.to_json(value).decode()
        parts = itertools.batched(value, _ENTRIES_AT_ONCE)
        texts = (pydantic_core.to_json(part, inf_nan_mode="null").decode()[1:-1] for part in parts)
        return f"[{','.join(texts)}]"

    def with_field(model: BaseModel, name: str, text: str) -> str:
        return f'{model.model_dump_json(exclude={name})[:-1]},"{name}":{text}}}'

    def of_choice(choice: Any) -> str:
        fields = ",".join(f'"{name}":{in_slices(x)}' for name, x in choice.logprobs or ())
        return with_field(choice, "logprobs", f"{{{fields}}}" if fields else "null")

    return with_field(response, "choices", f"[{','.join(map(of_choice, response.choices))}]")


def finish_reason(own: str | None, parts: Parts) -> str | None:
    return "tool_calls" if parts.calls and own == "stop" else own


class Error(BaseModel):
    message: str
    type: str = "invalid_request_error"
    param: str | None = None
    code: str | None = None

    @pydantic.model_validator(mode="after")
    def _name_the_length(self) -> Self:
        self.code = self.code or ("context_length_exceeded" if TOO_LONG in self.message else None)
        return self


class ErrorResponse(BaseModel):
    error: Error


def _call_id(name: str, number: int) -> str:
    return hashlib.sha256(f"{name} {number}".encode()).hexdigest()[:_CALL_ID_LENGTH]
