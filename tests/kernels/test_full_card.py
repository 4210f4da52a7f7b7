"""Every output row when blocks compete for the whole GPU, which is where a race would show."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import lcattn

LENGTH, HEADS, KV_HEADS = 8000, 28, 4
ROPE, CHUNKS = lcattn.Rope(100), lcattn.DualChunk(200, 30)


@jax.jit
def expected(q, k, v, mask):
    """JAX's own attention in float32, a head at a time."""

    def one_head(n):
        kv = n // (HEADS // KV_HEADS)
        arrays = (x[0, :, at, None].astype("float32") for x, at in ((q, n), (k, kv), (v, kv)))
        return jax.nn.dot_product_attention(*arrays, mask=mask[0, n])[:, 0]

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(one_head, jnp.arange(HEADS)).swapaxes(0, 1)[None]


@pytest.mark.parametrize(
    "pattern",
    [
        lcattn.Dense(),
        lcattn.VerticalSlash(np.arange(30, 30 + 50 * HEADS, 50).tolist(), 108),
        lcattn.BlockSparse(9, 64),
        lcattn.Adaptive(0.5),
    ],
    ids=lambda pattern: type(pattern).__name__,
)
def test_every_row_is_right_and_repeats(kernels, pattern):
    q, k, v = oracle.draw(0, 1, LENGTH, LENGTH, HEADS, KV_HEADS, 128, "float16")
    first, *others = (lcattn.attention(q, k, v, pattern, backend=kernels) for _ in range(10))
    want = expected(q, k, v, lcattn.attention_mask(q, k, pattern, backend=kernels))
    errors = np.asarray(jnp.linalg.norm(first - want, axis=-1) / jnp.linalg.norm(want, axis=-1))
    assert errors.max() < oracle.TOLERANCE["float16"]
    assert all(jnp.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("options", "rule", "positions"),
    [
        ({}, oracle.causal, {}),
        (
            {"rope": ROPE, "dual_chunk": CHUNKS, "pattern": lcattn.AShape(20, 150)},
            oracle.first_and_last(20, 150),
            {"theta": 100, "chunks": CHUNKS},
        ),
    ],
    ids=["dense", "dual chunk"],
)
@pytest.mark.parametrize("q_len", [1, 400])
def test_many_short_sequences_are_right_and_repeat(kernels, q_len, options, rule, positions):
    """Here a block of prefill serves several heads in turn, and decode has no splits."""
    batch = 32 if q_len > 1 else 160
    kv_lens = np.random.default_rng(0).integers(0, 401, batch)
    lens = {"q_lens": np.minimum(kv_lens, q_len), "kv_lens": kv_lens}
    q, k, v = oracle.draw(1, batch, q_len, 400, HEADS, KV_HEADS, 128, "float16")
    k, v = oracle.spoil_padding(k, kv_lens), oracle.spoil_padding(v, kv_lens)
    first, *others = (
        lcattn.attention(q, k, v, **options, **lens, return_lse=True, backend=kernels)
        for _ in range(10)
    )
    oracle.assert_state(first, oracle.attend(q, k, v, rule, **lens, **positions), "float16")
    assert all(jnp.array_equal(first[0], other[0]) for other in others)
