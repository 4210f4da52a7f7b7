"""Continuous batching, prefix reuse and repeatable answers."""

import dataclasses

import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import WIDE, greedy, load, random_prompt, shared_llm, tokens

import lcattn
from lcattn.engine import config as engine_config
from lcattn.models import Decoder

DOCUMENTS = [random_prompt(1500, seed) for seed in (100, 101)]
CHUNKS = lcattn.DualChunk(600, 88, 700)


def alone(llm, prompt, params):
    llm.clear_cache()
    (result,) = llm.generate(prompt, params)
    assert result.cached_tokens == 0
    return result.token_ids


@pytest.mark.in_ci("window")
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"dual_chunk": CHUNKS}, marks=pytest.mark.exhaustive),
        {"dual_chunk": CHUNKS, "pattern": lcattn.VerticalSlash(30, 50)},
        {"pattern": lcattn.SlidingWindow(200, 4)},
    ],
    ids=["dense", "sparse", "window"],
)
def test_a_small_pool_serves_every_request_as_if_alone(options):
    llm = load("qwen3", max_model_len=2048, prefill_step=512, **options)
    engine, hits = llm._engine, []
    engine.resize(dataclasses.replace(engine.memory, num_pages=(10,)), keep=False)
    engine.planner.make_room = lambda *_: None
    # The document, how much of it, the question's length, and the answer's.
    shared = st.sampled_from([0, 256, 700, 1400, 1500])
    job = st.tuples(st.integers(0, 1), shared, st.integers(1, 300), st.integers(1, 40))

    @settings(max_examples=8)
    @example([(0, 1400, 20, 5), (0, 1400, 22, 30), (1, 0, 9, 2)])
    @given(st.lists(job, min_size=3, max_size=6))
    def check(jobs):
        prompts, params = [], []
        for seed, (document, length, question, count) in enumerate(jobs):
            prompts.append(DOCUMENTS[document][:length] + random_prompt(question, seed))
            fields = {"temperature": seed % 2, "seed": seed, "repetition_penalty": 1.2}
            params.append(lcattn.SamplingParams(max_tokens=count, **fields))
        results = llm.generate(prompts, params)
        hits.extend(result.cached_tokens for result in results)
        again = tokens(llm.generate(prompts[::-1], params[::-1]))[::-1]
        assert tokens(results) == again == list(map(alone, [llm] * len(jobs), prompts, params))
        engine.clear_cache()
        assert sorted(engine.replicas[0].scheduler.cache.pools[0]._free[0]) == list(range(1, 11))

    check()
    assert any(hits)


@pytest.mark.in_ci("Adaptive")
@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern", [None, lcattn.VerticalSlash(30, 50), lcattn.Adaptive(0.5)], ids=str
)
def test_questions_share_their_document_in_any_order(pattern, shared_decodes, monkeypatch):
    tuning = dataclasses.replace(engine_config.GPU_TUNING, worth_cascade=1024)
    monkeypatch.setattr(engine_config, "GPU_TUNING", tuning)
    llm = load("qwen3", pattern=pattern, dual_chunk=CHUNKS, max_model_len=2048, prefill_step=512)
    prompts = [DOCUMENTS[n % 2] + random_prompt(5 + n, n) for n in range(6)]
    results = llm.generate(prompts, greedy(40))
    assert sorted(result.cached_tokens for result in results) == [0, 0] + [1280] * 4
    assert shared_decodes[0].lens.tolist()[:2] == [1280, 1280]
    assert llm.generate(DOCUMENTS[0] + [1, 2, 3, 4, 5], greedy(1))[0].cached_tokens == 1280
    assert tokens(results) == [alone(llm, prompt, greedy(40)) for prompt in prompts]


def test_new_weights_do_not_meet_old_pages():
    llm, prompt = load("qwen3"), DOCUMENTS[0][:600]
    llm.generate(prompt, greedy(1))
    weight = llm.model.layers[0].self_attn.qkv_proj.weight
    weight[...] = -weight[...]
    assert llm.generate(prompt, greedy(1))[0].cached_tokens == 0


def test_a_nan_fails_one_request_and_the_others_finish():
    llm = load("qwen3")
    (want,) = tokens(shared_llm("qwen3").generate([1, 2, 3], greedy(3)))
    spoiled = max(set(range(4, 64)) - set(want))
    table = llm.model.embed_tokens.weight
    table[...] = table[...].at[spoiled].set(np.nan)
    with pytest.raises(FloatingPointError) as caught:
        llm.generate([[1, 2, 3], [spoiled]], greedy(3))
    assert [x and x.token_ids for x in caught.value.results] == [want, None]


@pytest.mark.in_ci("None")
@pytest.mark.slow
@pytest.mark.parametrize("pattern", [None, lcattn.VerticalSlash(30, 50)], ids=str)
@pytest.mark.rounding
def test_deterministic_tokens_ignore_the_batch_and_the_cache(backend, pattern, shared_decodes):
    """A random bfloat16 model that samples turns any difference in rounding into other tokens."""
    config = dataclasses.replace(WIDE, dtype="bfloat16", max_position=16384)
    length = 1500 if backend == "xla" else 10_000
    options = {"backend": backend, "pattern": pattern, "max_model_len": length + 500}
    llm = load(Decoder(config, rngs=nnx.Rngs(0)), deterministic=True, **options)
    params, document = lcattn.SamplingParams(max_tokens=40, temperature=1), random_prompt(length)
    prompts = [document + random_prompt(9 + 40 * n, n) for n in range(3)]
    prompts += [document[:700], *(random_prompt(30 + 50 * n, n) for n in range(7))]
    solo = [alone(llm, prompt, params) for prompt in prompts]
    assert tokens(llm.generate(prompts, params)) == solo
    assert tokens(llm.generate(prompts[::-1], params)) == solo[::-1]
    assert shared_decodes or (llm._engine.config.on_gpu and backend == "xla")


@pytest.mark.parametrize("dual_chunk", [None, lcattn.DualChunk(3000, 200, 4000)], ids=str)
def test_the_kernels_decode_a_shared_document(kernels, dual_chunk, shared_decodes):
    config = dataclasses.replace(WIDE, dtype="float16", max_position=16384, num_q_heads=14)
    model, document = Decoder(config, rngs=nnx.Rngs(0)), random_prompt(9000)
    prompts = [document + random_prompt(5 + n, n) for n in range(20)]
    results = load(model, backend=kernels, dual_chunk=dual_chunk).generate(prompts, greedy(20))
    assert shared_decodes
    judge = Decoder(dataclasses.replace(config, dual_chunk=dual_chunk), rngs=nnx.Rngs(0))
    logits_of = nnx.jit(lambda model, ids, lens: model(ids, lens=lens, backend="xla")[0])
    for prompt, answer in zip(prompts, tokens(results), strict=True):
        ids = np.pad(prompt + answer, (0, 9216 - len(prompt) - 20))
        logits = np.asarray(logits_of(judge, ids[None], np.int32([len(prompt) + 20])))
        logits = logits[len(prompt) - 1 :][:20]
        assert (logits.max(-1) - logits[np.arange(20), answer]).max() < 0.02
