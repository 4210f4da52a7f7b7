"""Valid bodies, schemas and batch lines, changed at random. Each is answered or refused."""

import copy
import itertools
import json
import random
import resource
import time

import pytest

pytest.importorskip("fastapi")  # A machine that runs only the GPU tests may lack it.

from serving import CHAT, CHAT_URL, HI, URL, Served, wait_until
from support import greedy, read_lines, write_lines

import lcattn
from lcattn.protocol.requests import ChatRequest, CompletionRequest

ODD = [0, -1, 1, 0.5, 1e-45, 1e-320, 3e38, 1e300, 2**31 - 1, 2**31, 2**64, 10**400, True, "", "\0"]
ODD += [[], {}, [[]], [None], [2**40], {"1": 1e38}, {"type": {}}, [{}], [{"function": []}]]
ODD += ["9" * 5000, None, "#", "(a*)*b{999}", "<|end|>", "é", {"$ref": "#"}]

SCHEMA = {
    "$defs": {"n": {"anyOf": [{"type": "integer", "minimum": 0, "multipleOf": 3}, {"const": "é"}]}},
    "type": "object",
    "properties": {
        "a": {"type": "array", "items": {"$ref": "#/$defs/n"}, "minItems": 1, "maxItems": 3},
        "b": {"type": "string", "pattern": "^a+$", "maxLength": 9},
        "c": {"allOf": [{"enum": [1, None]}, {"type": ["null", "number"]}]},
    },
    "required": ["a"],
    "additionalProperties": False,
}
NAMED = {"type": "function", "function": {"name": "f"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": [3]}'}}
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "hm"},
    {"role": "tool", "tool_call_id": "1", "content": "ok"},
]
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
BODIES = [
    {"prompt": ["a", "b"], "echo": True, "logprobs": 2, "stop": ["c"], "n": 2, "seed": 1},
    {"prompt": [1, 2], "logit_bias": {"3": 1}, "stop_token_ids": [4], "min_tokens": 1, "user": "a"},
    {"prompt": "a", "stream": True, "stream_options": {"include_usage": True}, "top_p": 0.5},
    {"prompt": "a", "json_schema": SCHEMA},
    {"prompt": "a", "structured_outputs": {"regex": "[a-c]{1,3}"}, "cache_salt": "a"},
    {"prompt": "a", "structured_outputs": {"choice": ["a", "b"]}, "skip_special_tokens": False},
    {"messages": HISTORY, "tools": TOOLS, "tool_choice": NAMED, "parallel_tool_calls": False},
    {"messages": HI, "tools": TOOLS, "tool_choice": ALLOWED, "logprobs": True, "top_logprobs": 1},
    {"messages": HISTORY, "continue_final_message": True, "chat_template_kwargs": {"opening": "a"}},
    {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
LINES = [
    {"prompt": "a", "json_schema": SCHEMA, "metadata": {"a": 1}},
    {"messages": HISTORY, "tools": TOOLS, "n": 2, "logprobs": 1, "stop": "a"},
    *({"custom_id": "", "url": URL if "prompt" in x else CHAT_URL, "body": x} for x in BODIES),
]
COUNTS = [150, pytest.param(20_000, marks=[pytest.mark.slow, pytest.mark.exhaustive])]


def places(value):
    """Each container inside `value`, with one of its keys."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(valid, rng):
    value, spare = json.loads(json.dumps(valid)), list(places(rng.choice(BODIES)))
    for _ in range(rng.choice([1, 1, 2, 3])):
        container, key = rng.choice(list(places(value)) or [(value, "prompt")])
        source, other = rng.choice(spare)
        match rng.randrange(8):
            case 0 if value:
                del container[key]
            case 1:
                container[key] = copy.deepcopy(source[other])
            case 2 if isinstance(container, dict):
                container[str(other)] = copy.deepcopy(source[other])
            case 3 if value:
                container[key] = json.loads(json.dumps([container[key]] * rng.choice([1, 2, 30])))
            case _:
                container[key] = copy.deepcopy(rng.choice(ODD))
    return value


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@pytest.fixture(scope="module")
def served(byte_model):
    with Served(byte_model).running() as served:
        wait_until(lambda: served.engine.replicas)
        yield served


@pytest.mark.parametrize(
    "share", [0.05, pytest.param(1, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_no_value_of_any_field_is_a_fault_of_the_server(served, share):
    rng = random.Random(0)
    for url, kind, least in (
        (URL, CompletionRequest, {"prompt": "a"}),
        (CHAT_URL, ChatRequest, CHAT),
    ):
        for name, value in itertools.product(kind.model_fields, ODD):
            if rng.random() < share:
                body = least | {"max_tokens": 2, "temperature": 1, "top_k": 2, name: value}
                response = served.http.post(url, json=body)
                assert response.status_code in (200, 400, 404), (name, value, response.text)


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("count", COUNTS)
def test_a_changed_body_gets_an_answer_or_a_400(served, count):
    rng, statuses, before = random.Random(count), [], peak_gib()
    for _ in range(count):
        body = mutated(valid := rng.choice(BODIES), rng) | {"max_tokens": 2}
        started = time.monotonic()
        response = served.http.post(URL if "prompt" in valid else CHAT_URL, json=body)
        assert response.status_code in (200, 400) and "server_error" not in response.text, body
        assert time.monotonic() - started < 30, body
        statuses.append(response.status_code)
    assert 0.1 < statuses.count(200) / count < 0.9 and peak_gib() - before < 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("count", COUNTS)
def test_a_changed_line_gets_one_record(byte_model, tmp_path, count):
    rng, before = random.Random(count), peak_gib()
    valid = [rng.choice(LINES) for _ in range(count)]
    lines = [
        mutated(x | {"custom_id": str(n)} if "url" in x else x, rng) for n, x in enumerate(valid)
    ]
    source, output = write_lines(tmp_path / "in", lines), tmp_path / "out"
    summary = lcattn.run_batch(source, output, byte_model, greedy(2), backend="xla", progress=False)
    assert summary.answered + summary.failed == len(read_lines(output)) == count
    assert 0.1 < summary.answered / count < 0.9 and peak_gib() - before < 2
