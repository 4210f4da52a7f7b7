"""Attention over each query's own blocks, and the indexer that picks them, by their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import HAS_KERNELS, backend_named, lower

import lcattn
from lcattn.attn import indexer
from lcattn.attn.backends.xla import XLA, query_blocks
from lcattn.attn.reference import reference_attention
from lcattn.fp8 import FP8, FP8_BITS
from lcattn.pallas_kernels.indexer import best_blocks, top_k
from lcattn.pallas_kernels.plan import BlockLists, IndexQueries, PagedKV
from lcattn.pallas_kernels.scores import Scoring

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
    monkeypatch.setattr(query_blocks, "_BLOCKS_AT_ONCE", 16)
    q, raw = (
        np.float32(RNG.normal(size=(1, 203, heads, 4))) for heads in (1 if has_ties else 30, 1)
    )
    raw[:] = np.abs(raw) * (np.arange(203) < 40)[:, None, None] if has_ties else raw
    options = {"norm": lambda x: 2 * x, "rope": lcattn.Rope(100), "block_size": 4, "num_blocks": 14}
    got = jax.jit(
        lambda q, raw: indexer.Index(q=q, raw_keys=raw, **options).of_whole_sequences(XLA)
    )(q, raw)

    keys = oracle.rotate(
        2 * raw[0, :200].reshape(50, 4, 1, 4).mean(1, float), np.arange(0, 200, 4), 100
    )
    queries = oracle.rotate(q[0].astype(float), np.arange(203), 100)
    scores = np.einsum("thd,bd->thb", queries, keys[:, 0]).clip(0).sum(1)
    for t, own in enumerate(np.asarray(got.indices[0])):
        best = np.argsort(-scores[t, : (t + 1) // 4], kind="stable")[:14]
        assert sorted(own[own >= 0]) == sorted([*best, *[t // 4] * (t % 4 != 3)]), t


def shuffled(x, page_size):
    """Keys [B, S, ...] in pages that lie anywhere, and their table."""
    pages = x.reshape(-1, page_size, *x.shape[2:])
    table = np.random.default_rng(0).permutation(len(pages)).astype(np.int32)
    return pages[np.argsort(table)].reshape(-1, *x.shape[2:]), table.reshape(len(x), -1)


@pytest.mark.parametrize(
    ("kv_heads", "heads", "size", "is_fp8"),
    [
        (2, 4, 4, False),
        pytest.param(1, 20, 4, True, marks=pytest.mark.slow),
        pytest.param(3, 6, 2, False, marks=pytest.mark.slow),
    ],
)
def test_the_kernel_gathers_each_querys_blocks(any_kernels, kv_heads, heads, size, is_fp8):
    rng, count = np.random.default_rng(0), 400 if HAS_KERNELS else 2
    q = np.float16(rng.normal(size=(count, heads, 128)))
    k, v = rng.normal(size=(2, 2, 128, kv_heads, 128)).astype(FP8 if is_fp8 else "float16")
    centres = np.float16(rng.normal(size=k.shape[2:]) * is_fp8)
    rows, hi = np.arange(count, dtype=np.int32) % 2, np.resize(np.int32([101, 0, 30]), count)
    blocks = rng.permuted(np.tile(np.arange(128 // size, dtype=np.int32), (count, 1)), axis=1)[
        :, :12
    ]
    blocks[0] = np.arange(100 // size - 10, 100 // size + 2)
    index = np.arange(128)
    mask = (blocks[..., None] == index // size).any(1) & (index < hi[:, None]) & (index >= 5)
    exact = [np.float32(x) for x in (q[:, None], np.float32(k[rows]) + centres, v[rows])]
    want = reference_attention(*exact, mask[:, None, None])

    k[:, 101:] = v[:, 101:] = np.nan
    (k, table), (v, _) = (shuffled(x.view(FP8_BITS) if is_fp8 else x, 32) for x in (k, v))
    stored = {"page_table": table, "lens": np.int32([101, 101]), "page_size": 32}
    kv = PagedKV(k=k, v=v, centres=centres if is_fp8 else None, **stored)
    lists = BlockLists(rows=rows, starts=blocks * size, lo=0 * hi + 5, hi=hi, block_size=size)
    attend = jax.jit(backend_named(any_kernels).attend_blocks, static_argnums=3)
    for got, expected in zip(attend(q, kv, lists, Scoring(128**-0.5)), want, strict=True):
        np.testing.assert_allclose(got, expected[:, 0], atol=4e-3)


@pytest.mark.parametrize("length", [1, pytest.param(70, marks=pytest.mark.slow)])
def test_the_kernels_choose_as_a_stable_sort_does(any_kernels, monkeypatch, length):
    """Small whole numbers have exact scores, with many ties."""
    num_blocks, count, batch = (2**18, 512, 2) if HAS_KERNELS else (256, 5, 1)
    if not HAS_KERNELS:  # So that these few take two rounds, of each kind.
        monkeypatch.setattr(top_k, "_MAX_ROW", 128)
        monkeypatch.setattr(best_blocks, "MAX_SCORES", 1)
    if not HAS_KERNELS and length > 1:  # The interpreter takes a second for each row.
        monkeypatch.setattr(top_k, "_kept_places", lambda _, x, n: jnp.sort(jax.lax.top_k(x, n)[1]))
    rng = np.random.default_rng(0)
    q, keys = (rng.integers(-1, 2, (batch, *x, 64)) for x in ((length, 2), (num_blocks, 1)))
    visible = rng.integers(num_blocks - 20, size=(batch, length)).astype(np.int32)
    visible[:, -1], visible[:, 1:3] = num_blocks - 21, 3
    is_held = np.arange(num_blocks // 64) % 3 != 1
    scores = np.einsum("bthd,bsd->bths", np.float32(q), np.float32(keys[:, :, 0]), optimize=True)
    is_seen = (np.arange(num_blocks) < visible[..., None]) & is_held.repeat(64)
    scores = np.where(is_seen, scores.clip(0).sum(2), -np.inf)

    keys, table = shuffled(
        np.where(np.arange(num_blocks)[:, None, None] < num_blocks - 21, keys, np.nan), 64
    )
    keys, lens = jnp.bfloat16(keys), np.full(batch, num_blocks - 21, np.int32)
    paged = PagedKV(k=keys, v=keys, page_table=table, lens=lens, page_size=64)
    choose = jax.jit(backend_named(any_kernels).best_blocks, static_argnums=2)
    got, blocks = choose(IndexQueries(jnp.bfloat16(q), visible, is_held), paged, count)
    best = np.argsort(-scores, kind="stable")[..., :count]
    want = np.take_along_axis(scores, best, 2)
    assert (np.sort(blocks) == np.sort(np.where(want < 0, -1, best))).all()
    assert (np.sort(got) == np.sort(want)).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["distinct", "ties", "too few"])
def test_top_k_across_the_parts_of_a_long_row(any_kernels, kind):
    scores = np.float32(np.random.default_rng(0).random((1, 8000)) ** 20)
    scores = {"distinct": scores, "ties": (scores * 2).round(), "too few": scores - 0.9}[kind]
    mma = backend_named(any_kernels).mma
    best, places = jax.jit(lambda x: top_k.top_k(mma, x[:, None, None], 100, lambda x, _: x))(
        scores
    )
    want = [x for x in sorted(np.argsort(-scores[0], kind="stable")[:100]) if scores[0, x] >= 0]
    assert places[best >= 0].tolist() == want and (len(want) < 100) == (kind == "too few")


def test_the_cut_of_top_k_is_found_at_any_scale_and_spacing():
    @jax.jit
    def cut(bits, wanted):
        return top_k._bisect(lambda at: jnp.float32((bits >= at).sum()), wanted, bits.max() + 1)

    rng = np.random.default_rng(0)
    for _ in range(300):
        spread = 2 ** rng.integers(31)
        bits = np.int32(rng.integers(2**31 - spread) + rng.integers(spread, size=40))
        bits[: rng.integers(41)] = np.float32(top_k.NO_BLOCK).view(np.int32)
        wanted = int(rng.integers(1, 41))
        at, number = map(int, cut(bits, wanted))
        is_kept = bits >= max(np.sort(bits)[-wanted], 0)
        assert ((bits >= at) == is_kept).all() and number == is_kept.sum()


def test_a_long_list_on_a_device_is_checked_there():
    lists = jnp.zeros((1, 2**12, 2**9), jnp.int32)
    assert lcattn.QueryBlocks(lists).indices is lists
    with pytest.raises(ValueError, match="holds -2"):
        lcattn.QueryBlocks(lists.at[0, -1, -1].set(-2))


@pytest.mark.parametrize(
    "backend", ["pallas", pytest.param("pallas-portable", marks=pytest.mark.slow)]
)
def test_a_layer_at_a_million_tokens_lowers_with_a_bounded_workspace(backend):
    def layer(q, k, index_q, raw):
        options = {"norm": lambda x: x, "rope": lcattn.Rope(), "block_size": 4, "num_blocks": 512}
        index = indexer.Index(q=index_q, raw_keys=raw, **options)
        pattern = index.of_whole_sequences(backend_named(backend))
        return lcattn.attention(q, k, k, pattern, backend=backend)

    heads = ((16, 256), (2, 256), (4, 128), (1, 128))
    text = lower(layer, *(jax.ShapeDtypeStruct((1, 2**20, *x), "bfloat16") for x in heads))
    assert text.count("custom_call @mosaic_gpu") == 4 and "tensor<16x4096x64x64xf32>" in text
