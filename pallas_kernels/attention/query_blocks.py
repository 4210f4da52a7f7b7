"""Attention of single queries over their own small blocks of keys.

A copy into a tile takes at least 8 rows, and a block has only 4 keys in Qwen4. But a key's KV heads
lie side by side. So a row here is one key of one KV head, all query heads are the columns, and the
pairs that do not belong together are masked. The time goes to the copies, not to those matmuls.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.attention.common.by_columns import (
    FEATURES,
    SCRATCH_BYTES,
    Softmax,
    Sums,
    products,
)
from lcattn.pallas_kernels.attention.merge import merge_many_splits
from lcattn.pallas_kernels.card import multiprocessors
from lcattn.pallas_kernels.plan import BlockLists, PagedKV, State
from lcattn.pallas_kernels.primitives import dequantize, layouts, pipeline
from lcattn.pallas_kernels.primitives.layouts import (
    PER_ROW,
    ROWS,
    Ref,
    aligned,
    along_rows,
    filled,
    tile_buffer,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles
from lcattn.pallas_kernels.scores import Scoring, TileRules
from lcattn.shapes import pad_axis, round_up

_MAX_STAGES = 3
_MIN_TILES = 4  # for a split to be worth its merge
_CP_ASYNC_ELEMENTS = 2048  # The threads of a block copy a multiple of this.
_UNSEEN = -1


class _Gather(NamedTuple):
    """The tiles of each query."""

    firsts: Any  # [Q, tiles, pieces]: where each piece starts among the cache's rows
    kv_heads: Any  # [Q, tiles, ROWS]: that of each row, or _UNSEEN
    num_seen: Any  # [Q, tiles]
    bounds: Any  # [Q, 2]: the range of tiles in which it sees a key


def obstacle(kv: PagedKV) -> str | None:
    """Why the kernel cannot take this cache, if it cannot."""
    _, num_kv_heads, head_dim = kv.k.shape
    if head_dim % FEATURES or num_kv_heads > 127:
        return f"{num_kv_heads} KV heads of {head_dim}; the kernel takes up to 127, of 128 or 256"
    return None


def attend(mma: Mma, q: jax.Array, kv: PagedKV, lists: BlockLists, scoring: Scoring) -> State:
    """For q [Q, H, D]. Returns out [Q, H, D] and its lse."""
    (count, num_heads, head_dim), num_kv_heads, card = q.shape, kv.k.shape[1], mma.card
    columns = 32 if num_heads > 16 and mma.uses_wgmma else 16
    padded, cache, shifts = round_up(num_heads, columns), [kv.k, kv.v], None
    kv_head_of = jnp.arange(padded, dtype=jnp.int32) // (num_heads // num_kv_heads)
    q = pad_axis(q, 1, padded)
    if kv.centres is not None:
        shifts = (q.astype(jnp.float32) * kv.centres.at[kv_head_of].get(mode="clip")).sum(-1)
        q, cache = dequantize.reordered(q, 2, FEATURES), list(map(dequantize.as_words, cache))
    width = cache[0].shape[2]
    piece = 8 if card.has_tma else _CP_ASYNC_ELEMENTS // width
    cache = [
        pad_axis(x.reshape(-1, width), 0, round_up(len(x) * num_kv_heads, piece)) for x in cache
    ]
    gather = _gather(kv, lists, piece, len(cache[0]))
    splits = max(min(multiprocessors() // count, gather.firsts.shape[1] // _MIN_TILES), 1)
    room = card.shared_bytes() - 2 * columns * (head_dim + ROWS) - 2 * SCRATCH_BYTES
    stages = min(room // (4 * ROWS * width), _MAX_STAGES)

    def gathered_walk(pipe: Pipeline, inputs: Any, out: Ref, lse: Ref, *tiles: Ref) -> None:
        q, shifts, kv_head_of, cache, gather = inputs
        split, query = lax.axis_index("split"), lax.axis_index("query")
        heads = aligned(lax.axis_index("heads") * columns, columns)
        softmax, shift = Softmax(mma, tiles[0], tiles[1], scoring), filled((ROWS, columns), 0)
        softmax.q[...] = layouts.load_rows(q.at[query, heads])
        mma.publish()
        wanted = layouts.load_by_column(kv_head_of.at[heads])
        if shifts is not None:
            shift = layouts.load_by_column(shifts.at[query, heads])

        def sources(n: jax.Array) -> Tiles:
            rows = [aligned(gather.firsts[query, n, x], piece, piece) for x in range(ROWS // piece)]
            return [[x.at[at] for at in rows] for x in cache]

        def visit(n: jax.Array, tiles: Tiles, sums: Sums) -> Sums:
            own = plgpu.load(gather.kv_heads.at[query, n], layout=PER_ROW, optimized=False)
            own, qk = own.astype(jnp.int32), products(mma, shift, tiles[0], softmax.q)
            if shifts is None:  # A stale NaN would survive its weight of zero. fp8 gives none.
                is_seen = lax.broadcast_in_dim(own, (ROWS, 64), (0,)) != _UNSEEN
                pl.when(gather.num_seen[query, n] < ROWS)(
                    lambda: layouts.keep_rows(tiles[1], is_seen)
                )
            scores = scoring.scores(
                qk, TileRules(lambda x: jnp.where(along_rows(own, x) == wanted, x, -jnp.inf))
            )
            return softmax.add(sums, scores, tiles[1])

        first, last = gather.bounds[query, 0], gather.bounds[query, 1]
        cuts = [first + lax.div((last - first) * n, jnp.int32(splits)) for n in (split, split + 1)]
        sums = pipe.run(cuts[0], cuts[1], Sums.empty(head_dim, columns), sources, visit)
        softmax.store(sums, out.at[split, query, heads], lse.at[split, query, heads])

    shape = (1 if splits == 1 else round_up(splits, ROWS), count, padded)
    outs, lses = pipeline.kernel(
        gathered_walk,
        card,
        streamed=[tile_buffer((stages, ROWS, width), x.dtype) for x in cache],
        groups=1,
        pieces=ROWS // piece,
        # Neighbouring queries run together, and find the blocks that they share in L2.
        grid={"split": splits, "heads": padded // columns, "query": count},
        out_type=(
            jax.ShapeDtypeStruct((*shape, head_dim), q.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ),
        scratch=[tile_buffer((columns, size), q.dtype) for size in (head_dim, ROWS)],
        reduction_bytes=SCRATCH_BYTES,
    )((q, shifts, kv_head_of, cache, gather))
    out, lse = outs[0, :, :num_heads], lses[0, :, :num_heads]
    if splits > 1:
        merged = merge_many_splits(outs[:, :, None], lses[:, :, None], splits, num_heads, q.dtype)
        out, lse = (x[:, 0] for x in merged)
    if kv.centres is not None:  # Back from the even features and the odd ones.
        out = dequantize.reordered(out, FEATURES // 2, FEATURES)
    return out, lse


def _gather(kv: PagedKV, lists: BlockLists, piece: int, num_rows: int) -> _Gather:
    """Covers each block with aligned pieces of that many rows."""
    (count, _), num_kv_heads, size = lists.starts.shape, kv.k.shape[1], lists.block_size
    grain = math.gcd(size * num_kv_heads, kv.page_size * num_kv_heads, piece)
    covered = jnp.arange(round_up(piece - grain + size * num_kv_heads, piece), dtype=jnp.int32)
    slots = kv.slots(lists.rows[:, None], lists.starts)[..., None]
    rows = (slots * num_kv_heads & -piece) + covered
    within = rows // num_kv_heads - slots
    keys, lo, hi = (
        lists.starts[..., None] + within,
        lists.lo[:, None, None],
        lists.hi[:, None, None],
    )
    is_seen = (within >= 0) & (within < size) & (keys >= lo) & (keys < hi)

    def in_tiles(x: jax.Array, per_tile: int, padding: int) -> jax.Array:
        x = x.reshape(count, -1)
        return pad_axis(x, 1, round_up(x.shape[1], per_tile), padding).reshape(count, -1, per_tile)

    kv_heads = jnp.where(is_seen, rows % num_kv_heads, _UNSEEN).astype(jnp.int8)
    kv_heads = in_tiles(kv_heads, ROWS, _UNSEEN)
    num_seen = (kv_heads != _UNSEEN).sum(2, dtype=jnp.int32)
    ends = jnp.where(num_seen > 0, jnp.arange(1, num_seen.shape[1] + 1), 0).max(1)
    return _Gather(
        firsts=in_tiles(jnp.minimum(rows[..., ::piece], num_rows - piece), ROWS // piece, 0),
        kv_heads=kv_heads,
        num_seen=num_seen,
        bounds=jnp.stack([(num_seen > 0).argmax(1), ends], axis=1, dtype=jnp.int32),
    )
