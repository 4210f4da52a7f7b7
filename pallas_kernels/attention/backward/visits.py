"""Transposes a plan: for each block of keys, the query tiles that attend it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.pallas_kernels.plan import KeyRun, TilePlan, count_below
from lcattn.shapes import UNBOUNDED


class Visits(NamedTuple):
    """A block's visits `[first, last)` from each key run. Masks make one too many harmless.

    A visit is a query tile, or where the plan lists its key tiles, an entry of the two lists.
    """

    first: jax.Array  # [B, H or 1, key runs, blocks]
    last: jax.Array
    q_tiles: jax.Array | None = None  # [B, H or 1, key runs, entries]
    starts: jax.Array | None = None  # likewise: the key tile's first key, ascending


def of_keys(plan: TilePlan, num_keys: int, size: int) -> Visits:
    """For blocks of `size` keys, in a plan with no list of tiles."""
    key_run = _by_segment(plan.key_runs)
    return _within(key_run.key_lo, key_run.key_hi, key_run.first < key_run.last, num_keys, size)


def of_columns(plan: TilePlan, num_keys: int, size: int) -> Visits:
    key_run = _by_segment(plan.key_runs)
    lo, hi = key_run.column_lo, key_run.column_hi
    return _within(lo, hi, lo < hi, num_keys, size)


def of_listed(plan: TilePlan, num_keys: int, q_tiles: jax.Array, size: int) -> Visits:
    """Sorts the key tiles of some query tiles by where they start. Any past the last have none."""
    assert plan.starts is not None
    key_run = _by_segment(jnp.take(plan.key_runs, q_tiles, axis=2, mode="fill", fill_value=0))
    listed = jnp.take(plan.starts, q_tiles, axis=2, mode="clip")[:, :, None]
    n = jnp.arange(listed.shape[-1])
    is_visited = (n >= key_run.first[..., None]) & (n < key_run.last[..., None])
    starts = jnp.where(is_visited, key_run.base[..., None] + listed, UNBOUNDED)
    owners = jnp.broadcast_to(q_tiles[:, None], starts.shape)
    entries = tuple(x.reshape(*x.shape[:3], -1) for x in (starts, owners))
    starts, owners = lax.sort(entries, num_keys=1, is_stable=True)
    first_keys = jnp.arange(0, num_keys, size, dtype=jnp.int32)
    first = count_below(starts, first_keys - plan.block_kv + 1)
    return Visits(first, count_below(starts, first_keys + size), owners, starts)


def _by_segment(key_runs: jax.Array) -> KeyRun:
    """Fields [B, H or 1, key runs, query tiles]."""
    return KeyRun.unpack(key_runs.swapaxes(2, 3))


def _within(lo: jax.Array, hi: jax.Array, is_live: jax.Array, num_keys: int, size: int) -> Visits:
    """From the first to the last query tile whose range `[lo, hi)` may meet the block."""
    highest_so_far = lax.cummax(jnp.where(is_live, hi, 0), axis=3)
    lowest_to_come = lax.cummin(jnp.where(is_live, lo, UNBOUNDED), axis=3, reverse=True)
    # Fused into the searches, these would take XLA many seconds to compile.
    highest_so_far, lowest_to_come = lax.optimization_barrier((highest_so_far, lowest_to_come))
    first_keys = jnp.arange(0, num_keys, size, dtype=jnp.int32)
    first = count_below(highest_so_far, first_keys + 1)
    return Visits(first, count_below(lowest_to_come, first_keys + size))
