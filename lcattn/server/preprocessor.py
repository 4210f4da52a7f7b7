"""Checks a request's body against the server's limits, and makes the engine's requests for it."""

import dataclasses
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic_core

from lcattn.engine.frontend.params import SamplingParams
from lcattn.engine.frontend.processor import Processor, estimated_recall
from lcattn.engine.request import Request
from lcattn.protocol.encoder import ChatEncoder, Item
from lcattn.protocol.fields import unsupported
from lcattn.protocol.requests import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Object,
    TokenizeRequest,
)
from lcattn.protocol.responses import Usage
from lcattn.server.choices import ChatWriter, CompletionWriter, Echo
from lcattn.server.errors import Refusal

MAX_SEQUENCES = 1024
MAX_LOGPROBS = 32
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 64, 1024


@dataclasses.dataclass(kw_only=True)
class PreparedRequest:
    """All that answers one request."""

    id: str
    model: str
    body: Body
    writers: list[ChatWriter | CompletionWriter] = dataclasses.field(default_factory=list)
    prompts: list[tuple[np.ndarray, list[Request]]] = dataclasses.field(default_factory=list)
    """Each with the requests that score or continue it."""

    @property
    def requests(self) -> list[Request]:
        return [request for _, requests in self.prompts for request in requests]

    def usage(self) -> Usage:
        read = sum(len(prompt) for prompt, _ in self.prompts)
        cached = sum(requests[0].cached_tokens for _, requests in self.prompts if requests)
        return Usage.count(read, cached, sum(len(request.tokens) for request in self.requests))

    def estimated_recall(self) -> float | None:
        """That of the prompt with the lowest."""
        recalls = (estimated_recall(requests[0]) for _, requests in self.prompts if requests)
        return min((recall for recall in recalls if recall is not None), default=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocessor:
    """Its methods raise ValueError or Refusal. They need no weights, and run in any thread."""

    processor: Processor
    encoder: ChatEncoder
    names: Sequence[str]
    max_model_len: int
    chat_max_tokens: int | None  # for a request that gives none; None is all the room there is

    def chat(self, data: bytes) -> PreparedRequest:
        body, processor = ChatRequest.parse(_fields(data)), self.processor
        prepared = self._prepare("chatcmpl", body, 1)
        item = self._encode_chat(body)
        room = max(self.max_model_len - len(item.prompt), 1)
        params = _params({"max_tokens": min(self.chat_max_tokens or room, room)} | item.sampling)
        samples = processor.to_generate(
            item.prompt,
            params,
            is_chat=True,
            grammar=item.grammar(processor, params),
            shown=item.reading.markers,
        )
        prepared.prompts.append((item.prompt, samples))
        for n, sample in enumerate(samples):
            writer = ChatWriter(n, sample, item.reading, prepared.id, processor.prompts.token_bytes)
            prepared.writers.append(writer)
        return prepared

    def completion(self, data: bytes) -> PreparedRequest:
        body, processor = CompletionRequest.parse(_fields(data)), self.processor
        prepared, fields = self._prepare("cmpl", body, len(body.prompts())), body.sampling()
        if only_echoes := body.echo and fields.get("max_tokens") == 0:
            del fields["max_tokens"]
        params, tokenizer = _params(fields), processor.prompts.tokenizer("the server")
        for given in body.prompts():
            prompt, echo, scoring = processor.prompts.plain(given), None, None
            if body.echo:
                if params.logprobs is not None:
                    scoring = processor.to_score(prompt, num_top=params.logprobs)
                echo = Echo(
                    given if isinstance(given, str) else tokenizer.decode(prompt), prompt, scoring
                )
            samples = [] if only_echoes else processor.to_generate(prompt, params)
            prepared.prompts.append((prompt, samples + ([scoring] if scoring else [])))
            for n in range(params.n):
                sample = samples[n] if samples else None
                writer = CompletionWriter(
                    len(prepared.writers), sample, echo, tokenizer.token_bytes
                )
                prepared.writers.append(writer)
        call = object()  # The scheduler then knows that they hold up no one else.
        for request in prepared.requests:
            request.call = call
        return prepared

    def tokenize(self, data: bytes) -> Object:
        fields, tokenizer = _fields(data), self.processor.prompts.tokenizer("the server")
        self.model_named(fields.get("model"))
        if "messages" in fields:
            tokens = self._encode_chat(ChatRequest.parse(fields)).prompt.tolist()
        else:
            body = TokenizeRequest.parse(fields)
            tokens = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": self.max_model_len, "tokens": tokens}

    def detokenize(self, data: bytes) -> Object:
        body, prompts = DetokenizeRequest.parse(_fields(data)), self.processor.prompts
        self.model_named(body.model)
        tokenizer = prompts.tokenizer("the server")
        return {"prompt": tokenizer.decode(prompts.plain(body.tokens)) if body.tokens else ""}

    def model_named(self, name: Any) -> str:
        if name not in (None, "", *self.names):
            message = f"model={name!r:.80} is not served here; use {self.names[0]!r}"
            raise Refusal(404, message, "model_not_found")
        return name or self.names[0]

    def _encode_chat(self, body: ChatRequest) -> Item:
        if (name := (body.chat_template_kwargs or {}).get("chat_template")) is not None:
            raise unsupported("chat_template", name, "the server's flags choose the template")
        if (
            body.tools
            and body.tool_choice != "none"
            and not self.processor.prompts.template_reads("tools")
        ):
            raise ValueError("this model's chat template takes no tools; leave them out")
        return self.encoder.encode_chat(body)

    def _prepare(self, kind: str, body: Body, num_prompts: int) -> PreparedRequest:
        if num_prompts * (body.n or 1) > MAX_SEQUENCES:
            raise ValueError(
                f"n={body.n or 1:,} answers to {num_prompts:,} prompts are more than the "
                f"{MAX_SEQUENCES:,} that a request may have; send several"
            )
        name = f"{kind}-{secrets.token_hex(12)}"
        return PreparedRequest(id=name, model=self.model_named(body.model), body=body)


def _fields(data: bytes) -> Object:
    try:
        fields = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ValueError(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"the body is {fields!r:.60}, and must be a JSON object")
    return fields


def _params(fields: Object) -> SamplingParams:
    params = SamplingParams(**fields)
    if (params.logprobs or 0) > MAX_LOGPROBS:
        raise ValueError(
            f"{params.logprobs:,} top log-probabilities; ask for {MAX_LOGPROBS} or fewer"
        )
    stop = params.stop or ()
    if len(stop) > MAX_STOP_STRINGS or any(len(text) > MAX_STOP_LENGTH for text in stop):
        raise ValueError(
            f"stop={stop!r:.60} is too much; give up to {MAX_STOP_STRINGS} strings of up to "
            f"{MAX_STOP_LENGTH:,} characters"
        )
    return params
