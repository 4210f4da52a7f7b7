"""Measures the attention of a few queries, the probes, for the estimators to choose from."""

import jax
import jax.numpy as jnp

from lcattn.attn import xla_probes
from lcattn.attn.step import Step
from lcattn.pallas_kernels.hopper import probes as kernels
from lcattn.pallas_kernels.plan import PROBE_ROWS, Probes
from lcattn.shapes import UNBOUNDED, pad_axis, round_up


def line_scores(step: Step) -> tuple[jax.Array, jax.Array]:
    """The last 64 queries' attention, summed by key and by offset: two arrays [B, H, keys]."""
    backend = kernels if step.backend == "pallas" else xla_probes
    step = jax.lax.stop_gradient(step)
    probes = _make(step, step.q_lens[:, None] - PROBE_ROWS + jnp.arange(PROBE_ROWS))
    lse = _finite(jax.nn.logsumexp(backend.block_lse(probes, step.kv), axis=2))
    columns, diagonals = backend.line_sums(probes, step.kv, lse)
    # A diagonal is filed under the key at which it meets the last query.
    return columns, jax.vmap(lambda x, n: jnp.roll(x[:, ::-1], n, axis=1))(diagonals, step.kv.lens)


def block_mass(step: Step, rows: jax.Array, group: int) -> jax.Array:
    """Each key block's share of the attention of queries `rows` [B, n], summed over every `group`.

    Returns [B, H, n / group, key blocks].
    """
    backend = kernels if step.backend == "pallas" else xla_probes
    step = jax.lax.stop_gradient(step)
    probes = _make(step, pad_axis(rows, 1, round_up(rows.shape[1], PROBE_ROWS), -1))
    lse = backend.block_lse(probes, step.kv)[..., : rows.shape[1]]
    mass = jnp.exp(lse - _finite(jax.nn.logsumexp(lse, axis=2, keepdims=True)))
    return mass.reshape(*mass.shape[:3], -1, group).sum(-1).swapaxes(2, 3)


def num_rotations(step: Step) -> int:
    chunks = step.positions.dual_chunk
    return 1 if chunks is None or step.kv.capacity <= chunks.chunk_len else 3


def key_ranges(step: Step, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys that tokens `index` [B, n] see with each rotation, as lo and hi [B, R, n]."""
    edges = [index + 1, jnp.maximum(index + 1 - (step.window or UNBOUNDED), 0)]
    if (chunks := step.positions.dual_chunk) and num_rotations(step) > 1:
        start = index - index % chunks.chunk_len
        edges[1:1] = [jnp.maximum(start - n * chunks.chunk_len, edges[-1]) for n in (0, 1)]
    return jnp.stack(edges[1:], axis=1), jnp.stack(edges[:-1], axis=1)


def _make(step: Step, rows: jax.Array) -> Probes:
    """Probes from the queries `rows` [B, n]. A row outside the real queries sees no key."""
    real = (rows >= 0) & (rows < step.q_lens[:, None])
    rows = jnp.where(real, rows, 0).astype(jnp.int32)
    q, index = step.q[jnp.arange(len(rows))[:, None], rows], step.offsets[:, None] + rows
    lo, hi = key_ranges(step, index)
    seen = real[:, None] & (lo < hi)
    return Probes(
        q=jnp.stack([step.positions.rotate_probes(q, index, n) for n in range(lo.shape[1])]),
        lo=jnp.where(seen, lo, UNBOUNDED),
        hi=jnp.where(seen, hi, 0),
        scale=step.scale,
    )


def _finite(lse: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(lse), 0, lse)
