"""Every output row when blocks compete for the whole GPU, which is where a race would show."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import lcattn

pytestmark = pytest.mark.gpu
LENGTH, HEADS, KV_HEADS = 8000, 28, 4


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
def test_every_row_is_right_and_repeats(pattern):
    q, k, v = oracle.draw(0, 1, LENGTH, LENGTH, HEADS, KV_HEADS, 128, "float16")
    first, *others = (lcattn.attention(q, k, v, pattern, backend="pallas") for _ in range(10))
    want = expected(q, k, v, lcattn.attention_mask(q, k, pattern, backend="pallas"))
    errors = np.asarray(jnp.linalg.norm(first - want, axis=-1) / jnp.linalg.norm(want, axis=-1))
    assert errors.max() < oracle.TOLERANCE["float16"]
    assert all(jnp.array_equal(first, other) for other in others)
