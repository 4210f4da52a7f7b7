"""A hybrid's warm answers are its cold ones: those of Transformers, on one document."""

import contextlib

import numpy as np
import pytest
from support import assert_no_page_leaks, expected, greedy, load, needs_devices, tokens, with_pages

import lcattn
from lcattn.engine.runner.model_runner import ModelRunner

LONG = expected("current/qwen3_5")["long"]  # They share 1,400 tokens, and add 300, 20 and 700.
PROMPTS, ANSWERS = ([x[key] for x in LONG] for key in ("prompt", "greedy"))
slow = pytest.mark.slow


def hybrid(name="qwen3_5", **options):
    return load(f"current/{name}", dtype="float32", max_model_len=2560, **options)


@pytest.mark.in_ci("determ|qwen4")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("qwen3_5", {}, marks=slow),
        pytest.param("qwen3_5", {"deterministic": True}, marks=slow),
        pytest.param(
            "qwen3_5", {"tensor_parallel": 2, "prefill_step": 300}, marks=[slow, needs_devices]
        ),
        pytest.param("qwen4-moe", {"prefill_step": 255}, marks=slow),
    ],
    ids=str,
)
def test_after_a_hit_a_fork_and_a_preemption(name, options):
    llm, wanted = (
        hybrid(name, **{"prefill_step": 256} | options),
        expected(f"current/{name}")["long"],
    )
    prompts, answers = ([x[key] for x in wanted] for key in ("prompt", "greedy"))
    engine = with_pages(llm, 12)
    assert tokens(llm.generate(prompts[0], greedy(400, ignore_eos=True))) == answers[:1]
    results = llm.generate(prompts, greedy(400, n=2, logprobs=0, ignore_eos=True))
    assert [tokens(x.samples) for x in results] == [[x, x] for x in answers]
    for result, want in zip(results, wanted, strict=True):
        for sample in result.samples:
            np.testing.assert_allclose(sample.logprobs, want["log_probabilities"], atol=3e-4)
    assert [x.cached_tokens for x in results] == [1536, 1280, 1280]
    assert engine.replicas[0].scheduler.num_preemptions > 0
    assert_no_page_leaks(engine)
    assert not engine.replicas[0].scheduler.cache.snapshots.by_hash


@slow
def test_a_stream_goes_on_after_an_interrupt(monkeypatch):
    llm, execute, calls = hybrid(prefill_step=256), ModelRunner.execute, []

    def interrupted(self, batch):
        calls.append(pending := execute(self, batch))
        if len(calls) in (3, 20):  # The states have moved on, and the requests have not.
            raise KeyboardInterrupt
        return pending

    monkeypatch.setattr(ModelRunner, "execute", interrupted)
    engine = llm._engine
    (request,) = engine.processor.to_generate(
        engine.processor.prompts.plain(PROMPTS[1]), greedy(30)
    )
    engine.add_requests([request])
    while not request.finished:
        with contextlib.suppress(KeyboardInterrupt):
            engine.step()
    assert request.tokens == ANSWERS[1][:30] and len(calls) > 30


@slow
@pytest.mark.in_ci("Adaptive")
@pytest.mark.parametrize(
    "pattern",
    [lcattn.Adaptive(), lcattn.VerticalSlash(64, 128), lcattn.SlidingWindow(300, 4)],
    ids=str,
)
def test_deterministic_bits_do_not_depend_on_the_cache_under_a_pattern(pattern):
    llm, params = hybrid(deterministic=True, pattern=pattern), greedy(6, logprobs=0)
    cold = []
    for prompt in PROMPTS:
        llm.clear_cache()
        cold += llm.generate(prompt, params)
    warm = llm.generate(PROMPTS, params)
    assert [x.logprobs for x in warm] == [x.logprobs for x in cold] and warm[2].cached_tokens


@slow
@pytest.mark.exhaustive
@needs_devices
def test_replicas_keep_their_own_states():
    assert tokens(hybrid(data_parallel=2).generate(PROMPTS, greedy(20))) == [
        x[:20] for x in ANSWERS
    ]
