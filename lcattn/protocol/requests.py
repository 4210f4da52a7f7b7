"""The bodies of requests.

Each of OpenAI's fields is here in one of three ways: with a type if it is honoured, as `NoEffect`,
or as `OnlyOff`.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any, Self

import pydantic

from lcattn.protocol.fields import (
    Fields,
    Many,
    NoEffect,
    OnlyOff,
    SamplingFields,
    Whole,
    unsupported,
)

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"

Object = dict[str, Any]
Flag = Annotated[bool, pydantic.Strict(False)]


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: NoEffect = None
    continuous_usage_stats: bool = False


class StructuredOutputs(Fields):
    """vLLM's spelling of the constraints."""

    json_schema: Any = pydantic.Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Any = None
    grammar: Annotated[Any, OnlyOff()] = None
    structural_tag: Annotated[Any, OnlyOff()] = None
    whitespace_pattern: Annotated[Any, OnlyOff()] = None
    disable_additional_properties: Annotated[Any, OnlyOff(False)] = None
    disable_any_whitespace: NoEffect = None
    disable_fallback: NoEffect = None

    def sampling(self) -> dict[str, Any]:
        schema = (
            {"type": "object"}
            if self.json_object and self.json_schema is None
            else self.json_schema
        )
        given = {"json_schema": schema, "regex": self.regex, "choice": self.choice}
        return {name: value for name, value in given.items() if value is not None}


class Body(SamplingFields):
    max_completion_tokens: Whole | None = None
    best_of: Whole | None = None
    response_format: Object | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    stream: Flag = False
    stream_options: StreamOptions = StreamOptions()

    model: NoEffect = None
    metadata: NoEffect = None
    store: NoEffect = None
    user: NoEffect = None  # With the next one, it says whose cached pages a server may reuse.
    cache_salt: NoEffect = None
    return_token_ids: Annotated[Any, OnlyOff(False)] = None
    truncate_prompt_tokens: Annotated[Any, OnlyOff()] = None

    @pydantic.model_validator(mode="after")
    def _check_twins(self) -> Self:
        if self.best_of not in (None, self.n or 1):
            raise unsupported("best_of", self.best_of)
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give one")
        return self

    def sampling(self) -> dict[str, Any]:
        given = super().sampling()
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if (schema := self._response_schema()) is not None:
            if self.json_schema is not None:
                raise ValueError("response_format and json_schema both give a schema; give one")
            given["json_schema"] = schema
        if twice := given.keys() & self.structured_outputs.sampling():
            raise ValueError(
                f"structured_outputs and another field both give {min(twice)}; give one"
            )
        return given | self.structured_outputs.sampling()

    def _response_schema(self) -> Any:
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
        way = "give the type text or json_object, or json_schema with a json_schema.schema"
        raise unsupported("response_format", self.response_format, way)


class CompletionRequest(Body):
    prompt: Any  # text or token ids, which the engine checks, or a list of those
    echo: Flag = False

    suffix: Annotated[Any, OnlyOff("")] = None

    def prompts(self) -> list[Any]:
        first = self.prompt[0] if isinstance(self.prompt, list) and self.prompt else None
        return self.prompt if isinstance(first, str | list) else [self.prompt]


class ChatRequest(Body):
    messages: Many[Object]
    tools: Many[Object] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Object | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    top_logprobs: Whole | None = None

    prediction: NoEffect = None
    prompt_cache_key: NoEffect = None
    prompt_cache_options: NoEffect = None
    prompt_cache_retention: NoEffect = None
    safety_identifier: NoEffect = None
    service_tier: NoEffect = None

    audio: Annotated[Any, OnlyOff()] = None
    echo: Annotated[Any, OnlyOff(False)] = None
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
        for tool in self.tools or []:
            if tool.get("type", "function") != "function" and self.tool_choice != "none":
                raise unsupported("a tool's type", tool["type"], "use 'function'")
        return self

    def sampling(self) -> dict[str, Any]:
        given = super().sampling()
        if self.logprobs is not None:
            given["logprobs"] = (self.top_logprobs or 0) if self.logprobs else None
        return given

    def conversation(self) -> list[Object]:
        """The messages as chat templates take them."""
        return [_with_parsed_calls(with_system_role(message)) for message in self.messages]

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
    except (KeyError, TypeError, ValueError, RecursionError):  # an object, or what a model wrote
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}


class TokenizeRequest(Fields):
    model: NoEffect = None
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(Fields):
    model: NoEffect = None
    tokens: Many[Whole]
