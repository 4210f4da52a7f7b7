"""No request harms another: not its process, its memory, its turn or its secrets."""

import json
import time
import tracemalloc

import pytest

pytest.importorskip("fastapi")  # A machine that runs only the GPU tests may lack it.

from concurrent.futures import ThreadPoolExecutor

from serving import CHAT, CHAT_URL, ENDLESS, URL, Served, wait_until
from support import chain_of_references, random_prompt

from lcattn.server.preprocessor import Sender


@pytest.fixture(scope="module")
def served(byte_model):
    with Served(byte_model).running() as served:
        wait_until(lambda: served.engine.replicas)
        yield served


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"json_schema": chain_of_references(3000)}, "nested too deeply"),
        (
            {"json_schema": {"properties": dict.fromkeys(map(str, range(2049)), True)}},
            "may have 2,048",
        ),
        ({"prompt": [*[1] * 5000, "a" * 100_000]}, "token ids"),
        ({"stop_token_ids": [1] * 49_152, "n": 1024}, "4,096 or fewer"),
        ({"stop_token_ids": [[]] * 200_000}, "must be an integer"),
        ({"prompt": "a" * 3000, "echo": True, "max_tokens": 0, "n": 256}, "maximum context length"),
        ({"prompt": "a" * 2000, "echo": True, "logprobs": 32, "n": 64}, "lower n"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_costly_body_is_refused_in_memory_that_follows_its_size(served, body, message):
    data = json.dumps({"prompt": "a", "max_tokens": 1} | body)
    served.http.post(URL, json={"prompt": "a", "max_tokens": 1, "regex": "a"})
    tracemalloc.start()
    response = served.http.post(URL, content=data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert response.status_code == 400 and message in response.json()["error"]["message"]
    assert peak < 2**22 + 40 * len(data)


def test_the_samples_of_a_request_share_its_stop_tokens(served):
    body = {"prompt": "a", "n": 1024, "max_tokens": 1, "stop_token_ids": list(range(260))}
    preprocessor = served.server.preprocessor
    requests = preprocessor.completion(json.dumps(body).encode(), Sender(None, None)).requests
    assert len({id(x.stop_ids) for x in requests}) == 1
    assert len({id(x.sampling.stop_token_ids) for x in requests}) == 1


def test_a_schema_of_a_thousand_optional_properties_is_answered(served):
    fields = {f"p{n}": {"type": "null"} for n in range(1000)}
    schema = {"type": "object", "properties": fields, "additionalProperties": False}
    body = {"prompt": "a", "json_schema": schema, "max_tokens": 60, "logit_bias": {"125": -100}}
    (choice,) = served.http.post(URL, json=body | {"seed": 0}).json()["choices"]
    assert choice["text"].startswith('{"p')


def test_a_prompt_past_the_limit_has_the_error_that_agents_know(served):
    for url, body in ((URL, {"prompt": "a" * 2048}), (CHAT_URL, CHAT | {"max_tokens": 2048})):
        error = served.http.post(url, json=body).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length" in error["message"]


def test_pages_are_shared_only_under_one_key_salt_and_user(served, monkeypatch):
    def cached(key=None, **fields):
        body = {"prompt": random_prompt(300, 9), "max_tokens": 1} | fields
        headers = key and {"Authorization": f"Bearer {key}"}
        usage = served.http.post(URL, json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    for sender in ({}, {"key": "other-key"}, {"cache_salt": "a"}, {"user": "a"}):
        assert [cached(**sender), cached(**sender)] == [0, 256]
    monkeypatch.setitem(vars(served.server.preprocessor), "shares_across_users", True)
    assert (cached(user="b"), cached(user="b", cache_salt="b")) == (256, 0)


@pytest.mark.slow
@pytest.mark.parametrize("user", ["another", None])
def test_a_small_request_passes_one_that_takes_every_slot(served, monkeypatch, user):
    engine, steps = served.engine, []
    step = engine.step

    def counted():
        scheduler = engine.replicas[0].scheduler
        if any(len(x.prompt) == 2 for x in (*scheduler.waiting, *scheduler.running)):
            steps.append(None)
        return step()

    monkeypatch.setattr(engine, "step", counted)
    with served.http.stream("POST", URL, json=ENDLESS | {"n": 1024, "stream": True}):
        wait_until(lambda: served.metric("num_requests_running") == engine.memory.max_running)
        body = {"prompt": "ab", "max_tokens": 2, "ignore_eos": True, "user": user}
        assert served.http.post(URL, json=body).json()["usage"]["completion_tokens"] == 2
        assert 2 <= len(steps) <= 10 and served.metric("num_requests_waiting") > 900
    wait_until(lambda: served.metric("num_requests_running") == 0)


@pytest.mark.slow
def test_writing_a_large_reply_holds_nobody_up(served):
    body = {"prompt": "a" * 2000, "echo": True, "logprobs": 32, "n": 32, "max_tokens": 0}
    served.http.post(URL, json=body | {"n": 1})
    waits = []
    with ThreadPoolExecutor() as pool:
        large = pool.submit(served.http.post, URL, json=body)
        while not large.done():
            started = time.monotonic()
            served.http.get("/health")
            waits.append(time.monotonic() - started)
    assert len(large.result().json()["choices"]) == 32 and max(waits) < 1.5
