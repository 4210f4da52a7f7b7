"""Reasoning and tool calls: reading them in any pieces, and the grammars that force them."""

import json
import random

import numpy as np
import pytest
import vocabularies

from lcattn.checkpoints.text.tokenizer import Tokenizer
from lcattn.engine.frontend.detokenizer import Detokenizer
from lcattn.engine.sampling.constraints import Grammars, answer_rule
from lcattn.protocol import xml_calls
from lcattn.protocol.answers import MISTRAL_THINK, THINK, Reading, Splitter
from lcattn.protocol.grammar import ToolRules, chat_grammar
from lcattn.protocol.tool_calls import format_of

F, G = ("f", {"city": "北京 </tool_call>"}), ("g", {})
ARGUMENTS = json.dumps(F[1], ensure_ascii=False)
F_JSON, G_JSON = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g", "arguments": {}}'
F_XML = f"<function=f>\n<parameter=city>\n{F[1]['city']}\n</parameter>\n</function>"
G_XML = "<function=g>\n</function>"
TWO_CALLS = {
    "hermes": f"<tool_call>\n{F_JSON}\n</tool_call>\n<tool_call>\n{G_JSON}\n</tool_call>",
    "qwen3_xml": f"<tool_call>\n{F_XML}\n</tool_call>\n<tool_call>\n{G_XML}\n</tool_call>",
    "mistral": f"[TOOL_CALLS] [{F_JSON}, {G_JSON}]",
    "mistral_args": f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}",
    "llama3_json": f"{F_JSON}; {G_JSON}".replace("arguments", "parameters"),
}
BROKEN = '<tool_call>{"name": "f", "arguments": {"a": '
THINKS = {"thinks": True}
CASES = [  # the reading, the text, and its reasoning, content and calls
    *(({"call_format": name}, text, "", "", [F, G]) for name, text in TWO_CALLS.items()),
    ({}, f"Sure.\n\n<tool_call>{G_JSON}</tool_call> Done. ", "", "Sure.\n\nDone.", [G]),
    ({}, f"<tool_call>{G_JSON}", "", "", [G]),
    ({}, '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', "", "", [G]),
    *(({}, text, "", text, []) for text in ("a <tool b \n", f"a {BROKEN}", "<think>a</think>")),
    *(({}, x, "", x, []) for x in (BROKEN + "NaN}}", '<tool_call>{"name": "h"}', BROKEN * 2000)),
    ({"call_format": "mistral"}, "[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}", "", "", [G]),
    *(({"call_format": "llama3_json"}, x, "", x, []) for x in (' {"name": "Al"}', f"a; {G_JSON}")),
    (THINKS, "\n<think>\nA </t\nB\n</think>\n\nC </think> ", "A </t\nB", "C </think> ", []),
    (
        THINKS,
        f"<think>{TWO_CALLS['hermes']}</think><tool_call>{G_JSON}",
        TWO_CALLS["hermes"],
        "",
        [G],
    ),
    (THINKS, "<think>cut sh", "cut sh", "", []),
    (THINKS, " <thing> <think>", "", " <thing> <think>", []),
    (THINKS | {"think_tags": MISTRAL_THINK}, "[THINK]A[/THINK]<think>", "A", "<think>", []),
    *(
        ({"call_format": "qwen3_xml"}, x, "", x, [])
        for x in (f"<tool_call>{F_XML[:-9]}", "<tool_call><function=h></function>")
    ),
    (THINKS, "<thi", "", "<thi", []),
    (THINKS | {"in_thought": True}, "A\n</think>B", "A", "B", []),
]


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_an_answer_splits_alike_however_it_arrives(case):
    fields, text, *want = case
    reading, rng = (
        Reading(**{"call_format": "hermes", "tools": {"f": {}, "g": {}}} | fields),
        random.Random(0),
    )
    for count in (0, 1, 2, 5, 20, 200):
        cuts = sorted(rng.sample(range(len(text)), min(count, len(text))))
        splitter, ends = Splitter(reading), zip([0, *cuts], [*cuts, None], strict=True)
        parts = [splitter.feed(text[a:b], final=b is None) for a, b in ends]
        reasoning, content, calls, spans = zip(*parts, strict=True)
        assert "".join(text[a:b] for some in spans for a, b in some if a < b) == want[1]
        found = [(call.name, json.loads(call.arguments)) for some in calls for call in some]
        assert ["".join(reasoning), "".join(content), found] == want


