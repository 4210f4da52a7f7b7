"""Qwen's sparse attention (QSA): a small trained indexer picks each query's blocks of keys.

A block's index key is the normed mean of its tokens' raw keys, rotated to its first token. A query
scores every finished block, keeps the best, and adds the unfinished one that it stands in.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.backends.protocol import Backend
from lcattn.attn.parallel.context_parallel import ONE_DEVICE, ContextParallel
from lcattn.attn.patterns import QueryBlocks
from lcattn.attn.positions.rope import Rope, rotate
from lcattn.pallas_kernels.indexer.index_scores import KEYS
from lcattn.pallas_kernels.plan import IndexQueries, PagedKV
from lcattn.shapes import pad_axis, round_up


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

    def of_whole_sequences(self, backend: Backend) -> QueryBlocks:
        (batch, length, *shape), size = self.raw_keys.shape, self.block_size
        raw = pad_axis(self.raw_keys, 1, round_up(length, size * KEYS))
        raw = raw.reshape(batch, -1, size, *shape)
        keys = self.of_blocks(raw, jnp.arange(raw.shape[1], dtype=jnp.int32))
        paged = PagedKV.from_dense(keys, keys, jnp.full(batch, raw.shape[1], jnp.int32))
        positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
        return self.select(backend, lax.stop_gradient(self.q), positions, lax.stop_gradient(paged))

    def select(
        self,
        backend: Backend,
        q: jax.Array,
        positions: jax.Array,
        keys: PagedKV,
        cp: ContextParallel = ONE_DEVICE,
    ) -> QueryBlocks:
        """For q [B, T, heads, D] at `positions`, and the keys of finished blocks."""
        size, finished = self.block_size, (positions + 1) // self.block_size
        first_tokens = jnp.arange(0, keys.capacity, keys.page_size) * size
        queries = IndexQueries(
            q=rotate(q, positions, self.rope, 1.0),
            visible=jnp.minimum(finished, keys.lens[:, None]),
            is_held=cp.holds(first_tokens) if cp.count > 1 else None,
        )
        scores, blocks = backend.best_blocks(queries, keys, self.num_blocks)
        if cp.count > 1:
            scores, blocks = (jnp.concatenate(list(cp.stack(x)), axis=-1) for x in (scores, blocks))
            blocks = lax.sort((-scores, blocks), num_keys=2)[1][..., : self.num_blocks]
        unfinished = jnp.where((positions + 1) % size, finished, -1)
        return QueryBlocks(jnp.concatenate([blocks, unfinished[..., None]], axis=-1), size)
