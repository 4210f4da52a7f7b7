"""Batch jobs in one process: their lines, their results, and resuming."""

import json
import time
import tracemalloc

import filelock
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ALPHABET, chain_of_references, edit_json, greedy, load, read_lines, write_lines

import lcattn
from lcattn.batch import lines

TWO = [{"id": 7, "prompt": "Hello"}, {"id": "é", "prompt": 'a "],{\\" b'}]
CHAT = {"method": "POST", "url": "/v1/chat/completions"}


@pytest.fixture
def job(model, tmp_path):
    """Runs some lines, and returns the summary and the records."""

    def job(requests, params=greedy(6), **options):  # noqa: B008
        source, output = write_lines(tmp_path / "in.jsonl", requests), tmp_path / "out.jsonl"
        options |= {"progress": False, "backend": "xla"}
        return lcattn.run_batch(source, output, model, params, **options), read_lines(output)

    return job


def drop_weights(model):
    for shard in model.glob("*.safetensors"):
        shard.unlink()


def test_plain_lines_get_the_answers_of_the_llm(job, model, tmp_path):
    (tmp_path / "doc.txt").write_text(document := ALPHABET * 9)
    (tmp_path / "q.txt").write_text("Why?", "utf-16")
    summary, records = job(
        [
            {"id": 1, "prompt": "Who?", "context_file": "doc.txt"},
            {"prompt": "Hi", "max_tokens": 2.0, "seed": None},
            {"id": 3, "prompt_file": "q.txt", "context_file": "doc.txt"},
            {"id": 4, "messages": [{"role": "user", "content": "Hi"}]},
            {"id": 5, "prompt": [1, 2, 3]},
        ]
    )
    prompts = [f"{document}\n\nWho?:", "Hi:", f"{document}\n\nWhy?:", "Hi:", [1, 2, 3]]
    want = load(model).generate(prompts, [greedy(n) for n in (6, 2, 6, 6, 6)])
    records.sort(key=lambda record: record["line"])
    assert [record["id"] for record in records] == [1, "line-2", 3, 4, 5]
    for record, result in zip(records, want, strict=True):
        assert (record["text"], record["prompt_tokens"]) == (result.text, result.prompt_tokens)
        assert (record["completion_tokens"], record["error"]) == (len(result.token_ids), None)
    assert (summary.answered, summary.failed, summary.cached_tokens) == (5, 0, 512)


def test_openai_lines_get_openai_results(job, model):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    requests = [
        {"custom_id": "a", **CHAT, "body": {"model": "gpt", "messages": messages, "n": 1}},
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "Hi:"}},
        {"custom_id": "c", **CHAT, "body": {"messages": messages, "best_of": 2}},
        "{broken",
    ]
    with pytest.warns(UserWarning, match="lines ask for model 'gpt'"):
        records = {record["custom_id"]: record for record in job(requests)[1]}
    a, b, c, broken = (records[name]["response"] for name in ("a", "b", "c", None))
    text = load(model).generate("Hi:", greedy(6))[0].text
    assert a["body"]["choices"][0]["message"] == {"role": "assistant", "content": text}
    assert (b["body"]["choices"][0]["text"], b["body"]["usage"]["total_tokens"]) == (text, 9)
    assert [x["status_code"] for x in (a, b, c, broken)] == [200, 200, 400, 400]
    assert c["body"]["error"]["message"] == "line 3: best_of=2 is not supported; leave it out"


def test_openai_lines_sample_by_default_and_plain_lines_follow_the_checkpoint(job):
    body = {"prompt": "Hi:", "n": 3, "top_p": 0.9, "seed": 1}
    lines = [{"custom_id": "a", "url": "/v1/completions", "body": body}, {"id": "b"} | body]
    by_id = {
        x.get("custom_id", x["id"]): x for x in job(lines, lcattn.SamplingParams(max_tokens=6))[1]
    }
    assert len({x["text"] for x in by_id["a"]["response"]["body"]["choices"]}) == 3
    assert len({x["text"] for x in by_id["b"]["samples"]}) == 1


