"""A checkpoint's chat templates, rendered in a sandbox to the text that Transformers gives."""

import dataclasses
import datetime
import functools
import json
import re
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import numpy as np

type Conversation = Sequence[Mapping[str, Any]]
type Message = dict[str, Any]
type Tools = Sequence[Mapping[str, Any]]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PROBE = "lcattnprobe"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """What decides a conversation's tokens, apart from its messages."""

    tools: Tools | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    allow_special_tokens: bool = False
    add_generation_prompt: bool | None = None  # by default, unless the last message is continued
    continue_final_message: bool = False
    rewrites_calls: bool = True  # Batch records of version 1 hash prompts that were made without.
    now: datetime.datetime | None = None  # what the template takes for the present

    def __post_init__(self) -> None:
        tools, arguments = self.tools, self.chat_template_kwargs
        is_list = isinstance(tools, list | tuple) and all(isinstance(x, Mapping) for x in tools)
        if tools is not None and not is_list:
            raise ValueError(
                f"tools={tools!r:.80} must be a list of JSON schemas, like "
                "[{'type': 'function', 'function': {'name': ..., 'parameters': ...}}]"
            )
        if not isinstance(arguments, Mapping | None):
            raise ValueError(
                f"chat_template_kwargs={arguments!r:.80} must map names to values, like "
                "{'enable_thinking': False}"
            )
        if "messages" in (arguments or {}):
            raise ValueError("chat_template_kwargs cannot replace the messages; leave them out")
        for name in ("allow_special_tokens", "continue_final_message"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name}={value!r:.80} must be True or False")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError(
                "add_generation_prompt starts a new message, and continue_final_message does not; "
                "give one"
            )

    def check_unused(self, reason: str) -> None:
        """For a prompt that goes through no template."""
        if self.tools or self.chat_template_kwargs:
            raise ValueError(
                f"tools and chat_template_kwargs go to the chat template, but {reason}; "
                "leave them out"
            )


class ChatTemplates:
    """The templates of one checkpoint by name. Most have only "default"."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.sources, self._special_tokens = sources, special_tokens

    def reads(self, variable: str) -> bool:
        return any(variable in _variables(source) for source in self.sources.values())

    def render(self, messages: Any, options: ChatOptions, as_text: Callable[[str], str]) -> str:
        """The prompt for the assistant's turn. Each of the user's strings passes `as_text`."""
        variables = {
            name: _plain(value, str if name in self._special_tokens else as_text)
            for name, value in (options.chat_template_kwargs or {}).items()
        }
        if options.tools is not None:
            variables["tools"] = _plain(options.tools, as_text)
        source = self._choose(variables.pop("chat_template", None), "tools" in variables)
        if unread := sorted(map(str, variables.keys() - _variables(source))):
            warnings.warn(
                f"the model's chat template does not read {', '.join(unread)}", stacklevel=2
            )

        starts_turn = (
            options.add_generation_prompt is not False and not options.continue_final_message
        )
        variables = {"documents": None, "add_generation_prompt": starts_turn, **variables}

        def fill(turns: list[Message]) -> str:
            try:
                return self.fill(source, variables | {"messages": turns}, options.now)
            except ValueError:  # Ministral's template fails on the null that clients send back.
                if all(turn.get("content", "") is not None for turn in turns):
                    raise
            return fill([turn | {"content": turn.get("content") or ""} for turn in turns])

        turns = _checked(given := _plain(messages, as_text))
        if options.rewrites_calls:
            turns = [_with_calls(*pair, source) for pair in zip(turns, given, strict=True)]
        turns = turns if _takes_parts(fill, turns) else list(map(join_parts, turns))
        if "[THINK]" in source and "reasoning_content" not in source:
            turns = list(map(_with_thinking_part, turns))
        return _left_open(fill, turns) if options.continue_final_message else fill(turns)

    def fill(self, source: str, variables: dict[str, Any], now: datetime.datetime | None) -> str:
        """Runs one template on `variables` as they are."""
        defaults = {
            **self._special_tokens,
            "tools": None,
            "add_generation_prompt": True,
            "strftime_now": lambda spec: (now or datetime.datetime.now()).strftime(spec),
        }
        try:
            return _compile(source).render(defaults | variables)
        except Exception as error:  # A template is a stranger's program, and can raise anything.
            kind = "" if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: "
            raise ValueError(
                f"the model's chat template refused the conversation: {kind}{error}"
            ) from None

    def _choose(self, name: Any, has_tools: bool) -> str:
        if not self.sources:
            raise ValueError("this model has no chat template; use generate() with plain text")
        if name is None:
            name = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        if not isinstance(name, str) or name not in self.sources:
            raise ValueError(
                f"the model has no chat template named {name!r:.80}; set chat_template in "
                f"chat_template_kwargs to one of {', '.join(self.sources)}"
            )
        return self.sources[name]


def join_parts(message: Message) -> Message:
    """The message with its text parts as one string, a line apart."""
    if not _has_parts(message):
        return message
    return message | {"content": "\n".join(part["text"] for part in message["content"])}


def _with_calls(turn: Message, given: Message, source: str) -> Message:
    """An empty list of calls counts as absent, and null content stays null, as in Transformers.

    A template that never reads calls, such as SmolLM3's, finds them in the content.
    """
    turn = turn | {"content": None} if given.get("content", "") is None else turn
    if (calls := turn.get("tool_calls")) and "tool_calls" in source:
        return turn
    turn = {key: value for key, value in turn.items() if key != "tool_calls"}
    if not calls:
        return turn
    if "<tool_call>" not in source:
        raise ValueError(
            "a message has tool_calls, and this model's chat template cannot write them; put "
            "them in its content"
        )
    lines = [join_parts(turn).get("content")]
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise ValueError(f"tool call {call!r:.80} must have a function with a name")
        fields = {"name": function["name"], "arguments": function.get("arguments", {})}
        lines.append(f"<tool_call>\n{_to_json(fields)}\n</tool_call>")
    return turn | {"content": "\n".join(filter(None, lines))}


def _with_thinking_part(turn: Message) -> Message:
    """Mistral's templates find a thought among the parts of the content."""
    if not (thought := turn.get("reasoning_content")):
        return turn
    text = [{"type": "text", "text": join_parts(turn).get("content") or ""}]
    return turn | {"content": [{"type": "thinking", "thinking": thought}, *text]}


