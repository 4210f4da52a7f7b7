"""An indexer's scores, and the largest of each group of them, which is all that top-k reads of
most groups."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.indexer.top_k import GROUP, NO_BLOCK
from lcattn.pallas_kernels.plan import PagedKV
from lcattn.pallas_kernels.primitives import layouts, pipeline
from lcattn.pallas_kernels.primitives.layouts import (
    PER_ROW,
    ROWS,
    Ref,
    aligned,
    filled,
    store_scattered,
    tile_buffer,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles
from lcattn.shapes import pad_axis

KEYS = 64
"""In a tile, which lies in one page."""

MAX_FEATURES = 512
"""Of all of a query's heads. Two blocks then share a multiprocessor on Hopper."""

_STAGES = 2
_TILES_PER_BLOCK = 32


def scores(
    mma: Mma, q: jax.Array, visible: jax.Array, rows: jax.Array, keys: PagedKV
) -> tuple[jax.Array, jax.Array]:
    """For tiles of ROWS queries or of one, q [N, T, heads, D], of the sequences `rows` [N].

    Returns scores [N, tiles, T, KEYS] and maxima [N, T, groups]. Past a query's `visible` [N, T]
    blocks they hold anything, but the maximum of a group that has some of those is right.
    """
    (count, length, num_heads, size), num_tiles = q.shape, keys.capacity // KEYS
    is_single = length == 1  # Its heads are then the rows.
    q = pad_axis(q, 2, ROWS) if is_single else q.swapaxes(1, 2)
    slots = keys.slots(rows[:, None], jnp.arange(num_tiles, dtype=jnp.int32) * KEYS) & -KEYS
    ends, tile_shape = -(-visible.max(1) // KEYS), (ROWS, KEYS)
    per_block = _TILES_PER_BLOCK // (2 if is_single else 1)

    def score_tiles(pipe: Pipeline, inputs: Any, out: Ref, maxima: Ref, q_tiles: Ref) -> None:
        q, visible, k, slots, ends = inputs
        n, first = lax.axis_index("queries"), lax.axis_index("keys") * per_block
        last = jnp.minimum(first + per_block, ends[n])

        def summed(keys: Ref) -> jax.Array:
            def positive(qk: jax.Array) -> jax.Array:
                return jnp.maximum(qk, 0)

            def add_pair(pair: jax.Array, total: jax.Array) -> jax.Array:
                one, other = ((q_tiles.at[2 * pair + n], keys) for n in (0, 1))
                total, qk = mma.matmuls_transposed(one, other, lambda qk: total + positive(qk))
                return total + positive(qk)

            num_pairs, total = q_tiles.shape[0] // 2, filled(tile_shape, 0)
            if q_tiles.shape[0] % 2:
                total = positive(mma.matmul_transposed(q_tiles.at[2 * num_pairs], keys))
            return lax.fori_loop(0, num_pairs, add_pair, total)

        def visit(tile: jax.Array, loaded: Tiles, limit: Any) -> Any:
            total = summed(loaded[0])
            if is_single:
                store_scattered(out.at[n, tile, 0], total.sum(axis=0))
                return None
            column, lane = layouts.split_columns(tile_shape)
            is_seen = column < layouts.along_rows(limit - tile * KEYS, total) - lane
            total = jnp.where(is_seen, total, NO_BLOCK)
            store_scattered(out.at[n, tile], total)
            for group in range(KEYS // GROUP):
                largest = total[:, group * GROUP : (group + 1) * GROUP].max(axis=1)
                maxima[n, tile * (KEYS // GROUP) + group] = largest
            return limit

        @pl.when(first < last)
        def _() -> None:
            @pl.loop(0, q_tiles.shape[0])
            def _(head: jax.Array) -> None:
                q_tiles[head] = layouts.load_rows(q.at[n, head])

            mma.publish()
            limit = (
                None if is_single else plgpu.load(visible.at[n], layout=PER_ROW, optimized=False)
            )
            pipe.run(first, last, limit, lambda tile: [k.at[aligned(slots[n, tile], KEYS)]], visit)

    out, maxima = pipeline.kernel(
        score_tiles,
        mma.card,
        streamed=[tile_buffer((_STAGES, KEYS, size), q.dtype)],
        groups=1,
        # Blocks that run together then read the same keys.
        grid={"keys": -(-num_tiles // per_block), "queries": count},
        out_type=(
            jax.ShapeDtypeStruct((count, num_tiles, length, KEYS), jnp.float32),
            jax.ShapeDtypeStruct((count, keys.capacity // GROUP, length), jnp.float32),
        ),
        scratch=[tile_buffer((1 if is_single else num_heads, ROWS, size), q.dtype)],
        reduction_bytes=1024 * is_single,
    )((q, visible, keys.k[:, 0], slots, ends))
    if is_single:
        seen = jnp.where(jnp.arange(keys.capacity) < visible, out.reshape(count, -1), NO_BLOCK)
        return out, seen.reshape(count, 1, -1, GROUP).max(3)
    return out, maxima.swapaxes(1, 2)
