"""Scores and top-k, for as many queries at a time as a fixed workspace holds."""

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.pallas_kernels.indexer import index_scores, top_k
from lcattn.pallas_kernels.indexer.index_scores import KEYS, MAX_FEATURES
from lcattn.pallas_kernels.indexer.top_k import MAX_COUNT, NO_BLOCK
from lcattn.pallas_kernels.plan import IndexQueries, PagedKV
from lcattn.pallas_kernels.primitives.layouts import ROWS
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.shapes import pad_axis, round_up

MAX_SCORES = 2**28
"""The most that are held at once."""


def obstacle(queries: IndexQueries, keys: PagedKV, count: int) -> str | None:
    """Why the kernels cannot serve, if they cannot."""
    *_, num_heads, size = queries.q.shape
    if size not in (64, 128) or num_heads * size > MAX_FEATURES:
        return f"{num_heads} heads of {size}; the kernel takes 64 or 128, and {MAX_FEATURES} in all"
    if keys.page_size % KEYS or count > MAX_COUNT:
        limits = f"up to {MAX_COUNT}, and a multiple of {KEYS}"
        return f"{count} blocks with {keys.page_size} to a page; the kernels take {limits}"
    return None


def best_blocks(
    mma: Mma, queries: IndexQueries, keys: PagedKV, count: int
) -> tuple[jax.Array, jax.Array]:
    """That of `Backend`."""
    batch, length = queries.visible.shape
    tile = 1 if length == 1 else ROWS
    per_row = -(-length // tile)
    rounds = -(-batch * per_row // max(MAX_SCORES // (tile * keys.capacity), 1))
    rows = jnp.repeat(jnp.arange(batch, dtype=jnp.int32), per_row)
    tiles = [pad_axis(x, 1, per_row * tile).reshape(-1, tile, *x.shape[2:]) for x in queries[:2]]

    def in_rounds(x: jax.Array) -> jax.Array:
        return pad_axis(x, 0, round_up(len(x), rounds)).reshape(rounds, -1, *x.shape[1:])

    def of_tiles(some: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        _, visible, rows = some
        scores, maxima = index_scores.scores(mma, some[0], visible, rows, keys)

        def masked(x: jax.Array, blocks: jax.Array) -> jax.Array:
            is_seen = (blocks < visible.reshape(-1, 1)) & queries.holds(blocks, keys)
            return jnp.where(is_seen, x, NO_BLOCK)

        return top_k.top_k(mma, scores, count, masked, maxima.reshape(visible.size, -1))

    scores, blocks = (
        x.reshape(-1, count)[: len(rows) * tile].reshape(batch, -1, count)[:, :length]
        for x in lax.map(of_tiles, list(map(in_rounds, (*tiles, rows))))
    )
    return jnp.where(scores < 0, -jnp.inf, scores), jnp.where(scores < 0, -1, blocks)