def _left_open(fill: Callable[[list[Message]], str], turns: list[Message]) -> str:
    """The conversation, up to the end of its last message's text."""
    last, end = turns[-1], secrets.token_hex(16)
    if _has_parts(last):
        *parts, final = last["content"] or [{"type": "text", "text": ""}]
        content: Any = [*parts, final | {"text": final["text"] + end}]
    else:
        content = (last.get("content") or "") + end
    text, found, _ = fill([*turns[:-1], last | {"content": content}]).partition(end)
    if not found:
        raise ValueError("the chat template leaves out the last message, so it cannot be continued")
    return text


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list)


def _takes_parts(fill: Callable[[list[Message]], str], turns: list[Message]) -> bool:
    """Whether the template writes the text of parts. Others fail, drop them or print the list."""
    if not (count := sum(map(_has_parts, turns))):
        return True
    probe = {"content": [{"type": "text", "text": _PROBE}]}
    try:
        text = fill([turn | probe if _has_parts(turn) else turn for turn in turns])
    except ValueError:
        return False
    return text.count(_PROBE) == count and not re.search(f"text.: .{_PROBE}", text)


def _plain(value: Any, as_text: Callable[[str], str]) -> Any:
    """`value` in JSON's types, so that a template reaches no object's methods."""
    if isinstance(value, np.generic):
        value = value.item()
    if hasattr(value, "model_dump"):  # A message from the `openai` client.
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {_plain(key, as_text): _plain(item, as_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, as_text) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return as_text(str.__str__(value) if isinstance(value, str) else str(value))


def _checked(messages: Any) -> list[Message]:
    """The messages with no null key, and with reasoning under the names that templates read."""
    if not isinstance(messages, list):
        raise ValueError(
            f"messages={messages!r:.60} must be like [{{'role': 'user', 'content': 'Hi'}}]"
        )
    if not messages:
        raise ValueError("the conversation is empty; give at least one message")
    turns = []
    for message in messages:
        fields = message if isinstance(message, dict) else {}
        turn = {key: value for key, value in fields.items() if value is not None}
        content = turn.get("content", "" if turn.get("role") == "assistant" else None)
        if not isinstance(turn.get("role"), str) or not isinstance(content, str | list):
            raise ValueError(
                f"message {message!r:.80} must be like {{'role': 'user', 'content': 'Hi'}}"
            )
        if isinstance(content, list):
            if not all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
                raise ValueError(
                    f"content {content!r:.60} must hold only text parts; lcattn runs a model's "
                    "text alone, so leave out images, video and audio"
                )
            turn["content"] = [part | {"type": "text"} for part in content]
        if reasoning := [turn[key] for key in _REASONING_KEYS if key in turn]:
            turn = {"thinking": reasoning[0], **turn, "reasoning_content": reasoning[0]}
        turns.append(turn)
    return turns


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **rest: Any) -> str:
    """Jinja's own filter sorts the keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **rest)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    return _environment().from_string(source)


@functools.lru_cache(maxsize=8)
def _variables(source: str) -> frozenset[str]:
    """Every name in a template. One that does not parse has none, and fails when it is run."""
    try:
        names = _environment().parse(source).find_all(jinja2.nodes.Name)
    except jinja2.TemplateSyntaxError:
        return frozenset()
    return frozenset(node.name for node in names)
