"""Chat templates. The expected texts are what Transformers renders."""

import datetime
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BOS, EOS, edit_json, greedy, load, read_lines, write_lines
from vocabularies import SPECIAL, byte_fallback, byte_level

import lcattn
from lcattn.checkpoints.text.tokenizer import Tokenizer

ChatCompletionMessage = pytest.importorskip("openai.types.chat").ChatCompletionMessage

HI = [{"role": "user", "content": "Hi"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": x} for x in "AB"]}]
TOOLS = [{"type": "function", "function": {"name": "é<", "description": "x"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TURNS = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
CALLS = (
    "{% for m in messages %}{% if 'tool_calls' in m %}{{ m.tool_calls | length }}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}"
)


@pytest.fixture
def render(tmp_path):
    def render(template, messages=HI, **options):
        tokenizer = Tokenizer(byte_level(tmp_path, chat_template=template))
        return tokenizer.decode(tokenizer.apply_chat_template(messages, **options))

    return render


@pytest.mark.parametrize(
    ("template", "messages", "text"),
    [
        ("a{% generation %}{{ eos_token }}{% endgeneration %}b", HI, "a</s>b"),
        ("{% set x = 1 %}{% generation %}{% set x = 2 %}{% endgeneration %}{{ x }}", HI, "1"),
        (
            "{% for n in [1, 2] %}\n  {% if n > 1 %}{% break %}{% endif %}{{ n }}{% endfor %}",
            HI,
            "1",
        ),
        (
            "{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}",
            HI,
            "True True True",
        ),
        ("{{ {'b': 'é', 'a': 1} | tojson(separators=(',', ':')) }}", HI, '{"b":"é","a":1}'),
        (CALLS, [{"role": "assistant", "content": "x", "tool_calls": None}], "x"),
        (CALLS, [{"role": "assistant", "content": None, "tool_calls": [CALL]}], "1"),
        (CALLS, [ChatCompletionMessage(role="assistant", content="x")], "x"),
        ("{{ messages[0].content }}.", [{"role": "assistant", "content": None}], "None."),
        (CALLS, [{"role": "assistant", "content": "x", "tool_calls": []}], "x"),
        ("{{ messages[0].reasoning_content }}", [HI[0] | {"reasoning": "hm"}], "hm"),
        ("{% for x in messages[0].content %}[{{ x.text }}]{% endfor %}", PARTS, "[A][B]"),
    ],
)
def test_templates_render_as_in_transformers(render, template, messages, text):
    assert render(template, messages) == text


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].content }}",
        "{{ '' + messages[0].content }}",
        "{% if messages[0].content is string %}{{ messages[0].content }}{% endif %}",
    ],
)
def test_parts_are_joined_for_a_template_that_knows_only_strings(render, template):
    assert render(template, PARTS) == "A\nB"


def test_a_call_reaches_a_template_that_never_reads_calls(render):
    call = {"function": {"name": "f", "arguments": {"a": "é"}}}
    history = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    want = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
    assert render("{# <tool_call> #}{{ messages[0].content }}", history) == want
    with pytest.raises(ValueError, match="cannot write them"):
        render(TURNS, history)


def test_what_mistrals_templates_need(render):
    template = (
        "{% for m in messages %}{% if m.content | length and m.content is not string %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}{% endfor %}"
    )
    thought = {"role": "assistant", "content": "b", "reasoning_content": "a"}
    assert (
        render(template, [{"role": "assistant", "content": None}, thought]) == "[THINK]a[/THINK]b"
    )


def test_a_processors_template_serves_where_there_is_no_other(render, tmp_path):
    edit_json(tmp_path / "chat_template.json", chat_template="of the processor")
    assert (render(None), render("own")) == ("of the processor", "own")


def test_the_last_message_can_be_continued(render):
    messages = [*HI, {"role": "assistant", "content": "Hi "}]
    template = TURNS + "{{ '>' if add_generation_prompt }}"
    want = "<|start|>user:Hi<|end|><|start|>assistant:Hi "
    assert render(template, messages, continue_final_message=True) == want


def test_the_date_is_todays(render):
    before = datetime.date.today()
    assert render("{{ strftime_now('%F') }}") in (str(before), str(datetime.date.today()))


