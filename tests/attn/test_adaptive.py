"""Adaptive's estimate beyond the keys that it measures exactly, and what it does in a model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FIXTURES,
    WIDE,
    backend_named,
    greedy,
    load,
    random_prompt,
    read_lines,
    write_lines,
)

import lcattn
from lcattn.attn.api import whole_inputs
from lcattn.attn.patterns.block_shares import BlockShares
from lcattn.attn.planning import ranking
from lcattn.shapes import UNBOUNDED

LENGTH, QUERIES = 8192 + 50, 300


def by_topic(seed, dtype):
    """Each block of keys has a topic and a spread of its own, as text gives it."""
    rng = np.random.default_rng(seed)
    topics = np.repeat(rng.normal(size=(65, 1, 64)), 128, 0)[:LENGTH]
    k = topics + rng.normal(size=(LENGTH, 1, 64))
    q = 1.5 * rng.normal(size=(1, 2, 64)) + 0.5 * rng.normal(size=(QUERIES, 2, 64))
    return jnp.asarray(q[None], dtype), jnp.asarray(k[None], dtype)


def dense_weights(q, k, **options):
    i = np.arange(LENGTH - QUERIES, LENGTH)
    scores = oracle.logits(np.float64(q[0]) / 8, np.float64(k[0]), i, **options)
    return oracle.softmax(scores, i[:, None] >= np.arange(LENGTH))[0]


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [None, lcattn.DualChunk(1500, 200)], ids=str)
def test_the_recall_is_what_was_asked_for(backend, dtype, chunks):
    q, k = by_topic(0, dtype)
    theta = 1e12 if chunks else None
    options = {"rope": theta and lcattn.Rope(theta), "dual_chunk": chunks, "backend": backend}
    weights = dense_weights(q, k, theta=theta, chunks=chunks)
    mask = np.asarray(lcattn.attention_mask(q, k, lcattn.Adaptive(0.9), **options))[0]
    assert (weights * mask).sum(-1).mean() == pytest.approx(0.9, abs=0.04)
    assert mask.mean() < 0.7


@pytest.mark.parametrize("window", [None, 3000])
def test_shares_add_to_one_and_the_near_ones_are_exact_when_nothing_is_far(backend, dtype, window):
    def shares(q, k):
        options = {
            "rope": None,
            "dual_chunk": None,
            "causal": True,
            "scale": 1 / 8,
            "window": window,
        }
        inputs = whole_inputs(q, k, k, None, None, None, backend=backend_named(backend), **options)
        return jnp.exp2(BlockShares(inputs).log2(jnp.arange(-(-q.shape[1] // 128))))[0]

    q, k = by_topic(1, dtype)
    found = np.asarray(jax.jit(shares)(q, k))
    np.testing.assert_allclose(found.sum(-1), 1, atol=1e-3)
    assert (found[..., :38] == 0).all() == (window is not None)

    q, k = q[:, :1], k[:, :1700]
    weights, _ = oracle.softmax(
        oracle.logits(np.float64(q[0]) / 8, np.float64(k[0]), np.array([1699])), True
    )
    want = np.add.reduceat(weights, np.arange(0, 1700, 128), axis=-1)
    np.testing.assert_allclose(jax.jit(shares)(q, k), want, rtol=0.01)


def test_a_block_does_not_depend_on_its_step_or_on_later_keys(backend, dtype):
    q, k = by_topic(2, dtype)
    q, k, pattern = jnp.tile(q[:, :256], (1, 5, 1, 1)), k[:, :8192], lcattn.Adaptive(0.8)
    whole = lcattn.attention_mask(q, k, pattern, backend=backend)
    later = k.at[:, -128:].set(jnp.nan)
    part = lcattn.attention_mask(q[:, 768:1152], later, pattern, kv_lens=[8064], backend=backend)
    np.testing.assert_array_equal(part, whole[:, :, 768:1152])


@pytest.mark.parametrize(
    ("pattern", "blocks"),
    [
        (lcattn.Adaptive(0.51), 33),
        (lcattn.Adaptive(0.9, 0.25), 16),
        (lcattn.Adaptive(0.9, 1e-9), 2),
    ],
    ids=str,
)
def test_blocks_that_tie_are_taken_only_as_far_as_needed(pattern, blocks):
    q, k = jnp.ones((1, 1, 1, 64)), jnp.ones((1, 8192, 1, 64))
    mask = np.asarray(lcattn.attention_mask(q, k, pattern, backend="xla"))[0, 0, 0]
    assert mask.sum() == 128 * blocks and mask[0] and mask[-1]


@given(st.integers(0, 2**32), st.floats(0, 1), st.sampled_from([3, 100]))
def test_true_indices_by_search_and_by_scatter(seed, share, size):
    mask = np.random.default_rng(seed).random((2, 333)) < share
    for row, found in zip(
        mask, jax.jit(ranking.true_indices, static_argnums=1)(mask, size), strict=True
    ):
        assert found.tolist() == [*np.flatnonzero(row), *[UNBOUNDED] * size][:size]


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [lcattn.Adaptive(0.1), lcattn.BlockSparse(2)], ids=str)
def test_the_end_of_a_prompt_is_dense_and_the_document_is_shared(pattern):
    """With one layer, a token that is attended densely gets the dense model's score."""
    config = dataclasses.replace(WIDE, num_layers=1, windows=())
    model = jax.tree.map(lambda x: 4 * x, lcattn.models.Decoder(config, rngs=nnx.Rngs(0)))
    llm = load(model, pattern=pattern, max_model_len=1024)
    prompt = random_prompt(1000)
    sparse, dense = llm.score(prompt), llm.score(prompt, pattern="dense")
    np.testing.assert_allclose(sparse[768:], dense[768:], atol=1e-4)
    assert np.abs(sparse[512:768] - dense[512:768]).max() > 0.01
    llm.generate(prompt, greedy(1))
    assert llm.generate([*prompt[:600], *random_prompt(400, 1)], greedy(1))[0].cached_tokens == 512


