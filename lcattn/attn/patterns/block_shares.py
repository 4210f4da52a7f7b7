"""Estimates each key block's share of each query block's attention, at a small part of its cost.

A few probes stand for a query block. Their attention on the first and the nearest key blocks is
exact. What they give to all the others together is measured on a sample of those keys, and is then
divided among the blocks by the product of block means. The means alone rank the blocks well, but
understate their total, since a block's weight comes mostly from its best keys.

Nothing here depends on another query block, so neither do the keys that are then attended.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from lcattn.attn.patterns import block_lists, probes
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.pallas_kernels.plan import PROBE_BLOCK, PROBE_ROWS, PagedKV, Probes
from lcattn.shapes import UNBOUNDED, round_up

BLOCK = PROBE_BLOCK
PROBES = 8  # of each query block
NEAR_BLOCKS = 16  # before a query block's own
KEY_STRIDE = 64  # One far key in this many is sampled.
_GROUP = PROBE_ROWS // PROBES  # the query blocks whose probes fill a tile


class BlockShares:
    def __init__(self, inputs: AttentionInputs) -> None:
        self._inputs = inputs = jax.lax.stop_gradient(inputs)
        kv, cp = inputs.kv, inputs.cp
        self._near = kv if cp.count == 1 else _near_keys(inputs)
        self._num_blocks = -(-kv.capacity // BLOCK)
        self._has_far = self._num_blocks > NEAR_BLOCKS + 2
        if self._has_far:
            self._key_means = block_lists.key_means(inputs, BLOCK).astype(inputs.q.dtype)
            # The phase changes from one to the next, so that text with a period cannot hide.
            count = self._num_blocks * BLOCK // KEY_STRIDE
            n, rows = cp.own(count, KEY_STRIDE), jnp.arange(len(kv.lens))[:, None]
            k = kv.as_keys(kv.k[kv.slots(rows, n * KEY_STRIDE + n * 27 % KEY_STRIDE)])
            k = cp.in_order(k, count, KEY_STRIDE)
            self._sample = PagedKV.from_dense(k, k, jnp.full_like(kv.lens, count))

    def log2(self, q_blocks: jax.Array) -> jax.Array:
        """The logarithms of the shares, [B, H, Q, key blocks], for Q consecutive query blocks."""
        inputs, count = self._inputs, len(q_blocks)
        q_blocks = jnp.pad(q_blocks, (0, round_up(count, _GROUP) - count), mode="edge")
        sampled = _probes_of(inputs, q_blocks)
        first_query = inputs.q_index[:, q_blocks * BLOCK]
        first_near = jnp.maximum(first_query // BLOCK - NEAR_BLOCKS, 1)  # [B, Q]
        first_listed = jnp.repeat(first_near[:, ::_GROUP], _GROUP, axis=1)

        # An lse [B, H, Q, probes, blocks] for the first block, and those from `first_listed` on.
        near = self._exact_lse(sampled, first_near[:, ::_GROUP])
        listed = jnp.arange(near.shape[-1])
        is_near = (listed == 0) | (listed > (first_near - first_listed)[..., None])
        near = jnp.where(is_near[:, None, :, None], near, -jnp.inf)
        far = self._far_lse(sampled, first_near) if self._has_far else jnp.float32(-jnp.inf)
        total = probes.finite(jnp.logaddexp(jax.nn.logsumexp(near, axis=4), far))
        near_shares = jnp.log2(jnp.exp(near - total[..., None]).mean(3))

        blocks = jnp.arange(self._num_blocks)
        places = jnp.where(blocks == 0, 0, blocks + 1 - first_listed[:, None, :, None])
        shares = jnp.take_along_axis(near_shares, jnp.clip(places, 0, len(listed) - 1), axis=3)
        shares = jnp.where(places < len(listed), shares, -jnp.inf)
        if self._has_far:
            is_far = (blocks > 0) & (blocks < first_near[:, None, :, None])
            is_seen = is_far & block_lists.Grid(inputs, q_blocks, BLOCK).visible
            scores = jnp.where(is_seen, self._mean_scores(sampled, first_query), -jnp.inf)
            far_share = jnp.log(jnp.exp(far - total).mean(3))
            shift = far_share - probes.finite(jax.nn.logsumexp(scores, axis=3))
            shares = jnp.where(is_far, (scores + shift[..., None]) / math.log(2), shares)
        return shares[:, :, :count]

    def _exact_lse(self, sampled: Probes, first_blocks: jax.Array) -> jax.Array:
        """For the first key block, and a window from each group's `first_blocks` [B, groups] on."""
        kv = self._near
        width = min(NEAR_BLOCKS + _GROUP + 1, self._num_blocks - 1) * BLOCK
        start, page_size = first_blocks[..., None] * BLOCK, math.gcd(kv.page_size, BLOCK)
        places = jnp.arange(0, BLOCK + width, page_size)
        keys = jnp.where(places < BLOCK, places, places - BLOCK + start)
        pages = kv.slots(jnp.arange(len(kv.lens))[:, None, None], keys) // page_size

        def place_of(key: jax.Array) -> jax.Array:
            window_start = jnp.repeat(start, PROBE_ROWS, axis=1).swapaxes(1, 2)
            return jnp.minimum(key, BLOCK) + jnp.clip(key - window_start, 0, width)

        near = dataclasses.replace(sampled, lo=place_of(sampled.lo), hi=place_of(sampled.hi))
        return self._block_lse(near, kv, pages, page_size)

    def _far_lse(self, sampled: Probes, first_near: jax.Array) -> jax.Array:
        """The lse of each probe over all of its far keys, from their sample: [B, H, Q, probes]."""
        end = jnp.repeat(first_near * BLOCK, PROBES, axis=1)[:, None]
        lo, hi = jnp.maximum(sampled.lo, BLOCK), jnp.minimum(sampled.hi, end)
        far = dataclasses.replace(sampled, lo=-(-lo // KEY_STRIDE), hi=-(-hi // KEY_STRIDE))
        kv = self._sample
        pages = jnp.repeat(kv.page_table[:, None], first_near.shape[1] // _GROUP, axis=1)
        lse = self._block_lse(far, kv, pages, kv.page_size)
        return jax.nn.logsumexp(lse, axis=4) + math.log(KEY_STRIDE)

    def _block_lse(self, sampled: Probes, kv: PagedKV, pages: jax.Array, size: int) -> jax.Array:
        """Gives each group of probes a sequence of its own, of `pages` [B, groups, n].

        A page has `size` keys. Returns [B, H, Q, probes, blocks].
        """
        batch, num_groups, _ = pages.shape
        num_rotations, _, _, num_q_heads, head_dim = sampled.q.shape

        def by_group(bounds: jax.Array) -> jax.Array:
            bounds = bounds.reshape(batch, num_rotations, num_groups, PROBE_ROWS).swapaxes(1, 2)
            return bounds.reshape(-1, num_rotations, PROBE_ROWS)

        sees_keys = sampled.lo < sampled.hi
        grouped = Probes(
            q=sampled.q.reshape(num_rotations, -1, PROBE_ROWS, num_q_heads, head_dim),
            lo=by_group(jnp.where(sees_keys, sampled.lo, UNBOUNDED)),
            hi=by_group(jnp.where(sees_keys, sampled.hi, 0)),
            scoring=sampled.scoring,
        )
        table, lens = pages.reshape(batch * num_groups, -1), grouped.hi.max((1, 2))
        kv = dataclasses.replace(kv, page_table=table, lens=lens, page_size=size)
        lse = self._inputs.backend.block_lse(grouped, kv)
        lse = lse.reshape(batch, num_groups, num_q_heads, -1, _GROUP, PROBES)
        return lse.transpose(0, 2, 1, 4, 5, 3).reshape(batch, num_q_heads, -1, PROBES, lse.shape[3])

    def _mean_scores(self, sampled: Probes, first_query: jax.Array) -> jax.Array:
        q = sampled.q.reshape(*sampled.q.shape[:2], -1, PROBES, *sampled.q.shape[3:])
        means = q.mean(3, dtype=jnp.float32).astype(q.dtype)
        products = block_lists.mean_scores(self._inputs, means, self._key_means, first_query, BLOCK)
        return sampled.scoring.scores(products) * sampled.scoring.unit


def _near_keys(inputs: AttentionInputs) -> PagedKV:
    """Copies to every device the first block of keys, and the blocks that are near the queries."""
    kv, rows = inputs.kv, jnp.arange(len(inputs.q))[:, None]
    width = -(-kv.capacity // BLOCK)
    count = min(NEAR_BLOCKS + inputs.q.shape[1] // BLOCK + 3, width)
    before = jnp.maximum(inputs.offsets // BLOCK - NEAR_BLOCKS, 1)[:, None] - 1
    blocks = jnp.where(jnp.arange(count) == 0, 0, before + jnp.arange(count))
    keys = (blocks[..., None] * BLOCK + jnp.arange(BLOCK)).reshape(len(blocks), -1)
    k = inputs.cp.sum(kv.as_keys(kv.k[kv.slots(rows, keys).ravel()]))
    table = rows * count + jnp.clip(jnp.arange(width) - before, 0, count - 1)
    return PagedKV(k=k, v=k, page_table=table, lens=kv.lens, page_size=BLOCK)


def _probes_of(inputs: AttentionInputs, q_blocks: jax.Array) -> Probes:
    """They spread evenly over a block's real queries, each at another phase."""
    filled = jnp.clip(inputs.q_lens[:, None] - q_blocks * BLOCK, 1, BLOCK)[..., None]
    n, stride = jnp.arange(PROBES), BLOCK // PROBES
    rows = q_blocks[:, None] * BLOCK + (n * stride + 3 * n % stride) * filled // BLOCK
    return probes.make(inputs, rows.reshape(len(rows), -1), as_attended=True)