def test_tools_and_arguments_reach_the_template(render):
    template = "{{ tools | tojson }}{% if enable_thinking is false %}!{% endif %}"
    text = render(template, tools=TOOLS, chat_template_kwargs={"enable_thinking": False})
    assert text == json.dumps(TOOLS, ensure_ascii=False) + "!"
    with pytest.warns(UserWarning, match="does not read enable_thinkin, tools"):
        render(TURNS, tools=TOOLS, chat_template_kwargs={"enable_thinkin": False})


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates(render, tmp_path, in_files):
    sources = {"default": "d", "tool_use": "{{ tools | length }}", "rag": "r"}
    named = [{"name": name, "template": x} for name, x in sources.items()]
    if in_files:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "chat_template.jinja").write_text(sources.pop("default"))
        for name, source in sources.items():
            (tmp_path / "additional_chat_templates" / f"{name}.jinja").write_text(source)
        named = "unused"
    assert (render(named), render(named, tools=TOOLS)) == ("d", "1")
    assert render(named, chat_template_kwargs={"chat_template": "rag"}) == "r"
    with pytest.raises(ValueError, match="no chat template named 'x'"):
        render(named, chat_template_kwargs={"chat_template": "x"})


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("{{ 1 + 'a' }}", {}, "TypeError"),
        ("{{ 1 / 0 }}", {}, "ZeroDivisionError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", {}, "RecursionError"),
        ("{% if %}", {}, "refused"),
        ("{{ raise_exception('no system role') }}", {}, "no system role"),
        ("{{ x.today() }}", {"chat_template_kwargs": {"x": datetime.date.min}}, "no attribute"),
        (TURNS, {"tools": [print]}, "list of JSON schemas"),
        (TURNS, {"chat_template_kwargs": "a=1"}, "must map names"),
        (TURNS, {"messages": [{"role": "user", "content": [{"image": ""}]}]}, "only text parts"),
    ],
)
def test_whatever_goes_wrong_is_a_value_error(render, template, options, message):
    with pytest.raises(ValueError, match=message):
        render(template, **options)


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_special_tokens_in_users_text_stay_text(tmp_path, make):
    template = TURNS + "{{ tools[0].x | tojson(ensure_ascii=true) }}{{ documents[0] | upper }}"
    tokenizer = Tokenizer(make(tmp_path, chat_template=template))
    pieces = st.sampled_from([*SPECIAL, "<", "<|", "|>", "start", "s>", " ok", "\n", "1"])

    @settings(max_examples=100)
    @given(st.lists(pieces, max_size=8).map("".join))
    def check(text):
        options = {"tools": [{"x": text}], "chat_template_kwargs": {"documents": [text]}}
        messages = [{"role": "user", "content": text}]
        whole = f"<|start|>user:{text}<|end|>{json.dumps(text)}{text.upper()}"
        ids = tokenizer.apply_chat_template(messages, **options)
        assert tokenizer.decode(ids) == whole
        assert [token for token in ids if 256 <= token < 260] == [258, 259]
        parsed = tokenizer.apply_chat_template(messages, **options, allow_special_tokens=True)
        assert parsed == tokenizer.encode(whole)
        assert (ids == parsed) == all(token not in text for token in SPECIAL)

    check()


@pytest.mark.parametrize(
    ("flags", "counts"),
    [([], [5, 8, 1]), (["--raw"], [5, 7, 1]), (["--allow-special-tokens"], [4, 7, 1])],
)
def test_a_document_stays_text_and_a_raw_prompt_does_not(run, model, tmp_path, flags, counts):
    """As text, "</s>" is the two tokens ".s" here, and "<s>" is one."""
    (tmp_path / "doc").write_text("a</s>b")
    edit_json(
        model / "tokenizer.json",
        normalizer={"type": "Replace", "pattern": {"String": "/"}, "content": "."},
    )
    lines = [
        {"messages": [{"role": "user", "content": "a</s>b"}]},
        {"context_file": "doc", "prompt": "<s>"},
        {"prompt": [EOS]},
    ]
    source, output = write_lines(tmp_path / "in", lines), tmp_path / "out"
    run("batch", "--model", model, "--input", source, "--output", output, "--max-tokens=1", *flags)
    assert [
        x["prompt_tokens"] for x in sorted(read_lines(output), key=lambda x: x["line"])
    ] == counts


def test_tools_and_arguments_from_python_the_command_line_and_lines(run, model, tmp_path):
    template = (
        "{{ bos_token }}{{ tools[0].function.description }}{{ mode }}{{ messages[0].content }}"
    )
    edit_json(model / "tokenizer_config.json", chat_template=template)
    llm, options = load(model), {"tools": TOOLS, "chat_template_kwargs": {"mode": "ab"}}
    (want,) = llm.generate([BOS, *llm.tokenizer.encode("xabHi")], greedy(6))
    assert llm.chat(HI, greedy(6), **options)[0].token_ids == want.token_ids
    assert "".join(llm.stream(HI, greedy(6), **options)) == want.text
    with pytest.raises(ValueError, match="not a conversation"):
        llm.stream("Hi", tools=TOOLS)

    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    flags = ["--tools", tmp_path / "tools.json", '--chat-template-kwargs={"mode": "ab"}']
    status, out, _ = run("generate", "--model", model, "--prompt=Hi", "--max-tokens=6", *flags)
    assert (status, out) == (0, want.text + "\n")

    body = {"messages": HI} | options
    own = [
        {"prompt": "Hi"} | options,
        {"custom_id": 1, "url": "/v1/chat/completions", "body": body},
    ]
    for name, lines, job in (("own", own, {}), ("job", [{"prompt": "Hi"}], options)):
        source = write_lines(tmp_path / "in", lines)
        lcattn.run_batch(source, tmp_path / name, model, greedy(6), backend="xla", **job)
        assert (tmp_path / name).read_text().count(json.dumps(want.text)) == len(lines)


def test_eval_turns_thinking_off(run, model, tmp_path):
    check = "{% if enable_thinking is not false %}{{ raise_exception('thinks') }}{% endif %}"
    edit_json(model / "tokenizer_config.json", chat_template=check + "{{ messages[0].content }}")
    flags = ["--lengths=256", "--depths=0", "--output", tmp_path]
    assert run("eval", "needle", "--model", model, *flags)[0] == 0
    assert "thinks" in run("generate", "--model", model, "--prompt=Hi")[2]