@pytest.mark.slow
def test_a_result_says_when_the_cap_has_cut_the_recall(tmp_path):
    llm, prompt = load("qwen3"), random_prompt(1000)
    assert llm.generate(prompt, greedy(1))[0].estimated_recall is None
    (free,) = llm.generate(prompt, greedy(1), lcattn.Adaptive(0.9))
    with pytest.warns(UserWarning, match=r"estimated recall of 0\.\d\d.*raise max_density"):
        (cut,) = llm.generate(prompt, greedy(1), lcattn.Adaptive(0.9, 0.1))
    assert cut.estimated_recall < 0.85 < 0.9 <= free.estimated_recall <= 1

    source = write_lines(tmp_path / "in", [{"prompt": prompt, "max_tokens": 1}])
    lcattn.run_batch(
        source, tmp_path / "out", FIXTURES / "qwen3", pattern="adaptive:0.9", backend="xla"
    )
    assert read_lines(tmp_path / "out")[0]["estimated_recall"] == pytest.approx(
        free.estimated_recall
    )


@pytest.mark.slow
def test_a_layer_with_no_rope_keeps_all_that_the_cap_allows():
    """Its second layer has no RoPE."""
    llm, prompt = load("smollm3", dtype="float32"), random_prompt(1000)
    sparse = lcattn.Adaptive(0.1)
    by_hand = lcattn.Mixed([sparse, lcattn.Dense()])
    np.testing.assert_allclose(llm.score(prompt, sparse), llm.score(prompt, by_hand), atol=1e-5)
    first, second = llm.analyze(prompt, sparse).density.mean(1)
    assert first < 0.6 and second == 1
    first, second = llm.analyze(prompt, lcattn.Adaptive(0.1, 0.75)).density.mean(1)
    assert first < 0.6 < second < 0.8


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_sparse_decode_is_scored_as_it_was_generated_in_a_layer_with_no_rope():
    llm = load("smollm3", pattern=lcattn.Mixed(lcattn.Dense(), decode=lcattn.Adaptive(0.1)))
    (result,) = llm.generate(prompt := random_prompt(900), greedy(4, logprobs=0))
    (scored,) = llm.score_continuations(prompt, [result.token_ids])
    np.testing.assert_allclose(scored.logprobs, result.logprobs, atol=1e-4)
