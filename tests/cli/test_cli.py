"""The command line."""

import ctypes
import json
import re
import subprocess
import types

import pytest
import workloads
from support import (
    ALPHABET,
    BOS,
    PUBLISHED,
    copy_model,
    greedy,
    load,
    needs_published,
    process,
)

from lcattn.engine.memory import card_memory


def answer(model, prompt, count, **options):
    tokens = (
        load(model, **options)
        .generate([ALPHABET.index(c) for c in prompt], greedy(count))[0]
        .token_ids
    )
    return "".join(ALPHABET[token] for token in tokens if token < BOS) + "\n"


@pytest.mark.slow
def test_a_fresh_process_prints_the_answer_and_no_noise(model, tmp_path):
    options = ["--model", model, "--prompt=Hello", "--max-tokens=9", "--backend=xla"]
    command = process("-m", "lcattn", "generate", *options, cache=tmp_path)
    done = subprocess.run(**command, capture_output=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, answer(model, "Hello:", 9))
    *progress, summary = filter(str.strip, done.stderr.splitlines())
    assert summary.startswith("6 tokens in, 9 out (cut at --max-tokens)") and "Dense()" in summary
    assert [line for line in progress if "%|" not in line] == []
    assert list((tmp_path / "lcattn" / "jax").iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_as_windows_saves_it(run, model, tmp_path, encoding):
    (tmp_path / "p.txt").write_text("ab\ncd", encoding, newline="\r\n")
    status, out, _ = run(
        "generate",
        "--model",
        model,
        "--prompt-file",
        tmp_path / "p.txt",
        "--raw",
        "--max-tokens",
        9,
    )
    assert (status, out) == (0, answer(model, "ab\ncd", 9))


@pytest.mark.parametrize(
    ("flag", "value", "options"),
    [
        ("--dual-chunk", "768,128", {"dual_chunk": "768,128"}),
        ("--attention", "sliding-window:64,4", {"pattern": "window:64,4"}),
    ],
)
def test_reading_past_the_trained_length(run, model, flag, value, options):
    prompt = ALPHABET * 20
    status, out, _ = run(
        "generate", "--model", model, "--prompt", prompt, "--raw", "--max-tokens", 5, flag, value
    )
    assert (status, out) == (0, answer(model, prompt, 5, max_model_len=2048, **options))


def test_samples_and_logprobs_are_printed_after_the_answer(run, model):
    flags = ["--n=2", "--logprobs=1", "--logit-bias=0=100", "--max-tokens=2", "--ignore-eos"]
    status, out, error = run("generate", "--model", model, "--prompt=Hi", "--backend=xla", *flags)
    row = r'"a" -\d+\.\d{3}\t"\S+" -\d\.\d{3}\n'
    assert re.fullmatch(rf"aa\n\n{row}{row}\n--- Sample 2 ---\naa\n\n{row}{row}", out)
    assert status == 0 and "3 tokens in, 4 out" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "exactly one of --prompt"),
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt-file", "absent.txt"], "cannot read absent.txt"),
        (["--prompt", "a" * 2000], "2,001 tokens"),
        (
            ["--prompt", "abc", "--max-model-len", "5", "--max-tokens", "9"],
            "raise max_model_len (--max-model-len) to 13",
        ),
        (["--prompt", "a", "--attention", "sparse"], "unknown attention pattern 'sparse'"),
        (["--prompt", "a", "--attention", "dense", "--patterns", "p.json"], "give one"),
        (["--prompt", "a", "--dual-chunk", "64"], "CHUNK_SIZE,LOCAL_SIZE"),
        (["--prompt", "a", "--temperature", "nan"], "temperature=nan"),
        (["--prompt", "a", "--logit-bias", "a:1"], "must be ID=AMOUNT"),
    ],
)
def test_a_mistake_is_one_message_before_the_weights_load(run, model, arguments, message):
    for shard in model.glob("*.safetensors"):
        shard.unlink()
    status, out, error = run("generate", "--model", model, *arguments)
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error


def test_inspect_needs_only_the_config(run, tmp_path):
    folder = copy_model("mistral-window", tmp_path / "model")
    (folder / "model.safetensors").unlink()
    report = json.loads(run("inspect", "--model", folder, "--json", "--dtype", "bfloat16")[1])
    assert report["cache_bytes_per_token"] == 2 * 2 * 2 * 8 * 2
    assert (report["windows"], report["fits"]) == ([20, 20], True)
    assert "20 tokens in 2 layers" in run("inspect", "--model", folder)[1]


@needs_published
def test_inspect_says_where_a_million_tokens_fit(run):
    command = [
        "inspect",
        "--model",
        PUBLISHED / "configs" / "Qwen2.5-7B-Instruct-1M.COMPOSITE",
        "--json",
    ]
    big, small = (json.loads(run(*command, "--memory-gib", size)[1]) for size in (79, 40))
    assert big["fits"] and not small["fits"] and big["longest_sequence"]["H100"] == 1_010_000


@pytest.mark.parametrize(
    ("card", "gib", "layers"), [("12 GiB", 11.6, 12), ("24 GiB", 23.5, 28), ("48 GiB", 44.4, 28)]
)
def test_inspects_settings_for_a_small_card_fit_it(run, tmp_path, card, gib, layers):
    config = workloads.QWEN_7B_1M | {"num_hidden_layers": layers}
    (tmp_path / "config.json").write_text(json.dumps(config))
    table = run("inspect", "--model", tmp_path)[1]
    flags = re.search(f"Longest on {card} .* faster with (.*)", table)[1].split()
    report = json.loads(
        run("inspect", "--model", tmp_path, "--json", "--memory-gib", gib, *flags)[1]
    )
    assert report["fits"] and report["max_model_len"] > 32768
    assert 0.75 * gib < report["peak_bytes"] / 2**30 < gib - 1.5


@pytest.mark.parametrize(
    ("sizes_gib", "shares_memory", "fraction"),
    [([], 0, 0.97), ([79.1], 0, 0.97), ([79.1, 11.6], 0, 0.87), ([23.5], 0, 0.93), ([128], 1, 0.7)],
)
def test_commands_leave_cuda_and_the_host_room(monkeypatch, sizes_gib, shares_memory, fraction):
    def give(pointer, value):
        pointer._obj.value = value
        return 0

    driver = types.SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: give(count, len(sizes_gib)),
        cuDeviceGet=give,
        cuDeviceGetAttribute=lambda is_integrated, *_: give(is_integrated, shares_memory),
        cuDeviceTotalMem_v2=lambda size, n: give(size, int(sizes_gib[n.value] * 2**30)),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    assert card_memory.fraction_to_take() == fraction
    assert len(card_memory.fractions_of_cards()) == len(sizes_gib)


@needs_published
def test_inspect_gives_the_memory_of_each_device(run):
    command = ["inspect", "--model", PUBLISHED / "configs" / "Qwen2.5-7B-Instruct-1M.COMPOSITE"]
    one, four = (json.loads(run(*command, "--json", "--tensor-parallel", n)[1]) for n in (1, 4))
    assert four["weight_bytes"] == pytest.approx(one["weight_bytes"] / 4, rel=0.001)
    assert (four["cache_bytes_per_token"], one["cache_bytes_per_token"]) == (14336, 57344)
    assert four["unpadded_tensor_parallel"] == [1, 2, 4, 28]
    assert "use 1 to 28" in run(*command, "--tensor-parallel", 32)[2]
