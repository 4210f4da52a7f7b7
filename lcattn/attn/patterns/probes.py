"""Measures the attention of a few queries, the probes, for the estimators to choose from."""

import jax
import jax.numpy as jnp

from lcattn.attn.inputs import AttentionInputs
from lcattn.pallas_kernels.plan import PROBE_ROWS, Probes
from lcattn.shapes import UNBOUNDED, pad_axis, round_up


def line_scores(inputs: AttentionInputs) -> tuple[jax.Array, jax.Array]:
    """The last 64 queries' attention, summed by key and by offset: two arrays [B, H, keys]."""
    inputs = jax.lax.stop_gradient(inputs)
    probes = _make(inputs, inputs.q_lens[:, None] - PROBE_ROWS + jnp.arange(PROBE_ROWS))
    lse = _finite(jax.nn.logsumexp(inputs.backend.block_lse(probes, inputs.kv), axis=2))
    columns, diagonals = inputs.backend.line_sums(probes, inputs.kv, lse)
    # A diagonal is filed under the key at which it meets the last query.
    return columns, jax.vmap(lambda x, n: jnp.roll(x[:, ::-1], n, axis=1))(
        diagonals, inputs.kv.lens
    )


def block_mass(inputs: AttentionInputs, rows: jax.Array, group: int) -> jax.Array:
    """Each key block's share of the attention of queries `rows` [B, n], summed over every `group`.

    Returns [B, H, n / group, key blocks].
    """
    inputs = jax.lax.stop_gradient(inputs)
    probes = _make(inputs, pad_axis(rows, 1, round_up(rows.shape[1], PROBE_ROWS), -1))
    lse = inputs.backend.block_lse(probes, inputs.kv)[..., : rows.shape[1]]
    mass = jnp.exp(lse - _finite(jax.nn.logsumexp(lse, axis=2, keepdims=True)))
    return mass.reshape(*mass.shape[:3], -1, group).sum(-1).swapaxes(2, 3)


def num_rotations(inputs: AttentionInputs) -> int:
    chunks = inputs.positions.dual_chunk
    return 1 if chunks is None or inputs.kv.capacity <= chunks.chunk_len else 3


def key_ranges(inputs: AttentionInputs, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys that tokens `index` [B, n] see with each rotation, as lo and hi [B, R, n]."""
    edges = [index + 1, jnp.maximum(index + 1 - (inputs.window or UNBOUNDED), 0)]
    if (chunks := inputs.positions.dual_chunk) and num_rotations(inputs) > 1:
        start = index - index % chunks.chunk_len
        edges[1:1] = [jnp.maximum(start - n * chunks.chunk_len, edges[-1]) for n in (0, 1)]
    return jnp.stack(edges[1:], axis=1), jnp.stack(edges[:-1], axis=1)


def _make(inputs: AttentionInputs, rows: jax.Array) -> Probes:
    """Probes from the queries `rows` [B, n]. A row outside the real queries sees no key."""
    real = (rows >= 0) & (rows < inputs.q_lens[:, None])
    rows = jnp.where(real, rows, 0).astype(jnp.int32)
    q, index = inputs.q[jnp.arange(len(rows))[:, None], rows], inputs.offsets[:, None] + rows
    lo, hi = key_ranges(inputs, index)
    seen = real[:, None] & (lo < hi)
    return Probes(
        q=jnp.stack([inputs.positions.rotate_probes(q, index, n) for n in range(lo.shape[1])]),
        lo=jnp.where(seen, lo, UNBOUNDED),
        hi=jnp.where(seen, hi, 0),
        scale=inputs.scale,
    )


def _finite(lse: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(lse), 0, lse)
