"""RoPE, dual chunk attention and sinks, against float64 formulas, on both back ends."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_state, causal, draw, spoil_padding
from support import attend_cached

import lcattn
from lcattn.attn.paged.spec import LayerCache
from lcattn.attn.positions.rope import rotate

ROPE = lcattn.Rope(1e3)


def test_angles_are_accurate_at_any_position():
    positions = np.array([0, 1, 262143, 1_000_000, 2**24 + 1, 2**29], np.int32)
    x = np.random.default_rng(0).normal(size=(6, 1, 128)).astype(np.float32)
    got = rotate(jnp.asarray(x), jnp.asarray(positions), lcattn.Rope(1e7), 1.0)
    np.testing.assert_allclose(got, oracle.rotate(x.astype(float), positions, 1e7), atol=5e-6)


@pytest.mark.parametrize(
    ("chunks", "length"),
    [
        (lcattn.DualChunk(64, 16, 100), 300),
        (lcattn.DualChunk(50, 33), 100),  # The local size is more than a chunk.
        (lcattn.DualChunk(160, 32), 640),  # Chunks are whole tiles.
        (lcattn.DualChunk(231, 30, 500), 1001),
    ],
    ids=str,
)
def test_dual_chunk(backend, dtype, chunks, length):
    q, k, v = draw(0, 1, length, length, 2, 1, dtype=dtype)
    got = lcattn.attention(q, k, v, rope=ROPE, dual_chunk=chunks, return_lse=True, backend=backend)
    assert_state(got, oracle.attend(q, k, v, causal, theta=1e3, chunks=chunks), dtype)


@pytest.mark.parametrize("pattern", [lcattn.Dense(), lcattn.VerticalSlash(200, 200)], ids=str)
def test_short_prompts_on_the_long_path(backend, dtype, pattern):
    lens, chunks = [1, 2, 47, 48, 49, 64, 65, 96, 97], lcattn.DualChunk(64, 16)
    q, k, v = (spoil_padding(x, lens) for x in draw(1, 9, 97, 97, dtype=dtype))
    got = lcattn.attention(
        q,
        k,
        v,
        pattern,
        rope=ROPE,
        dual_chunk=chunks,
        kv_lens=lens,
        return_lse=True,
        backend=backend,
    )
    options = {"theta": 1e3, "q_lens": lens, "kv_lens": lens}
    assert_state(got, oracle.attend(q, k, v, causal, chunks=chunks, **options), dtype)
    plain = oracle.attend(q, k, v, causal, **options)
    assert_state([x[:7] for x in got], [x[:7] for x in plain], dtype)
    assert np.abs(plain[0][8] - got[0][8]).max() > 0.1


@pytest.mark.parametrize(
    ("pattern", "chunks"),
    [
        (lcattn.Dense(), lcattn.DualChunk(100, 23, 150)),
        (lcattn.SlidingWindow(8, 2), None),
        pytest.param(
            lcattn.SlidingWindow(170, 5), lcattn.DualChunk(100, 23), marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_steps_and_decode_over_a_cache_equal_one_shot(backend, dtype, pattern, chunks):
    prompt_lens, decoded = np.array([5, 49, 130, 400]), 20
    q, k, v = draw(2, 4, 420, 420, dtype=dtype)
    run = functools.partial(attend_cached, backend=backend, dual_chunk=chunks)
    table = np.random.default_rng(0).permutation(8).reshape(4, 2)

    def in_steps(size):
        cache = LayerCache(*(jnp.full((8 * 256, 2, 64), jnp.nan, dtype) for _ in "kv"))
        out, lse = np.zeros(q.shape, q.dtype), np.full(q.shape[:3], -np.inf, np.float32)
        done = np.zeros(4, int)
        while (done < prompt_lens + decoded).any():
            prefilling = (done < prompt_lens).any()
            counts = np.minimum(prompt_lens - done, size) if prefilling else np.ones(4, int)
            at = (
                np.arange(4)[:, None],
                np.minimum(done[:, None] + np.arange(150 if prefilling else 1), 419),
            )
            batch = dict(
                page_table=table,
                q_lens=counts,
                kv_lens=done + counts,
                prompt_lens=prompt_lens,
            )
            got, cache = run(
                *(np.asarray(x)[at] for x in (q, k, v)),
                cache,
                batch,
                pattern,
                rope=ROPE,
            )
            for row, (start, n) in enumerate(zip(done, counts, strict=True)):
                out[row, start : start + n] = np.asarray(got.out)[row, :n]
                lse[row, start : start + n] = np.asarray(got.lse)[row, :n]
            done += counts
        return out, lse

    rule, window = causal, None
    if isinstance(pattern, lcattn.SlidingWindow):
        rule, window = (
            oracle.first_and_last(pattern.sinks, pattern.window),
            (pattern.window, pattern.sinks),
        )
    solo = [
        oracle.attend(
            *(x[row, None] for x in (q, k, v)),
            rule,
            q_lens=[n + decoded],
            kv_lens=[n + decoded],
            theta=1e3,
            chunks=chunks,
            window=window,
            prompt_len=n,
        )
        for row, n in enumerate(prompt_lens)
    ]
    for size in (7, 8, 16, 50, 150):
        assert_state(in_steps(size), [np.concatenate(x) for x in zip(*solo, strict=True)], dtype)


def test_sinks_equal_a_cache_that_renumbers_its_keys(backend, dtype):
    q, k, v = draw(3, 1, 300, 300, dtype=dtype)
    out = lcattn.attention(q, k, v, lcattn.SlidingWindow(40, 4), rope=ROPE, backend=backend)
    for i in (0, 3, 43, 44, 45, 299):
        kept = np.array([j for j in range(i + 1) if j < 4 or i - j < 40])
        want, _ = oracle.attend(q[:, i, None], k[:, kept], v[:, kept], causal, theta=1e3)
        np.testing.assert_allclose(
            np.asarray(out[:, i], float), want[:, 0], atol=oracle.TOLERANCE[dtype]
        )


def test_partial_rope_turns_only_the_first_features():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 40, 2, 16)).astype(np.float32)
    turned = [
        np.concatenate([oracle.rotate(x[0, ..., :4], np.arange(40), 100), x[0, ..., 4:]], -1)[None]
        for x in (q, k)
    ]
    got = lcattn.attention(q, k, v, rope=lcattn.Rope(100, rotary_dim=4), backend="xla")
    want = jax.nn.dot_product_attention(*map(np.float32, turned), v, is_causal=True)
    np.testing.assert_allclose(got, want, atol=1e-5)
    with pytest.raises(ValueError, match="rotary_dim=18 is past"):
        lcattn.attention(q, k, v, rope=lcattn.Rope(rotary_dim=18))
