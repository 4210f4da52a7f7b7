"""What a request can ask for: samples, log-probabilities, penalties, scores and a pattern."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from support import (
    ALPHABET,
    BOS,
    FIXTURES,
    add_tokenizer,
    copy_model,
    edit_json,
    expected,
    greedy,
    load,
    random_prompt,
    shared_llm,
    tokens,
)

import lcattn
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.checkpoints.hub import DEFAULT_MODEL
from lcattn.engine.scheduler.scheduler import Scheduler

PROMPT, GREEDY = (expected("qwen3")[key] for key in ("prompt", "greedy"))


@pytest.fixture
def computed(monkeypatch):
    """Gains the length of each chunk that is computed."""
    lengths, schedule = [], Scheduler.schedule

    def watched(self):
        batch = schedule(self)
        lengths.extend(chunk.end - chunk.start for chunk in batch.chunks)
        return batch

    monkeypatch.setattr(Scheduler, "schedule", watched)
    return lengths


@pytest.mark.parametrize("name", ["qwen3", "mistral-window"])
def test_logprobs_equal_transformers_before_temperature_and_penalties(name):
    llm, case = shared_llm(name), expected(name)
    want = np.array(expected(name, "greedy_log_probabilities.json"))
    (result,) = llm.generate(case["prompt"], greedy(24, logprobs=5))
    np.testing.assert_allclose(result.logprobs, want.max(1), atol=1e-3)
    assert [list(top) for top in result.top_logprobs] == np.argsort(-want)[:, :5].tolist()
    got = [list(top.values()) for top in result.top_logprobs]
    np.testing.assert_allclose(got, -np.sort(-want)[:, :5], atol=1e-3)

    rare = int(want[0].argmin())
    params = lcattn.SamplingParams(
        max_tokens=1, temperature=0.5, top_k=9, logit_bias={rare: 100}, logprobs=0
    )
    (result,) = llm.generate(case["prompt"], params)
    assert (result.token_ids, result.top_logprobs) == ([rare], [{}])
    assert result.logprobs == pytest.approx([want[0, rare]], abs=1e-3)


@pytest.mark.parametrize(("name", "cut"), [("qwen3", 1), ("qwen3", 256), ("mistral-window", 270)])
def test_continuations_equal_transformers_on_one_prefill(name, cut, computed):
    llm, case = shared_llm(name), expected(name)
    llm.clear_cache()
    prompt, want = case["prompt"], case["log_probabilities"]
    lengths = (1, 300 - cut, 7)
    scored = llm.score_continuations(prompt[:cut], [prompt[cut : cut + n] for n in lengths])
    for length, one in zip(lengths, scored, strict=True):
        np.testing.assert_allclose(one.logprobs, want[cut - 1 :][:length], atol=1e-3)
    assert sum(computed) == cut + sum(lengths) - len(lengths)


def test_is_greedy_holds_only_for_the_greedy_answer():
    off = [*GREEDY[:5], (GREEDY[5] + 1) % 64]
    scored = shared_llm("qwen3").score_continuations(PROMPT, [GREEDY, off, GREEDY[:1]])
    assert [one.is_greedy for one in scored] == [True, False, True]
    want = np.max(expected("qwen3", "greedy_log_probabilities.json"), axis=1)
    np.testing.assert_allclose(scored[0].logprobs, want, atol=1e-3)


def test_samples_differ_repeat_and_take_one_prefill(computed):
    llm = shared_llm("qwen3")
    llm.clear_cache()
    params = lcattn.SamplingParams(max_tokens=9, temperature=2, top_k=30, seed=5, n=4)
    (result,) = llm.generate(PROMPT, params)
    assert sum(computed) == len(PROMPT) and result.samples[0] is result
    assert len({tuple(answer) for answer in tokens(result.samples)}) == 4
    assert tokens(llm.generate(PROMPT, params)[0].samples) == tokens(result.samples)
    (alone,) = llm.generate(PROMPT, dataclasses.replace(params, n=1))
    assert tokens(alone.samples) == [result.token_ids]
    assert (
        json.loads(json.dumps(vars(alone)))["token_ids"] == dataclasses.asdict(alone)["token_ids"]
    )


def test_penalties_and_bias_follow_their_definition():
    llm, bias = shared_llm("qwen3"), {7: 1.5, 30: -100.0}
    fields = {"repetition_penalty": 1.2, "presence_penalty": -2.5, "frequency_penalty": 0.7}
    jobs = [greedy(30, logit_bias=bias, **fields), greedy(24)]
    answer, plain = tokens(llm.generate([[1, 2, 3], PROMPT], jobs))
    assert plain == GREEDY and len(set(answer)) < len(answer)
    whole = [1, 2, 3, *answer]
    logits = jax.jit(functools.partial(type(llm.model).__call__, backend="xla"))(
        llm.model, np.array([whole])
    )
    for n in range(3, 33):
        row = np.array(logits[0, n - 1]) + [bias.get(token, 0) for token in range(64)]
        row = np.where(np.isin(range(64), whole[:n]), np.minimum(row / 1.2, row * 1.2), row)
        counts = np.bincount(whole[3:n], minlength=64)
        assert (row + 2.5 * (counts > 0) - 0.7 * counts).argmax() == whole[n]


def test_stop_token_ids_and_ignore_eos(tmp_path):
    folder = add_tokenizer(copy_model("qwen3", tmp_path / "model"))
    edit_json(folder / "generation_config.json", eos_token_id=GREEDY[0])
    end = next(n for n, token in enumerate(GREEDY) if token != GREEDY[0] and token < BOS)
    jobs = [
        greedy(24),
        greedy(24, ignore_eos=True),
        greedy(24, ignore_eos=True, stop_token_ids=[GREEDY[end]]),
    ]
    results = [load(folder).generate(PROMPT, job)[0] for job in jobs]
    assert tokens(results) == [GREEDY[:1], GREEDY, GREEDY[: end + 1]]
    assert [result.finish_reason for result in results] == ["stop", "length", "stop"]
    assert results[2].text == "".join(ALPHABET[token] for token in GREEDY[:end] if token < BOS)


@pytest.mark.parametrize(
    ("own", "other"),
    [
        pytest.param(
            None, lcattn.SlidingWindow(20, 2), marks=[pytest.mark.slow, pytest.mark.exhaustive]
        ),
        pytest.param(lcattn.SlidingWindow(20, 2), "dense", marks=pytest.mark.slow),
        pytest.param(None, lcattn.VerticalSlash(30, 50), marks=pytest.mark.slow),
        pytest.param(
            lcattn.AShape(4, 30),
            lcattn.AShape(4, 60),
            marks=[pytest.mark.slow, pytest.mark.exhaustive],
        ),
    ],
    ids=str,
)
def test_a_pattern_for_one_call_is_that_of_a_model_loaded_with_it(model, own, other):
    llm, peer, prompt = load(model, pattern=own), load(model, pattern=other), random_prompt(900)
    before = llm.generate(prompt, greedy(12))[0]
    text = next(stream := llm.stream(prompt, greedy(12)))
    (got,), (want,) = llm.generate(prompt, greedy(12), other), peer.generate(prompt, greedy(12))
    assert (got.token_ids, got.pattern, got.density) == (want.token_ids, want.pattern, want.density)
    assert (got.token_ids, got.density) != (before.token_ids, before.density)
    assert got.cached_tokens == 0
    assert text + "".join(stream) == before.text
    np.testing.assert_array_equal(llm.score(prompt[:200], pattern=other), peer.score(prompt[:200]))
    assert tokens(llm.generate(prompt, greedy(12))) == [before.token_ids]


def test_the_tokenizer_gives_the_ids_that_the_model_gets(tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}:"
    llm = load(add_tokenizer(copy_model("qwen3", tmp_path / "m"), adds_bos=True, template=template))
    tokenizer, colon = llm.tokenizer, ALPHABET.index(":")
    assert tokenizer.encode("ab") == [BOS, 0, 1]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "ab"}]) == [BOS, 0, 1, colon]
    assert tokenizer.decode(np.array([BOS, 0, 1])) == "<s>ab"
    assert tokenizer.decode(list(np.int32([0, 1]))) == "ab"
    assert tokenizer.decode([BOS, 0, 1], skip_special_tokens=True) == "ab"
    assert llm.score_continuations("ab", ["cd"])[0].token_ids == [2, 3]
    with pytest.raises(ValueError, match="must be a list of token ids"):
        tokenizer.decode([-1])


@pytest.mark.hub
def test_the_bytes_of_tokens_join_to_the_text():
    tokenizer, text = Checkpoint.open(DEFAULT_MODEL).tokenizer, " naïve 🦜 日本語\n\ufffd<|im_end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()
    case = json.loads((FIXTURES / "smollm2.json").read_text())[0]
    assert tokenizer.apply_chat_template(case["messages"]) == case["prompt"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: greedy(1, n=0), "n=0 must be 1 or more"),
        (lambda llm: greedy(1, logprobs=True), "logprobs=True must be a whole number"),
        (lambda llm: greedy(1, min_p=2), "min_p=2 must be"),
        (lambda llm: greedy(1, presence_penalty=float("nan")), "presence_penalty=nan"),
        (lambda llm: greedy(1, logit_bias=[1]), "must map token ids to numbers"),
        (lambda llm: greedy(1, logit_bias={"a": 1}), "token id='a'"),
        (lambda llm: greedy(1, stop_token_ids=3), "must be a list of token ids"),
        (lambda llm: greedy(1, ignore_eos="no"), "must be True or False"),
        (
            lambda llm: llm.generate([1], greedy(1, logit_bias={64: 1})),
            "token id 64, which is outside",
        ),
        (lambda llm: llm.generate([1], greedy(1, logprobs=65)), "logprobs=65 must be 64 or less"),
        (lambda llm: llm.generate([1], pattern="sparse"), "unknown attention pattern"),
        (lambda llm: llm.score_continuations([1], [[2], []]), "the continuation is empty"),
        (lambda llm: llm.score_continuations([1] * 1000, [[2] * 25]), "plus a continuation of 25"),
        (lambda llm: llm.tokenizer, "this model has no tokenizer"),
    ],
)
def test_bad_fields_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(shared_llm("qwen3"))
