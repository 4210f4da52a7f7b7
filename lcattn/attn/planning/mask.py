"""Spells a tile plan out as a mask, for inspection at small sizes."""

import jax
import jax.numpy as jnp

from lcattn.pallas_kernels.plan import WORD_BITS, KeyRun, TilePlan, shared_index


def plan_mask(plan: TilePlan, column_keys: jax.Array | None, q_len: int, kv_len: int) -> jax.Array:
    """The pairs that a back end attends when it walks `plan`: bool [B, H or 1, T, S]."""
    keys, rows = jnp.arange(kv_len), jnp.arange(plan.block_q)[:, None]

    def tile_mask(*here: jax.Array) -> jax.Array:
        mask = jnp.zeros((plan.block_q, kv_len), bool)
        for fields in plan.segments[here]:
            segment = KeyRun(*fields)
            tile, in_tile = (keys - segment.base) // plan.block_kv, jnp.bool(True)
            if plan.starts is not None:
                starts = segment.base + plan.starts[shared_index(plan.starts, *here)[:3]]
                tile = jnp.searchsorted(starts, keys, side="right") - 1
                in_tile = keys < starts[tile] + plan.block_kv
            lo, hi = segment.row_bounds(rows)
            visited = in_tile & (tile >= segment.first) & (tile < segment.last)
            mask |= visited & (keys >= lo) & (keys < hi)
            if plan.columns is not None and column_keys is not None:
                n = jnp.arange(column_keys.shape[2])
                kept = plan.columns.keep[here][n // WORD_BITS] >> (n % WORD_BITS) & 1 == 1
                kept &= (n >= segment.column_lo) & (n < segment.column_hi)
                mask |= jnp.zeros(kv_len, bool).at[column_keys[here[:2]]].set(kept, mode="drop")
        return mask

    grid = plan.segments.shape[:3]
    masks = jax.vmap(tile_mask)(*jnp.indices(grid).reshape(3, -1))
    masks = masks.reshape(*grid[:2], -1, kv_len)[:, :, :q_len]
    if (ids := plan.segment_ids) is not None:
        masks &= ids.q.ids[:, None, :q_len, None] == ids.keys.ids[:, None, None, :kv_len]
    return masks & (jnp.arange(q_len) < plan.q_lens[:, None])[:, None, :, None]
