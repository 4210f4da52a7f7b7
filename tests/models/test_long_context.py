"""Patterns, dual chunk and windows inside a model."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from flax import nnx
from support import add_tokenizer, copy_model, expected, greedy, load, random_prompt

import lcattn
from lcattn.models import Decoder

CHUNKS = {"chunk_size": 64, "local_size": 16, "original_max_position_embeddings": 100}
PROMPT = expected("qwen3")["prompt"]


def whole_sequence(model, tokens, pattern=None):
    """Log-probabilities [n, vocab] from one call of `lcattn.attention` a layer, with no cache."""
    run = jax.jit(
        lambda model, tokens: jax.nn.log_softmax(model(tokens, pattern=pattern, backend="xla"))
    )
    return np.asarray(run(model, np.array([tokens])))[0]


def scores(model, tokens, pattern=None):
    return whole_sequence(model, tokens, pattern)[np.arange(len(tokens) - 1), tokens[1:]]


def write_patterns(folder, entry):
    layers = [{str(head): entry for head in range(4)}] * 2
    (folder / "sparse_attention_config.json").write_text(json.dumps(layers))


@pytest.mark.slow
def test_the_configs_dual_chunk_is_honoured_at_any_step_size(tmp_path):
    folder = copy_model("qwen3", tmp_path / "model", dual_chunk_attention_config=CHUNKS)
    want = scores(load(folder).model, PROMPT)
    for step in (37, 128, None):
        np.testing.assert_allclose(load(folder, prefill_step=step).score(PROMPT), want, atol=1e-3)
    plain = expected("qwen3")["log_probabilities"]
    assert np.abs(want - plain).max() > 0.1
    np.testing.assert_allclose(
        load(folder, dual_chunk="off").score(PROMPT[:100]), plain[:99], atol=1e-3
    )


@pytest.mark.slow
def test_decode_past_the_trained_length_equals_prefill():
    llm = load("qwen3", dual_chunk=lcattn.DualChunk(300, 40), max_model_len=2048)
    prompts = [random_prompt(length) for length in (1030, 250)]
    model = nnx.eval_shape(
        lambda: Decoder(
            dataclasses.replace(llm.config, dual_chunk=lcattn.DualChunk(300, 40)), rngs=nnx.Rngs(0)
        )
    )
    nnx.update(model, nnx.state(llm.model))
    for prompt, result in zip(prompts, llm.generate(prompts, greedy(40)), strict=True):
        assert (
            whole_sequence(model, prompt + result.token_ids)[-41:-1].argmax(-1).tolist()
            == result.token_ids
        )


@pytest.mark.slow
def test_hello_world_with_dual_chunk_and_sparsity(tmp_path):
    folder = add_tokenizer(copy_model("qwen3", tmp_path / "model"))
    both = load(
        folder,
        pattern=lcattn.VerticalSlash(),
        dual_chunk=lcattn.DualChunk(64, 16),
        max_model_len=256,
    )
    (ours,), (plain,) = (llm.generate("Hello, world!", greedy(20)) for llm in (both, load(folder)))
    assert (ours.text, ours.pattern) == (plain.text, "VerticalSlash(verticals=1000, slashes=6096)")


@pytest.mark.slow
def test_a_shipped_pattern_file_applies_past_its_threshold(tmp_path):
    settings = {"chunk_size": 1000, "local_size": 100, "sparse_attention_threshold": 600}
    folder = copy_model("qwen3", tmp_path / "model", dual_chunk_attention_config=settings)
    write_patterns(folder, ["stream_llm", 4, 30, 1])
    llm, prompt = load(folder), random_prompt(900)
    short, long = llm.generate([prompt[:600], prompt], greedy(1))
    assert (short.pattern, short.density) == ("Dense()", 1)
    assert "sparse_attention_config.json" in long.pattern and long.density < 0.8
    np.testing.assert_allclose(
        llm.score(prompt), scores(llm.model, prompt, lcattn.AShape(4, 30)), atol=1e-3
    )

    named = load(folder, pattern=lcattn.load_patterns(folder / "sparse_attention_config.json"))
    assert named.generate(prompt, greedy(1))[0].pattern == named.generate([1], greedy(1))[0].pattern


def test_a_config_can_switch_its_pattern_file_off_or_demand_it(tmp_path):
    def model(name, enabled):
        settings = {"sparse_attention_enabled": enabled, "sparse_attention_threshold": 0}
        return copy_model("qwen3", tmp_path / name, dual_chunk_attention_config=settings)

    write_patterns(off := model("off", False), ["stream_llm", 4, 30, 1])
    assert load(off).generate([1], greedy(1))[0].pattern == "Dense()"
    with pytest.raises(ValueError, match=r"has no sparse_attention_config\.json"):
        load(model("on", True))


@pytest.mark.slow
def test_sparse_prefill_in_steps_then_dense_decode():
    pattern, prompt = lcattn.Lines([[3, 500]] * 4, [[600]] * 4), random_prompt(1000)
    llm = load("qwen3", pattern=pattern, prefill_step=256)
    np.testing.assert_allclose(llm.score(prompt), scores(llm.model, prompt, pattern), atol=1e-3)
    # With one prompt token every pattern is dense, so any difference would come from decode.
    narrow, dense = load(llm.model, pattern=lcattn.AShape(0, 2)), load(llm.model)
    assert (
        narrow.generate([5], greedy(30))[0].token_ids
        == dense.generate([5], greedy(30))[0].token_ids
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    [lcattn.Lines([range(999)] * 4, [[]] * 4), lcattn.Adaptive(1), lcattn.AShape(999, 5)],
    ids=str,
)
def test_a_layers_own_window_limits_any_pattern(tmp_path, pattern):
    folder, prompt = (
        copy_model("mistral-window", tmp_path / "model", sliding_window=333),
        random_prompt(900),
    )
    np.testing.assert_allclose(
        load(folder, pattern=pattern).score(prompt), load(folder).score(prompt), atol=1e-3
    )


@pytest.mark.slow
def test_a_prefill_step_never_overwrites_the_window():
    pattern, prompt = lcattn.SlidingWindow(8, 2), PROMPT[:50]
    for step in (1, 7, 8, 16, 50):
        llm = load("qwen3", pattern=pattern, prefill_step=step, max_model_len=70)
        answer = llm.generate(prompt, greedy(20))[0].token_ids
        if step == 1:
            want = whole_sequence(llm.model, prompt + answer, pattern)
        assert answer == want[49:-1].argmax(-1).tolist()
        np.testing.assert_allclose(llm.score(prompt), want[np.arange(49), prompt[1:]], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    [pytest.param(lcattn.SlidingWindow(100, 4), marks=pytest.mark.slow), None],
    ids=["sinks", "mistral"],
)
def test_a_window_runs_in_constant_memory(tmp_path, pattern):
    folder = copy_model(
        "mistral-window", tmp_path / "model", max_position_embeddings=1024 if pattern else 10**6
    )
    llm, prompt = load(folder, pattern=pattern, prefill_step=256), random_prompt(40_000)
    size = llm._engine.memory.cache_bytes
    answer = llm.generate(prompt, greedy(600))[0].token_ids
    assert llm._engine.memory.cache_bytes == size < 10_000 * 256
    assert (whole_sequence(llm.model, prompt + answer, pattern)[-601:-1].argmax(-1) == answer).all()
