"""The estimators' probes, one slab of keys at a time."""

import jax
import jax.numpy as jnp

from lcattn.attn.backends.xla.forward import einsum, map_tiles
from lcattn.pallas_kernels.plan import PROBE_BLOCK, PROBE_ROWS, PagedKV, Probes


def block_lse(probes: Probes, kv: PagedKV) -> jax.Array:
    """The log-sum-exp of each probe over each block of keys: [B, H, key blocks, n]."""

    def one_block(block: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(
            _scores(probes, kv, block * PROBE_BLOCK + jnp.arange(PROBE_BLOCK)), axis=3
        )

    return jnp.moveaxis(map_tiles(one_block, *_extent(probes, kv)), 0, 2)


def line_sums(probes: Probes, kv: PagedKV, lse: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weights of 64 consecutive probes, summed by column and by diagonal: [B, H, keys]."""
    rows = jnp.arange(PROBE_ROWS)[:, None]

    def one_block(block: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = block * PROBE_BLOCK + jnp.arange(-PROBE_ROWS, PROBE_BLOCK)
        weights = jnp.exp(_scores(probes, kv, keys) - lse[..., None])
        return weights[..., PROBE_ROWS:].sum(2), weights[
            :, :, rows, rows + 1 + jnp.arange(PROBE_BLOCK)
        ].sum(2)

    sums = map_tiles(one_block, *_extent(probes, kv))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2).reshape(*lse.shape[:2], -1), sums)


def _extent(probes: Probes, kv: PagedKV) -> tuple[int, int]:
    """The number of key blocks, and of scores in each."""
    return -(-kv.capacity // PROBE_BLOCK), probes.q[0, ..., 0].size * PROBE_BLOCK


def _scores(probes: Probes, kv: PagedKV, keys: jax.Array) -> jax.Array:
    """Masked, scaled scores [B, H, n, keys]."""
    _, batch, num_probes, num_q_heads, head_dim = probes.q.shape
    k = kv.as_keys(kv.k[kv.slots(jnp.arange(batch)[:, None], keys)])
    scores = jnp.full((batch, num_q_heads, num_probes, len(keys)), -jnp.inf, jnp.float32)
    for rotation, q in enumerate(probes.q):
        qk = einsum("btkgd,bskd->bkgts", q.reshape(batch, num_probes, k.shape[2], -1, head_dim), k)
        own = probes.scoring.scores(qk.reshape(scores.shape))
        lo, hi = (x[:, rotation, None, :, None] for x in (probes.lo, probes.hi))
        scores = jnp.where((keys >= lo) & (keys < hi), own, scores)
    return scores * probes.scoring.unit
