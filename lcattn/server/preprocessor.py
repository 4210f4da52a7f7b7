"""Checks a request's body against the server's limits, and makes the engine's requests for it."""

import dataclasses
import hashlib
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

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
MAX_TOKEN_IDS = 4096  # in `stop_token_ids`, and in `logit_bias`
MAX_REPLY_TOKENS = 2**25
MAX_REPLY_ENTRIES = 2**22
"""Of echoed tokens and log-probabilities. A million tokens can be scored with `logprobs: 3`."""


class Sender(NamedTuple):
    """Who a request is from, as far as its connection says."""

    key: str | None
    address: str | None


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
    def is_bulky(self) -> bool:
        return bool(self.body.logprobs is not None or getattr(self.body, "echo", False))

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
    shares_across_users: bool = False

    def chat(self, data: bytes, sender: Sender) -> PreparedRequest:
        body, processor = ChatRequest.parse(_fields(data)), self.processor
        prepared = self._prepare("chatcmpl", body, 1)
        item = self._encode_chat(body)
        room = max(self.max_model_len - len(item.prompt), 1)
        params = self._params(item.sampling)
        if params.max_tokens is None:
            most = min(self.chat_max_tokens or room, room, _longest_answer(params, params.n, 0))
            params = dataclasses.replace(
                params, max_tokens=max(most, min(params.min_tokens, room), 1)
            )
        _check_reply(params, params.n, 0, min(params.max_tokens or 0, room))
        samples = processor.to_generate(
            item.prompt,
            params,
            is_chat=item.is_chat,
            namespace=self._namespace(body, sender),
            grammar=item.grammar(processor, params),
            shown=item.reading.markers,
        )
        prepared.prompts.append((item.prompt, samples))
        for n, sample in enumerate(samples):
            writer = ChatWriter(n, sample, item.reading, prepared.id, processor.prompts.token_bytes)
            prepared.writers.append(writer)
        return _as_one_call(prepared, sender)

    def completion(self, data: bytes, sender: Sender) -> PreparedRequest:
        body, processor = CompletionRequest.parse(_fields(data)), self.processor
        prepared, fields = self._prepare("cmpl", body, len(body.prompts())), body.sampling()
        if only_echoes := body.echo and fields.get("max_tokens") == 0:
            del fields["max_tokens"]
        params, tokenizer = self._params(fields), processor.prompts.tokenizer("the server")
        prompts, namespace = (
            list(map(processor.prompts.plain, body.prompts())),
            self._namespace(body, sender),
        )
        processor.check_prompt(max(prompts, key=len))
        max_tokens = 0 if only_echoes else params.max_tokens or processor.defaults.max_tokens
        echoed = params.n * sum(map(len, prompts)) * body.echo
        _check_reply(params, params.n * len(prompts), echoed, min(max_tokens, self.max_model_len))
        for given, prompt in zip(body.prompts(), prompts, strict=True):
            echo, scoring = None, None
            if body.echo:
                if params.logprobs is not None:
                    scoring = processor.to_score(prompt, num_top=params.logprobs)
                echo = Echo(
                    given if isinstance(given, str) else tokenizer.decode(prompt), prompt, scoring
                )
            samples = (
                [] if only_echoes else processor.to_generate(prompt, params, namespace=namespace)
            )
            prepared.prompts.append((prompt, samples + ([scoring] if scoring else [])))
            for n in range(params.n):
                sample = samples[n] if samples else None
                writer = CompletionWriter(
                    len(prepared.writers), sample, echo, tokenizer.token_bytes
                )
                prepared.writers.append(writer)
        return _as_one_call(prepared, sender)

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

    def _params(self, fields: Object) -> SamplingParams:
        for name in ("stop_token_ids", "logit_bias"):
            if isinstance(ids := fields.get(name), list | dict) and len(ids) > MAX_TOKEN_IDS:
                raise ValueError(f"{name} has {len(ids):,} ids; give {MAX_TOKEN_IDS:,} or fewer")
        return _checked({"temperature": self.processor.openai_temperature} | fields)

    def _namespace(self, body: Body, sender: Sender) -> bytes:
        """A hit tells a client what another has sent, by `cached_tokens` or by its time."""
        user = None if self.shares_across_users else body.user
        return hashlib.sha256(pydantic_core.to_json([sender.key, body.cache_salt, user])).digest()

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


def _as_one_call(prepared: PreparedRequest, sender: Sender) -> PreparedRequest:
    call, user = object(), hashlib.sha256(pydantic_core.to_json(prepared.body.user)).digest()
    for request in prepared.requests:
        request.call, request.client = call, (sender, user)
    return prepared


def _longest_answer(params: SamplingParams, num_answers: int, num_echoed: int) -> int:
    """The most tokens that each answer may have. It is negative if the echoes are too long."""
    left = MAX_REPLY_ENTRIES // (1 + (params.logprobs or 0)) - num_echoed
    return (left if params.logprobs is not None or left < 0 else MAX_REPLY_TOKENS) // num_answers


def _check_reply(params: SamplingParams, num_answers: int, num_echoed: int, length: int) -> None:
    if length > _longest_answer(params, num_answers, num_echoed):
        raise ValueError(
            f"the reply could have {num_answers * length + num_echoed:,} tokens, with "
            f"logprobs={params.logprobs}; a reply may have {MAX_REPLY_TOKENS:,} new tokens, and "
            f"{MAX_REPLY_ENTRIES:,} log-probabilities or echoed tokens, so lower n, max_tokens or "
            "logprobs"
        )


def _checked(fields: Object) -> SamplingParams:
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
