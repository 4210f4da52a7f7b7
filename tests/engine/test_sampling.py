"""The sampler's distribution."""

import re

import jax
import numpy as np
import pytest

from lcattn.engine.frontend.params import Sampling
from lcattn.engine.sampling.sampler import Needs, SamplingMetadata, sample

PROBABILITIES = np.array([0.15, 0.5, 0.05, 0.3])


def draw(logits, n, first_seed=0, **fields):
    rows = [Sampling(**{"temperature": 1} | fields, seed=first_seed + row // 2) for row in range(n)]
    metadata = SamplingMetadata.stack(rows, np.arange(n) % 2)
    logits = np.tile(np.float32(logits), (n, 1))
    return np.asarray(jax.jit(sample, static_argnums=2)(logits, metadata, Needs.of(rows)))


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0.15, 0.5, 0, 0.3]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.35}, [0, 0.5, 0, 0.3]),
        ({"min_p": 0.2, "top_k": 9}, [0.15, 0.5, 0, 0.3]),
    ],
)
def test_draws_follow_the_definition(fields, weights):
    n = 8000
    drawn = draw(np.log(PROBABILITIES), n, **fields)
    shares, want = np.bincount(drawn, minlength=4) / n, np.array(weights) / np.sum(weights)
    np.testing.assert_allclose(shares, want, atol=0.02)
    assert not shares[want == 0].any()


def by_definition(logits, temperature, top_k=0, top_p=1, min_p=0):
    """The probabilities after each cut, from a full sort in float64."""
    order = np.argsort(-logits)
    ranked = np.exp((logits[order] - logits.max()) / temperature)
    ranked[top_k or len(ranked) :] = 0
    ranked[ranked.cumsum() - ranked >= top_p * ranked.sum()] = 0
    ranked[ranked < min_p] = 0
    return (ranked / ranked.sum())[np.argsort(order)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1, "top_k": 20, "top_p": 0.9},
        {"temperature": 9, "top_k": 64},
        {"temperature": 9, "top_k": 65},
        {"temperature": 1, "top_p": 0.3},
        {"temperature": 3, "top_k": 200, "top_p": 0.5, "min_p": 0.1},
    ],
    ids=str,
)
def test_a_large_vocabulary_is_cut_exactly(fields):
    logits = np.random.default_rng(0).normal(0, 2, 4500)
    counts, want = (
        np.bincount(draw(logits, 2000, **fields), minlength=4500),
        by_definition(logits, **fields),
    )
    assert np.array_equal(counts > 0, want > 0)
    assert (np.abs(counts - 2000 * want) <= 4.5 * np.sqrt(2000 * want)).all()


def test_a_row_draws_the_same_whatever_the_others_need():
    logits = np.random.default_rng(0).normal(0, 2, (40, 4500)).astype(np.float32)
    kinds = [{"top_k": 20}, {}, {"top_p": 0.8}, {"top_k": 300}]
    rows = [Sampling(temperature=1, seed=n, **kinds[n % 4]) for n in range(40)]
    metadata, run = SamplingMetadata.stack(rows, range(40)), jax.jit(sample, static_argnums=2)
    together = run(logits, metadata, Needs.of(rows))
    for n in range(3):
        assert np.array_equal(run(logits, metadata, Needs.of(rows[n::4]))[n::4], together[n::4])


@pytest.mark.exhaustive
@pytest.mark.rounding
@pytest.mark.slow
def test_very_rare_tokens_are_drawn_at_their_rate():
    logits = np.r_[17, np.zeros(151_935)]
    rare = sum(np.count_nonzero(draw(logits, 400, 200 * n)) for n in range(20))
    assert 25 < rare < 80  # 0.625% of 8,000 is 50.


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 1}], ids=str)
def test_the_first_of_equal_logits_is_the_greedy_one(fields):
    logits = np.zeros(4500)
    logits[[70, 75, 4000]] = 1
    assert set(draw(logits, 40, **fields)) == {70}


def test_the_vocabulary_is_never_sorted():
    rows = [Sampling(temperature=1, top_k=100, top_p=0.9)] * 2
    logits = jax.ShapeDtypeStruct((2, 151_936), "float32")
    traced = jax.jit(sample, static_argnums=2).trace(
        logits, SamplingMetadata.stack(rows, [0, 0]), Needs.of(rows)
    )
    widths = re.findall(r"(?:top_k|sort).*?: +\(?tensor<2x(\d+)x", traced.lower().as_text())
    assert widths and max(map(int, widths)) <= 4096
