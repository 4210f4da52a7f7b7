"""The grammar of a chat answer that has a schema, or tools that it must call rightly."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from lcattn.checkpoints.text.chat_template import Tools
from lcattn.protocol.answers import Reading
from lcattn.protocol.fields import unsupported
from lcattn.protocol.tool_calls import Marker

_ANY = "(?s:.*)"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolRules:
    """What a request asks of its tool calls."""

    schemas: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of each one's arguments
    required: bool = False
    parallel: bool = True
    strict: Collection[str] = ()  # the tools whose schemas must be enforced in full
    is_narrowed: bool = False  # whether the prompt has more tools than may be called

    @classmethod
    def of(cls, tools: Tools | None, choice: Any = None, parallel: bool = True) -> "ToolRules":
        """`choice` is OpenAI's `tool_choice`. Tools may be bare functions, as templates allow."""
        functions = [tool.get("function", tool) for tool in tools or ()]
        named = {x["name"]: x for x in functions if isinstance(x, Mapping) and _has_name(x)}
        is_narrowed = False
        match choice:
            case {"type": "function", "function": {"name": str(name)}} if name in named:
                named, parallel = {name: named[name]}, False
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]},
            } if names := _names_among(allowed, named):
                named, is_narrowed = {name: named[name] for name in names}, True
                choice = "required" if mode == "required" else None
            case "required" if named:
                pass
            case None | "auto" | "none":
                choice = None
            case _:
                raise unsupported(
                    "tool_choice",
                    choice,
                    "use auto or none, or with tools, required, one of them, or allowed_tools",
                )
        strict = tuple(name for name, function in named.items() if function.get("strict"))
        schemas = {name: _arguments_schema(function) for name, function in named.items()}
        return cls(
            schemas=schemas,
            required=choice is not None,
            parallel=parallel,
            strict=strict,
            is_narrowed=is_narrowed,
        )

    @property
    def constrains(self) -> bool:
        has_rules = self.required or bool(self.strict) or self.is_narrowed or not self.parallel
        return bool(self.schemas) and has_rules


def chat_grammar(reading: Reading, tools: ToolRules, content: str | None, marker: Marker) -> str:
    """`content` is the Lark for an answer that calls no tool; None allows any text."""
    think, end_think = reading.think_tags
    not_thought = rf" & ~/\s*{re.escape(think)}{_ANY}/" * reading.thinks
    rules, choices = [f"THOUGHT: /{_ANY}/", f"TEXT: /{_ANY}/{not_thought}"], []
    if (form := reading.form) is not None:
        rules += form.rules(tools.schemas, marker, parallel=tools.parallel, strict=tools.strict)
        if tools.required or content is not None:
            choices.append(f"{marker(form.opener) if form.opener else ''} calls")
        elif form.opener:
            rules.append(_text_through("opening", "TEXT", marker(form.opener)))
            choices += ["opening calls", "TEXT"]
        else:
            rules.append(rf"NO_JSON: TEXT & ~/\s*\{{{_ANY}/")
            choices += ["calls", "NO_JSON"]
    if content is not None and not tools.required:
        rules.append(f"content: {content}")
        choices.append("content")
    thought = ""
    if reading.thinks:
        rules.append(_text_through("thought", "THOUGHT", marker(end_think)))
        thought = r'thought "\n"{0,2}'
        thought = thought if reading.in_thought else f"({marker(think)} {thought})?"
    return "\n".join([f"start: {thought} ({' | '.join(choices)})", *rules])


def _text_through(name: str, text: str, marker: str) -> str:
    """A rule for some text, and then the marker. Text cannot hold a special token by itself."""
    return f"{name}{'' if marker.startswith('<[') else '[lazy]'}: {text} {marker}"


def _names_among(allowed: list[Any], named: Mapping[str, Any]) -> list[str]:
    """None of them, unless all are there."""
    names = []
    for tool in allowed:
        match tool:
            case {"function": {"name": str(name)}} if name in named:
                names.append(name)
            case _:
                return []
    return names


def _has_name(function: Mapping[str, Any]) -> bool:
    return isinstance(function.get("name"), str)


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, Mapping):
        raise ValueError(f"a tool's parameters={parameters!r:.60} must be a JSON schema")
    return {"type": "object", **parameters}
