"""OpenAI's requests and responses, against the types of the `openai` package."""

import pytest

pytest.importorskip("openai")  # A machine that runs only the GPU tests may lack it.

from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion
from openai.types.chat import completion_create_params as chat_params
from support import greedy, read_lines, write_lines

import lcattn
from lcattn.protocol.grammar import ToolRules
from lcattn.protocol.logprobs import CompletionLogprobs, Offsets, Step
from lcattn.protocol.requests import ChatRequest, CompletionRequest

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TOOL = {"type": "function", "function": {"name": "f"}}
KINDS = {
    ChatRequest: (chat_params.CompletionCreateParamsNonStreaming, CHAT),
    CompletionRequest: (
        completion_create_params.CompletionCreateParamsNonStreaming,
        {"prompt": "a"},
    ),
}
ASKS_FOR_SOMETHING = {
    "messages": [{"role": "user", "content": "Ho"}],
    "prompt": "b",
    "logit_bias": {"1": 2},
    "stop": "x",
    "tools": [TOOL],
    "tool_choice": "required",
    "reasoning_effort": "low",
    "best_of": 2,
    "top_logprobs": 1,
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "temperature", "top_p"], 0.5),
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "n", "seed"], 2),
    **dict.fromkeys(["logprobs", "echo", "stream"], True),
    "parallel_tool_calls": False,
    "stream_options": {"include_usage": True},
    "response_format": {"type": "json_object"},
}
NO_EFFECT = {
    *("model", "user", "metadata", "store", "service_tier", "prediction"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


def meaning(kind, body):
    request = kind.parse(body)
    delivery = (request.stream, request.stream_options.include_usage)
    if kind is CompletionRequest:
        return request.sampling(), request.prompts(), request.echo, *delivery
    tools = None if request.tool_choice == "none" else request.tools
    rules = ToolRules.of(tools, request.tool_choice, request.parallel_tool_calls is not False)
    arguments = request.template_arguments(lambda name: True)
    return request.sampling(), request.conversation(), rules.schemas and rules, arguments, *delivery


@pytest.mark.parametrize("kind", KINDS)
def test_each_of_openais_fields_is_honoured_or_has_no_effect_or_is_refused_by_name(kind):
    theirs, least = KINDS[kind]
    assert len(theirs.__annotations__) > 15
    for name in theirs.__annotations__:
        base = least | ({"tools": [TOOL]} if name in ("parallel_tool_calls", "tool_choice") else {})
        try:
            changed = meaning(kind, base | {name: ASKS_FOR_SOMETHING.get(name, {"a": 1})})
        except ValueError as error:
            assert name not in NO_EFFECT and str(error).startswith(f"{name}=")
            assert "not supported" in str(error) or name == "top_logprobs"
        else:
            assert (changed == meaning(kind, base)) == (name in NO_EFFECT), name
        if name not in least:
            assert meaning(kind, base | {name: None}) == meaning(kind, base)


@pytest.mark.parametrize(
    "fields",
    [
        {"store": True, "service_tier": "auto", "prompt_cache_key": "k"},
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "functions": []},
        {"tools": [TOOL], "tool_choice": "none"},
        {"seed": -1, "best_of": 1, "stream": False, "modalities": ["text"]},
        {"response_format": {"type": "text"}, "verbosity": "medium", "function_call": "none"},
    ],
)
def test_values_that_ask_for_nothing(fields):
    assert meaning(ChatRequest, CHAT | fields) == meaning(ChatRequest, CHAT)


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_p": 0, "temperature": 2}, {"top_p": 1, "temperature": 0}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
        ({"stop": ""}, {"stop": []}),
        ({"max_completion_tokens": 8.0}, {"max_tokens": 8}),
        ({"max_tokens": "8", "top_p": "0.5"}, {"max_tokens": 8, "top_p": 0.5}),
        ({"logprobs": 0}, {"logprobs": 0}),
    ],
)
def test_sampling_as_clients_spell_it(fields, sampling):
    assert meaning(CompletionRequest, {"prompt": ["Hi"]} | fields)[:2] == (sampling, ["Hi"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_token": 1}, "unknown field 'max_token'; did you mean max_tokens"),
        ({"audoi": 1}, "unknown field 'audoi'; it is not supported; use (?!.*audio)"),
        ({"return_token_ids": True}, "return_token_ids=True is not supported"),
        ({"truncate_prompt_tokens": 9}, "truncate_prompt_tokens=9 is not supported"),
        ({"max_tokens": 1.5}, "max_tokens=1.5 must be an integer"),
        ({"n": True}, "n=True must be an integer"),
        ({"messages": "Hi"}, "messages='Hi' must be a list"),
        ({"messages": ["Hi"]}, "messages.0='Hi' must be an object"),
        ({"messages": None}, "it has no messages"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"tools": [{"type": "custom"}]}, "type='custom' is not supported"),
        ({"tool_choice": "required"}, "tool_choice='required' is not supported"),
        ({"response_format": {"type": "json_schema"}}, "with a json_schema.schema"),
    ],
)
def test_a_refusal_names_the_field(fields, message):
    with pytest.raises(ValueError, match=message):
        meaning(ChatRequest, CHAT | fields)


def test_a_calls_arguments_reach_the_template_as_an_object():
    def message(arguments):
        return {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}

    request = ChatRequest.parse({"messages": [message('{"a": 1}'), message("{oops")]})
    assert request.conversation() == [message({"a": 1}), message("{oops")]


def test_reasoning_effort_goes_where_the_template_can_take_it():
    def arguments(effort, *variables):
        request = ChatRequest.parse(CHAT | {"reasoning_effort": effort})
        return request.template_arguments(variables.__contains__)

    assert arguments("low", "reasoning_effort") == {"reasoning_effort": "low"}
    assert arguments("none", "enable_thinking") == {"enable_thinking": False}
    assert arguments("none") == {}
    with pytest.raises(ValueError, match="reasoning_effort='low' is not supported"):
        arguments("low", "enable_thinking")


def test_the_client_reads_our_responses(model, tmp_path):
    bodies = {
        "/v1/chat/completions": CHAT | {"logprobs": True, "top_logprobs": 1, "top_k": -1},
        "/v1/completions": {"prompt": ["Hi:"], "logprobs": 1, "seed": -1, "top_p": 0},
    }
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    source, output = write_lines(tmp_path / "in", lines), tmp_path / "out"
    lcattn.run_batch(source, output, model, greedy(3), backend="xla")
    chat, text = (
        x["response"]["body"] for x in sorted(read_lines(output), key=lambda x: x["custom_id"])
    )
    chat, text = ChatCompletion.model_validate(chat), Completion.model_validate(text)
    assert chat.choices[0].message.content == text.choices[0].text
    assert chat.usage.total_tokens == text.usage.total_tokens == 6


def test_of_two_tokens_with_one_text_the_likelier_gives_its_logprob():
    step = Step(2, -3.0, {0: -1.0, 1: -2.0, 2: -3.0})
    spelling = [b" ", b"a", b" "].__getitem__
    (top,) = CompletionLogprobs.of([step], Offsets(spelling)).top_logprobs
    assert top == {" ": -1.0, "a": -2.0}
