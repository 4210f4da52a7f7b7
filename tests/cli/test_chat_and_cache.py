"""`lcattn chat`, `lcattn cache`, and `--cache-dir` in the other commands."""

import io
import json
import re

import pytest
from serving import KEY, URL, Served
from support import greedy, load, read_lines

from lcattn.cli import generate
from lcattn.engine.cache import tiers

DOCUMENT = "Some words about a cat. " * 24
FLAGS = ["--max-tokens=3", "--temperature=0", "--backend=xla"]


@pytest.fixture
def document(tmp_path):
    (tmp_path / "document").write_text(DOCUMENT)
    return tmp_path / "document"


def cached(errors):
    return [int(n or 0) for n in re.findall(r"tokens in(?: \((\d+) cached)?", errors)]


def test_a_chat_reads_its_document_once_and_remembers_its_turns(
    run, byte_model, document, monkeypatch
):
    monkeypatch.setattr("sys.stdin", io.StringIO("Who?\n\nWhy?\n"))
    status, out, errors = run("chat", byte_model, "--context-file", document, "--system=Hi", *FLAGS)
    llm, answers = load(byte_model), []
    messages = [{"role": "system", "content": "Hi"}]
    for turn in (f"{DOCUMENT}\n\nWho?", "Why?"):
        messages.append({"role": "user", "content": turn})
        answers += llm.chat(messages, greedy(3))
        messages.append({"role": "assistant", "content": answers[-1].text})
    assert (status, out) == (0, "".join(f"{x.text}\n" for x in answers))
    assert cached(errors) == [0, 512] and f"{answers[1].prompt_tokens} tokens in" in errors


def test_a_turn_that_is_stopped_or_too_long_loses_nothing(run, byte_model, document, monkeypatch):
    monkeypatch.setattr(generate, "_lines", lambda: iter(["Stop", "a" * 9000, "Who?"]))
    monkeypatch.setattr("sys.stdin", type("Terminal", (), {"isatty": lambda _: True})())
    answer, prompts = generate._answer, []

    def stopped_at_first(engine, samples):
        prompts.append(engine.processor.prompts.tokenizer("").decode(samples[0].prompt))
        if len(prompts) == 1:
            raise KeyboardInterrupt
        return answer(engine, samples)

    monkeypatch.setattr(generate, "_answer", stopped_at_first)
    status, _, errors = run("chat", byte_model, "--context-file", document, *FLAGS)
    assert status == 0 and "Stopped" in errors and "maximum context length" in errors
    assert f"{DOCUMENT}\n\nWho?" in prompts[1] and "Stop" not in prompts[1]


@pytest.mark.slow
@pytest.mark.usefixtures("short_documents")
def test_commands_share_a_folder_that_can_be_listed_and_cleared(
    run, byte_model, document, tmp_path
):
    def finished(*arguments):
        result = run(*arguments)
        tiers._writer.submit(int).result()  # A process waits for this when it exits.
        assert result[0] == 0, result
        return result

    flags = ["--model", byte_model, "--cache-dir", folder := tmp_path / "kv", *FLAGS]
    ask = ["generate", "--context-file", document, "--prompt=Who?", *flags]
    (_, cold, first), (_, warm, second) = finished(*ask), finished(*ask)
    assert cold == warm and cached(first + second) == [0, 512]
    (tmp_path / "in").write_text(json.dumps({"context_file": str(document), "prompt": "Why?"}))
    finished("batch", "--input", tmp_path / "in", "--output", tmp_path / "out", *flags)
    assert read_lines(tmp_path / "out")[0]["cached_tokens"] == 512

    assert re.search(rf"{byte_model}.*: 512 tokens", finished("cache", folder)[1])
    assert "Deleted" in finished("cache", folder, "--clear")[1]
    assert cached(finished(*ask)[2]) == [0]
    assert "give a folder that was used" in run("cache", tmp_path)[2]


@pytest.mark.slow
@pytest.mark.usefixtures("short_documents")
def test_a_restarted_server_finds_each_clients_own_pages(byte_model, tmp_path):
    def ask(served, key=KEY, **fields):
        body = {"model": "tiny", "prompt": DOCUMENT, "max_tokens": 1} | fields
        reply = served.http.post(URL, json=body, headers={"Authorization": f"Bearer {key}"})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Served(byte_model, cache_dir=tmp_path).running() as served:
        assert [ask(served), ask(served)] == [0, 512]
    with Served(byte_model, cache_dir=tmp_path).running() as served:
        assert ask(served, "other-key") == ask(served, cache_salt="a") == ask(served, user="b") == 0
        assert [ask(served), ask(served)] == [512, 512]
        hits = [served.metric(f'cache_hit_tokens{{tier="{x}"') for x in ("device", "host", "disk")]
        assert hits == [512, 0, 512]
