"""Attention over each query's own blocks, and the indexer that picks them, by their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import lcattn
from lcattn.attn import indexer
from lcattn.attn.reference import reference_attention

RNG = np.random.default_rng(0)
Q = np.float32(RNG.normal(size=(2, 37, 4, 8)))
K, V = np.float32(RNG.normal(size=(2, 2, 50, 2, 8)))
LISTS = RNG.integers(-1, 20, (2, 37, 5))  # with repeats, padding, and blocks past the end
LISTS[0, 3] = -1
KEYS = np.arange(50)
MASK = (LISTS[..., None] == KEYS // 3).any(2) & (np.arange(13, 50)[:, None] >= KEYS)


def test_each_query_attends_its_own_blocks_with_gradients():
    pattern = lcattn.QueryBlocks(LISTS, block_size=3)
    assert (lcattn.attention_mask(Q, K, pattern) == MASK[:, None]).all()

    def ours(*arrays):
        return lcattn.attention(*arrays, pattern, return_lse=True, backend="xla")

    def plain(*arrays):
        return reference_attention(*arrays, MASK[:, None])

    for got, want in zip(ours(Q, K, V), plain(Q, K, V), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)

    def gradients(attention, arrays):
        def loss(arrays):
            out, lse = attention(*arrays)
            return jnp.sin(out).sum() + jnp.where(MASK.any(2)[..., None], lse, 0).sum()

        return jax.jit(jax.grad(loss))(arrays)

    def finite(q, k, v):  # The plain form has no gradient for a query with no key.
        has_keys = MASK.any(2, keepdims=True)
        out, lse = reference_attention(q, k, v, (MASK | ~has_keys)[:, None])
        return out * has_keys[..., None], lse

    for got, want in zip(gradients(ours, (Q, K, V)), gradients(finite, (Q, K, V)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_keys_that_are_not_attended_may_hold_anything():
    k, v = (np.where(KEYS[:, None, None] < 40, x, np.nan) for x in (K, V))
    lists, lens = (
        np.broadcast_to(np.arange(13), (2, 37, 13)),
        {"q_lens": [37, 9], "kv_lens": [40, 30]},
    )
    options = lens | {"rope": lcattn.Rope(), "backend": "xla"}
    got, want = (lcattn.attention(Q, k, v, x, **options) for x in (lcattn.QueryBlocks(lists), None))
    np.testing.assert_allclose(got, want, atol=1e-5)
    with pytest.raises(ValueError, match="2 sequences of 37 queries"):
        lcattn.attention(Q, K, V, lcattn.QueryBlocks(LISTS[:, :5]))


@pytest.mark.parametrize("has_ties", [False, True])
def test_the_indexer_keeps_the_best_finished_blocks_and_ties_go_to_the_lower(monkeypatch, has_ties):
    monkeypatch.setattr(indexer, "_BLOCKS_AT_ONCE", 16)
    q, raw = (
        np.float32(RNG.normal(size=(1, 203, heads, 4))) for heads in (1 if has_ties else 30, 1)
    )
    raw[:] = np.abs(raw) * (np.arange(203) < 40)[:, None, None] if has_ties else raw
    options = {"norm": lambda x: 2 * x, "rope": lcattn.Rope(100), "block_size": 4, "num_blocks": 14}
    got = jax.jit(lambda q, raw: indexer.Index(q=q, raw_keys=raw, **options).of_whole_sequences())(
        q, raw
    )

    keys = oracle.rotate(
        2 * raw[0, :200].reshape(50, 4, 1, 4).mean(1, float), np.arange(0, 200, 4), 100
    )
    queries = oracle.rotate(q[0].astype(float), np.arange(203), 100)
    scores = np.einsum("thd,bd->thb", queries, keys[:, 0]).clip(0).sum(1)
    for t, own in enumerate(np.asarray(got.indices[0])):
        best = np.argsort(-scores[t, : (t + 1) // 4], kind="stable")[:14]
        assert sorted(own[own >= 0]) == sorted([*best, *[t // 4] * (t % 4 != 3)]), t
