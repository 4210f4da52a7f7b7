"""The lines of a job's output, in the style of the line that each answers."""

import hashlib
import json
from typing import Any

from lcattn.batch.index import Entry
from lcattn.batch.items import CHAT, PLAIN
from lcattn.engine.params import Result
from lcattn.protocol import responses

FORMAT_VERSION = 1

FIELDS = (
    *("id", "line", "text", "token_ids", "finish_reason", "logprobs", "top_logprobs", "samples"),
    *("prompt_tokens", "cached_tokens", "completion_tokens", "pattern", "backend", "density"),
    *("estimated_recall", "custom_id", "response", "error", "lcattn"),
)
"""Every name that a record can have of its own."""

type Record = dict[str, Any]


def answer(
    entry: Entry, result: Result, model: str, job: Record, token_bytes: responses.TokenBytes
) -> Record:
    """`job` is what a rerun must know: the settings, and when the job started."""
    rest = entry.kept | {"lcattn": {"version": FORMAT_VERSION, "request": entry.digest, **job}}
    if result.estimated_recall is not None:
        rest = {"estimated_recall": result.estimated_recall} | rest
    if entry.style == PLAIN:
        generated = sum(len(sample.token_ids) for sample in result.samples)
        end = {"completion_tokens": generated, "error": None}
        return {"id": entry.id, "line": entry.line} | _plain(result) | end | rest
    kind = responses.ChatCompletion if entry.style == CHAT else responses.Completion
    body = kind.of(result, _name(entry), model, token_bytes)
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


def _plain(result: Result) -> Record:
    """Log-probabilities and samples are there only if the line asked for them."""

    def of_sample(sample: Result) -> Record:
        names = ["text", "token_ids", "finish_reason"]
        if sample.logprobs is not None:
            names += ["logprobs", "top_logprobs"]
        return {name: getattr(sample, name) for name in names}

    names = ("prompt_tokens", "cached_tokens", "pattern", "backend", "density")
    record = of_sample(result) | {name: getattr(result, name) for name in names}
    if len(result.samples) > 1:
        record["samples"] = list(map(of_sample, result.samples))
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