def test_arguments_keep_the_models_own_text():
    own = '{"city":"Málaga", "n": 98765432109876543210.5}'
    text = f'<tool_call>{{"name": "f", "arguments": {own}}}</tool_call>'
    assert Reading(call_format="hermes", tools={"f": {}}).split(text).calls[0].arguments == own


def test_plain_words_are_not_held_back():
    splitter = Splitter(Reading(call_format="hermes", tools={"f": {}}, thinks=True))
    assert splitter.feed("<think>a b", final=False).reasoning == "a b"
    assert splitter.feed("</think>c d <", final=False).content == "c d"


@pytest.mark.parametrize(
    ("template", "name", "want"),
    [
        ("<tool_call>", "auto", "hermes"),
        ("<tool_call>\n<function=", "auto", "qwen3_xml"),
        ("<tool_call><arg_key>", "auto", None),
        ("[TOOL_CALLS]", "auto", "mistral"),
        ("[TOOL_CALLS] [ARGS]", "mistral", "mistral_args"),
        ('ipython "parameters": ', "auto", "llama3_json"),
        ("", "auto", None),
        ("", "hermes", "hermes"),
    ],
)
def test_the_form_of_calls_comes_from_the_template(template, name, want):
    assert format_of([template], name) == want


MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
CITY = {"properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY["$defs"] = {"city": {"enum": [F[1]["city"], "Rome"]}}
TOOLS = [
    {
        "function": {
            "name": "f",
            "parameters": CITY | {"additionalProperties": False},
            "strict": True,
        }
    },
    {"function": {"name": "g"}},
]
EOS = 257


@pytest.fixture(params=["text", "special"])
def vocabulary(request, tmp_path):
    """A tokenizer and its grammars, in which markers are spelled out or are special tokens."""
    pytest.importorskip("llguidance")
    added = {260 + n: {"content": x, "special": True} for n, x in enumerate(MARKERS)}
    fields = {"added_tokens_decoder": added} if request.param == "special" else {}
    tokenizer = Tokenizer(vocabularies.byte_level(tmp_path, **fields))
    return tokenizer, Grammars(tokenizer, 266, [EOS])


def allowed(constraint, tokens):
    return np.flatnonzero(
        np.unpackbits(constraint.allowed_after(tokens).view("u1"), bitorder="little")
    )


@pytest.mark.parametrize("form", TWO_CALLS)
def test_any_walk_through_a_forced_grammar_is_read_as_valid_calls(vocabulary, form):
    (tokenizer, grammars), rng = vocabulary, random.Random(0)
    reading, seen = Reading(call_format=form, tools={"f": {}, "g": {}}), []
    grammar = chat_grammar(reading, ToolRules.of(TOOLS, "required"), None, grammars.marker)
    for _ in range(20):
        constraint, tokens = grammars.constraint(grammar), []
        text = Detokenizer(tokenizer, [], [], reading.markers)
        while (token := int(rng.choice(allowed(constraint, tokens)))) != EOS:
            tokens.append(token)
            text.add(token)
        _, content, calls, _ = reading.split("".join(text.pieces))
        assert calls and not content
        seen += [(call.name, json.loads(call.arguments)) for call in calls]
    assert all(call in (F, G, ("f", {"city": "Rome"})) for call in seen) and F in seen and G in seen


@pytest.mark.parametrize("form", TWO_CALLS)
def test_what_each_choice_of_tools_allows(vocabulary, form):
    tokenizer, grammars = vocabulary
    two = TWO_CALLS[form].replace(F[1]["city"], "Rome")
    end = {"mistral_args": "}", "qwen3_xml": "</tool_call>"}.get(form, "}}")
    one = two[: two.index(end)] + end + {"hermes": "\n</tool_call>", "mistral": "]"}.get(form, "")

    def accepts(text, choice=None, parallel=True, schema=None, **fields):
        rules = ToolRules.of(TOOLS, choice, parallel)
        reading = Reading(call_format=form, tools=rules.schemas, **fields)
        grammar = chat_grammar(reading, rules, answer_rule(schema, None, None), grammars.marker)
        constraint, ids = grammars.constraint(grammar), [*tokenizer.encode(text), EOS]
        return all(token in allowed(constraint, ids[:n]) for n, token in enumerate(ids))

    assert accepts(one) and accepts("No call.\n") and not accepts(one.replace("Rome", "Oslo"))
    assert accepts(one, "required") and not accepts("No call.", "required")
    assert accepts(two) == (form != "llama3_json") and not accepts(two, parallel=False)
    assert not accepts(one, {"type": "function", "function": {"name": "g"}})
    number = {"schema": {"type": "integer"}}
    assert accepts("12", **number) and accepts(one, **number) and not accepts("No.", **number)
    assert accepts(f"<think>\nHm <b>.\n</think>\n\n{one}", "required", thinks=True)
    assert accepts("12", thinks=True, **number) and not accepts("<think>12", thinks=True, **number)
    assert accepts("Hm.</think>12", thinks=True, in_thought=True, **number)
    person = {"schema": {"properties": {"name": {"type": "string"}}, "required": ["name"]}}
    assert accepts('{"name": "Al"}', **person) and accepts(one, **person)
    if THINK[0] not in tokenizer.special_tokens.values():  # A thought holds no special token.
        assert accepts(f"<think>Is it {one}?</think>No.", thinks=True)
    assert not accepts(f"<think>a</think>{one.replace('Rome', 'Oslo')}", thinks=True)
    assert not accepts("<think>a</think>b</think>12", thinks=True, **number)


TYPED = {
    "$defs": {"n": {"type": "integer", "minimum": 0, "maximum": 9}},
    "type": "object",
    "properties": {
        "text": {"type": "string", "maxLength": 3},
        "n": {"$ref": "#/$defs/n"},
        "maybe": {"anyOf": [{"enum": ["a", "1"]}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        "on": {"type": "boolean"},
    },
    "required": ["text", "n"],
}


@pytest.mark.parametrize(
    ("key", "text", "want"),
    [
        ("text", "007", '"007"'),
        ("text", "null", '"null"'),
        ("text", "\n  a\n", '"\\n  a\\n"'),
        ("n", "98765432109876543210", "98765432109876543210"),
        ("n", "many", '"many"'),
        ("maybe", "1", '"1"'),
        ("maybe", "None", "null"),
        ("flags", "[true]", "[true]"),
        ("on", "True", "true"),
        ("unknown", "NaN", '"NaN"'),
    ],
)
def test_an_xml_argument_is_typed_by_its_schema(key, text, want):
    reading = Reading(call_format="qwen3_xml", tools={"f": xml_calls.types_of(TYPED)})
    call = f"<tool_call>\n<function=f>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
    assert reading.split(call).calls == [("f", f'{{"{key}": {want}}}')]


def test_a_strict_xml_call_fits_its_schema_or_is_refused(vocabulary):
    jsonschema = pytest.importorskip("jsonschema")
    (tokenizer, grammars), rng, keys = vocabulary, random.Random(0), set()
    reading = Reading(call_format="qwen3_xml", tools={"f": xml_calls.types_of(TYPED)})

    def grammar(schema):
        tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
        return chat_grammar(reading, ToolRules.of(tools, "required", False), None, grammars.marker)

    for _ in range(30):
        constraint, tokens = grammars.constraint(grammar(TYPED)), []
        while (token := int(rng.choice(allowed(constraint, tokens)))) != EOS:
            tokens.append(token)
        (call,) = reading.split(tokenizer.decode(tokens)).calls
        jsonschema.validate(arguments := json.loads(call.arguments), TYPED)
        keys |= arguments.keys()
    assert keys == TYPED["properties"].keys()
    with pytest.raises(ValueError, match="pattern cannot be enforced"):
        grammar({"properties": {"a": {"type": "string", "pattern": "b"}}})
