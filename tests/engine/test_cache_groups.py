"""Models with windowed and full layers, of which only the full ones keep every token."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from support import (
    assert_no_page_leaks,
    copy_model,
    expected,
    greedy,
    load,
    random_prompt,
    tokens,
    with_pages,
)

import lcattn

LONG = expected("qwen2-window", "long_questions.json")
PROMPTS = [LONG["document"] + question for question in LONG["questions"]]
QWEN_7B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2**19,
    "torch_dtype": "bfloat16",
    "use_sliding_window": True,
    "sliding_window": 1024,
    "max_window_layers": 7,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    target = tmp_path_factory.mktemp("mixed") / "model"
    return copy_model("qwen2-window", target, max_position_embeddings=2**16)


@pytest.mark.in_ci("determ")
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"deterministic": True}, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param({"tensor_parallel": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_answers_are_those_of_transformers_with_reuse_and_preemption(folder, options):
    llm = load(folder, prefill_step=256, max_model_len=2560, **options)
    engine = with_pages(llm, 13, 9)  # The full layer has 7 shared pages, and 3 for each answer.
    assert tokens(llm.generate(PROMPTS[0], greedy(300))) == LONG["answers"][:1]
    results = llm.generate(PROMPTS, greedy(300))
    assert tokens(results) == LONG["answers"]
    assert [result.cached_tokens for result in results] == [1792] * 3
    assert engine.replicas[0].scheduler.num_preemptions > 0
    assert_no_page_leaks(engine)


@pytest.mark.in_ci("1")
@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_document_is_computed_again_once_its_window_is_gone(folder, devices):
    llm = load(folder, prefill_step=256, max_model_len=2560, context_parallel=devices)
    with_pages(llm, 32, 4)
    llm.generate(PROMPTS[0], greedy(1))
    llm.generate([random_prompt(2000, seed) for seed in range(devices)], greedy(1))
    (result,) = llm.generate(PROMPTS[1], greedy(40))
    assert (result.token_ids, result.cached_tokens) == (LONG["answers"][1][:40], 0)


@pytest.mark.slow
def test_a_long_document_does_not_evict_the_window_of_the_one_before(folder):
    llm = load(folder, prefill_step=1024, max_model_len=16384)
    with_pages(llm, 128, 48)
    first, second = (random_prompt(14000, seed) for seed in range(2))
    for document in (first, second):
        llm.generate(document + random_prompt(900), greedy(1))
    assert llm.generate(first + random_prompt(900, 1), greedy(1))[0].cached_tokens == 13824


@pytest.mark.in_ci("Adaptive")
@pytest.mark.slow
@pytest.mark.parametrize("pattern", [lcattn.VerticalSlash(8, 8), lcattn.Adaptive(0.5)], ids=str)
def test_a_sparse_pattern_reads_nothing_that_a_window_has_freed(folder, pattern, monkeypatch):
    def scores():
        llm = load(folder, pattern=pattern, prefill_step=512, max_model_len=2560)
        return llm.score(PROMPTS[0])

    freed = scores()
    monkeypatch.setattr("lcattn.engine.scheduler.policy.Policy.window", lambda *_: None)
    np.testing.assert_allclose(freed, scores(), atol=1e-5)


def test_windowed_layers_take_little_memory(run, tmp_path):
    def predicted(**fields):
        (tmp_path / "config.json").write_text(json.dumps(QWEN_7B | fields))
        arguments = ("--model", tmp_path, "--json", "--memory-gib", 80, "--max-model-len", 2**19)
        return json.loads(run("inspect", *arguments)[1])["cache_bytes"]

    full = 2**19 * 28 * 2 * 4 * 128 * 2
    assert predicted(use_sliding_window=False) == pytest.approx(full, 0.001)
    assert 0.25 * full < predicted() < 0.3 * full

    narrow = {"vocab_size": 8, "hidden_size": 2, "intermediate_size": 2, "head_dim": 2}
    narrow |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = lcattn.models.ModelConfig.from_dict(QWEN_7B | narrow)
    llm = load(lcattn.models.Decoder(config, rngs=nnx.Rngs(0)), max_model_len=2**19)
    held = sum(x.nbytes for x in jax.tree.leaves(llm._engine.replicas[0].runner.cache))
    assert held == llm._engine.memory.cache_bytes < 0.4 * full / (4 * 128 / 2)