def test_samples_and_logprobs_come_in_openais_shapes(job, model):
    messages = [{"role": "user", "content": "Hi"}]
    fields = {
        "n": 2,
        "temperature": 1,
        "top_k": 9,
        "seed": 3,
        "logit_bias": {"4": 2.5},
        "presence_penalty": 1,
    }
    chat = {"messages": messages, "logprobs": True, "top_logprobs": 2}
    requests = [
        {"custom_id": "chat", **CHAT, "body": fields | chat},
        {
            "custom_id": "text",
            "url": "/v1/completions",
            "body": fields | {"prompt": "Hi:", "logprobs": 0},
        },
        {"id": "plain", "prompt": "Hi", "logprobs": 2} | fields,
        {"custom_id": "bad", **CHAT, "body": {"messages": messages, "top_logprobs": 2}},
    ]
    summary, records = job(requests)
    by_id = {record.get("custom_id", record["id"]): record for record in records}
    (want,) = load(model).generate("Hi:", lcattn.SamplingParams(max_tokens=6, logprobs=2, **fields))
    names = [*ALPHABET, "<s>", "</s>"]
    chat, text = (by_id[name]["response"]["body"] for name in ("chat", "text"))
    assert (summary.answered, summary.completion_tokens, chat["usage"]["completion_tokens"]) == (
        3,
        36,
        12,
    )
    for n, sample in enumerate(want.samples):
        pieces, logprobs = (
            [names[x] for x in sample.token_ids],
            pytest.approx(sample.logprobs, abs=1e-4),
        )
        choice = chat["choices"][n]
        content = choice["logprobs"]["content"]
        assert (choice["index"], choice["message"]["content"]) == (n, sample.text)
        shown = [at for at, token in enumerate(sample.token_ids) if token < len(ALPHABET)]
        assert [(x["token"], bytes(x["bytes"]).decode(), x["logprob"]) for x in content] == [
            (pieces[at], pieces[at], pytest.approx(sample.logprobs[at], abs=1e-4)) for at in shown
        ]
        assert [x["token"] for x in content[0]["top_logprobs"]] == [
            names[x] for x in sample.top_logprobs[shown[0]]
        ]
        legacy = text["choices"][n]["logprobs"]
        assert (legacy["tokens"], legacy["token_logprobs"]) == (pieces, logprobs)
        assert [list(top) for top in legacy["top_logprobs"]] == [[x] for x in pieces]
        assert legacy["text_offset"] == [len("".join(pieces[:at])) for at in range(6)]
        plain = by_id["plain"]["samples"][n]
        assert (plain["token_ids"], plain["logprobs"]) == (sample.token_ids, logprobs)
    assert "needs logprobs to be true" in by_id["bad"]["error"]["message"]
    assert job(requests)[0].resumed == 3
    with pytest.raises(ValueError, match="another prompt or sampling"):
        job([*requests[:2], requests[2] | {"n": 3}])


