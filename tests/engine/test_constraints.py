"""Answers that are held to a JSON schema or a regex."""

import json
import re

import numpy as np
import pytest

pytest.importorskip("llguidance")  # A machine that runs only the GPU tests may lack it.

import jsonschema
from support import greedy, read_lines, shared_llm, tokens, write_lines

import lcattn


def record(**fields):
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields} | closed


SCHEMAS = [
    record(
        name={"type": "string", "maxLength": 12},
        age={"type": "integer", "minimum": 0, "maximum": 120},
    ),
    record(mood={"enum": ["glad", "sad", "困"]}, sure={"type": "boolean"}),
    {
        "type": "array",
        "items": record(id={"type": "string", "pattern": "^[A-Z]{2}[0-9]$"}),
        "maxItems": 2,
    },
    {"$defs": {"n": {"anyOf": [{"type": "null"}, {"const": 1.5}]}}}
    | record(n={"$ref": "#/$defs/n"}),
]
DATE = r"(19|20)\d\d/[a-c]{1,3}é<s>"


def sampled(seed, **fields):
    return lcattn.SamplingParams(**{"max_tokens": 120, "temperature": 1, "seed": seed} | fields)


@pytest.mark.slow
def test_constrained_rows_fit_and_the_others_keep_their_answers(byte_model):
    llm, free = shared_llm(byte_model), [greedy(30), sampled(1, top_p=0.9, presence_penalty=1)]
    held = [sampled(n, json_schema=x, n=2, top_k=5 * (n % 2)) for n, x in enumerate(SCHEMAS)]
    held.append(sampled(0, regex=DATE, logit_bias={ord("x"): 1e30}))
    *records, date, first, second = llm.generate(["Hi"] * 7, held + free)
    for schema, result in zip(SCHEMAS, records, strict=True):
        for sample in result.samples:
            assert sample.finish_reason == "stop"
            jsonschema.validate(json.loads(sample.text), schema)
    assert re.fullmatch(DATE, date.text)
    assert tokens([first, second]) == [llm.generate("Hi", x)[0].token_ids for x in free]


def test_a_greedy_answer_takes_the_likeliest_token_that_is_allowed(byte_model):
    llm = shared_llm(byte_model)
    (result,) = llm.generate("Hi", greedy(9, regex="[a-z]{8}", logprobs=260))
    letters = range(ord("a"), ord("z") + 1)
    assert result.text == "".join(chr(max(letters, key=x.get)) for x in result.top_logprobs[:8])
    ids = llm.tokenizer.encode("Hi") + result.token_ids
    np.testing.assert_allclose(result.logprobs, llm.score(ids)[1:], atol=1e-4)


def test_a_stream_keeps_its_constraint_when_the_cache_is_lost(byte_model):
    llm, params = shared_llm(byte_model), sampled(3, regex="a[b-z]{5}(1[a-c]|2[x-z]){5}")
    stream, pieces = llm.stream("Hi", params), []
    for piece in stream:
        pieces.append(piece)
        if len(pieces) % 3 == 0:
            llm._engine.resize(llm._engine.memory, keep=False)
    assert "".join(pieces) == llm.generate("Hi", params)[0].text


def test_a_matcher_that_gives_up_fails_its_own_request_alone(byte_model):
    llm = shared_llm(byte_model)
    engine, prompt = llm._engine, np.int32([1, 2])
    (broken,), (whole,) = (
        engine.processor.to_generate(prompt, greedy(9, regex="a{6}")) for _ in "ab"
    )
    follow = broken.constraint.allowed_after
    broken.constraint.allowed_after = lambda ids: follow(ids[:2] + [0] * (len(ids) - 2))
    list(engine.run([[broken], [whole]]))
    assert "after 3 tokens" in str(broken.error)
    assert engine.processor.result([whole]).text == "aaaaaa"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"regex": "(a"}, "cannot be enforced .*unclosed group"),
        (
            {"json_schema": {"type": "array", "uniqueItems": True}},
            "cannot be enforced .*uniqueItems",
        ),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json_schema": {"description": "a" * 2**20}}, "may have 1,048,576"),
        ({"json_schema": "{oops"}, "must be a JSON schema"),
        ({"json_schema": {}, "regex": "a"}, "give one"),
        ({"regex": "a", "ignore_eos": True}, "leave out ignore_eos"),
    ],
)
def test_what_cannot_be_enforced_is_refused(byte_model, fields, message):
    with pytest.raises(ValueError, match=message):
        shared_llm(byte_model).generate("Hi", greedy(4, **fields))


def test_a_batch_constrains_and_reads_calls_and_reasoning_and_resumes(byte_model, tmp_path):
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMAS[1]}}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 150}
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMAS[1]}}
    bodies = {
        "format": chat | {"response_format": schema},
        "call": chat | {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False},
    }
    lines = [{"custom_id": k, "url": "/v1/chat/completions", "body": x} for k, x in bodies.items()]
    opened = {"chat_template_kwargs": {"opening": "<think>"}, "logit_bias": {"97": 100}}
    lines += [{"id": "think", "prompt": "Hi", "max_tokens": 3} | opened]
    lines += [
        {"id": "regex", "prompt": "Hi", "regex": "ab"},
        {"id": "bad", "prompt": "Hi", "regex": "("},
    ]
    job = (write_lines(tmp_path / "in", lines), tmp_path / "out", byte_model)
    no_thought = lcattn.SamplingParams(temperature=0, logit_bias={ord("<"): -100})
    options = {"params": no_thought, "backend": "xla", "reasoning_parser": "think"}
    assert lcattn.run_batch(*job, **options).failed == 1
    got = {x.get("custom_id", x["id"]): x for x in read_lines(tmp_path / "out")}
    formatted, called = (got[name]["response"]["body"]["choices"][0] for name in bodies)
    (call,) = called["message"]["tool_calls"]
    for text in (formatted["message"]["content"], call["function"]["arguments"]):
        jsonschema.validate(json.loads(text), SCHEMAS[1])
    assert (called["finish_reason"], called["message"]["content"]) == ("tool_calls", None)
    assert (got["think"]["reasoning_content"], got["think"]["text"]) == ("aaa", "")
    assert got["regex"]["text"] == "ab" and "cannot be enforced" in got["bad"]["error"]

    assert lcattn.run_batch(*job, **options).resumed == 4
    with pytest.raises(ValueError, match="reasoning_parser was think"):
        lcattn.run_batch(*job, **options | {"reasoning_parser": None})
    tool["function"]["parameters"] = SCHEMAS[0]  # The template does not write these.
    write_lines(job[0], lines)
    with pytest.raises(ValueError, match="'call'"):
        lcattn.run_batch(*job, **options)


@pytest.mark.slow
@pytest.mark.hub
def test_answers_of_the_default_model_fit_their_schemas():
    llm = lcattn.LLM(max_model_len=256, progress=False)
    questions = [
        [{"role": "user", "content": f"Write JSON that fits {json.dumps(x)}"}] for x in SCHEMAS
    ]
    results = llm.chat(questions, [sampled(0, json_schema=x, n=12, max_tokens=60) for x in SCHEMAS])
    for schema, result in zip(SCHEMAS, results, strict=True):
        assert len({sample.text for sample in result.samples}) > 1
        for sample in result.samples:
            assert sample.finish_reason == "stop"
            jsonschema.validate(json.loads(sample.text), schema)


def test_a_prompt_that_ends_inside_a_character_leaves_the_answer_whole(byte_model):
    (result,) = shared_llm(byte_model).generate([0xC3], greedy(9, json_schema={"const": 1}))
    assert result.text == "1"
