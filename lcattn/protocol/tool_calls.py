"""The forms in which models write tool calls: how to read them, and how to force them."""

import dataclasses
import functools
import json
import json.scanner
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from lcattn.engine.sampling.constraints import json_rule
from lcattn.protocol import xml_calls
from lcattn.protocol.logprobs import Span

type Marker = Callable[[str], str]
"""Gives the Lark for a marker, which may be a special token."""
type Tools = Mapping[str, xml_calls.Types]
"""Those that may be called. Only the XML form needs their parameters' types."""


class _Object(dict):
    text: str  # as the model wrote it


def _parse_object(place: tuple[str, int], *options: Any) -> tuple[_Object, int]:
    fields, end = json.decoder.JSONObject(place, *options)  # type: ignore[attr-defined]
    found = _Object(fields)
    found.text = place[0][place[1] - 1 : end]
    return found, end


_JSON: Any = json.JSONDecoder(strict=False)  # Models put real line breaks in strings.
_JSON.parse_object = _parse_object
_JSON.scan_once = json.scanner.py_make_scanner(_JSON)  # type: ignore[attr-defined]


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallFormat:
    opener: str  # None of the calls comes before it. Without one, they are the whole answer.
    start: str  # a regex for a call up to its JSON's first bracket
    end: str = ""  # and for what follows its JSON
    markers: tuple[str, ...] = ()  # These may be special tokens.
    arguments_key: str | None = "arguments"  # None if the name is outside the JSON
    layout: str  # the Lark for what follows the opener, with {more} and the markers to fill in
    more: str = ""  # the Lark for further calls

    def read(self, text: str, tools: Tools) -> tuple[list[Call], list[Span]]:
        """The valid calls to those tools, and where the rest of the text lies."""
        calls, rest, at = list[Call](), [], 0
        start, end = re.compile(self.start), re.compile(rf"\s*(?:{self.end})?\s*")
        while match := start.search(text, at):
            try:
                found, after = self._read_at(match, tools)
            except (ValueError, RecursionError):
                rest.append((at, at := match.end()))
                continue
            closing = end.match(text, after)
            assert closing is not None
            calls += found
            rest.append((at, match.start()))
            at = closing.end()
        return calls, [*rest, (at, len(text))]

    def rules(
        self, schemas: Mapping[str, Any], marker: Marker, *, parallel: bool, strict: Collection[str]
    ) -> list[str]:
        """The Lark rules of `calls`, which follows the opener, for tools with those arguments."""
        markers = list(map(marker, self.markers))
        rest = self.layout.format(*markers, more=self.more.format(*markers) * parallel)
        return [f"calls: {rest}", *self._call_rules(schemas, markers, strict)]

    def _read_at(self, match: re.Match[str], tools: Tools) -> tuple[list[Call], int]:
        value, after = _JSON.raw_decode(match.string, match.end() - 1)
        return _calls_in(value, match.groupdict().get("name"), tools), after

    def _call_rules(
        self, schemas: Mapping[str, Any], markers: list[str], strict: Collection[str]
    ) -> list[str]:
        choices = []
        for name, schema in schemas.items():
            rule = functools.partial(json_rule, lenient=name not in strict)
            if self.arguments_key is None:
                choices.append(f"{json.dumps(name)} {markers[-1]} {rule(schema)}")
                continue
            # With an id of its own, the schema's references still start from it.
            fields = {"name": {"const": name}, self.arguments_key: {"$id": "arguments", **schema}}
            closed = {"required": list(fields), "additionalProperties": False}
            choices.append(rule({"type": "object", "properties": fields} | closed))
        return [f"call: {' | '.join(choices)}"]


class XmlFormat(CallFormat):
    def _read_at(self, match: re.Match[str], tools: Tools) -> tuple[list[Call], int]:
        if (name := match["name"]) not in tools:
            raise ValueError("no such tool")
        arguments, after = xml_calls.read(match.string, match.end(), tools[name])
        return [Call(name, arguments)], after

    def _call_rules(
        self, schemas: Mapping[str, Any], markers: list[str], strict: Collection[str]
    ) -> list[str]:
        choices, rules = [], []
        for n, (name, schema) in enumerate(schemas.items()):
            opening = json.dumps(f"<function={name}>\n", ensure_ascii=False)
            choices.append(f'{opening} arguments_{n} "</function>"')
            rules += xml_calls.rules(f"arguments_{n}", schema, is_strict=name in strict)
        return [f"call: {' | '.join(choices)}", *rules]


_MISTRAL = CallFormat(
    opener="[TOOL_CALLS]",
    start=r"\[TOOL_CALLS\]\s*(?:(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*)?[\[{]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    layout='" "? "[" call {more} "]"',
    more='(", " call)*',
)
_TAGGED: dict[str, Any] = {
    "opener": "<tool_call>",
    "end": "</tool_call>",
    "markers": ("<tool_call>", "</tool_call>"),
    "layout": r'"\n" call "\n" {1} {more}',
    "more": r'("\n" {0} "\n" call "\n" {1})*',
}
FORMATS = {
    "hermes": CallFormat(start=r"<tool_call>\s*\{", **_TAGGED),
    "qwen3_xml": XmlFormat(start=r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>", **_TAGGED),
    "mistral": _MISTRAL,
    "mistral_args": dataclasses.replace(
        _MISTRAL, arguments_key=None, layout="call {more}", more="({0} call)*"
    ),
    "llama3_json": CallFormat(
        opener="", start=r"(?:^|;)\s*\{", arguments_key="parameters", layout="call"
    ),
}


def format_of(templates: Iterable[str], name: str) -> str | None:
    """The key in `FORMATS` for `--tool-call-parser NAME`. "auto" goes by what templates write."""
    source = "".join(templates)
    if name == "auto":
        if "<tool_call>" in source and "<arg_key>" not in source:
            return "qwen3_xml" if "<function=" in source else "hermes"
        if "[TOOL_CALLS]" not in source:
            return "llama3_json" if '"parameters": ' in source and "ipython" in source else None
    elif name not in (known := ("hermes", "mistral", "llama3_json", "qwen3_xml")):
        raise ValueError(f"tool_call_parser={name!r} must be auto, {', '.join(known)}")
    elif name != "mistral":
        return name
    return "mistral_args" if "[ARGS]" in source else "mistral"


def _calls_in(value: Any, name: str | None, names: Collection[str]) -> list[Call]:
    """Raises ValueError unless `value` holds only calls to those tools."""
    entries = value if isinstance(value, list) and value else [value]
    calls = []
    for entry in entries if name is None else [{"name": name, "arguments": value}]:
        if not isinstance(entry, dict) or entry.get("name") not in list(names):
            raise ValueError("no such tool")
        arguments = entry.get("arguments", entry.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _JSON.decode(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        calls.append(Call(entry["name"], _own_text(arguments)))
    return calls


def _own_text(arguments: dict[str, Any]) -> str:
    """The model's own digits and characters, unless they are not strict JSON."""
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    try:
        json.loads(text := getattr(arguments, "text", written))
    except ValueError:
        return written
    return text
