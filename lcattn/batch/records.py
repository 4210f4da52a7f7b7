"""The lines of a job's output, in the style of the line that each answers."""

import hashlib
import json
import time
from typing import Any

from lcattn.batch.index import Entry
from lcattn.batch.items import CHAT, PLAIN
from lcattn.generation.params import Result

FORMAT_VERSION = 1

type Record = dict[str, Any]


def answer(entry: Entry, result: Result, model: str, settings: dict[str, Any]) -> Record:
    own = {"lcattn": {"version": FORMAT_VERSION, "request": entry.digest, "settings": settings}}
    counts = {"prompt_tokens": result.prompt_tokens, "completion_tokens": len(result.token_ids)}
    if entry.style == PLAIN:
        fields = {"id": entry.id, "line": entry.line} | vars(result) | counts
        return fields | {"error": None} | own
    choice: Record = {"text": result.text}
    if entry.style == CHAT:
        choice = {"message": {"role": "assistant", "content": result.text}}
    body = {
        "id": f"{'chatcmpl' if entry.style == CHAT else 'cmpl'}-{_name(entry)}",
        "object": "chat.completion" if entry.style == CHAT else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {"index": 0, **choice, "logprobs": None, "finish_reason": result.finish_reason}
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
