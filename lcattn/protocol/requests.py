"""The bodies of /v1/chat/completions and /v1/completions.

Each of OpenAI's fields is here in one of three ways: with a type if it is honoured, as `NoEffect`,
or as `OnlyOff`.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any, Self

import pydantic

from lcattn.protocol.fields import NoEffect, OnlyOff, SamplingFields, Whole, unsupported

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"

Object = dict[str, Any]


class _Body(SamplingFields):
    max_completion_tokens: Whole | None = None
    best_of: Whole | None = None

    model: NoEffect = None
    metadata: NoEffect = None
    store: NoEffect = None
    stream_options: NoEffect = None
    user: NoEffect = None

    echo: Annotated[Any, OnlyOff(False)] = None
    response_format: Annotated[Any, OnlyOff({"type": "text"})] = None
    stream: Annotated[Any, OnlyOff(False)] = None

    @pydantic.model_validator(mode="after")
    def _check_twins(self) -> Self:
        if self.best_of not in (None, self.n or 1):
            raise unsupported("best_of", self.best_of)
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give one")
        return self

    def sampling(self) -> dict[str, Any]:
        limit = self.max_completion_tokens
        return super().sampling() | ({} if limit is None else {"max_tokens": limit})


class CompletionRequest(_Body):
    prompt: Any  # text or token ids, which the engine checks

    suffix: Annotated[Any, OnlyOff("")] = None

    @pydantic.field_validator("prompt")
    @classmethod
    def _only_prompt(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise unsupported("prompt", prompt, "give each prompt a request of its own")
        return prompt[0]


class ChatRequest(_Body):
    messages: list[Object]
    tools: list[Object] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Object | None = None
    top_logprobs: Whole | None = None

    prediction: NoEffect = None
    prompt_cache_key: NoEffect = None
    prompt_cache_options: NoEffect = None
    prompt_cache_retention: NoEffect = None
    safety_identifier: NoEffect = None
    service_tier: NoEffect = None

    audio: Annotated[Any, OnlyOff()] = None
    function_call: Annotated[Any, OnlyOff("none", "auto")] = None
    functions: Annotated[Any, OnlyOff([])] = None
    modalities: Annotated[Any, OnlyOff([], ["text"])] = None
    moderation: Annotated[Any, OnlyOff()] = None
    verbosity: Annotated[Any, OnlyOff("medium")] = None
    web_search_options: Annotated[Any, OnlyOff()] = None

    @pydantic.model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.logprobs not in (None, True, False):
            raise ValueError(
                f"logprobs={self.logprobs!r:.60} must be true or false; the count is top_logprobs"
            )
        if self.top_logprobs and not self.logprobs:
            raise ValueError(f"top_logprobs={self.top_logprobs} needs logprobs to be true")
        return self

    @pydantic.model_validator(mode="after")
    def _check_tools(self) -> Self:
        """Tools are offered in the prompt, and nothing forces how the model uses them."""
        if self.tool_choice not in (None, "auto", "none"):
            raise unsupported("tool_choice", self.tool_choice, "use 'auto' or 'none'")
        for tool in self.offered_tools() or []:
            if tool.get("type", "function") != "function":
                raise unsupported("a tool's type", tool["type"], "use 'function'")
            if isinstance(function := tool.get("function"), dict) and function.get("strict"):
                raise unsupported("a tool's strict", function["strict"])
            if self.parallel_tool_calls is False:
                raise unsupported("parallel_tool_calls", False)
        return self

    def sampling(self) -> dict[str, Any]:
        given = super().sampling()
        if self.logprobs is not None:
            given["logprobs"] = (self.top_logprobs or 0) if self.logprobs else None
        return given

    def conversation(self) -> list[Object]:
        """The messages as chat templates take them."""
        return [_with_parsed_calls(with_system_role(message)) for message in self.messages]

    def offered_tools(self) -> list[Object] | None:
        return self.tools if self.tools and self.tool_choice != "none" else None

    def template_arguments(self, reads: Callable[[str], bool]) -> Object:
        """`reads(name)` says whether the model's template has such a variable."""
        effort, arguments = self.reasoning_effort, dict[str, Any]()
        if effort is not None and reads("reasoning_effort"):
            arguments["reasoning_effort"] = effort
        elif effort not in (None, "none"):
            raise unsupported("reasoning_effort", effort, "this model's template takes only 'none'")
        if effort == "none" and reads("enable_thinking"):
            arguments["enable_thinking"] = False
        return arguments | (self.chat_template_kwargs or {})


def with_system_role(message: Object) -> Object:
    """OpenAI's newer name for the system role is one that few templates know."""
    return message | {"role": "system"} if message.get("role") == "developer" else message


def _with_parsed_calls(message: Object) -> Object:
    """OpenAI writes a call's arguments as JSON text, and templates expect the object."""
    for name in ("audio", "function_call"):
        if message.get(name) is not None:
            raise unsupported(f"a message's {name}", message[name])
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    return message | {"tool_calls": list(map(_parsed_call, calls))}


def _parsed_call(call: Any) -> Any:
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
    except (KeyError, TypeError, ValueError):  # It is an object already, or what a model wrote.
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}
