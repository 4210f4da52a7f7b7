"""Measures the attention of a few queries, the probes, for the estimators to choose from."""

import jax
import jax.numpy as jnp

from lcattn.attn.inputs import AttentionInputs
from lcattn.pallas_kernels.plan import PROBE_ROWS, Probes
from lcattn.shapes import UNBOUNDED


def line_scores(inputs: AttentionInputs) -> tuple[jax.Array, jax.Array]:
    """The last 64 queries' attention, summed by key and by offset: two arrays [B, H, keys]."""
    inputs = jax.lax.stop_gradient(inputs)
    rows = inputs.q_lens[:, None] - PROBE_ROWS + jnp.arange(PROBE_ROWS)
    probes = make(inputs, rows, as_attended=False)
    lse = finite(jax.nn.logsumexp(inputs.backend.block_lse(probes, inputs.kv), axis=2))
    columns, diagonals = inputs.backend.line_sums(probes, inputs.kv, lse)
    # A diagonal is filed under the key at which it meets the last query.
    return columns, jax.vmap(lambda x, n: jnp.roll(x[:, ::-1], n, axis=1))(
        diagonals, inputs.kv.lens
    )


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


def make(inputs: AttentionInputs, rows: jax.Array, *, as_attended: bool) -> Probes:
    """Probes from the queries `rows` [B, n]. A row outside the real queries sees no key.

    They stand where attention puts them, or else where dual chunk's diagonals stay visible.
    """
    real = (rows >= 0) & (rows < inputs.q_lens[:, None])
    rows = jnp.where(real, rows, 0).astype(jnp.int32)
    q, index = inputs.q[jnp.arange(len(rows))[:, None], rows], inputs.offsets[:, None] + rows
    lo, hi = key_ranges(inputs, index)
    seen, positions = real[:, None] & (lo < hi), inputs.positions
    if as_attended:
        rotated = [positions.rotate_queries(q, index, index, n) for n in range(lo.shape[1])]
    else:
        rotated = [positions.rotate_probes(q, index, n) for n in range(lo.shape[1])]
    return Probes(
        q=jnp.stack(rotated),
        lo=jnp.where(seen, lo, UNBOUNDED),
        hi=jnp.where(seen, hi, 0),
        scale=inputs.scale,
    )


def finite(lse: jax.Array) -> jax.Array:
    """An lse to subtract, with 0 for that of no keys."""
    return jnp.where(jnp.isinf(lse), 0, lse)
