"""Qwen's sparse attention (QSA): a small trained indexer picks each query's blocks of keys.

A block's index key is the normed mean of its tokens' raw keys, rotated to its first token. A query
scores every finished block, keeps the best, and adds the unfinished one that it stands in.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.parallel.context_parallel import ONE_DEVICE, ContextParallel
from lcattn.attn.patterns import QueryBlocks
from lcattn.attn.positions.rope import Rope, rotate
from lcattn.pallas_kernels.plan import PagedKV
from lcattn.shapes import pad_axis, round_up

_QUERIES_AT_ONCE, _BLOCKS_AT_ONCE = 128, 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class Index:
    """What a layer's indexer makes of the tokens of a pass."""

    q: jax.Array  # [B, T, heads, D]: normed, and not rotated
    raw_keys: jax.Array  # [B, T, 1, D]
    norm: Callable[[jax.Array], jax.Array]
    rope: Rope
    block_size: int
    num_blocks: int  # that a query keeps

    def of_blocks(self, raw_keys: jax.Array, blocks: jax.Array) -> jax.Array:
        """The keys [..., 1, D] of `blocks` [...], from their tokens' [..., block_size, 1, D]."""
        mean = raw_keys.astype(jnp.float32).mean(-3).astype(raw_keys.dtype)
        return rotate(self.norm(mean).astype(mean.dtype), blocks * self.block_size, self.rope, 1.0)

    def of_whole_sequences(self) -> QueryBlocks:
        (batch, length, *shape), size = self.raw_keys.shape, self.block_size
        raw = pad_axis(self.raw_keys, 1, round_up(length, size)).reshape(batch, -1, size, *shape)
        keys = self.of_blocks(raw, jnp.arange(raw.shape[1], dtype=jnp.int32))
        paged = PagedKV.from_dense(keys, keys, jnp.full(batch, raw.shape[1], jnp.int32))
        positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
        return self.select(lax.stop_gradient(self.q), positions, lax.stop_gradient(paged))

    def select(
        self, q: jax.Array, positions: jax.Array, keys: PagedKV, cp: ContextParallel = ONE_DEVICE
    ) -> QueryBlocks:
        """For q [B, T, heads, D] at `positions`, and the keys of finished blocks.

        The choice is exact, and a tie goes to the lower block.
        """
        (batch, length), size = positions.shape, self.block_size
        tile, finished = min(length, _QUERIES_AT_ONCE), (positions + 1) // size

        def in_tiles(x: jax.Array) -> jax.Array:
            return pad_axis(x, 1, round_up(length, tile)).reshape(-1, tile, *x.shape[2:])

        q = in_tiles(rotate(q, positions, self.rope, 1.0))
        visible = in_tiles(jnp.minimum(finished, keys.lens[:, None]))
        rows = jnp.repeat(jnp.arange(batch), len(q) // batch)
        at_once = min(_QUERIES_AT_ONCE // tile, len(q))
        best = lax.map(lambda x: self._best(keys, cp, *x), (q, visible, rows), batch_size=at_once)
        scores, blocks = (x.reshape(batch, -1, self.num_blocks)[:, :length] for x in best)
        if cp.count > 1:
            scores, blocks = (jnp.concatenate(list(cp.stack(x)), axis=-1) for x in (scores, blocks))
            blocks = lax.sort((-scores, blocks), num_keys=2)[1][..., : self.num_blocks]
        unfinished = jnp.where((positions + 1) % size, finished, -1)
        return QueryBlocks(jnp.concatenate([blocks, unfinished[..., None]], axis=-1), size)

    def _best(
        self, keys: PagedKV, cp: ContextParallel, q: jax.Array, visible: jax.Array, row: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A running top-k over pieces of the keys, so that no row of scores is ever held whole."""
        count = min(_BLOCKS_AT_ONCE, keys.capacity)

        def add_piece(
            n: jax.Array, best: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            blocks = n * count + jnp.arange(count, dtype=jnp.int32)
            products = jnp.einsum(
                "thd,sd->ths",
                q,
                keys.k[keys.slots(row, blocks), 0],
                precision="highest" if q.dtype == jnp.float32 else None,
                preferred_element_type=jnp.float32,
            )
            is_seen = (blocks < visible[:, None]) & cp.holds(blocks * self.block_size)
            scores = jnp.where(is_seen, jnp.where(products > 0, products, 0).sum(1), -jnp.inf)
            new = (scores, jnp.where(is_seen, blocks, -1))
            scores, blocks = (jnp.concatenate(pair, axis=1) for pair in zip(best, new, strict=True))
            scores, places = lax.top_k(scores, self.num_blocks)  # Of equals, it takes the first.
            return scores, jnp.take_along_axis(blocks, places, axis=1)

        shape = (len(q), self.num_blocks)
        empty = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
        return lax.fori_loop(0, -(-visible.max() // count), add_piece, empty)