def test_bad_lines_get_one_error_each_without_the_weights(job, model, monkeypatch):
    monkeypatch.setattr(lines, "MAX_CHARACTERS", 300_000)
    cases = [
        ("[1, 2]", "must be an object"),
        ('{"prompt": "a"', "not valid JSON"),
        ({"id": "x", "promt": "a"}, "unknown field 'promt'; did you mean prompt?"),
        ({"id": "x", "prompt": "a"}, "id 'x' is also on line 3"),
        ({"id": [], "prompt": "a"}, "must be a string or a number"),
        ({"prompt": "a" * 2000}, "2,001 tokens"),
        ({"prompt": "a" * 400_000}, "over 300,000 characters"),
        ("[" * 100_000, "nested more than 32 deep"),
        ('{"prompt": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32 deep"),
        ('{"prompt": "a", "prompt": "b"}', "'prompt' twice"),
        ({"prompt": "a", "messages": []}, "give one of"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": {"a": 1}}, "must be a string or a list of token ids"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"messages": [{"role": "user"}]}, "must be like"),
        ({"prompt": "a", "json_schema": chain_of_references(3000)}, "nested too deeply"),
        ({"prompt": "a", "temperature": "hot"}, "temperature='hot'"),
        ({"prompt": "a", "context_file": "absent.txt"}, "absent.txt is not a file"),
    ]
    drop_weights(model)
    edit_json(model / "generation_config.json", eos_token_id=63)
    summary, records = job([line for line, _ in cases])
    assert (summary.failed, summary.answered) == (len(cases), 0)
    for number, (record, (_, message)) in enumerate(zip(records, cases, strict=True), 1):
        assert record["line"] == number and message in record["error"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(json.dumps(x, ensure_ascii=False) for x in TWO),
        "\n \n" + "\n\n".join(map(json.dumps, TWO)) + "\n\n",
        json.dumps(TWO),
        json.dumps(TWO, indent=2) + "\n",
        "\n".join(json.dumps(x, indent=2) for x in TWO),
    ],
    ids=["no final newline", "blank lines", "array", "indented array", "indented objects"],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "in").write_text(text, encoding, newline="\r\n")
    assert [line.parse() for line in lines.read(tmp_path / "in")] == TWO


def test_any_array_is_cut_where_json_would_cut_it(tmp_path, monkeypatch):
    text = st.text('\\"[]{},\n a', max_size=8)
    values = st.recursive(text, lambda x: st.lists(x, max_size=3), max_leaves=4)

    @given(st.lists(st.dictionaries(text, values), max_size=4), st.integers(2, 9), st.booleans())
    def check(items, chunk, indented):
        monkeypatch.setattr(lines, "_CHUNK", chunk)
        (tmp_path / "in").write_text(json.dumps(items, indent=1 if indented else None))
        assert [line.parse() for line in lines.read(tmp_path / "in")] == items

    check()


def test_damage_spoils_only_its_own_line(tmp_path):
    (tmp_path / "a").write_bytes(b'{"a": 1}\n{"a": "\xe9"}\n{"a": 3}')
    (tmp_path / "b").write_bytes(b'[{"a": 1},\n{"a": oops},\n{"a": 3}]')
    for name in "ab":
        first, bad, last = lines.read(tmp_path / name)
        assert (first.parse(), bad.number, last.parse()) == ({"a": 1}, 2, {"a": 3})
        with pytest.raises(ValueError, match="not valid"):
            bad.parse()


def test_a_rerun_repairs_a_torn_line_and_repeats_nothing(run, model, tmp_path):
    requests = [{"prompt": "a"}, {"prompt": "b" * 2000}, {"prompt": "c"}, "{", {"prompt": "d"}]
    source, output = write_lines(tmp_path / "in", requests), tmp_path / "out"
    command = ["batch", "--model", model, "--input", source, "--output", output, "--max-tokens=4"]
    assert run(*command)[0] == 1
    whole = output.read_bytes()
    output.write_bytes(whole[:-50])
    status, out, _ = run(*command)
    assert status == 1 and out.startswith("1 answered, 2 already done, 2 failed")
    assert sorted(output.read_bytes().splitlines()) == sorted(whole.splitlines())

    requests[1], requests[3] = {"prompt": "b"}, {"prompt": "e"}
    write_lines(source, requests)
    assert run(*command)[0] == 0
    assert sorted((x["line"], x["error"]) for x in read_lines(output)) == [
        (n, None) for n in range(1, 6)
    ]


def test_results_of_another_job_are_never_mixed_in(job, model, tmp_path):
    (tmp_path / "doc.txt").write_text("abc")
    requests = [{"id": 1, "prompt": "a", "context_file": "doc.txt"}]
    job(requests)
    before = (tmp_path / "out.jsonl").read_bytes()

    def refused(message, *arguments, **options):
        with pytest.raises(ValueError, match=message):
            job(*arguments, **options)
        assert (tmp_path / "out.jsonl").read_bytes() == before

    refused("another prompt or sampling", [requests[0] | {"prompt": "b"}])
    refused("another prompt or sampling", requests, greedy(7))
    refused("no longer in the input", [{"id": 2, "prompt": "a"}])
    refused(r"pattern was Dense\(\), and now it is Adaptive", requests, pattern="adaptive")
    with filelock.FileLock(tmp_path / ".out.jsonl.lock"):
        refused("another job is writing", requests)
    assert job(requests)[0].resumed == 1
    (tmp_path / "doc.txt").write_text("abd")
    refused("another prompt or sampling", requests)
    edit_json(model / "config.json", rms_norm_eps=0.1)
    refused("model was", requests)


def test_other_files_are_never_overwritten(model, tmp_path):
    source = write_lines(tmp_path / "in", TWO)
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "notes").write_text("my notes")
    write_lines(tmp_path / "newer", [{"id": 7, "error": None, "lcattn": {"version": 3}}])
    for name, message in (
        ("link", "is the input"),
        ("notes", "not a result"),
        ("newer", "upgrade"),
    ):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=message):
            lcattn.run_batch(source, tmp_path / name, model, backend="xla")
        assert (tmp_path / name).read_bytes() == before


