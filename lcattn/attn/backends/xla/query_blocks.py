"""A trained indexer's choice of blocks, and attention over each query's own."""

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.backends.xla.forward import einsum
from lcattn.pallas_kernels.plan import BlockLists, IndexQueries, PagedKV, State
from lcattn.pallas_kernels.scores import Scoring
from lcattn.shapes import pad_axis, round_up

_SCORED_AT_ONCE, _BLOCKS_AT_ONCE = 128, 4096
_ATTENDED_AT_ONCE = 32


def best_blocks(queries: IndexQueries, keys: PagedKV, count: int) -> tuple[jax.Array, jax.Array]:
    """A running top-k over pieces of the keys, so that no row of scores is ever held whole."""
    (batch, length), size = queries.visible.shape, min(_BLOCKS_AT_ONCE, keys.capacity)
    tile = min(length, _SCORED_AT_ONCE)

    def of_tile(own: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q, visible, row = own

        def add_piece(n: jax.Array, best: State) -> State:
            blocks = n * size + jnp.arange(size, dtype=jnp.int32)
            products = einsum("thd,sd->ths", q, keys.k[keys.slots(row, blocks), 0])
            is_seen = (blocks < visible[:, None]) & queries.holds(blocks, keys)
            scores = jnp.where(is_seen, jnp.where(products > 0, products, 0).sum(1), -jnp.inf)
            new = (scores, jnp.where(is_seen, blocks, -1))
            scores, blocks = (jnp.concatenate(pair, axis=1) for pair in zip(best, new, strict=True))
            scores, places = lax.top_k(scores, count)  # Of equals, it takes the first.
            return scores, jnp.take_along_axis(blocks, places, axis=1)

        shape = (len(q), count)
        empty = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
        return lax.fori_loop(0, -(-visible.max() // size), add_piece, empty)

    q, visible = (
        pad_axis(x, 1, round_up(length, tile)).reshape(-1, tile, *x.shape[2:]) for x in queries[:2]
    )
    rows = jnp.repeat(jnp.arange(batch), len(q) // batch)
    best = lax.map(of_tile, (q, visible, rows), batch_size=min(_SCORED_AT_ONCE // tile, len(q)))
    scores, blocks = (x.reshape(batch, -1, count)[:, :length] for x in best)
    return scores, blocks


def attend_blocks(q: jax.Array, kv: PagedKV, lists: BlockLists, scoring: Scoring) -> State:
    """A few queries at a time gather their keys, backward too."""

    @jax.checkpoint
    def of_query(own: tuple[jax.Array, BlockLists]) -> State:
        q, lists = own
        keys, seen = lists.keys()
        slots = kv.slots(lists.rows, keys)
        # A stale NaN would survive a weight of zero.
        k, v = (
            jnp.where(seen[:, None, None], x, 0)
            for x in (kv.as_keys(kv.k[slots]), kv.as_values(kv.v[slots]))
        )
        products = einsum("kgd,skd->kgs", q.reshape(k.shape[1], -1, q.shape[-1]), k)
        scores = jnp.where(seen, scoring.scores(products) * scoring.unit, -jnp.inf)
        peak = lax.stop_gradient(jnp.where(seen.any(), scores.max(-1, keepdims=True), 0))
        weights = jnp.exp(scores - peak)
        total = jnp.where(seen.any(), weights.sum(-1, keepdims=True), 1)
        out = einsum("kgs,skd->kgd", weights.astype(v.dtype), v) / total
        lse = jnp.where(seen.any(), peak + jnp.log(total), -jnp.inf)
        return out.reshape(len(q), -1).astype(q.dtype), lse.ravel()

    return lax.map(of_query, (q, lists), batch_size=min(_ATTENDED_AT_ONCE, len(q)))
