"""Plain quadratic attention, short enough to check by eye."""

import jax
import jax.numpy as jnp


def reference_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, scale: float | None = None
) -> tuple[jax.Array, jax.Array]:
    """Float32 `(out, lse)` for q [B, T, H, D], k and v [B, S, K, D], and mask [B, H, T, S]."""
    batch, q_len, num_q_heads, head_dim = q.shape
    grouped = q.astype(jnp.float32).reshape(batch, q_len, k.shape[2], -1, head_dim)
    scores = jnp.einsum("btkgd,bskd->bkgts", grouped, k.astype(jnp.float32), precision="highest")
    scores *= head_dim**-0.5 if scale is None else scale
    mask = jnp.broadcast_to(mask, (batch, num_q_heads, q_len, k.shape[1])).reshape(scores.shape)
    lse = jax.nn.logsumexp(scores, axis=-1, where=mask)
    weights = jnp.where(mask, jnp.exp(scores - lse[..., None]), 0)
    out = jnp.einsum("bkgts,bskd->btkgd", weights, v.astype(jnp.float32), precision="highest")
    return out.reshape(q.shape), lse.reshape(batch, num_q_heads, q_len).swapaxes(1, 2)