@pytest.mark.slow
def test_ten_times_the_lines_take_ten_times_the_time_and_no_more_memory(model, tmp_path):
    def measure(count, name):
        requests = ({"prompt": f"{ALPHABET}{n}", "max_tokens": 1} for n in range(count))
        source = write_lines(tmp_path / f"{name}.in", requests)
        tracemalloc.start()
        started = time.process_time()
        summary = lcattn.run_batch(source, tmp_path / name, model, progress=False, backend="xla")
        seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert summary.answered == count
        return seconds, peak

    _, small, large = measure(256, "warm"), measure(256, "small"), measure(2560, "large")
    assert large[0] < 13 * small[0] and large[1] < 1.5 * small[1]


def test_no_line_ends_the_job(job, model, tmp_path):
    template = "{{ messages[0].content }}{{ 1 + messages[0].get('n', 1) }}"
    edit_json(model / "tokenizer_config.json", chat_template=template)
    (tmp_path / "~draft.txt").write_text("Draft")
    (tmp_path / "blank.txt").write_text(" \n", "utf-16")
    cases = [
        ({"messages": [{"role": "user", "content": "a", "n": "x"}]}, "TypeError"),
        ({"messages": [{"role": "user", "content": "a", "n": None}]}, None),
        ({"prompt": "a", "context_file": "~draft.txt"}, None),
        ({"prompt": "a", "context_file": "blank.txt"}, "blank.txt is empty"),
        ({"prompt": "a", "context_file": "a\0b"}, "is not a file"),
        ({"prompt": "a", "context_file": "s3://bucket/x"}, "s3://bucket/x is a URL"),
        ({"prompt": "a", "context_file": "x" * 5000}, "line 7"),
        ({"prompt": "a", "temperature": 10**400}, "temperature="),
        ({"prompt": [10**30]}, "token ids"),
        ({"prompt": "a", "stop": 5, "seed": -1}, "stop=5"),
        ({"prompt": "a", "logit_bias": {"x": 1}}, "token id"),
    ]
    records = sorted(job([line for line, _ in cases])[1], key=lambda record: record["line"])
    for record, (_, message) in zip(records, cases, strict=True):
        assert message in record["error"] if message else record["error"] is None


def test_a_data_sets_own_columns(job, tmp_path):
    own = {"answer": "42", "url": "x", "metadata": {"a": [1]}}
    requests = [{"prompt": "a"} | own, {"prompt": "a", "max_token": 1} | own]
    failed, answered = job(requests, keep_fields=["answer", "url"])[1]
    assert own.items() <= answered.items() and own.items() <= failed.items()
    assert answered["error"] is None and "did you mean max_tokens?" in failed["error"]
    (tmp_path / "out.jsonl").unlink()
    assert "--keep-field" in job([{"prompt": "a", "index": 1}])[1][0]["error"]
    with pytest.raises(ValueError, match="'text' cannot be kept"):
        job(requests, keep_fields=["text"])


@pytest.mark.parametrize(
    "text",
    [
        '[\n{"prompt": "a",\n{"prompt": "b"},\n{"prompt": "c"},\n{"prompt": "d"}\n]',
        '[\n{"prompt": "a},\n{"prompt": "b"}]',
        '[\n{"prompt": [1, 2},\n{"prompt": "b"}]',
        '\n{\n"prompt": "a"\n{\n"prompt": "b"\n}',
    ],
)
def test_a_request_that_would_swallow_the_rest_is_named_before_any_work(job, tmp_path, text):
    with pytest.raises(ValueError, match=r"on line 2 .* is never closed"):
        job([text])
    assert not (tmp_path / "out.jsonl").exists()


def test_an_array_that_is_cut_short_spoils_only_its_last_value(tmp_path):
    (tmp_path / "in").write_text('[{"a": 1},\n{"messages": [{"role": "us')
    first, last = lines.read(tmp_path / "in")
    assert (first.parse(), last.number) == ({"a": 1}, 2)
