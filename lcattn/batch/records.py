"""The lines of a job's output, in the style of the line that each answers."""

import codecs
import hashlib
import json
import time
from collections.abc import Callable
from typing import Any

from lcattn.batch.index import Entry
from lcattn.batch.items import CHAT, PLAIN
from lcattn.engine.params import Result

FORMAT_VERSION = 1

type Record = dict[str, Any]


type TokenBytes = Callable[[int], bytes]


def answer(
    entry: Entry, result: Result, model: str, settings: dict[str, Any], token_bytes: TokenBytes
) -> Record:
    own = {"lcattn": {"version": FORMAT_VERSION, "request": entry.digest, "settings": settings}}
    generated = sum(len(sample.token_ids) for sample in result.samples)
    counts = {"prompt_tokens": result.prompt_tokens, "completion_tokens": generated}
    if entry.style == PLAIN:
        return (
            {"id": entry.id, "line": entry.line} | _plain(result) | counts | {"error": None} | own
        )
    make_choice = _chat_choice if entry.style == CHAT else _completion_choice
    body = {
        "id": f"{'chatcmpl' if entry.style == CHAT else 'cmpl'}-{_name(entry)}",
        "object": "chat.completion" if entry.style == CHAT else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {"index": n, **make_choice(sample, token_bytes), "finish_reason": sample.finish_reason}
            for n, sample in enumerate(result.samples)
        ],
        "usage": {
            **counts,
            "total_tokens": sum(counts.values()),
            "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
        },
    }
    return _openai(entry, 200, body, None) | own


def failure(entry: Entry, style: str) -> Record:
    """`style` stands in where the line was too broken to show its own."""
    message = f"line {entry.line}: {entry.error}"
    own = {"lcattn": {"version": FORMAT_VERSION}}
    if (entry.style or style) == PLAIN:
        fields = {"id": entry.id, "line": entry.line, "text": None, "finish_reason": "error"}
        counts = dict.fromkeys(["prompt_tokens", "cached_tokens", "completion_tokens"], 0)
        return fields | counts | {"error": message} | own
    error = {"code": "invalid_request_error", "message": message, "line": entry.line}
    body = {"error": {"message": message, "type": error["code"], "param": None, "code": None}}
    return _openai(entry, 400, body, error) | own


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


def _chat_choice(sample: Result, token_bytes: TokenBytes) -> Record:
    def describe(token: int, logprob: float) -> Record:
        data = token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    logprobs = None
    if sample.logprobs is not None and sample.top_logprobs is not None:
        steps = zip(sample.token_ids, sample.logprobs, sample.top_logprobs, strict=True)
        content = [
            describe(token, own) | {"top_logprobs": [describe(*other) for other in top.items()]}
            for token, own, top in steps
        ]
        logprobs = {"content": content, "refusal": None}
    return {"message": {"role": "assistant", "content": sample.text}, "logprobs": logprobs}


def _completion_choice(sample: Result, token_bytes: TokenBytes) -> Record:
    def name(token: int) -> str:
        """Parts of characters get names of their own, since the names are keys."""
        data = token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    if sample.logprobs is None or sample.top_logprobs is None:
        return {"text": sample.text, "logprobs": None}
    offsets, length = [], 0
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for token in sample.token_ids:
        offsets.append(length)
        length += len(decoder.decode(token_bytes(token)))
    steps = zip(sample.token_ids, sample.logprobs, sample.top_logprobs, strict=True)
    logprobs = {
        "tokens": list(map(name, sample.token_ids)),
        "token_logprobs": sample.logprobs,
        "top_logprobs": [
            {name(other): value for other, value in (top | {token: own}).items()}
            for token, own, top in steps
        ],
        "text_offset": offsets,
    }
    return {"text": sample.text, "logprobs": logprobs}


def _openai(entry: Entry, status: int, body: Record, error: Record | None) -> Record:
    return {
        "id": f"batch_req_{_name(entry)}",
        "custom_id": entry.id,
        "response": {"status_code": status, "request_id": f"req_{_name(entry)}", "body": body},
        "error": error,
    }


def _name(entry: Entry) -> str:
    return hashlib.sha256(json.dumps([entry.id, entry.line, entry.digest]).encode()).hexdigest()[
        :24
    ]
