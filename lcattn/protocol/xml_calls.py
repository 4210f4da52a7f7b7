"""Qwen's XML form of a call's arguments. Text is not quoted, so only the schema gives the types.

<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lcattn.engine.sampling.constraints import json_rule

type Types = Mapping[str, list[str]]
"""The JSON types that each parameter may have."""

_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?")
_END = re.compile(r"\s*</function>")
_AS_PYTHON = {"True": "true", "False": "false", "None": "null"}  # Qwen's templates write these.
_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_NOTES = {"type", "title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_MAX_BRANCHES = 1024
_CLOSE = r'"\n</parameter>\n"'


def types_of(schema: Mapping[str, Any]) -> dict[str, list[str]]:
    return {
        name: [kind for kind, _ in _branches(x, schema)] for name, x in _properties(schema).items()
    }


def read(text: str, at: int, types: Types) -> tuple[str, int]:
    """The arguments as JSON, and their end. Raises ValueError if they are cut short."""
    fields = {}
    while parameter := _PARAMETER.match(text, at):
        end = text.index("</parameter>", parameter.end())
        value = text[parameter.end() : end].removesuffix("\n")
        fields[parameter[1]] = _as_json(value, types.get(parameter[1]))
        at = end + len("</parameter>")
    if not (closing := _END.match(text, at)):
        raise ValueError("the call does not end")
    pairs = (f"{json.dumps(name, ensure_ascii=False)}: {x}" for name, x in fields.items())
    return f"{{{', '.join(pairs)}}}", closing.end()


def rules(name: str, schema: Mapping[str, Any], *, is_strict: bool) -> list[str]:
    """The Lark rule `name` for the parameters, in the schema's order, and those that it uses."""
    if is_strict:
        _check_enforced(schema, {"properties", "required", "additionalProperties"})
    if not (properties := _properties(schema)) and schema.get("additionalProperties") is not False:
        key = r'"<parameter=" /[^<>\n]+/ ">\n"'
        return [f"{name}: {name.upper()}*", f"{name.upper()}: {key} {_text({})} {_CLOSE}"]
    parts, lexemes = [], []
    for n, (key, own) in enumerate(properties.items()):
        value, branches = f"{name.upper()}_{n}", list(_branches(own, schema))
        if any(kind == "string" for kind, _ in branches):
            lexemes.append(f"{value}: ({' | '.join(_texts(branches, is_strict))}) {_CLOSE}")
        else:
            definitions = {x: schema[x] for x in ("$defs", "definitions") if x in schema}
            whole = {"allOf": [own]} | definitions
            value = f"{json_rule(whole, lenient=not is_strict)} {_CLOSE}"
        is_optional = key not in _listed(schema.get("required"))
        opening = json.dumps(f"<parameter={key}>\n", ensure_ascii=False)
        parts.append(f"({opening} {value}){'?' * is_optional}")
    return [f"{name}: {' '.join(parts) or json.dumps('')}", *lexemes]


def _as_json(text: str, types: list[str] | None) -> str:
    """The model's own text, if it is JSON of a type that may stand here, and otherwise a string."""
    own = _AS_PYTHON.get(text.strip(), text.strip())
    try:
        value = json.loads(own)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    kind = _NAMES[type(value)]
    is_number = kind in ("integer", "number") and bool({"integer", "number"} & set(types or ()))
    fits = kind != "string" and (not types or kind in types or is_number)
    return own if fits else json.dumps(text, ensure_ascii=False)


def _properties(schema: Mapping[str, Any]) -> dict[str, Any]:
    listed = schema.get("properties")
    required = [name for name in _listed(schema.get("required")) if isinstance(name, str)]
    properties = dict(listed) if isinstance(listed, Mapping) else {}
    return properties | {name: {} for name in required if name not in properties}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _branches(schema: Any, root: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each type that a value may have, with its part of the schema. With none, any will do."""
    queue = [schema]
    for count, part in enumerate(queue):
        if count > _MAX_BRANCHES:  # References may lead in a circle.
            return
        if not isinstance(part, Mapping):
            continue
        if isinstance(reference := part.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            queue.append(target)
        if len(queue) <= _MAX_BRANCHES:
            queue += [x for key in ("anyOf", "oneOf", "allOf") for x in _listed(part.get(key))]
        if values := [part["const"]] if "const" in part else _listed(part.get("enum")):
            yield from ((_NAMES.get(type(x), "string"), {"const": x}) for x in values)
        else:
            kinds = _listed(part.get("type")) or [part.get("type")]
            yield from ((kind, part) for kind in kinds if isinstance(kind, str))


def _texts(branches: list[tuple[str, Mapping[str, Any]]], is_strict: bool) -> Iterator[str]:
    """The spellings of a value that may be a string."""
    for kind, part in branches:
        if "const" in part:
            value = part["const"]
            yield json.dumps(
                value if isinstance(value, str) else json.dumps(value), ensure_ascii=False
            )
        elif kind == "string":
            if is_strict:
                _check_enforced(part, {"minLength", "maxLength"})
            yield _text(part)
        elif kind in ("null", "boolean"):
            yield '"null"' if kind == "null" else '"true" | "false"'
        elif is_strict:
            raise _not_enforced(f"a choice of string or {kind}")


def _text(schema: Mapping[str, Any]) -> str:
    least, most = (
        x if type(x := schema.get(key)) is int else "" for key in ("minLength", "maxLength")
    )
    return rf"(/(?s:.{{{least or 0},{most}}})/ & ~/(?s:.*)<\/parameter>(?s:.*)/)"


def _check_enforced(schema: Mapping[str, Any], known: set[str]) -> None:
    if others := sorted(schema.keys() - known - _NOTES):
        raise _not_enforced(others[0])


def _not_enforced(what: str) -> ValueError:
    return ValueError(
        f"{what:.60} cannot be enforced in this model's XML form of call; leave it out, or make "
        "the tool not strict"
    )
