"""The lines of a job's output, in the style of the line that each answers."""

import hashlib
import json
from typing import Any

import numpy as np

from lcattn.batch.index import Entry
from lcattn.batch.items import CHAT, COMPLETION, PLAIN
from lcattn.engine.frontend.params import Result, Sampling
from lcattn.protocol import responses
from lcattn.protocol.answers import Reading
from lcattn.protocol.logprobs import TokenBytes

FORMAT_VERSION = 2
"""An answer of version 2 always has `started`. One of version 1 that has it is the same."""

_DRAFTS = ("draft_tokens", "accepted_tokens")
FIELDS = (
    *("id", "line", "text", "token_ids", "finish_reason", "logprobs", "top_logprobs", "samples"),
    *("prompt_tokens", "cached_tokens", "completion_tokens", "pattern", "backend", "density"),
    *(
        "estimated_recall",
        *_DRAFTS,
        "reasoning_content",
        "tool_calls",
        "custom_id",
        "response",
        "error",
        "lcattn",
    ),
)
"""Every name that a record can have of its own."""

type Record = dict[str, Any]


def answer(
    entry: Entry, result: Result, model: str, job: Record, token_bytes: TokenBytes
) -> Record:
    """`job` is what a rerun must know: the settings, and when the job started."""
    rest = entry.kept | {"lcattn": {"version": FORMAT_VERSION, "request": entry.digest, **job}}
    if result.estimated_recall is not None:
        rest = {"estimated_recall": result.estimated_recall} | rest
    if any(sample.draft_tokens for sample in result.samples):
        rest = {name: sum(getattr(x, name) for x in result.samples) for name in _DRAFTS} | rest
    if entry.style == PLAIN:
        generated = sum(len(sample.token_ids) for sample in result.samples)
        end = {"completion_tokens": generated, "error": None}
        return {"id": entry.id, "line": entry.line} | _plain(entry, result) | end | rest
    name, samples = _name(entry), enumerate(result.samples)
    common: Record = {"model": model, "usage": responses.Usage.of(result)}
    if entry.style == CHAT:
        reading = Reading(**entry.reading)
        common |= {"id": f"chatcmpl-{name}", "object": "chat.completion"}
        common["choices"] = [responses.chat_choice(*x, reading, name, token_bytes) for x in samples]
    else:
        common |= {"id": f"cmpl-{name}", "object": "text_completion"}
        common["choices"] = [responses.completion_choice(*x, token_bytes) for x in samples]
    body = responses.Response(**common)
    return _openai(entry, 200, body.model_dump(), None) | rest


def failure(entry: Entry, style: str) -> Record:
    """`style` stands in where the line was too broken to show its own."""
    message = f"line {entry.line}: {entry.error}"
    rest = entry.kept | {"lcattn": {"version": FORMAT_VERSION}}
    if (entry.style or style) == PLAIN:
        fields = {"id": entry.id, "line": entry.line, "text": None, "finish_reason": "error"}
        counts = dict.fromkeys(["prompt_tokens", "cached_tokens", "completion_tokens"], 0)
        return fields | counts | {"error": message} | rest
    body = responses.ErrorResponse(error=responses.Error(message=message))
    error = {"code": body.error.type, "message": message, "line": entry.line}
    return _openai(entry, 400, body.model_dump(), error) | rest


def id_of(record: Record) -> Any:
    return record["custom_id"] if "custom_id" in record else record.get("id")


def _plain(entry: Entry, result: Result) -> Record:
    """Log-probabilities, samples, reasoning and tool calls are there only if there are some."""
    reading = Reading(**entry.reading)

    def of_sample(index: int, sample: Result) -> Record:
        names = ["text", "token_ids", "finish_reason"]
        if sample.logprobs is not None:
            names += ["logprobs", "top_logprobs"]
        record = {name: getattr(sample, name) for name in names}
        if sample.text is None:
            return record
        parts = reading.split(sample.text)
        message = responses.Message.of(parts, f"{_name(entry)} {index}").model_dump()
        record |= {x: message[x] for x in ("reasoning_content", "tool_calls") if x in message}
        reason = responses.finish_reason(sample.finish_reason, parts)
        return record | {"text": parts.content, "finish_reason": reason}

    names = ("prompt_tokens", "cached_tokens", "pattern", "backend", "density")
    record = of_sample(0, result) | {name: getattr(result, name) for name in names}
    if len(result.samples) > 1:
        record["samples"] = [of_sample(*sample) for sample in enumerate(result.samples)]
    return record


def _openai(entry: Entry, status: int, body: Record, error: Record | None) -> Record:
    return {
        "id": f"batch_req_{_name(entry)}",
        "custom_id": entry.id,
        "response": {"status_code": status, "request_id": f"req_{_name(entry)}", "body": body},
        "error": error,
    }


def _name(entry: Entry) -> str:
    content = json.dumps([entry.id, entry.line, entry.digest])
    return hashlib.sha256(content.encode()).hexdigest()[:24]


_ALWAYS_HASHED = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "seed",
    "stop",
)


def digest(style: Any, sampling: dict[str, Any], prompt: np.ndarray, defaults: Sampling) -> str:
    """By this a rerun knows that a line still asks for what was answered.

    Other fields count only where they are set, so that a new one changes no stored hash.
    """
    fields = {
        name: value
        for name, value in sampling.items()
        if name in _ALWAYS_HASHED or value != getattr(defaults, name, None)
    }
    if style == COMPLETION and fields.get("logprobs") == 0:
        del fields["logprobs"]  # Version 1 took this as off.
    content = json.dumps([style, fields], sort_keys=True).encode()
    return hashlib.sha256(content + prompt.astype("<i4").tobytes()).hexdigest()[:16]
