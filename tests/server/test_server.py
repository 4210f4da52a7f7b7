"""The server, through the `openai` client on loopback. Its answers are held to `LLM`'s."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("fastapi")  # A machine that runs only the GPU tests may lack it.

import functools

import openai
import pydantic
from serving import CHAT, CHAT_URL, ENDLESS, HI, KEY, URL, Served, wait_until
from support import greedy, load, needs_devices, random_prompt, shared_llm

import lcattn
from lcattn.engine.engine import Engine
from lcattn.server import replies

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on /v1/completions


@pytest.fixture(scope="module")
def served(byte_model):
    with Served(byte_model).running() as served:
        wait_until(lambda: served.engine.replicas)
        yield served


@pytest.fixture
def llm(byte_model):
    return shared_llm(byte_model)


def streamed_chat(client, **fields):
    with client.chat.completions.stream(stream_options={"include_usage": True}, **fields) as stream:
        list(stream)
        return stream.current_completion_snapshot


def test_chat_whole_and_streamed_equals_the_llm(served, llm):
    fields = {"n": 2, "seed": 5, "temperature": 0.8, "max_tokens": 40}
    (free,) = llm.chat(HI, lcattn.SamplingParams(**fields))
    fields["stop"] = free.text[20:22]
    (want,) = llm.chat(HI, lcattn.SamplingParams(**fields, logprobs=2))
    assert len(want.text) < len(free.text)
    fields |= CHAT | {"logprobs": True, "top_logprobs": 2}
    for got in (
        served.client.chat.completions.create(**fields),
        streamed_chat(served.client, **fields),
    ):
        for choice, sample in zip(got.choices, want.samples, strict=True):
            assert (choice.message.content, choice.finish_reason) == (
                sample.text,
                sample.finish_reason,
            )
            steps = choice.logprobs.content
            shown = [
                x for x, token in zip(sample.logprobs, sample.token_ids, strict=True) if token < 256
            ]
            np.testing.assert_allclose([x.logprob for x in steps], shown[: len(steps)], atol=1e-4)
            written = bytes(byte for x in steps for byte in x.bytes).decode(errors="replace")
            assert written in (sample.text, sample.text + "\ufffd")  # A cut character ends it.
            assert choice.message.role == "assistant" and len(steps[0].top_logprobs) == 2
        assert got.usage.prompt_tokens == want.prompt_tokens
        assert got.usage.completion_tokens == sum(len(x.token_ids) for x in want.samples)


def test_echo_scores_each_prompt_whole_and_streamed(served, llm):
    prompts = [random_prompt(300, 1), [7], random_prompt(5, 2)]
    fields = {"model": "org/tiny", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    whole = served.client.completions.create(**fields, max_tokens=3)
    events = [
        x.choices[0] for x in served.client.completions.create(**fields, max_tokens=3, stream=True)
    ]
    alone = served.client.completions.create(**fields, max_tokens=0)
    assert alone.usage.total_tokens == 306 and whole.usage.completion_tokens == 9
    for n, prompt in enumerate(prompts):
        (want,), got = llm.generate(prompt, greedy(3)), whole.choices[n]
        assert got.text == llm.tokenizer.decode(prompt) + want.text
        first, *scores = got.logprobs.token_logprobs
        np.testing.assert_allclose(scores, llm.score(prompt + want.token_ids), atol=1e-4)
        assert first is None and got.logprobs.text_offset[: len(prompt)] == list(range(len(prompt)))
        parts = [x for x in events if x.index == n]
        assert "".join(x.text for x in parts) == got.text
        assert [at for x in parts for at in x.logprobs.text_offset] == got.logprobs.text_offset
        assert alone.choices[n].logprobs.tokens == got.logprobs.tokens[:-3]
    (likeliest,) = llm.generate(prompts[0][:280], greedy(1, logprobs=0))
    top = whole.choices[0].logprobs.top_logprobs[280]
    assert max(top.values()) == pytest.approx(likeliest.logprobs[0], abs=1e-4)


def test_a_second_question_reports_its_cached_tokens(served):
    ask = served.client.completions.create
    usages = [
        ask(model="tiny", prompt=[*random_prompt(600, 3), n], max_tokens=1).usage for n in (1, 2)
    ]
    assert [x.prompt_tokens_details.cached_tokens for x in usages] == [0, 512]


class Mood(pydantic.BaseModel):
    is_glad: bool


def test_the_clients_own_schemas_and_tools(served):
    client, fields = (
        served.client,
        CHAT | {"temperature": 0, "logit_bias": {"60": -100, "104": -200}},
    )  # not <think>
    message = client.chat.completions.parse(**fields, response_format=Mood).choices[0].message
    assert isinstance(message.parsed, Mood)
    fields["tools"] = [
        openai.pydantic_function_tool(Mood),
        openai.pydantic_function_tool(Mood, name="g"),
    ]
    fields["tool_choice"] = {"type": "function", "function": {"name": "Mood"}}
    (whole,), (streamed,) = (
        client.chat.completions.parse(**fields).choices,
        streamed_chat(client, **fields).choices,
    )
    (call,), (same,) = whole.message.tool_calls, streamed.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Mood) and call.id != same.id
    assert (call.function.name, call.function.arguments) == ("Mood", same.function.arguments)
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    reply = {"role": "tool", "tool_call_id": call.id, "content": "ok"}
    again = client.chat.completions.create(**fields | {"messages": [*HI, whole.message, reply]})
    assert again.choices[0].message.tool_calls


def test_reasoning_has_its_own_field(served):
    fields = CHAT | {"max_tokens": 3, "logit_bias": {"97": 100}}
    fields["extra_body"] = {"chat_template_kwargs": {"opening": "<think>\n"}}
    for got in (
        served.client.chat.completions.create(**fields),
        streamed_chat(served.client, **fields),
    ):
        assert (got.choices[0].message.reasoning_content, got.choices[0].message.content) == (
            "aaa",
            "",
        )


@pytest.mark.parametrize("streams", [False, True])
def test_chat_logprobs_are_those_of_the_content(served, streams):
    fields = CHAT | {"logprobs": True, "stop": "ST", "seed": 0}
    fields["extra_body"] = {"regex": "héSTOP", "logit_bias": {"104": 100}}
    ask = (
        functools.partial(streamed_chat, served.client)
        if streams
        else served.client.chat.completions.create
    )
    (choice,) = ask(**fields).choices
    assert choice.message.content == "hé"
    assert bytes(byte for x in choice.logprobs.content for byte in x.bytes) == "hé".encode()
    thinking = {"chat_template_kwargs": {"opening": "<think>"}, "logit_bias": {"97": 100}}
    (choice,) = ask(**CHAT, logprobs=True, max_tokens=3, extra_body=thinking).choices
    assert choice.message.reasoning_content == "aaa"
    assert not (choice.logprobs and choice.logprobs.content)


def test_bodies_with_no_temperature_are_sampled(served, llm):
    fields = {"n": 3, "top_p": 0.9, "seed": 0, "max_tokens": 8}
    (want,) = llm.generate("Hi", lcattn.SamplingParams(temperature=1, **fields))
    got = served.client.completions.create(model="tiny", prompt="Hi", **fields).choices
    assert [x.text for x in got] == [x.text for x in want.samples] and got[0].text != got[1].text


def test_the_fields_that_vllms_clients_send(served, llm):
    def ask(url=URL, **fields):
        least = {"prompt": "a"} if url == URL else CHAT
        return served.http.post(url, json=least | {"max_tokens": 9, "seed": 0} | fields).json()

    assert ask(min_tokens=5, logit_bias={"257": 100})["usage"]["completion_tokens"] == 6
    assert ask(min_tokens=5, logit_bias={"97": 100}, stop="a")["usage"]["completion_tokens"] == 5
    assert ask(structured_outputs={"choice": ["yes", "é"]})["choices"][0]["text"] in ("yes", "é")
    assert ask(structured_outputs={"json": {"const": 7}})["choices"][0]["text"] == "7"
    for skips, want in ((True, ""), (False, "<s>" * 9)):
        assert ask(skip_special_tokens=skips, logit_bias={"256": 100})["choices"][0]["text"] == want
    (want,) = llm.chat(HI, greedy(9), continue_final_message=True)
    got = ask(CHAT_URL, continue_final_message=True, add_generation_prompt=False, temperature=0)
    assert got["choices"][0]["message"]["content"] == want.text
    assert want.prompt_tokens == len(llm.tokenizer.apply_chat_template(HI)) - 1

    options = {"include_usage": True, "continuous_usage_stats": True}
    events = served.client.completions.create(
        model="tiny",
        prompt="a",
        max_tokens=9,
        logit_bias={"97": 100},
        stream=True,
        stream_options=options,
    )
    counts = [event.usage.completion_tokens for event in events]
    assert counts == sorted(counts) and counts[-1] == 9 and len(counts) > 1


def tool(name, strict=False, **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


@pytest.mark.parametrize(
    "rule",
    [
        {"type": "array", "uniqueItems": True},
        {"propertyNames": {"maxLength": 3}},
        {"format": "path"},
    ],
    ids=str,
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(served, rule):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "g"}}]}
    body = CHAT | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    body |= {"logit_bias": {"125": 100, "60": -50}, "parallel_tool_calls": False, "temperature": 0}
    loose, strict = (
        served.http.post(CHAT_URL, json=body | {"tools": [tool("f"), tool("g", x, a=rule)]})
        for x in (False, True)
    )
    (call,) = loose.json()["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "g", "arguments": "{}"} and strict.status_code == 400


def test_the_small_routes(served, llm):
    assert [x.id for x in served.client.models.list()] == ["tiny", "org/tiny"]
    assert served.client.models.retrieve("org/tiny").max_model_len == 2048
    tokens = served.http.post("/tokenize", json={"prompt": "é<s>"}).json()["tokens"]
    assert tokens == [0xC3, 0xA9, 256]
    assert served.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "é<s>"}
    assert served.http.post("/tokenize", json=CHAT).json()[
        "tokens"
    ] == llm.tokenizer.apply_chat_template(HI)


@pytest.mark.parametrize(
    ("url", "body", "status", "message"),
    [
        (URL, b'{"prompt": ', 400, "not JSON"),
        (URL, b"[" * 100_000, 400, "not JSON"),
        (URL, b'{"prompt": "\\ud800"}', 400, "not JSON"),
        (URL, b"[1]", 400, "a JSON object"),
        (URL, b" " * (2**23 + 1), 413, "may have 8,388,608"),
        (URL, {"prompt": "a", "model": "gpt"}, 404, "use 'tiny'"),
        (URL, {"prompt": "a" * 2048}, 400, "limit of 2,048"),
        (URL, {"prompt": []}, 400, "is empty"),
        (URL, {"prompt": ["a", [999]]}, 400, "outside the vocabulary"),
        (URL, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens=0"),
        (URL, {"prompt": ["a", "b"], "n": 513}, 400, "the 1,024"),
        (URL, {"prompt": "a", "logprobs": 33}, 400, "32 or fewer"),
        (URL, {"prompt": "a", "stop": ["b"] * 65}, 400, "up to 64 strings"),
        (URL, {"prompt": "a", "regex": "(", "stream": True}, 400, "cannot be enforced"),
        (URL, {"prompt": "a", "prompt_file": "README.md"}, 400, "unknown field"),
        (CHAT_URL, CHAT | {"chat_template": "{{ 1 }}"}, 400, "unknown field"),
        (
            CHAT_URL,
            CHAT | {"chat_template_kwargs": {"chat_template": "default"}},
            400,
            "flags choose",
        ),
        (
            CHAT_URL,
            {"messages": [{"role": "user", "content": [{"image_url": "a.png"}]}]},
            400,
            "only text",
        ),
        (
            CHAT_URL,
            CHAT | {"tools": [{"function": {"name": "f", "parameters": 1}}]},
            400,
            "a JSON schema",
        ),
        ("/detokenize", {"tokens": [-1]}, 400, "outside the vocabulary"),
        ("/v1/embeddings", {}, 404, "no such route"),
        ("/v1/models", {}, 405, "no such route"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_refusal_is_an_openai_error(served, url, body, status, message):
    response = served.http.post(url, content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status and message in response.json()["error"]["message"]


def test_a_body_of_unstated_length_has_the_same_limit(served):
    assert served.http.post(URL, content=iter([b" " * 2**20] * 9)).status_code == 413


def test_the_key_guards_all_but_health_and_logs_hold_no_secrets(served, caplog):
    caplog.set_level("INFO", "lcattn.server")
    paths = [route.path for route in served.server.config.app.app.routes]
    assert len(paths) == 8
    for path in paths:
        for header in ("", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é".encode()):
            status = served.http.get(path, headers={"Authorization": header}).status_code
            assert (status == 401) == (path != "/health")
    for fields in ({}, {"top_p": "my diary"}):
        served.http.post(f"{URL}?key={KEY}", json={"prompt": "my diary", "max_tokens": 1} | fields)
    served.http.get(f"/{KEY}")
    wait_until(lambda: "other 404" in caplog.text)
    assert f"{URL} 200" in caplog.text and KEY not in caplog.text and "diary" not in caplog.text


def test_a_fault_of_ours_is_a_500_that_keeps_the_prompt_out_of_the_log(served, caplog, monkeypatch):
    monkeypatch.setattr(served.engine.processor.prompts, "plain", {}.__getitem__)
    response = served.http.post(URL, json={"prompt": "my diary"})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "KeyError" in caplog.text and "diary" not in caplog.text


@pytest.mark.parametrize("stream", [True, False])
def test_a_closed_connection_frees_its_pages(served, stream):
    body, before = (
        json.dumps(ENDLESS | {"stream": stream}),
        served.metric("generation_tokens_total"),
    )
    head = f"POST {URL} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.create_connection(served.address) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: served.metric("num_requests_running") == 4)
        assert served.metric("kv_cache_usage_perc") > 0
    wait_until(lambda: served.metric("num_requests_running") == 0)
    assert served.metric("kv_cache_usage_perc") == 0
    assert served.metric("generation_tokens_total") - before < 4 * 2000


def test_a_full_server_says_so_at_once(served, monkeypatch):
    monkeypatch.setattr(served.server.config.app.open_requests, "limit", 1)
    wait_until(lambda: served.server.config.app.open_requests.used == 0)
    with served.http.stream("POST", URL, json=ENDLESS | {"stream": True}):
        with pytest.raises(openai.RateLimitError, match="limit of 1 open requests"):
            served.client.completions.create(model="tiny", prompt="a")
        assert served.http.get("/v1/models").status_code == 200
    wait_until(lambda: served.http.post("/tokenize", json={"prompt": "a"}).status_code == 200)


def test_requests_wait_for_the_model_and_a_stream_stays_alive_meanwhile(
    byte_model, llm, monkeypatch
):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.05)
    loaded, body = threading.Event(), {"prompt": "Hi", "max_tokens": 4, "temperature": 0}
    load = Engine.load_to_serve
    monkeypatch.setattr(Engine, "load_to_serve", lambda self: loaded.wait(60) and load(self))
    with (
        Served(byte_model).running() as served,
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(served.http.post, URL, json=body)
        with served.http.stream("POST", URL, json=body | {"stream": True}) as stream:
            lines = filter(None, stream.iter_lines())
            assert next(lines) == next(lines) == ": keep-alive"
            assert served.http.get("/health").status_code == 503 and not whole.done()
            loaded.set()
            assert list(lines)[-1] == "data: [DONE]"
        assert whole.result().json()["choices"][0]["text"] == llm.generate("Hi", greedy(4))[0].text
        assert served.http.get("/health").status_code == 200


def test_one_requests_failure_is_its_own_and_the_engines_is_everyones(byte_model):
    model = load(byte_model).model
    model.embed_tokens.weight[...] = model.embed_tokens.weight[...].at[0].set(np.nan)
    with Served(model).running() as served, ThreadPoolExecutor() as pool:
        create = served.client.completions.create
        with pytest.raises(openai.InternalServerError, match="not finite"):
            create(model="tiny", prompt=[0])
        with pytest.raises(openai.APIError, match="not finite"):
            list(create(model="tiny", prompt=[0], stream=True))
        assert create(model="tiny", prompt=[1], max_tokens=1).usage.total_tokens == 2

        waiting = pool.submit(served.http.post, URL, json=ENDLESS | {"logit_bias": {"0": -100}})
        wait_until(lambda: served.metric("num_requests_running") == 4)
        served.engine.replicas[0].runner.execute = None
        later = (waiting.result(), served.http.get("/health"), served.http.post(URL, json=ENDLESS))
        assert [x.status_code for x in later] == [503] * 3


@pytest.mark.slow
@needs_devices
def test_replicas_share_the_requests_and_a_document_finds_its_pages(byte_model):
    prompts = [random_prompt(600, n) for n in range(4)]
    want = [result.text for result in shared_llm(byte_model).generate(prompts, greedy(30))]
    with Served(byte_model, data_parallel=2, context_parallel=2).running() as served:

        def ask(prompt):
            options = {"model": "tiny", "max_tokens": 30, "temperature": 0}
            return served.client.completions.create(prompt=prompt, **options)

        assert [choice.text for choice in ask(prompts).choices] == want
        assert [ask(x).usage.prompt_tokens_details.cached_tokens for x in prompts] == [512] * 4
        assert all(replica.scheduler.cache.pools[0]._by_hash for replica in served.engine.replicas)
        wait_until(lambda: served.metric("kv_cache_usage_perc") == 0)
